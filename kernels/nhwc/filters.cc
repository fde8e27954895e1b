#include "kernels/nhwc/filters.h"

#include <algorithm>

#include "kernels/nhwc/direct.h"
#include "kernels/nhwc/rows.h"
#include "kernels/transpose.h"
#include "kernels/work.h"

namespace backflow::kernels {
namespace {

/// A matrix of a filter, and its transpose in a panel.
struct FilterPiece {
  int64_t rows, columns, start, stride, packed_start, packed_stride;
};

/// Calls `move(piece)` on the pieces that make up one panel.
template <class Move>
void for_pieces(const FilterShape& shape, FilterOrder order, const FilterPanels& panels, int64_t index,
                const Move& move) {
  const auto [run, first, count] = panels[index];
  const int64_t width = panels.width(), taps = shape.taps(), window = shape.window;
  const int64_t start = index * panels.depth() * width, outputs = shape.outputs / shape.groups;
  if (order == FilterOrder::kForward) return move({count, taps, first * taps, taps, start, width});
  if (shape.is_depthwise()) return move({count, taps, first * taps, taps, start + (taps - 1) * width, -width});
  const int64_t group_start = run * outputs * taps;
  if (order == FilterOrder::kFlipped) {
    const int64_t corner = group_start + (first - run * shape.inputs) * window;
    for (int64_t k = 0; k < outputs; ++k)
      move({count, window, corner + k * taps, window, start + ((k + 1) * window - 1) * width, -width});
  }
}

/// Passes each row of the order kByTap through a buffer. Calls `before(offset in w, row)`, then
/// `move(piece of the row, offset in the panels, count)` for each panel, and then `after(offset in w, row)`.
template <class Before, class Move, class After>
void for_rows_by_tap(const FilterShape& shape, const Before& before, const Move& move, const After& after) {
  const FilterPanels panels(shape, FilterOrder::kByTap);
  const int64_t width = panels.width(), per_group = panels.size() / shape.groups;
  for_ranges(shape.outputs, 2 * shape.size(), 1, [&](Range range) {
    thread_local Scratch<float> scratch;
    float* const row = scratch.reserve(per_group * width);
    std::fill(row + shape.taps(), row + per_group * width, 0);
    for (int64_t k = range.begin; k < range.end; ++k) {
      const int64_t start = (k / panels.depth() * per_group * panels.depth() + k % panels.depth()) * width;
      before(k * shape.taps(), row);
      for (int64_t j = 0; j < per_group; ++j) move(row + j * width, start + j * panels.depth() * width, width);
      after(k * shape.taps(), row);
    }
  });
}

}  // namespace

FilterPanels::FilterPanels(const FilterShape& shape, FilterOrder order)
    : width_(conv_panel_width()), runs_(shape.runs()), columns_(shape.outputs / runs_), depth_(shape.taps()) {
  if (order == FilterOrder::kByTap) {
    std::swap(columns_, depth_);
  } else if (order == FilterOrder::kFlipped && !shape.is_depthwise()) {
    depth_ = columns_ * shape.window;
    columns_ = shape.inputs;
  }
  per_run_ = divide_up(columns_, width_);
}

FilterPanel FilterPanels::operator[](int64_t index) const {
  const int64_t run = index / per_run_, column = index % per_run_ * width_;
  return {run, run * columns_ + column, std::min(width_, columns_ - column)};
}

int64_t packed_filter_size(const FilterShape& shape, FilterOrder order) {
  const FilterPanels panels(shape, order);
  return panels.size() * panels.depth() * panels.width();
}

void pack_filter(const FilterShape& shape, FilterOrder order, const float* w, float* packed) {
  if (order == FilterOrder::kByTap) {
    return for_rows_by_tap(
        shape,
        [&](int64_t at, float* row) {
          transpose_strided(shape.inputs, shape.window, w + at, shape.window, row, shape.inputs);
        },
        [&](const float* row, int64_t at, int64_t count) { std::copy_n(row, count, packed + at); },
        [](int64_t, float*) {});
  }
  const FilterPanels panels(shape, order);
  const int64_t panel_size = panels.depth() * panels.width();
  for_ranges(panels.size(), 2 * shape.size(), 1, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      if (panels[index].count < panels.width()) std::fill_n(packed + index * panel_size, panel_size, 0);
      for_pieces(shape, order, panels, index, [&](const FilterPiece& p) {
        transpose_strided(p.rows, p.columns, w + p.start, p.stride, packed + p.packed_start, p.packed_stride);
      });
    }
  });
}

void unpack_filter(const FilterShape& shape, FilterOrder order, const float* packed, float* w) {
  if (order == FilterOrder::kByTap) {
    return for_rows_by_tap(
        shape, [](int64_t, float*) {},
        [&](float* row, int64_t at, int64_t count) { std::copy_n(packed + at, count, row); },
        [&](int64_t at, const float* row) {
          transpose_strided(shape.window, shape.inputs, row, shape.inputs, w + at, shape.window);
        });
  }
  const FilterPanels panels(shape, order);
  for (int64_t index = 0; index < panels.size(); ++index) {
    for_pieces(shape, order, panels, index, [&](const FilterPiece& p) {
      transpose_strided(p.columns, p.rows, packed + p.packed_start, p.packed_stride, w + p.start, p.stride);
    });
  }
}

FilterSums::FilterSums(const Conv& conv, bool with_bias)
    : panels_(filter_of(conv), FilterOrder::kForward),
      panel_size_((panels_.depth() + 1) * panels_.width()),
      has_bias_(with_bias) {
  constexpr int64_t kMostCopied = 160'000;
  if (panels_.size() * panel_size_ <= kMostCopied || panels_.size() < thread_count())
    parts_ = task_count(work_of(conv), output_rows(conv));
  thread_local Scratch<float> scratch;
  data_ = scratch.reserve(parts_ * panels_.size() * panel_size_);
  clear();
}

void FilterSums::clear() const {
  for_ranges(parts_ * panels_.size(), parts_ * panels_.size() * panel_size_, 1,
             [&](Range range) { std::fill(panel(0, range.begin), panel(0, range.end), 0); });
}

void FilterSums::write(float* dw, float* dbias) const {
  const int64_t taps = panels_.depth(), width = panels_.width();
  for_ranges(panels_.size(), 2 * parts_ * panels_.size() * panel_size_, 1, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      float* const total = panel(0, index);
      for (int64_t part = 1; part < parts_; ++part) add_floats(panel_size_, panel(part, index), total);
      const auto [run, first, count] = panels_[index];
      transpose_strided(taps, count, total, width, dw + first * taps, taps);
      if (dbias != nullptr) std::copy_n(total + taps * width, count, dbias + first);
    }
  });
}

}  // namespace backflow::kernels
