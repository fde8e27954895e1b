// Tiles of an image, transformed for Winograd's products.
#if defined(BACKFLOW_KERNELS_NHWC_WINOGRAD_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_NHWC_WINOGRAD_TILES_INL_H
#undef BACKFLOW_KERNELS_NHWC_WINOGRAD_TILES_INL_H
#else
#define BACKFLOW_KERNELS_NHWC_WINOGRAD_TILES_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/nhwc/panel-inl.h"
#include "kernels/nhwc/winograd.h"
#include "kernels/nhwc/winograd_transforms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

constexpr int kTileSide = 4, kProducts = kPoints * kPoints;

inline int64_t tile_count(const Conv& conv) {
  return conv.batch * divide_up(conv.height.output, kTileSide) * divide_up(conv.width.output, kTileSide);
}

/// Room for so many rows and a register tile's overhang. It is odd, so that matrices of that many cache lines start in
/// different sets of the cache.
constexpr int64_t with_overhang(int64_t rows) { return (rows + kLowTile - 1) | 1; }

struct OutputTile {
  int64_t pixel;          ///< Its first, in y.
  int64_t rows, columns;  ///< Those that lie in y. None if the tile is left out.
};

/// A run of tiles of x, as [channels / kLineFloats, kProducts, capacity, kLineFloats]. Both products then read whole
/// cache lines in order. Those that are left out are zeros. It lasts until this thread makes the next. `dy` is given
/// for the filter's gradient, and may have a tile left out too.
class TransformedTiles {
 public:
  TransformedTiles(const Conv& conv, const float* x, const float* dy, Range range, uint8_t* left_out)
      : count(range.size()), capacity(with_overhang(count)), block_stride(kProducts * capacity * kLineFloats) {
    thread_local Scratch<float> scratch;
    thread_local Scratch<OutputTile> table;
    const int64_t channels = conv.in_channels, size = channels / kLineFloats * block_stride;
    // The zeros behind them stand for padding, and are as far as a prefetch can overshoot.
    const int64_t spare = channels + 2 * kLineFloats * kLineFloats;
    data = scratch.reserve(size + spare);
    tiles = table.reserve(count);
    fill_floats(spare, 0, data + size);
    for_ranges(count, count * channels * 128, 1, [&](Range part) HWY_ATTR {
      for (int64_t i = part.begin; i < part.end; ++i) transform(conv, x, dy, data + size, range.begin + i, i, left_out);
    });
  }

  [[nodiscard]] const float* at(int64_t channel, int64_t product) const {
    return data + channel / kLineFloats * block_stride + product * capacity * kLineFloats;
  }

  const int64_t count, capacity, block_stride;
  float* data;
  OutputTile* tiles;

 private:
  using Pixels = const float* [kPoints][kPoints];

  /// The bits of the largest magnitude. As integers they are in order, with NaNs above the infinities.
  static HWY_INLINE int32_t largest_bits(const float* pixel, int64_t channels) {
    const Tag<int32_t> integers;
    auto largest = hn::Zero(integers);
    for (int64_t c = 0; c < channels; c += kLineFloats) {
      BACKFLOW_UNROLL
      for (int64_t j = 0; j < kLineFloats; j += kLanes)
        largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(load(pixel + c + j))));
    }
    return hn::GetLane(hn::MaxOfLanes(integers, largest));
  }

  static HWY_INLINE bool is_within_spread(int32_t lowest_bits, int32_t peak_bits) {
    constexpr float kFarFromOverflow = 1e30F;
    const auto peak = std::bit_cast<float>(peak_bits);
    return peak < kFarFromOverflow && peak <= kWinogradSpread * std::bit_cast<float>(lowest_bits);
  }

  static HWY_INLINE bool has_even_windows(const Pixels& pixels, int64_t channels, const OutputTile& tile) {
    int32_t runs[kPoints][kTileSide], peak = 0, lowest_window = INT32_MAX;
    for (int i = 0; i < kPoints; ++i) {
      int32_t row[kPoints];
      for (int j = 0; j < kPoints; ++j) row[j] = largest_bits(pixels[i][j], channels);
      BACKFLOW_UNROLL
      for (int j = 0; j < kTileSide; ++j) runs[i][j] = std::max(std::max(row[j], row[j + 1]), row[j + 2]);
      peak = std::max(peak, std::max(runs[i][0], runs[i][kTileSide - 1]));
    }
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; j < tile.columns; ++j)
        lowest_window = std::min(lowest_window, std::max(std::max(runs[i][j], runs[i + 1][j]), runs[i + 2][j]));
    }
    return is_within_spread(lowest_window, peak);
  }

  static HWY_INLINE bool has_even_gradient(const Conv& conv, const float* dy, const OutputTile& tile) {
    int32_t lowest = INT32_MAX, peak = 0;
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; j < tile.columns; ++j) {
        const int32_t bits =
            largest_bits(dy + (tile.pixel + i * conv.width.output + j) * conv.out_channels, conv.out_channels);
        lowest = std::min(lowest, bits);
        peak = std::max(peak, bits);
      }
    }
    return is_within_spread(lowest, peak);
  }

  BACKFLOW_KERNEL void transform(const Conv& conv, const float* x, const float* dy, const float* zeros, int64_t index,
                                 int64_t slot, uint8_t* left_out) const {
    const WindowAxis &height = conv.height, &width = conv.width;
    const int64_t down = divide_up(height.output, kTileSide), across = divide_up(width.output, kTileSide);
    const int64_t image = index / across / down, top = index / across % down * kTileSide,
                  left = index % across * kTileSide, channels = conv.in_channels;
    OutputTile tile{(image * height.output + top) * width.output + left,
                    std::min<int64_t>(kTileSide, height.output - top),
                    std::min<int64_t>(kTileSide, width.output - left)};
    Pixels pixels;
    for (int i = 0; i < kPoints; ++i) {
      const int64_t row = top + i - height.pad_begin, start = (image * height.input + row) * width.input;
      BACKFLOW_UNROLL
      for (int j = 0; j < kPoints; ++j) {
        const int64_t column = left + j - width.pad_begin;
        const bool is_inside = row >= 0 && row < height.input && column >= 0 && column < width.input;
        pixels[i][j] = is_inside ? x + (start + column) * channels : zeros;
      }
    }
    if (HWY_UNLIKELY(!has_even_windows(pixels, channels, tile) ||
                     (dy != nullptr && !has_even_gradient(conv, dy, tile)))) {
      for (int64_t i = 0; i < tile.rows; ++i) std::fill_n(left_out + tile.pixel + i * width.output, tile.columns, 1);
      for (auto& row : pixels) std::fill_n(row, kPoints, zeros);
      tile.rows = tile.columns = 0;
    }
    tiles[slot] = tile;

    const int64_t product_stride = capacity * kLineFloats;
    for (int64_t c = 0; c < channels; c += kLanes) {
      float* to = data + c / kLineFloats * block_stride + slot * kLineFloats + c % kLineFloats;
      transform_square<kPoints, kPoints>([&](int i, int j) HWY_ATTR { return load(pixels[i][j] + c); },
                                         [&](int i, int j, Vector v) HWY_ATTR {
                                           const double weight = kPointWeights[i] * kPointWeights[j];
                                           store(v * splat(static_cast<float>(weight)),
                                                 to + (i * kPoints + j) * product_stride);
                                         });
    }
  }
};

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
