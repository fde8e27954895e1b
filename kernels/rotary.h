// Rotary position embedding: element j of a row and element j + width / 2 turn together, as a point of the plane.
#pragma once

#include <cstdint>
#include <vector>

namespace backflow::kernels {

struct Rotation {
  /// An axis along which rows lie: its length, and the elements from one row to the next.
  struct Axis {
    int64_t count, x, cosines, sines, y;
  };

  std::vector<Axis> axes;  ///< The outermost first.
  int64_t width = 0;
  bool is_reversed = false;  ///< The transpose, which gives the gradient.
};

/// y = x * cosines + (-second half of x, first half of x) * sines
template <class T>
void rotate(const Rotation& rotation, const T* x, const T* cosines, const T* sines, T* y);

}  // namespace backflow::kernels
