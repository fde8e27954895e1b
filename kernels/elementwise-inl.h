// Turns a formula on vectors into a function that an elementwise program can call, once for each tile.
#if defined(BACKFLOW_KERNELS_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_ELEMENTWISE_INL_H
#undef BACKFLOW_KERNELS_ELEMENTWISE_INL_H
#else
#define BACKFLOW_KERNELS_ELEMENTWISE_INL_H
#endif

#include <type_traits>

#include "kernels/elementwise.h"
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// What an element costs, in additions. It decides how many threads a chain gets.
constexpr int kLikeAddition = 1, kLikeDivision = 3, kLikePolynomial = 8;

template <class Formula>
constexpr bool kIsBinary = std::is_invocable_v<Formula, Vector, Vector>;

template <class Formula>
BACKFLOW_KERNEL void map_tile(const Instruction& step, float* const* slots, int64_t count) {
  constexpr Formula kFormula{};
  const float *x = slots[step.sources[0]], *y = slots[step.sources[1]];
  const float a = step.a, b = step.b;
  float* out = slots[step.destination];
  for (int64_t i = 0; i < count; i += kLanes) {
    if constexpr (kIsBinary<Formula>) {
      store(kFormula(load(x + i), load(y + i)), out + i);
    } else if constexpr (std::is_invocable_v<Formula, Vector>) {
      store(kFormula(load(x + i)), out + i);
    } else {
      store(kFormula(load(x + i), a, b), out + i);
    }
  }
}

/// From a lambda of one vector, of two, or of one and the instruction's two constants.
template <class Formula>
VectorFunction on_vectors(Formula /*formula*/, int cost = kLikeAddition) {
  return {map_tile<Formula>, kIsBinary<Formula> ? 2 : 1, cost};
}

template <Bundle (*kFunction)(const Bundle&)>
void map_tile_in_bundles(const Instruction& step, float* const* slots, int64_t count) {
  map_bundles<kFunction>(round_up(count, kLanes), slots[step.sources[0]], slots[step.destination]);
}

/// From a function of kernels/math-inl.h that takes several vectors at a time.
template <Bundle (*kFunction)(const Bundle&)>
VectorFunction on_bundles() {
  return {map_tile_in_bundles<kFunction>, 1, kLikePolynomial};
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
