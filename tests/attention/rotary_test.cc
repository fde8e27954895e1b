// Rotary position embedding, as Llama's exports spell it.
#include "tests/attention/fused.h"

namespace backflow::test {
namespace {

struct Spelling {
  int64_t width = 24;
  std::vector<int64_t> order{0, 2, 1, 3};
  int64_t cut = 0;  // if not in the middle
  bool negates_high = true;
  DType dtype = DType::kFloat32;
};

Trial rotary(const Spelling& spelling) {
  const auto& [width, order, cut, negates_high, dtype] = spelling;
  Net net;
  const auto add = [&](const char* type, std::vector<std::string> in, const char* out, Arguments arguments = {}) {
    net.add(type, std::move(in), {out}, std::move(arguments)).domain = "backflow";
  };
  for (const auto& [name, number] :
       {std::pair<const char*, int64_t>{"zero", 0}, {"cut", cut > 0 ? cut : width / 2}, {"end", width}, {"axis", 3}})
    add("Constant", {}, name, {{"value", ints({number})}});
  add("Transpose", {"x"}, "heads", {{"axes", order}});
  add("Mul", {"heads", "c"}, "straight");
  add("Slice", {"heads", "zero", "cut", "axis"}, "low");
  add("Slice", {"heads", "cut", "end", "axis"}, "high");
  add("Neg", {negates_high ? "high" : "low"}, negates_high ? "high" : "low");
  add("Concat", {"high", "low"}, "turned", {{"axis", -1}});
  add("Mul", {"turned", "s"}, "crossed");
  add("Add", {"straight", "crossed"}, "y");
  const Shape shape{2, 5, order[3] == 3 ? 3 : width, width};
  const int64_t rows = shape[static_cast<int>(order[2])];
  return {net,
          {{"x", random_tensor(shape, 1).cast(dtype)},
           {"c", random_tensor({rows, width}, 2).cast(dtype)},
           {"s", random_tensor({2, 1, rows, width}, 3).cast(dtype)}}};
}

TEST(Rotary, IsOneStepEachWayWithItsTransposes) {
  for (const Spelling& spelling :
       {Spelling{}, {.width = 6}, {.width = 70, .order = {0, 1, 2, 3}}, {.dtype = DType::kFloat64}}) {
    const Trial trial = rotary(spelling).with_gradients({"x"});
    EXPECT_EQ(trial.kernels(), "Rotate Rotate ");
    EXPECT_TRUE(trial.agrees());
  }
}

TEST(Rotary, LookAlikesAndOtherGradientsStayRight) {
  for (const Spelling& spelling : {Spelling{.cut = 8}, {.negates_high = false}, {.order = {0, 1, 3, 2}}, {}})
    EXPECT_TRUE(rotary(spelling).with_gradients({"x", "c", "s"}).agrees());
}

}  // namespace
}  // namespace backflow::test
