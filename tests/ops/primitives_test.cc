// One table holds every primitive: its fast path against its reference kernel, and its derivatives to third order.
#include <random>
#include <set>

#include "controlflow/lift.h"
#include "ops/reference.h"
#include "ops/registry.h"
#include "passes/types.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

struct Case {
  std::string primitive;
  std::vector<Tensor> inputs;
  Arguments arguments;
  int outputs = 1;
  Tensor expected;  // of the first output, where arithmetic gives it
};

Tensor any(const Shape& shape) {
  static unsigned seed = 0;
  return random_tensor(shape, ++seed, -2, 2);
}
Tensor positive(const Shape& shape) { return random_tensor(shape, shape.size(), 0.5, 2); }
Tensor bools(const std::vector<bool>& values) { return Tensor::from({std::ssize(values)}, values); }
Tensor one(float value) { return Tensor::scalar(value); }
Tensor counting(const Shape& shape) {
  std::vector<float> values(shape.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + 1);
  return floats(shape, values);
}

std::vector<Case> core_cases() {
  std::vector<Case> cases;
  for (const char* name :
       {"Identity", "StopGradient", "Alias",     "Neg",   "Abs",     "Sign",      "Floor",    "Ceil",
        "Exp",      "Sin",          "Cos",       "Tanh",  "Sigmoid", "Erf",       "Softplus", "Relu",
        "Softmax",  "LogSoftmax",   "Transpose", "Shape", "Expm1",   "NormalCdf", "Softsign", "AbsentIfUnset"}) {
    cases.push_back({name, {any({3, 7})}});
  }
  for (const char* name : {"Log", "Sqrt"}) cases.push_back({name, {positive({19})}});
  for (const char* name : {"Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Equal", "Less", "LessEqual"}) {
    cases.push_back({name, {any({2, 1, 5}), positive({3, 1})}});
    cases.push_back({name, {any({}), positive({2, 9})}});
  }
  for (const char* name : {"ReluGradient", "TanhGradient", "SigmoidGradient", "SoftmaxGradient", "LogSoftmaxGradient",
                           "Sum", "Seed", "GradientOf", "ZerosIfUnset"}) {
    cases.push_back({name, {any({3, 5}), any({3, 5})}});
  }
  for (const char* name : {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceNorm"}) {
    cases.push_back({name, {any({3, 4})}});
    cases.push_back({name, {any({2, 3, 4}), ints({-2})}});
    cases.push_back({name, {any({2, 3, 2}), ints({0, 2})}, {{"keep_dims", 1}}});
  }
  for (const int a : {0, 1}) {
    for (const int b : {0, 1}) {
      const Arguments flags{{"transpose_a", a}, {"transpose_b", b}};
      cases.push_back(
          {"MatMul", {any(a != 0 ? Shape{5, 3} : Shape{3, 5}), any(b != 0 ? Shape{7, 5} : Shape{5, 7})}, flags});
      cases.push_back({"MatMul", {any({2, 1, 3, 3}), any({4, 3, 3})}, flags});
      cases.push_back({"MatMul", {any({2, 3, 3}), any({3, 3})}, flags});
    }
  }
  const std::vector<Case> others{
      {"Affine", {floats({2}, {1, 2})}, {{"scale", 3}, {"shift", -1}}, 1, floats({2}, {2, 5})},
      {"Saturate", {any({5}), one(3)}},
      {"ReduceNorm", {floats({3}, {3, -4, 5})}, {{"p", 3}}, 1, one(6)},
      {"Not", {bools({true, false})}, {}, 1, bools({false, true})},
      {"And", {bools({true, true, false}), bools({true, false, false})}, {}, 1, bools({true, false, false})},
      {"Or", {bools({true, true, false}), bools({true, false, false})}, {}, 1, bools({true, true, false})},
      {"Cast", {any({5})}, {{"to", "float64"}}},
      {"CastLike", {any({5}), Tensor::scalar(1.0)}},
      {"CastGradient", {any({5}), Tensor::scalar(1.0)}},
      {"Pow", {positive({2, 3}), any({3})}},
      {"Pow", {ints({2, -3, 2}), ints({10, 3, -1})}, {}, 1, ints({1024, -27, 0})},
      {"Div", {ints({7, -7, INT64_MIN}), ints({2, 2, -1})}, {}, 1, ints({3, -3, INT64_MIN})},
      {"Mod", {ints({7, -7, 7}), ints({3, 3, -3})}, {{"floored", 1}}, 1, ints({1, 2, -2})},
      {"Select", {any({2, 3}), any({}), bools({true, false, true})}},
      {"Select", {counting({3}), one(9), bools({true, false, true})}, {}, 1, floats({3}, {1, 9, 3})},
      {"Constant", {}, {{"value", ints({4})}}, 1, ints({4})},
      {"ScalarLike", {ints({1})}, {{"value", 3}}, 1, Tensor::scalar<int64_t>(3)},
      {"Reshape", {counting({2, 6}), ints({0, -1, 2})}, {{"copy_zeros", 1}}, 1, counting({2, 3, 2})},
      {"Flatten", {counting({2, 3, 2})}, {{"axis", -1}}, 1, counting({6, 2})},
      {"Squeeze", {counting({1, 3, 1}), ints({-1})}, {}, 1, counting({1, 3})},
      {"Unsqueeze", {counting({3}), ints({0, -1})}, {}, 1, counting({1, 3, 1})},
      {"Broadcast", {counting({2, 1}), ints({1, 2})}, {}, 1, floats({2, 2}, {1, 1, 2, 2})},
      {"Broadcast", {any({3}), ints({4, 3})}},
      {"Transpose", {counting({2, 3})}, {}, 1, floats({3, 2}, {1, 4, 2, 5, 3, 6})},
      {"Transpose", {any({2, 3, 4, 5})}, {{"axes", {0, 2, 3, 1}}}},
      {"Transpose", {any({2, 3, 4, 5})}, {{"axes", {2, 0, 1, 3}}}},
      {"Range", {one(1), one(2.2F), one(0.5F)}, {}, 1, floats({3}, {1, 1.5, 2})},
      {"Concat", {counting({2, 1}), counting({2, 2})}, {{"axis", 1}}, 1, floats({2, 3}, {1, 1, 2, 2, 3, 4})},
      {"Split", {counting({2, 3}), ints({1, 2})}, {{"axis", -1}}, 2, floats({2, 1}, {1, 4})},
      {"Extents", {ints({2, 3}), ints({4, 5})}, {{"axis", 1}}, 1, ints({3, 5})},
      {"Slice",
       {counting({2, 5}), ints({-1}), ints({-99}), ints({1}), ints({-2})},
       {},
       1,
       floats({2, 3}, {5, 3, 1, 10, 8, 6})},
      {"Unslice", {counting({2}), ints({4}), ints({1}), ints({3})}, {}, 1, floats({4}, {0, 1, 2, 0})},
      {"SumTo", {counting({2, 3}), ints({3})}, {}, 1, floats({3}, {5, 7, 9})},
      {"SumTo", {any({2, 3, 4}), ints({3, 1})}},
      {"ReduceProd",
       {floats({4, 3}, {2, 0, 3, 0, 0, 4, 0, 0, 0, 1, 2, 3}), ints({1})},
       {},
       1,
       floats({4}, {0, 0, 0, 6})},
      {"ProductOfOthers", {floats({3}, {2, 0, 5}), ints({1})}, {}, 1, floats({3}, {0, 10, 0})},
      {"ArgMax", {floats({2, 3}, {1, 3, 3, 5, 4, 5})}, {{"axis", 1}}, 1, ints({1, 0})},
      {"ArgMax", {floats({2, 3}, {1, 3, 1, 5, 4, 5})}, {{"axis", 1}, {"smallest", 1}, {"last", 1}}, 1, ints({2, 1})},
      {"Gather", {counting({3, 2}), ints({2, 2, 0})}, {}, 1, floats({3, 2}, {5, 6, 5, 6, 1, 2})},
      {"Gather", {counting({2, 3}), ints({-1})}, {{"axis", 1}, {"wrap", 1}}, 1, floats({2, 1}, {3, 6})},
      {"ScatterAdd", {counting({3}), ints({1, 0, 1}), ints({3})}, {}, 1, floats({3}, {2, 4, 0})},
      {"GatherElements", {counting({2, 3}), ints({2, 0}).reshaped({2, 1})}, {{"axis", 1}}, 1, floats({2, 1}, {3, 4})},
      {"ScatterAddElements",
       {counting({2, 1}), ints({1, 0}).reshaped({2, 1}), ints({2, 2})},
       {{"axis", 1}},
       1,
       floats({2, 2}, {0, 1, 2, 0})},
      {"Linear", {counting({1, 2}), counting({2, 2}), counting({2})}, {}, 1, floats({1, 2}, {6, 13})},
      {"Linear", {any({2, 3, 2, 2}), any({5, 4}), any({5})}, {{"axis", 2}}},
      {"Softmax", {any({3, 4, 2})}, {{"axis", 1}}},
      {"NextRandom", {ints({7, 1})}, {}, 1, ints({7, 2})},
      {"RandomUniform", {ints({7, 1}), ints({3, 5}), one(0)}},
      {"DropoutMask", {ints({7, 1}), ints({3, 50}), one(0.3F)}},
      {"RandomNormal", {ints({7, 1}), ints({3, 5}), one(0)}},
      {"Densify", {any({2}), any({3}), ints({2}), ints({3})}, {}, 2},
      {"Increment", {Tensor::scalar<int64_t>(4)}, {}, 1, Tensor::scalar<int64_t>(5)},
      {"StepCount",
       {Tensor::scalar<int64_t>(4), one(0), Tensor::scalar<int64_t>(9)},
       {},
       1,
       Tensor::scalar<int64_t>(5)},
      {"SgdUpdate", {counting({2}), counting({2}), one(0.5)}, {}, 1, floats({2}, {0.5, 1})},
  };
  cases.insert(cases.end(), others.begin(), others.end());
  return cases;
}

std::vector<Case> layer_cases() {
  const auto small = [](const Shape& shape) { return random_tensor(shape, shape.size(), -0.5, 0.5); };
  const auto line = [](const std::vector<float>& values) { return floats({1, 1, std::ssize(values)}, values); };
  const Arguments conv{{"strides", {2, 1}}, {"dilations", {1, 2}}, {"pads", {1, 0, 0, 2}}, {"groups", 2}};
  const Arguments pool{{"kernel", {2, 3}}, {"strides", {2, 1}}, {"pads", {0, 1, 0, 1}}, {"rounding", "up"}};
  const Argument two{"kernel", {2}};
  const Argument by_two{"strides", {2}};
  const Argument by_three{"strides", {3}};
  return {
      {"Conv", {any({2, 4, 5, 4}), small({6, 2, 2, 2}), any({6})}, conv},
      {"Conv", {any({1, 2, 3, 3, 3}), small({2, 2, 2, 1, 2})}, {{"pads", {1, 0, -1, 0, 1, 1}}}},
      {"Conv", {line({1, 2, -3}), line({1, 1})}, {{"relu", 1}}, 1, line({3, 0})},
      {"Conv", {line({1, 2, 3}), line({1, 0.5})}, {{"padding", "same_lower"}}, 1, line({0.5, 2, 3.5})},
      {"Conv", {counting({1, 1, 6}), line({1})}, {by_three, {"padding", "same_upper"}}, 1, line({1, 4})},
      {"Conv", {counting({1, 1, 6}), line({1})}, {by_three, {"padding", "same_centred"}}, 1, line({2, 5})},
      {"Conv",
       {counting({1, 1, 1, 1}), counting({1, 1, 2, 2})},
       {{"dilations", {1 << 30, 1 << 30}}, {"pads", {0, 0, 1 << 30, 1 << 30}}},
       1,
       counting({1, 1, 1, 1})},
      {"ConvInputGradient", {any({2, 6, 3, 4}), small({6, 2, 2, 2}), ints({2, 4, 5, 4})}, conv},
      {"ConvInputGradient", {line({1, 2}), line({1, 2, 3})}, {by_two}, 1, line({1, 2, 5, 4, 6})},
      {"ConvInputGradient",
       {line({1, 2}), line({1, 2, 3})},
       {by_two, {"padding", "same_upper"}},
       1,
       line({1, 2, 5, 4})},
      {"ConvWeightGradient", {any({2, 4, 5, 4}), small({2, 6, 3, 4}), ints({6, 2, 2, 2})}, conv, 2},
      {"ConvWeightGradient", {line({1, 2, 3}), line({1, 0.5}), ints({1, 1, 2})}, {}, 1, line({2, 3.5})},
      {"MaxPool", {any({2, 2, 5, 3})}, pool},
      {"MaxPool", {line({1, 4, 3, 2})}, {two, {"dilations", {2}}}, 1, line({3, 4})},
      {"MaxPool", {counting({1, 1, 4})}, {two, by_two, {"pads", {0, 1}}, {"rounding", "up"}}, 1, line({2, 4})},
      {"MaxPool", {ints({-5, -4}).reshaped({1, 1, 2})}, {}, 1, ints({-4}).reshaped({1, 1, 1})},
      {"MaxPoolGradient", {any({2, 2, 3, 3}), any({2, 2, 5, 3})}, pool},
      {"MaxPoolGradient", {line({1, 2, 4}), line({-1, -2, 3, 1})}, {two, {"through_relu", 1}}, 1, line({0, 0, 6, 0})},
      {"MaxPoolSelect", {line({1, 2, 4}), line({3, 2, 5})}, {two}, 1, line({1, 4})},
      {"MaxPoolSelect", {line({1, 2, 4}), line({-3, -2, 5})}, {two, {"through_relu", 1}}, 1, line({0, 4})},
      {"Conv", {line({1, 2, -3}), line({1, 1})}, {{"relu", 0}}, 1, line({3, -1})},
      {"AveragePool", {any({2, 2, 5, 3})}, pool},
      {"AveragePool", {any({1, 2, 2, 3, 2})}},
      {"AveragePool", {line({2, 4, 6})}, {two, by_two, {"rounding", "up"}, {"count_padding", 1}}, 1, line({3, 6})},
      {"AveragePoolGradient", {any({2, 2, 3, 3}), ints({2, 2, 5, 3})}, pool},
      {"AveragePoolGradient", {line({2, 4}), ints({1, 1, 3})}, {two}, 1, line({1, 3, 2})},
      {"ChannelsFirst", {counting({1, 2, 3})}, {}, 1, floats({1, 3, 2}, {1, 4, 2, 5, 3, 6})},
      {"ChannelsLast", {any({2, 3, 4, 5})}},
      {"PerChannel", {counting({3}), ints({2, 3, 4, 5})}, {}, 1, counting({3, 1, 1})},
      {"Standardize", {line({1, 7})}, {{"epsilon", 16}}, 3, line({-0.6F, 0.6F})},
      {"Standardize", {any({2, 3, 19})}, {{"epsilon", 0.01}}, 3},
      {"Standardize", {any({2, 3, 4})}, {{"epsilon", 0.01}}, 4},
      {"Standardize", {any({5, 2})}, {{"epsilon", 0}}, 3},
      {"LayerNorm", {line({1, 7}), one(10), one(1)}, {{"epsilon", 16}}, 3, line({-5, 7})},
      {"LayerNorm", {any({3, 2, 3}), any({2, 3}), any({1, 2, 3})}, {{"epsilon", 0.01}, {"axis", 1}}, 3},
      {"LayerNorm", {any({2, 5}), any({2, 1})}, {{"epsilon", 0.01}, {"rms", 1}}, 3},
      {"LayerNormGradient", {any({2, 5}), any({2, 5}), any({5}), any({2, 1}), any({2, 1}), ints({5})}, {}, 3},
      {"LayerNormGradient", {any({2, 5}), any({2, 5}), any({5}), any({2, 1}), any({2, 1})}, {{"rms", 1}}, 2},
      {"Resize", {line({4, 8}), ints({1, 1, 4})}, {{"mode", "linear"}}, 1, line({4, 5, 7, 8})},
      {"ResizeGradient", {any({5, 2}), ints({3, 4}), ints({5, 2})}, {{"mode", "cubic"}}},
      {"NonMaxSuppression", {counting({1, 2, 4}), line({1, 2}), ints({2}), one(0.5)}},
      {"StandardizeGradient", {any({2, 3, 19}), any({2, 3, 19}), any({3})}},
  };
}

std::vector<Case> bag_and_search_cases() {
  const Tensor lengths = ints({2, 0, 1});
  const Tensor ids = ints({2, 2, 0});
  return {
      {"SumBags", {counting({3, 2}), ids, lengths}, {}, 1, floats({3, 2}, {10, 12, 0, 0, 1, 2})},
      {"SumBags", {any({4, 19}), ids.cast(DType::kInt32), lengths.cast(DType::kInt32)}},
      {"ScatterBags", {counting({3}), ids, lengths, ints({4})}, {}, 1, floats({4}, {3, 0, 2, 0})},
      {"ScatterBags", {any({3, 2, 3}), ids.cast(DType::kInt32), lengths, ints({3, 2, 3})}},
      {"MaxBags", {floats({3}, {-2, -1, 3}), lengths}, {}, 1, floats({3}, {-1, 0, 3})},
      {"MaxBags", {any({3, 4}), lengths}},
      {"TopPlaces", {floats({4}, {1, 3, 2, 3}), ints({3})}, {}, 1, ints({1, 3, 2})},
      {"TopPlaces", {counting({3, 1}), ints({2})}, {{"axis", 0}, {"smallest", 1}}, 1, ints({0, 1}).reshaped({2, 1})},
      {"TruePlaces", {bools({false, true, true})}, {}, 1, ints({1, 2})},
  };
}

std::vector<Case> function_and_placing_cases() {
  const auto bytes = [](const std::vector<int64_t>& values) { return ints(values).cast(DType::kUint8); };
  std::vector<Case> cases{
      {"Acosh", {random_tensor({5}, 1, 1.5, 3)}},
      {"Round", {floats({3}, {0.5, 1.5, -2.6F})}, {}, 1, floats({3}, {0, 2, -3})},
      {"BitwiseAnd", {ints({12, -1}), ints({10})}, {}, 1, ints({8, 10})},
      {"BitwiseOr", {ints({12, -1}), ints({10})}, {}, 1, ints({14, -1})},
      {"BitwiseXor", {ints({12, -1}), ints({10})}, {}, 1, ints({6, -11})},
      {"ShiftLeft", {bytes({129}), bytes({1, 64})}, {}, 1, bytes({2, 0})},
      {"ShiftRight", {bytes({129}), bytes({1, 64})}, {}, 1, bytes({64, 0})},
      {"BitCast", {one(1)}, {{"to", "int32"}}, 1, Tensor::scalar<int32_t>(0x3f800000)},
      {"Widen", {Tensor::scalar<int32_t>(3), Tensor::scalar(true)}, {}, 1, Tensor::scalar<int32_t>(3)},
      {"Dimension", {any({2, 3})}, {{"axis", -1}}, 1, ints({3})},
      {"Pad", {counting({3}), ints({2, -1}), one(9)}, {}, 1, floats({4}, {9, 9, 1, 2})},
      {"Pad", {any({3, 2}), ints({-1, 4, 3, 1}), one(0)}, {{"mode", "reflect"}}},
      {"Scatter", {counting({2, 1}), floats({2, 1}, {7, 5}), ints({1, 1})}, {}, 1, floats({2, 1}, {1, 5})},
      {"Scatter", {any({3, 2}), any({4, 2}), ints({1, 0, 1, 1})}, {{"keep", "max"}}},
      {"CumSum", {counting({3}), ints({0})}, {{"exclusive", 1}, {"reverse", 1}}, 1, floats({3}, {5, 3, 0})},
      {"Recurrence", {counting({3}), floats({3}, {2, 0, 3}), ints({0})}, {{"start", 1}}, 1, floats({3}, {3, 2, 9})},
      {"Recurrence", {any({2, 3, 2}), any({2, 3, 2}), ints({1})}, {{"exclusive", 1}, {"reverse", 1}}},
      {"Fourier", {counting({2, 2}), ints({0})}, {}, 1, floats({2, 2}, {4, 6, -2, -2})},
      {"Fourier", {any({6, 2, 2}), ints({0})}, {{"inverse", 1}}},
      {"Det", {counting({2, 2})}, {}, 1, one(-2)},
      {"Cofactors", {floats({2, 2}, {1, 2, 3, 6})}, {}, 1, floats({2, 2}, {6, -3, -2, 1})},
      {"RankRows", {floats({3, 2}, {2, 1, 1, 5, 2, 1})}, {}, 1, ints({1, 0, 1})},
  };
  for (const char* name : {"Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"}) {
    cases.push_back({name, {random_tensor({5}, 1, -0.8, 0.8)}});
  }
  return cases;
}

std::vector<Case> loss_cases() {
  const Tensor labels = ints({2, 0, 2});
  return {
      {"SoftmaxLoss", {floats({1, 2}, {3, 3}), ints({1})}, {}, 2, floats({1}, {0.6931472F})},
      {"SoftmaxLoss", {any({3, 19}), labels.cast(DType::kInt32)}, {}, 2},
      {"SoftmaxLossGradient",
       {floats({1}, {2}), floats({1, 2}, {0.25, 0.75}), ints({0})},
       {},
       1,
       floats({1, 2}, {-1.5, 1.5})},
      {"SoftmaxLossGradient", {any({3}), any({3, 5}), labels.cast(DType::kInt32)}},
  };
}

std::vector<Case> fitting_cases() {
  return {
      {"ExpectShape", {counting({2, 3}), ints({-1, 3})}, {}, 1, counting({2, 3})},
      {"Align", {counting({1, 3}), ints({2, 3, 4})}, {{"axis", 0}}, 1, counting({3, 1})},
      {"Require", {counting({2}), bools({true})}, {{"message", "never"}}, 1, counting({2})},
  };
}

// These have no gradient, and refuse to be differentiated.
std::vector<Case> update_cases() {
  return {
      {"MomentumUpdate", {one(1), one(2), one(3), one(0.5)}, {{"momentum", 0.5}}, 2, one(-1)},
      {"SparseAddUpdate", {counting({2}), counting({2}), ints({1, 1}), one(2), one(3)}, {}, 1, floats({2}, {1, 24})},
      {"SparseMomentumUpdate",
       {any({4, 3}), any({4, 3}), any({3, 3}), ints({2, 0, 2}), one(0.5)},
       {{"momentum", 0.5}},
       3},
      {"SparseAdagradUpdate",
       {any({4, 3}), positive({4}), any({2, 3}), ints({2, 2}), one(0.5)},
       {{"epsilon", 0}, {"row_wise", 1}},
       2},
      {"SparseAdamUpdate",
       {any({4, 3}), any({4, 3}), positive({4, 3}), any({2, 3}), ints({3, 1}), one(0.5)},
       {{"beta1", 0.5}, {"beta2", 0.5}, {"epsilon", 0}},
       3},
      {"SgdUpdate", {counting({2}), floats({2}, {0, 1}), one(0.5)}, {{"l2", 0.5}, {"lazy", 1}}, 1, floats({2}, {1, 1})},
      {"ClipGradients", {one(-9), one(4)}, {{"value", 6}, {"norm", 100}}, 2, one(-6)},
      {"ClipGradients", {one(3e30F), one(-4e30F)}, {{"norm", 10}}, 2, one(6)},
      {"CheckedLoss", {counting({3})}, {}, 1, Tensor::scalar(6.0)},
      {"CheckedLoss", {counting({3}), counting({3})}, {}, 1, Tensor::scalar(14.0)},
      {"AdagradUpdate", {any({37}), positive({37}), any({37}), one(0.1F)}, {{"l2", 0.5}}, 2},
      {"AdagradUpdate", {one(1), one(9), one(4), one(0.5)}, {}, 2, one(0.6F)},
      {"AdagradUpdate", {one(1), one(9), one(4), one(0.5), Tensor::scalar(false)}, {}, 2, one(1)},
      {"AdamUpdate",
       {one(1), one(0), one(0), one(7), one(0.25), Tensor::scalar<int64_t>(1)},
       {{"weight_decay", 1}},
       3,
       one(0.5)},
      {"AdamUpdate", {any({37}), any({37}), positive({37}), any({37}), one(0.1F), Tensor::scalar<int64_t>(5)}, {}, 3},
  };
}

struct Lone {
  explicit Lone(const Case& c) {
    Operator op{.type = c.primitive, .arguments = c.arguments, .domain = "backflow"};
    for (const Tensor& input : c.inputs) {
      inputs[op.inputs.emplace_back("x" + std::to_string(op.inputs.size()))] = input;
      if (is_float(input.dtype())) options.wrt.push_back(op.inputs.back());
    }
    for (int i = 0; i < c.outputs; ++i) op.outputs.push_back("y" + std::to_string(i));
    net.operators.push_back(op);
  }

  Net net;
  TensorMap inputs;
  GradientOptions options;
};

// The same primitive with its integer inputs as constants, which lets the plan settle every shape in advance.
Net with_constant_integers(const Lone& lone) {
  Net net;
  for (const auto& [name, tensor] : lone.inputs) {
    if (!is_float(tensor.dtype())) net.add("Constant", {}, {name}, {{"value", tensor}}).domain = "backflow";
  }
  net.operators.push_back(lone.net.operators[0]);
  return net;
}

void check_values(const Case& c, const Lone& lone) {
  const std::vector<std::string>& outputs = lone.net.operators[0].outputs;
  if (c.expected.size() > 0) {
    EXPECT_TRUE(is_close(interpreted(lone.net, lone.inputs, {"y0"})["y0"], c.expected));
  }
  EXPECT_TRUE(plan_agrees(lone.net, lone.inputs, outputs));
  EXPECT_TRUE(plan_agrees(with_constant_integers(lone), lone.inputs, outputs));
}

std::vector<Case> differentiable_cases() {
  std::vector<Case> cases;
  for (const auto family :
       {layer_cases, core_cases, bag_and_search_cases, loss_cases, fitting_cases, function_and_placing_cases}) {
    for (Case& c : family()) cases.push_back(std::move(c));
  }
  return cases;
}

TEST(Primitives, AgreeWithTheReferenceAndWithFiniteDifferences) {
  for (const Case& c : differentiable_cases()) {
    SCOPED_TRACE(c.primitive + (c.inputs.empty() ? "" : " of " + to_string(c.inputs[0])));
    Lone lone(c);
    check_values(c, lone);
    // A sine afterwards gives even a linear primitive higher derivatives that pass through its rule's rules.
    Net net = with_constant_integers(lone);
    for (const auto& [name, output] : interpreted(lone.net, lone.inputs, lone.net.operators[0].outputs)) {
      if (!is_float(output.dtype())) continue;
      net.add("Sin", {name}, {name});
      lone.options.losses.emplace_back(name);
    }
    if (lone.options.losses.empty() || lone.options.wrt.empty()) continue;
    EXPECT_TRUE(gradients_hold(net, lone.inputs, lone.options));
  }
}

std::optional<Error> refusal_of(const Lifted& lone, std::vector<Type> arguments) {
  const Types types(lone.graph, std::move(arguments));
  for (const Node* node : lone.graph.top().nodes) {
    if (const Error* refusal = types.refusal(*node)) return *refusal;
  }
  return {};
}

TEST(Primitives, TypeRulesRefuseOnlyWhatIsWrongAndOnlyOnPurpose) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a test should repeat.
  const auto partly_known = [&](const Tensor& input) {
    Type type = random() % 2 == 0 ? Type::constant(input) : Type::of(input);
    for (int axis = 0; axis < input.rank() && !type.value; ++axis) {
      if (random() % 3 == 0) type.shape[axis] = kUnknownDim;
    }
    return type;
  };
  const std::array strays{any({}),
                          any({0}),
                          any({2}),
                          any({2, 3}),
                          ints({-1}),
                          ints({2, -1}),
                          ints({3, -2}),
                          ints({1, 0}),
                          ints({}),
                          Tensor::scalar<int64_t>(-1),
                          bools({true, false})};
  for (const auto family : {differentiable_cases, update_cases}) {
    for (const Case& c : family()) {
      SCOPED_TRACE(c.primitive);
      const Lone lone(c);
      const Lifted lifted(lone.net, lone.net.operators[0].inputs, {});
      for (size_t round = 0; round < 2 * strays.size() * c.inputs.size(); ++round) {
        std::vector<Type> types(c.inputs.size());
        std::ranges::transform(c.inputs, types.begin(), partly_known);
        const std::optional<Error> of_right = refusal_of(lifted, types);
        ASSERT_FALSE(of_right) << of_right->what();

        const Tensor& stray = strays[round / types.size() % strays.size()];
        types[round % types.size()] =
            round < strays.size() * types.size() ? Type::constant(stray) : partly_known(stray);
        const std::optional<Error> of_wrong = refusal_of(lifted, types);
        EXPECT_TRUE(!of_wrong || of_wrong->kind() == Error::Kind::kInvalid) << of_wrong->what();
      }
    }
  }
}

// The rows above show that they are still read.
TEST(Primitives, RetiredFlagsAreNotWritten) {
  const auto is_retired = [](const Argument& flag) { return flag.name == "relu" || flag.name == "through_relu"; };
  int checked = 0;
  for (const Case& c : layer_cases()) {
    if (std::ranges::none_of(c.arguments, is_retired)) continue;
    ++checked;
    const Net training = differentiate(Lone(c).net, {{"y0"}, {"x0"}}).net;
    const auto holds_one = [&](const Operator& op) { return std::ranges::any_of(op.arguments, is_retired); };
    EXPECT_EQ(std::ranges::count_if(training.operators, holds_one), 1) << "only the given " << c.primitive << " may";
  }
  EXPECT_EQ(checked, 4);
}

TEST(Primitives, UpdatesRefuseToBeDifferentiated) {
  for (const Case& c : update_cases()) {
    SCOPED_TRACE(c.primitive);
    const Lone lone(c);
    check_values(c, lone);
    EXPECT_TRUE(fails_with([&] { differentiate(lone.net, {{"y0"}, {"x0"}}); }, {c.primitive, "no gradient"}));
  }
}

TEST(Primitives, TapesAndAbsentGradientsDifferentiateToThirdOrder) {
  Net net;
  net.add("NewTape", {}, {"tape"});
  net.add("Unset", {}, {"nothing"});
  net.add("Push", {"tape", "x", "nothing"}, {"tape"});
  net.add("Mul", {"x", "w"}, {"product"});
  net.add("Push", {"tape", "product", "w"}, {"tape"});
  net.add("Pop", {"tape"}, {"older", "a", "b"});
  net.add("Pop", {"tape"}, {"ignored", "a_again", "unused"});
  net.add("NotEmpty", {"older"}, {"more"});
  net.add("Pop", {"older"}, {"older", "c", "nothing"});
  net.add("NotEmpty", {"older"}, {"still_more"});
  net.add("Absent", {}, {"absent"});
  net.add("Mul", {"absent", "x"}, {"absent"});
  net.add("Sum", {"a", "absent", "b", "c", "a_again"}, {"y"});
  net.add("Sin", {"y"}, {"loss"});
  for (Operator& op : net.operators) op.domain = "backflow";
  const TensorMap inputs{{"x", one(2)}, {"w", one(3)}};
  TensorMap results = compiled(net, inputs, {"y", "more", "still_more"});
  EXPECT_EQ(results["y"].item<float>(), 6 + 3 + 2 + 6);
  EXPECT_TRUE(results["more"].item<bool>());
  EXPECT_FALSE(results["still_more"].item<bool>());
  EXPECT_TRUE(gradients_hold(net, inputs, {{"loss"}, {"x", "w"}}));
}

TEST(Primitives, NoneIsLeftOut) {
  std::set<std::string, std::less<>> tested{"NewTape", "Unset", "Push", "Pop", "NotEmpty", "Absent"};
  // In tests/onnx_import/control_test.cc.
  tested.insert({"TapeLength", "TapeExtents", "TapeJoin", "TapeSplit", "TapeCut", "TapeSplice"});
  tested.insert({"Recurrent", "RecurrentGradient", "Pack", "Unpack"});  // in tests/recurrent/
  for (const auto family : {differentiable_cases, update_cases}) {
    for (const Case& c : family()) tested.insert(c.primitive);
  }
  for (const OperatorType* type : operator_types(kPrimitiveDomain))
    EXPECT_TRUE(tested.contains(type->name)) << type->name;
}

TEST(Strided, CopiesThatThreadsShareReachEveryElement) {
  const Tensor source = random_tensor({1, 301, 500}, 1);
  Strided odd_rows_backwards(source.shape());
  odd_rows_backwards.shape[1] = 150;
  odd_rows_backwards.strides[1] = -1000;
  odd_rows_backwards.offset = 299 * 500;
  const Tensor part = read_strided(source, odd_rows_backwards);
  Tensor written = Tensor::zeros(DType::kFloat32, source.shape());
  write_strided(written, odd_rows_backwards, part);
  for (int64_t i = 0; i < source.size(); ++i) {
    const int64_t row = i / 500;
    const float value = source.data<float>()[i];
    ASSERT_EQ(written.data<float>()[i], row % 2 == 1 ? value : 0);
    if (row % 2 == 0) continue;
    ASSERT_EQ(part.data<float>()[(299 - row) / 2 * 500 + i % 500], value);
  }
}

}  // namespace
}  // namespace backflow::test
