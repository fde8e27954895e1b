// The geometry that convolution and pooling share.
#pragma once

#include <cstdint>

namespace backflow::kernels {

/// A window sliding along one axis. Tap t of output o reads input `o * stride + t * dilation - pad_begin`; whatever
/// lies outside the input is padding. The caller chooses `output`, so windows may overhang `pad_end`.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1;
  int64_t stride = 1, dilation = 1;
  int64_t pad_begin = 0, pad_end = 0;
};

}  // namespace backflow::kernels
