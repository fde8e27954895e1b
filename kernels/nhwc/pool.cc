#include "kernels/nhwc/pool.h"

#include <limits>

#include "kernels/nhwc/rows.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nhwc/pool.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

constexpr Tag<int32_t> kPlaces;
constexpr hn::Rebind<uint8_t, Floats> kPlaceBytes;

/// The taps of a window that lie in the input, in row-major order.
struct Taps {
  /// Neighbouring windows are mostly cut alike, and then this has nothing to do.
  HWY_INLINE void cut(const NhwcPool& pool, const Reach& down, const Reach& across) {
    if (across.skipped == columns.begin && across.count == columns.size()) return;
    columns = {across.skipped, across.skipped + across.count};
    count = 0;
    for (int64_t i = 0; i < down.count; ++i) {
      for (int64_t j = 0; j < across.count; ++j, ++count) {
        offsets[count] = (i * pool.height.dilation * pool.width.input + j * pool.width.dilation) * pool.channels;
        places[count] = static_cast<int32_t>((down.skipped + i) * pool.width.kernel + across.skipped + j);
      }
    }
  }

  /// Calls `f(offset, place)`, from the last to the first.
  template <class F>
  HWY_INLINE void backwards(const F& f) const {
    constexpr int kCommonest = 4;
    if (count == kCommonest) {
      BACKFLOW_UNROLL
      for (int t = kCommonest - 1; t >= 0; --t) f(offsets[t], places[t]);
    } else {
      for (int64_t t = count - 1; t >= 0; --t) f(offsets[t], places[t]);
    }
  }

  Range columns{-1, -1};
  int64_t count = 0;
  int64_t offsets[kLargestNhwcWindow];
  int32_t places[kLargestNhwcWindow];
};

/// One vector of channels of one window.
struct PoolCell {
  int64_t input, output, winners;  ///< Offsets: of its first tap, in y, and among the winners.
  int64_t left;                    ///< Channels from its first on.
  Vector divisor;
};

/// Calls `f(taps, cell)` along one row of y. `down` counts rows through the batch.
template <class F>
BACKFLOW_KERNEL void walk_pooled_row(const NhwcPool& pool, bool count_padding, int64_t row, const Reach& down,
                                     const Reach* reaches, const F& function) {
  stop_if_cancelled();
  const F f = function;  // A copy that stores cannot alias.
  const int64_t channels = pool.channels, columns = pool.width.output, bytes = winners_per_pixel(channels);
  const Reach whole = reach_of(pool.height, row % pool.height.output);
  Taps taps;
  for (int64_t column = 0, pixel = row * columns; column < columns; ++column, ++pixel) {
    const Reach across = reaches[column];
    taps.cut(pool, down, across);
    const int64_t counted = count_padding ? whole.padded_count * across.padded_count : whole.count * across.count;
    const Vector divisor = splat(static_cast<float>(std::max<int64_t>(counted, 1)));
    const int64_t corner = (down.first * pool.width.input + across.first) * channels;
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes)
      f(taps, PoolCell{corner + c, pixel * channels + c, pixel * bytes + c, kLanes, divisor});
    if (c < channels) f(taps, PoolCell{corner + c, pixel * channels + c, pixel * bytes + c, channels - c, divisor});
  }
}

int64_t pooling_work(const NhwcPool& pool) {
  return pool.batch * pool.height.output * pool.width.output * pool.channels * pool.height.kernel * pool.width.kernel;
}

template <class F>
void for_pooled(const NhwcPool& pool, bool count_padding, const F& f) {
  for_ranges(pool.batch * pool.height.output, pooling_work(pool), 1, [&](Range rows) HWY_ATTR {
    const Reach* const reaches = reaches_of(pool.width);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Reach down = reach_of(pool.height, row % pool.height.output);
      down.first += row / pool.height.output * pool.height.input;
      walk_pooled_row(pool, count_padding, row, down, reaches, f);
    }
  });
}

/// Adds `shares_of(cell)(place)` to dx at each tap.
template <class Share>
void spread_pooled(const NhwcPool& pool, bool count_padding, float* dx, const Share& shares_of) {
  // Where each element of dx lies in just one window, it is written once, and need not be cleared.
  const bool is_tiled = tiles_input(pool.height) && tiles_input(pool.width);
  const auto add = [=](const Taps& taps, const PoolCell& cell) HWY_ATTR {
    const auto share = shares_of(cell);
    taps.backwards([&](int64_t offset, int32_t place) HWY_ATTR {
      float* const total = dx + cell.input + offset;
      store_up_to((is_tiled ? zero() : load_up_to(total, cell.left)) + share(place), total, cell.left);
    });
  };
  for_ranges(pool.batch * pool.height.input, pooling_work(pool), 1, [&](Range rows) HWY_ATTR {
    const Reach* const reaches = reaches_of(pool.width);
    OwnedRows owned(pool.height, rows, is_tiled ? 0 : pool.width.input * pool.channels, dx);
    const Range sources = owned.sources();
    for (int64_t row = sources.begin; row < sources.end; ++row)
      walk_pooled_row(pool, count_padding, row, owned.reached_by(row), reaches, add);
    owned.clear_rest();
  });
}

void nhwc_maxima(const NhwcPool& pool, const float* x, float* y, uint8_t* winners) {
  for_pooled(pool, false, [=](const Taps& taps, const PoolCell& cell) HWY_ATTR {
    Vector best = splat(-std::numeric_limits<float>::infinity());
    auto winner = hn::Zero(kPlaces);
    // Backwards, so that of equal taps, and of NaNs, the first stays.
    taps.backwards([&](int64_t offset, int32_t place) HWY_ATTR {
      const Vector tap = load_up_to(x + cell.input + offset, cell.left);
      const auto wins = hn::Or(hn::Ge(tap, best), hn::IsNaN(tap));
      best = hn::IfThenElse(wins, tap, best);
      winner = hn::IfThenElse(hn::RebindMask(kPlaces, wins), hn::Set(kPlaces, place), winner);
    });
    store_up_to(best, y + cell.output, cell.left);
    if (winners != nullptr) hn::StoreU(hn::DemoteTo(kPlaceBytes, winner), kPlaceBytes, winners + cell.winners);
  });
}

void nhwc_spread_maxima(const NhwcPool& pool, const float* dy, const uint8_t* winners, float* dx) {
  spread_pooled(pool, false, dx, [=](const PoolCell& cell) HWY_ATTR {
    const Vector gradient = load_up_to(dy + cell.output, cell.left);
    const auto winner = hn::PromoteTo(kPlaces, hn::LoadU(kPlaceBytes, winners + cell.winners));
    return [=](int32_t place) HWY_ATTR {
      return hn::IfThenElseZero(hn::RebindMask(kFloats, hn::Eq(winner, hn::Set(kPlaces, place))), gradient);
    };
  });
}

void nhwc_means(const NhwcPool& pool, bool count_padding, const float* x, float* y) {
  for_pooled(pool, count_padding, [=](const Taps& taps, const PoolCell& cell) HWY_ATTR {
    Vector sum = zero();
    for (int64_t t = 0; t < taps.count; ++t) sum += load_up_to(x + cell.input + taps.offsets[t], cell.left);
    store_up_to(sum / cell.divisor, y + cell.output, cell.left);
  });
}

void nhwc_spread_means(const NhwcPool& pool, bool count_padding, const float* dy, float* dx) {
  spread_pooled(pool, count_padding, dx, [=](const PoolCell& cell) HWY_ATTR {
    const Vector share = load_up_to(dy + cell.output, cell.left) / cell.divisor;
    return [=](int32_t) HWY_ATTR { return share; };
  });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(nhwc_maxima);
HWY_EXPORT(nhwc_spread_maxima);
HWY_EXPORT(nhwc_means);
HWY_EXPORT(nhwc_spread_means);

void nhwc_max_pool(const NhwcPool& pool, const float* x, float* y, uint8_t* winners) {
  HWY_DYNAMIC_DISPATCH(nhwc_maxima)(upright(pool), x, y, winners);
}

void nhwc_max_pool_gradient(const NhwcPool& pool, const float* dy, const uint8_t* winners, float* dx) {
  HWY_DYNAMIC_DISPATCH(nhwc_spread_maxima)(upright(pool), dy, winners, dx);
}

void nhwc_average_pool(const NhwcPool& pool, bool count_padding, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(nhwc_means)(upright(pool), count_padding, x, y);
}

void nhwc_average_pool_gradient(const NhwcPool& pool, bool count_padding, const float* dy, float* dx) {
  HWY_DYNAMIC_DISPATCH(nhwc_spread_means)(upright(pool), count_padding, dy, dx);
}

}  // namespace backflow::kernels
#endif
