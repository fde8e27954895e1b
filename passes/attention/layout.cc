#include "passes/attention/layout.h"

#include <algorithm>

namespace backflow::attention {

void Layout::nest(Loop inner) {
  if (inner.count == 1) return;
  if (!loops_.empty() && loops_.back().stride == inner.count * inner.stride) {
    loops_.back() = {loops_.back().count * inner.count, inner.stride};
  } else {
    loops_.push_back(inner);
  }
}

void Layout::nest(const Layout& inner) {
  for (const Loop& loop : inner.loops_) nest(loop);
}

int64_t Layout::stride_after(int64_t elements) const {
  for (size_t i = loops_.size(); i-- > 0;) {
    if (elements < loops_[i].count) return elements * loops_[i].stride;
    elements /= loops_[i].count;
  }
  return 0;
}

std::optional<std::vector<Layout>> Layout::by_axis(const Shape& shape) const {
  std::vector<Layout> axes(shape.rank());
  std::vector<Loop> rest(loops_.rbegin(), loops_.rend());
  for (int axis = 0; axis < shape.rank(); ++axis) {
    for (int64_t left = shape[axis]; left > 1;) {
      Loop& outer = rest.back();
      const int64_t taken = std::min(left, outer.count);
      if (left % taken != 0 || outer.count % taken != 0) return {};
      left /= taken;
      outer.count /= taken;
      axes[axis].nest(Loop{taken, outer.count * outer.stride});
      if (outer.count == 1) rest.pop_back();
    }
  }
  return axes;
}

Layout Layout::joined(const std::vector<Layout>& axes) const {
  Layout whole;
  whole.offset = offset;
  for (const Layout& axis : axes) whole.nest(axis);
  return whole;
}

std::optional<Layout> Layout::transposed(const Shape& shape, const Shape& order) const {
  const auto axes = by_axis(shape);
  if (!axes) return {};
  Layout whole = joined({});
  for (const int64_t axis : order) whole.nest((*axes)[axis]);
  return whole;
}

std::optional<Layout> Layout::broadcast(const Shape& shape, const Shape& to) const {
  auto axes = by_axis(shape);
  if (!axes) return {};
  axes->insert(axes->begin(), to.rank() - shape.rank(), Layout());
  for (int axis = 0; axis < to.rank(); ++axis) {
    if ((*axes)[axis].loops_.empty()) (*axes)[axis].nest(Loop{to[axis], 0});
  }
  return joined(*axes);
}

std::optional<Layout> Layout::sliced(const Shape& shape, int axis, int64_t start, int64_t count) const {
  auto axes = by_axis(shape);
  if (!axes || (*axes)[axis].loops_.size() > 1) return {};
  const int64_t stride = (*axes)[axis].stride_after(1);
  (*axes)[axis] = Layout({count, stride});
  Layout part = joined(*axes);
  part.offset += start * stride;
  return part;
}

}  // namespace backflow::attention
