#include "ops/window.h"

#include "ops/type_rules.h"

namespace backflow {
namespace {

using kernels::WindowAxis;

// Small enough that a sum of two products cannot overflow.
constexpr int64_t kLargest = (int64_t{1} << 30) + (int64_t{1} << 29);

int64_t divide_up(int64_t a, int64_t b) { return a > 0 ? (a + b - 1) / b : a / b; }

int spatial_rank(const Shape& shape) {
  if (shape.rank() < 3 || shape.rank() > 2 + Window::kMaxRank) {
    fail("it takes a batch axis, a channel axis and 1 to 3 spatial axes, not the shape {}", to_string(shape));
  }
  if (*std::max_element(shape.begin() + 2, shape.end()) > kLargest) fail("the shape {} is too large", to_string(shape));
  product(shape, 2, shape.rank());  // Refuses an overflow that an empty batch would hide.
  return shape.rank() - 2;
}

int64_t entry(std::span<const int64_t> list, std::string_view name, int count, int index, int64_t fallback,
              int64_t least) {
  if (list.empty()) return fallback;
  if (std::ssize(list) != count) fail("this input needs {} numbers for {}, not {}", count, quote(name), list.size());
  if (list[index] < least || list[index] > kLargest) fail("{} is out of range for {}", list[index], quote(name));
  return list[index];
}

// All but the sizes of the input and the output.
WindowAxis read_axis(const WindowSettings& settings, int rank, int axis, int64_t whole, const Shape* weight) {
  WindowAxis window{.kernel = entry(settings.kernel, "kernel", rank, axis, weight != nullptr ? kUnknownDim : whole, 1),
                    .stride = entry(settings.strides, "strides", rank, axis, 1, 1),
                    .dilation = entry(settings.dilations, "dilations", rank, axis, 1, 1),
                    .pad_begin = entry(settings.pads, "pads", 2 * rank, axis, 0, -kLargest),
                    .pad_end = entry(settings.pads, "pads", 2 * rank, rank + axis, 0, -kLargest)};
  if (weight != nullptr) {
    if (weight->rank() != rank + 2 || spatial_rank(*weight) != rank) {
      fail("the weight must have rank {}, like the input, but has the shape {}", rank + 2, to_string(*weight));
    }
    const int64_t size = (*weight)[axis + 2];
    if (!dims_agree(window.kernel, size)) fail("the kernel size is {}, but the weight's is {}", window.kernel, size);
    if (size != kUnknownDim) window.kernel = size;
  }
  if (window.kernel == 0) fail("the window is empty");
  return window;
}

int64_t extent(const WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

void pad_to_same(WindowAxis& axis, std::string_view rule) {
  axis.output = divide_up(axis.input, axis.stride);
  int64_t total = (axis.output - 1) * axis.stride + extent(axis) - axis.input;
  if (rule != "same_centred") total = std::max<int64_t>(total, 0);
  axis.pad_begin = rule == "same_lower" ? total - total / 2 : total / 2;
  axis.pad_end = total - axis.pad_begin;
}

void count_outputs(WindowAxis& axis, std::string_view rounding) {
  const int64_t padded = axis.input + axis.pad_begin + axis.pad_end;
  const int64_t slack = padded - extent(axis);
  if (slack <= (rounding == "down" ? -1 : -axis.stride)) {
    fail("a window of {} does not fit in {} elements, padding included", extent(axis), padded);
  }
  axis.output = 1 + (rounding == "down" ? slack / axis.stride : divide_up(slack, axis.stride));
  if (rounding == "down") return;
  if ((axis.output - 1) * axis.stride >= axis.input + axis.pad_begin) {
    // Caffe2 keeps this window, and reads what lies beyond the input.
    if (rounding == "caffe" && axis.pad_begin == 0) fail("rounding up gives a last window that is outside the input");
    --axis.output;
  }
  if (rounding == "caffe") axis.pad_end += std::max<int64_t>((axis.output - 1) * axis.stride - slack, 0);
}

}  // namespace

WindowSettings WindowSettings::of(Args args) {
  const std::string_view padding = args.text("padding", "");
  if (!padding.empty() && padding != "same_upper" && padding != "same_lower" && padding != "same_centred") {
    fail("the padding {} is not known", quote(padding));
  }
  if (!padding.empty() && args.has("pads")) fail("it takes either pads or a rule for padding, not both");
  const std::string_view rounding = args.text("rounding", "down");
  if (rounding != "down" && rounding != "up" && rounding != "caffe") {
    fail("the rounding {} is not known", quote(rounding));
  }
  return {.kernel = args.integers("kernel"),
          .strides = args.integers("strides"),
          .dilations = args.integers("dilations"),
          .pads = args.integers("pads"),
          .padding = padding,
          .rounding = rounding,
          .groups = args.integer("groups", 1),
          .count_padding = args.flag("count_padding"),
          .all_ties = args.flag("all_ties")};
}

Window::Window(const WindowSettings& settings, const Shape& input, const Shape* weight) : rank_(spatial_rank(input)) {
  for (int i = 0; i < rank_; ++i) {
    WindowAxis& axis = axes_[kMaxRank - rank_ + i];
    axis = read_axis(settings, rank_, i, input[i + 2], weight);
    axis.input = input[i + 2];
    if (axis.input == kUnknownDim || axis.kernel == kUnknownDim) {
      axis.output = kUnknownDim;
    } else if (settings.padding.empty()) {
      count_outputs(axis, settings.rounding);
    } else {
      pad_to_same(axis, settings.padding);
    }
  }
  product(output_dims(), 0, rank_);
  product({axes_[0].kernel, axes_[1].kernel, axes_[2].kernel}, 0, kMaxRank);
}

Shape Window::input_dims(const WindowSettings& settings, const Shape& output, const Shape& weight) {
  const int rank = spatial_rank(output);
  const bool same = !settings.padding.empty();
  Shape dims = unknown_shape(rank);
  for (int i = 0; i < rank; ++i) {
    const WindowAxis axis = read_axis(settings, rank, i, kUnknownDim, &weight);
    const int64_t count = output[i + 2];
    if (count == kUnknownDim || axis.kernel == kUnknownDim) continue;
    dims[i] = same ? count * axis.stride : (count - 1) * axis.stride + extent(axis) - axis.pad_begin - axis.pad_end;
    if (dims[i] < 0) fail("the pads are larger than the result");
  }
  return dims;
}

Shape Window::output_dims() const {
  Shape dims;
  for (int i = kMaxRank - rank_; i < kMaxRank; ++i) dims.push_back(axes_[i].output);
  return dims;
}

bool Window::is_planar() const {
  if (rank_ > 2 || height().pad_begin < 0 || width().pad_begin < 0 || inputs() == 0 || outputs() == 0) return false;
  // The fast kernels lay out all that the windows pass over, which must not be nearly all padding.
  const auto sweep = [](const WindowAxis& axis) {
    return static_cast<double>(axis.output * axis.stride + extent(axis));
  };
  return sweep(height()) * sweep(width()) <= 16 * (static_cast<double>(inputs()) + outputs()) + 0x1p20;
}

void Window::for_each_run(int64_t first, int64_t last,
                          const std::function<void(int64_t, int64_t, int64_t, int64_t)>& visit) const {
  const auto& [depth, height, width] = axes_;
  for (int64_t row = first - first % width.output; row < last; row += width.output) {
    const auto [z, y, x] = reach(row, false);
    for (int64_t k = 0; k < width.kernel; ++k) {
      const int64_t origin = x.origin + k * width.dilation;
      const int64_t begin = std::max({first - row, int64_t{0}, divide_up(-origin, width.stride)});
      const int64_t end = std::min({last - row, width.output, divide_up(width.input - origin, width.stride)});
      for (int64_t i = z.first; i < z.end && begin < end; ++i) {
        for (int64_t j = y.first; j < y.end; ++j) {
          const int64_t line = (z.origin + i * depth.dilation) * height.input + y.origin + j * height.dilation;
          visit((i * height.kernel + j) * width.kernel + k, row + begin,
                line * width.input + origin + begin * width.stride, end - begin);
        }
      }
    }
  }
}

std::array<Window::Taps, Window::kMaxRank> Window::reach(int64_t output, bool with_padding) const {
  std::array<Taps, kMaxRank> taps{};
  for (int i = kMaxRank - 1; i >= 0; --i) {
    const WindowAxis& axis = axes_[i];
    const int64_t origin = output % axis.output * axis.stride - axis.pad_begin;
    const int64_t end = axis.input + (with_padding ? axis.pad_end : 0);
    taps[i] = {origin, with_padding || origin >= 0 ? 0 : divide_up(-origin, axis.dilation),
               std::min(axis.kernel, divide_up(end - origin, axis.dilation))};
    output /= axis.output;
  }
  return taps;
}

double Window::tap_count(int64_t output, bool with_padding) const {
  double count = 1;
  for (const Taps& taps : reach(output, with_padding)) count *= std::max<int64_t>(taps.end - taps.first, 0);
  return count;
}

}  // namespace backflow
