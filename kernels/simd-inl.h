// Vectors of floats or doubles, and loops over them. Like every -inl.h file, it is compiled for each instruction set.
#if defined(BACKFLOW_KERNELS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_SIMD_INL_H
#undef BACKFLOW_KERNELS_SIMD_INL_H
#else
#define BACKFLOW_KERNELS_SIMD_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

/// Unrolls a loop over registers in full, so that arrays of vectors stay out of memory.
#define BACKFLOW_UNROLL _Pragma("GCC unroll 32")

/// For a function whose inner loops are written as lambdas: all of them are inlined into it.
#define BACKFLOW_KERNEL HWY_NOINLINE HWY_FLATTEN

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using VectorOf = hn::Vec<Tag<T>>;
template <class V>
using LaneOf = hn::TFromV<V>;
template <class T>
constexpr int64_t kLanesOf = hn::MaxLanes(Tag<T>());

using Floats = Tag<float>;
using Vector = VectorOf<float>;
constexpr Floats kFloats;
constexpr int64_t kLanes = kLanesOf<float>;

// What the instruction set can do. Kernels ask these, since Highway keeps adding names for variants of the same sets.
constexpr bool kIsEmulated = (HWY_TARGET & (HWY_EMU128 | HWY_SCALAR)) != 0;
constexpr bool kHasMaskedLoad = HWY_ARCH_X86 && kLanes >= 8;
constexpr bool kHasFastMaskedStore = HWY_ARCH_X86 && kLanes >= 16;
constexpr bool kHas32Registers = HWY_ARCH_X86 ? kLanes >= 16 : !kIsEmulated;
constexpr bool kMultipliesByLane = HWY_ARCH_ARM && !kIsEmulated;
constexpr bool kMaxGivesSecondOnNan = HWY_ARCH_X86 && !kIsEmulated;

/// These two give floats unless they are told otherwise, whatever the type of `x`.
template <class T = float>
HWY_INLINE VectorOf<T> splat(std::type_identity_t<T> x) {
  return hn::Set(Tag<T>(), x);
}
template <class T = float>
HWY_INLINE VectorOf<T> zero() {
  return hn::Zero(Tag<T>());
}

/// `x` in each lane of a vector of the same type as the first argument.
template <class V>
HWY_INLINE V like(V /*model*/, double x) {
  return splat<LaneOf<V>>(static_cast<LaneOf<V>>(x));
}

template <class T>
HWY_INLINE VectorOf<T> load(const T* from) {
  return hn::LoadU(Tag<T>(), from);
}
template <class T>
HWY_INLINE void store(VectorOf<T> v, T* to) {
  hn::StoreU(v, Tag<T>(), to);
}
template <class V>
HWY_INLINE LaneOf<V> sum_lanes(V v) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<V>(), v));
}

#if HWY_TARGET == HWY_EMU128
/// These take the place of Highway's, which in newer versions gives 0 for a division by zero.
HWY_INLINE Vector operator/(Vector x, Vector y) {
  for (int64_t i = 0; i < kLanes; ++i) x.raw[i] /= y.raw[i];
  return x;
}
HWY_INLINE VectorOf<double> operator/(VectorOf<double> x, VectorOf<double> y) {
  for (int64_t i = 0; i < kLanesOf<double>; ++i) x.raw[i] /= y.raw[i];
  return x;
}
#endif

/// The first `count` lanes, then zeros. Touches no memory beyond them.
template <class D>
HWY_INLINE hn::Vec<D> load_first(D d, const hn::TFromD<D>* from, int64_t count) {
  if constexpr (kHasMaskedLoad) {
    return hn::MaskedLoad(hn::FirstN(d, count), d, from);
  } else {
    constexpr int64_t kCount = hn::MaxLanes(D());
    hn::TFromD<D> lanes[kCount];
    BACKFLOW_UNROLL
    for (int64_t i = 0; i < kCount; ++i) lanes[i] = i < count ? from[i] : 0;
    return hn::LoadU(d, lanes);
  }
}

/// Stores fewer lanes than the vector has. It goes by halves, because AVX2's masked store is very slow on AMD.
template <class D>
HWY_INLINE void store_first(hn::Vec<D> v, D d, hn::TFromD<D>* to, int64_t count) {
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
template <class T>
HWY_INLINE VectorOf<T> load_up_to(const T* from, int64_t count) {
  return HWY_LIKELY(count >= kLanesOf<T>) ? load(from) : load_first(Tag<T>(), from, count);
}
template <class T>
HWY_INLINE void store_up_to(VectorOf<T> v, T* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanesOf<T>)) return store(v, to);
  store_first(v, Tag<T>(), to, count);
}

/// y[i] = f(x[i]...) for any count. `y` may be one of the inputs.
template <class T, class F, class... Inputs>
HWY_INLINE void map(int64_t count, T* y, const F& f, const Inputs*... x) {
  int64_t i = 0;
  for (; i + kLanesOf<T> <= count; i += kLanesOf<T>) store(f(load(x + i)...), y + i);
  if (i < count) store_first(f(load_first(Tag<T>(), x + i, count - i)...), Tag<T>(), y + i, count - i);
}

template <class T>
HWY_INLINE void copy_floats(int64_t count, const T* x, T* y) {
  map(count, y, [](VectorOf<T> v) HWY_ATTR { return v; }, x);
}

template <class T>
HWY_INLINE void fill_floats(int64_t count, std::type_identity_t<T> value, T* y) {
  map(count, y, [value]() HWY_ATTR { return splat<T>(value); });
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

template <class V>
HWY_INLINE V relu(V x) {
  return at_least(x, zero<LaneOf<V>>());
}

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
