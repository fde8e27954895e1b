#include "kernels/pool.h"

#include <limits>

#include "kernels/reach.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/pool.cc"
#include <hwy/foreach_target.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// One window of planes that lie side by side in the lanes.
struct Window {
  Reach rows, columns;
  int64_t width, row_step, column_step;

  /// Calls `f` with the offset of each tap, in row-major order.
  template <class F>
  HWY_INLINE void for_taps(const F& f) const {
    for (int64_t i = 0; i < rows.count; ++i) {
      const int64_t row = (rows.first + i * row_step) * width + columns.first;
      for (int64_t j = 0; j < columns.count; ++j) f((row + j * column_step) * kLanes);
    }
  }

  [[nodiscard]] HWY_INLINE Vector largest(const float* x) const {
    Vector most = splat(-std::numeric_limits<float>::infinity());
    for_taps([&](int64_t tap) HWY_ATTR { most = maximum(most, load(x + tap)); });
    return most;
  }

  [[nodiscard]] HWY_INLINE Vector divisor(bool count_padding) const {
    const int64_t taps = count_padding ? rows.padded_count * columns.padded_count : rows.count * columns.count;
    return splat(static_cast<float>(std::max<int64_t>(taps, 1)));
  }
};

/// The tensors of a pooling or of its gradient. Those that take no part are null.
struct Planes {
  const float* x = nullptr;
  float* y = nullptr;
  const float* dy = nullptr;
  float* dx = nullptr;
};

/// Any geometry: each lane takes a plane. Calls `f(window, x, y or dy of that window, dx)`.
template <class F>
void for_windows(const Pool& pool, const Planes& planes, const F& f) {
  const WindowAxis &height = pool.height, &width = pool.width;
  const int64_t in = height.input * width.input, out = height.output * width.output;
  for_ranges(pool.planes, pool.planes * (in + out * height.kernel * width.kernel), kLanes, [&](Range range) HWY_ATTR {
    thread_local Scratch<float> scratch;
    thread_local Scratch<Reach> reaches;
    float* const x = scratch.reserve((2 * in + out) * kLanes);
    float *const dx = x + in * kLanes, *const y = dx + in * kLanes;
    Reach* const columns = reaches.reserve(width.output);
    for (int64_t j = 0; j < width.output; ++j) columns[j] = reach_of(width, j);

    for (int64_t first = range.begin; first < range.end; first += kLanes) {
      const int64_t count = std::min(kLanes, range.end - first);
      if (planes.x != nullptr) to_lanes(count, in, planes.x + first * in, in, x);
      if (planes.dy != nullptr) to_lanes(count, out, planes.dy + first * out, out, y);
      if (planes.dx != nullptr) fill_floats(in * kLanes, 0, dx);
      for (int64_t i = 0; i < height.output; ++i) {
        stop_if_cancelled();
        const Reach rows = reach_of(height, i);
        for (int64_t j = 0; j < width.output; ++j) {
          f(Window{rows, columns[j], width.input, height.dilation, width.dilation}, x,
            y + (i * width.output + j) * kLanes, dx);
        }
      }
      if (planes.y != nullptr) from_lanes(count, out, y, planes.y + first * out, out);
      if (planes.dx != nullptr) from_lanes(count, in, dx, planes.dx + first * in, in);
    }
  });
}

/// Windows of two by two that tile the input can be pooled along its rows, with nothing transposed.
bool halves(const Pool& pool) {
  const auto halved = [](const WindowAxis& axis) {
    return axis.kernel == 2 && axis.stride == 2 && axis.dilation == 1 && axis.pad_begin == 0 &&
           axis.output == axis.input / 2;
  };
  return halved(pool.height) && halved(pool.width) && pool.width.output >= 4;
}

/// Calls `f(d, offset in x, offset in y)` for vectors that cover the upper rows of the windows, so for half vectors of
/// y. The last in a row overlaps its neighbour.
template <class D, class F>
BACKFLOW_KERNEL void walk_halved(D d, const Pool& pool, Range planes, const F& function) {
  constexpr int64_t kStep = hn::MaxLanes(D()) / 2;
  F f = function;  // A copy that stores cannot alias.
  const int64_t width = pool.width.input, plane = pool.height.input * width, rows = pool.height.output,
                columns = pool.width.output;
  for (int64_t p = planes.begin; p < planes.end; ++p) {
    for (int64_t i = 0, in = p * plane, out = p * rows * columns; i < rows; ++i, in += 2 * width, out += columns) {
      for (int64_t j = 0; j < columns - kStep; j += kStep) f(d, in + 2 * j, out + j);
      f(d, in + 2 * (columns - kStep), out + columns - kStep);
    }
  }
}

template <class F>
void for_halved_vectors(const Pool& pool, const F& f) {
  for_ranges(pool.planes, pool.planes * pool.height.input * pool.width.input, 1, [&](Range planes) HWY_ATTR {
    if (2 * pool.width.output < kLanes) return walk_halved(hn::CappedTag<float, 8>(), pool, planes, f);
    walk_halved(kFloats, pool, planes, f);
  });
}

/// The maximum of each window, in both of its lanes.
template <class D>
HWY_INLINE hn::Vec<D> window_maxima(D d, hn::Vec<D> top, hn::Vec<D> bottom) {
  const auto columns = maximum(top, bottom);
  return maximum(columns, hn::Reverse2(d, columns));
}

/// Half a vector of floats, each in two lanes.
template <class D>
HWY_INLINE hn::Vec<D> load_doubled(D d, const float* from) {
  const hn::Repartition<uint64_t, D> pairs;
  const hn::Half<D> half;
  const auto spread = hn::PromoteTo(pairs, hn::BitCast(hn::RebindToUnsigned<hn::Half<D>>(), hn::LoadU(half, from)));
  return hn::DupEven(hn::BitCast(d, spread));
}

void pool_maxima(const Pool& pool, const float* x, float* y) {
  if (!halves(pool)) {
    return for_windows(pool, {.x = x, .y = y}, [](const Window& window, const float* in, float* out, float*) HWY_ATTR {
      store(window.largest(in), out);
    });
  }
  for_halved_vectors(pool, [x, y, width = pool.width.input](auto d, int64_t in, int64_t out) HWY_ATTR {
    const hn::Half<decltype(d)> half;
    const auto columns = maximum(hn::LoadU(d, x + in), hn::LoadU(d, x + in + width));
    const auto low = hn::LowerHalf(half, columns), high = hn::UpperHalf(half, columns);
    hn::StoreU(maximum(hn::ConcatEven(half, high, low), hn::ConcatOdd(half, high, low)), half, y + out);
  });
}

template <class V>
HWY_INLINE auto holds_maximum(V tap, V most) {
  return hn::Or(hn::Eq(tap, most), hn::IsNaN(tap));
}

/// What the two taps of each window in one row take of the gradient that is `left`, which they then use up.
template <class D>
HWY_INLINE hn::Vec<D> claim_in_row(D d, hn::Vec<D> taps, hn::Vec<D> most, hn::Vec<D>& left) {
  const auto wins = hn::VecFromMask(d, holds_maximum(taps, most)), neighbour_wins = hn::Reverse2(d, wins);
  const auto taken = hn::And(left, hn::AndNot(hn::OddEven(neighbour_wins, hn::Zero(d)), wins));
  left = hn::AndNot(hn::Or(wins, neighbour_wins), left);
  return taken;
}

template <class V>
HWY_INLINE V gate(V gradient, V most, bool through_relu) {
  return through_relu ? hn::IfThenElseZero(hn::Gt(most, hn::Zero(hn::DFromV<V>())), gradient) : gradient;
}

/// Zeroes the last row or column, where no window reaches it.
void clear_odd_edges(const Pool& pool, float* dx) {
  const int64_t height = pool.height.input, width = pool.width.input;
  for (int64_t row = 1; width % 2 != 0 && row <= pool.planes * height; ++row) dx[row * width - 1] = 0;
  for (int64_t plane = 1; height % 2 != 0 && plane <= pool.planes; ++plane)
    fill_floats(width, 0, dx + (plane * height - 1) * width);
}

void spread_maxima(const Pool& pool, const float* x, const float* dy, float* dx, bool through_relu) {
  if (!halves(pool)) {
    return for_windows(pool, {.x = x, .dy = dy, .dx = dx},
                       [through_relu](const Window& window, const float* in, const float* out, float* sums) HWY_ATTR {
                         const Vector most = window.largest(in);
                         Vector left = gate(load(out), most, through_relu);
                         window.for_taps([&](int64_t tap) HWY_ATTR {
                           const auto wins = holds_maximum(load(in + tap), most);
                           store(load(sums + tap) + hn::IfThenElseZero(wins, left), sums + tap);
                           left = hn::IfThenZeroElse(wins, left);
                         });
                       });
  }
  for_halved_vectors(pool, [x, dy, dx, through_relu, width = pool.width.input](auto d, int64_t in,
                                                                               int64_t out) HWY_ATTR {
    const auto top = hn::LoadU(d, x + in), bottom = hn::LoadU(d, x + in + width), most = window_maxima(d, top, bottom);
    auto left = gate(load_doubled(d, dy + out), most, through_relu);
    hn::StoreU(claim_in_row(d, top, most, left), d, dx + in);
    hn::StoreU(claim_in_row(d, bottom, most, left), d, dx + in + width);
  });
  clear_odd_edges(pool, dx);
}

void pool_means(const Pool& pool, bool count_padding, const float* x, float* y) {
  for_windows(pool, {.x = x, .y = y},
              [count_padding](const Window& window, const float* in, float* out, float*) HWY_ATTR {
                Vector sum = zero();
                window.for_taps([&](int64_t tap) HWY_ATTR { sum += load(in + tap); });
                store(sum / window.divisor(count_padding), out);
              });
}

void spread_means(const Pool& pool, bool count_padding, const float* dy, float* dx) {
  for_windows(pool, {.dy = dy, .dx = dx},
              [count_padding](const Window& window, const float*, const float* out, float* sums) HWY_ATTR {
                const Vector share = load(out) / window.divisor(count_padding);
                window.for_taps([&](int64_t tap) HWY_ATTR { store(load(sums + tap) + share, sums + tap); });
              });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(pool_maxima);
HWY_EXPORT(spread_maxima);
HWY_EXPORT(pool_means);
HWY_EXPORT(spread_means);

void max_pool(const Pool& pool, const float* x, float* y) { HWY_DYNAMIC_DISPATCH(pool_maxima)(pool, x, y); }

void max_pool_gradient(const Pool& pool, const float* x, const float* dy, float* dx, bool through_relu) {
  HWY_DYNAMIC_DISPATCH(spread_maxima)(pool, x, dy, dx, through_relu);
}

void average_pool(const Pool& pool, bool count_padding, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(pool_means)(pool, count_padding, x, y);
}

void average_pool_gradient(const Pool& pool, bool count_padding, const float* dy, float* dx) {
  HWY_DYNAMIC_DISPATCH(spread_means)(pool, count_padding, dy, dx);
}

}  // namespace backflow::kernels
#endif
