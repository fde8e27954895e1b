// The tensors in which a value's elements can also be found, before it or after it.
#pragma once

#include <vector>

#include "passes/attention/layout.h"
#include "passes/types.h"

namespace backflow::attention {

/// The nodes that read each value, as the graph was when this was made.
class Readers {
 public:
  explicit Readers(const Graph& graph);

  /// Null stands for a block that yields the value.
  const std::vector<const Node*>& of(Value value) const { return readers_[value->id]; }
  /// Whether `a` comes before `b` in the same block.
  bool precedes(const Node& a, const Node& b) const;

 private:
  void visit(const Block& block);

  std::vector<std::vector<const Node*>> readers_;
  std::vector<int> places_;  // by the first output
};

/// Whether the node has static types, and nothing but its first input can make its result absent.
bool only_follows_first(const Types& types, const Node& node);

struct View {
  bool operator==(const View&) const = default;

  Value base;
  Layout layout;  ///< Of the value, in `base`.
  double scale = 1;
  bool is_summed = false;      ///< Several elements add up to one of `base`.
  const Node* join = nullptr;  ///< The Concat on the way, whose other inputs fill the rest of `base`.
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
