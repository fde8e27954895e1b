#include "ops/reduction_kernels.h"

#include <algorithm>
#include <numeric>

#include "kernels/reduce.h"
#include "ops/float_kernels.h"
#include "ops/reference.h"
#include "ops/settings.h"
#include "ops/type_rules.h"
#include "runtime/dispatch.h"

namespace backflow {
namespace {

// Reduces the middle axis.
struct Stage {
  int64_t outer, length, inner;
  bool is_first = false, is_last = false;
};

// One for each run of neighbouring axes. Taking the outermost first reads the tensor in long rows. Taking the innermost
// first meets the elements in their order.
std::vector<Stage> stages_of(Shape shape, const Shape& kept, bool innermost_first = false) {
  const auto is_reduced = [&](int axis) {
    const int own = axis - (shape.rank() - kept.rank());
    return axis < shape.rank() && (own < 0 || kept[own] == 1);
  };
  std::vector<std::pair<int, int>> runs;
  for (int first = 0, end = 0; first < shape.rank(); first = ++end) {
    while (is_reduced(end)) ++end;
    if (product(shape, first, end) > 1) runs.emplace_back(first, end);
  }
  if (runs.empty()) return {{1, 1, shape.size(), true, true}};
  if (innermost_first) std::ranges::reverse(runs);
  std::vector<Stage> stages;
  for (const auto& [first, end] : runs) {
    stages.push_back({product(shape, 0, first), product(shape, first, end), product(shape, end, shape.rank())});
    for (int axis = first; axis < end; ++axis) shape[axis] = 1;
  }
  stages.front().is_first = stages.back().is_last = true;
  return stages;
}

// Calls `reduce(stage, x, y, operands)` for each stage, with the result of the one before.
template <class T, class Reduce>
Kernel in_stages(std::vector<Stage> stages, Reduce reduce) {
  return [stages = std::move(stages), reduce](const Operands& at) {
    const T* from = at.in<T>(0);
    Tensor partial;
    for (const Stage& stage : std::span(stages).first(stages.size() - 1)) {
      Tensor next = Tensor::uninitialized(dtype_of<T>(), {stage.outer, stage.inner});
      reduce(stage, from, next.mutable_data<T>(), at);
      partial = std::move(next);
      from = partial.data<T>();
    }
    reduce(stages.back(), from, at.out<T>(), at);
  };
}

template <class T>
Kernel sum_kernel(const Shape& shape, const Shape& kept, bool mean, bool of_products) {
  // A mean in float64 is worth a division, which keeps that of equal numbers exact.
  const bool divides = mean && std::is_same_v<T, double>;
  const T count = static_cast<T>(shape.size()) / static_cast<T>(kept.size());
  const T last_scale = mean && !divides ? static_cast<T>(kept.size()) / static_cast<T>(shape.size()) : 1;
  return in_stages<T>(stages_of(shape, kept), [=](const Stage& stage, const T* x, T* y, const Operands& at) {
    const T scale = stage.is_last ? last_scale : 1;
    if (of_products && stage.is_first) {
      kernels::sum_products_middle(stage.outer, stage.length, stage.inner, scale, x, at.in<T>(1), y);
    } else {
      kernels::sum_middle(stage.outer, stage.length, stage.inner, scale, x, y);
    }
    if (!divides || !stage.is_last) return;
    for (T& sum : std::span(y, stage.outer * stage.inner)) sum /= count;
  });
}

// A plain loop, which keeps its totals as `Total`.
template <class T, class Total = T, class Function>
Kernel fold_kernel(const Shape& shape, const Shape& kept, Function function) {
  return in_stages<T>(stages_of(shape, kept), [function](const Stage& stage, const T* x, T* y, const Operands& /*at*/) {
    constexpr int64_t kBand = 256;
    const int64_t length = stage.length, inner = stage.inner;
    std::array<Total, kBand> totals;  // NOLINT(*-member-init): each band fills what it reads.
    for (int64_t left = stage.outer; left > 0; --left, x += length * inner, y += inner) {
      if (inner == 1) {
        *y = static_cast<T>(std::accumulate(x + 1, x + length, Total{*x}, function));
        continue;
      }
      for (int64_t first = 0; first < inner; first += kBand) {
        const int64_t width = std::min(kBand, inner - first);
        std::copy_n(x + first, width, totals.begin());
        for (int64_t i = 1; i < length; ++i) {
          for (int64_t j = 0; j < width; ++j) totals[j] = function(totals[j], x[i * inner + first + j]);
        }
        for (int64_t j = 0; j < width; ++j) y[first + j] = static_cast<T>(totals[j]);
      }
    }
  });
}

template <class T>
Kernel real_reduction(const Shape& shape, Reduction reduction, const Shape& kept) {
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kMean:
      return sum_kernel<T>(shape, kept, reduction == Reduction::kMean, false);
    case Reduction::kProduct:
      // In another order, a partial product might overflow where the reference kernel's does not.
      return stages_of(shape, kept).size() == 1 ? fold_kernel<T, double>(shape, kept, std::multiplies<double>())
                                                : Kernel();
    case Reduction::kMax:
    case Reduction::kMin:
      return in_stages<T>(stages_of(shape, kept, true), [=](const Stage& stage, const T* x, T* y, const Operands&) {
        kernels::extreme_middle(stage.outer, stage.length, stage.inner, reduction == Reduction::kMin, x, y);
      });
    case Reduction::kEuclideanNorm:
      break;
  }
  return in_stages<T>(stages_of(shape, kept), [](const Stage& stage, const T* x, T* y, const Operands&) {
    kernels::norm_middle(stage.outer, stage.length, stage.inner, x, y);
  });
}

// Of integers and bools. A sum of bools says whether any is true, and a product whether all are.
template <class T>
Kernel exact_reduction(const Shape& shape, Reduction reduction, const Shape& kept) {
  switch (reduction) {
    case Reduction::kSum:
      return fold_kernel<T>(shape, kept, kWrappingAdd);
    case Reduction::kProduct:
      return fold_kernel<T>(shape, kept, kWrappingMul);
    case Reduction::kMax:
      return fold_kernel<T>(shape, kept, [](T a, T b) { return std::max(a, b); });
    case Reduction::kMin:
      return fold_kernel<T>(shape, kept, [](T a, T b) { return std::min(a, b); });
    default:
      return {};
  }
}

template <class T>
void place_of_exact_extreme(const Around& dims, kernels::Extreme wanted, const T* x, int64_t* places) {
  const int64_t start = wanted.last ? dims.length - 1 : 0, direction = wanted.last ? -1 : 1;
  for (int64_t left = dims.outer; left > 0; --left, x += dims.length * dims.inner) {
    for (int64_t j = 0; j < dims.inner; ++j) {
      int64_t place = start;
      T best = x[start * dims.inner + j];
      for (int64_t k = start + direction; k >= 0 && k < dims.length; k += direction) {
        const T next = x[k * dims.inner + j];
        if (wanted.smallest ? next >= best : next <= best) continue;
        best = next;
        place = k;
      }
      *places++ = place;
    }
  }
}

}  // namespace

Shape reduced_shape(const Shape& shape, const Tensor* axes, bool keep_dims) {
  const AxisSet reduced = axes == nullptr ? AxisSet().set() : checked_axes(*axes, shape.rank());
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!reduced[axis] || keep_dims) result.push_back(reduced[axis] ? 1 : shape[axis]);
  }
  return result;
}

Kernel reduction_kernel(const Inference& node, Reduction reduction, const Shape& kept) {
  if (node.shape(0).size() == 0) return {};
  return dispatch(node.dtype(0), [&]<class T>(T) {
    if constexpr (std::is_floating_point_v<T>) {
      return real_reduction<T>(node.shape(0), reduction, kept);
    } else {
      return exact_reduction<T>(node.shape(0), reduction, kept);
    }
  });
}

Kernel product_sum_kernel(const Inference& node, bool mean, const Shape& kept) {
  return float_kernel(node.dtype(0), [&]<class T>(T) { return sum_kernel<T>(node.shape(0), kept, mean, true); });
}

Kernel arg_max_kernel(const Inference& node) {
  const auto settings = ArgMaxSettings::of(node.args);
  const Around dims(node.shape(0), checked_axis(settings.axis, node.rank(0)));
  if (dims.length > INT32_MAX) return {};
  return dispatch(node.dtype(0), [&]<class T>(T) -> Kernel {
    return [dims, wanted = kernels::Extreme{settings.smallest, settings.last}](const Operands& at) {
      if constexpr (std::is_floating_point_v<T>) {
        kernels::place_of_extreme(dims.outer, dims.length, dims.inner, wanted, at.in<T>(0), at.out<int64_t>());
      } else {
        place_of_exact_extreme(dims, wanted, at.in<T>(0), at.out<int64_t>());
      }
    };
  });
}

}  // namespace backflow
