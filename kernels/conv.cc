#include "kernels/conv.h"

#include "kernels/conv_layout.h"
#include "kernels/gemm.h"
#include "kernels/targets.h"
#include "kernels/transpose.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv.cc"
#include <hwy/foreach_target.h>

#include "kernels/conv_narrow-inl.h"
#include "kernels/conv_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

// Vectors run across channels, so any image size, stride and dilation fills them. Inputs are read where they lie;
// results are made with their channels last, in pieces that are transposed while still in the cache.

/// Pixels of y that are handled together.
constexpr int64_t kChunk = 192;

/// Chunks hold whole tiles and whole blocks of a transposition.
int64_t chunk_of(const ConvLayout& c) { return even_block(c.pixels, kChunk, 24); }

int64_t work_of(const ConvLayout& c) { return c.batch * c.groups * c.outputs * c.pixels * (c.taps + 8) / kLanes; }

/// Gives the channels of one group of one image with their padding, which it keeps from call to call.
class PaddedImages {
 public:
  PaddedImages(const ConvLayout& c, const float* x) : c_(c), x_(x) {
    if (!c.is_padded()) return;
    thread_local Scratch<float> scratch;
    padded_ = scratch.reserve(c.inputs * c.padded_plane);
    fill_floats(c.inputs * c.padded_plane, 0, padded_);
  }

  /// `index` counts the groups of all images.
  const float* get(int64_t index) {
    const float* from = x_ + index * c_.inputs * c_.plane;
    if (padded_ == nullptr) return from;
    if (index == held_) return padded_;
    held_ = index;
    const int64_t width = c_.width.input, height = c_.height.input, padded_width = c_.padded_width;
    for (int64_t channel = 0; channel < c_.inputs; ++channel) {
      float* to = padded_ + channel * c_.padded_plane + c_.row_start(0);
      for (int64_t i = 0; i < height; ++i, from += width, to += padded_width) copy_floats(width, from, to);
    }
    return padded_;
  }

 private:
  const ConvLayout& c_;
  const float* x_;
  float* padded_ = nullptr;
  int64_t held_ = -1;
};

/// A panel's worth of output channels, over a chunk of pixels, in one group of one image.
struct Patch {
  int64_t image_group, group, panel, first_channel, channels, first_pixel, pixels;
  int64_t start;  ///< In y.
};

class Patches {
 public:
  explicit Patches(const ConvLayout& c)
      : c_(c), chunk_(chunk_of(c)), chunks_(divide_up(c.pixels, chunk_)), panels_(divide_up(c.outputs, kPanelWidth)) {}

  [[nodiscard]] int64_t panels() const { return panels_; }
  [[nodiscard]] int64_t size() const { return c_.batch * c_.groups * panels_ * chunks_; }

  Patch operator[](int64_t index) const {
    const int64_t pixel = index % chunks_ * chunk_, panel = index / chunks_ % panels_,
                  image_group = index / chunks_ / panels_;
    const int64_t channel = panel * kPanelWidth;
    return {.image_group = image_group,
            .group = image_group % c_.groups,
            .panel = panel,
            .first_channel = channel,
            .channels = std::min(kPanelWidth, c_.outputs - channel),
            .first_pixel = pixel,
            .pixels = std::min(chunk_, c_.pixels - pixel),
            .start = (image_group * c_.outputs + channel) * c_.pixels + pixel};
  }

 private:
  const ConvLayout& c_;
  int64_t chunk_, chunks_, panels_;
};

/// Room for a patch with its channels last.
float* patch_buffer() {
  thread_local Scratch<float> scratch;
  return scratch.reserve(kChunk * kPanelWidth);
}

/// With windows of one pixel, an image is the right operand of a plain product, and the weights need no packing.
bool is_pointwise(const ConvLayout& c) {
  return c.window == 1 && !c.is_padded() && c.pixels >= 2 * kPanelWidth && c.outputs >= kTileRows;
}

void pointwise_forward(ConvLayout& c, const float* x, const float* w, const float* bias, bool rectify, float* y) {
  const bool is_strided = c.pixels != c.plane;
  if (is_strided) c.index({c.plane, 1});
  const Gemm product{
      .m = c.outputs, .n = c.pixels, .k = c.inputs, .activation = rectify ? Activation::kRelu : Activation::kNone};
  const int64_t images = c.batch * c.groups;
  for_ranges(images, is_even_split(images) ? work_of(c) : 0, 1, [&](Range range) HWY_ATTR {
    thread_local Scratch<float> scratch;
    float* const sampled = is_strided ? scratch.reserve(c.inputs * c.pixels) : nullptr;
    for (int64_t index = range.begin; index < range.end; ++index) {
      stop_if_cancelled();
      const float* const image = x + index * c.inputs * c.plane;
      for_ranges(is_strided ? c.inputs : 0, c.inputs * c.pixels * 4, 1, [&](Range channels) {
        for (int64_t i = channels.begin; i < channels.end; ++i) {
          for (int64_t j = 0; j < c.pixels; ++j) sampled[i * c.pixels + j] = image[i * c.plane + c.pixel_offsets[j]];
        }
      });
      const int64_t channel = index % c.groups * c.outputs;
      float* const result = y + index * c.outputs * c.pixels;
      for (int64_t i = 0; bias != nullptr && i < c.outputs; ++i)
        fill_floats(c.pixels, bias[channel + i], result + i * c.pixels);
      gemm(product, {.a = w + channel * c.inputs,
                     .b = is_strided ? sampled : image,
                     .c = result,
                     .addend = bias != nullptr ? result : nullptr});
    }
  });
}

void forward(const Conv& conv, const float* x, const float* w, const float* bias, bool rectify, float* y) {
  ConvLayout c(conv);
  if (c.batch * c.outputs * c.pixels == 0) return;
  if (is_narrow(c)) return narrow_forward(c, x, w, bias, rectify, y);
  if (is_pointwise(c)) return pointwise_forward(c, x, w, bias, rectify, y);
  c.index({c.padded_plane, 1});
  const Patches patches(c);
  for_ranges(patches.size(), work_of(c), 1, [&](Range range) HWY_ATTR {
    // Each thread packs a panel of weights when it first needs it. If none is needed twice, they share one place.
    thread_local Scratch<float> scratch;
    const int64_t panel_size = (c.taps + 1) * kPanelWidth, all = c.groups * patches.panels(),
                  kept = c.batch > 1 ? all : 1;
    float* const packed = scratch.reserve(kept * panel_size);
    float* const sums = patch_buffer();
    PaddedImages images(c, x);
    for (int64_t index = range.begin, panels_met = 0; index < range.end; ++index) {
      const Patch patch = patches[index];
      float* const weights = packed + (patch.group * patches.panels() + patch.panel) % kept * panel_size;
      float* const offsets = weights + c.taps * kPanelWidth;
      if ((index == range.begin || patch.first_pixel == 0) && panels_met++ < all) {
        const int64_t channel = patch.group * c.outputs + patch.first_channel;
        pack_b({.n = patch.channels, .k = c.taps, .transpose_b = true}, w + channel * c.taps, weights);
        fill_floats(kPanelWidth, 0, offsets);
        if (bias != nullptr) copy_floats(patch.channels, bias + channel, offsets);
      }
      multiply_panel({.a = images.get(patch.image_group),
                      .row_offsets = c.pixel_offsets + patch.first_pixel,
                      .rows = patch.pixels,
                      .depth_offsets = c.tap_offsets,
                      .depth = c.taps,
                      .panel = weights,
                      .columns = patch.channels,
                      .c = sums,
                      .bias = offsets,
                      .relu = rectify});
      transpose_strided(patch.pixels, patch.channels, sums, kPanelWidth, y + patch.start, c.pixels);
    }
  });
}

void weight_gradient(const Conv& conv, const float* x, const float* dy, float* dw, float* dbias) {
  ConvLayout c(conv);
  if (c.batch * c.outputs * c.pixels == 0) {
    fill_floats(conv.out_channels * c.taps, 0, dw);
    if (dbias != nullptr) fill_floats(conv.out_channels, 0, dbias);
    return;
  }
  if (is_narrow(c)) return narrow_weight_gradient(c, x, dy, dw, dbias);
  c.index({c.padded_plane, 1});
  const Patches patches(c);

  // Each task has sums of its own: for each panel, a row for each tap and a last one for the bias.
  thread_local Scratch<float> scratch;
  const int64_t panel_size = (c.taps + 1) * kPanelWidth, panels = c.groups * patches.panels(),
                size = panels * panel_size;
  const int64_t tasks = task_count(work_of(c), patches.size());
  float* const all_sums = scratch.reserve(tasks * size);
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    fill_floats(size, 0, all_sums + task * size);
    float* const gradient = patch_buffer();
    fill_floats(patches[0].pixels * kPanelWidth, 0, gradient);
    PaddedImages images(c, x);
    const Range range = piece(patches.size(), tasks, task);
    for (int64_t index = range.begin; index < range.end; ++index) {
      const Patch patch = patches[index];
      float* const sums = all_sums + task * size + (patch.group * patches.panels() + patch.panel) * panel_size;
      transpose_strided(patch.channels, patch.pixels, dy + patch.start, c.pixels, gradient, kPanelWidth);
      multiply_panel({.a = images.get(patch.image_group),
                      .row_offsets = c.tap_offsets,
                      .rows = c.taps,
                      .depth_offsets = c.pixel_offsets + patch.first_pixel,
                      .depth = patch.pixels,
                      .panel = gradient,
                      .columns = patch.channels,
                      .c = sums});
      for (int64_t j = 0; dbias != nullptr && j < patch.channels; j += kLanes) {
        add_rows(gradient + j, patch.pixels, kPanelWidth, sums + c.taps * kPanelWidth + j);
      }
    }
  });

  for_ranges(panels, tasks * size, 1, [&](Range range) HWY_ATTR {
    for (int64_t panel = range.begin; panel < range.end; ++panel) {
      float* const sums = all_sums + panel * panel_size;
      for (int64_t task = 1; task < tasks; ++task) {
        map(panel_size, sums, [](Vector a, Vector b) HWY_ATTR { return a + b; }, sums, sums + task * size);
      }
      const int64_t first = panel % patches.panels() * kPanelWidth, count = std::min(kPanelWidth, c.outputs - first);
      const int64_t channel = panel / patches.panels() * c.outputs + first;
      transpose_strided(c.taps, count, sums, kPanelWidth, dw + channel * c.taps, c.taps);
      if (dbias != nullptr) copy_floats(count, sums + c.taps * kPanelWidth, dbias + channel);
    }
  });
}

/// In a padded image with its channels last, the taps of a window lie in runs: a whole row, or with dilation a pixel.
struct TapRuns {
  explicit TapRuns(const ConvLayout& c)
      : pixels(c.width.dilation == 1 ? c.width.kernel : 1),
        count(c.window / pixels),
        floats(pixels * c.inputs),
        packed_size(round_up(floats, kPanelWidth) * c.outputs) {}
  int64_t pixels, count, floats, packed_size;
};

/// For each group and run, a matrix of [output channels, floats of the run].
const float* pack_runs(const ConvLayout& c, const TapRuns& runs, const float* w) {
  thread_local Scratch<float> reordered_scratch, packed_scratch;
  float* const reordered = reordered_scratch.reserve(c.groups * c.outputs * c.taps);
  float* const packed = packed_scratch.reserve(c.groups * runs.count * runs.packed_size);
  transpose(c.groups * c.outputs, c.inputs, c.window, w, reordered);
  for (int64_t i = 0; i < c.groups * runs.count; ++i) {
    pack_b({.n = runs.floats, .k = c.outputs, .ldb = c.taps},
           reordered + i / runs.count * c.outputs * c.taps + i % runs.count * runs.floats,
           packed + i * runs.packed_size);
  }
  return packed;
}

/// Each pixel of dy adds to its window. Unlike a convolution with flipped weights, this spends nothing on the zeros
/// that strides and missing pads would bring.
void input_gradient(const Conv& conv, const float* dy, const float* w, float* dx) {
  ConvLayout c(conv);
  if (c.batch * c.outputs * c.pixels * c.taps == 0) return fill_floats(c.batch * conv.in_channels * c.plane, 0, dx);
  if (is_narrow(c)) return narrow_input_gradient(c, dy, w, dx);
  c.index({1, c.inputs});
  const TapRuns runs(c);
  const float* const packed = pack_runs(c, runs, w);
  const int64_t chunk = chunk_of(c);

  thread_local Scratch<int64_t> table;
  int64_t* const pixel_steps = table.reserve(chunk + c.outputs);
  int64_t* const channel_steps = pixel_steps + chunk;
  for (int64_t i = 0; i < chunk; ++i) pixel_steps[i] = i;
  for (int64_t i = 0; i < c.outputs; ++i) channel_steps[i] = i * c.pixels;

  for_ranges(c.batch * c.groups, work_of(c), 1, [&](Range range) HWY_ATTR {
    thread_local Scratch<float> scratch;
    const int64_t size = c.padded_plane * c.inputs + kLanes;
    float* const sums = scratch.reserve(size);
    for (int64_t index = range.begin; index < range.end; ++index) {
      fill_floats(size, 0, sums);
      for (int64_t pixel = 0; pixel < c.pixels; pixel += chunk) {
        for (int64_t run = 0; run < runs.count; ++run) {
          const float* weights = packed + (index % c.groups * runs.count + run) * runs.packed_size;
          for (int64_t j = 0; j < runs.floats; j += kPanelWidth) {
            multiply_panel({.a = dy + index * c.outputs * c.pixels + pixel,
                            .row_offsets = pixel_steps,
                            .rows = std::min(chunk, c.pixels - pixel),
                            .depth_offsets = channel_steps,
                            .depth = c.outputs,
                            .panel = weights + j * c.outputs,
                            .columns = std::min(kPanelWidth, runs.floats - j),
                            .c = sums + c.tap_offsets[run * runs.pixels] + j,
                            .c_offsets = c.pixel_offsets + pixel});
          }
        }
      }
      const int64_t rows = c.padded_width == c.width.input ? 1 : c.height.input,
                    length = c.plane / std::max<int64_t>(rows, 1);
      for (int64_t i = 0; i < rows; ++i) {
        transpose_strided(length, c.inputs, sums + c.row_start(i) * c.inputs, c.inputs,
                          dx + index * c.inputs * c.plane + i * length, c.plane);
      }
    }
  });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(forward);
HWY_EXPORT(input_gradient);
HWY_EXPORT(weight_gradient);

void conv_forward(const Conv& conv, const float* x, const float* w, const float* bias, bool relu, float* y) {
  HWY_DYNAMIC_DISPATCH(forward)(conv, x, w, bias, relu, y);
}

void conv_input_gradient(const Conv& conv, const float* dy, const float* w, float* dx) {
  HWY_DYNAMIC_DISPATCH(input_gradient)(conv, dy, w, dx);
}

void conv_weight_gradient(const Conv& conv, const float* x, const float* dy, float* dw, float* dbias) {
  HWY_DYNAMIC_DISPATCH(weight_gradient)(conv, x, dy, dw, dbias);
}

}  // namespace backflow::kernels
#endif
