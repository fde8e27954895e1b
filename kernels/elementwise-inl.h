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

/// A formula, compiled for both precisions.
struct FloatFunctions {
  [[nodiscard]] VectorFunction of(DType dtype) const {
    if (dtype == DType::kFloat32) return single;
    return dtype == DType::kFloat64 ? twice : VectorFunction{};
  }

  VectorFunction single, twice;
};

/// In a tile, as in a tensor, a bool is a byte.
template <class T>
HWY_INLINE hn::Mask<Tag<T>> load_bools(const uint8_t* from) {
  const auto words = hn::PromoteTo(hn::Rebind<uint32_t, Tag<T>>(), hn::LoadU(hn::Rebind<uint8_t, Tag<T>>(), from));
  if constexpr (kIsSingle<T>) {
    return is_odd<T>(words);
  } else {
    return is_odd<T>(hn::PromoteTo(Tag<uint64_t>(), words));
  }
}

template <class T>
HWY_INLINE void store_bools(hn::Mask<Tag<T>> mask, uint8_t* to) {
  const hn::Rebind<uint8_t, Tag<T>> bytes;
  const Tag<hwy::MakeUnsigned<T>> words;
  hn::StoreU(hn::TruncateTo(bytes, hn::IfThenElseZero(hn::RebindMask(words, mask), hn::Set(words, 1))), bytes, to);
}

/// What a formula takes and gives, where x and y are vectors.
enum class Form : uint8_t {
  kUnary,          // x
  kBinary,         // x, y
  kWithConstants,  // x, and the instruction's two constants
  kComparison,     // x, y; it gives a mask
  kChoice,         // x, y, and a mask
};

template <class T, Form kForm, class Formula>
BACKFLOW_KERNEL void map_tile(const Instruction& step, void* const* slots, int64_t count) {
  constexpr Formula kFormula{};
  const auto *x = static_cast<const T*>(slots[step.sources[0]]), *y = static_cast<const T*>(slots[step.sources[1]]);
  const auto* conditions = static_cast<const uint8_t*>(slots[step.sources[2]]);
  const double a = step.a, b = step.b;
  auto* out = static_cast<std::conditional_t<kForm == Form::kComparison, uint8_t, T>*>(slots[step.destination]);
  for (int64_t i = 0; i < count; i += kLanesOf<T>) {
    if constexpr (kForm == Form::kUnary) store(kFormula(load(x + i)), out + i);
    if constexpr (kForm == Form::kBinary) store(kFormula(load(x + i), load(y + i)), out + i);
    if constexpr (kForm == Form::kWithConstants) store(kFormula(load(x + i), a, b), out + i);
    if constexpr (kForm == Form::kComparison) store_bools<T>(kFormula(load(x + i), load(y + i)), out + i);
    if constexpr (kForm == Form::kChoice)
      store(kFormula(load(x + i), load(y + i), load_bools<T>(conditions + i)), out + i);
  }
}

template <Form kForm, class Formula>
FloatFunctions in_form(Formula /*formula*/, int cost = kLikeAddition) {
  constexpr int kSources = kForm == Form::kChoice ? 3 : kForm == Form::kBinary || kForm == Form::kComparison ? 2 : 1;
  return {{map_tile<float, kForm, Formula>, kSources, cost, kLanesOf<float>},
          {map_tile<double, kForm, Formula>, kSources, cost, kLanesOf<double>}};
}

/// From a generic lambda of one vector or of two.
template <class Formula>
FloatFunctions on_vectors(Formula formula, int cost = kLikeAddition) {
  return in_form<std::is_invocable_v<Formula, Vector> ? Form::kUnary : Form::kBinary>(formula, cost);
}

template <class T, int kSources, class Formula>
BACKFLOW_KERNEL void map_tile_in_bundles(const Instruction& step, void* const* slots, int64_t count) {
  constexpr Formula kFormula{};
  const auto *x = static_cast<const T*>(slots[step.sources[0]]), *y = static_cast<const T*>(slots[step.sources[1]]);
  auto* out = static_cast<T*>(slots[step.destination]);
  count = round_up(count, kLanesOf<T>);
  for (int64_t i = 0; i < count; i += Bundle<T>::kElements) {
    if constexpr (kSources == 1) {
      store_bundle(kFormula(load_bundle(x + i, count - i)), out + i, count - i);
    } else {
      store_bundle(kFormula(load_bundle(x + i, count - i), load_bundle(y + i, count - i)), out + i, count - i);
    }
  }
}

/// From a generic lambda of one Bundle or of two.
template <class Formula>
FloatFunctions on_bundles(Formula /*formula*/) {
  constexpr int kSources = std::is_invocable_v<Formula, Bundle<float>> ? 1 : 2;
  return {{map_tile_in_bundles<float, kSources, Formula>, kSources, kLikePolynomial, kLanesOf<float>},
          {map_tile_in_bundles<double, kSources, Formula>, kSources, kLikePolynomial, kLanesOf<double>}};
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
