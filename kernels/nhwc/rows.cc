#include "kernels/nhwc/rows.h"

#include <algorithm>

#include "kernels/nhwc/filters.h"

namespace backflow::kernels {
namespace {

int64_t swept(const WindowAxis& axis) { return (axis.output - 1) * axis.stride + span_of(axis); }
bool reads_padding(const WindowAxis& axis) { return axis.pad_begin > 0 || swept(axis) > axis.input; }

/// Whether pixels lie so far apart that the same channel of each falls into only a few sets of the cache.
bool crowds_cache(int64_t channels) { return channels % (4 * kLineFloats) == 0; }

}  // namespace

int64_t work_of(const Conv& conv) { return output_pixels(conv) * conv.out_channels * (filter_of(conv).taps() + 8) / 8; }

Band::Axis::Axis(const WindowAxis& axis, bool is_copied) : size(axis.input), stride(axis.stride) {
  if (!is_copied) return;
  size = swept(axis);
  if (axis.kernel > 1 || axis.pad_begin > 0) return;
  size = axis.output;
  std::swap(stride, step);
}

// A depthwise kernel reads whole vectors of x, so it needs a copy with room behind it.
Band::Band(const Conv& conv, const float* x)
    : data(x),
      conv_(conv),
      x_(x),
      is_copied_(reads_padding(conv.height) || reads_padding(conv.width) || crowds_cache(conv.in_channels) ||
                 filter_of(conv).is_depthwise()),
      down_(conv.height, is_copied_),
      across_(conv.width, is_copied_),
      pixel_stride_(conv.in_channels + (crowds_cache(conv.in_channels) ? kLineFloats : 0)) {
  const FilterShape filter = filter_of(conv);
  thread_local Scratch<int64_t> scratch;
  int64_t* const offsets = scratch.reserve(filter.taps());
  taps = offsets;
  for (int64_t i = 0, tap = 0; i < conv.height.kernel; ++i) {
    for (int64_t j = 0; j < conv.width.kernel; ++j)
      offsets[tap++] = (i * conv.height.dilation * across_.size + j * conv.width.dilation) * pixel_stride_;
  }
  for (int64_t tap = filter.window; tap < filter.taps(); ++tap) offsets[tap] = offsets[tap - filter.window] + 1;
}

int64_t Band::height_for(int64_t rows) const {
  // There must also be enough rows to pay for copying those that two bands share.
  constexpr int64_t kDepthwiseFloats = 32768;
  const int64_t wanted = filter_of(conv_).is_depthwise() ? divide_up(kDepthwiseFloats, conv_.in_channels) : kBandPixels;
  const int64_t shared = (span_of(conv_.height) - 1) / conv_.height.stride;
  return even_block(rows, std::max(divide_up(wanted, conv_.width.output), shared));
}

void Band::copy_row(int64_t row, float* to) const {
  const WindowAxis &height = conv_.height, &width = conv_.width;
  const int64_t channels = conv_.in_channels, i = row % down_.size * down_.step - height.pad_begin;
  Range inside;
  if (i >= 0 && i < height.input) {
    inside = {std::min(width.pad_begin, across_.size),
              std::min(width.pad_begin + divide_up(width.input, across_.step), across_.size)};
    const float* const from = x_ + (row / down_.size * height.input + i) * width.input * channels;
    float* const first = to + inside.begin * pixel_stride_;
    if (pixel_stride_ == channels && across_.step == 1) {
      std::copy_n(from, inside.size() * channels, first);
    } else {
      for (int64_t j = 0; j < inside.size(); ++j)
        std::copy_n(from + j * across_.step * channels, channels, first + j * pixel_stride_);
    }
  }
  std::fill(to, to + inside.begin * pixel_stride_, 0);
  std::fill(to + inside.end * pixel_stride_, to + across_.size * pixel_stride_, 0);
}

void Band::load(Range rows, const uint8_t* chosen) {
  const int64_t height = conv_.height.output, width = conv_.width.output, row_size = across_.size * pixel_stride_;
  const auto top_of = [&](int64_t row) { return row / height * down_.size + row % height * down_.stride; };
  const int64_t top = is_copied_ ? top_of(rows.begin) : 0;

  thread_local Scratch<int64_t> tables;
  int64_t* const starts = tables.reserve(2 * rows.size() * width);
  int64_t* const places = starts + rows.size() * width;
  const int64_t step = across_.stride * pixel_stride_, outputs = conv_.out_channels;
  int64_t taken = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t pixel = row * width, end = pixel + width, start = (top_of(row) - top) * row_size; pixel < end;
         ++pixel, start += step) {
      if (chosen != nullptr && chosen[pixel] == 0) continue;
      starts[taken] = start;
      places[taken++] = pixel * outputs;
    }
  }
  windows = starts;
  pixels = places;
  count = taken;
  if (!is_copied_ || count == 0) return;

  thread_local Scratch<float> scratch;
  const int64_t copied = top_of(rows.end - 1) + span_of(conv_.height) - top;
  float* const copy = scratch.reserve(copied * row_size + kLineFloats);
  data = copy;
  for_ranges(copied, copied * row_size, 1, [&](Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) copy_row(top + i, copy + i * row_size);
  });
}

Range OwnedRows::sources() const {
  const WindowAxis& axis = height_;
  const int64_t last = rows_.end - 1, lowest = rows_.begin % axis.input + axis.pad_begin - span_of(axis) + 1;
  const int64_t begin = std::min(axis.output, divide_up(std::max<int64_t>(lowest, 0), axis.stride));
  const int64_t end = std::min(axis.output, (last % axis.input + axis.pad_begin) / axis.stride + 1);
  return {rows_.begin / axis.input * axis.output + begin, last / axis.input * axis.output + end};
}

Reach OwnedRows::reached_by(int64_t source) {
  Reach reach = reach_of(height_, source % height_.output);
  reach.first += source / height_.output * height_.input;
  const int64_t before = std::min(reach.count, taps_before(height_, reach.first, rows_.begin));
  reach.count = std::min(reach.count, taps_before(height_, reach.first, rows_.end)) - before;
  reach.first += before * height_.dilation;
  reach.skipped += before;
  if (reach.count > 0) clear_to(reach.first + (reach.count - 1) * height_.dilation + 1);
  return reach;
}

void OwnedRows::clear_to(int64_t end) {
  if (end > cleared_) std::fill(dx_ + std::exchange(cleared_, end) * row_size_, dx_ + end * row_size_, 0);
}

const Reach* reaches_of(const WindowAxis& axis) {
  thread_local Scratch<Reach> scratch;
  Reach* const reaches = scratch.reserve(axis.output);
  for (int64_t i = 0; i < axis.output; ++i) reaches[i] = reach_of(axis, i);
  return reaches;
}

}  // namespace backflow::kernels
