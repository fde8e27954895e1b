// The operators of training nets that Caffe2 wrote.
#include <cmath>

#include "tests/nn/layer.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

// A gradient operator as Caffe2's builder writes it. It reads the forward inputs (a, b, ...), the forward outputs
// (0, 1, ...) and their gradients (G, H), and gives the gradients of the inputs that `gives` names.
struct Backward {
  Layer forward;
  std::string reads;
  std::string gives = "a";
  size_t forward_outputs = 1;
  std::string type;  // If it is not the forward type and "Gradient".
  Arguments added;
};

std::vector<Backward> backward_cases() {
  const auto x = [] { return any({3, 4}); };
  const auto image = [] { return any({2, 4, 3, 4}); };
  const Tensor labels = int32s({0, 3, 1});
  const Tensor lengths = int32s({2, 0, 1});
  const Argument last{"order", "NHWC"};
  std::vector<Backward> cases{
      {{"Gelu", {x()}}, "Ga"},
      {{"LpNorm", {x()}, {{"average", 1}}}, "aG"},
      {{"Swish", {x()}}, "a0G"},
      {{"Rsqrt", {positive({5})}}, "G0"},
      {{"Clip", {x()}, {{"min", -1.0}, {"max", 0.5}}}, "0G"},
      {{"PRelu", {x(), any({4})}}, "0Gab", "ab"},
      {{"Dropout", {x()}, {{"is_test", 0}, {"ratio", 0.3}}}, "G1", "a", 2, "DropoutGrad"},
      {{"Div", {x(), positive({3})}, {{"broadcast", 1}, {"axis", 0}}}, "Gab0", "ab"},
      {{"Max", {x(), x()}}, "0Gab", "ab"},
      {{"Min", {x(), x()}}, "0Gab", "ab"},
      {{"Mean", {x(), x()}}, "G", "ab"},
      {{"WeightedSum", {x(), any({1}), x(), any({1})}, {{"grad_on_w", 1}}}, "Gabcd", "acbd"},
      {{"ElementwiseLinear", {x(), any({4}), any({4})}}, "Gab", "abc"},
      {{"FC", {any({2, 3, 4}), any({5, 4}), any({5})}, {{"axis", 2}}}, "abG", "bca"},
      {{"FCTransposed", {x(), any({4, 5}), any({5})}}, "abG", "bca"},
      {{"Conv", {image(), any({3, 2, 2, 4}), any({3})}, {{"kernel", 2}, last}}, "abG", "bca"},
      {{"Conv", {image(), any({3, 4, 2, 2})}, {{"kernel", 2}}}, "abG", "ba", 1, "", {{"no_bias", 1}}},
      {{"ConvTranspose", {image(), any({4, 3, 2, 2}), any({3})}, {{"kernel", 2}, {"stride", 2}}}, "abG", "bca"},
      {{"MaxPool", {image()}, {{"kernel", 2}, last}}, "a0G"},
      {{"AveragePool", {image()}, {{"kernel", 2}, {"pad", 1}}}, "a0G"},
      {{"ChannelShuffle", {any({1, 6, 2})}, {{"group", 2}}}, "G"},
      {{"PadImage", {image()}, {{"pads", {1, 0, 2, 1}}, {"mode", "reflect"}, last}}, "G"},
      {{"ResizeNearest", {image()}, {{"width_scale", 2.0}}}, "Ga"},
      {{"SpatialBN", {image(), any({4}), any({4}), any({4}), any({4})}, {{"is_test", 0}, last}}, "abG34", "abc", 5},
      {{"InstanceNorm", {image(), any({4}), any({4})}}, "abcG", "abc"},
      {{"GroupNorm", {image(), any({4}), any({4})}, {{"group", 2}}}, "Gabc12", "abc", 3},
      {{"LayerNorm", {x()}}, "G012a", "a", 3},
      {{"LayerNorm", {x(), any({4}), any({4})}, {{"elementwise_affine", 1}}}, "G012ab", "abc", 3},
      {{"AffineChannel", {image(), any({4}), any({4})}}, "Gb"},
      {{"LRN", {image()}, {{"size", 3}, {"alpha", 0.5}, {"beta", 0.75}}}, "a0G"},
      {{"LSTMUnit", {any({1, 3, 2}), any({1, 3, 2}), any({1, 3, 8}), lengths, int32s({0})}}, "abcde01GH", "abc", 2},
      {{"GRUUnit", {any({1, 3, 2}), any({1, 3, 6}), lengths, int32s({0})}}, "abcd0G", "ab"},
      {{"SoftmaxWithLoss", {x(), labels, positive({3})}}, "abc0H", "a", 2},
      {{"LabelCrossEntropy", {positive({3, 4}), labels}}, "abG"},
      {{"CrossEntropy", {positive({3, 4}), x()}}, "abG"},
      {{"SigmoidCrossEntropyWithLogits", {x(), x()}}, "Gab"},
      {{"ReduceFrontMax", {any({4, 3}), int32s({2, 4, 1})}}, "Ga0b"},
      {{"ReduceBackMax", {x()}}, "Ga0"},
      {{"Slice", {x()}, {{"starts", {1, 0}}, {"ends", {-1, 3}}}}, "aG"},
      {{"Tile", {x()}, {{"tiles", 3}, {"axis", 1}}}, "G"},
      {{"Expand", {x(), ints({2, 3, 4})}}, "Ga"},
      {{"BatchGather", {x(), labels}}, "abG"},
      {{"Gather", {x(), labels}, {{"axis", 1}}}, "abG", "a", 1, "BatchGatherGradient", {{"axis", 1}}},
      {{"Gather", {any({4, 2}), labels}, {{"dense_gradient", 1}}}, "bGa", "a", 1, "SparseToDense"},
      {{"BooleanMask", {x(), Tensor::from<bool>({3}, {true, false, true})}}, "bG"},
      {{"TopK", {x()}, {{"k", 2}}}, "G1a", "a", 2},
      {{"UnsortedSegmentSum", {x(), labels}}, "Gb"},
      {{"LengthsSum", {x(), lengths}}, "Gb"},
      {{"LengthsMean", {x(), lengths}}, "Gba", "a", 1, "LengthsIndicesInGradientMeanGradient"},
      {{"LengthsMax", {x(), lengths}}, "0Gba", "a", 1, "LengthsMaxWithMainInputAndForwardOutputGradient"},
      // With each row used once and in order, the sparse gradient is the dense one.
      {{"SparseLengthsSum", {x(), int32s({0, 1, 2}), lengths}},
       "Gcb",
       "a",
       1,
       "SparseLengthsIndicesInGradientSumGradient"},
      {{"SparseLengthsWeightedSum", {x(), any({3}), int32s({0, 1, 2}), lengths}},
       "bGdac",
       "ab",
       1,
       "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient"},
  };
  const auto add_all = [&](std::initializer_list<const char*> types, const Backward& like) {
    for (const char* type : types) cases.emplace_back(like).forward.type = type;
  };
  add_all({"Abs", "Cos", "Erf", "Sin", "Softsign", "Normalize", "AveragedLoss", "SumElements"}, {{"", {x()}}, "aG"});
  add_all({"Relu", "Tanh", "Sigmoid", "Softplus", "Reciprocal", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "Softmax"},
          {{"", {random_tensor({2, 3, 4}, 1, -4, 4)}}, "0G"});
  add_all({"Add", "Sub", "Mul"}, {{"", {any({3, 1}), any({4})}}, "Gab", "ab"});
  add_all({"SquaredL2Distance", "L1Distance", "DotProduct", "CosineSimilarity"}, {{"", {x(), x()}}, "abG", "ab"});
  add_all({"ReduceSum", "ReduceMean", "ReduceL2", "ReduceMax", "ReduceMin"},
          {{"", {image()}, {{"axes", {0, 2}}}}, "Ga0"});
  add_all({"ReduceFrontSum", "ReduceFrontMean", "ReduceBackSum", "ReduceBackMean"}, {{"", {x()}}, "Ga"});
  return cases;
}

TEST(Caffe2Training, GradientOperatorsGiveTheGradient) {
  for (const Backward& c : backward_cases()) {
    Operator op{.type = c.type.empty() ? c.forward.type + "Gradient" : c.type, .arguments = c.forward.arguments};
    SCOPED_TRACE(op.type);
    op.arguments.insert(op.arguments.end(), c.added.begin(), c.added.end());
    Net net = c.forward.net(c.forward_outputs);
    TensorMap fed = c.forward.fed();
    GradientOptions options;
    for (const char role : c.reads) {
      op.inputs.push_back(role <= '9' ? std::string{'y', role} : std::string{role});
      if (role != 'G' && role != 'H') continue;
      const std::string output = role == 'G' ? "y0" : "y1";
      fed[{role}] = any(interpreted(net, fed, {output})[output].shape());
      options.losses.emplace_back(output, std::string{role});
    }
    for (const char role : c.gives) {
      op.outputs.push_back({'d', role});
      options.wrt.push_back({role});
    }
    EXPECT_TRUE(gradients_hold(net, fed, options, 1));
    const auto [own, gradients] = differentiate(net, options);
    net.operators.push_back(op);
    for (size_t i = 0; i < gradients.size(); ++i) {
      const std::string& name = gradients[i].name;
      EXPECT_TRUE(is_close(compiled(net, fed, op.outputs)[op.outputs[i]], interpreted(own, fed, {name})[name], 1e-4));
    }
  }
}

TEST(Caffe2Training, EveryTiedMaximumGetsTheWholeGradient) {
  const Tensor ties = list({2, 1, 2});
  const Tensor shares = list({5, 0, 5});
  const auto line = [](const Tensor& vector) { return vector.reshaped({1, 1, vector.size()}); };
  expect_outputs({
      {{"MaxPoolGradient", {line(ties), line(list({2})), line(list({5}))}, {{"global_pooling", 1}}}, {line(shares)}},
      {{"ReduceMaxGradient", {list({5}), ties, list({2})}}, {shares}},
      {{"MaxGradient", {list({2}), list({5}), list({2}), list({2})}}, {list({5}), list({5})}},
  });
}

TEST(Caffe2Training, OneBlobMayBeBothOperands) {
  Net net;
  net.add("MulGradient", {"g", "x", "x"}, {"left", "right"});
  EXPECT_EQ(compiled(net, {{"g", list({2})}, {"x", list({3})}}, {"left"})["left"], list({6}));
}

TEST(Caffe2Training, StepsGiveWhatArithmeticGives) {
  const auto n = [](float value) { return list({value}); };
  const auto table = [](const std::vector<float>& values) { return floats({std::ssize(values) / 2, 2}, values); };
  const Argument exact{"epsilon", 0.0};
  const Argument half{"momentum", 0.5};
  const Arguments adam{exact, {"beta1", 0.5}, {"beta2", 0.6}};  // At the counter 1 the correction is 0.8 / 0.75.
  expect_outputs({
      {{"Iter", {ints({4})}}, {ints({5})}},
      {{"AtomicIter", {Tensor(), ints({4})}}, {ints({5})}},
      {{"MomentumSGDUpdate", {n(3), n(4), n(2), n(10)}, {half}}, {n(8), n(8), n(2)}},
      {{"MomentumSGD", {n(3), n(4), n(2)}, {half, {"nesterov", 1}}}, {n(10), n(8)}},
      {{"Adagrad", {n(1), n(18), n(3), n(-10)}, {exact, {"decay", 0.5}, {"weight_decay", 1.0}}},
       {n(-7), n(25), n(-2), n(-8)}},
      {{"Adam", {n(1), n(1), n(10), n(5), n(-5), ints({1})}, adam}, {n(-3), n(3), n(16), n(0.8F)}},
      {{"RmsProp", {n(4), n(2), n(2), n(3)}, {exact, half, {"decay", 0.5}}}, {n(5), n(9), n(5)}},
      {{"Adadelta", {n(1), n(2), n(36), n(4), n(-1)}, {exact, {"decay", 0.5}}}, {n(-7), n(9), n(50)}},
      {{"LpNorm", {list({-3, 4})}}, {n(25)}},
      {{"LpNorm", {list({-3, 4})}, {{"p", 1}, {"average", 1}}}, {n(3.5)}},
      {{"Lars", {list({3, 4}), list({6, 8}), n(1.5), n(2), n(9)}}, {n(0.5)}},
      {{"ClipTensorByScaling", {list({6, 8}), n(10)}, {{"threshold", 5.0}}}, {list({3, 4})}},
      {{"ClipTensorByScaling", {list({6, 8}), n(10), n(3)}, {{"threshold", 5.0}}}, {list({6, 8})}},
      // An index that comes twice takes two steps.
      {{"ScatterWeightedSum", {list({1, 1}), n(2), int32s({1, 1}), list({1, 2}), n(10)}}, {list({1, 34})}},
      {{"SparseAdagrad", {list({1, 1}), list({0, 0}), ints({1, 1}), list({3, 4}), n(-5)}, {exact}},
       {list({1, -8}), list({0, 25})}},
      {{"SparseMomentumSGDUpdate", {list({1, 2}), list({0, 2}), n(1), list({9, 9}), ints({1, 1})}, {half}},
       {list({2, 3}), list({0, 3}), list({9, 4})}},
      {{"RowWiseSparseAdagrad", {table({1, 1, 1, 1}), list({0, 0}), ints({1}), table({1, 7}), n(-5)}, {exact}},
       {table({1, 1, 0, -6}), list({0, 25})}},
      {{"SparseAdam", {list({1, 1}), list({1, 1}), list({10, 10}), ints({1}), n(5), n(-5), ints({1})}, adam},
       {list({1, -3}), list({1, 3}), list({10, 16})}},
      {{"RowWiseSparseAdam", {table({1, 1}), table({5, 5}), n(10), ints({0}), table({1, 7}), n(-5), ints({1})}, adam},
       {table({-3, -7}), table({3, 6}), n(16)}},
  });
}

TEST(Caffe2Training, RatesFollowTheirPolicies) {
  std::vector<Worked> cases;
  const auto at = [&](int64_t step, float factor, const char* policy, Arguments arguments) {
    arguments.insert(arguments.end(), {{"policy", policy}, {"base_lr", -2.0}});
    cases.push_back({{"LearningRate", {ints({step})}, arguments}, {Tensor::scalar(-2 * factor)}});
  };
  at(9, 1, "fixed", {});
  at(5, 0.5, "step", {{"stepsize", 3}, {"gamma", 0.5}});
  at(6, 0.25, "step", {{"stepsize", 3}, {"gamma", 0.5}});
  at(3, 0.125, "exp", {{"gamma", 0.5}});
  at(6, 0.5, "inv", {{"gamma", 0.5}, {"power", 0.5}});
  at(2, 0.25, "poly", {{"max_iter", 4}, {"power", 2.0}});
  at(1, 0.625, "linearWarmup", {{"num_iter", 4}, {"start_multiplier", 0.5}});
  at(4, 1, "constantWarmup", {{"num_iter", 4}});
  at(3, 7, "gate", {{"num_iter", 4}, {"multiplier_1", 7.0}});
  at(7, 0, "alter", {{"active_period", 2}, {"inactive_period", 3}});
  at(5, 0.25, "hill", {{"num_iter", 2}, {"gamma", 1.0}, {"power", 1.0}});
  at(3, 0.75, "slope", {{"num_iter_1", 2}, {"num_iter_2", 6}, {"multiplier_1", 1.0}});
  at(3, 3, "pieceWarmup", {{"n1", 2}, {"n2", 4}, {"m2", 3.0}});
  at(3, 0.55F, "constantThenLinearWarmup", {{"constant_warmup_num_iter", 2}, {"linear_warmup_num_iter", 2}});
  at(5, 2, "cyclical", {{"stepsize", 2}, {"max_lr", 10.0}, {"decay", 0.5}});
  at(4, 0.15F, "cosine", {{"period", 2}, {"t_mult", 2.0}, {"lr_shrink", 0.5}});
  expect_outputs(cases);
}

TEST(Caffe2Training, ABadIndexChangesNothing) {
  Net net;
  net.add("SparseAdagrad", {"w", "squares", "indices", "g", "rate"}, {"w", "squares"});
  Workspace workspace;
  workspace.set({{"w", list({1, 2})},
                 {"squares", list({0, 0})},
                 {"indices", ints({0, 2})},
                 {"g", list({1, 1})},
                 {"rate", list({-1})}});
  EXPECT_TRUE(fails_with([&] { compile(net, {}).run(workspace); }, {"SparseAdagrad", "index 2"}));
  EXPECT_EQ(workspace.tensor("w"), list({1, 2}));
}

}  // namespace
}  // namespace backflow::test
