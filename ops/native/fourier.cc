// Stockham's form of the fast transform: a pass for each factor of the length, back and forth between two buffers,
// which leaves the bins in order.
#include "ops/native/fourier.h"

#include <numbers>

#include "kernels/work.h"
#include "ops/float_kernels.h"

namespace backflow::native {
namespace {

// std::complex looks for NaN after each product.
struct Phasor {
  double re, im;

  Phasor operator+(Phasor b) const { return {re + b.re, im + b.im}; }
  Phasor operator-(Phasor b) const { return {re - b.re, im - b.im}; }
  Phasor operator*(Phasor b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
};

class Passes {
 public:
  Passes(int64_t length, bool inverse) : length_(length), sign_(inverse ? 1 : -1), roots_(length) {
    for (int64_t i = 0; i < length; ++i) {
      const double angle = sign_ * 2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(length);
      roots_[i] = {std::cos(angle), std::sin(angle)};
    }
    for (; length % 4 == 0; length /= 4) radices_.push_back(4);
    for (int64_t radix = 2; length > 1; radix = radix * radix > length ? length : radix + 1) {
      for (; length % radix == 0; length /= radix) radices_.push_back(radix);
    }
  }

  // Transforms the columns of x[length, width]. The result is in one of the two buffers.
  const Phasor* run(int64_t width, Phasor* x, Phasor* spare) const {
    int64_t done = 1;
    for (const int64_t radix : radices_) {
      const int64_t parts = length_ / done / radix, run = done * width;
      for (int64_t part = 0; part < parts; ++part) {
        const Butterflies group{run, parts * run, part * done, x + part * run, spare + part * radix * run};
        radix == 4 ? by_four(group) : radix == 2 ? by_two(group) : by_any(group, radix);
      }
      std::swap(x, spare);
      done *= radix;
    }
    return x;
  }

 private:
  // Each of `count` takes its inputs `gap` apart and puts its outputs `count` apart, output k turned by root k * turn.
  struct Butterflies {
    int64_t count, gap, turn;
    const Phasor* from;
    Phasor* to;
  };

  void by_two(const Butterflies& group) const {
    const auto [count, gap, turn, from, to] = group;
    const Phasor root = roots_[turn];
    for (int64_t i = 0; i < count; ++i) {
      const Phasor a = from[i], b = from[gap + i];
      to[i] = a + b;
      to[count + i] = (a - b) * root;
    }
  }

  void by_four(const Butterflies& group) const {
    const auto [count, gap, turn, from, to] = group;
    const Phasor first = roots_[turn], second = roots_[2 * turn], third = roots_[3 * turn];
    const double sign = sign_;
    for (int64_t i = 0; i < count; ++i) {
      const Phasor a = from[i], b = from[gap + i], c = from[2 * gap + i], d = from[3 * gap + i];
      const Phasor quarter_turned{sign * (d.im - b.im), sign * (b.re - d.re)};
      to[i] = (a + c) + (b + d);
      to[count + i] = (a - c + quarter_turned) * first;
      to[2 * count + i] = ((a + c) - (b + d)) * second;
      to[3 * count + i] = (a - c - quarter_turned) * third;
    }
  }

  void by_any(const Butterflies& group, int64_t radix) const {
    const auto [count, gap, turn, from, to] = group;
    const int64_t spacing = length_ / radix;
    for (int64_t k = 0; k < radix; ++k) {
      if (k % 64 == 63) stop_if_cancelled();  // A large prime takes time in its square.
      for (int64_t i = 0; i < count; ++i) {
        Phasor total = from[i];
        for (int64_t j = 1, root = 0; j < radix; ++j) {
          root += k * spacing;
          if (root >= length_) root -= length_;
          total = total + from[j * gap + i] * roots_[root];
        }
        to[k * count + i] = total * roots_[k * turn];
      }
    }
  }

  int64_t length_;
  double sign_;
  std::vector<Phasor> roots_;
  std::vector<int64_t> radices_;
};

// So many neighbouring lines are transformed together, so that whole cache lines are read.
constexpr int64_t kColumns = 8;

template <class T>
void transform_bands(const Passes& passes, const Around& dims, kernels::Range range, const T* x, T* y) {
  const int64_t columns = dims.inner / 2, bands = kernels::divide_up(columns, kColumns);
  Tensor scratch = Tensor::uninitialized(DType::kFloat64, {2, dims.length, std::min(columns, kColumns), 2});
  auto* const signal = static_cast<Phasor*>(scratch.mutable_bytes());
  for (int64_t band = range.begin; band < range.end; ++band) {
    stop_if_cancelled();
    const int64_t column = band % bands * kColumns, width = std::min(kColumns, columns - column);
    const int64_t first = band / bands * dims.length * dims.inner + 2 * column;
    for (int64_t k = 0, at = first; k < dims.length; ++k, at += dims.inner) {
      for (int64_t j = 0; j < width; ++j) signal[k * width + j] = {x[at + 2 * j], x[at + 2 * j + 1]};
    }
    const Phasor* spectrum = passes.run(width, signal, signal + dims.length * width);
    for (int64_t k = 0, at = first; k < dims.length; ++k, at += dims.inner) {
      for (int64_t j = 0; j < width; ++j) {
        y[at + 2 * j] = static_cast<T>(spectrum[k * width + j].re);
        y[at + 2 * j + 1] = static_cast<T>(spectrum[k * width + j].im);
      }
    }
  }
}

}  // namespace

Kernel fourier_kernel(DType dtype, const Around& dims, bool inverse) {
  return float_kernel(dtype, [&]<class T>(T) {
    return [dims, passes = Passes(dims.length, inverse)](const Operands& at) {
      kernels::for_ranges(
          dims.outer * kernels::divide_up(dims.inner / 2, kColumns), 16 * dims.outer * dims.length * dims.inner, 1,
          [&](kernels::Range range) { transform_bands(passes, dims, range, at.in<T>(0), at.out<T>()); });
    };
  });
}

}  // namespace backflow::native
