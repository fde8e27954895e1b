// The spellings of attention that are fused, and those that must not be.
#include <backflow/functions.h>
#include <backflow/nn.h>
#include <backflow/transforms.h>

#include <limits>

#include "tests/attention/fused.h"

namespace backflow::test {
namespace {

constexpr int64_t kBatch = 2, kTokens = 17, kWidth = 4;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

Array in_heads(const Array& x) { return transpose(reshape(x, {kBatch, kTokens, -1, kWidth}), {0, 2, 1, 3}); }
Array merged(const Array& y) { return reshape(transpose(y, {0, 2, 1, 3}), {kBatch, kTokens, -1}); }
Array attended(const Array& q, const Array& k, const Array& v) {
  return matmul(softmax(matmul(q, last_two_swapped(k)) / 1.7), v);
}
Array plain(const NamedArrays& in) { return attended(in.at("q"), in.at("k"), in.at("v")); }

// [batch, token, heads * width]
TensorMap packed_inputs(int64_t heads, int64_t shared_heads) {
  TensorMap inputs = heads_of({kBatch}, kTokens, kTokens, shared_heads * kWidth, shared_heads * kWidth);
  inputs["q"] = random_tensor({kBatch, kTokens, heads * kWidth}, 1);
  return inputs;
}

TensorMap split_inputs() { return heads_of({kBatch, 3}, kTokens, kTokens + 2, kWidth, kWidth); }

Tensor causal_terms() {
  return mask_of({kBatch, 1, kTokens, kTokens},
                 [](int64_t row, int64_t query, int64_t key) { return key > query || key < 2 * row ? kHidden : 0; });
}

void expect_kernels(const Trial& trial, const std::string& kernels) {
  EXPECT_EQ(trial.kernels(), kernels);
  EXPECT_TRUE(trial.agrees());
}

void expect_fused(const Trial& trial) {
  EXPECT_TRUE(trial.is_fused());
  EXPECT_TRUE(trial.agrees());
}

void expect_unfused(const Trial& trial) {
  EXPECT_EQ(trial.kernels().find("Attention"), std::string::npos);
  EXPECT_TRUE(trial.agrees());
}

TEST(AttentionForms, AsExportersWriteGroupedHeads) {
  const auto function = [](const NamedArrays& in) {
    const auto repeated = [](const Array& x) {
      return reshape(broadcast_to(expand_dims(in_heads(x), 2), {kBatch, 2, 3, kTokens, kWidth}),
                     {kBatch, 6, kTokens, kWidth});
    };
    const Array flat_keys = last_two_swapped(reshape(repeated(in.at("k")), {-1, kTokens, kWidth}));
    const Array scores = matmul(in_heads(in.at("q")) * 0.6, reshape(flat_keys, {kBatch, 6, kWidth, kTokens}) * 0.7);
    return merged(matmul(guarded(softmax(scores + in.at("mask"))), repeated(in.at("v"))));
  };
  TensorMap inputs = packed_inputs(6, 2);
  inputs["mask"] = causal_terms();
  expect_kernels(Trial(function, inputs).with_gradients(), "Attention AttentionGradient PackAttentionMask ");
}

TEST(AttentionForms, ReadAndWriteOneJoinedProduct) {
  const auto side_by_side = [](const NamedArrays& in) {
    const Arrays parts = split(in.at("x"), 3, 2);
    return merged(attended(in_heads(parts[0]), in_heads(parts[1]), in_heads(parts[2])));
  };
  const auto stacked = [](const NamedArrays& in) {
    const Arrays parts = split(transpose(reshape(in.at("x"), {kBatch, kTokens, 3, 2, kWidth}), {2, 0, 3, 1, 4}), 3, 0);
    return merged(attended(squeeze(parts[2], 0), squeeze(parts[0], 0), squeeze(parts[1], 0)));
  };
  const TensorMap inputs{{"x", random_tensor({kBatch, kTokens, 6 * kWidth}, 1)}};
  expect_kernels(Trial(side_by_side, inputs).with_gradients({"x"}), "Attention AttentionGradient ");
  expect_kernels(Trial(stacked, inputs).with_gradients({"x"}), "Attention AttentionGradient ");
}

TEST(AttentionForms, ReadAndWriteOneJoinedProductThatIsSlicedOrIndexed) {
  const auto sliced_at = [](int64_t second) {
    return [second](const NamedArrays& in) {
      const auto part = [&](int64_t start) { return in_heads(slice(in.at("x"), start, start + 2 * kWidth, 2)); };
      return merged(attended(part(0), part(second), part(4 * kWidth)));
    };
  };
  const auto indexed = [](const NamedArrays& in) {
    const Array parts = transpose(reshape(in.at("x"), {kBatch, kTokens, 3, 2, kWidth}), {2, 0, 3, 1, 4});
    return merged(attended(parts[1], parts[0], parts[-1]));
  };
  const TensorMap inputs{{"x", random_tensor({kBatch, kTokens, 6 * kWidth}, 1)}};
  expect_kernels(Trial(sliced_at(2 * kWidth), inputs).with_gradients({"x"}), "Attention AttentionGradient ");
  expect_kernels(Trial(indexed, inputs).with_gradients({"x"}), "Attention AttentionGradient ");
  // These overlap, and leave a gap.
  expect_fused(Trial(sliced_at(kWidth), inputs).with_gradients({"x"}));
}

TEST(AttentionForms, ReadAndWriteMatricesThatLieInColumns) {
  const auto function = [](const NamedArrays& in) {
    const auto rows = [&](const char* name) { return last_two_swapped(in.at(name)); };
    return last_two_swapped(attended(rows("q"), rows("k"), rows("v")));
  };
  const TensorMap inputs{
      {"q", random_tensor({2, 5, 70}, 1)}, {"k", random_tensor({2, 5, 19}, 2)}, {"v", random_tensor({2, 9, 19}, 3)}};
  expect_kernels(Trial(function, inputs).with_gradients(), "Attention AttentionGradient ");
}

TEST(AttentionForms, MayShareAnyOperandAcrossTheBatch) {
  for (const std::vector<const char*>& shared : {std::vector{"q"}, {"k"}, {"k", "v"}}) {
    TensorMap inputs = split_inputs();
    for (const char* name : shared) inputs[name] = random_tensor({3, inputs[name].shape()[2], kWidth}, name[0]);
    expect_fused(Trial(plain, inputs).with_gradients());
  }
}

TEST(AttentionForms, MayFlattenTheScoresAndMaskThemSeveralTimes) {
  const auto function = [](const NamedArrays& in) {
    const Array raw = matmul(in.at("q"), last_two_swapped(in.at("k"))) - in.at("slopes");
    const Array scores =
        where(in.at("padding") > -0.5, where(in.at("mask") < 0, -30, raw * 0.3), -3) / 2 + in.at("padding");
    return matmul(reshape(softmax(reshape(scores, {-1, kTokens})), {kBatch, 3, kTokens, kTokens}), in.at("v"));
  };
  TensorMap inputs = heads_of({kBatch, 3}, kTokens, kTokens, kWidth, kWidth);
  inputs.insert({{"mask", causal_terms()},
                 {"slopes", random_tensor({3, 1, kTokens}, 4)},
                 {"padding", random_tensor({kBatch, 1, 1, kTokens}, 5)}});
  expect_fused(Trial(function, inputs).with_gradients());
  expect_fused(Trial(function, inputs).with_gradients({"q", "slopes", "padding"}));
}

TEST(AttentionForms, GiveABiasItsGradient) {
  const auto function = [](const NamedArrays& in) {
    return nn::scaled_dot_product_attention(in.at("q"), in.at("k"), in.at("v"),
                                            {.causal = true, .bias = in.at("bias")});
  };
  TensorMap inputs = heads_of({2}, 70, 80, kWidth, kWidth);
  inputs["bias"] = random_tensor({70, 80}, 4);
  expect_fused(Trial(function, inputs).with_gradients({"q", "k", "v", "bias"}));
}

TEST(AttentionForms, GiveOnlyWhatIsWanted) {
  for (const char* name : {"q", "k", "v"}) expect_fused(Trial(plain, split_inputs()).with_gradients({name}));
  Trial without_result = Trial(plain, split_inputs()).with_gradients();
  without_result.fetch.erase(without_result.fetch.begin());
  expect_kernels(without_result, "AttentionGradient ");
}

TEST(AttentionForms, MayFollowOneAnotherAndShareAMask) {
  const auto function = [](const NamedArrays& in) {
    Array x = in.at("x");
    for (int layer = 0; layer < 2; ++layer)
      x = matmul(guarded(softmax(matmul(x, last_two_swapped(in.at("k"))) + in.at("mask"))), in.at("v"));
    return x;
  };
  TensorMap inputs = heads_of({kBatch, 3}, kTokens, kTokens, kWidth, kWidth);
  inputs.insert({{"x", inputs.extract("q").mapped()}, {"mask", causal_terms()}});
  expect_kernels(Trial(function, inputs).with_gradients({"x"}),
                 "Attention Attention AttentionGradient AttentionGradient PackAttentionMask ");
}

TEST(AttentionForms, IncludeTheOnnxOperator) {
  for (const bool is_causal : {false, true}) {
    Net net;
    const Arguments arguments{{"q_num_heads", 6}, {"kv_num_heads", 2}, {"is_causal", is_causal}};
    net.add("Attention", {"q", "k", "v", "mask"}, {"y"}, arguments).domain = "onnx";
    TensorMap inputs = packed_inputs(6, 2);
    inputs["mask"] =
        is_causal ? random_tensor({kTokens, kTokens}, 4, 0, 2).cast(DType::kInt32).cast(DType::kBool) : causal_terms();
    expect_fused(Trial(net, inputs).with_gradients());
  }
}

TEST(AttentionForms, IncludeTheLayer) {
  const nn::MultiheadAttention layer(3 * kWidth, 3);
  const auto function = [&](const NamedArrays& in) {
    return layer(in.at("x"), {.causal = true, .padding = in.at("padding") > 0.5});
  };
  const TensorMap inputs{{"x", random_tensor({kTokens, kBatch, 3 * kWidth}, 1)},
                         {"padding", random_tensor({kBatch, kTokens}, 2)}};
  expect_fused(Trial(function, inputs).with_gradients({"x"}));
}

TEST(AttentionForms, MayTakeTheirNumbersFromInitializers) {
  const auto function = [](const NamedArrays& in) {
    const Array weights = softmax(matmul(in.at("q"), last_two_swapped(in.at("k"))) * in.at("scale"));
    return matmul(guarded_by(weights, in.at("zero")), in.at("v"));
  };
  const TensorMap numbers{{"scale", Tensor::scalar(0.3F)}, {"zero", Tensor::scalar(0.0F)}};
  TensorMap inputs = split_inputs();
  inputs.insert(numbers.begin(), numbers.end());
  Trial trial(function, inputs);
  trial.net.initializers = numbers;
  expect_kernels(trial.with_gradients(), "Attention AttentionGradient ");
  expect_unfused(trial.with_gradients({"q", "scale"}));
}

TEST(AttentionForms, AreFusedInMapsAndInRecomputation) {
  const auto mapped = [](const NamedArrays& in) { return vmap(attended)(in.at("q"), in.at("k"), in.at("v")); };
  expect_fused(Trial(mapped, split_inputs()).with_gradients());
  Trial chain(
      [](const NamedArrays& in) {
        Array x = in.at("q");
        for (int layer = 0; layer < 6; ++layer) x = tanh(attended(x, in.at("k"), in.at("v")));
        return x;
      },
      split_inputs());
  chain.net = with_recomputation(chain.net, {"y"});
  EXPECT_TRUE(chain.with_gradients().agrees());
}

TEST(AttentionForms, PassOnAnAbsentSeed) {
  const auto function = [](const NamedArrays& in) {
    const Array y = plain(in);
    return cond(in.at("taken") > 0, [&] { return y * 2; }, [&] { return in.at("q"); });
  };
  for (const float taken : {0.0F, 1.0F}) {
    TensorMap inputs = split_inputs();
    inputs["taken"] = Tensor::scalar(taken);
    expect_fused(Trial(function, inputs).with_gradients());
  }
}

TEST(AttentionForms, StayPlainWhereTheWeightsAreReadAgain) {
  const auto function = [](const NamedArrays& in) {
    const Array weights = softmax(matmul(in.at("q"), last_two_swapped(in.at("k"))));
    return matmul(weights, in.at("v")) + amax(weights, {-1}, true);
  };
  expect_unfused(Trial(function, split_inputs()).with_gradients());

  Trial second = Trial(plain, split_inputs()).with_gradients();
  const auto [net, gradients] = differentiate(second.net, {.losses = {{"q_grad", "dy"}}, .wrt = {"k"}});
  second.net = net;
  second.fetch = {gradients[0].name};
  expect_unfused(second);
}

TEST(AttentionForms, StayPlainWhereTheyOnlyLookLikeIt) {
  const auto scores = [](const NamedArrays& in) { return matmul(in.at("q"), last_two_swapped(in.at("k"))); };
  const auto along_queries = [&](const NamedArrays& in) { return matmul(softmax(scores(in), -2), in.at("v")); };
  const auto other_guard = [&](const NamedArrays& in) {
    const Array weights = softmax(scores(in));
    return matmul(guarded_by(weights, 1), in.at("v"));
  };
  expect_unfused(Trial(along_queries, split_inputs()).with_gradients());
  expect_unfused(Trial(other_guard, split_inputs()).with_gradients());

  // A backward pass that was written by hand, with other values.
  Trial edited = Trial(plain, split_inputs()).with_gradients();
  edited.inputs["other"] = random_tensor(edited.inputs["v"].shape(), 7);
  int reads = 0;
  for (Operator& op : edited.net.operators) {
    if (op.type == "MatMul" && op.inputs[1] == "v" && ++reads == 2) op.inputs[1] = "other";
  }
  EXPECT_EQ(reads, 2);
  expect_unfused(edited);
}

TEST(AttentionForms, StayPlainWhereThatIsQuicker) {
  expect_unfused(Trial(plain, heads_of({70}, 4, 4, 2, 2)));
  expect_unfused(Trial(plain, heads_of({}, 32, 32, 24, 24)));
  expect_unfused(Trial(plain, heads_of({8}, 2, 64, 4, 4)).with_gradients());
}

}  // namespace
}  // namespace backflow::test
