// Vectors run across channels, so any image size, stride and dilation fills them.
#include "kernels/nhwc/direct.h"

#include <numeric>

#include "kernels/nhwc/rows.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nhwc/direct.cc"
#include <hwy/foreach_target.h>

#include "kernels/lanes-inl.h"
#include "kernels/nhwc/indexed-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

int64_t direct_panel_width() { return kPanelWidth; }

void add_to(int64_t count, const float* terms, float* totals) {
  map(count, totals, [](Vector total, Vector term) HWY_ATTR { return total + term; }, totals, terms);
}

/// Calls `f(index of a panel)` for each band of these rows, once it is loaded. Any threads that are idle share the
/// panels.
template <class F>
void for_bands(const Conv& conv, Band& band, Range rows, const uint8_t* chosen, int64_t panels, const F& f) {
  const int64_t height = band.height_for(rows.size()), pixel_work = work_of(conv) / output_pixels(conv);
  for (int64_t top = rows.begin; top < rows.end; top += height) {
    band.load({top, std::min(top + height, rows.end)}, chosen);
    if (band.count == 0) continue;
    for_ranges(panels, band.count * pixel_work, 1, [&](Range range) HWY_ATTR {
      for (int64_t index = range.begin; index < range.end; ++index) f(index);
    });
  }
}

/// The first channel of x that a panel reads.
int64_t first_input(const FilterShape& shape, const FilterPanel& panel) {
  return shape.is_depthwise() ? panel.first : panel.run * shape.inputs;
}

void direct_forward(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y,
                    const uint8_t* chosen) {
  const FilterShape shape = filter_of(conv);
  const FilterPanels panels(shape, FilterOrder::kForward);
  const int64_t panel_size = panels.depth() * kPanelWidth, rows = output_rows(conv);
  // Threads share the larger operand, and each reads all of the smaller, which a depthwise filter always is.
  const bool by_rows = shape.is_depthwise() || (output_pixels(conv) >= conv.out_channels && is_even_split(rows)) ||
                       !is_even_split(panels.size());
  for_ranges(rows, by_rows ? work_of(conv) : 0, 1, [&](Range range) HWY_ATTR {
    Band band(conv, x);
    for_bands(conv, band, range, chosen, panels.size(), [&](int64_t index) HWY_ATTR {
      const FilterPanel panel = panels[index];
      multiply_panel({.a = band.data + first_input(shape, panel),
                      .row_offsets = band.windows,
                      .rows = band.count,
                      .depth_offsets = band.taps,
                      .depth = panels.depth(),
                      .panel = filter + index * panel_size,
                      .columns = panel.count,
                      .c = y,
                      .c_offsets = band.pixels,
                      .first_column = panel.first,
                      .is_lanewise = shape.is_depthwise(),
                      .panels_end = filter + panels.size() * panel_size,
                      .epilogue = epilogue});
    });
  });
}

/// Some channels of dy at a band's pixels, as a panel.
const float* gather_panel(const Band& band, const float* dy, int64_t channels) {
  const int64_t count = band.count, *pixels = band.pixels;
  if (channels == kPanelWidth && pixels[count - 1] - pixels[0] == (count - 1) * kPanelWidth) return dy + pixels[0];
  thread_local Scratch<float> scratch;
  float* const panel = scratch.reserve(count * kPanelWidth);
  for (int64_t i = 0; i < count; ++i) {
    BACKFLOW_UNROLL
    for (int64_t j = 0; j < kPanelWidth; j += kLanes) {
      if (j < channels) store(load_up_to(dy + pixels[i] + j, channels - j), panel + i * kPanelWidth + j);
    }
  }
  return panel;
}

void direct_filter_sums(const Conv& conv, const float* x, const float* dy, const FilterSums& sums,
                        const uint8_t* chosen) {
  const FilterShape shape = filter_of(conv);
  const FilterPanels panels(shape, FilterOrder::kForward);
  const int64_t taps = shape.taps();
  parallel_for(sums.parts(), [&](int64_t part) HWY_ATTR {
    Band band(conv, x);
    // The rows of a tile are neighbouring channels, which share a cache line.
    thread_local Scratch<int64_t> scratch;
    int64_t* const sources = scratch.reserve(2 * taps);
    int64_t* const places = sources + taps;
    for (int64_t place = 0, row = 0; place < shape.window; ++place) {
      for (int64_t tap = place; tap < taps; tap += shape.window, ++row) {
        sources[row] = band.taps[tap];
        places[row] = tap * kPanelWidth;
      }
    }
    const Range rows = piece(output_rows(conv), sums.parts(), part);
    for_bands(conv, band, rows, chosen, panels.size(), [&](int64_t index) HWY_ATTR {
      const FilterPanel panel = panels[index];
      const float* const gradient = gather_panel(band, dy + panel.first, panel.count);
      float* const totals = sums.panel(part, index);
      multiply_panel({.a = band.data + first_input(shape, panel),
                      .row_offsets = sources,
                      .rows = taps,
                      .depth_offsets = band.windows,
                      .depth = band.count,
                      .panel = gradient,
                      .columns = round_up(panel.count, kLanes),
                      .c = totals,
                      .c_offsets = places,
                      .accumulates = true,
                      .is_lanewise = shape.is_depthwise()});
      for (int64_t j = 0; sums.has_bias() && j < panel.count; j += kLanes)
        add_rows(gradient + j, band.count, kPanelWidth, totals + taps * kPanelWidth + j);
    });
  });
}

/// What some pixels of dy give to each tap of their windows: dy times the filter.
class TapGradients {
 public:
  TapGradients(const Conv& conv, const float* dy, const float* filter, Range pixels)
      : panels_(filter_of(conv), FilterOrder::kByTap),
        dy_(dy),
        filter_(filter),
        channels_(conv.out_channels),
        stride_((divide_up(filter_of(conv).taps() * conv.groups, kLineFloats) | 1) * kLineFloats),
        end_(pixels.end) {
    constexpr int64_t kMostPixels = 96, kMostFloats = 1 << 18;
    chunk_ = even_block(pixels.size(), std::clamp<int64_t>(kMostFloats / stride_, kTileRows, kMostPixels), kTileRows);
    thread_local Scratch<float> scratch;
    thread_local Scratch<int64_t> tables;
    data_ = scratch.reserve(chunk_ * stride_);
    tables_ = tables.reserve(2 * chunk_ + panels_.depth());
    for (int64_t i = 0; i < chunk_; ++i) {
      tables_[i] = i * channels_;
      tables_[chunk_ + i] = i * stride_;
    }
    std::iota(tables_ + 2 * chunk_, tables_ + 2 * chunk_ + panels_.depth(), 0);
  }

  /// [group, place in the window, input]. Pixels must be asked for in order.
  const float* of(int64_t pixel) {
    if (pixel >= held_.end) multiply({pixel, std::min(pixel + chunk_, end_)});
    return data_ + (pixel - held_.begin) * stride_;
  }

 private:
  HWY_NOINLINE void multiply(Range pixels) {
    held_ = pixels;
    const int64_t depth = panels_.depth(), panel_size = depth * kPanelWidth;
    for (int64_t index = 0; index < panels_.size(); ++index) {
      const FilterPanel panel = panels_[index];
      multiply_panel({.a = dy_ + pixels.begin * channels_ + panel.run * depth,
                      .row_offsets = tables_,
                      .rows = pixels.size(),
                      .depth_offsets = tables_ + 2 * chunk_,
                      .depth = depth,
                      .panel = filter_ + index * panel_size,
                      .columns = panel.count,
                      .c = data_,
                      .c_offsets = tables_ + chunk_,
                      .first_column = panel.first,
                      .panels_end = filter_ + panels_.size() * panel_size});
    }
  }

  FilterPanels panels_;
  const float *dy_, *filter_;
  int64_t channels_, stride_, end_, chunk_;
  float* data_;
  int64_t* tables_;
  Range held_;
};

/// Calls `add(pixel of dy, place in its window, pixel of dx, count)` on runs of at most `longest` neighbouring taps.
template <class Add>
HWY_INLINE void for_tap_runs(const Conv& conv, OwnedRows& owned, int64_t longest, const Add& add) {
  const WindowAxis height = conv.height, width = conv.width;
  const Reach* const reaches = reaches_of(width);
  const Range sources = owned.sources();
  for (int64_t source = sources.begin; source < sources.end; ++source) {
    stop_if_cancelled();
    const Reach down = owned.reached_by(source);
    for (int64_t column = 0; column < width.output; ++column) {
      const Reach across = reaches[column];
      for (int64_t i = 0; i < down.count; ++i) {
        const int64_t place = (down.skipped + i) * width.kernel + across.skipped;
        const int64_t target = (down.first + i * height.dilation) * width.input + across.first;
        for (int64_t j = 0; j < across.count; j += longest) {
          add(source * width.output + column, place + j, target + j * width.dilation,
              std::min(longest, across.count - j));
        }
      }
    }
  }
}

BACKFLOW_KERNEL void scatter_depthwise(const Conv& conv, const float* dy, const float* filter, OwnedRows& owned,
                                       float* dx) {
  const int64_t channels = conv.in_channels, window = filter_of(conv).window;
  for_tap_runs(conv, owned, 1, [=](int64_t pixel, int64_t place, int64_t target, int64_t) HWY_ATTR {
    const float* const gradient = dy + pixel * channels;
    float* const totals = dx + target * channels;
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t lane = c & (kPanelWidth - 1), left = channels - c;
      const Vector weight = load(filter + (c - lane) * window + place * kPanelWidth + lane);
      store_up_to(hn::MulAdd(weight, load_up_to(gradient + c, left), load_up_to(totals + c, left)), totals + c, left);
    }
  });
}

BACKFLOW_KERNEL void scatter_dense(const Conv& conv, const float* dy, const float* filter, OwnedRows& owned,
                                   float* dx) {
  const Range sources = owned.sources();
  if (sources.size() <= 0) return;
  TapGradients gradients(conv, dy, filter, {sources.begin * conv.width.output, sources.end * conv.width.output});
  const int64_t groups = conv.groups, inputs = filter_of(conv).inputs, taps = filter_of(conv).taps();
  const int64_t longest = groups == 1 && conv.width.dilation == 1 ? conv.width.kernel : 1;
  for_tap_runs(conv, owned, longest,
               [=, &gradients](int64_t pixel, int64_t place, int64_t target, int64_t count) HWY_ATTR {
                 const float* const terms = gradients.of(pixel) + place * inputs;
                 for (int64_t g = 0; g < groups; ++g)
                   add_to(count * inputs, terms + g * taps, dx + (target * groups + g) * inputs);
               });
}

/// The outputs for which the tap at this distance from `output * stride` lies in the input.
Range outputs_inside(const WindowAxis& axis, int64_t shift) {
  const auto first_from = [&](int64_t input) {
    return std::min(axis.output, divide_up(std::max<int64_t>(input - shift, 0), axis.stride));
  };
  return {first_from(0), first_from(axis.input)};
}

/// Where no panel spans two taps, the rows of a tile never meet in dx, and so can be added to it at once.
void scatter_by_tap(const Conv& conv, const float* dy, const float* filter, OwnedRows& owned, float* dx) {
  const Range sources = owned.sources();
  if (sources.size() <= 0) return;
  const FilterShape shape = filter_of(conv);
  const WindowAxis height = conv.height, width = conv.width;
  const int64_t depth = shape.outputs / shape.groups,
                band = even_block(sources.size(), divide_up(kBandPixels, width.output));
  thread_local Scratch<Reach> scratch;
  thread_local Scratch<int64_t> tables;
  Reach* const reaches = scratch.reserve(band);
  int64_t* const steps = tables.reserve(depth + 2 * band * width.output);
  int64_t *const pixels = steps + depth, *const targets = pixels + band * width.output;
  std::iota(steps, pixels, 0);
  for (int64_t top = sources.begin; top < sources.end; top += band) {
    const int64_t rows = std::min(band, sources.end - top);
    for (int64_t row = 0; row < rows; ++row) reaches[row] = owned.reached_by(top + row);
    const bool is_cut = std::any_of(reaches, reaches + rows, [&](const Reach& r) { return r.count < height.kernel; });
    Range listed{-1, -1};
    for (int64_t place = 0, count = 0, listed_tap = 0; place < shape.window; ++place) {
      const int64_t tap_row = place / width.kernel, shift = place % width.kernel * width.dilation - width.pad_begin;
      const Range columns = outputs_inside(width, shift);
      const int64_t tap = (tap_row * height.dilation * width.input + shift) * conv.in_channels;
      // The tables serve the following taps too, until one meets other padding.
      if (columns.begin != listed.begin || columns.end != listed.end || (is_cut && place % width.kernel == 0)) {
        listed = columns;
        listed_tap = tap;
        count = 0;
        for (int64_t row = 0; row < rows; ++row) {
          const Reach reach = reaches[row];
          if (tap_row < reach.skipped || tap_row >= reach.skipped + reach.count) continue;
          const int64_t corner = (reach.first - reach.skipped * height.dilation) * width.input;
          for (int64_t j = columns.begin; j < columns.end; ++j, ++count) {
            pixels[count] = ((top + row) * width.output + j) * shape.outputs;
            targets[count] = (corner + j * width.stride) * conv.in_channels + tap;
          }
        }
      }
      for (int64_t channel = 0; count > 0 && channel < conv.in_channels; channel += kPanelWidth) {
        const int64_t group = channel / shape.inputs;
        multiply_panel({.a = dy + group * depth,
                        .row_offsets = pixels,
                        .rows = count,
                        .depth_offsets = steps,
                        .depth = depth,
                        .panel = filter + ((group * (shape.window - 1) + place) * shape.inputs + channel) * depth,
                        .columns = kPanelWidth,
                        .c = dx,
                        .c_offsets = targets,
                        .first_column = tap - listed_tap + channel,
                        .accumulates = true,
                        .panels_end = filter + shape.size()});
      }
    }
  }
}

BACKFLOW_KERNEL void finish_pixels(Range pixels, int64_t channels, ConvEpilogue epilogue, float* y) {
  for (int64_t start = pixels.begin * channels; start < pixels.end * channels; start += channels) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      Vector sum = load_up_to(y + start + c, channels - c);
      apply_epilogue(epilogue, [&](const auto& f) HWY_ATTR { f(sum, c, start + c, channels - c); });
      store_up_to(sum, y + start + c, channels - c);
    }
  }
}

/// Each pixel of dy adds to its window. Unlike a convolution with a flipped filter, this spends nothing on the zeros
/// that strides and missing pads would bring.
void direct_scatter(const Conv& conv, const float* dy, const float* filter, const ConvEpilogue& epilogue, float* dx) {
  const int64_t width = conv.width.input;
  const auto scatter = filter_of(conv).is_depthwise()              ? scatter_depthwise
                       : filter_of(conv).inputs % kPanelWidth == 0 ? scatter_by_tap
                                                                   : scatter_dense;
  for_ranges(conv.batch * conv.height.input, work_of(conv), 1, [&](Range rows) HWY_ATTR {
    OwnedRows owned(conv.height, rows, width * conv.in_channels, dx);
    scatter(conv, dy, filter, owned, dx);
    owned.clear_rest();
    if (!epilogue.is_empty()) finish_pixels({rows.begin * width, rows.end * width}, conv.in_channels, epilogue, dx);
  });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(direct_panel_width);
HWY_EXPORT(add_to);
HWY_EXPORT(direct_forward);
HWY_EXPORT(direct_scatter);
HWY_EXPORT(direct_filter_sums);

int64_t conv_panel_width() { return HWY_DYNAMIC_DISPATCH(direct_panel_width)(); }

void add_floats(int64_t count, const float* terms, float* totals) {
  HWY_DYNAMIC_DISPATCH(add_to)(count, terms, totals);
}

void direct_conv(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y,
                 const uint8_t* chosen) {
  HWY_DYNAMIC_DISPATCH(direct_forward)(conv, x, filter, epilogue, y, chosen);
}

void direct_input_gradient(const Conv& conv, const float* dy, const float* filter, const ConvEpilogue& epilogue,
                           float* dx) {
  HWY_DYNAMIC_DISPATCH(direct_scatter)(conv, dy, filter, epilogue, dx);
}

void direct_weight_gradient(const Conv& conv, const float* x, const float* dy, const FilterSums& sums,
                            const uint8_t* chosen) {
  HWY_DYNAMIC_DISPATCH(direct_filter_sums)(conv, x, dy, sums, chosen);
}

}  // namespace backflow::kernels
#endif
