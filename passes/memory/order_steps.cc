// Changes the order of the top block, where that lowers its peak. With x and y large:
//
//   x = f(a)                          x = f(a)
//   y = Broadcast(b)                  m = ReduceMean(x)
//   z = g(a)                  =>      z = g(a)
//   r = h(y, z)                       y = Broadcast(b)
//   m = ReduceMean(x)                 r = h(y, z)
//
// Only nodes that cannot fail move, so a run has the same first error. None moves behind an update.
#include <algorithm>

#include "ops/primitives.h"
#include "passes/memory/lifetimes.h"
#include "passes/memory/memory_passes.h"

namespace backflow {
namespace {

class StepOrderer {
 public:
  StepOrderer(const Graph& graph, const Types& types, const Lifetimes& lifetimes)
      : nodes_(graph.top().nodes),
        types_(types),
        lifetimes_(lifetimes),
        makers_(graph.value_count(), -1),
        reads_done_(graph.value_count()),
        states_(nodes_.size(), State::kAhead) {
    for (int position = 0; position < std::ssize(nodes_); ++position) {
      for (const Value output : nodes_[position]->outputs) makers_[output->id] = position;
    }
  }

  std::vector<Node*> run() {
    std::vector<int> waiting;
    const auto place_waiting = [&] {
      for (const int position : std::exchange(waiting, {})) place(position);
    };
    for (int position = 0; position < std::ssize(nodes_); ++position) {
      if (states_[position] == State::kPlaced) continue;
      if (nodes_[position]->primitive->has(kUpdate)) place_waiting();
      if (should_wait(position)) {
        states_[position] = State::kWaiting;
        waiting.push_back(position);
      } else {
        place(position);
        free_what_can_be();
      }
    }
    place_waiting();
    return std::move(order_);
  }

 private:
  enum class State : uint8_t { kAhead, kWaiting, kPlaced };

  bool is_view(int position) const { return lifetimes_.is_view(*nodes_[position]); }
  State state_of(Value value) const { return makers_[value->id] < 0 ? State::kPlaced : states_[makers_[value->id]]; }

  int64_t bytes_made(int position) const {
    int64_t bytes = 0;
    for (const Value output : nodes_[position]->outputs) bytes += lifetimes_[output].bytes;
    return bytes;
  }

  // The memories that the node reads, each once.
  std::vector<Value> sources_read(int position) const {
    std::vector<Value> sources;
    for (const Value value : lifetimes_.read_at(position).subspan(is_view(position) ? 1 : 0))
      sources.push_back(lifetimes_.source(value));
    std::ranges::sort(sources, {}, [](Value value) { return value->id; });
    sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    return sources;
  }

  bool has_one_read_left(Value source) const {
    return reads_done_[source->id] + 1 == std::ssize(lifetimes_[source].reads);
  }

  bool should_wait(int position) const {
    const Node& node = *nodes_[position];
    if (is_view(position)) return state_of(node.inputs[0]) == State::kWaiting;
    if (bytes_made(position) < kLargeTensorBytes || !is_movable(node, types_)) return false;
    int64_t kept = 0;
    for (const Value source : sources_read(position)) kept += lifetimes_[source].bytes;
    // Behind another that waits, it would hold that one's inputs too.
    const auto waits = [&](Value input) { return state_of(input) == State::kWaiting; };
    return kept <= bytes_made(position) / 2 && std::ranges::none_of(node.inputs, waits);
  }

  bool is_ready(Value value) const {
    while (state_of(value) != State::kPlaced) {
      const Node& maker = *value->node;
      if (maker.is(kConstant)) return true;
      const auto is_there = [&](Value x) { return state_of(x) == State::kPlaced || x.made_by(kConstant) != nullptr; };
      if (!lifetimes_.is_view(maker) || !std::all_of(maker.inputs.begin() + 1, maker.inputs.end(), is_there))
        return false;
      value = maker.inputs[0];
    }
    return true;
  }

  bool should_run_now(int position) const {
    if (position == std::ssize(nodes_) || states_[position] == State::kPlaced || is_view(position)) return false;
    const Node& node = *nodes_[position];
    if (!is_movable(node, types_) || !std::ranges::all_of(node.inputs, [&](Value x) { return is_ready(x); }))
      return false;
    int64_t freed = 0;
    for (const Value source : sources_read(position)) freed += has_one_read_left(source) ? lifetimes_[source].bytes : 0;
    return freed >= bytes_made(position) + kLargeTensorBytes;
  }

  void free_what_can_be() {
    while (!candidates_.empty()) {
      const int position = candidates_.back();
      candidates_.pop_back();
      if (should_run_now(position)) place(position);
    }
  }

  // With what it waits for, which is views of at most one other node.
  void place(int position) {
    if (std::exchange(states_[position], State::kPlaced) == State::kPlaced) return;
    for (const Value value : lifetimes_.read_at(position)) {
      if (makers_[value->id] >= 0) place(makers_[value->id]);
    }
    order_.push_back(nodes_[position]);
    const auto note_readers = [&](Value value) {
      const std::vector<int>& reads = lifetimes_[value].reads;
      if (lifetimes_[value].bytes > 0) candidates_.insert(candidates_.end(), reads.rbegin(), reads.rend());
    };
    for (const Value source : sources_read(position)) {
      ++reads_done_[source->id];
      if (has_one_read_left(source)) note_readers(source);
    }
    if (!is_view(position)) std::ranges::for_each(nodes_[position]->outputs, note_readers);
  }

  const std::span<Node* const> nodes_;
  const Types& types_;
  const Lifetimes& lifetimes_;
  std::vector<int> makers_;      // by value: a position, or -1
  std::vector<int> reads_done_;  // by value
  std::vector<State> states_;    // by position
  std::vector<int> candidates_;  // positions of nodes that may have come to free something
  std::vector<Node*> order_;
};

}  // namespace

void order_steps(Graph& graph, const Types& types) {
  if (!makes_much(graph, types)) return;
  const Lifetimes lifetimes(graph, types);
  const int64_t peak = std::ranges::max(lifetimes.held(true));
  if (peak < kLargeRunBytes) return;
  auto& nodes = graph.top().nodes;
  const std::vector<Node*> old(nodes.begin(), nodes.end()), order = StepOrderer(graph, types, lifetimes).run();
  nodes.assign(order.begin(), order.end());
  // The old order is the one whose neighbours share the cache, so a small gain is not worth it.
  if (std::ranges::max(Lifetimes(graph, types).held(true)) > peak - peak / 32) nodes.assign(old.begin(), old.end());
}

}  // namespace backflow
