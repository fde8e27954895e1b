// Broadcasting for the fast kernels that take or give bools.
#pragma once

#include "ops/reference.h"

namespace backflow {

/// Walks the output of an elementwise node in pieces, along which each input either moves or stands still.
class Pieces {
 public:
  static constexpr int64_t kLongest = 256;

  explicit Pieces(const Inference& node) : size_(node.output().shape.size()) {
    const size_t count = node.input_count();
    const Shape& shape = node.output().shape;
    std::vector<Strided> inputs;
    inputs.reserve(count);
    for (size_t i = 0; i < count; ++i) inputs.push_back(Strided::broadcast(node.shape(i), shape));
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      Axis next{shape[axis]};
      bool continues = !axes_.empty();
      for (size_t i = 0; i < count; ++i) {
        next.strides[i] = inputs[i].strides[axis];
        continues = continues && next.strides[i] == axes_.back().strides[i] * axes_.back().length;
      }
      if (continues) {
        axes_.back().length *= next.length;
      } else {
        axes_.push_back(next);
      }
    }
    if (axes_.empty()) axes_.push_back({1});
  }

  /// Gives the elements of one input side by side, so that the loops over them are plain and can use SIMD.
  template <class T>
  class Reader {
   public:
    Reader(const Pieces& pieces, const Operands& at, size_t input)
        : data_(at.in<T>(input)), moves_(pieces.axes_[0].strides[input] != 0) {}

    const T* operator()(int64_t offset, int64_t length) {
      if (moves_) return data_ + offset;
      // The first piece of a row is its longest.
      if (std::exchange(repeated_, offset) != offset) std::fill_n(copies_.data(), length, data_[offset]);
      return copies_.data();
    }

   private:
    const T* data_;
    bool moves_;
    int64_t repeated_ = -1;
    std::array<T, kLongest> copies_;
  };

  /// Calls `visit(offset in the output, offsets in the inputs, length)`.
  template <class Visit>
  void for_each(Visit visit) const {
    const Axis& row = axes_[0];
    std::array<int64_t, Shape::kMaxRank> position{};
    std::array<int64_t, 3> starts{};
    for (int64_t done = 0; done < size_; done += row.length) {
      for (int64_t k = 0; k < row.length; k += kLongest) {
        visit(done + k, row.moved(starts, k), std::min(kLongest, row.length - k));
      }
      for (size_t axis = 1; axis < axes_.size(); ++axis) {
        starts = axes_[axis].moved(starts, 1);
        if (++position[axis] < axes_[axis].length) break;
        starts = axes_[axis].moved(starts, -std::exchange(position[axis], 0));
      }
    }
  }

 private:
  struct Axis {
    std::array<int64_t, 3> moved(const std::array<int64_t, 3>& from, int64_t steps) const {
      return {from[0] + steps * strides[0], from[1] + steps * strides[1], from[2] + steps * strides[2]};
    }

    int64_t length;
    std::array<int64_t, 3> strides{};
  };

  int64_t size_;
  std::vector<Axis> axes_;  // innermost first
};

}  // namespace backflow
