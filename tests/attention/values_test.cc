// The kernels of fused attention: sizes, threads, masks, and numbers that are not finite.
#include <backflow/nn.h>

#include <cmath>
#include <limits>

#include "runtime/parallel.h"
#include "tests/attention/fused.h"

namespace backflow::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity(), kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kLowest = std::numeric_limits<float>::lowest();

Array scores_of(const NamedArrays& in) { return matmul(in.at("q"), last_two_swapped(in.at("k"))); }
Array bare(const NamedArrays& in) { return matmul(softmax(scores_of(in)), in.at("v")); }
Array added(const NamedArrays& in) { return matmul(softmax(scores_of(in) + in.at("mask")), in.at("v")); }
Array added_and_guarded(const NamedArrays& in) {
  return matmul(guarded(softmax(scores_of(in) + in.at("mask"))), in.at("v"));
}
Array filled(const NamedArrays& in) {
  return matmul(softmax(where(in.at("mask") < 0, in.at("mask"), scores_of(in))), in.at("v"));
}

// Causal, and the first matrix is padded on the left, which leaves its first queries no key.
TensorMap causal_case(int64_t queries, int64_t keys, double hidden) {
  TensorMap inputs = heads_of({2}, queries, keys, 4, 3);
  inputs["mask"] = mask_of({2, queries, keys}, [&](int64_t row, int64_t query, int64_t key) {
    return key > query || (row == 0 && key < 3) ? hidden : 0;
  });
  return inputs;
}

void spoil(Tensor& tensor, int64_t place, double value) {
  tensor.mutable_data<float>()[place] = static_cast<float>(value);
}

TEST(AttentionValues, HoldAtAwkwardSizes) {
  const std::array<int64_t, 5> sizes[] = {
      {1, 65, 97, 5, 19}, {3, 17, 35, 17, 1}, {1, 131, 16, 1, 8}, {1, 16, 199, 33, 70}};
  for (const auto& [heads, queries, keys, width, value_width] : sizes) {
    SCOPED_TRACE(queries);
    Trial(bare, heads_of({heads}, queries, keys, width, value_width))
        .with_gradients()
        .expect_fused_and_right_everywhere();
  }
}

TEST(AttentionValues, HoldInFloat64) {
  TensorMap inputs = causal_case(70, 21, -kInf);
  for (auto& [name, tensor] : inputs) tensor = tensor.cast(DType::kFloat64);
  Trial(added_and_guarded, inputs).with_gradients().expect_fused_and_right_everywhere(1e-13);
}

TEST(AttentionValues, HoldWhereWeightsSpanTheWholeRangeOfFloats) {
  TensorMap inputs = heads_of({1}, 16, 64, 2, 1);
  inputs["mask"] = mask_of({1, 64}, [](int64_t, int64_t, int64_t key) { return -1.3 * static_cast<double>(key); });
  inputs["v"] =
      mask_of({1, 64, 1}, [](int64_t, int64_t key, int64_t) { return std::exp(1.3 * static_cast<double>(key)); });
  Trial(added, inputs).expect_fused_and_right_everywhere();
}

TEST(AttentionValues, HoldForAFewQueriesAgainstACache) {
  for (const int64_t queries : {1, 3, 5}) {
    TensorMap inputs = heads_of({2, 4}, queries, 129, 9, 7);
    inputs["mask"] = mask_of({2, 1, queries, 129}, [](int64_t row, int64_t query, int64_t key) {
      return (row == 1 && query == 0) || key > 100 + query ? -kInf : 0;
    });
    spoil(inputs["k"], 128 * 9, kNan);
    for (const auto function : {added, added_and_guarded, filled})
      Trial(function, inputs).expect_fused_and_right_everywhere();
  }
}

TEST(AttentionValues, HoldWhereThreadsCutAGroupOfHeads) {
  // The keys' gradients of one group are then summed over two threads, or over several.
  TensorMap inputs = heads_of({3, 1}, 70, 40, 16, 16);
  inputs["q"] = random_tensor({3, 3, 70, 16}, 1);
  const Trial trial = Trial(bare, inputs).with_gradients();
  EXPECT_EQ(trial.kernels(), "Attention AttentionGradient ");
  const TensorMap expected = interpreted(trial.net, trial.inputs, trial.fetch);
  for (const int threads : {2, 3, 7}) {
    const ThreadLimit limit(threads);
    const TensorMap actual = compiled(trial.net, trial.inputs, trial.fetch);
    for (const auto& [name, tensor] : expected) EXPECT_TRUE(is_close(actual.at(name), tensor)) << name << threads;
    EXPECT_EQ(compiled(trial.net, trial.inputs, trial.fetch), actual);
  }
}

TEST(AttentionMasks, KeepTheirMeaningForQueriesThatSeeNoKey) {
  for (const double hidden : {-kInf, kLowest}) {
    for (const auto function : {added, added_and_guarded, filled})
      Trial(function, causal_case(18, 30, hidden)).with_gradients().expect_fused_and_right_everywhere();
  }
}

TEST(AttentionMasks, LeaveOutKeysAtBothEndsOrAllOfThem) {
  TensorMap inputs = heads_of({}, 150, 110, 4, 3);
  inputs["mask"] = mask_of({150, 110}, [](int64_t, int64_t query, int64_t key) {
    return query < 128 && std::abs(key - query) < 20 ? 0 : -kInf;
  });
  Trial(added_and_guarded, inputs).with_gradients().expect_fused_and_right_everywhere();
}

TEST(AttentionMasks, DoNotLeaveOutAKeyWhoseScoreOutweighsItsMask) {
  TensorMap inputs = heads_of({}, 32, 32, 2, 2);
  inputs["mask"] = mask_of({1, 32}, [](int64_t, int64_t, int64_t key) { return key < 20 ? 0 : -10000; });
  spoil(inputs["k"], 62, 1e6);
  Trial(added, inputs).expect_fused_and_right_everywhere();
}

TEST(AttentionMasks, MayRepeatAlongAnyAxis) {
  for (const Shape& shape : {Shape{2, 1, 1, 20}, Shape{3, 17, 1}, Shape{2, 3, 17, 20}, Shape{20}, Shape{}}) {
    TensorMap inputs = heads_of({2, 3}, 17, 20, 4, 4);
    inputs["mask"] = random_tensor(shape, 4);
    for (const auto function : {added, filled}) {
      const Trial trial = Trial(function, inputs).with_gradients();
      EXPECT_TRUE(trial.is_fused()) << to_string(shape);
      EXPECT_TRUE(trial.agrees()) << to_string(shape);
    }
  }
}

TEST(AttentionMasks, LetNanAndInfinitySpreadAsThePlainNodesDo) {
  for (const auto function : {added, added_and_guarded, filled}) {
    TensorMap inputs = causal_case(18, 30, -kInf);
    inputs["mask"] = mask_of({18, 30}, [](int64_t, int64_t query, int64_t key) { return key > query ? -kInf : 0; });
    const Trial clean = Trial(function, inputs).with_gradients();
    EXPECT_TRUE(clean.is_fused());
    for (const char* name : {"q", "k", "v", "mask", "dy"}) {
      for (const double value : {kNan, kInf}) {
        // No query sees the last key.
        Trial trial = clean;
        spoil(trial.inputs[name], trial.inputs[name].size() - 1, value);
        EXPECT_TRUE(trial.agrees()) << value << " in " << name;
      }
    }
  }
}

TEST(AttentionMasks, LetNoNanOfAnUnusedQueryIntoTheGradientOfTheKeys) {
  TensorMap inputs = causal_case(18, 30, -kInf);
  Trial trial = Trial(added, inputs).with_gradients({"q", "k"});
  for (int64_t i = 0; i < 9; ++i) spoil(trial.inputs["dy"], i, 0);
  trial.expect_fused_and_right_everywhere();
  for (const double value : compiled(trial.net, trial.inputs, trial.fetch).at("k_grad").to_vector<double>())
    EXPECT_TRUE(std::isfinite(value));
}

TEST(AttentionDropout, DropsTheWeightsThatThePlainNodesDrop) {
  const auto function = [](const NamedArrays& in) {
    return nn::scaled_dot_product_attention(in.at("q"), in.at("k"), in.at("v"), {.bias = in.at("mask")},
                                            {.dropout = 0.3});
  };
  const Trial trial = Trial(function, causal_case(67, 75, -kInf)).with_gradients();
  trial.expect_fused_and_right_everywhere();
  EXPECT_EQ(trial.kernels().find("DropoutMask"), std::string::npos);
}

}  // namespace
}  // namespace backflow::test
