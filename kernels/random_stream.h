// Random numbers as pure functions of a key: a seed, and how many draws came before.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace backflow::kernels {

/// SplitMix64, which can jump to any place in its sequence.
class RandomStream {
 public:
  explicit RandomStream(const int64_t* key) : start_(mix(mix(key[0] + kStep) + key[1] * kStep)) {}

  uint64_t bits(int64_t place) const { return mix(start_ + place * kStep); }

  /// In [0, 1), with no more bits than T holds, so that rounding cannot reach 1.
  template <class T>
  T uniform(int64_t place) const {
    constexpr int kBits = std::numeric_limits<T>::digits;
    return static_cast<T>(static_cast<int64_t>(bits(place) >> (64 - kBits))) / (int64_t{1} << kBits);
  }

  template <class T>
  T normal(int64_t place) const {
    const double radius = std::sqrt(-2 * std::log1p(-uniform<double>(2 * place)));
    return static_cast<T>(radius * std::cos(2 * std::numbers::pi * uniform<double>(2 * place + 1)));
  }

  /// `count` elements of a dropout mask, from the place `first` on. Each draw serves two.
  template <class T>
  void dropout(double ratio, int64_t first, int64_t count, T* mask) const {
    const auto threshold = static_cast<uint32_t>(ratio * 0x1p32);
    const std::array<T, 2> factors{0, static_cast<T>(1 / (1 - ratio))};
    for (int64_t i = -(first % 2), place = first / 2; i < count; i += 2, ++place) {
      const uint64_t pair = bits(place);
      if (i >= 0) mask[i] = factors[static_cast<uint32_t>(pair) >= threshold];
      if (i + 1 < count) mask[i + 1] = factors[pair >> 32 >= threshold];
    }
  }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  uint64_t start_;
};

}  // namespace backflow::kernels
