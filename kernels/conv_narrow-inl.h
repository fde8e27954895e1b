// Convolution with many groups of few channels, as in a depthwise one. Each lane takes a group.
#if defined(BACKFLOW_KERNELS_CONV_NARROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_CONV_NARROW_INL_H
#undef BACKFLOW_KERNELS_CONV_NARROW_INL_H
#else
#define BACKFLOW_KERNELS_CONV_NARROW_INL_H
#endif

#include <algorithm>

#include "kernels/conv_layout.h"
#include "kernels/lanes-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// Whether groups fill the lanes much better than channels do.
inline bool is_narrow(const ConvLayout& c) { return std::min(c.groups, kLanes) > 2 * c.outputs; }

/// Up to kLanes groups of one image, side by side.
class GroupLanes {
 public:
  GroupLanes(const ConvLayout& c, int64_t block)
      : c_(c), first_(block * kLanes), count_(std::min(kLanes, c.groups - first_)) {
    thread_local Scratch<float> scratch;
    x = scratch.reserve((c.inputs * c.padded_plane + c.outputs * (c.pixels + c.taps + 1)) * kLanes);
    y = x + c.inputs * c.padded_plane * kLanes;
    w = y + c.outputs * c.pixels * kLanes;
    bias = w + c.outputs * c.taps * kLanes;
  }

  /// These move `size` floats for each group, to or from a tensor with `image` images before this one.
  void read(const float* tensor, int64_t image, int64_t size, float* vectors) const {
    to_lanes(count_, size, tensor + (image * c_.groups + first_) * size, size, vectors);
  }
  void write(const float* vectors, int64_t image, int64_t size, float* tensor) const {
    from_lanes(count_, size, vectors, tensor + (image * c_.groups + first_) * size, size);
  }

  void clear_x() const { fill_floats(c_.inputs * c_.padded_plane * kLanes, 0, x); }
  void read_x(const float* tensor, int64_t image) const {
    if (!c_.is_padded()) return read(tensor, image, c_.inputs * c_.plane, x);
    clear_x();
    for_rows(image, [&](int64_t start, float* row)
                        HWY_ATTR { to_lanes(count_, c_.width.input, tensor + start, c_.inputs * c_.plane, row); });
  }
  void write_x(int64_t image, float* tensor) const {
    for_rows(image, [&](int64_t start, float* row)
                        HWY_ATTR { from_lanes(count_, c_.width.input, row, tensor + start, c_.inputs * c_.plane); });
  }

  float *x, *y, *w, *bias;

 private:
  template <class F>
  void for_rows(int64_t image, const F& f) const {
    for (int64_t channel = 0; channel < c_.inputs; ++channel) {
      const int64_t start = ((image * c_.groups + first_) * c_.inputs + channel) * c_.plane;
      for (int64_t i = 0; i < c_.height.input; ++i)
        f(start + i * c_.width.input, x + (channel * c_.padded_plane + c_.row_start(i)) * kLanes);
    }
  }

  const ConvLayout& c_;
  int64_t first_, count_;
};

/// Calls `body(lanes, image)` on each block of groups of each image, with the weights read.
template <class Body>
void for_group_lanes(ConvLayout& c, const float* w, const Body& body) {
  c.index({c.padded_plane * kLanes, kLanes});
  const int64_t items = divide_up(c.groups, kLanes) * c.batch;
  for_ranges(items, items * c.outputs * c.pixels * c.taps * kLanes / 2, 1, [&](Range range) HWY_ATTR {
    for (int64_t item = range.begin; item < range.end; ++item) {
      const GroupLanes lanes(c, item / c.batch);
      lanes.read(w, 0, c.outputs * c.taps, lanes.w);
      body(lanes, item % c.batch);
    }
  });
}

/// out[i] = first + the sum of factors[p] * x[rows[i] + depths[p]] over p, all in vectors.
inline void correlate(const float* x, const int64_t* rows, int64_t count, const int64_t* depths, int64_t depth,
                      const float* factors, const float* first, int64_t first_stride, float* out) {
  constexpr int kTogether = 4;
  stop_if_cancelled();
  for (int64_t i = 0; i < count; i += kTogether) {
    const float* starts[kTogether];
    Vector sums[kTogether];
    BACKFLOW_UNROLL
    for (int r = 0; r < kTogether; ++r) {
      starts[r] = x + rows[std::min(i + r, count - 1)];
      sums[r] = zero();
    }
    for (int64_t p = 0; p < depth; ++p) {
      BACKFLOW_UNROLL
      for (int r = 0; r < kTogether; ++r)
        sums[r] = hn::MulAdd(load(factors + p * kLanes), load(starts[r] + depths[p]), sums[r]);
    }
    BACKFLOW_UNROLL
    for (int r = 0; r < kTogether; ++r) {
      if (i + r < count) store(sums[r] + load(first + (i + r) * first_stride), out + (i + r) * kLanes);
    }
  }
}

inline void narrow_forward(ConvLayout& c, const float* x, const float* w, const float* bias, float* y) {
  for_group_lanes(c, w, [&](const GroupLanes& lanes, int64_t image) HWY_ATTR {
    lanes.read_x(x, image);
    if (bias != nullptr) {
      lanes.read(bias, 0, c.outputs, lanes.bias);
    } else {
      fill_floats(c.outputs * kLanes, 0, lanes.bias);
    }
    for (int64_t o = 0; o < c.outputs; ++o) {
      correlate(lanes.x, c.pixel_offsets, c.pixels, c.tap_offsets, c.taps, lanes.w + o * c.taps * kLanes,
                lanes.bias + o * kLanes, 0, lanes.y + o * c.pixels * kLanes);
    }
    lanes.write(lanes.y, image, c.outputs * c.pixels, y);
  });
}

inline void narrow_input_gradient(ConvLayout& c, const float* dy, const float* w, float* dx) {
  for_group_lanes(c, w, [&](const GroupLanes& lanes, int64_t image) HWY_ATTR {
    lanes.read(dy, image, c.outputs * c.pixels, lanes.y);
    lanes.clear_x();
    const int64_t pixels = c.pixels, *offsets = c.pixel_offsets;
    for (int64_t o = 0; o < c.outputs; ++o) {
      const float* gradient = lanes.y + o * pixels * kLanes;
      for (int64_t t = 0; t < c.taps; ++t) {
        const Vector weight = load(lanes.w + (o * c.taps + t) * kLanes);
        float* sums = lanes.x + c.tap_offsets[t];
        for (int64_t p = 0; p < pixels; ++p)
          store(hn::MulAdd(weight, load(gradient + p * kLanes), load(sums + offsets[p])), sums + offsets[p]);
      }
    }
    lanes.write_x(image, dx);
  });
}

inline void narrow_weight_gradient(ConvLayout& c, const float* x, const float* dy, float* dw, float* dbias) {
  c.index({c.padded_plane * kLanes, kLanes});
  for_ranges(divide_up(c.groups, kLanes), c.batch * c.groups * c.outputs * c.pixels * c.taps / 2, 1,
             [&](Range range) HWY_ATTR {
               for (int64_t block = range.begin; block < range.end; ++block) {
                 const GroupLanes lanes(c, block);
                 fill_floats(c.outputs * c.taps * kLanes, 0, lanes.w);
                 fill_floats(c.outputs * kLanes, 0, lanes.bias);
                 for (int64_t image = 0; image < c.batch; ++image) {
                   lanes.read_x(x, image);
                   lanes.read(dy, image, c.outputs * c.pixels, lanes.y);
                   for (int64_t o = 0; o < c.outputs; ++o) {
                     const float* gradient = lanes.y + o * c.pixels * kLanes;
                     float* sums = lanes.w + o * c.taps * kLanes;
                     correlate(lanes.x, c.tap_offsets, c.taps, c.pixel_offsets, c.pixels, gradient, sums, kLanes, sums);
                     if (dbias != nullptr) add_rows(gradient, c.pixels, kLanes, lanes.bias + o * kLanes);
                   }
                 }
                 lanes.write(lanes.w, 0, c.outputs * c.taps, dw);
                 if (dbias != nullptr) lanes.write(lanes.bias, 0, c.outputs, dbias);
               }
             });
}

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
