#include "ops/native/windows.h"

#include <cmath>

#include "kernels/gemm.h"
#include "kernels/work.h"
#include "ops/float_kernels.h"
#include "ops/reference.h"

namespace backflow::native {
namespace {

using kernels::Range;

// A convolution is a product of its weights [filters, channels * taps] with its patches [channels * taps, outputs].
// This holds the patches of one group of one example, for as many outputs at a time as stay in the cache.
template <class T>
class Patches {
 public:
  explicit Patches(const ConvShape& conv)
      : conv_(conv),
        rows_(conv.channels * conv.window.taps()),
        block_(kernels::even_block(conv.window.outputs(), std::max<int64_t>(kCachedElements / rows_, 48))),
        memory_(Tensor::uninitialized(dtype_of<T>(), {rows_, block_})),
        patches_(memory_.mutable_data<T>()) {}

  void convolve(const T* x, const T* w, T* y) {
    for_each_block([&](Range block) {
      read(block, x);
      kernels::gemm<T>({.m = conv_.filters, .n = block.size(), .k = rows_, .ldc = conv_.window.outputs()},
                       {w, patches_, y + block.begin});
    });
  }

  void add_input_gradient(const T* dy, const T* w, T* dx) {
    for_each_block([&](Range block) {
      kernels::gemm<T>(
          {.m = rows_, .n = block.size(), .k = conv_.filters, .transpose_a = true, .ldb = conv_.window.outputs()},
          {w, dy + block.begin, patches_});
      for_each_run(block, dx, [](int64_t count, const T* patch, T* input, auto stride) {
        for (int64_t i = 0; i < count; ++i) input[i * stride] += patch[i];
      });
    });
  }

  void add_weight_gradient(const T* x, const T* dy, T* dw) {
    for_each_block([&](Range block) {
      read(block, x);
      kernels::gemm<T>(
          {.m = conv_.filters, .n = rows_, .k = block.size(), .transpose_b = true, .lda = conv_.window.outputs()},
          {.a = dy + block.begin, .b = patches_, .c = dw, .addend = dw});
    });
  }

 private:
  static constexpr int64_t kCachedElements = 32768;

  template <class Visit>
  void for_each_block(Visit visit) const {
    for (int64_t first = 0; first < conv_.window.outputs(); first += block_) {
      stop_if_cancelled();
      visit(Range{first, std::min(first + block_, conv_.window.outputs())});
    }
  }

  void read(Range block, const T* x) {
    std::fill_n(patches_, rows_ * block.size(), T{0});
    for_each_run(block, x, [](int64_t count, T* patch, const T* input, auto stride) {
      for (int64_t i = 0; i < count; ++i) patch[i] = input[i * stride];
    });
  }

  // Calls `visit(count, patch, input, stride)` for each run of the patches that is not padding.
  template <class Input, class Visit>
  void for_each_run(Range block, Input* x, Visit visit) {
    const Window& window = conv_.window;
    const int64_t stride = window.width().stride, plane = window.inputs(), step = window.taps() * block.size();
    window.for_each_run(block.begin, block.end, [&](int64_t tap, int64_t output, int64_t offset, int64_t count) {
      T* patch = patches_ + tap * block.size() + output - block.begin;
      for (int64_t c = 0; c < conv_.channels; ++c) {
        if (stride == 1) {
          visit(count, patch + c * step, x + c * plane + offset, std::integral_constant<int64_t, 1>());
        } else {
          visit(count, patch + c * step, x + c * plane + offset, stride);
        }
      }
    });
  }

  const ConvShape& conv_;
  int64_t rows_, block_;
  Tensor memory_;
  T* patches_;
};

// The elements of x, w and y that belong to one group of one example.
struct GroupSizes {
  explicit GroupSizes(const ConvShape& conv)
      : x(conv.channels * conv.window.inputs()),
        w(conv.filters * conv.channels * conv.window.taps()),
        y(conv.filters * conv.window.outputs()) {}

  int64_t x, w, y;
};

// `parts` counts the groups of all examples.
template <class T>
void convolve_parts(const ConvShape& conv, ConvResult result, Range parts, const Operands& at) {
  const GroupSizes size(conv);
  const int64_t outputs = conv.window.outputs();
  Patches<T> patches(conv);
  for (int64_t part = parts.begin; part < parts.end; ++part) {
    const T* w = at.in<T>(1) + part % conv.groups * size.w;
    if (result == ConvResult::kInputGradient) {
      std::fill_n(at.out<T>() + part * size.x, size.x, T{0});
      patches.add_input_gradient(at.in<T>(0) + part * size.y, w, at.out<T>() + part * size.x);
      continue;
    }
    const std::span y(at.out<T>() + part * size.y, size.y);
    patches.convolve(at.in<T>(0) + part * size.x, w, y.data());
    for (int64_t filter = 0; conv.has_bias && filter < conv.filters; ++filter) {
      const T bias = at.in<T>(2)[part % conv.groups * conv.filters + filter];
      for (T& element : y.subspan(filter * outputs, outputs)) element += bias;
    }
  }
}

template <class T>
void weight_gradient_of_groups(const ConvShape& conv, Range groups, const Operands& at) {
  const GroupSizes size(conv);
  const int64_t outputs = conv.window.outputs();
  Patches<T> patches(conv);
  for (int64_t group = groups.begin; group < groups.end; ++group) {
    T* dw = at.out<T>() + group * size.w;
    std::fill_n(dw, size.w, T{0});
    for (int64_t part = group; part < conv.batch * conv.groups; part += conv.groups) {
      patches.add_weight_gradient(at.in<T>(0) + part * size.x, at.in<T>(1) + part * size.y, dw);
    }
    for (int64_t filter = 0; conv.has_bias && filter < conv.filters; ++filter) {
      double total = 0;
      for (int64_t part = group; part < conv.batch * conv.groups; part += conv.groups) {
        for (const T g : std::span(at.in<T>(1) + part * size.y + filter * outputs, outputs)) total += g;
      }
      at.out<T>(1)[group * conv.filters + filter] = static_cast<T>(total);
    }
  }
}

template <class T>
int64_t winner(std::span<const int64_t> taps, const T* x) {
  int64_t best = taps[0];
  for (const int64_t tap : taps.subspan(1)) best = x[best] >= x[tap] || std::isnan(x[best]) ? best : tap;
  return best;
}

// One window of one plane. Its taps are offsets from `plane`, and its output is at `place`.
template <class T>
void pool_window(PoolResult result, std::span<const int64_t> taps, double divisor, int64_t plane, int64_t place,
                 const Operands& at) {
  const T* in = at.in<T>(0);
  T* out = at.out<T>();
  if (result == PoolResult::kAverage) {
    double total = 0;
    for (const int64_t tap : taps) total += in[plane + tap];
    out[place] = static_cast<T>(total / divisor);
  } else if (result == PoolResult::kAverageGradient) {
    const auto share = static_cast<T>(in[place] / divisor);
    for (const int64_t tap : taps) out[plane + tap] += share;
  } else if (result == PoolResult::kMax) {
    out[place] = taps.empty() ? -std::numeric_limits<T>::infinity() : in[plane + winner(taps, in + plane)];
  } else if (result == PoolResult::kMaxSelect) {
    out[place] = taps.empty() ? 0 : in[plane + winner(taps, at.in<T>(1) + plane)];
  } else if (!taps.empty()) {
    const int64_t best = plane + winner(taps, at.in<T>(1) + plane);
    if (result == PoolResult::kMaxGradient || at.in<T>(1)[best] > 0) out[best] += in[place];
  }
}

// Finding the taps of a window costs more than using them, so they serve several planes.
template <class T>
void pool_planes(const Window& window, bool count_padding, PoolResult result, Range planes, const Operands& at) {
  constexpr int64_t kTogether = 16;
  const int64_t inputs = window.inputs(), outputs = window.outputs();
  if (result != PoolResult::kMax && result != PoolResult::kMaxSelect && result != PoolResult::kAverage) {
    std::fill_n(at.out<T>() + planes.begin * inputs, planes.size() * inputs, T{0});
  }
  Tensor memory = Tensor::uninitialized(DType::kInt64, {std::min(window.taps(), inputs)});
  auto* const taps = memory.mutable_data<int64_t>();
  for (int64_t first = planes.begin; first < planes.end; first += kTogether) {
    for (int64_t position = 0; position < outputs; ++position) {
      stop_if_cancelled();
      size_t count = 0;
      window.for_each_tap(position, [&](int64_t, int64_t offset) { taps[count++] = offset; });
      const double divisor = std::max(count_padding ? window.tap_count(position, true) : double(count), 1.0);
      for (int64_t plane = first; plane < std::min(first + kTogether, planes.end); ++plane) {
        pool_window<T>(result, {taps, count}, divisor, plane * inputs, plane * outputs + position, at);
      }
    }
  }
}

}  // namespace

Kernel conv_kernel(DType dtype, const ConvShape& conv, ConvResult result) {
  return float_kernel(dtype, [&]<class T>(T) {
    return [conv, result](const Operands& at) {
      const bool of_weights = result == ConvResult::kWeightGradient;
      const int64_t items = of_weights ? conv.groups : conv.batch * conv.groups;
      // Where the items would leave threads idle, each product is shared instead.
      const int64_t work =
          kernels::is_even_split(items) ? conv.batch * conv.groups * GroupSizes(conv).y * conv.channels : 0;
      kernels::for_ranges(items, work, 1, [&](Range range) {
        of_weights ? weight_gradient_of_groups<T>(conv, range, at) : convolve_parts<T>(conv, result, range, at);
      });
    };
  });
}

Kernel pool_kernel(DType dtype, const Window& window, int64_t planes, bool count_padding, PoolResult result) {
  return float_kernel(dtype, [&]<class T>(T) {
    return [=](const Operands& at) {
      kernels::for_ranges(planes, 4 * planes * window.inputs(), 1,
                          [&](Range range) { pool_planes<T>(window, count_padding, result, range, at); });
    };
  });
}

}  // namespace backflow::native
