#include "runtime/half.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/fail.h"

namespace backflow {
namespace {

template <class Action>
void with_type(Half format, const Action& action) {
  format == Half::kFloat16 ? action(Eigen::half()) : action(Eigen::bfloat16());
}

}  // namespace

std::string_view to_string(Half format) { return format == Half::kFloat16 ? "float16" : "bfloat16"; }

std::optional<Half> half_of(const Halves& halves, std::string_view name, DType dtype) {
  const auto found = halves.find(name);
  return found != halves.end() && dtype == DType::kFloat32 ? std::optional(found->second) : std::nullopt;
}

Tensor widened_tensor(Half format, const Shape& shape, const ByteSource::Read& fill) {
  std::vector<uint16_t> bits;
  return filled_tensor(DType::kFloat32, shape, [&](size_t offset, std::span<char> to) {
    bits.resize(to.size() / sizeof(float));
    fill(offset / 2, {reinterpret_cast<char*>(bits.data()), to.size() / 2});
    with_type(format, [&]<class Narrow>(Narrow) {
      std::ranges::transform(bits, reinterpret_cast<float*>(to.data()),
                             [](uint16_t one) { return static_cast<float>(Eigen::numext::bit_cast<Narrow>(one)); });
    });
  });
}

Tensor widened_tensor(Half format, const Shape& shape, const ByteSource& bits) {
  return widened_tensor(format, shape, [&](size_t offset, std::span<char> to) { bits.read(offset, to); });
}

ByteSource stored_bytes(const Tensor& tensor, std::optional<Half> format) {
  if (!format) return ByteSource::of_tensor(tensor);
  return {tensor.byte_size() / 2, [tensor, half = *format](size_t offset, std::span<char> to) {
            // The bytes may start and end in the middle of an element.
            std::vector<uint16_t> bits((offset % 2 + to.size() + 1) / 2);
            with_type(half, [&]<class Narrow>(Narrow) {
              std::ranges::transform(tensor.values<float>().subspan(offset / 2, bits.size()), bits.begin(),
                                     [](float value) { return Eigen::numext::bit_cast<uint16_t>(Narrow(value)); });
            });
            std::copy_n(reinterpret_cast<const char*>(bits.data()) + offset % 2, to.size(), to.data());
          }};
}

std::optional<std::string> overflow_in(const Tensor& tensor, Half format) {
  // Half way from the largest value to the next power of two.
  const float too_large = format == Half::kFloat16 ? 0x1.ffep15F : 0x1.ffp127F;
  for (const float value : tensor.values<float>()) {
    if (std::abs(value) >= too_large && std::isfinite(value)) {
      return fmt::format("{} is beyond the range of {}", value, to_string(format));
    }
  }
  return {};
}

}  // namespace backflow
