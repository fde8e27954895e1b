// Caffe2's tensor operators: values worked out by arithmetic, gradients by finite differences, and refusals.
#include <cmath>
#include <limits>
#include <numbers>

#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kLn2 = std::numbers::ln2_v<float>;

// Integer and bool inputs are fed like the others, so that plans meet values that they cannot know beforehand.
struct Applied {
  Applied(const std::string& type, const std::vector<Tensor>& values, const Arguments& arguments, size_t count) {
    std::vector<std::string> names;
    for (const Tensor& value : values) {
      inputs[names.emplace_back("x" + std::to_string(names.size()))] = value;
    }
    for (size_t i = 0; i < count; ++i) outputs.push_back("y" + std::to_string(i));
    net.add(type, names, outputs, arguments);
  }

  Net net;
  TensorMap inputs;
  std::vector<std::string> outputs;
};

struct Case {
  std::string type;
  std::vector<Tensor> inputs;
  Arguments arguments;
  std::vector<Tensor> expected;
};

Tensor vec(const std::vector<float>& values) { return floats({std::ssize(values)}, values); }
Tensor one(float value) { return Tensor::scalar(value); }
Tensor int32s(const std::vector<int32_t>& values) { return Tensor::from({std::ssize(values)}, values); }
Tensor bools(const std::vector<bool>& values) { return Tensor::from({std::ssize(values)}, values); }
Tensor zeros(const Shape& shape) { return Tensor::zeros(DType::kFloat32, shape); }
Tensor counting(const Shape& shape) {
  std::vector<float> values(shape.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + 1);
  return floats(shape, values);
}
Argument reals(const char* name, const std::vector<float>& values) { return {name, Argument::Value(values)}; }

std::vector<Case> elementwise_cases() {
  const Tensor square = counting({2, 2});
  const Tensor a = int32s({1, 2, 3});
  const Tensor b = int32s({2});
  const Tensor p = bools({true, true, false, false});
  const Tensor q = bools({true, false, true, false});
  const Tensor signs = vec({-kLn2, 2});
  return {
      {"Add", {square, vec({10, 20})}, {}, {floats({2, 2}, {11, 22, 13, 24})}},
      {"Add", {square, vec({10, 20})}, {{"broadcast", 1}, {"axis", 0}}, {floats({2, 2}, {11, 12, 23, 24})}},
      {"Sub", {vec({5}), counting({1, 1, 1})}, {{"broadcast", 1}}, {vec({4})}},
      {"Mul",
       {counting({1, 2, 1, 2}), vec({1, -1})},
       {{"broadcast", 1}, {"axis_str", "C"}},
       {floats({1, 2, 1, 2}, {1, 2, -3, -4})}},
      {"Div", {square, counting({2, 1})}, {{"broadcast", 1}}, {floats({2, 2}, {1, 2, 1.5, 2})}},
      {"EQ", {a, b}, {}, {bools({false, true, false})}},
      {"NE", {a, b}, {}, {bools({true, false, true})}},
      {"LT", {a, b}, {}, {bools({true, false, false})}},
      {"LE", {a, b}, {}, {bools({true, true, false})}},
      {"GT", {a, b}, {}, {bools({false, false, true})}},
      {"GE", {a, b}, {}, {bools({false, true, true})}},
      {"And", {p, q}, {}, {bools({true, false, false, false})}},
      {"Or", {p, q}, {}, {bools({true, true, true, false})}},
      {"Xor", {p, q}, {}, {bools({false, true, true, false})}},
      {"Log1p", {vec({-0.75, 0.25, 1})}, {}, {vec({-2 * kLn2, std::log(1.25F), kLn2})}},
      {"Logit", {vec({0, 0.5, 2.0F / 3, 7})}, {{"eps", 0.2}}, {vec({-2 * kLn2, 0, kLn2, 2 * kLn2})}},
      {"ArgMin", {floats({2, 2}, {3, 1, 0, 2})}, {{"keepdims", 0}}, {ints({1, 0})}},
      {"RMSNorm", {floats({1, 2}, {1, 7}), vec({5, 10}), vec({1, 0})}, {}, {floats({1, 2}, {2, 14}), vec({0.2})}},
      {"RMSNorm", {vec({3}), vec({4}), vec({1})}, {{"axis", 0}, {"eps", 7.0}}, {vec({4}), one(0.25)}},
      {"Pow", {vec({2, -3})}, {{"exponent", 2.0}}, {vec({4, 9})}},
      {"Pow", {vec({4, 9})}, {{"exponent", 0.5}}, {vec({2, 3})}},
      {"Pow", {vec({2, 3}), vec({3, 2})}, {}, {vec({8, 9})}},
      {"Mod", {int32s({7, -7})}, {{"divisor", 3}}, {int32s({1, -1})}},
      {"Mod", {int32s({7, -7})}, {{"divisor", 3}, {"sign_follow_divisor", 1}}, {int32s({1, 2})}},
      {"Mod", {ints({(int64_t{1} << 60) + 5})}, {{"divisor", (int64_t{1} << 60) + 1}}, {ints({4})}},
      {"Mean", {vec({1}), vec({2}), vec({6})}, {}, {vec({3})}},
      {"Max", {vec({1, 5}), vec({2, 0}), vec({0, 3})}, {}, {vec({2, 5})}},
      {"Min", {vec({1, 5}), vec({2, 0})}, {}, {vec({1, 0})}},
      {"WeightedSum", {one(1), vec({2}), one(3), vec({-1})}, {}, {one(-1)}},
      {"Where",
       {bools({false, true}), square, zeros({2, 2})},
       {{"broadcast_on_rows", 1}},
       {floats({2, 2}, {0, 0, 3, 4})}},
      {"ElementwiseLinear", {counting({1, 2, 1}), vec({2, 3}), vec({1, 0})}, {}, {floats({1, 2, 1}, {3, 6})}},
      {"Cast", {vec({-1.75, 2.5})}, {{"to", "int32"}}, {int32s({-1, 2})}},
      {"Cast", {a}, {{"to", 1}}, {vec({1, 2, 3})}},
      {"Reciprocal", {vec({4})}, {}, {vec({0.25})}},
      {"Rsqrt", {vec({4})}, {}, {vec({0.5})}},
      {"Softsign", {vec({-3, 1})}, {}, {vec({-0.75, 0.5})}},
      {"Swish", {vec({kLn2})}, {}, {vec({kLn2 * 2 / 3})}},
      {"Clip", {vec({-5, 0.5, 5})}, {{"min", 0.0}, {"max", 1.0}}, {vec({0, 0.5, 1})}},
      {"HardSigmoid", {vec({-9, 1, 9})}, {}, {vec({0, 0.7F, 1})}},
      {"Elu", {signs}, {{"alpha", 3.0}}, {vec({-1.5, 2})}},
      {"Selu", {signs}, {{"alpha", 3.0}, {"scale", 2.0}}, {vec({-3, 4})}},
      {"LeakyRelu", {vec({-2, 2})}, {}, {vec({-0.02F, 2})}},
      {"Gelu", {vec({1})}, {}, {vec({0.8413447F})}},
      {"Gelu", {vec({1})}, {{"fast_gelu", 1}}, {vec({0.841192F})}},
      {"Tanh", {vec({kLn2})}, {{"order", "NCHW"}, {"use_cudnn", 1}}, {vec({0.6F})}},
  };
}

std::vector<Case> layout_cases() {
  const Tensor wide = counting({2, 3});
  return {
      {"ConstantFill", {}, {{"value", 3}}, {Tensor::scalar<int64_t>(3)}},
      {"ConstantFill", {ints({7})}, {{"extra_shape", {2}}}, {zeros({1, 2})}},
      {"ConstantFill", {ints({2})}, {{"input_as_shape", 1}, {"dtype", 5}, {"value", 1}}, {bools({true, true})}},
      {"ConstantFill", {ints({0, 0}), vec({4})}, {}, {vec({4, 4})}},
      {"GivenTensorFill", {}, {{"shape", {1, 2}}, reals("values", {1, 2})}, {counting({1, 2})}},
      {"GivenTensorDoubleFill", {}, {reals("values", {0.5})}, {Tensor::scalar(0.5)}},
      {"GivenTensorIntFill", {ints({0, 0})}, {{"values", {4, 5}}}, {int32s({4, 5})}},
      {"UniformFill", {zeros({2, 3}), one(1), one(0)}, {}, {zeros({0, 3})}},
      {"Range", {int32s({3})}, {}, {int32s({0, 1, 2})}},
      {"Range", {ints({8}), ints({1}), ints({-3})}, {}, {ints({8, 5})}},
      {"Range", {ints({1}), ints({8}), ints({3})}, {}, {ints({1, 4, 7})}},
      {"Range", {one(1), one(2.25), one(0.5)}, {}, {vec({1, 1.5, 2})}},
      {"Shape", {zeros({2, 3, 4})}, {{"axes", {2, 0}}}, {ints({4, 2})}},
      {"Size", {wide}, {}, {Tensor::scalar<int64_t>(6)}},
      {"Reshape", {counting({2, 3, 2})}, {{"shape", {0, -1}}}, {counting({2, 6}), ints({2, 3, 2})}},
      {"Reshape", {zeros({3, 0}), int32s({0, 5})}, {}, {zeros({0, 5}), int32s({3, 0})}},
      {"ResizeLike", {wide, ints({0, 0, 0, 0, 0, 0})}, {}, {counting({6})}},
      {"Flatten", {wide}, {{"axis", 2}}, {counting({6, 1})}},
      {"FlattenToVec", {wide}, {}, {counting({6})}},
      {"ExpandDims", {wide}, {{"dims", {3, 0, 0}}}, {counting({1, 2, 3, 1})}},
      {"Squeeze", {counting({1, 2, 1})}, {{"dims", {2}}}, {counting({1, 2})}},
      {"Transpose", {wide}, {}, {floats({3, 2}, {1, 4, 2, 5, 3, 6})}},
      {"Expand", {counting({2, 1}), ints({-1, 2})}, {}, {floats({2, 2}, {1, 1, 2, 2})}},
      {"Concat", {counting({1, 1}), counting({1, 2})}, {}, {floats({1, 3}, {1, 1, 2}), int32s({1, 2})}},
      {"Concat", {vec({1, 3}), vec({2, 4})}, {{"axis", -1}, {"add_axis", 1}}, {counting({2, 2}), int32s({1, 1})}},
      {"Split", {counting({2, 2})}, {{"axis", 1}, {"add_axis", 1}}, {vec({1, 3}), vec({2, 4})}},
      {"Split", {counting({3})}, {{"axis", 0}, {"split", {2, 0, 1}}}, {vec({1, 2}), vec({}), vec({3})}},
      {"Slice", {wide}, {{"starts", {0, 1}}, {"ends", {-1, -2}}}, {floats({2, 1}, {2, 5})}},
      {"Slice", {wide, int32s({-2}), int32s({9})}, {}, {floats({1, 3}, {4, 5, 6})}},
      {"Tile", {counting({2, 1})}, {{"tiles", 2}, {"axis", 0}}, {floats({4, 1}, {1, 2, 1, 2})}},
      {"Tile", {counting({2, 1}), int32s({2}), int32s({-1})}, {}, {floats({2, 2}, {1, 1, 2, 2})}},
  };
}

std::vector<Case> reducing_cases() {
  const Tensor square = counting({2, 2});
  const Tensor wide = counting({2, 3});
  return {
      {"FC", {counting({1, 1, 2}), square, vec({1, 2})}, {{"axis", 2}}, {floats({1, 1, 2}, {6, 13})}},
      {"FCTransposed", {counting({1, 2}), square, vec({1, 2})}, {}, {floats({1, 2}, {8, 12})}},
      {"MatMul", {counting({1, 2, 1}), counting({2, 2})}, {{"trans_b", 1}}, {floats({1, 2}, {5, 11})}},
      {"BatchMatMul", {counting({2, 1, 2}), counting({2, 1})}, {{"broadcast", 1}}, {floats({2, 1, 1}, {5, 11})}},
      {"BatchMatMul", {vec({1, 2}), wide}, {}, {vec({9, 12, 15})}},
      {"BatchMatMul", {wide, vec({1, 2})}, {{"trans_a", 1}, {"trans_b", 1}}, {vec({9, 12, 15})}},
      {"BatchMatMul", {vec({1, 2}), vec({3, 4})}, {{"trans_a", 1}}, {vec({11})}},
      {"ReduceSum", {wide}, {}, {floats({1, 1}, {21})}},
      {"ReduceMean", {wide}, {{"axes", {-1}}, {"keepdims", 0}}, {vec({2, 5})}},
      {"ReduceMean", {zeros({0, 2})}, {{"axes", {0}}}, {zeros({1, 2})}},
      {"ReduceMax", {wide}, {{"axes", {0}}}, {floats({1, 3}, {4, 5, 6})}},
      {"ReduceSum", {wide}, {{"axes", {1, 1}}}, {floats({2, 1}, {6, 15})}},
      {"ReduceBackMean", {wide, int32s({0, 2})}, {}, {vec({0, 4.5})}},
      {"ReduceMin", {wide}, {{"keepdims", 0}}, {one(1)}},
      {"ReduceL2", {vec({3, -4})}, {}, {vec({5})}},
      {"ReduceFrontSum", {counting({2, 1, 2})}, {{"num_reduce_dim", 2}}, {vec({4, 6})}},
      {"ReduceFrontMean", {wide, int32s({2, 1, 2})}, {}, {vec({2.5, 2, 4.5})}},
      {"ReduceFrontMax", {wide}, {}, {vec({4, 5, 6})}},
      {"ReduceBackSum", {wide, int32s({0, 2})}, {}, {vec({0, 9})}},
      {"ReduceBackMean", {wide}, {{"num_reduce_dim", 2}}, {one(3.5)}},
      {"ReduceBackMax", {wide, int32s({2, 1})}, {}, {vec({2, 4})}},
      {"SumElements", {wide}, {{"average", 1}}, {one(3.5)}},
      {"SumSqrElements", {square}, {}, {one(30)}},
      {"AveragedLoss", {vec({})}, {}, {one(0)}},
      {"Normalize", {floats({2, 1}, {3, 4})}, {{"axis", 0}}, {floats({2, 1}, {0.6F, 0.8F})}},
      {"ArgMax", {wide}, {}, {ints({2, 2}).reshaped({2, 1})}},
  };
}

std::vector<Case> loss_cases() {
  const Tensor logits = floats({2, 2}, {0, 0, std::log(3.0F), 0});
  const Tensor softmax = floats({2, 2}, {0.5, 0.5, 0.75, 0.25});
  const Tensor labels = int32s({0, 1});
  const Tensor x = floats({1, 2}, {3, 4});
  const Tensor y = floats({1, 2}, {4, 3});
  return {
      {"Softmax", {logits.reshaped({1, 2, 2})}, {}, {floats({1, 2, 2}, {1 / 6.F, 1 / 6.F, 0.5, 1 / 6.F})}},
      {"Softmax", {logits}, {{"axis", -1}}, {softmax}},
      {"SoftmaxWithLoss", {logits, labels}, {{"scale", 2.0}}, {softmax, one(3 * kLn2)}},
      {"SoftmaxWithLoss", {logits, labels, vec({3, 1})}, {}, {softmax, one(1.25F * kLn2)}},
      {"SoftmaxWithLoss", {logits, labels, vec({3, 1})}, {{"average_by_batch_size", 1}}, {softmax, one(2.5F * kLn2)}},
      {"SoftmaxWithLoss", {logits, floats({2, 2}, {0.5, 0.5, 0, 1})}, {{"label_prob", 1}}, {softmax, one(1.5F * kLn2)}},
      {"LabelCrossEntropy", {softmax, labels}, {}, {vec({kLn2, 2 * kLn2})}},
      {"CrossEntropy", {vec({0.5, 0.25}), vec({1, 2})}, {}, {vec({5 * kLn2})}},
      {"SigmoidCrossEntropyWithLogits", {logits, floats({2, 2}, {0, 1, 0, 1})}, {}, {vec({kLn2, 1.5F * kLn2})}},
      {"SigmoidCrossEntropyWithLogits", {vec({0}), vec({0})}, {{"log_D_trick", 1}}, {one(-kLn2)}},
      {"SigmoidCrossEntropyWithLogits", {vec({3}), vec({1})}, {{"unjoined_lr_loss", 1}}, {one(-3)}},
      {"SquaredL2Distance", {one(1), one(4)}, {}, {vec({4.5})}},
      {"L1Distance", {x, y}, {}, {vec({2})}},
      {"DotProduct", {x, y}, {}, {vec({24})}},
      {"CosineSimilarity", {x, y}, {}, {vec({0.96F})}},
      {"Accuracy", {floats({3, 2}, {0, 1, 2, 1, 0, 3}), int32s({1, 1, 1})}, {}, {one(2 / 3.F)}},
  };
}

std::vector<Case> indexing_cases() {
  const Tensor table = counting({3, 2});
  const Tensor rows = vec({1, 5, 3});
  const Tensor lengths = int32s({2, 0, 1});
  const Tensor ids = ints({2, 2, 0});
  return {
      {"Gather", {table, ints({-1, 0})}, {}, {floats({2, 2}, {5, 6, 1, 2})}},
      {"Gather", {table, ints({1, 0, 1})}, {{"axis", 1}, {"match_outer", 1}}, {vec({2, 3, 6})}},
      {"Gather", {table, ints({0, 0, 1})}, {{"axis", -1}, {"match_outer", 1}}, {vec({1, 3, 6})}},
      {"BatchGather", {table, ints({1})}, {}, {floats({3, 1}, {2, 4, 6})}},
      {"BooleanMask", {table, bools({false, true, true})}, {}, {floats({2, 2}, {3, 4, 5, 6}), ints({1, 2})}},
      {"OneHot", {ints({2, 0}), ints({3})}, {}, {floats({2, 3}, {0, 0, 1, 1, 0, 0})}},
      {"TopK", {table}, {{"k", 1}, {"axis", 0}}, {floats({1, 2}, {5, 6}), ints({2, 2}).reshaped({1, 2}), ints({4, 5})}},
      {"TopK", {rows, ints({4})}, {}, {vec({5, 3, 1, 0}), ints({1, 2, 0, -1})}},
      {"SparseLengthsSum", {table, ids, lengths}, {}, {floats({3, 2}, {10, 12, 0, 0, 1, 2})}},
      {"SparseLengthsMean", {table, ids, lengths}, {}, {floats({3, 2}, {5, 6, 0, 0, 1, 2})}},
      {"SparseLengthsWeightedSum", {table, vec({1, -2, 3}), ids, lengths}, {}, {floats({3, 2}, {-5, -6, 0, 0, 3, 6})}},
      {"LengthsSum", {rows, lengths}, {}, {vec({6, 0, 3})}},
      {"LengthsMean", {rows, lengths}, {}, {vec({3, 0, 3})}},
      {"LengthsMax", {vec({-2, -1, 3}), lengths}, {}, {vec({-1, 0, 3})}},
      {"UnsortedSegmentSum", {rows, ids}, {}, {vec({3, 0, 6})}},
      {"UnsortedSegmentSum", {rows, ids}, {{"num_segments", 4}}, {vec({3, 0, 6, 0})}},
      {"PackSegments",
       {lengths, rows},
       {{"return_presence_mask", 1}},
       {floats({3, 2}, {1, 5, 0, 0, 3, 0}), bools({true, true, false, false, true, false}).reshaped({3, 2})}},
      {"PackSegments", {lengths, rows}, {{"max_length", 1}}, {floats({3, 1}, {1, 0, 3})}},
      {"UnpackSegments", {lengths, table}, {}, {vec({1, 2, 5})}},
  };
}

// Values at kinks and infinities, where finite differences say nothing.
std::vector<Case> edge_cases() {
  const Tensor masked = floats({1, 2}, {0, -kInf});
  const Tensor certain = floats({1, 2}, {1, 0});
  return {
      {"SoftmaxWithLoss", {floats({1, 2}, {0, -500}), int32s({1})}, {}, {certain, one(500)}},
      {"SoftmaxWithLoss", {masked, certain}, {{"label_prob", 1}}, {certain, one(0)}},
      {"SoftmaxWithLoss", {masked, int32s({0}), vec({0})}, {}, {certain, one(0)}},
      {"LabelCrossEntropy", {certain, int32s({1})}, {}, {vec({20 * std::numbers::ln10_v<float>})}},
      {"Accuracy", {zeros({3, 3}), int32s({0, 1, 2})}, {{"top_k", 2}}, {one(2 / 3.F)}},
      {"TopK", {vec({1, 2, 2})}, {{"k", 2}}, {vec({2, 2}), ints({1, 2})}},
      {"Range", {one(0), one(0.3F), one(0.1F)}, {}, {vec({0, 0.1F, 0.2F})}},
      {"Clip", {vec({0})}, {{"min", 2.0}, {"max", 1.0}}, {vec({1})}},
      {"Normalize", {zeros({2})}, {}, {zeros({2})}},
      {"ReplaceNaN", {vec({NAN, kInf})}, {{"value", 3.0}}, {vec({3, kInf})}},
      {"IsNaN", {vec({NAN, kInf})}, {}, {bools({true, false})}},
      {"Log1pGradient", {vec({-0.75, 0}), vec({2, 3})}, {}, {vec({8, 3})}},
      {"LogitGradient", {vec({0, 0.25, 0.5}), vec({1, 3, 1})}, {{"eps", 0.25}}, {vec({0, 16, 4})}},
      {"RMSNormGradient",
       {floats({1, 2}, {25, 0}), floats({1, 2}, {1, 7}), vec({1, 1}), vec({0.2})},
       {},
       {floats({1, 2}, {4.9, -0.7}), vec({5, 0}), vec({25, 0})}},
      {"PackSegments", {int32s({1, 0}), vec({4})}, {{"pad_minf", 1}}, {floats({2, 1}, {4, -kInf})}},
      {"PackSegments", {int32s({1, 0}), int32s({4})}, {{"pad_minf", 1}}, {int32s({4, 0}).reshaped({2, 1})}},
  };
}

std::vector<Case> smooth_cases() {
  std::vector<Case> cases;
  for (const auto family : {elementwise_cases, layout_cases, reducing_cases, loss_cases, indexing_cases}) {
    for (Case& c : family()) cases.push_back(std::move(c));
  }
  return cases;
}

// Each input is reshaped to its own shape, but a fed one, so that the plan cannot know its dimensions.
TensorMap compiled_blind(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch) {
  Net blind;
  TensorMap fed;
  for (const auto& [name, value] : inputs) {
    fed[name + "_flat"] = value.reshaped({value.size()});
    fed[name + "_shape"] = ints({value.shape().begin(), value.shape().end()});
    blind.add("Reshape", {name + "_flat", name + "_shape"}, {name});
  }
  blind.operators.insert(blind.operators.end(), net.operators.begin(), net.operators.end());
  return compiled(blind, fed, fetch);
}

std::string title(const Case& c) { return c.type + " giving " + to_string(c.expected[0]); }

TEST(Caffe2Operators, GiveTheValuesOfArithmetic) {
  for (const auto family : {smooth_cases, edge_cases}) {
    for (const Case& c : family()) {
      SCOPED_TRACE(title(c));
      const Applied applied(c.type, c.inputs, c.arguments, c.expected.size());
      for (const auto engine : {interpreted, compiled, compiled_blind}) {
        const TensorMap results = engine(applied.net, applied.inputs, applied.outputs);
        for (size_t i = 0; i < c.expected.size(); ++i)
          EXPECT_TRUE(is_close(results.at(applied.outputs[i]), c.expected[i]));
      }
    }
  }
}

TEST(Caffe2Operators, HaveTheDerivativesOfFiniteDifferences) {
  for (const Case& c : smooth_cases()) {
    SCOPED_TRACE(title(c));
    Applied applied(c.type, c.inputs, c.arguments, c.expected.size());
    GradientOptions options;
    for (const auto& [name, value] : applied.inputs) {
      if (is_float(value.dtype()) && value.size() > 0) options.wrt.push_back(name);
    }
    for (size_t i = 0; i < c.expected.size(); ++i) {
      if (!is_float(c.expected[i].dtype())) continue;
      // A sine afterwards gives even a linear operator higher derivatives.
      applied.net.add("Sin", {applied.outputs[i]}, {applied.outputs[i]});
      options.losses.emplace_back(applied.outputs[i]);
    }
    if (options.wrt.empty() || options.losses.empty()) continue;
    EXPECT_TRUE(gradients_hold(applied.net, applied.inputs, options));
    const auto [net, gradients] = differentiate(applied.net, options);
    const std::string& first = gradients[0].name;
    EXPECT_TRUE(is_close(compiled_blind(net, applied.inputs, {first}).at(first),
                         interpreted(net, applied.inputs, {first}).at(first), 1e-4));
  }
}

TEST(Caffe2Operators, HaveTheDocumentedGradientsAtKinks) {
  const std::vector<Case> cases{
      {"Clip", {vec({0, 0.5, 1})}, {{"min", 0.0}, {"max", 1.0}}, {vec({0, 1, 0})}},
      {"LeakyRelu", {vec({0})}, {}, {vec({1})}},
      {"Elu", {vec({0, 1000})}, {{"alpha", 3.0}}, {vec({1, 1})}},
      {"Selu", {vec({0, 1000})}, {{"alpha", 3.0}, {"scale", 2.0}}, {vec({6, 2})}},
      {"ReduceL2", {zeros({2})}, {}, {zeros({2})}},
      {"LengthsMax", {vec({1, 1, 0}), int32s({3, 0})}, {}, {vec({0.5, 0.5, 0})}},
      {"LabelCrossEntropy", {floats({1, 2}, {1, 0}), int32s({1})}, {}, {zeros({1, 2})}},
      {"StopGradient", {vec({3})}, {}, {vec({0})}},
  };
  for (const Case& c : cases) {
    SCOPED_TRACE(c.type);
    const Applied applied(c.type, c.inputs, c.arguments, 1);
    const auto [net, gradients] = differentiate(applied.net, {{"y0"}, {"x0"}});
    EXPECT_TRUE(is_close(compiled(net, applied.inputs, {gradients[0].name}).at(gradients[0].name), c.expected[0]));
  }
}

TEST(Caffe2Operators, RandomFillsHaveTheirMeanAndVariance) {
  struct Moments {
    const char* type;
    Arguments arguments;
    double mean;
    double variance;
  };
  const std::vector<Moments> fills{
      {"UniformFill", {{"min", 1.0}, {"max", 4.0}}, 2.5, 0.75},
      {"UniformIntFill", {{"min", -3}, {"max", 0}}, -1.5, 1.25},
      {"GaussianFill", {{"mean", 1.0}, {"std", 2.0}}, 1, 4},
      {"XavierFill", {}, 0, 1.0 / (50 * 4)},
      {"MSRAFill", {}, 0, 2.0 / (100 * 4)},
  };
  for (Moments fill : fills) {
    SCOPED_TRACE(fill.type);
    fill.arguments.push_back({"shape", {100, 50, 4}});
    const Applied applied(fill.type, {}, fill.arguments, 1);
    const auto draws = interpreted(applied.net, {}, {"y0"}).at("y0").to_vector<double>();
    ASSERT_EQ(draws.size(), 20000);
    double shift = 0;
    double variance = 0;
    for (const double draw : draws) {
      shift += (draw - fill.mean) / 20000;
      variance += (draw - fill.mean) * (draw - fill.mean) / 20000;
    }
    // Five standard errors each.
    EXPECT_NEAR(shift, 0, 5 * std::sqrt(fill.variance / 20000));
    EXPECT_NEAR(variance / fill.variance, 1, 5 * std::sqrt(2.0 / 20000));
  }
}

TEST(Caffe2Operators, RefuseWithTheCause) {
  struct Refusal {
    const char* type;
    std::vector<Tensor> inputs;
    Arguments arguments;
    const char* words;
    size_t outputs = 1;
  };
  const Tensor wide = counting({2, 3});
  const std::vector<Refusal> refusals{
      {"Add", {wide, vec({1, 2})}, {{"broadcast", 1}}, "[2] does not match [2, 3] at its end"},
      {"Add", {wide, vec({1, 2})}, {{"broadcast", 1}, {"axis", INT64_MAX}}, "does not match"},
      {"Add", {wide, wide}, {{"broadcast", 1}, {"axis_str", "X"}}, "not a letter of NCHW"},
      {"Pow", {wide}, {}, "exponent"},
      {"Pow", {ints({4})}, {{"exponent", 0.5}}, "takes float32 or float64"},
      {"Mod", {ints({4})}, {{"divisor", 0}}, "divisor is zero"},
      {"Max", {wide, vec({1, 2, 3})}, {}, "must be float32[2, 3], not float32[3]"},
      {"WeightedSum", {wide, one(1), wide}, {}, "pairs"},
      {"Cast", {wide}, {{"to", 12}}, "is 12, but the element types are"},
      {"ConstantFill", {}, {{"shape", {2, -19}}}, "-19"},
      {"ConstantFill", {wide}, {{"shape", {2}}}, "not both"},
      {"ConstantFill", {}, {{"dtype", 2}, {"value", int64_t{1} << 33}}, "int32 cannot hold the value 8589934592"},
      {"GivenTensorFill", {}, {{"shape", {3}}, reals("values", {1})}, "needs 3 values, but 1"},
      {"UniformFill", {}, {{"min", 2.0}}, "above"},
      {"Concat", {wide}, {{"axis", 0}, {"order", "NHWC"}}, "not both"},
      {"Tile", {wide}, {{"tiles", -1}, {"axis", 0}}, "tiles is negative"},
      {"Slice", {wide}, {{"starts", {0, 2}}, {"ends", {-1, 1}}}, "after its end"},
      {"Softmax", {vec({1, 2})}, {}, "axis 1 is out of range"},
      {"ReduceSum", {wide}, {{"keepdim", 0}}, R"(Did you mean "keepdims")"},
      {"ReduceBackSum", {wide}, {{"num_reduce_dims", 2}}, R"(Did you mean "num_reduce_dim")"},
      {"ReduceBackSum", {wide, int32s({4, 1})}, {}, "each length"},
      {"SoftmaxWithLoss", {wide, int32s({0, 7})}, {}, "7 is out of range", 2},
      {"SoftmaxWithLoss", {wide, int32s({0})}, {}, "one label for each row", 2},
      {"SquaredL2Distance", {counting({2, 1}), vec({1, 2})}, {}, "the second input must be float32[2, 1]"},
      {"BatchGather", {wide, ints({-1})}, {}, "-1 is out of range"},
      {"TopK", {wide}, {{"k", 0}}, "at least 1"},
      {"SparseLengthsSum", {wide, ints({2}), int32s({1})}, {}, "the index 2 is out of range"},
      {"SparseLengthsSum", {wide, int32s({-1}), int32s({1})}, {}, "the index -1 is out of range"},
      {"SparseLengthsSum", {wide, ints({0}), ints({INT64_MAX, INT64_MAX, 3})}, {}, "add up to more"},
      {"LengthsSum", {wide, int32s({-1, 3})}, {}, "negative"},
      {"LengthsMax", {wide, int32s({1})}, {}, "add up to 1, but there are 2"},
      {"UnpackSegments", {int32s({4, 1}), wide}, {}, "each length"},
  };
  for (const Refusal& refusal : refusals) {
    const Applied applied(refusal.type, refusal.inputs, refusal.arguments, refusal.outputs);
    for (const auto engine : {interpreted, compiled, compiled_blind}) {
      EXPECT_TRUE(
          fails_with([&] { engine(applied.net, applied.inputs, applied.outputs); }, {refusal.type, refusal.words}));
    }
  }
}

}  // namespace
}  // namespace backflow::test
