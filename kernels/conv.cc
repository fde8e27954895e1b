// With the channels first, images are transposed, a few at a time, for the kernels that take them last. A plan does
// that itself where it knows the shapes, and only at the edges of a net.
#include "kernels/conv.h"

#include "kernels/conv_layout.h"
#include "kernels/nhwc/conv.h"
#include "kernels/nhwc/direct.h"
#include "kernels/targets.h"
#include "kernels/transpose.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv.cc"
#include <hwy/foreach_target.h>

#include "kernels/conv_narrow-inl.h"

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(is_narrow);
HWY_EXPORT(narrow_forward);
HWY_EXPORT(narrow_input_gradient);
HWY_EXPORT(narrow_weight_gradient);

namespace {

/// Some images of a batch, with room for their x and y with the channels last.
struct TransposedImages {
  void read_x(const float* from) const { transpose(conv.batch, conv.in_channels, plane, from + x_start, x); }
  void read_y(const float* from) const { transpose(conv.batch, conv.out_channels, pixels, from + y_start, y); }
  void write_x(float* to) const { transpose(conv.batch, plane, conv.in_channels, x, to + x_start); }
  void write_y(float* to) const { transpose(conv.batch, pixels, conv.out_channels, y, to + y_start); }

  Conv conv;
  int64_t plane, pixels, x_start, y_start;
  float *x, *y;
};

float* room_for_images(int64_t count) {
  thread_local Scratch<float> scratch;
  return scratch.reserve(count);
}

float* room_for_filter(int64_t count) {
  thread_local Scratch<float> scratch;
  return scratch.reserve(count);
}

template <class F>
void for_transposed_images(const Conv& conv, const F& f) {
  constexpr int64_t kMostFloats = 1 << 20;
  const int64_t plane = conv.height.input * conv.width.input, pixels = conv.height.output * conv.width.output;
  const int64_t x_size = plane * conv.in_channels, y_size = pixels * conv.out_channels;
  const int64_t most = even_block(conv.batch, divide_up(kMostFloats, x_size + y_size));
  const int64_t x_room = round_up(most * x_size, kLineFloats);
  float* const room = room_for_images(x_room + most * y_size);
  for (int64_t first = 0; first < conv.batch; first += most) {
    TransposedImages images{conv, plane, pixels, first * x_size, first * y_size, room, room + x_room};
    images.conv.batch = std::min(most, conv.batch - first);
    f(images);
  }
}

const float* packed(const Conv& conv, FilterOrder order, const float* w) {
  float* const filter = room_for_filter(packed_filter_size(filter_of(conv), order));
  pack_filter(filter_of(conv), order, w, filter);
  return filter;
}

bool has_no_products(const ConvLayout& c) { return c.batch * c.outputs * c.pixels * c.taps * c.plane == 0; }

}  // namespace

bool is_narrow(const Conv& conv) { return HWY_DYNAMIC_DISPATCH(is_narrow)(ConvLayout(conv)); }

void conv_forward(const Conv& conv, const float* x, const float* w, const float* bias, float* y) {
  ConvLayout c(conv);
  if (has_no_products(c)) {
    for (int64_t map = 0; map < c.batch * conv.out_channels; ++map)
      std::fill_n(y + map * c.pixels, c.pixels, bias != nullptr ? bias[map % conv.out_channels] : 0);
    return;
  }
  if (is_narrow(conv)) return HWY_DYNAMIC_DISPATCH(narrow_forward)(c, x, w, bias, y);
  const float* const filter = packed(conv, FilterOrder::kForward, w);
  for_transposed_images(conv, [&](const TransposedImages& images) {
    images.read_x(x);
    nhwc_conv(images.conv, images.x, filter, {.bias = bias}, images.y);
    images.write_y(y);
  });
}

void conv_input_gradient(const Conv& conv, const float* dy, const float* w, float* dx) {
  ConvLayout c(conv);
  if (has_no_products(c)) return void(std::fill_n(dx, c.batch * conv.in_channels * c.plane, 0));
  if (is_narrow(conv)) return HWY_DYNAMIC_DISPATCH(narrow_input_gradient)(c, dy, w, dx);
  const FilterOrder order = input_gradient_order(conv);
  const float* const filter = packed(conv, order, w);
  for_transposed_images(conv, [&](const TransposedImages& images) {
    images.read_y(dy);
    nhwc_conv_input_gradient(images.conv, images.y, filter, order, {}, images.x);
    images.write_x(dx);
  });
}

void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dw, float* dbias) {
  ConvLayout c(conv);
  const int64_t size = filter_of(conv).size(), outputs = conv.out_channels;
  if (has_no_products(c)) {
    std::fill_n(dw, size, 0);
    if (dbias == nullptr) return;
    std::fill_n(dbias, outputs, 0);
    for (int64_t i = 0; i < c.batch * outputs * c.pixels; ++i) dbias[i / c.pixels % outputs] += dy[i];
    return;
  }
  if (is_narrow(conv)) return HWY_DYNAMIC_DISPATCH(narrow_weight_gradient)(c, x, dy, dw, dbias);
  for_transposed_images(conv, [&](const TransposedImages& images) {
    images.read_x(x);
    images.read_y(dy);
    if (images.x_start == 0) return nhwc_conv_weight_gradient(images.conv, images.x, images.y, dw, dbias);
    float* const terms = room_for_filter(size + outputs);
    nhwc_conv_weight_gradient(images.conv, images.x, images.y, terms, terms + size);
    add_floats(size, terms, dw);
    if (dbias != nullptr) add_floats(outputs, terms + size, dbias);
  });
}

}  // namespace backflow::kernels
#endif
