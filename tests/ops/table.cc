#include "tests/ops/table.h"

namespace backflow::test {
namespace {

Tensor positive(const Shape& shape) { return random_tensor(shape, shape.size(), 0.5, 2); }
Tensor counting(const Shape& shape) {
  std::vector<float> values(shape.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + 1);
  return floats(shape, values);
}

std::vector<Case> core_cases() {
  std::vector<Case> cases;
  const auto add = [&](Tier tier, std::initializer_list<const char*> names, const std::vector<Tensor>& inputs,
                       const Arguments& arguments = {}) {
    for (const char* name : names) cases.push_back({name, tier, inputs, arguments});
  };
  const std::vector matrix{any({3, 7})}, pair{any({3, 5}), any({3, 5})};
  add(kNoKernel, {"Identity", "StopGradient", "Alias", "Shape", "AbsentIfUnset"}, matrix);
  add(kNoKernel, {"Seed", "GradientOf", "ZerosIfUnset"}, pair);
  add(kFast, {"Neg", "Abs", "Exp", "Sin", "Cos", "Tanh", "Sigmoid", "Erf", "Relu", "Expm1", "NormalCdf", "Softsign"},
      matrix);
  add(kFast, {"Sign", "Floor", "Ceil", "Softplus"}, matrix);
  add(kFast, {"Softmax", "LogSoftmax", "Transpose"}, matrix);
  add(kFast, {"Log", "Sqrt"}, {positive({19})});
  add(kFast, {"ReluGradient", "TanhGradient", "SigmoidGradient", "Sum"}, pair);
  add(kFast, {"SoftmaxGradient", "LogSoftmaxGradient"}, pair);
  for (const std::vector<Tensor>& operands :
       {std::vector{any({2, 1, 5}), positive({3, 1})}, {any({}), positive({2, 9})}}) {
    add(kFast, {"Add", "Sub", "Mul", "Div", "Max", "Min"}, operands);
    add(kFast, {"Mod", "Equal", "Less", "LessEqual"}, operands);
  }
  const auto add_reductions = [&](const std::vector<Tensor>& inputs, const Arguments& arguments) {
    add(kFast, {"ReduceSum", "ReduceNorm", "ReduceMax", "ReduceMin"}, inputs, arguments);
    add(kFloats, {"ReduceMean"}, inputs, arguments);
    add(inputs.back().size() == 2 ? kReference : kFast, {"ReduceProd"}, inputs, arguments);
  };
  add_reductions({any({3, 4})}, {});
  add_reductions({any({2, 3, 4}), ints({-2})}, {});
  add_reductions({any({2, 3, 2}), ints({0, 2})}, {{"keep_dims", 1}});
  for (const int a : {0, 1}) {
    for (const int b : {0, 1}) {
      const Arguments flags{{"transpose_a", a}, {"transpose_b", b}};
      cases.push_back({"MatMul",
                       kFloats,
                       {any(a != 0 ? Shape{5, 3} : Shape{3, 5}), any(b != 0 ? Shape{7, 5} : Shape{5, 7})},
                       flags});
      cases.push_back({"MatMul", kFloats, {any({2, 1, 3, 3}), any({4, 3, 3})}, flags});
      cases.push_back({"MatMul", kFloats, {any({2, 3, 3}), any({3, 3})}, flags});
    }
  }
  const std::vector<Case> others{
      {"Affine", kFast, {floats({2}, {1, 2})}, {{"scale", 3}, {"shift", -1}}, 1, floats({2}, {2, 5})},
      {"Saturate", kFast, {any({5}), one(3)}},
      {"ReduceNorm", kReference, {floats({3}, {3, -4, 5})}, {{"p", 3}}, 1, one(6)},
      {"Not", kFast, {bools({true, false})}, {}, 1, bools({false, true})},
      {"And", kFast, {bools({true, true, false}), bools({true, false, false})}, {}, 1, bools({true, false, false})},
      {"Or", kFast, {bools({true, true, false}), bools({true, false, false})}, {}, 1, bools({true, true, false})},
      {"Cast", kFast, {any({5})}, {{"to", "float64"}}},
      {"RoundToHalf", kFast, {floats({3}, {2049, 2051, -0.5})}, {}, 1, floats({3}, {2048, 2052, -0.5})},
      {"RoundToHalf", kFast, {floats({2}, {257, 259})}, {{"bfloat16", 1}}, 1, floats({2}, {256, 260})},
      {"CastLike", kFast, {any({5}), Tensor::scalar(1.0)}},
      {"CastGradient", kNoKernel, {any({5}), Tensor::scalar(1.0)}},
      {"Pow", kFast, {positive({2, 3}), any({3})}},
      {"Pow", kFast, {ints({2, -3, 2}), ints({10, 3, -1})}, {}, 1, ints({1024, -27, 0})},
      {"Div", kFast, {ints({7, -7, INT64_MIN}), ints({2, 2, -1})}, {}, 1, ints({3, -3, INT64_MIN})},
      {"Mod", kFast, {ints({7, -7, 7}), ints({3, 3, -3})}, {{"floored", 1}}, 1, ints({1, 2, -2})},
      {"Select", kFast, {any({2, 3}), any({}), bools({true, false, true})}},
      {"Select", kFast, {counting({3}), one(9), bools({true, false, true})}, {}, 1, floats({3}, {1, 9, 3})},
      {"Constant", kReference, {}, {{"value", ints({4})}}, 1, ints({4})},
      {"ScalarLike", kNoKernel, {ints({1})}, {{"value", 3}}, 1, Tensor::scalar<int64_t>(3)},
      {"Reshape", kNoKernel, {counting({2, 6}), ints({0, -1, 2})}, {{"copy_zeros", 1}}, 1, counting({2, 3, 2})},
      {"Flatten", kNoKernel, {counting({2, 3, 2})}, {{"axis", -1}}, 1, counting({6, 2})},
      {"Squeeze", kNoKernel, {counting({1, 3, 1}), ints({-1})}, {}, 1, counting({1, 3})},
      {"Unsqueeze", kNoKernel, {counting({3}), ints({0, -1})}, {}, 1, counting({1, 3, 1})},
      {"Broadcast", kFast, {counting({2, 1}), ints({1, 2})}, {}, 1, floats({2, 2}, {1, 1, 2, 2})},
      {"Broadcast", kFast, {any({3}), ints({4, 3})}},
      {"Transpose", kFast | kTuned, {counting({2, 3})}, {}, 1, floats({3, 2}, {1, 4, 2, 5, 3, 6})},
      {"Transpose", kFast | kTuned, {any({2, 3, 4, 5})}, {{"axes", {0, 2, 3, 1}}}},
      {"Transpose", kFast, {any({2, 3, 4, 5})}, {{"axes", {2, 0, 1, 3}}}},
      {"Range", kFast, {one(1), one(2.2F), one(0.5F)}, {}, 1, floats({3}, {1, 1.5, 2})},
      {"Concat", kFast, {counting({2, 1}), counting({2, 2})}, {{"axis", 1}}, 1, floats({2, 3}, {1, 1, 2, 2, 3, 4})},
      {"Split", kFast, {counting({2, 3}), ints({1, 2})}, {{"axis", -1}}, 2, floats({2, 1}, {1, 4})},
      {"Extents", kReference, {ints({2, 3}), ints({4, 5})}, {{"axis", 1}}, 1, ints({3, 5})},
      {"Slice",
       kFast,
       {counting({2, 5}), ints({-1}), ints({-99}), ints({1}), ints({-2})},
       {},
       1,
       floats({2, 3}, {5, 3, 1, 10, 8, 6})},
      {"Unslice", kFast, {counting({2}), ints({4}), ints({1}), ints({3})}, {}, 1, floats({4}, {0, 1, 2, 0})},
      {"SumTo", kFast, {counting({2, 3}), ints({3})}, {}, 1, floats({3}, {5, 7, 9})},
      {"SumTo", kFast, {any({2, 3, 4}), ints({3, 1})}},
      {"ReduceProd",
       kFast,
       {floats({4, 3}, {2, 0, 3, 0, 0, 4, 0, 0, 0, 1, 2, 3}), ints({1})},
       {},
       1,
       floats({4}, {0, 0, 0, 6})},
      {"ProductOfOthers", kReference, {floats({3}, {2, 0, 5}), ints({1})}, {}, 1, floats({3}, {0, 10, 0})},
      {"ArgMax", kFast, {floats({2, 3}, {1, 3, 3, 5, 4, 5})}, {{"axis", 1}}, 1, ints({1, 0})},
      {"ArgMax",
       kFast,
       {floats({2, 3}, {1, 3, 1, 5, 4, 5})},
       {{"axis", 1}, {"smallest", 1}, {"last", 1}},
       1,
       ints({2, 1})},
      {"Gather", kFast, {counting({3, 2}), ints({2, 2, 0})}, {}, 1, floats({3, 2}, {5, 6, 5, 6, 1, 2})},
      {"Gather", kFast, {counting({2, 3}), ints({-1})}, {{"axis", 1}, {"wrap", 1}}, 1, floats({2, 1}, {3, 6})},
      {"ScatterAdd", kFast, {counting({3}), ints({1, 0, 1}), ints({3})}, {}, 1, floats({3}, {2, 4, 0})},
      {"ElementOffsets",
       kReference,
       {ints({2, -1}).reshaped({2, 1}), ints({2, 4})},
       {{"axis", 1}, {"wrap", 1}},
       1,
       ints({2, 7}).reshaped({2, 1})},
      {"GatherElements",
       kFast,
       {counting({2, 3}), ints({2, 0}).reshaped({2, 1})},
       {{"axis", 1}},
       1,
       floats({2, 1}, {3, 4})},
      {"ScatterAddElements",
       kFast,
       {counting({2, 1}), ints({1, 0}).reshaped({2, 1}), ints({2, 2})},
       {{"axis", 1}},
       1,
       floats({2, 2}, {0, 1, 2, 0})},
      {"Linear", kFast, {counting({1, 2}), counting({2, 2}), counting({2})}, {}, 1, floats({1, 2}, {6, 13})},
      {"Linear", kFast, {any({2, 3, 2, 2}), any({5, 4}), any({5})}, {{"axis", 2}}},
      {"Softmax", kFast, {any({3, 4, 2})}, {{"axis", 1}}},
      {"NextRandom", kNoKernel, {ints({7, 1})}, {}, 1, ints({7, 2})},
      {"RandomUniform", kFast, {ints({7, 1}), ints({3, 5}), one(0)}},
      {"DropoutMask", kFast, {ints({7, 1}), ints({3, 50}), one(0.3F)}},
      {"RandomNormal", kFast, {ints({7, 1}), ints({3, 5}), one(0)}},
      {"Densify", kNoKernel, {any({2}), any({3}), ints({2}), ints({3})}, {}, 2},
      {"Increment", kNoKernel, {Tensor::scalar<int64_t>(4)}, {}, 1, Tensor::scalar<int64_t>(5)},
      {"StepCount",
       kNoKernel,
       {Tensor::scalar<int64_t>(4), one(0), Tensor::scalar<int64_t>(9)},
       {},
       1,
       Tensor::scalar<int64_t>(5)},
      {"SgdUpdate", kFast, {counting({2}), counting({2}), one(0.5)}, {}, 1, floats({2}, {0.5, 1})},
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
      {"Conv", kFast | kTuned, {any({2, 4, 5, 4}), small({6, 2, 2, 2}), any({6})}, conv},
      {"Conv", kFast, {any({1, 2, 3, 3, 3}), small({2, 2, 2, 1, 2})}, {{"pads", {1, 0, -1, 0, 1, 1}}}},
      {"Conv", kFast | kTuned, {line({1, 2, -3}), line({1, 1})}, {{"relu", 1}}, 1, line({3, 0})},
      {"Conv", kFast | kTuned, {line({1, 2, 3}), line({1, 0.5})}, {{"padding", "same_lower"}}, 1, line({0.5, 2, 3.5})},
      {"Conv",
       kFast | kTuned,
       {counting({1, 1, 6}), line({1})},
       {by_three, {"padding", "same_upper"}},
       1,
       line({1, 4})},
      {"Conv", kFast, {counting({1, 1, 6}), line({1})}, {by_three, {"padding", "same_centred"}}, 1, line({2, 5})},
      {"Conv",
       kFast,
       {counting({1, 1, 1, 1}), counting({1, 1, 2, 2})},
       {{"dilations", {1 << 30, 1 << 30}}, {"pads", {0, 0, 1 << 30, 1 << 30}}},
       1,
       counting({1, 1, 1, 1})},
      {"ConvInputGradient", kFast | kTuned, {any({2, 6, 3, 4}), small({6, 2, 2, 2}), ints({2, 4, 5, 4})}, conv},
      {"ConvInputGradient", kFast | kTuned, {line({1, 2}), line({1, 2, 3})}, {by_two}, 1, line({1, 2, 5, 4, 6})},
      {"ConvInputGradient",
       kFast | kTuned,
       {line({1, 2}), line({1, 2, 3})},
       {by_two, {"padding", "same_upper"}},
       1,
       line({1, 2, 5, 4})},
      {"ConvWeightGradient", kFast | kTuned, {any({2, 4, 5, 4}), small({2, 6, 3, 4}), ints({6, 2, 2, 2})}, conv, 2},
      {"ConvWeightGradient", kFast | kTuned, {line({1, 2, 3}), line({1, 0.5}), ints({1, 1, 2})}, {}, 1, line({2, 3.5})},
      {"MaxPool", kFloats | kTuned, {any({2, 2, 5, 3})}, pool},
      {"MaxPool", kFloats | kTuned, {line({1, 4, 3, 2})}, {two, {"dilations", {2}}}, 1, line({3, 4})},
      {"MaxPool",
       kFloats | kTuned,
       {counting({1, 1, 4})},
       {two, by_two, {"pads", {0, 1}}, {"rounding", "up"}},
       1,
       line({2, 4})},
      {"MaxPool", kReference, {ints({-5, -4}).reshaped({1, 1, 2})}, {}, 1, ints({-4}).reshaped({1, 1, 1})},
      {"MaxPoolGradient", kFloats | kTuned, {any({2, 2, 3, 3}), any({2, 2, 5, 3})}, pool},
      {"MaxPoolGradient",
       kFloats | kTuned,
       {line({1, 2, 4}), line({-1, -2, 3, 1})},
       {two, {"through_relu", 1}},
       1,
       line({0, 0, 6, 0})},
      {"MaxPoolSelect", kFloats, {line({1, 2, 4}), line({3, 2, 5})}, {two}, 1, line({1, 4})},
      {"MaxPoolSelect", kFloats, {line({1, 2, 4}), line({-3, -2, 5})}, {two, {"through_relu", 1}}, 1, line({0, 4})},
      {"Conv", kFast | kTuned, {line({1, 2, -3}), line({1, 1})}, {{"relu", 0}}, 1, line({3, -1})},
      {"AveragePool", kFast | kTuned, {any({2, 2, 5, 3})}, pool},
      {"AveragePool", kFast, {any({1, 2, 2, 3, 2})}},
      {"AveragePool",
       kFast | kTuned,
       {line({2, 4, 6})},
       {two, by_two, {"rounding", "up"}, {"count_padding", 1}},
       1,
       line({3, 6})},
      {"AveragePoolGradient", kFast | kTuned, {any({2, 2, 3, 3}), ints({2, 2, 5, 3})}, pool},
      {"AveragePoolGradient", kFast | kTuned, {line({2, 4}), ints({1, 1, 3})}, {two}, 1, line({1, 3, 2})},
      {"ChannelsFirst", kFast | kTuned, {counting({1, 2, 3})}, {}, 1, floats({1, 3, 2}, {1, 4, 2, 5, 3, 6})},
      {"ChannelsLast", kFast | kTuned, {any({2, 3, 4, 5})}},
      {"PerChannel", kNoKernel, {counting({3}), ints({2, 3, 4, 5})}, {}, 1, counting({3, 1, 1})},
      {"Standardize", kFast | kTuned, {line({1, 7})}, {{"epsilon", 16}}, 3, line({-0.6F, 0.6F})},
      {"Standardize", kFast | kTuned, {any({2, 3, 19})}, {{"epsilon", 0.01}}, 3},
      {"Standardize", kFast | kTuned, {any({2, 3, 4})}, {{"epsilon", 0.01}}, 4},
      {"Standardize", kFast, {any({5, 2})}, {{"epsilon", 0}}, 3},
      {"LayerNorm", kReference, {line({1, 7}), one(10), one(1)}, {{"epsilon", 16}}, 3, line({-5, 7})},
      {"LayerNorm", kFast | kTuned, {any({3, 2, 3}), any({2, 3}), any({1, 2, 3})}, {{"epsilon", 0.01}, {"axis", 1}}, 3},
      {"LayerNorm", kFast | kTuned, {any({2, 5}), any({5})}, {{"epsilon", 0.01}, {"rms", 1}}, 3},
      {"LayerNorm", kReference, {any({2, 5}), any({2, 1})}, {{"epsilon", 0.01}, {"rms", 1}}, 3},
      {"LayerNormGradient",
       kFast | kTuned,
       {any({2, 5}), any({2, 5}), any({5}), any({2, 1}), any({2, 1}), ints({5})},
       {},
       3},
      {"LayerNormGradient",
       kFast | kTuned,
       {any({2, 5}), any({2, 5}), any({5}), any({2, 1}), any({2, 1})},
       {{"rms", 1}},
       2},
      {"Resize", kFloats, {line({4, 8}), ints({1, 1, 4})}, {{"mode", "linear"}}, 1, line({4, 5, 7, 8})},
      {"ResizeGradient", kFast, {any({5, 2}), ints({3, 4}), ints({5, 2})}, {{"mode", "cubic"}}},
      {"NonMaxSuppression", kReference, {counting({1, 2, 4}), line({1, 2}), ints({2}), one(0.5)}},
      {"StandardizeGradient", kFast | kTuned, {any({2, 3, 19}), any({2, 3, 19}), any({3})}},
  };
}

std::vector<Case> bag_and_search_cases() {
  const Tensor lengths = ints({2, 0, 1});
  const Tensor ids = ints({2, 2, 0});
  return {
      {"SumBags", kFast, {counting({3, 2}), ids, lengths}, {}, 1, floats({3, 2}, {10, 12, 0, 0, 1, 2})},
      {"SumBags", kFast, {any({4, 19}), ids.cast(DType::kInt32), lengths.cast(DType::kInt32)}},
      {"ScatterBags", kFast, {counting({3}), ids, lengths, ints({4})}, {}, 1, floats({4}, {3, 0, 2, 0})},
      {"ScatterBags", kFast, {any({3, 2, 3}), ids.cast(DType::kInt32), lengths, ints({3, 2, 3})}},
      {"MaxBags", kFast, {floats({3}, {-2, -1, 3}), lengths}, {}, 1, floats({3}, {-1, 0, 3})},
      {"MaxBags", kFast, {any({3, 4}), lengths}},
      {"TopPlaces", kFast, {floats({4}, {1, 3, 2, 3}), ints({3})}, {}, 1, ints({1, 3, 2})},
      {"TopPlaces",
       kFast,
       {counting({3, 1}), ints({2})},
       {{"axis", 0}, {"smallest", 1}},
       1,
       ints({0, 1}).reshaped({2, 1})},
      {"TruePlaces", kReference, {bools({false, true, true})}, {}, 1, ints({1, 2})},
  };
}

std::vector<Case> function_and_placing_cases() {
  const auto bytes = [](const std::vector<int64_t>& values) { return ints(values).cast(DType::kUint8); };
  std::vector<Case> cases{
      {"Acosh", kFast, {random_tensor({5}, 1, 1.5, 3)}},
      {"Round", kFast, {floats({3}, {0.5, 1.5, -2.6F})}, {}, 1, floats({3}, {0, 2, -3})},
      {"BitwiseAnd", kFast, {ints({12, -1}), ints({10})}, {}, 1, ints({8, 10})},
      {"BitwiseOr", kFast, {ints({12, -1}), ints({10})}, {}, 1, ints({14, -1})},
      {"BitwiseXor", kFast, {ints({12, -1}), ints({10})}, {}, 1, ints({6, -11})},
      {"ShiftLeft", kFast, {bytes({129}), bytes({1, 64})}, {}, 1, bytes({2, 0})},
      {"ShiftRight", kFast, {bytes({129}), bytes({1, 64})}, {}, 1, bytes({64, 0})},
      {"BitCast", kFast, {one(1)}, {{"to", "int32"}}, 1, Tensor::scalar<int32_t>(0x3f800000)},
      {"Widen", kFast, {Tensor::scalar<int32_t>(3), Tensor::scalar(true)}, {}, 1, Tensor::scalar<int32_t>(3)},
      {"Dimension", kNoKernel, {any({2, 3})}, {{"axis", -1}}, 1, ints({3})},
      {"Pad", kFast, {counting({3}), ints({2, -1}), one(9)}, {}, 1, floats({4}, {9, 9, 1, 2})},
      {"Pad", kFast, {any({3, 2}), ints({-1, 1, 1, 0}), one(0)}, {{"mode", "reflect"}}},
      {"Pad", kReference, {any({3, 2}), ints({-1, 4, 3, 1}), one(0)}, {{"mode", "reflect"}}},
      {"Scatter", kFast, {counting({2, 1}), floats({2, 1}, {7, 5}), ints({1, 1})}, {}, 1, floats({2, 1}, {1, 5})},
      {"Scatter", kFast, {any({3, 2}), any({4, 2}), ints({1, 0, 1, 1})}, {{"keep", "max"}}},
      {"IsLast", kReference, {ints({4, 0, 4, 9})}, {}, 1, bools({false, true, true, true})},
      {"CumSum", kFast, {counting({3}), ints({0})}, {{"exclusive", 1}, {"reverse", 1}}, 1, floats({3}, {5, 3, 0})},
      {"Recurrence",
       kFast,
       {counting({3}), floats({3}, {2, 0, 3}), ints({0})},
       {{"start", 1}},
       1,
       floats({3}, {3, 2, 9})},
      {"Recurrence", kFast, {any({2, 3, 2}), any({2, 3, 2}), ints({1})}, {{"exclusive", 1}, {"reverse", 1}}},
      {"Fourier", kFast, {counting({2, 2}), ints({0})}, {}, 1, floats({2, 2}, {4, 6, -2, -2})},
      {"Fourier", kFast, {any({6, 2, 2}), ints({0})}, {{"inverse", 1}}},
      {"RankRows", kReference, {floats({3, 2}, {2, 1, 1, 5, 2, 1})}, {}, 1, ints({1, 0, 1})},
  };
  for (const char* name : {"Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"}) {
    cases.push_back({name, kFast, {random_tensor({5}, 1, -0.8, 0.8)}});
  }
  for (const char* name : {"Erfc", "LogNormalCdf", "InverseMills"}) cases.push_back({name, kFast, {any({9})}});
  for (const char* name : {"Log1p", "LogGamma", "Digamma"}) cases.push_back({name, kFast, {positive({9})}});
  cases.push_back({"Polygamma", kFast, {positive({9})}, {{"order", 1}}});
  cases.push_back({"InverseMillsDerivative", kFast, {any({9})}, {{"order", 1}}});
  cases.push_back({"Atan2", kFast, {positive({2, 1}), any({5})}});
  return cases;
}

std::vector<Case> loss_cases() {
  const Tensor labels = ints({2, 0, 2});
  return {
      {"SoftmaxLoss", kFast, {floats({1, 2}, {3, 3}), ints({1})}, {}, 2, floats({1}, {0.6931472F})},
      {"SoftmaxLoss", kFast, {any({3, 19}), labels.cast(DType::kInt32)}, {}, 2},
      {"SoftmaxLossGradient",
       kFast,
       {floats({1}, {2}), floats({1, 2}, {0.25, 0.75}), ints({0})},
       {},
       1,
       floats({1, 2}, {-1.5, 1.5})},
      {"SoftmaxLossGradient", kFast, {any({3}), any({3, 5}), labels.cast(DType::kInt32)}},
  };
}

std::vector<Case> fitting_cases() {
  return {
      {"ExpectShape", kNoKernel, {counting({2, 3}), ints({-1, 3})}, {}, 1, counting({2, 3})},
      {"Align", kNoKernel, {counting({1, 3}), ints({2, 3, 4})}, {{"axis", 0}}, 1, counting({3, 1})},
      {"Require", kReference, {counting({2}), bools({true})}, {{"message", "never"}}, 1, counting({2})},
  };
}

}  // namespace

std::vector<Case> differentiable_cases() {
  std::vector<Case> cases;
  for (const auto family : {layer_cases, core_cases, factor_cases, spectral_cases, bag_and_search_cases, loss_cases,
                            fitting_cases, function_and_placing_cases}) {
    for (Case& c : family()) cases.push_back(std::move(c));
  }
  return cases;
}

std::vector<Case> update_cases() {
  return {
      {"MomentumUpdate", kFast, {one(1), one(2), one(3), one(0.5)}, {{"momentum", 0.5}}, 2, one(-1)},
      {"SparseAddUpdate",
       kFast,
       {counting({2}), counting({2}), ints({1, 1}), one(2), one(3)},
       {},
       1,
       floats({2}, {1, 24})},
      {"SparseMomentumUpdate",
       kFast,
       {any({4, 3}), any({4, 3}), any({3, 3}), ints({2, 0, 2}), one(0.5)},
       {{"momentum", 0.5}},
       3},
      {"SparseAdagradUpdate",
       kFast,
       {any({4, 3}), positive({4}), any({2, 3}), ints({2, 2}), one(0.5)},
       {{"epsilon", 0}, {"row_wise", 1}},
       2},
      {"SparseAdamUpdate",
       kFast,
       {any({4, 3}), any({4, 3}), positive({4, 3}), any({2, 3}), ints({3, 1}), one(0.5)},
       {{"beta1", 0.5}, {"beta2", 0.5}, {"epsilon", 0}},
       3},
      {"SgdUpdate",
       kFast,
       {counting({2}), floats({2}, {0, 1}), one(0.5)},
       {{"l2", 0.5}, {"lazy", 1}},
       1,
       floats({2}, {1, 1})},
      {"ClipGradients", kFast, {one(-9), one(4)}, {{"value", 6}, {"norm", 100}}, 2, one(-6)},
      {"ClipGradients", kFast, {one(3e30F), one(-4e30F)}, {{"norm", 10}}, 2, one(6)},
      {"CheckedLoss", kFloats, {counting({3})}, {}, 1, Tensor::scalar(6.0)},
      {"CheckedLoss", kReference, {counting({3}), counting({3})}, {}, 1, Tensor::scalar(14.0)},
      {"AdagradUpdate", kFast, {any({37}), positive({37}), any({37}), one(0.1F)}, {{"l2", 0.5}}, 2},
      {"AdagradUpdate", kFast, {one(1), one(9), one(4), one(0.5)}, {}, 2, one(0.6F)},
      {"AdagradUpdate", kFast, {one(1), one(9), one(4), one(0.5), Tensor::scalar(false)}, {}, 2, one(1)},
      {"AdamUpdate",
       kFast,
       {one(1), one(0), one(0), one(7), one(0.25), Tensor::scalar<int64_t>(1)},
       {{"weight_decay", 1}},
       3,
       one(0.5)},
      {"AdamUpdate",
       kFast,
       {any({37}), any({37}), positive({37}), any({37}), one(0.1F), Tensor::scalar<int64_t>(5)},
       {},
       3},
  };
}

}  // namespace backflow::test
