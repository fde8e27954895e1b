#include "ops/native/moments.h"

#include <cmath>

#include "kernels/work.h"
#include "ops/float_kernels.h"

namespace backflow::native {
namespace {

// Of the terms [first, first + count). Several sums run side by side, so that none waits for the one before.
template <class Term>
double sum_of(int64_t first, int64_t count, Term term) {
  std::array<double, 4> sums{};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int64_t j = 0; j < 4; ++j) sums[j] += term(first + i + j);
  }
  for (; i < count; ++i) sums[0] += term(first + i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The elements that are normalised together: `outer` runs of `inner`.
struct Group {
  template <class Term>
  double mean(Term term) const {
    double total = 0;
    for (int64_t i = 0; i < outer; ++i) total += sum_of(first + i * stride, inner, term);
    return total / static_cast<double>(outer * inner);
  }
  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t at = first + i * stride, end = at + inner; at < end; ++at) visit(at);
    }
  }

  int64_t first, outer, stride, inner;
};

// Calls `visit(channel, its elements)`.
template <class Visit>
void for_each_group(const kernels::Channels& channels, Visit visit) {
  const int64_t stride = channels.count * channels.inner;
  kernels::for_ranges(channels.count, 4 * channels.outer * stride, 1, [&](kernels::Range range) {
    for (int64_t c = range.begin; c < range.end; ++c) {
      visit(c, Group{c * channels.inner, channels.outer, stride, channels.inner});
    }
  });
}

struct Moments {
  Moments(const Group& group, const double* x, bool centred, double epsilon)
      : mean(centred ? group.mean([=](int64_t i) { return x[i]; }) : 0),
        variance(group.mean([x, level = mean](int64_t i) { return (x[i] - level) * (x[i] - level); })),
        factor(1 / std::sqrt(variance + epsilon)) {}

  double mean, variance, factor;
};

// dx = factor * (g - mean(g) - unit * mean(g * unit)), without the second term unless it is `centred`.
template <class Gradient, class Unit>
void project(const Group& group, bool centred, double factor, Gradient g, Unit unit, double* dx) {
  const double level = centred ? group.mean(g) : 0;
  const double slope = group.mean([=](int64_t i) { return g(i) * unit(i); });
  group.for_each([=](int64_t i) { dx[i] = factor * (g(i) - level - unit(i) * slope); });
}

// Neighbouring columns of a matrix, which are worked on together so that memory is read in order.
struct Columns {
  static constexpr int64_t kMost = 128;
  using Numbers = std::array<double, kMost>;

  // Calls `visit(offset in the matrix, column among these)`.
  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t j = 0; j < count; ++j) visit(row * stride + first + j, j);
    }
  }
  template <class Term>
  Numbers means(Term term) const {
    Numbers sums{};
    for_each([&](int64_t i, int64_t j) { sums[j] += term(i, j); });
    for (int64_t j = 0; j < count; ++j) sums[j] /= static_cast<double>(rows);
    return sums;
  }

  int64_t rows, stride, first, count;
};

template <class Visit>
void for_columns(const kernels::Channels& matrix, Visit visit) {
  kernels::for_ranges(matrix.count, 4 * matrix.outer * matrix.count, kernels::kLineFloats, [&](kernels::Range range) {
    for (int64_t first = range.begin; first < range.end; first += Columns::kMost) {
      visit(Columns{matrix.outer, matrix.count, first, std::min(Columns::kMost, range.end - first)});
    }
  });
}

template <class T>
void standardize_columns(const Columns columns, double epsilon, bool gives_factor, const Operands& at) {
  const T* x = at.in<T>(0);
  const auto mean = columns.means([&](int64_t i, int64_t) { return x[i]; });
  const auto variance = columns.means([&](int64_t i, int64_t j) { return (x[i] - mean[j]) * (x[i] - mean[j]); });
  Columns::Numbers factor{};
  for (int64_t j = 0; j < columns.count; ++j) {
    factor[j] = 1 / std::sqrt(variance[j] + epsilon);
    at.out<T>(1)[columns.first + j] = static_cast<T>(mean[j]);
    at.out<T>(2)[columns.first + j] = static_cast<T>(variance[j]);
    if (gives_factor) at.out<T>(3)[columns.first + j] = static_cast<T>(factor[j]);
  }
  columns.for_each([&, y = at.out<T>()](int64_t i, int64_t j) { y[i] = static_cast<T>((x[i] - mean[j]) * factor[j]); });
}

template <class T>
void project_columns(const Columns columns, const Operands& at) {
  const T *g = at.in<T>(0), *y = at.in<T>(1), *factor = at.in<T>(2) + columns.first;
  const auto level = columns.means([&](int64_t i, int64_t) { return g[i]; });
  const auto slope = columns.means([&](int64_t i, int64_t) { return double{g[i]} * y[i]; });
  columns.for_each([&, dx = at.out<T>()](int64_t i, int64_t j) {
    dx[i] = static_cast<T>(factor[j] * (g[i] - level[j] - y[i] * slope[j]));
  });
}

}  // namespace

Kernel standardize_kernel(DType dtype, const kernels::Channels& channels, double epsilon, bool gives_factor) {
  if (are_columns(channels)) {
    return float_kernel(dtype, [&]<class T>(T) {
      return [=](const Operands& at) {
        for_columns(channels, [&](const Columns& some) { standardize_columns<T>(some, epsilon, gives_factor, at); });
      };
    });
  }
  return [=](const Operands& at) {
    for_each_group(channels, [&, x = at.in<double>(0), y = at.out<double>()](int64_t c, const Group& group) {
      const Moments moments(group, x, true, epsilon);
      group.for_each([=](int64_t i) { y[i] = (x[i] - moments.mean) * moments.factor; });
      at.out<double>(1)[c] = moments.mean;
      at.out<double>(2)[c] = moments.variance;
      if (gives_factor) at.out<double>(3)[c] = moments.factor;
    });
  };
}

Kernel standardize_gradient_kernel(DType dtype, const kernels::Channels& channels) {
  if (are_columns(channels)) {
    return float_kernel(dtype, [&]<class T>(T) {
      return [=](const Operands& at) {
        for_columns(channels, [&](const Columns& some) { project_columns<T>(some, at); });
      };
    });
  }
  return [=](const Operands& at) {
    const auto g = [dy = at.in<double>(0)](int64_t i) { return dy[i]; };
    const auto unit = [y = at.in<double>(1)](int64_t i) { return y[i]; };
    for_each_group(channels, [&](int64_t c, const Group& group) {
      project(group, true, at.in<double>(2)[c], g, unit, at.out<double>());
    });
  };
}

Kernel layer_norm_kernel(const kernels::NormalizedRows& rows, double epsilon, bool has_bias) {
  return [=](const Operands& at) {
    const double *x = at.in<double>(0), *scale = at.in<double>(1), *bias = has_bias ? at.in<double>(2) : nullptr;
    for_each_group({1, rows.count, rows.width}, [&, y = at.out<double>()](int64_t r, const Group& row) {
      const Moments moments(row, x, rows.centred, epsilon);
      row.for_each([=](int64_t i) { y[i] = (x[i] - moments.mean) * moments.factor * scale[i - row.first]; });
      if (has_bias) row.for_each([=](int64_t i) { y[i] += bias[i - row.first]; });
      at.out<double>(1)[r] = moments.mean;
      at.out<double>(2)[r] = moments.factor;
    });
  };
}

Kernel layer_norm_gradient_kernel(const kernels::NormalizedRows& rows, bool has_bias) {
  return [=](const Operands& at) {
    const double *dy = at.in<double>(0), *x = at.in<double>(1), *scale = at.in<double>(2);
    double *dscale = at.out<double>(1), *dbias = has_bias ? at.out<double>(2) : nullptr;
    std::fill_n(dscale, rows.width, 0.0);
    if (has_bias) std::fill_n(dbias, rows.width, 0.0);
    for (int64_t r = 0; r < rows.count; ++r) {
      const Group row{r * rows.width, 1, 0, rows.width};
      const double mean = at.in<double>(3)[r], factor = at.in<double>(4)[r];
      const auto unit = [=](int64_t i) { return (x[i] - mean) * factor; };
      project(
          row, rows.centred, factor, [=](int64_t i) { return dy[i] * scale[i - row.first]; }, unit, at.out<double>());
      row.for_each([=](int64_t i) { dscale[i - row.first] += dy[i] * unit(i); });
      if (has_bias) row.for_each([=](int64_t i) { dbias[i - row.first] += dy[i]; });
    }
  };
}

}  // namespace backflow::native
