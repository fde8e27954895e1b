// The orders in which the kernels read a filter, and sum its gradient.
#pragma once

#include <cstdint>

#include "kernels/conv.h"

namespace backflow::kernels {

/// A filter of [outputs, inputs, window]. Its outputs are those of all groups, and its inputs those of one.
struct FilterShape {
  int64_t outputs = 0, inputs = 0, window = 0, groups = 1;

  [[nodiscard]] int64_t taps() const { return inputs * window; }
  [[nodiscard]] int64_t size() const { return outputs * taps(); }
  [[nodiscard]] bool is_depthwise() const { return groups > 1 && groups == outputs && inputs == 1; }
  /// The runs of outputs that a panel may not cross. The lanes of a depthwise filter go across its groups.
  [[nodiscard]] int64_t runs() const { return is_depthwise() ? 1 : groups; }
};

inline FilterShape filter_of(const Conv& conv) {
  return {conv.out_channels, conv.in_channels / conv.groups, conv.height.kernel * conv.width.kernel, conv.groups};
}

/// Each group becomes a matrix in panels, whose last is filled up with zeros.
enum class FilterOrder : uint8_t {
  kForward,  ///< A row for each input and place in the window, and a column for each output.
  kFlipped,  ///< The same for the filter with its inputs and outputs swapped, and its window reversed.
  kByTap,    ///< A row for each output, and a column for each place in the window and input.
};

int64_t packed_filter_size(const FilterShape& shape, FilterOrder order);
void pack_filter(const FilterShape& shape, FilterOrder order, const float* w, float* packed);
void unpack_filter(const FilterShape& shape, FilterOrder order, const float* packed, float* w);

/// The columns of one panel of a matrix that is cut into runs.
struct FilterPanel {
  int64_t run, first, count;  ///< `first` counts through all runs.
};

class FilterPanels {
 public:
  FilterPanels(const FilterShape& shape, FilterOrder order);

  [[nodiscard]] int64_t size() const { return runs_ * per_run_; }
  [[nodiscard]] int64_t width() const { return width_; }
  [[nodiscard]] int64_t depth() const { return depth_; }
  FilterPanel operator[](int64_t index) const;

 private:
  int64_t width_, runs_, columns_, depth_, per_run_;
};

/// Running sums of a filter's gradient in the order kForward, where each panel has one more row, for the bias. They
/// start at zero, and last until this thread makes the next.
class FilterSums {
 public:
  FilterSums(const Conv& conv, bool with_bias);

  /// Threads that share the pixels each add to a part of their own. If there is only one, they share its panels.
  [[nodiscard]] int64_t parts() const { return parts_; }
  [[nodiscard]] bool has_bias() const { return has_bias_; }
  [[nodiscard]] float* panel(int64_t part, int64_t index) const {
    return data_ + (part * panels_.size() + index) * panel_size_;
  }

  void clear() const;
  void write(float* dw, float* dbias) const;

 private:
  FilterPanels panels_;
  int64_t panel_size_, parts_ = 1;
  bool has_bias_;
  float* data_;
};

}  // namespace backflow::kernels
