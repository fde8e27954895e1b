#include "kernels/rotary.h"

#include <ranges>

#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rotary.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE void rotate_row(int64_t half, bool is_reversed, const T* x, const T* cosines, const T* sines, T* y) {
  for (int64_t j = 0; j < half; j += kLanesOf<T>) {
    const auto first = [&](const T* row) HWY_ATTR { return load_up_to(row + j, half - j); };
    const auto second = [&](const T* row) HWY_ATTR { return first(row + half); };
    const VectorOf<T> to_first = is_reversed ? second(sines) : hn::Neg(first(sines));
    const VectorOf<T> to_second = is_reversed ? hn::Neg(first(sines)) : second(sines);
    store_up_to(hn::MulAdd(second(x), to_first, first(x) * first(cosines)), y + j, half - j);
    store_up_to(hn::MulAdd(first(x), to_second, second(x) * second(cosines)), y + half + j, half - j);
  }
}

template <class T>
void rotate_rows(const Rotation& rotation, const T* x, const T* cosines, const T* sines, T* y) {
  int64_t rows = 1;
  for (const Rotation::Axis& axis : rotation.axes) rows *= axis.count;
  for_ranges(rows, 2 * rows * rotation.width, 1, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      Rotation::Axis at{.count = row};
      for (const Rotation::Axis& axis : std::views::reverse(rotation.axes)) {
        const int64_t i = at.count % axis.count;
        at = {at.count / axis.count, at.x + i * axis.x, at.cosines + i * axis.cosines, at.sines + i * axis.sines,
              at.y + i * axis.y};
      }
      rotate_row(rotation.width / 2, rotation.is_reversed, x + at.x, cosines + at.cosines, sines + at.sines, y + at.y);
    }
  });
}

BACKFLOW_FOR_BOTH_FLOATS(rotate_rows);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(rotate_rows);

template <class T>
void rotate(const Rotation& rotation, const T* x, const T* cosines, const T* sines, T* y) {
  BACKFLOW_DISPATCH(T, rotate_rows)(rotation, x, cosines, sines, y);
}

BACKFLOW_INSTANTIATE(rotate);

}  // namespace backflow::kernels
#endif
