// What Caffe2's operators on images share: the order of the axes, and the many ways to write a window.
#pragma once

#include <vector>

#include "ops/lowering.h"

namespace backflow::caffe2 {

/// The `order` argument. Primitives take channels first.
class Order {
 public:
  explicit Order(Args args);

  int64_t channel_axis() const { return channels_last_ ? -1 : 1; }
  int64_t height_axis() const { return channels_last_ ? 1 : 2; }
  /// One number for each channel of x, shaped to broadcast against it.
  Value per_channel(Value numbers, Value x) const;
  Value to_channels_first(Value x) const;
  Value from_channels_first(Value x) const;

 private:
  bool channels_last_;
};

/// The pads before each axis and then after each, from `pads`, `pad`, or `pad_t` and its kin. Empty if none is given.
std::vector<int64_t> read_pads(Args args);

/// The same for two axes: top, left, bottom and right.
std::array<int64_t, 4> image_pads(Args args);

/// The geometry of a pool, as the primitives take it.
Arguments pool_geometry(Args args);

}  // namespace backflow::caffe2
