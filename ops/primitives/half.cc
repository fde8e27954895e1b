#include "ops/half.h"

#include <algorithm>
#include <bit>

#include "kernels/elementwise_loops.h"
#include "ops/type_rules.h"
#include "runtime/half.h"

namespace backflow {
namespace {

// Adding 2^13 times the power of two below x pushes all but 11 of its bits out, and rounds to even as it does so.
constexpr auto kNearestFloat16 = [](float x) {
  constexpr int32_t kExponent = 0x7f800000, kLeastNormal = (127 - 14) << 23, kBeyondRange = (127 + 16) << 23;
  const auto bits = std::bit_cast<int32_t>(x);
  const auto large = std::bit_cast<float>(std::clamp(bits & kExponent, kLeastNormal, kBeyondRange) + (13 << 23));
  const float rounded = (std::bit_cast<float>(bits & INT32_MAX) + large) - large;
  // The first product overflows from 2^16 on.
  return std::bit_cast<float>(std::bit_cast<int32_t>(rounded * 0x1p112F * 0x1p-112F) | (bits & INT32_MIN));
};

constexpr auto kNearestBfloat16 = [](float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const bool is_nan = static_cast<int32_t>(bits & INT32_MAX) > 0x7f800000;
  return std::bit_cast<float>((is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
};

void round_tile_to_half(const kernels::Instruction& step, void* const* slots, int64_t count) {
  step.a != 0 ? kernels::loop_in_blocks<kNearestBfloat16, float, float>(step, slots, count)
              : kernels::loop_in_blocks<kNearestFloat16, float, float>(step, slots, count);
}

void round_to_half(Evaluation& node) {
  const Tensor& x = node.input(0);
  if (x.dtype() == DType::kFloat64) return node.set(x);
  const Half format = node.args.flag("bfloat16") ? Half::kBfloat16 : Half::kFloat16;
  node.set(widened_tensor(format, x.shape(), stored_bytes(x, format)));
}

}  // namespace

constinit const Primitive kRoundToHalf{
    .name = "RoundToHalf",
    .doc = "The nearest float16, or `bfloat16`, of a float32. A float64, as in a check of gradients, stays as it is.",
    .arguments = "bfloat16",
    .traits = kElementwise,
    .infer = infer_same_float,
    .reference = round_to_half,
    .loop =
        [](DType from, DType to) {
          if (from != DType::kFloat32) return kernels::copy_function(from, to);
          return kernels::VectorFunction{round_tile_to_half, 1, kernels::kLikePolynomial, kernels::kLoopBlock};
        },
    .vector_constants = [](Args args) { return std::array{args.flag("bfloat16") ? 1.0 : 0.0, 0.0}; },
    .gradient = [](Backward& back) { back.give(0, back.grad()); },
};

}  // namespace backflow
