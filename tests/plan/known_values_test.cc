// Plans that rely on the values of small inputs.
#include <deque>
#include <set>

#include "exec/plan_cache.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

void add_onnx(Net& net, const std::string& type, std::vector<std::string> inputs, const std::string& output,
              Arguments arguments = {}) {
  net.add(type, std::move(inputs), {output}, std::move(arguments)).domain = "onnx";
}

// `tail` reaches one Reshape through arithmetic, and `flat` is read only once that has a shape. `rows` is data.
Net reshaping_net() {
  Net net;
  add_onnx(net, "Gather", {"x", "rows"}, "picked");
  add_onnx(net, "Shape", {"rows"}, "count");
  add_onnx(net, "Concat", {"count", "tail"}, "dims", {{"axis", 0}});
  add_onnx(net, "Reshape", {"picked", "dims"}, "cube");
  add_onnx(net, "Softmax", {"cube"}, "shares");
  add_onnx(net, "Reshape", {"shares", "flat"}, "y");
  return net;
}

TensorMap reshaping_inputs() {
  return {{"x", random_tensor({5, 12}, 1)}, {"rows", ints({4, 1})}, {"tail", ints({3, 4})}, {"flat", ints({-1})}};
}

// The plans of a net for one set of inputs after another.
class Plans {
 public:
  Plans(Net net, const TensorMap& inputs, const std::vector<std::string>& data = {},
        std::vector<std::string> stores = {"y"})
      : inputs_(inputs), source_{std::move(net), names_of(inputs), std::move(stores), 1}, cache_(source_, data) {}

  /// Gives the inputs whose values the plan relies on.
  std::set<std::string> meet(const TensorMap& changes = {}) {
    for (const auto& [name, tensor] : changes) inputs_[name] = tensor;
    std::deque<Blob> blobs;
    std::vector<const Blob*> pointers;
    for (const auto& [name, tensor] : inputs_) pointers.push_back(&blobs.emplace_back(tensor));
    last_ = *made_.insert(cache_.plan_for(pointers)).first;
    std::set<std::string> known;
    for (size_t i = 0; i < blobs.size(); ++i) {
      if (last_->input_types()[i].value) known.insert(source_.inputs[i]);
    }
    return known;
  }
  size_t count() const { return made_.size(); }
  bool is_static() const { return last_->cache_count == 0; }

 private:
  static std::vector<std::string> names_of(const TensorMap& tensors) {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : tensors) names.push_back(name);
    return names;
  }

  TensorMap inputs_;
  PlanSource source_;
  PlanCache cache_;
  std::set<std::shared_ptr<const Plan>> made_;
  std::shared_ptr<const Plan> last_;
};

using Known = std::set<std::string>;

TEST(KnownValues, AreThoseThatShapesDependOn) {
  Plans plans(reshaping_net(), reshaping_inputs());
  EXPECT_EQ(plans.meet(), (Known{"flat", "tail"}));
  EXPECT_TRUE(plans.is_static());
  for (int64_t row = 0; row < 5; ++row) plans.meet({{"rows", ints({row, 0})}});
  EXPECT_EQ(plans.count(), 1);
}

TEST(KnownValues, AreFoundInLoopsAndTheirGradients) {
  Net net;
  net.add("Copy", {"x"}, {"h"});
  net.add("ConstantFill", {}, {"i"}, {{"value", 0}, {"dtype", 10}});
  const auto body = [](Net& inner) {
    add_onnx(inner, "Reshape", {"h", "square"}, "matrix");
    add_onnx(inner, "Softmax", {"matrix"}, "matrix");
    add_onnx(inner, "Reshape", {"matrix", "flat"}, "h");
    inner.add("Increment", {"i"}, {"i"}).domain = "backflow";
  };
  net.add_while("go", [](Net& test) { test.add("LT", {"i", "trips"}, {"go"}); }, body);
  const auto [training, gradients] = differentiate(net, {.losses = {{"h", "seed"}}, .wrt = {"x"}});
  const TensorMap inputs{{"x", random_tensor({9}, 1)},
                         {"seed", random_tensor({9}, 2)},
                         {"square", ints({3, 3})},
                         {"flat", ints({9})},
                         {"trips", Tensor::scalar<int64_t>(3)}};
  Plans plans(training, inputs, {}, {gradients[0].name});
  EXPECT_EQ(plans.meet(), (Known{"flat", "square"}));
  EXPECT_TRUE(plan_agrees(training, inputs, {gradients[0].name}));
}

TEST(KnownValues, AreGivenUpOneByOneIfTheyKeepChanging) {
  Net net;
  add_onnx(net, "Reshape", {"x", "dims"}, "matrix");
  add_onnx(net, "Slice", {"matrix", "start", "end"}, "y");
  Plans plans(net, {{"x", random_tensor({80}, 1)}, {"dims", ints({40, 2})}, {"start", ints({0})}, {"end", ints({1})}});
  plans.meet();
  EXPECT_EQ(plans.meet({{"end", ints({2})}}), (Known{"dims", "end", "start"}));
  for (int64_t end = 3; end < 40; ++end) plans.meet({{"end", ints({end})}});
  EXPECT_EQ(plans.meet(), (Known{"dims", "start"}));
  EXPECT_EQ(plans.count(), 4);
}

TEST(KnownValues, MayChangeWithTheShapes) {
  Net net;
  add_onnx(net, "Reshape", {"x", "dims"}, "y");
  Plans plans(net, {{"x", Tensor()}, {"dims", Tensor()}});
  for (int64_t rows = 1; rows < 9; ++rows) {
    EXPECT_EQ(plans.meet({{"x", random_tensor({2 * rows}, 1)}, {"dims", ints({rows, 2})}}), Known{"dims"});
  }
}

TEST(KnownValues, AreNeverDataOrState) {
  EXPECT_EQ(Plans(reshaping_net(), reshaping_inputs(), {"flat"}).meet(), Known{"tail"});
  EXPECT_EQ(Plans(reshaping_net(), reshaping_inputs(), {}, {"y", "flat"}).meet(), Known{"tail"});
}

TEST(KnownValues, IncludeFloatsThatComeWithTheNet) {
  Net net;
  add_onnx(net, "Range", {"start", "end", "step"}, "y");
  const TensorMap inputs{
      {"start", Tensor::scalar(0.0F)}, {"end", Tensor::scalar(2.0F)}, {"step", Tensor::scalar(0.5F)}};
  EXPECT_EQ(Plans(net, inputs).meet(), Known{});
  net.initializers = inputs;
  EXPECT_EQ(Plans(net, inputs).meet(), (Known{"end", "start", "step"}));
}

TEST(KnownValues, IncludeTheCoefficientsOfTheNetForAsLongAsTheyAreItsOwn) {
  Net net;
  add_onnx(net, "Mul", {"x", "scale"}, "y");
  net.initializers = {{"x", random_tensor({3}, 1)}, {"scale", Tensor::scalar(0.25F)}};
  Plans plans(net, net.initializers);
  EXPECT_EQ(plans.meet(), Known{"scale"});
  for (const float scale : {1.0F, 2.0F, 3.0F}) EXPECT_EQ(plans.meet({{"scale", Tensor::scalar(scale)}}), Known{});
  EXPECT_EQ(plans.count(), 2);
}

TEST(KnownValues, MayBeReplacedOrRefilledBetweenRuns) {
  const Program program = compile(reshaping_net(), {.fetch = {"y"}});
  TensorMap inputs = reshaping_inputs();
  std::array<int64_t, 2> tail{};
  inputs["tail"] = Tensor::wrap({2}, tail.data());
  Workspace workspace;
  workspace.set(inputs);
  for (const int64_t width : {4, 6, 4, 2, 3, 12, 4, 1}) {
    tail = {12 / width, width};
    program.run(workspace);
    EXPECT_TRUE(is_close(workspace.tensor("y"), interpreted(reshaping_net(), inputs, {"y"}).at("y"))) << width;
  }
  const Program fresh = compile(reshaping_net(), {.fetch = {"y"}});
  workspace.set("tail", ints({5, 5}));
  EXPECT_TRUE(fails_with([&] { fresh.run(workspace); }, {"Reshape", "[2, 5, 5]"}));
}

}  // namespace
}  // namespace backflow::test
