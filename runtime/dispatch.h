#pragma once

#include <backflow/tensor.h>

#include <cmath>
#include <limits>

namespace backflow {

/// One element of a cast. The plain conversion is undefined for floats outside the integer's range.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
}

/// Calls `function(T{})`, where T is the C++ type of `dtype`.
template <class Function>
decltype(auto) dispatch(DType dtype, Function&& function) {
  switch (dtype) {
    // NOLINTBEGIN(bugprone-branch-clone): the branches differ in their types.
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat64:
      return function(double{});
    case DType::kInt8:
      return function(int8_t{});
    case DType::kInt16:
      return function(int16_t{});
    case DType::kInt32:
      return function(int32_t{});
    case DType::kInt64:
      return function(int64_t{});
    case DType::kUint8:
      return function(uint8_t{});
    case DType::kUint16:
      return function(uint16_t{});
    case DType::kUint32:
      return function(uint32_t{});
    case DType::kUint64:
      return function(uint64_t{});
    // NOLINTEND(bugprone-branch-clone)
    case DType::kBool:
      break;
  }
  return function(bool{});
}

}  // namespace backflow
