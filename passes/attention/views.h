// The tensors in which a value's elements can also be found, before it or after it.
#pragma once

#include <vector>

#include "passes/attention/layout.h"
#include "passes/attention/readers.h"
#include "passes/types.h"

namespace backflow::attention {

/// Whether the node has static types, and nothing but its first input can make its result absent.
bool only_follows_first(const Types& types, const Node& node);

struct View {
  bool operator==(const View&) const = default;

  Value base;
  Layout layout;  ///< Of the value, in `base`.
  double scale = 1;
  bool is_summed = false;  ///< Several elements add up to one of `base`.
  size_t pieces = 1;       ///< So many values, side by side, fill `base`.
};

/// Changes each view, and drops those for which `change` gives no layout.
template <class Change>
void change_layouts(std::vector<View>& views, const Change& change) {
  std::vector<View> kept;
  for (View& view : views) {
    if (const std::optional<Layout> layout = change(view)) {
      view.layout = *layout;
      kept.push_back(view);
    }
  }
  views = std::move(kept);
}

/// The value is `scale` times elements of each. The furthest comes first, and the value itself last.
std::vector<View> sources_of(const Types& types, Value value);

/// Each is made of `scale` times the value, which goes nowhere else. They come in the same order.
std::vector<View> destinations_of(const Types& types, const Readers& readers, Value value);

}  // namespace backflow::attention
