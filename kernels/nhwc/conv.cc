// Chooses between the direct kernels and Winograd's, and has the first do what the second leave.
#include "kernels/nhwc/conv.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/nhwc/direct.h"
#include "kernels/nhwc/rows.h"
#include "kernels/nhwc/winograd.h"

namespace backflow::kernels {
namespace {

/// A flag for each pixel of y, all clear.
uint8_t* no_pixels(const Conv& conv) {
  thread_local Scratch<uint8_t> scratch;
  uint8_t* const flags = scratch.reserve(output_pixels(conv));
  std::fill_n(flags, output_pixels(conv), 0);
  return flags;
}

bool any_pixel(const Conv& conv, const uint8_t* flags) {
  return std::find(flags, flags + output_pixels(conv), 1) != flags + output_pixels(conv);
}

/// False if it came to a NaN or an infinity that x does not explain.
bool try_winograd(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y) {
  uint8_t* const left_out = no_pixels(conv);
  if (!winograd_conv(conv, x, filter, epilogue, y, left_out)) return false;
  if (any_pixel(conv, left_out)) direct_conv(conv, x, filter, epilogue, y, left_out);
  return true;
}

/// Without strides, the gradient of x is this convolution of dy, with the flipped filter.
Conv reversed(const Conv& conv) {
  const auto reverse = [](const WindowAxis& axis) {
    return WindowAxis{.input = axis.output,
                      .output = axis.input,
                      .kernel = axis.kernel,
                      .dilation = axis.dilation,
                      .pad_begin = span_of(axis) - 1 - axis.pad_begin};
  };
  return {conv.batch, conv.out_channels, conv.in_channels, conv.groups, reverse(conv.height), reverse(conv.width)};
}

bool is_reversible(const WindowAxis& axis) {
  return axis.stride == 1 && axis.pad_begin < span_of(axis) && axis.input <= 2 * axis.output;
}

FilterOrder scattering_order(const Conv& conv) {
  return filter_of(conv).is_depthwise() ? FilterOrder::kForward : FilterOrder::kByTap;
}

}  // namespace

void nhwc_conv(const Conv& conv, const float* x, const float* filter, const ConvEpilogue& epilogue, float* y) {
  if (winograd_pays(conv) && try_winograd(conv, x, filter, epilogue, y)) return;
  direct_conv(upright(conv), x, filter, epilogue, y, nullptr);
}

FilterOrder input_gradient_order(const Conv& conv) {
  // A group has too few outputs to pay for adding each tap's sum to dx.
  const bool gains = conv.groups > 1 || winograd_pays(reversed(conv));
  return gains && is_reversible(conv.height) && is_reversible(conv.width) ? FilterOrder::kFlipped
                                                                          : scattering_order(conv);
}

void nhwc_conv_input_gradient(const Conv& conv, const float* dy, const float* filter, FilterOrder order,
                              const ConvEpilogue& epilogue, float* dx) {
  if (order != FilterOrder::kFlipped) return direct_input_gradient(upright(conv), dy, filter, epilogue, dx);
  const FilterShape shape = filter_of(conv);
  const auto is_finite = [](float weight) { return std::isfinite(weight); };
  if (conv.groups == 1) {
    if (try_winograd(reversed(conv), dy, filter, epilogue, dx)) return;
  } else if (std::all_of(filter, filter + packed_filter_size(shape, FilterOrder::kFlipped), is_finite)) {
    return direct_conv(upright(reversed(conv)), dy, filter, epilogue, dx, nullptr);
  }
  // The reversed convolution pads dy, and would make NaNs of those zeros and an infinite weight.
  std::vector<float> w(shape.size()), repacked(packed_filter_size(shape, scattering_order(conv)));
  unpack_filter(shape, FilterOrder::kFlipped, filter, w.data());
  pack_filter(shape, scattering_order(conv), w.data(), repacked.data());
  direct_input_gradient(upright(conv), dy, repacked.data(), epilogue, dx);
}

void nhwc_conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dw, float* dbias) {
  const FilterSums sums(upright(conv), dbias != nullptr);
  uint8_t* left_out = winograd_pays(conv) ? no_pixels(conv) : nullptr;
  if (left_out != nullptr && !winograd_weight_gradient(conv, x, dy, sums, left_out)) {
    sums.clear();
    left_out = nullptr;
  }
  if (left_out == nullptr || any_pixel(conv, left_out)) direct_weight_gradient(upright(conv), x, dy, sums, left_out);
  sums.write(dw, dbias);
}

}  // namespace backflow::kernels
