#include "runtime/half.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "runtime/fail.h"

namespace backflow {
namespace {

template <class Narrow>
float from_bits(uint16_t bits) {
  return static_cast<float>(Eigen::numext::bit_cast<Narrow>(bits));
}

template <class Narrow>
uint16_t to_bits(float value) {
  const Narrow nearest(value);
  if (std::isfinite(value) && std::isinf(static_cast<float>(nearest))) fail("{} is too large for 16 bits", value);
  return Eigen::numext::bit_cast<uint16_t>(nearest);
}

}  // namespace

Tensor from_half_bits(const Tensor& bits, Half format) {
  Tensor values = Tensor::uninitialized(DType::kFloat32, bits.shape());
  std::ranges::transform(bits.values<uint16_t>(), values.mutable_data<float>(),
                         format == Half::kFloat16 ? from_bits<Eigen::half> : from_bits<Eigen::bfloat16>);
  return values;
}

Tensor to_half_bits(const Tensor& values, Half format) {
  Tensor bits = Tensor::uninitialized(DType::kUint16, values.shape());
  std::ranges::transform(values.values<float>(), bits.mutable_data<uint16_t>(),
                         format == Half::kFloat16 ? to_bits<Eigen::half> : to_bits<Eigen::bfloat16>);
  return bits;
}

}  // namespace backflow
