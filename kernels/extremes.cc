// The maxima and minima of reduce.h, and their places.
#include <cmath>

#include "kernels/both_floats.h"
#include "kernels/reduce.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/extremes.cc"
#include <hwy/foreach_target.h>

#include "kernels/reduce-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// Its value only: any NaN, or a zero of either sign.
template <bool kSmallest, class T>
HWY_INLINE T extreme_of_row(const T* x, int64_t n) {
  using V = VectorOf<T>;
  constexpr int64_t kStep = kLanesOf<T>;
  const Tag<T> d;
  const auto better = [](V a, V b) HWY_ATTR { return kSmallest ? minimum(a, b) : maximum(a, b); };
  V best = n >= kStep ? load(x + n - kStep) : hn::IfThenElse(hn::FirstN(d, n), load_first(d, x, n), splat<T>(*x));
  int64_t i = 0;
  for (; i + 4 * kStep <= n; i += 4 * kStep) {
    const V early = better(load(x + i), load(x + i + kStep));
    best = better(best, better(early, better(load(x + i + 2 * kStep), load(x + i + 3 * kStep))));
  }
  for (; i + kStep < n; i += kStep) best = better(best, load(x + i));
  if (HWY_UNLIKELY(!hn::AllFalse(d, hn::IsNaN(best)))) return T(NAN);
  // Highway's own reductions start from finite numbers on some targets.
  if constexpr (kIsEmulated) {
    T lanes[kStep];
    store(best, lanes);
    return kSmallest ? *std::min_element(lanes, lanes + kStep) : *std::max_element(lanes, lanes + kStep);
  }
  return hn::GetLane(kSmallest ? hn::MinOfLanes(d, best) : hn::MaxOfLanes(d, best));
}

/// The first or last place of a value that is there.
template <class T>
HWY_INLINE int64_t place_in_row(const T* x, int64_t n, T value, bool last) {
  const Tag<T> d;
  if (HWY_UNLIKELY(std::isnan(value))) {
    int64_t i = last ? n - 1 : 0;
    while (!std::isnan(x[i])) i += last ? -1 : 1;
    return i;
  }
  if (last) {
    while (n > kLanesOf<T> && hn::AllFalse(d, hn::Eq(load(x + n - kLanesOf<T>), splat<T>(value)))) n -= kLanesOf<T>;
    while (x[n - 1] != value) --n;
    return n - 1;
  }
  for (int64_t i = 0;; i += kLanesOf<T>) {
    const int64_t lane = hn::FindFirstTrue(d, hn::Eq(load_up_to(x + i, n - i), splat<T>(value)));
    if (lane >= 0) return i + lane;
  }
}

template <bool kSmallest, class T>
BACKFLOW_KERNEL void extremes_of(int64_t outer, int64_t n, int64_t inner, const T* x, T* y) {
  for (int64_t o = 0; o < outer; ++o, x += n * inner, y += inner) {
    if (inner == 1) {
      const T value = extreme_of_row<kSmallest>(x, n);
      *y = value == 0 || std::isnan(value) ? x[place_in_row(x, n, value, false)] : value;
      continue;
    }
    for (int64_t j = 0; j < inner; j += kBand)
      extreme_band<kSmallest>(x + j, n, inner, std::min(kBand, inner - j), y + j);
  }
}

/// With `last` it goes from the last row to the first.
template <bool kSmallest, class T>
HWY_INLINE void places_in_band(const T* x, int64_t n, int64_t stride, int64_t width, bool last, int64_t* y) {
  const hn::RebindToSigned<Tag<T>> integers;
  using Place = hwy::MakeSigned<T>;
  HWY_ALIGN T bests[kBand];
  HWY_ALIGN Place steps[kBand];
  if (last) {
    x += (n - 1) * stride;
    stride = -stride;
  }
  for (int64_t first = 0; first < n; first += kContestRows) {
    const int64_t end = std::min(n, first + kContestRows);
    for (int64_t j = 0; j < width; j += kLanesOf<T>) {
      VectorOf<T> best = first == 0 ? load_up_to(x + j, width - j) : load(bests + j);
      auto step = first == 0 ? hn::Zero(integers) : hn::Load(integers, steps + j);
      for (int64_t i = first; i < end; ++i) {
        const VectorOf<T> next = load_up_to(x + i * stride + j, width - j);
        const auto stays = stays_ahead<kSmallest>(best, next);
        best = hn::IfThenElse(stays, best, next);
        step = hn::IfThenElse(hn::RebindMask(integers, stays), step, hn::Set(integers, static_cast<Place>(i)));
      }
      store(best, bests + j);
      hn::Store(step, integers, steps + j);
    }
  }
  for (int64_t j = 0; j < width; ++j) y[j] = last ? n - 1 - steps[j] : steps[j];
}

template <bool kSmallest, class T>
BACKFLOW_KERNEL void places_of(int64_t outer, int64_t n, int64_t inner, bool last, const T* x, int64_t* y) {
  for (int64_t o = 0; o < outer; ++o, x += n * inner, y += inner) {
    if (inner == 1) {
      *y = place_in_row(x, n, extreme_of_row<kSmallest>(x, n), last);
      continue;
    }
    for (int64_t j = 0; j < inner; j += kBand)
      places_in_band<kSmallest>(x + j, n, inner, std::min(kBand, inner - j), last, y + j);
  }
}

template <class T>
void extremes_alone(int64_t outer, int64_t n, int64_t inner, bool smallest, const T* x, T* y) {
  (smallest ? extremes_of<true, T> : extremes_of<false, T>)(outer, n, inner, x, y);
}

template <class T>
void places_alone(int64_t outer, int64_t n, int64_t inner, Extreme wanted, const T* x, int64_t* y) {
  (wanted.smallest ? places_of<true, T> : places_of<false, T>)(outer, n, inner, wanted.last, x, y);
}

BACKFLOW_FOR_BOTH_FLOATS(extremes_alone);
BACKFLOW_FOR_BOTH_FLOATS(places_alone);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(extremes_alone);
BACKFLOW_EXPORT_BOTH_FLOATS(places_alone);

template <class T>
void extreme_middle(int64_t outer, int64_t n, int64_t inner, bool smallest, const T* x, T* y) {
  for_ranges(outer, outer * n * inner, 1, [&](Range r) {
    BACKFLOW_DISPATCH(T, extremes_alone)(r.size(), n, inner, smallest, x + r.begin * n * inner, y + r.begin * inner);
  });
}

template <class T>
void place_of_extreme(int64_t outer, int64_t n, int64_t inner, Extreme wanted, const T* x, int64_t* places) {
  for_ranges(outer, outer * n * inner, 1, [&](Range r) {
    BACKFLOW_DISPATCH(T, places_alone)(r.size(), n, inner, wanted, x + r.begin * n * inner, places + r.begin * inner);
  });
}

BACKFLOW_INSTANTIATE(extreme_middle);
BACKFLOW_INSTANTIATE(place_of_extreme);

}  // namespace backflow::kernels
#endif
