// Convolution and pooling, on tensors of shape [batch, channels, 1 to 3 spatial axes].
//
// All of these primitives take the same geometry. A list has an entry for each spatial axis, or is left out.
//   kernel              The size of the window. Without it a pool covers all of its input, and Conv asks its weight.
//   strides, dilations  1 by default.
//   pads                Before each axis, and then after each. 0 by default. A negative one crops.
//   padding             In place of `pads`, pads so that the output is input / stride, rounded up. An odd pad goes
//                       at the end ("same_upper") or the start ("same_lower"). "same_centred" is "same_upper" that
//                       also crops both sides where the windows do not need the whole input.
//   rounding            Of the output's size. "down" by default. "up" adds a window for what is left over, unless it
//                       starts after the input. "caffe" also adds the padding that this window needs.
#pragma once

#include <array>

#include "kernels/window.h"
#include "ops/primitives.h"

namespace backflow {

PrimitiveTable convolution_primitives();
extern const Primitive kConv, kConvInputGradient, kConvWeightGradient;

PrimitiveTable pooling_primitives();
extern const Primitive kMaxPool, kMaxPoolGradient, kMaxPoolSelect, kAveragePool, kAveragePoolGradient;

/// ReluGradient(MaxPoolGradient(g, x), x). Only a pass makes it, so no file holds it, and it has no gradient.
extern const Primitive kMaxPoolReluGradient;

struct WindowSettings {
  static WindowSettings of(Args args);

  std::span<const int64_t> kernel, strides, dilations, pads;
  std::string_view padding, rounding;
  int64_t groups;      ///< Of convolutions.
  bool count_padding;  ///< Of average pools.
  bool all_ties;       ///< Of the gradients of max pools.
};

/// The geometry of a node, checked. Sizes that depend on an unknown dimension are unknown.
class Window {
 public:
  static constexpr int kMaxRank = 3;

  /// Over `input`, which has its batch and channel axes. `weight` is null for a pool.
  Window(const WindowSettings& settings, const Shape& input, const Shape* weight = nullptr);
  /// The spatial dimensions of the input that windows with this output fill exactly.
  static Shape input_dims(const WindowSettings& settings, const Shape& output, const Shape& weight);

  Shape output_dims() const;
  /// The number of elements in one channel.
  int64_t inputs() const { return axes_[0].input * axes_[1].input * axes_[2].input; }
  int64_t outputs() const { return axes_[0].output * axes_[1].output * axes_[2].output; }
  int64_t taps() const { return axes_[0].kernel * axes_[1].kernel * axes_[2].kernel; }

  /// Whether the tuned kernels take it. If so, these are their axes.
  bool is_planar() const;
  const kernels::WindowAxis& height() const { return axes_[1]; }
  const kernels::WindowAxis& width() const { return axes_[2]; }

  /// Calls `visit(tap, offset in the input's channel)` for the taps of an output that are not padding, in order.
  template <class Visit>
  void for_each_tap(int64_t output, Visit visit) const {
    const auto [z, y, x] = reach(output, false);
    const auto& [depth, height, width] = axes_;
    for (int64_t i = z.first; i < z.end; ++i) {
      for (int64_t j = y.first; j < y.end; ++j) {
        const int64_t tap = (i * height.kernel + j) * width.kernel;
        const int64_t row = (z.origin + i * depth.dilation) * height.input + y.origin + j * height.dilation;
        for (int64_t k = x.first; k < x.end; ++k) visit(tap + k, row * width.input + x.origin + k * width.dilation);
      }
    }
  }
  /// Calls `visit(tap, output, offset in the input's channel, count)` for each run of the outputs [first, last), along
  /// the last axis, for which that tap is not padding.
  void for_each_run(int64_t first, int64_t last,
                    const std::function<void(int64_t, int64_t, int64_t, int64_t)>& visit) const;
  /// How many taps of an output lie in the input, or in the input and its padding.
  double tap_count(int64_t output, bool with_padding) const;

 private:
  struct Taps {
    int64_t origin;  ///< Where tap 0 lies.
    int64_t first, end;
  };
  std::array<Taps, kMaxRank> reach(int64_t output, bool with_padding) const;

  int rank_;
  std::array<kernels::WindowAxis, kMaxRank> axes_;  ///< The last `rank_` are real, and the others have one element.
};

}  // namespace backflow
