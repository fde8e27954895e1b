#include "gradient/sweep.h"

#include <algorithm>

#include "controlflow/faults.h"
#include "controlflow/regions.h"
#include "gradient/activity.h"
#include "ops/primitives.h"

namespace backflow {
namespace {

using Role = BackwardPass::Role;

// Grows on demand, since the sweep keeps making values.
template <class T>
T& entry(std::vector<T>& table, Value value) {
  if (value->id >= std::ssize(table)) table.resize(value->id + value->id / 2 + 1);
  return table[value->id];
}

class Sweep {
 public:
  Sweep(Graph& graph, std::vector<uint8_t> active)
      : graph_(graph),
        pass_{.forward_block_count = graph.block_count()},
        active_(std::move(active)),
        newest_(graph.value_count(), -1),
        frame_of_(graph.block_count()) {}

  BackwardPass run(ValueList losses, ValueList seeds, ValueList sources) {
    pass_.block = &graph_.add_block();
    Frame top{.forward = &graph_.top(), .backward = pass_.block};
    frame_ = &top;
    const Graph::Appending appending(*pass_.block, nullptr);
    for (size_t i = 0; i < losses.size(); ++i) {
      const Value seed = seeds[i] ? seeds[i] : broadcast(scalar_like(losses[i], 1), shape_of(losses[i]));
      contribute(losses[i], emit(kSeed, {seed, losses[i]}));
    }
    sweep_nodes();
    for (const Value source : sources) {
      pass_.block->results.push_back(emit(kGradientOf, {or_absent(take_gradient(source)), source}));
    }
    pass_.roles.resize(graph_.value_count());
    return std::move(pass_);
  }

 private:
  // The backward block that is being built for a forward block.
  struct Frame {
    Block* forward;
    Block* backward;
    Node* pop = nullptr;  // of the values that the forward block recorded
    std::vector<Value> recorded;
    std::vector<Value> captured;  // values of enclosing blocks that got a contribution here
  };
  // The contributions to one value form a list, with those of the innermost frame first.
  struct Contribution {
    Value gradient;
    const Block* block;
    int next;
  };
  // What is left of a frame that is done.
  struct Reversed {
    Node* pop;
    std::vector<Value> recorded;
    std::vector<Value> of_arguments;                   // null where there is no gradient
    std::vector<std::pair<Value, Value>> of_captured;  // a value and its gradient
  };

  bool is_forward(Value value) const { return value->block->id < pass_.forward_block_count; }
  bool is_active(Value value) const { return value->id < std::ssize(active_) && active_[value->id] != 0; }
  Value or_absent(Value gradient) { return gradient ? gradient : graph_.add(kAbsent, {}).output(); }

  void describe(Value value, Role role) {
    Role& present = entry(pass_.roles, value);
    if (present.kind == Role::kNone && !role.of->name.empty()) present = role;
  }

  bool has_contribution(Value value) const {
    if (!is_active(value)) return false;
    const int newest = newest_[value->id];
    return newest >= 0 && contributions_[newest].block == frame_->backward;
  }

  void contribute(Value value, Value gradient) {
    if (!is_active(value)) return;
    if (value->block != frame_->forward && !has_contribution(value)) frame_->captured.push_back(value);
    contributions_.push_back({gradient, frame_->backward, newest_[value->id]});
    newest_[value->id] = static_cast<int>(contributions_.size()) - 1;
  }

  // The sum of the present frame's contributions, or null.
  Value take_gradient(Value value) {
    parts_.clear();
    while (has_contribution(value)) {
      const Contribution& newest = contributions_[newest_[value->id]];
      parts_.push_back(newest.gradient);
      newest_[value->id] = newest.next;
    }
    if (parts_.empty()) return {};
    std::reverse(parts_.begin(), parts_.end());
    Value total = parts_[0];
    if (parts_.size() > 1) {
      for (int i = 0; i < std::ssize(parts_); ++i) describe(parts_[i], {Role::kPart, i, value});
      total = emit(kSum, ValueList(parts_));
    }
    describe(total, {Role::kGradient, 0, value});
    return total;
  }

  // A forward value as the backward pass can read it. It is recorded by the block that defines it, so a value that a
  // loop only captures is never put on that loop's tape.
  Value restore(Value value) {
    if (!is_forward(value) || value->block == &graph_.top()) return value;
    if (const Node* node = value.made_by(kConstant)) return constant(graph_, node->args().tensor("value"));
    if (!entry(restored_, value)) {
      Frame& frame = *frame_of_[value->block->id];
      frame.recorded.push_back(value);
      restored_[value->id] = graph_.add_output(*frame.pop, *frame.backward);
      describe(restored_[value->id], {Role::kCopy, 0, value});
    }
    return restored_[value->id];
  }

  // Goes over the nodes that a rule made, which read forward values as if they were at hand.
  void restore_inputs(size_t first_new) {
    auto& nodes = frame_->backward->nodes;
    made_.assign(nodes.begin() + first_new, nodes.end());
    nodes.resize(first_new);
    for (Node* node : made_) {
      if (node->primitive->has(kMeasures) && node->inputs[0]->block == frame_->forward && frame_->pop != nullptr) {
        // Measuring in the forward pass saves recording the tensor.
        node->output()->block = frame_->forward;
        if (node->is(kShape)) {
          Value& first = entry(shapes_, node->inputs[0]);
          if (!first) first = node->output();
          const Value shape = restore(first);
          entry(restored_, node->output()) = shape;
        }
        continue;
      }
      for (Value& input : node->inputs) input = restore(input);
      nodes.push_back(node);
    }
  }

  void sweep_nodes() {
    // By index, because tapes are added to the forward block on the way.
    for (size_t i = frame_->forward->nodes.size(); i-- > 0;) {
      const Node& node = *frame_->forward->nodes[i];
      if (std::none_of(node.outputs.begin(), node.outputs.end(), [&](Value v) { return has_contribution(v); }))
        continue;
      const Graph::Appending appending(*frame_->backward, node);
      gradients_.clear();
      for (const Value output : node.outputs) gradients_.push_back(take_gradient(output));
      if (node.is(kIf)) {
        reverse_if(node, std::move(gradients_));
      } else if (node.is(kLoop)) {
        reverse_loop(node, std::move(gradients_));
      } else {
        apply_rule(node);
      }
    }
  }

  void apply_rule(const Node& node) {
    wanted_.clear();
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      wanted_.push_back(node.primitive->differentiates(i) && is_active(node.inputs[i]) ? 1 : 0);
    }
    given_.assign(node.inputs.size(), Value());
    const size_t first_new = frame_->backward->nodes.size();
    Backward back(node, gradients_, wanted_, given_);
    at_operator(*node.origin, [&] { node.primitive->gradient(back); });
    restore_inputs(first_new);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (wanted_[i] != 0 && given_[i]) contribute(node.inputs[i], given_[i]);
    }
  }

  // Fills `backward` with the reverse of `forward`, whose last results have these gradients. The block starts with a
  // Pop that has no input yet.
  Reversed reverse_region(Block& forward, Block& backward, std::span<const Value> gradients) {
    const Graph::Appending appending(backward, *forward.owner);
    Frame frame{.forward = &forward, .backward = &backward, .pop = &graph_.add(kPop, {})};
    Frame* const outer = std::exchange(frame_, &frame);
    frame_of_[forward.id] = &frame;
    const size_t skipped = forward.results.size() - gradients.size();
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i]) contribute(forward.results[skipped + i], gradients[i]);
    }
    sweep_nodes();
    Reversed reversed{frame.pop, std::move(frame.recorded)};
    for (const Value argument : forward.arguments) reversed.of_arguments.push_back(take_gradient(argument));
    for (const Value value : frame.captured) reversed.of_captured.emplace_back(value, take_gradient(value));
    frame_ = outer;
    return reversed;
  }

  // Has the forward region keep a tape, and returns it as the present frame can read it.
  Value record(const Block& region, std::vector<Value> fields) {
    Value tape;
    {
      const Graph::Appending appending(*frame_->forward, *region.owner);
      tape = graph_.add(kNewTape, {}).output();
    }
    pass_.recordings.push_back({&region, tape, std::move(fields)});
    return restore(tape);
  }

  static void drop_pop(Block& block) { block.nodes.erase(block.nodes.begin()); }

  // Every value that got a gradient in either region, with what each region gave it.
  std::vector<std::pair<Value, std::array<Value, 2>>> merge_captured(const std::array<Reversed, 2>& regions) {
    std::vector<std::pair<Value, std::array<Value, 2>>> merged;
    for (size_t side = 0; side < 2; ++side) {
      for (const auto& [value, gradient] : regions[side].of_captured) {
        int& place = entry(merge_place_, value);
        if (place >= std::ssize(merged) || merged[place].first != value) {
          place = static_cast<int>(merged.size());
          merged.push_back({value, {}});
        }
        merged[place].second[side] = gradient;
      }
    }
    return merged;
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the regions reuse the caller's vector.
  void reverse_if(const Node& forward, std::vector<Value> gradients) {
    Node& node = graph_.add(kIf, {restore(forward.inputs[0])}, {}, 0);
    std::array<Reversed, 2> branches;
    for (size_t side = 0; side < 2; ++side) {
      Block& block = graph_.add_region(node);
      Reversed& branch = branches[side] = reverse_region(*forward.regions[side], block, gradients);
      if (branch.recorded.empty()) {
        drop_pop(block);
      } else {
        branch.pop->inputs.push_back(record(*forward.regions[side], std::move(branch.recorded)));
      }
    }
    for (const auto& [value, from] : merge_captured(branches)) {
      for (size_t side = 0; side < 2; ++side) {
        const Graph::Appending appending(*node.regions[side], forward);
        node.regions[side]->results.push_back(or_absent(from[side]));
      }
      contribute(value, graph_.add_output(node, *frame_->backward));
    }
  }

  // The backward loop carries the gradients of the forward carries, the tapes, and a running sum for each captured
  // value. It ends when the body's tape does.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the regions reuse the caller's vector.
  void reverse_loop(const Node& forward, std::vector<Value> gradients) {
    std::vector<size_t> carries;
    std::vector<Value> initial;
    for (size_t i = 0; i < forward.inputs.size(); ++i) {
      if (!is_active(head_of(forward).results[i + 1]) && !is_active(head_of(forward).arguments[i])) continue;
      carries.push_back(i);
      initial.push_back(or_absent(gradients[i]));
    }
    const Value nothing_yet = or_absent({});
    Node& node = graph_.add(kLoop, ValueList(initial), {}, initial.size());

    std::array<Reversed, 2> regions;
    for (size_t side = 0; side < 2; ++side) {
      Block& block = graph_.add_region(node);
      std::fill(gradients.begin(), gradients.end(), Value());
      for (const size_t i : carries) gradients[i] = graph_.add_argument(block);
      regions[side] = reverse_region(*forward.regions[side], block, gradients);
      const Graph::Appending appending(block, forward);
      if (side == 0) block.results.emplace_back();
      for (const size_t i : carries) block.results.push_back(or_absent(regions[side].of_arguments[i]));
    }
    for (size_t k = 0; k < carries.size(); ++k) contribute(forward.inputs[carries[k]], node.outputs[k]);

    // `update(side, argument)` gives each region's result.
    const auto add_carry = [&](Value first, const auto& update) {
      node.inputs.push_back(first);
      for (size_t side = 0; side < 2; ++side) {
        Block& block = *node.regions[side];
        const Graph::Appending appending(block, forward);
        const Value result = update(side, graph_.add_argument(block));
        block.results.push_back(result);
      }
      return graph_.add_output(node, *frame_->backward);
    };
    if (regions[0].recorded.empty()) drop_pop(head_of(node));
    for (size_t owner = regions[0].recorded.empty() ? 1 : 0; owner < 2; ++owner) {
      add_carry(record(*forward.regions[owner], std::move(regions[owner].recorded)), [&](size_t side, Value tape) {
        if (side == 0 && owner == 1) head_of(node).results[0] = emit(kNotEmpty, {tape});
        if (side != owner) return tape;
        regions[owner].pop->inputs.push_back(tape);
        return regions[owner].pop->output();
      });
    }
    for (const auto& captured : merge_captured(regions)) {
      const std::array<Value, 2>& from = captured.second;
      const auto accumulate = [&](size_t side, Value sum) { return from[side] ? emit(kSum, {sum, from[side]}) : sum; };
      contribute(captured.first, add_carry(nothing_yet, accumulate));
    }
  }

  Graph& graph_;
  BackwardPass pass_;
  const std::vector<uint8_t> active_;
  std::vector<int> newest_;  // by value: its first entry in `contributions_`
  std::vector<Contribution> contributions_;
  std::vector<Frame*> frame_of_;  // by forward block
  Frame* frame_ = nullptr;
  std::vector<Value> restored_;
  std::vector<Value> shapes_;
  std::vector<int> merge_place_;

  // Scratch space.
  std::vector<Value> parts_, gradients_, given_;
  std::vector<uint8_t> wanted_;
  std::vector<Node*> made_;
};

}  // namespace

BackwardPass sweep_backward(Graph& graph, ValueList losses, ValueList seeds, ValueList sources) {
  return Sweep(graph, find_active(graph, sources, losses)).run(losses, seeds, sources);
}

}  // namespace backflow
