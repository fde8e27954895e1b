// The functions that ONNX lets a recurrent cell use in place of its sigmoids and tanhs.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

namespace backflow::kernels {

/// A function's value at a point, and its derivative there.
template <class T>
struct Activated {
  T value, slope;
};

/// At a kink each has the slope of the ONNX operator of its name.
struct CellActivation {
  enum Kind : uint8_t {
    kSigmoid,
    kTanh,
    kRelu,
    kAffine,
    kLeakyRelu,
    kThresholdedRelu,
    kScaledTanh,
    kHardSigmoid,
    kElu,
    kSoftsign,
    kSoftplus,
  };

  template <class T>
  Activated<T> operator()(T x) const {
    return std::abs(x) > clip ? Activated<T>{unclipped(std::copysign(T(clip), x)).value, 0} : unclipped(x);
  }

  template <class T>
  Activated<T> unclipped(T x) const {
    using At = Activated<T>;
    const auto logistic = [&] { return 1 / (1 + std::exp(-x)); };
    switch (kind) {
      case kSigmoid: {
        const T y = logistic();
        return {y, y * (1 - y)};
      }
      case kTanh: {
        const T y = std::tanh(x);
        return {y, 1 - y * y};
      }
      case kRelu:
        return x <= 0 ? At{0, 0} : At{x, 1};
      case kAffine:
        return {alpha * x + beta, alpha};
      case kLeakyRelu:
        return x > 0 ? At{x, 1} : At{alpha * x, alpha};
      case kThresholdedRelu:
        return x > alpha ? At{x, 1} : At{0, 0};
      case kScaledTanh: {
        const T y = std::tanh(beta * x);
        return {alpha * y, (1 - y * y) * alpha * beta};
      }
      case kHardSigmoid: {
        const T y = alpha * x + beta;
        return y <= 0 ? At{0, 0} : y >= 1 ? At{1, 0} : At{y, alpha};
      }
      case kElu:
        return x > 0 ? At{x, 1} : At{alpha * std::expm1(x), alpha * std::exp(x)};
      case kSoftsign: {
        const T shrunk = 1 / (1 + std::abs(x));
        return {x * shrunk, shrunk * shrunk};
      }
      case kSoftplus:
        break;
    }
    return {(x > 0 ? x : 0) + std::log1p(std::exp(-std::abs(x))), logistic()};
  }

  bool operator==(const CellActivation&) const = default;

  Kind kind = kTanh;
  float alpha = 0;
  float beta = 0;
  float clip = std::numeric_limits<float>::infinity();  ///< x is first kept within so much of 0.
};

}  // namespace backflow::kernels
