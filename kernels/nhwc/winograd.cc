// A run of tiles is transformed once. Each panel of outputs then takes 36 matrix products with it, a block of input
// channels at a time, between transforms that stay in the second-level cache.
#include "kernels/nhwc/winograd.h"

#include <atomic>

#include "kernels/nhwc/rows.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nhwc/winograd.cc"
#include <hwy/foreach_target.h>

#include "kernels/nhwc/winograd_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

constexpr int kFilterSide = 3, kFilterWindow = kFilterSide * kFilterSide;

/// The input channels that are taken at once.
constexpr int64_t kChannelBlock = 64;
/// Each run of tiles transforms the filter anew, which costs about as much as four tiles.
constexpr int64_t kLongestRun = 128, kShortestRun = 48;

/// A panel for each of the 36 products.
struct ProductPanels {
  ProductPanels(Scratch<float>& scratch, int64_t rows)
      : stride(with_overhang(rows) * kPanelWidth), data(scratch.reserve(kProducts * stride)) {}
  [[nodiscard]] HWY_INLINE float* at(int i, int j, int64_t row) const {
    return data + row * kPanelWidth + (i * kPoints + j) * stride;
  }

  int64_t stride;
  float* data;
};

/// Room for panels with a row for each tile, and for panels with a row for each channel of a block.
ProductPanels panels_of_tiles(int64_t count) {
  thread_local Scratch<float> scratch;
  return {scratch, count};
}
ProductPanels panels_of_channels(int64_t count) {
  thread_local Scratch<float> scratch;
  return {scratch, count};
}

/// Notes whether a NaN or an infinity has passed.
struct FiniteCheck {
  HWY_INLINE void note(Vector v) { seen = hn::Or(seen, v * zero()); }
  [[nodiscard]] HWY_INLINE bool holds() const { return hn::AllFalse(kFloats, hn::IsNaN(seen)); }
  Vector seen;
};

/// Transformed tiles times a panel, in steps of kLineFloats. The rows of the result are tiles and the depth is
/// channels, or with `kOverTiles` the other way round. Each step fetches a few lines from `ahead`.
template <int kRows, int kVectors, bool kOverTiles>
HWY_INLINE void multiply_lines(const float* a, const float* ahead, int64_t step, const float* panel, int64_t depth,
                               bool accumulates, float* c) {
  Vector sums[kRows][kVectors];
  for_cells(sums, [](Vector& sum, int, int) HWY_ATTR { sum = zero(); });
  const auto multiply = [&](int64_t count) HWY_ATTR {
    const float* rows[kRows];
    BACKFLOW_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i] = a + i * (kOverTiles ? 1 : kLineFloats);
    multiply_tile(rows, Strided{kOverTiles ? kLineFloats : 1}, {panel, kPanelWidth, 0}, count, sums);
  };
  for (; depth >= kLineFloats; depth -= kLineFloats, a += step, ahead += step, panel += kLineFloats * kPanelWidth) {
    BACKFLOW_UNROLL
    for (int i = 0; i < kTileRows; ++i) hwy::Prefetch(ahead + i * kLineFloats);
    multiply(kLineFloats);
  }
  if constexpr (kOverTiles) multiply(depth);
  if (accumulates)
    for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR { sum += load(c + i * kPanelWidth + j * kLanes); });
  for_cells(sums, [&](Vector& sum, int i, int j) HWY_ATTR { store(sum, c + i * kPanelWidth + j * kLanes); });
}

/// One product, for all tiles and some channels.
template <int kVectors>
BACKFLOW_KERNEL void sum_over_channels(const TransformedTiles& x, Range channels, int64_t product, const float* filter,
                                       float* c) {
  const float *const a = x.at(channels.begin, product), *const next = x.at(channels.begin, product + 1);
  const int64_t count = x.count, step = x.block_stride;
  for_register_tiles(count, [&](int64_t top, auto height) HWY_ATTR {
    const float* const ahead = top + height < count ? a + (top + height) * kLineFloats : next;
    multiply_lines<height, kVectors, false>(a + top * kLineFloats, ahead, step, filter, channels.size(),
                                            channels.begin > 0, c + top * kPanelWidth);
  });
}

template <int kVectors>
BACKFLOW_KERNEL void sum_over_tiles(const TransformedTiles& x, Range channels, int64_t product, const float* dy,
                                    float* c) {
  for (int64_t first = channels.begin; first < channels.end; first += kLineFloats, c += kLineFloats * kPanelWidth) {
    const int64_t following = first + kLineFloats;
    const float* const next = following < channels.end  ? x.at(following, product)
                              : product + 1 < kProducts ? x.at(channels.begin, product + 1)
                                                        : x.at(first, product);
    for_register_tiles(kLineFloats, [&](int64_t top, auto height) HWY_ATTR {
      multiply_lines<height, kVectors, true>(x.at(first, product) + top, next + top * kLineFloats,
                                             kLineFloats * kLineFloats, dy, x.count, false, c + top * kPanelWidth);
    });
  }
}

BACKFLOW_KERNEL void transform_filter(const float* filter, int64_t channels, int64_t columns, ProductPanels to) {
  for (int64_t c = 0; c < channels; ++c, filter += kFilterWindow * kPanelWidth) {
    for (int64_t k = 0; k < columns; k += kLanes) {
      transform_square<kFilterSide, kPoints>(
          [&](int i, int j) HWY_ATTR { return load(filter + (i * kFilterSide + j) * kPanelWidth + k); },
          [&](int i, int j, Vector v) HWY_ATTR { store(v, to.at(i, j, c) + k); });
    }
  }
}

/// Where some channels of y, or of a tensor like it, lie.
struct OutputColumns {
  OutputColumns(const Conv& conv, const FilterPanel& panel)
      : first(panel.first), count(panel.count), channels(conv.out_channels), row_size(conv.width.output * channels) {}
  [[nodiscard]] HWY_INLINE int64_t at(const OutputTile& tile, int64_t i, int64_t j) const {
    return (tile.pixel + j) * channels + i * row_size + first;
  }
  /// Hardware does not foresee lines that lie so far apart.
  HWY_INLINE void prefetch(const OutputTile& tile, const float* tensor) const {
    if (tensor == nullptr) return;
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; j < tile.columns; ++j) prefetch_floats(tensor + at(tile, i, j), count);
    }
  }

  int64_t first, count, channels, row_size;
};

BACKFLOW_KERNEL bool write_outputs(const TransformedTiles& x, ProductPanels products, OutputColumns columns,
                                   ConvEpilogue epilogue, float* y) {
  FiniteCheck check{zero()};
  for (int64_t t = 0; t < x.count; ++t) {
    const OutputTile tile = x.tiles[t];
    for (const float* tensor : {static_cast<const float*>(y), epilogue.addend, epilogue.gate})
      columns.prefetch(x.tiles[std::min(t + 2, x.count - 1)], tensor);
    for (int64_t k = 0; k < columns.count; k += kLanes) {
      Vector sums[kTileSide][kTileSide];
      transform_square<kPoints, kTileSide>([&](int i, int j) HWY_ATTR { return load(products.at(i, j, t) + k); },
                                           [&](int i, int j, Vector v) HWY_ATTR { check.note(sums[i][j] = v); });
      for (int64_t i = 0; i < tile.rows; ++i) {
        const auto cells = [&](const auto& f) HWY_ATTR {
          BACKFLOW_UNROLL
          for (int j = 0; j < kTileSide; ++j) {
            if (j < tile.columns) f(sums[i][j], columns.first + k, columns.at(tile, i, j) + k, kLanes);
          }
        };
        apply_epilogue(epilogue, cells);
        cells([=](Vector& sum, int64_t, int64_t at, int64_t) HWY_ATTR { store(sum, y + at); });
      }
    }
  }
  return check.holds();
}

bool convolve_panel(const Conv& conv, const TransformedTiles& x, const float* filter, const float* filters_end,
                    const FilterPanel& panel, const ConvEpilogue& epilogue, float* y) {
  const int64_t channels = conv.in_channels, block = even_block(channels, kChannelBlock, kLineFloats);
  const ProductPanels transformed = panels_of_channels(block), products = panels_of_tiles(x.count);
  for (int64_t first = 0; first < channels; first += block) {
    stop_if_cancelled();
    const Range some{first, std::min(first + block, channels)};
    transform_filter(filter, some.size(), panel.count, transformed);
    filter += some.size() * kFilterWindow * kPanelWidth;
    const int64_t share = std::min(block * kFilterWindow * kPanelWidth, filters_end - filter) / kProducts;
    for (int64_t p = 0; p < kProducts; ++p) {
      prefetch_floats(filter + p * share, share);
      with_constant<kTileVectors>(panel.count / kLanes, [&](auto vectors) HWY_ATTR {
        sum_over_channels<vectors>(x, some, p, transformed.data + p * transformed.stride,
                                   products.data + p * products.stride);
      });
    }
  }
  return write_outputs(x, products, {conv, panel}, epilogue, y);
}

/// Also adds to the gradient of the bias.
BACKFLOW_KERNEL void transform_gradient(const TransformedTiles& x, const float* dy, OutputColumns columns,
                                        ProductPanels to, float* bias_sums) {
  for (int64_t t = 0; t < x.count; ++t) {
    const OutputTile tile = x.tiles[t];
    columns.prefetch(x.tiles[std::min(t + 2, x.count - 1)], dy);
    for (int64_t k = 0; k < columns.count; k += kLanes) {
      Vector sums[kTileSide] = {zero(), zero(), zero(), zero()};
      transform_square<kTileSide, kPoints>(
          [&](int i, int j) HWY_ATTR {
            const Vector v = i < tile.rows && j < tile.columns ? load(dy + columns.at(tile, i, j) + k) : zero();
            sums[i] += v;
            return v;
          },
          [&](int i, int j, Vector v) HWY_ATTR { store(v, to.at(i, j, t) + k); });
      store(load(bias_sums + k) + ((sums[0] + sums[1]) + (sums[2] + sums[3])), bias_sums + k);
    }
  }
}

BACKFLOW_KERNEL bool add_to_filter(ProductPanels products, int64_t channels, int64_t columns, float* sums) {
  FiniteCheck check{zero()};
  for (int64_t c = 0; c < channels; ++c, sums += kFilterWindow * kPanelWidth) {
    for (int64_t k = 0; k < columns; k += kLanes) {
      transform_square<kPoints, kFilterSide>([&](int i, int j) HWY_ATTR { return load(products.at(i, j, c) + k); },
                                             [&](int i, int j, Vector v) HWY_ATTR {
                                               float* const sum = sums + (i * kFilterSide + j) * kPanelWidth + k;
                                               check.note(v);
                                               store(load(sum) + v, sum);
                                             });
    }
  }
  return check.holds();
}

bool correlate_panel(const Conv& conv, const TransformedTiles& x, const float* dy, const FilterPanel& panel,
                     float* sums) {
  constexpr int64_t kChannelSize = kFilterWindow * kPanelWidth;
  const int64_t channels = conv.in_channels, block = even_block(channels, kChannelBlock, kLineFloats);
  const ProductPanels transformed = panels_of_tiles(x.count), products = panels_of_channels(block);
  float bias_sums[kPanelWidth] = {};
  transform_gradient(x, dy, {conv, panel}, transformed, bias_sums);
  for (int64_t k = 0; k < panel.count; ++k) sums[channels * kChannelSize + k] += bias_sums[k];
  for (int64_t first = 0; first < channels; first += block) {
    stop_if_cancelled();
    const Range some{first, std::min(first + block, channels)};
    const int64_t share = some.size() * kChannelSize / kProducts;
    for (int64_t p = 0; p < kProducts; ++p) {
      prefetch_floats(sums + first * kChannelSize + p * share, share);
      with_constant<kTileVectors>(panel.count / kLanes, [&](auto vectors) HWY_ATTR {
        sum_over_tiles<vectors>(x, some, p, transformed.data + p * transformed.stride,
                                products.data + p * products.stride);
      });
    }
    if (!add_to_filter(products, some.size(), panel.count, sums + first * kChannelSize)) return false;
  }
  return true;
}

/// Calls `f(part, tiles, index of a panel, that panel)` for each run of each part of the tiles, and returns whether it
/// always gave true. With one part, threads share the panels.
template <class F>
bool for_runs(const Conv& conv, const float* x, const float* dy, int64_t parts, uint8_t* left_out, const F& f) {
  constexpr int64_t kMostFloats = 1 << 21;
  const FilterPanels panels(filter_of(conv), FilterOrder::kForward);
  const int64_t longest = std::clamp(kMostFloats / (kProducts * conv.in_channels), kShortestRun, kLongestRun);
  std::atomic<bool> holds = true;
  parallel_for(parts, [&](int64_t part) HWY_ATTR {
    const Range range = piece(tile_count(conv), parts, part);
    const int64_t run = even_block(range.size(), longest, kTileRows);
    for (int64_t first = range.begin; first < range.end && holds; first += run) {
      const TransformedTiles tiles(conv, x, dy, {first, std::min(first + run, range.end)}, left_out);
      for_ranges(panels.size(), tiles.count * filter_of(conv).size() / 2, 1, [&](Range some) HWY_ATTR {
        for (int64_t index = some.begin; index < some.end; ++index) {
          if (!f(part, tiles, index, panels[index])) holds = false;
        }
      });
    }
  });
  return holds;
}

bool winograd_forward(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y,
                      uint8_t* left_out) {
  const int64_t tiles = tile_count(conv), panels = divide_up(conv.out_channels, kPanelWidth);
  const int64_t panel_size = conv.in_channels * kFilterWindow * kPanelWidth;
  const bool by_tiles = tiles >= kShortestRun * thread_count() || !is_even_split(panels);
  return for_runs(conv, x, nullptr, by_tiles ? task_count(work_of(conv) / 4, tiles / kLowTile) : 1, left_out,
                  [&](int64_t, const TransformedTiles& run, int64_t index, const FilterPanel& panel) HWY_ATTR {
                    return convolve_panel(conv, run, filter + index * panel_size, filter + panels * panel_size, panel,
                                          epilogue, y);
                  });
}

bool winograd_filter_sums(const Conv& conv, const float* x, const float* dy, const FilterSums& sums,
                          uint8_t* left_out) {
  return for_runs(conv, x, dy, sums.parts(), left_out,
                  [&](int64_t part, const TransformedTiles& run, int64_t index, const FilterPanel& panel)
                      HWY_ATTR { return correlate_panel(conv, run, dy, panel, sums.panel(part, index)); });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(winograd_forward);
HWY_EXPORT(winograd_filter_sums);

bool winograd_pays(const Conv& conv) {
  // A window that holds only padding would have its tile left out.
  const auto fits = [](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.pad_begin < 3 &&
           axis.output <= axis.input + axis.pad_begin;
  };
  if (!fits(conv.height) || !fits(conv.width) || conv.groups != 1 || conv.in_channels % kLineFloats != 0 ||
      conv.out_channels % kLineFloats != 0)
    return false;
  // In multiplications for each pair of an input and an output channel.
  const int64_t tiles = conv.batch * divide_up(conv.height.output, 4) * divide_up(conv.width.output, 4);
  const int64_t per_tile = 42 + 500 / conv.out_channels + 300 / conv.in_channels, for_filter = 200;
  return std::max<int64_t>(tiles, 4) * per_tile + for_filter < 9 * output_pixels(conv);
}

bool winograd_conv(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y,
                   uint8_t* left_out) {
  return HWY_DYNAMIC_DISPATCH(winograd_forward)(conv, x, filter, epilogue, y, left_out);
}

bool winograd_weight_gradient(const Conv& conv, const float* x, const float* dy, const FilterSums& sums,
                              uint8_t* left_out) {
  return HWY_DYNAMIC_DISPATCH(winograd_filter_sums)(conv, x, dy, sums, left_out);
}

}  // namespace backflow::kernels
#endif
