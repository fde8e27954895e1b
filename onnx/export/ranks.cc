#include "onnx/export/ranks.h"

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "graph/clone.h"
#include "onnx/export/prepare.h"
#include "onnx/export/refusals.h"
#include "ops/primitives.h"
#include "ops/regions.h"
#include "ops/shorthand.h"
#include "passes/rewriter.h"

namespace backflow::onnx_export {
namespace {

// A Squeeze without axes becomes an If for each free one. Their first branches keep the axis, which is the likelier.
bool spell_out_squeeze(Rewriter& edit, const Node& node) {
  if (!node.is(kSqueeze) || node.inputs.size() != 1) return false;
  const Type given = edit.type(node.inputs[0]);
  if (!given.is_tensor() || given.is_static()) return false;
  Graph& graph = edit.graph;
  Value x = node.inputs[0];
  for (int axis = given.shape.rank() - 1; axis >= 0; --axis) {
    const auto squeezed = [&] { return emit(kSqueeze, {x, integers(graph, {axis})}); };
    if (given.shape[axis] == 1) x = squeezed();
    if (given.shape[axis] != kUnknownDim) continue;
    const Value size = emit(kGather, {shape_of(node.inputs[0]), integers(graph, {axis})});
    const Value is_kept = emit(kNot, {emit(kEqual, {size, integers(graph, {1})})});
    x = add_if(is_kept, [&](bool keeps) { return std::vector{keeps ? x : squeezed()}; })[0];
    x->name = node.output()->name;
    edit.types.assume(x, Type::any());
  }
  return edit.replace(node, x);
}

bool hangs_on_sizes_alone(Value condition, const Types& types) {
  std::vector<Value> pending{condition};
  std::unordered_set<int> seen;
  while (!pending.empty()) {
    const Node* node = pending.back()->node;
    pending.pop_back();
    if (node == nullptr || !node->regions.empty()) return false;
    if (node->is(kShape)) continue;
    for (const Value input : node->inputs) {
      if (types.constant(input) == nullptr && seen.insert(input->id).second) pending.push_back(input);
    }
  }
  return true;
}

// In a loop, the unknown rank may come round to the If's own input. Then only the Squeeze gives it away.
bool differs_in_rank(const Node& branching, size_t output, const Types& types) {
  if (types[branching.outputs[output]].kind != Type::Kind::kAny) return false;
  const Value a = branching.regions[0]->results[output];
  const Value b = branching.regions[1]->results[output];
  if (types[a].is_tensor() && types[b].is_tensor()) return types[a].shape.rank() != types[b].shape.rank();
  return (a.made_by(kSqueeze) == nullptr) != (b.made_by(kSqueeze) == nullptr);
}

// The output of the first If on sizes whose branches differ in rank, or null.
Value first_unsettled(const Block& block, const Types& types) {
  for (const Node* node : block.nodes) {
    for (const Block* region : node->regions) {
      if (const Value inner = first_unsettled(*region, types)) return inner;
    }
    if (!node->is(kIf)) continue;
    for (const Value output : node->outputs) {
      if (differs_in_rank(*node, output->index, types) && hangs_on_sizes_alone(node->inputs[0], types)) return output;
    }
  }
  return {};
}

// The backward pass branches on the same condition, which it may have from a tape.
void keep_side(Graph& graph, Types& types, Value unsettled, bool side) {
  const Value condition = unsettled->node->inputs[0];
  const Arguments check{{"expected", side}, {"blob", std::string(unsettled->name)}};
  Rewriter::run(graph, types, [&](Rewriter& edit, Node& node) {
    if (node.is(kPush) && std::ranges::count(node.inputs, condition) > 0) {
      std::ranges::replace(node.inputs, condition, constant(graph, Tensor::scalar(side)));
    }
    if (!node.is(kIf) || node.inputs[0] != condition) return false;
    const Block& taken = *node.regions[side ? 0 : 1];
    for (Node* inner : taken.nodes) append_node(graph.current_block(), *inner);
    for (const Value output : node.outputs) {
      const Value result = taken.results[output->index];
      const bool is_checked = output == unsettled || (edit.type(result).is_tensor() && !edit.type(result).value);
      edit.replace(output, is_checked ? emit(kAssume, {result, condition}, check) : result);
    }
    return true;
  });
}

// A tape or a carry would have to hold values of both ranks.
bool can_copy_rest(const Node& branching, const Types& types) {
  const Block& block = *branching.output()->block;
  for (const Block* around = &block; around->owner != nullptr; around = around->owner->output()->block) {
    if (around->owner->is(kLoop)) return false;
  }
  return block.nodes.back() != &branching &&
         std::ranges::none_of(block.results, [&](Value result) { return is_tape(types[result]); });
}

void copy_rest_into_branches(Graph& graph, const Node& branching) {
  Block& block = *branching.output()->block;
  const auto first = std::ranges::find(block.nodes, &branching);
  const std::vector<Node*> rest(first, block.nodes.end());
  block.nodes.erase(first, block.nodes.end());

  const Graph::Appending appending(block, branching);
  const Value condition = branching.inputs[0];
  const ValueList whole = add_if(condition, [&](bool side) {
    Cloner cloner(graph, Cloner::Serving::kOriginal);
    cloner.map(condition, constant(graph, Tensor::scalar(side)));
    cloner.clone(rest);
    std::vector<Value> results;
    for (const Value result : block.results) results.push_back(cloner[result]);
    return results;
  });
  for (const Value output : whole) output->name = std::exchange(block.results[output->index], output)->name;
}

int count_type_errors(const Graph& graph, const Types& types) {
  int count = 0;
  for_each_node(graph.top(), [&](const Node& node) { count += type_error(node, types).empty() ? 0 : 1; });
  return count;
}

}  // namespace

constinit const Primitive kAssume{
    .name = "Assume",
    .inputs = 2,
    .infer = [](Inference& node) { node.set(node.dtype(0), node.shape(0)); },
    .reference = [](Evaluation& node) { node.set(node.input(0)); },
};

// What becomes of the graph with one branch.
struct RankSettler::Trial {
  int type_errors;
  bool is_as_declared;
};

RankSettler::Trial RankSettler::try_side(const Graph& graph, bool side) const {
  Graph copy(graph);
  Types types(copy, arguments_);
  keep_side(copy, types, first_unsettled(copy.top(), types), side);
  prepare_again(copy, types);
  const auto has_rank = [&](Value result, std::optional<int> rank) {
    return !rank || !types[result].is_tensor() || types[result].shape.rank() == *rank;
  };
  return {count_type_errors(copy, types), std::ranges::equal(copy.top().results, declared_, has_rank)};
}

bool RankSettler::regrets_copies(const Graph& graph, const Types& types) const {
  return copies_ > 0 && count_type_errors(graph, types) > 0;
}

bool RankSettler::settle_next(Graph& graph, Types& types) {
  const int values_before = graph.value_count();
  Rewriter::run(graph, types, spell_out_squeeze);
  if (graph.value_count() > values_before) prepare_again(graph, types);
  types.infer_all();
  const Value unsettled = first_unsettled(graph.top(), types);
  if (!unsettled) return graph.value_count() > values_before;

  const Trial if_true = try_side(graph, true);
  const Trial if_false = try_side(graph, false);
  const auto serves = [](const Trial& trial) { return trial.type_errors == 0 && trial.is_as_declared; };
  if (serves(if_true) && serves(if_false) && copies_ < most_copies_ && can_copy_rest(*unsettled->node, types)) {
    ++copies_;
    copy_rest_into_branches(graph, *unsettled->node);
  } else {
    const Types of_examples(graph, examples_);
    const Tensor* seen = of_examples.constant(unsettled->node->inputs[0]);
    const auto merit = [&](const Trial& trial, bool side) {
      return std::tuple(-trial.type_errors, seen != nullptr && *seen == Tensor::full(DType::kBool, seen->shape(), side),
                        trial.is_as_declared);
    };
    keep_side(graph, types, unsettled, merit(if_true, true) >= merit(if_false, false));
  }
  prepare_again(graph, types);
  return true;
}

}  // namespace backflow::onnx_export
