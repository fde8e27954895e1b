// Turns registers into slots, and shapes into broadcasts.
#include <algorithm>
#include <numeric>

#include "kernels/elementwise.h"
#include "runtime/fail.h"

namespace backflow::kernels {
namespace {

/// The program with each value written once: value i is input i, and value `inputs + s` is the result of step s.
struct Values {
  std::vector<Instruction> steps;
  std::vector<DType> dtypes;
  std::vector<int> outputs;
};

Values number_values(std::span<const DType> input_dtypes, std::span<const Instruction> instructions,
                     std::span<const int> outputs) {
  const int inputs = static_cast<int>(input_dtypes.size());
  std::vector<int> held(inputs);
  std::iota(held.begin(), held.end(), 0);
  const auto read = [&](int index) {
    if (index < 0 || index >= std::ssize(held) || held[index] < 0) {
      fail("an elementwise program reads register {} before writing it", index);
    }
    return held[index];
  };
  Values values{.dtypes = {input_dtypes.begin(), input_dtypes.end()}};
  const auto append = [&](const Instruction& step) {
    values.steps.push_back(step);
    values.dtypes.push_back(step.dtype);
    return inputs + static_cast<int>(values.steps.size()) - 1;
  };
  for (Instruction step : instructions) {
    for (int i = 0; i < std::ssize(step.sources); ++i)
      step.sources[i] = i < step.function.sources ? read(step.sources[i]) : step.sources[0];
    if (step.destination < 0) fail("an elementwise program writes register {}", step.destination);
    if (step.destination >= std::ssize(held)) held.resize(step.destination + 1, -1);
    held[step.destination] = append(step);
  }
  for (const int output : outputs) {
    int value = read(output);
    // Each output needs a step of its own to write it.
    if (value < inputs || std::ranges::count(values.outputs, value) > 0) {
      const DType dtype = values.dtypes[value];
      value = append({.function = copy_function(dtype, dtype), .sources = {value, value, value}, .dtype = dtype});
    }
    values.outputs.push_back(value);
  }
  return values;
}

}  // namespace

Broadcast::Broadcast(std::span<const int64_t> input, std::span<const int64_t> output) {
  bool repeats = false;
  for (size_t back = 1; back <= output.size(); ++back) {
    const int64_t extent = output[output.size() - back];
    if (extent == 1) continue;
    const bool this_repeats = back > input.size() || input[input.size() - back] == 1;
    if (rank > 0 && this_repeats == repeats) {
      extents[rank - 1] *= extent;
      continue;
    }
    if (rank == kMaxRank) fail("a broadcast has more than {} axes", kMaxRank);
    if (rank == 0) innermost_repeats = this_repeats;
    repeats = this_repeats;
    extents[rank++] = extent;
  }
  if (rank == 1 && !innermost_repeats) rank = 0;
}

ElementwiseProgram::ElementwiseProgram(std::span<const DType> input_dtypes, std::span<const Instruction> instructions,
                                       std::span<const int> outputs) {
  Values values = number_values(input_dtypes, instructions, outputs);
  const int inputs = static_cast<int>(input_dtypes.size()), steps = static_cast<int>(values.steps.size());
  const auto size = [&](int value) { return static_cast<int>(size_of(values.dtypes[value])); };
  std::vector<int> last_read(inputs + steps, -1), slot(inputs + steps, -1);
  for (int s = 0; s < steps; ++s) {
    const Instruction& step = values.steps[s];
    for (const int source : step.sources) last_read[source] = s;
    code_.tile = std::min(code_.tile, kTileBytes / std::max(size(step.sources[0]), size(inputs + s)));
    code_.granule = std::max(code_.granule, step.function.granule);
    code_.cost += step.function.cost;
  }

  code_.inputs = inputs;
  code_.outputs = static_cast<int>(outputs.size());
  for (int i = 0; i < inputs; ++i) {
    slot[i] = code_.slots++;
    code_.ports.push_back({size(i), last_read[i]});
  }
  for (const int value : values.outputs) {
    slot[value] = code_.slots++;
    code_.ports.push_back({size(value), value - inputs});
  }

  // A step may write over its source, element by element. So a slot only ever holds elements of one size.
  const int first_temporary = code_.slots;
  std::array<std::vector<int>, sizeof(double) + 1> free_by_size;
  for (int s = 0; s < steps; ++s) {
    Instruction& step = values.steps[s];
    for (int& source : step.sources) {
      if (last_read[source] == s && slot[source] >= first_temporary) {
        free_by_size[size(source)].push_back(slot[source]);
        last_read[source] = -1;
      }
      source = slot[source];
    }
    int& result = slot[inputs + s];
    std::vector<int>& free = free_by_size[size(inputs + s)];
    if (result < 0 && free.empty()) result = code_.slots++;
    if (result < 0) {
      result = free.back();
      free.pop_back();
    }
    step.destination = result;
  }
  code_.steps = std::move(values.steps);
}

}  // namespace backflow::kernels
