// The geometry of convolutions and pools, for their tests.
#pragma once

#include <utility>
#include <vector>

#include "kernels/window.h"
#include "tests/kernels/harness.h"

namespace backflow::test {

using kernels::WindowAxis;

inline WindowAxis axis(int64_t input, int64_t kernel, int64_t stride = 1, int64_t pad = 0) {
  return {input, (input + 2 * pad - kernel) / stride + 1, kernel, stride, 1, pad, pad};
}

inline WindowAxis random_axis(bool may_overhang) {
  WindowAxis a{
      random_between(0, 12), 0, random_between(1, 4), random_between(1, 3), random_between(1, 2), random_between(0, 2),
      random_between(0, 2)};
  const int64_t room = a.input + a.pad_begin + a.pad_end - (a.kernel - 1) * a.dilation - 1;
  if (room >= 0) a.output = (room + (may_overhang ? random_between(0, 1) * (a.stride - 1) : 0)) / a.stride + 1;
  return a;
}

inline testing::Message describe(const WindowAxis& a) {
  return testing::Message() << a.input << " to " << a.output << ", kernel " << a.kernel << ", stride " << a.stride
                            << ", dilation " << a.dilation << ", pads " << a.pad_begin << " and " << a.pad_end;
}

struct Tap {
  int64_t index, input;  ///< In the window, and in the plane.
};

/// The taps of a window that lie inside the input, and how many lie inside its padding too.
inline std::pair<std::vector<Tap>, int64_t> taps_of(const WindowAxis& h, const WindowAxis& w, int64_t pixel) {
  std::vector<Tap> taps;
  int64_t padded = 0;
  for (int64_t t = 0; t < h.kernel * w.kernel; ++t) {
    const int64_t i = pixel / w.output * h.stride + t / w.kernel * h.dilation - h.pad_begin;
    const int64_t j = pixel % w.output * w.stride + t % w.kernel * w.dilation - w.pad_begin;
    if (i < h.input + h.pad_end && j < w.input + w.pad_end) ++padded;
    if (i >= 0 && i < h.input && j >= 0 && j < w.input) taps.push_back({t, i * w.input + j});
  }
  return {taps, padded};
}

}  // namespace backflow::test
