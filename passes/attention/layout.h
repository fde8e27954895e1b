// Where the elements of a tensor lie in memory, whatever its shape.
#pragma once

#include <backflow/tensor.h>

#include <optional>
#include <vector>

namespace backflow::attention {

/// Nested loops that visit a tensor's elements in their order. A reshape changes nothing here, so unlike a stride for
/// each axis this can say that six heads are two, each read three times.
class Layout {
 public:
  struct Loop {
    bool operator==(const Loop&) const = default;
    int64_t count, stride;
  };

  /// One element.
  Layout() = default;
  explicit Layout(Loop loop) { nest(loop); }
  static Layout dense(const Shape& shape) { return Layout({shape.size(), 1}); }
  bool operator==(const Layout&) const = default;

  /// The outermost first. None has a count of 1, and no two could be one.
  const std::vector<Loop>& loops() const { return loops_; }
  /// Adds loops inside those that it has.
  void nest(Loop inner);
  void nest(const Layout& inner);
  /// The stride of the loop that takes a step after so many elements.
  int64_t stride_after(int64_t elements) const;

  // These take the tensor to have `shape`, and give nothing if its axes cut a loop unevenly.

  /// The loops of each axis, without the offset.
  std::optional<std::vector<Layout>> by_axis(const Shape& shape) const;
  std::optional<Layout> transposed(const Shape& shape, const Shape& order) const;
  std::optional<Layout> broadcast(const Shape& shape, const Shape& to) const;
  std::optional<Layout> sliced(const Shape& shape, int axis, int64_t start, int64_t count) const;

  int64_t offset = 0;

 private:
  Layout joined(const std::vector<Layout>& axes) const;

  std::vector<Loop> loops_;
};

}  // namespace backflow::attention
