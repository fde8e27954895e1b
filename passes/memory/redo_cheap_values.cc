// A value that a few cheap nodes give from what is kept anyway is not kept through the peak of a run, but made again:
//
//   s = Sigmoid(x)                     y = x * Sigmoid(x)
//   y = x * s                          ...
//   ...                         =>     s = Sigmoid(x)
//   dw = MatMul(y, g)                  y = x * s
//   dx = f(dy, x, s)                   dx = f(dy, x, s)
//                                      dw = MatMul(y, g)
//
// The elementwise readers of a copy move up to it, so that they become one chain. That costs about as much as the
// writing and the reading of the value would have. The copies give the same bits.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ops/layer_norm.h"
#include "ops/primitives.h"
#include "passes/memory/lifetimes.h"
#include "passes/memory/memory_passes.h"
#include "passes/passes.h"

namespace backflow {
namespace {

constexpr int kMostRedoneNodes = 16;  // for one value
constexpr int kMostMovedNodes = 64;   // for one reader

// Whether it takes no longer than a pass over memory.
bool is_quick(const Node& node, const Types& types) {
  static constexpr std::array kQuick{&kNeg,      &kAbs,   &kAffine, &kAdd,       &kSub,       &kMul,      &kDiv,
                                     &kMax,      &kMin,   &kSqrt,   &kExp,       &kErf,       &kRelu,     &kTanh,
                                     &kSigmoid,  &kEqual, &kLess,   &kLessEqual, &kNot,       &kAnd,      &kOr,
                                     &kSaturate, &kCast,  &kSelect, &kNormalCdf, &kBroadcast, &kLayerNorm};
  const std::optional<double> exponent = node.is(kPow) ? types.number(node.inputs[1]) : std::nullopt;
  const bool is_small_power = exponent == 2 || exponent == 3;
  return (is_small_power || std::ranges::count(kQuick, node.primitive) > 0) && is_movable(node, types);
}

class Redoer {
 public:
  Redoer(Graph& graph, Types& types)
      : graph_(graph), types_(types), lifetimes_(graph, types), is_redone_(graph.value_count()) {}

  // Returns the elementwise copies.
  std::unordered_set<const Node*> run() {
    // Gradients pile up until the end, whatever is redone.
    const std::vector<int64_t> held = lifetimes_.held(false);
    const auto peak = std::ranges::max_element(held);
    if (*peak < kLargeRunBytes) return {};
    turn_ = static_cast<int>(peak - held.begin());
    Block& top = graph_.top();
    const std::vector<Node*> old(top.nodes.begin(), top.nodes.end());
    const auto first_update = std::ranges::find_if(old, [](const Node* node) { return node->primitive->has(kUpdate); });
    end_ = static_cast<int>(first_update - old.begin());
    for (int position = 0; position < turn_; ++position) {
      if (!old[position]->outputs.empty()) consider(old[position]->output());
    }

    top.nodes.resize(turn_ + 1);
    for (Node* node : std::span(old).subspan(turn_ + 1)) {
      const Graph::Appending appending(top, *node);
      // A view is copied for its readers, when they need it.
      for (Value& input : std::span(node->inputs).subspan(lifetimes_.is_view(*node) ? 1 : 0)) input = redone(input);
      top.nodes.push_back(node);
    }
    return std::move(new_links_);
  }

 private:
  // What it takes to make a value again.
  struct Recipe {
    int64_t result_bytes;
    std::vector<Value> steps;
    std::vector<Value> ingredients;
    int64_t bytes_read = 0;
    int64_t bytes_kept = 0;   // only for this
    bool reads_work = false;  // Else it depends only on arguments, and may well be made once for all runs.
  };

  bool is_kept(Value value) const {
    const Lifetimes::Memory& memory = lifetimes_[value];
    return !memory.reads.empty() && memory.reads.back() > turn_ && !is_redone_[value->id];
  }

  void consider(Value value) {
    const Lifetimes::Memory& memory = lifetimes_[value];
    if (lifetimes_.source(value) != value || memory.bytes < kLargeTensorBytes || !is_kept(value)) return;
    // Nothing is made among the updates, which must not run out of memory.
    if (memory.is_captured || memory.reads.back() >= end_) return;
    Recipe recipe{.result_bytes = memory.bytes};
    if (!add_step(value, recipe) || !recipe.reads_work) return;
    if (recipe.bytes_read > memory.bytes * 9 / 4 || recipe.bytes_kept > memory.bytes / 2) return;
    for (const Value step : recipe.steps) is_redone_[step->id] = true;
  }

  bool add_step(Value value, Recipe& recipe) const {
    if (std::ssize(recipe.steps) == kMostRedoneNodes || !is_quick(*value->node, types_)) return false;
    recipe.steps.push_back(value);
    return std::ranges::all_of(value->node->inputs, [&](Value input) { return add_input(input, recipe); });
  }

  bool add_input(Value input, Recipe& recipe) const {
    const Value value = lifetimes_.source(input);
    if (std::ranges::count(recipe.steps, value) + std::ranges::count(recipe.ingredients, value) > 0) return true;
    const int64_t own_bytes = lifetimes_[value].bytes;
    const bool is_at_hand = own_bytes == 0 || is_kept(value);
    if (is_redone_[value->id] || (!is_at_hand && own_bytes > recipe.result_bytes / 2)) return add_step(value, recipe);
    recipe.ingredients.push_back(value);
    recipe.bytes_read += bytes_of(types_[value]);
    recipe.bytes_kept += is_at_hand ? 0 : own_bytes;
    recipe.reads_work |= own_bytes > 0;
    return true;
  }

  Value redone(Value value) {
    if (!is_redone_[lifetimes_.source(value)->id]) return value;
    if (const auto found = copies_.find(value->id); found != copies_.end()) return found->second;
    const Node& node = *value->node;
    std::vector<Value> inputs;
    for (const Value input : node.inputs) inputs.push_back(redone(input));
    const Node& copy = graph_.add(*node.primitive, inputs, node.arguments, node.outputs.size());
    types_.infer(copy);
    if (copy.primitive->runs_on_tiles()) new_links_.insert(&copy);
    return copies_[value->id] = copy.outputs[value->index];
  }

  Graph& graph_;
  Types& types_;
  const Lifetimes lifetimes_;
  int turn_ = 0;                 // the position of the peak
  int end_ = 0;                  // that of the first update
  std::vector<bool> is_redone_;  // by value
  std::unordered_map<int, Value> copies_;
  std::unordered_set<const Node*> new_links_;
};

// Moves the elementwise nodes that follow from a copy up to it, with the cheap nodes that they need.
class ChainGatherer {
 public:
  ChainGatherer(Graph& graph, const Types& types)
      : top_(graph.top()), types_(types), is_placed_(graph.value_count()), readers_(graph.value_count()) {}

  void run(const std::unordered_set<const Node*>& copies) {
    const std::vector<Node*> old(top_.nodes.begin(), top_.nodes.end());
    top_.nodes.clear();
    for (Node* node : old) {
      if (!is_link(*node)) continue;
      for (const Value input : node->inputs) readers_[input->id].push_back(node);
    }
    for (Node* node : old) {
      if (is_placed(node)) continue;
      place(*node);
      if (copies.contains(node)) follow(*node);
    }
  }

 private:
  bool is_link(const Node& node) const { return node.primitive->runs_on_tiles() && is_movable(node, types_); }
  bool is_placed(const Node* node) const { return node == nullptr || is_placed_[node->output()->id]; }

  bool can_move_up(const Node& node, int& budget) const {
    const bool is_light =
        is_link(node) || node.is(kConstant) || (node.primitive->has(kView) && is_movable(node, types_));
    if (!is_light || budget == 0) return false;
    --budget;
    return std::ranges::all_of(
        node.inputs, [&](Value input) { return is_placed(input->node) || can_move_up(*input->node, budget); });
  }

  void place(Node& node) {
    for (const Value input : node.inputs) {
      if (!is_placed(input->node)) place(*input->node);
    }
    top_.nodes.push_back(&node);
    is_placed_[node.output()->id] = true;
  }

  void follow(const Node& copy) {
    for (std::vector<const Node*> pending{&copy}; !pending.empty();) {
      const Value value = pending.back()->output();
      pending.pop_back();
      for (Node* reader : readers_[value->id]) {
        int budget = kMostMovedNodes;
        if (is_placed(reader) || !can_move_up(*reader, budget)) continue;
        const size_t first = top_.nodes.size();
        place(*reader);
        pending.insert(pending.end(), top_.nodes.begin() + std::ptrdiff_t(first), top_.nodes.end());
        // Only a chain's own values lead on.
        std::erase_if(pending, [&](const Node* node) {
          return !is_link(*node) || types_[node->output()].shape != types_[copy.output()].shape;
        });
      }
    }
  }

  Block& top_;
  const Types& types_;
  std::vector<bool> is_placed_;              // by the first output of a node
  std::vector<std::vector<Node*>> readers_;  // by value: those that are elementwise
};

}  // namespace

void redo_cheap_values(Graph& graph, Types& types) {
  if (!makes_much(graph, types)) return;
  const int values_before = graph.value_count();
  const std::unordered_set<const Node*> copies = Redoer(graph, types).run();
  if (graph.value_count() == values_before) return;
  remove_dead_code(graph);
  types.infer_all();
  ChainGatherer(graph, types).run(copies);
}

}  // namespace backflow
