#include "tests/recurrent/stacks.h"

#include <fmt/format.h>

#include <algorithm>

namespace backflow::test {

using Names = std::vector<std::string>;

Names Stack::parameters() const {
  Names names;
  for (int64_t unit = 0; unit < layers * directions; ++unit) {
    for (const char kind : std::string_view(has_bias ? "wrab" : "wr")) names.push_back(kind + std::to_string(unit));
  }
  return names;
}

Names Stack::states() const { return !has_state ? Names{} : cell == "LSTM" ? Names{"h0", "c0"} : Names{"h0"}; }

Names Stack::outputs() const { return cell == "LSTM" ? Names{"y", "h", "c"} : Names{"y", "h"}; }

Net Stack::net(bool is_test) const {
  Arguments arguments{
      {"num_layers", layers},  {"bidirectional", directions - 1},           {"initial_state", has_state},
      {"bias", has_bias},      {"dropout", drops_out ? kDropout : 0},       {"is_test", is_test},
      {"packed", is_packed()}, {"batch_first", batch_first && !is_packed()}};
  if (is_elman()) arguments.emplace_back("nonlinearity", cell);
  Names packed{"data", "batch_sizes"};
  if (feeding == Feeding::kPacked) packed.emplace_back("order");

  Names reads{is_packed() ? "data" : "x"}, writes = outputs();
  for (const Names& names : {parameters(), states()}) reads.insert(reads.end(), names.begin(), names.end());
  if (feeding == Feeding::kWithLengths) reads.emplace_back("lengths");
  Net net;
  if (is_packed()) {
    net.add("PackPadded", {"x", "lengths"}, packed, {{"batch_first", batch_first}});
    reads.insert(reads.end(), packed.begin() + 1, packed.end());
    writes[0] = "data";
  }
  net.add(is_elman() ? "Elman" : cell, reads, writes, arguments);
  if (is_packed()) net.add("PadPacked", packed, {"y"}, {{"batch_first", batch_first}});
  return net;
}

TensorMap Stack::inputs(int64_t batch) const {
  TensorMap inputs;
  const auto add = [&](const std::string& name, const Shape& shape) {
    inputs[name] = random_tensor(shape, inputs.size() + batch);
  };
  add("x", batch_first ? Shape{batch, kSteps, kWidth} : Shape{kSteps, batch, kWidth});
  const int64_t gates = kHidden * (cell == "LSTM" ? 4 : cell == "GRU" ? 3 : 1);
  for (const std::string& name : parameters()) {
    const bool is_first = std::stoi(name.substr(1)) < directions;
    const int64_t columns = name[0] == 'r' ? kHidden : is_first ? kWidth : directions * kHidden;
    add(name, name[0] == 'w' || name[0] == 'r' ? Shape{gates, columns} : Shape{gates});
  }
  for (const std::string& name : states()) add(name, {layers * directions, batch, kHidden});

  // The first three are all shorter than the data, and their order is not its own inverse.
  std::vector<int64_t> lengths{1, 3, 2, 4, 2};
  lengths.resize(batch);
  if (feeding == Feeding::kPackedSorted) std::ranges::sort(lengths, std::greater());
  if (feeding == Feeding::kWithLengths) lengths[0] = 0;
  if (feeding != Feeding::kPadded) inputs["lengths"] = ints(lengths);
  return inputs;
}

std::string Stack::description() const {
  return fmt::format("{}: {} layers, {} directions, feeding {}, state {}, batch first {}, dropout {}, bias {}", cell,
                     layers, directions, static_cast<int>(feeding), has_state, batch_first, drops_out, has_bias);
}

std::vector<Stack> all_stacks() {
  std::vector<Stack> stacks;
  for (const char* cell : {"tanh", "relu", "LSTM", "GRU"}) {
    for (int bits = 0; bits < 96; ++bits) {
      stacks.push_back({.cell = cell,
                        .layers = bits < 32 ? 1 : 2 + static_cast<int64_t>(stacks.size() % 5 == 0),
                        .directions = 1 + (bits & 1),
                        .feeding = static_cast<Feeding>(bits >> 1 & 3),
                        .has_state = (bits & 8) != 0,
                        .batch_first = (bits & 16) != 0,
                        .drops_out = bits >= 64,
                        .has_bias = stacks.size() % 7 != 0});
    }
  }
  return stacks;
}

}  // namespace backflow::test
