// Vectors of floats, and loops over them. Like every -inl.h file, this is compiled once for each instruction set.
#if defined(BACKFLOW_KERNELS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_SIMD_INL_H
#undef BACKFLOW_KERNELS_SIMD_INL_H
#else
#define BACKFLOW_KERNELS_SIMD_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstdint>

/// Unrolls a loop over registers in full, so that arrays of vectors stay out of memory.
#define BACKFLOW_UNROLL _Pragma("GCC unroll 32")

/// For a function whose inner loops are written as lambdas: all of them are inlined into it.
#define BACKFLOW_KERNEL HWY_NOINLINE HWY_FLATTEN

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// What the instruction set can do. Kernels ask these, since Highway keeps adding names for variants of the same sets.
constexpr bool kIsEmulated = (HWY_TARGET & (HWY_EMU128 | HWY_SCALAR)) != 0;
constexpr bool kHasMaskedLoad = HWY_ARCH_X86 && kLanes >= 8;
constexpr bool kHasFastMaskedStore = HWY_ARCH_X86 && kLanes >= 16;
constexpr bool kHas32Registers = HWY_ARCH_X86 ? kLanes >= 16 : !kIsEmulated;
constexpr bool kMultipliesByLane = HWY_ARCH_ARM && !kIsEmulated;
constexpr bool kMaxGivesSecondOnNan = HWY_ARCH_X86 && !kIsEmulated;

HWY_INLINE Vector splat(float x) { return hn::Set(kFloats, x); }
HWY_INLINE Vector zero() { return hn::Zero(kFloats); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vector v, float* to) { hn::StoreU(v, kFloats, to); }
HWY_INLINE float sum_lanes(Vector v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

#if HWY_TARGET == HWY_EMU128
/// Takes the place of Highway's, which in newer versions gives 0 for a division by zero.
HWY_INLINE Vector operator/(Vector x, Vector y) {
  for (int64_t i = 0; i < kLanes; ++i) x.raw[i] /= y.raw[i];
  return x;
}
#endif

/// The first `count` lanes, then zeros. Touches no memory beyond them.
template <class D>
HWY_INLINE hn::Vec<D> load_first(D d, const float* from, int64_t count) {
  if constexpr (kHasMaskedLoad) {
    return hn::MaskedLoad(hn::FirstN(d, count), d, from);
  } else {
    constexpr int64_t kCount = hn::MaxLanes(D());
    float lanes[kCount];
    BACKFLOW_UNROLL
    for (int64_t i = 0; i < kCount; ++i) lanes[i] = i < count ? from[i] : 0.0f;
    return hn::LoadU(d, lanes);
  }
}

/// Stores fewer lanes than the vector has. It goes by halves, because AVX2's masked store is very slow on AMD.
template <class D>
HWY_INLINE void store_first(hn::Vec<D> v, D d, float* to, int64_t count) {
  if constexpr (kHasFastMaskedStore) {
    hn::BlendedStore(v, hn::FirstN(d, count), d, to);
  } else if constexpr (hn::MaxLanes(D()) > 1) {
    const hn::Half<D> half;
    constexpr int64_t kHalf = hn::MaxLanes(D()) / 2;
    auto rest = hn::LowerHalf(half, v);
    if ((count & kHalf) != 0) {
      hn::StoreU(rest, half, to);
      to += kHalf;
      rest = hn::UpperHalf(half, v);
    }
    store_first(rest, half, to, count);
  }
}

/// These two take any positive `count`, and move a whole vector if it allows.
HWY_INLINE Vector load_up_to(const float* from, int64_t count) {
  return HWY_LIKELY(count >= kLanes) ? load(from) : load_first(kFloats, from, count);
}
HWY_INLINE void store_up_to(Vector v, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return store(v, to);
  store_first(v, kFloats, to, count);
}

/// y[i] = f(x[i]...) for any count. `y` may be one of the inputs.
template <class F, class... Inputs>
HWY_INLINE void map(int64_t count, float* y, const F& f, const Inputs*... x) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(f(load(x + i)...), y + i);
  if (i < count) store_first(f(load_first(kFloats, x + i, count - i)...), kFloats, y + i, count - i);
}

HWY_INLINE void copy_floats(int64_t count, const float* x, float* y) {
  map(count, y, [](Vector v) HWY_ATTR { return v; }, x);
}

HWY_INLINE void fill_floats(int64_t count, float value, float* y) {
  map(count, y, [value]() HWY_ATTR { return splat(value); });
}

/// The larger or smaller of the two, and `x` where it is NaN. Highway leaves that case to the processor.
template <class V>
HWY_INLINE V at_least(V x, V bound) {
  if constexpr (kMaxGivesSecondOnNan) return hn::Max(bound, x);
  return hn::IfThenElse(hn::Gt(bound, x), bound, x);
}
template <class V>
HWY_INLINE V at_most(V x, V bound) {
  if constexpr (kMaxGivesSecondOnNan) return hn::Min(bound, x);
  return hn::IfThenElse(hn::Lt(bound, x), bound, x);
}

/// NaN if either is. A lane with all its bits set is one.
template <class V>
HWY_INLINE V maximum(V x, V y) {
  return hn::Or(at_least(x, y), hn::VecFromMask(hn::DFromV<V>(), hn::IsNaN(y)));
}
template <class V>
HWY_INLINE V minimum(V x, V y) {
  return hn::Or(at_most(x, y), hn::VecFromMask(hn::DFromV<V>(), hn::IsNaN(y)));
}

HWY_INLINE Vector relu(Vector x) { return at_least(x, zero()); }

/// Interleave pairs of floats, within each block of four lanes.
template <class D>
HWY_INLINE hn::Vec<D> lower_pairs(D d, hn::Vec<D> a, hn::Vec<D> b) {
  const hn::Repartition<double, D> pairs;
  return hn::BitCast(d, hn::InterleaveLower(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
}
template <class D>
HWY_INLINE hn::Vec<D> upper_pairs(D d, hn::Vec<D> a, hn::Vec<D> b) {
  const hn::Repartition<double, D> pairs;
  return hn::BitCast(d, hn::InterleaveUpper(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
