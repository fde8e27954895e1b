// A batch of images as one tall image, whose rows are what threads share.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/conv.h"
#include "kernels/reach.h"
#include "kernels/work.h"

namespace backflow::kernels {

/// Turns an image of one row into one of one column, which lies in memory alike, and has rows to share.
template <class Windows>
Windows upright(Windows windows) {
  const WindowAxis& axis = windows.height;
  if (axis.input == 1 && axis.output == 1 && axis.kernel == 1 && axis.pad_begin == 0)
    std::swap(windows.height, windows.width);
  return windows;
}

inline int64_t output_rows(const Conv& conv) { return conv.batch * conv.height.output; }
inline int64_t output_pixels(const Conv& conv) { return output_rows(conv) * conv.width.output; }
int64_t work_of(const Conv& conv);

/// Enough pixels to pay for fetching a filter.
inline constexpr int64_t kBandPixels = 192;

/// Some rows of y, and the part of x that they read. With it, a convolution is a matrix product whose left operand is
/// never built: its element (pixel, tap) is data[windows[pixel] + the tap's offset]. Strides, pads and dilation all
/// vanish into the offsets. The tables last until this thread makes its next band.
class Band {
 public:
  Band(const Conv& conv, const float* x);

  /// How many of so many rows to take at once.
  [[nodiscard]] int64_t height_for(int64_t rows) const;
  /// Takes the pixels of these rows, or only those with a flag in `chosen`.
  void load(Range rows, const uint8_t* chosen);

  const float* data;
  int64_t count = 0;
  const int64_t* windows = nullptr;
  const int64_t* pixels = nullptr;  ///< Where each starts in y.
  const int64_t* taps;              ///< In the filter's order, for the first group.

 private:
  /// One axis of what `data` holds, where the window of output i starts at i * stride.
  struct Axis {
    Axis(const WindowAxis& axis, bool is_copied);
    int64_t size, stride;
    int64_t step = 1;  ///< A copy leaves out what lies between windows of one tap.
  };
  void copy_row(int64_t row, float* to) const;

  const Conv& conv_;
  const float* x_;
  bool is_copied_;
  Axis down_, across_;
  int64_t pixel_stride_;
};

/// The rows of dx that one thread sums. It visits every row of dy that reaches them, so threads never write to the same
/// place, and their number changes no bit. Rows are cleared just before they are first reached.
class OwnedRows {
 public:
  OwnedRows(const WindowAxis& height, Range rows, int64_t row_size, float* dx)
      : height_(height), rows_(rows), row_size_(row_size), cleared_(rows.begin), dx_(dx) {}

  /// Rows of dy.
  [[nodiscard]] Range sources() const;
  /// The taps of one of those that lie in these rows, which are counted through the batch.
  Reach reached_by(int64_t source);
  void clear_rest() { clear_to(rows_.end); }

 private:
  void clear_to(int64_t end);

  const WindowAxis& height_;
  Range rows_;
  int64_t row_size_, cleared_;
  float* dx_;
};

/// The reach of each output. It lasts until this thread asks again.
const Reach* reaches_of(const WindowAxis& axis);

}  // namespace backflow::kernels
