// Reading or writing a row of a table costs that row, in the gradient too, wherever in a program it happens.
#include <random>

#include "exec/plan.h"
#include "runtime/buffer_pool.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

void core_op(Net& net, const std::string& type, const Names& inputs, const Names& outputs, Arguments arguments = {}) {
  net.add(type, inputs, outputs, std::move(arguments)).domain = "backflow";
}

void onnx_op(Net& net, const std::string& type, const Names& inputs, const Names& outputs, Arguments arguments = {}) {
  Operator& op = net.add(type, inputs, outputs, std::move(arguments));
  op.domain = "onnx";
  op.version = 18;
}

// The programs read the tables "x" and "y", of 6 by 5 by some width, near the place "t", and mix that into "h".
enum class Reading : uint8_t {
  kRow,
  kColumn,
  kRows,
  kSlice,
  kElements,
  kCoordinates,
  kBags,
  kOfBoth,
  kOfView,
  kOfTranspose,
  kCount
};

void mix_in(Net& net, const std::string& part) {
  core_op(net, "Sin", {part}, {"part"});
  core_op(net, "ReduceMean", {"part"}, {"part"});
  core_op(net, "Mul", {"h", "part"}, {"part"});
  core_op(net, "Add", {"h", "part"}, {"h"});
  core_op(net, "Sin", {"h"}, {"h"});
}

void move_on(Net& net) {
  core_op(net, "Increment", {"t"}, {"t"});
  core_op(net, "Mod", {"t", "five"}, {"t"});
}

void read_table(Net& net, Reading how) {
  const auto near = [&](const std::string& offsets) { core_op(net, "Add", {offsets, "t"}, {"at"}); };
  switch (how) {
    case Reading::kRow:
    case Reading::kColumn:
      onnx_op(net, "Gather", {"x", "t"}, {"part"}, {{"axis", how == Reading::kRow ? 0 : 1}});
      break;
    case Reading::kRows:
      near("repeats");
      onnx_op(net, "Gather", {"x", "at"}, {"part"}, {{"axis", -2}});
      break;
    case Reading::kSlice:
      near("zero");
      core_op(net, "Increment", {"at"}, {"end"});
      onnx_op(net, "Slice", {"x", "at", "end"}, {"part"});
      break;
    case Reading::kElements:
      near("corner");
      onnx_op(net, "GatherElements", {"x", "at"}, {"part"}, {{"axis", 1}});
      break;
    case Reading::kCoordinates:
      near("pairs");
      onnx_op(net, "GatherND", {"x", "at"}, {"part"});
      break;
    case Reading::kBags:
      near("members");
      core_op(net, "SumBags", {"x", "at", "lengths"}, {"part"});
      break;
    case Reading::kOfBoth:
      onnx_op(net, "Gather", {"x", "t"}, {"part"});
      onnx_op(net, "Gather", {"y", "t"}, {"other"});
      core_op(net, "Sum", {"part", "other"}, {"part"});
      break;
    case Reading::kOfTranspose:
      core_op(net, "Transpose", {"x"}, {"view"}, {{"axes", {1, 2, 0}}});
      onnx_op(net, "Gather", {"view", "t"}, {"part"});
      break;
    default:
      core_op(net, "Flatten", {"y"}, {"view"}, {{"axis", 2}});
      net.add_if(
          "yes", [](Net& branch) { onnx_op(branch, "Gather", {"view", "t"}, {"part"}); },
          [](Net& branch) { onnx_op(branch, "Gather", {"view", "five"}, {"part"}); });
  }
  mix_in(net, "part");
  move_on(net);
}

void write_table(Net& net, const std::string& reduction, bool by_elements) {
  core_op(net, "Mul", {"fresh", "h"}, {"rows"});
  if (by_elements) {
    core_op(net, "Unsqueeze", {"rows", "zero"}, {"rows"});
    core_op(net, "Shape", {"rows"}, {"shape"});
    core_op(net, "Broadcast", {"t", "shape"}, {"at"});
  } else {
    core_op(net, "Add", {"pairs", "t"}, {"at"});
  }
  onnx_op(net, by_elements ? "ScatterElements" : "ScatterND", {"y", "at", "rows"}, {"y"}, {{"reduction", reduction}});
}

void repeat(Net& net, const std::string& counter, const std::string& trips, const Net::Body& body) {
  core_op(net, "Sub", {"five", "five"}, {counter});
  net.add_while(
      "go", [&](Net& test) { core_op(test, "Less", {counter, trips}, {"go"}); },
      [&](Net& inner) {
        body(inner);
        core_op(inner, "Increment", {counter}, {counter});
      });
}

void if_early(Net& net, const Net::Body& yes, const Net::Body& no = {}) {
  core_op(net, "Less", {"t", "two"}, {"early"});
  no ? net.add_if("early", yes, no) : net.add_if("early", yes);
}

// A block of reads, branches and loops, and now and then a use of a whole table or a write to one.
void add_statements(Net& net, std::mt19937& random, int depth) {
  const auto block = [&](Net& inner) { add_statements(inner, random, depth + 1); };
  for (unsigned left = 1 + random() % 3; left > 0; --left) {
    const unsigned kind = random() % (depth < 3 ? 12 : 7);
    if (kind < 5) {
      read_table(net, Reading(random() % unsigned(Reading::kCount)));
    } else if (kind == 5) {
      mix_in(net, random() % 2 == 0 ? "x" : "y");
    } else if (kind == 6) {
      const unsigned variant = random();
      write_table(net, (variant & 1) != 0 ? "add" : "none", (variant & 2) != 0);
    } else if (kind < 9) {
      kind == 7 ? if_early(net, block) : if_early(net, block, block);
    } else {
      repeat(net, "i" + std::to_string(depth), kind == 9 ? "t" : "two", block);
    }
  }
}

TensorMap tables(DType dtype, int64_t width) {
  const auto whole = [](int64_t value) { return Tensor::scalar(value); };
  return {{"x", random_tensor({6, 5, width}, 1).cast(dtype)},
          {"y", random_tensor({6, 5, width}, 2).cast(dtype)},
          {"fresh", random_tensor({3, width}, 3).cast(dtype)},
          {"h", Tensor::full(dtype, {}, 0.7)},
          {"t", whole(1)},
          {"two", whole(2)},
          {"five", whole(5)},
          {"yes", Tensor::scalar(true)},
          {"zero", ints({0})},
          {"repeats", ints({0, -1, 0})},
          {"corner", ints({0, -1, 0, 0}).reshaped({1, 2, 2})},
          {"pairs", ints({0, -1, 1, 0, 0, -1}).reshaped({3, 2})},
          {"members", ints({0, 1, 1})},
          {"lengths", ints({2, 0, 1})}};
}

// Makes the length of these tables unknown to the plan.
void hide_length(Net& net, const Names& names) {
  core_op(net, "Cast", {"h"}, {"start"}, {{"to", "int64"}});
  core_op(net, "Add", {"start", "zero"}, {"start"});
  core_op(net, "Constant", {}, {"end"}, {{"value", ints({1000})}});
  for (const std::string& table : names) onnx_op(net, "Slice", {table, "start", "end"}, {table});
}

TEST(Scatters, RandomProgramsAgreeWithTheInterpreterToThirdOrder) {
  const char* asked = std::getenv("BACKFLOW_SEEDS");
  const unsigned count = asked == nullptr ? 120 : std::stoul(asked);
  for (unsigned seed = 0; seed < count; ++seed) {
    std::mt19937 random(seed);
    Net net;
    if (seed % 3 == 2) hide_length(net, {"x", "y"});
    add_statements(net, random, 0);
    read_table(net, Reading::kOfBoth);
    mix_in(net, "fresh");
    const DType dtype = seed % 2 == 0 ? DType::kFloat32 : DType::kFloat64;
    std::string loss = "h";
    for (unsigned order = 1; order <= (seed % 8 < 2 ? 3 : seed % 8 < 5 ? 2 : 1); ++order) {
      auto [training, gradients] = differentiate(net, {.losses = {loss}, .wrt = {"x", "y", "fresh"}});
      const Names fetch{gradients[0].name, gradients[1].name, gradients[2].name};
      ASSERT_TRUE(plan_agrees(training, tables(dtype, 2), fetch, dtype == DType::kFloat32 ? 1e-5 : 1e-12))
          << "seed " << seed << ", order " << order;
      net = std::move(training);
      loss = "loss" + std::to_string(order);
      core_op(net, "Mul", {fetch[0], fetch[1]}, {loss});
    }
  }
}

std::string plan_text(const Net& net, const TensorMap& inputs, const Names& stores) {
  PlanSource source{.net = net, .stores = stores};
  std::vector<Type> types;
  for (const auto& [name, tensor] : inputs) {
    source.inputs.push_back(name);
    types.push_back(Type::of(tensor));
  }
  return to_string(Plan(source, types, verify).graph());
}

// Whether a gradient is right, and is made in the memory of one table, beside what a few rows take.
testing::AssertionResult needs_one_table(const Net& net, const std::string& blob, DType dtype) {
  const Net training = differentiate(net, {.losses = {"h"}, .wrt = {blob}}).net;
  const std::string name = blob + "_grad";
  TensorMap inputs = tables(dtype, 64);
  inputs["x"] = inputs["y"] = random_tensor({100, 40, 64}, 1).cast(dtype);
  const Tensor expected = interpreted(training, inputs, {name}).at(name);
  Workspace workspace;
  workspace.set(inputs);
  const Program program = compile(training, {.fetch = {name}, .keep_state = false});
  const int64_t before = bytes_held();
  program.run(workspace);
  const double peak = double(bytes_held() - before) / double(inputs["x"].byte_size());  // The pool keeps it.
  if (peak > 1.75)
    return testing::AssertionFailure() << "it takes the memory of " << peak << " tables:\n"
                                       << plan_text(training, inputs, {name});
  return is_close(workspace.tensor(name), expected);
}

TEST(Scatters, EveryWayOfReadingAddsInPlaceThroughLoopsAndBranches) {
  for (int how = 0; how < int(Reading::kOfView); ++how) {
    const auto read = [&](Net& net) { read_table(net, Reading(how)); };
    Net net;
    read(net);
    repeat(net, "i", "two", [&](Net& outer) {
      if_early(outer, read, [&](Net& branch) { repeat(branch, "j", "two", read); });
      read(outer);
    });
    EXPECT_TRUE(needs_one_table(net, "x", how % 2 == 0 ? DType::kFloat32 : DType::kFloat64)) << "reading " << how;
  }
}

TEST(Scatters, ALoopWritesToItsTableInPlaceAndSoDoesItsGradient) {
  for (unsigned variant = 0; variant < 16; ++variant) {
    const std::string reduction = (variant & 1) != 0 ? "add" : "none";
    const bool by_elements = (variant & 2) != 0, reads_afterwards = (variant & 4) != 0;
    const auto write = [&](Net& net) {
      core_op(net, "Identity", {"y"}, {"old"});
      if (!reads_afterwards) onnx_op(net, "Gather", {"old", "t"}, {"part"});
      write_table(net, reduction, by_elements);
      if (reads_afterwards) onnx_op(net, "Gather", {"old", "t"}, {"part"});
      mix_in(net, "part");
      move_on(net);
    };
    Net net;
    const bool is_static = variant < 8;  // Else a branch's gradient would keep the table, to measure it.
    if (!is_static) hide_length(net, {"y"});
    repeat(net, "i", "two", [&](Net& outer) {
      const auto loop = [&](Net& block) { repeat(block, "j", "two", write); };
      is_static ? if_early(outer, write, loop) : loop(outer);
      write(outer);
    });
    onnx_op(net, "Gather", {"y", "two"}, {"part"});
    mix_in(net, "part");
    EXPECT_TRUE(needs_one_table(net, "fresh", variant % 3 == 0 ? DType::kFloat32 : DType::kFloat64)) << variant;
  }
}

size_t count_of(const std::string& word, const std::string& text) {
  size_t count = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST(Scatters, ALoopThatTransposesItsTableTransposesTheGradientOnce) {
  Net net;
  repeat(net, "i", "two",
         [](Net& outer) { repeat(outer, "j", "two", [](Net& inner) { read_table(inner, Reading::kOfTranspose); }); });
  const Net training = differentiate(net, {.losses = {"h"}, .wrt = {"x"}}).net;
  const TensorMap inputs = tables(DType::kFloat32, 40);
  EXPECT_TRUE(plan_agrees(training, inputs, {"x_grad"}));
  const std::string text = plan_text(training, inputs, {"x_grad"});
  EXPECT_EQ(count_of("ScatterAdd", text), 0) << text;
  EXPECT_GT(text.rfind("Transpose"), text.rfind("  }")) << text;
}

TEST(Scatters, HundredsOfLookupsMakeNoDenseGradient) {
  Net net;
  for (int i = 0; i < 300; ++i) read_table(net, Reading::kRow);
  const Net training = differentiate(net, {.losses = {"h"}, .wrt = {"x"}}).net;
  TensorMap inputs = tables(DType::kFloat32, 40);
  EXPECT_EQ(count_of("ScatterAdd", plan_text(training, inputs, {"x_grad"})), 1);
  EXPECT_TRUE(plan_agrees(training, inputs, {"x_grad"}));

  inputs["rate"] = Tensor::scalar(0.1F);
  inputs["velocity"] = random_tensor(inputs["x"].shape(), 4);
  for (const bool is_plain : {true, false}) {
    Net step = training;
    is_plain
        ? core_op(step, "SgdUpdate", {"x", "x_grad", "rate"}, {"x"})
        : core_op(step, "MomentumUpdate", {"x", "velocity", "x_grad", "rate"}, {"x", "velocity"}, {{"momentum", 0.5F}});
    const std::string text = plan_text(step, inputs, {"x"});
    EXPECT_EQ(count_of("SparseStep", text), 1);
    EXPECT_EQ(count_of("ScatterAdd", text), 0);
    EXPECT_TRUE(plan_agrees(step, inputs, {"x"}));
  }
}

TEST(Scatters, AddingInPlaceRefusesWhatTheSumWould) {
  Net net;
  core_op(net, "ScatterAdd", {"rows", "places", "shape"}, {"term"});
  core_op(net, "Sum", {"total", "term"}, {"total"});
  TensorMap inputs{{"rows", Tensor::from<int32_t>({2, 1}, {5, 7})},
                   {"places", ints({2, 2})},
                   {"shape", ints({3, 1})},
                   {"total", Tensor::from<int32_t>({3, 1}, {1, 2, 3})}};
  EXPECT_EQ(compiled(net, inputs, {"total"})["total"], Tensor::from<int32_t>({3, 1}, {1, 2, 15}));
  EXPECT_EQ(inputs["total"], Tensor::from<int32_t>({3, 1}, {1, 2, 3}));
  const auto refuses = [&](const std::string& name, const Tensor& value, const std::string& words) {
    TensorMap spoilt = inputs;
    spoilt[name] = value;
    return fails_with([&] { compiled(net, spoilt, {"total"}); }, {words});
  };
  EXPECT_TRUE(refuses("places", ints({2, 3}), "out of range"));
  EXPECT_TRUE(refuses("places", ints({2}), "need values of shape"));
  EXPECT_TRUE(refuses("shape", ints({4, 1}), "one type and shape"));
  EXPECT_TRUE(refuses("total", floats({3, 1}, {1, 2, 3}), "one type and shape"));
}

}  // namespace
}  // namespace backflow::test
