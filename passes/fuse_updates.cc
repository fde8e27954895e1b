#include <algorithm>

#include "controlflow/regions.h"
#include "ops/bags.h"
#include "ops/updates.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "passes/sparse_steps.h"

namespace backflow {
namespace {

// Bounds the recursion. Terms beyond it are summed densely.
constexpr int kDeepestTerm = 64;

// Stacked operands have a dimension that is unknown, but the same in both.
bool has_fitting_operands(Rewriter& edit, const Node& node) {
  return edit.types.is_static(node) ||
         (node.inputs[0].made_by(kStackRecords) != nullptr && edit.type(node.output()).is_static());
}

// Has a scatter check its indices in a node of its own, which stays behind when the scatter moves into a step.
bool check_indices_apart(Rewriter& edit, Node& node) {
  const bool of_bags = node.is(kScatterBags);
  if (!(of_bags || (node.is(kScatterAdd) && node.args().integer("axis", 0) == 0))) return false;
  if (!has_fitting_operands(edit, node) || edit.type(node.inputs.back()).partial) return false;
  const size_t count = of_bags ? 2 : 1;
  const Arguments arguments{{"rows", edit.type(node.output()).shape[0]},
                            {"wrap", !of_bags && node.args().flag("wrap")}};
  const Node& check = edit.graph.add(kCheckRows, ValueList(node.inputs).subspan(1, count), arguments, count);
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  std::copy(check.outputs.begin(), check.outputs.end(), inputs.begin() + 1);
  return edit.replace(node, emit(*node.primitive, inputs, node.arguments));
}

// The step that can do the work of `maker`, or null.
const Primitive* step_for(Rewriter& edit, const Node& maker) {
  if (maker.is(kMatMul))
    return has_fitting_operands(edit, maker) && edit.type(maker.output()).shape.rank() == 2 ? &kProductStep : nullptr;
  if (!maker.is(kScatterAdd) && !maker.is(kScatterBags)) return nullptr;
  if (maker.inputs[1].made_by(kCheckRows) == nullptr) return nullptr;
  return maker.is(kScatterAdd) ? &kRowsStep : &kBagsStep;
}

// Whether taking `gradient` apart spares a dense tensor. A sum is split only for the sake of a sparse term, because
// each step rounds the weight once more.
bool leads_to_step(Rewriter& edit, Value gradient, int depth, bool only_sparse = false) {
  const Node* maker = gradient->node;
  if (maker == nullptr || edit.uses(gradient) != 1 || depth > kDeepestTerm) return false;
  const auto either = [&](Value a, Value b, bool sparse) {
    return leads_to_step(edit, a, depth + 1, sparse) || leads_to_step(edit, b, depth + 1, sparse);
  };
  if (maker->is(kSum)) return maker->inputs.size() == 2 && either(maker->inputs[1], maker->inputs[0], true);
  if (maker->is(kIf)) {
    return either(maker->regions[0]->results[gradient->index], maker->regions[1]->results[gradient->index],
                  only_sparse);
  }
  const Primitive* step = step_for(edit, *maker);
  return step != nullptr && !(only_sparse && step == &kProductStep);
}

// Gives an If one more output, which is `value` in one branch and absent in the other.
Value export_value(Rewriter& edit, Node& branching, size_t side, Value value) {
  Block& other = *branching.regions[1 - side];
  const Graph::Appending appending(other, branching);
  branching.regions[side]->results.push_back(value);
  other.results.push_back(edit.graph.add(kAbsent, {}).output());
  const Value output = edit.graph.add_output(branching, *branching.outputs[0]->block);
  Type type = edit.types[value];
  type.partial = true;
  edit.types.assume(output, type);
  return output;
}

// The branches that lead to a term of a gradient.
class Path {
 public:
  explicit Path(Rewriter& edit) : edit_(edit) {}

  // The outputs of an If from further out would not be at hand on the way back.
  bool can_enter(Value gradient) const {
    return branches_.empty() || gradient->block == branches_.back().first->regions[branches_.back().second];
  }

  // Calls `visit` with what each branch of the If gives as `gradient`.
  template <class Visit>
  void enter(Value gradient, const Visit& visit) {
    for (size_t side = 0; side < 2; ++side) {
      branches_.emplace_back(gradient->node, side);
      visit(gradient->node->regions[side]->results[gradient->index]);
      branches_.pop_back();
    }
  }

  // The value, outside the branches, or absent if one of them is not taken.
  Value bring_out(Value value) {
    for (size_t i = branches_.size(); i-- > 0;) {
      value = export_value(edit_, *branches_[i].first, branches_[i].second, value);
    }
    return value;
  }

 private:
  Rewriter& edit_;
  std::vector<std::pair<Node*, size_t>> branches_;
};

// Steps of SGD, one for each term of a gradient.
class StepBuilder {
 public:
  StepBuilder(Rewriter& edit, Value rate) : edit_(edit), rate_(rate), path_(edit) {}

  // Steps `w` by each term of `gradient`, which counts only if the branches in `path_` are taken.
  Value step(Value w, Value gradient, int depth = 0) {
    if (gradient.made_by(kAbsent) != nullptr) return w;
    if (!leads_to_step(edit_, gradient, depth) || (gradient->node->is(kIf) && !path_.can_enter(gradient))) {
      return emit(kDenseStep, {w, rate_, path_.bring_out(gradient)});
    }
    const Node& maker = *gradient->node;
    if (maker.is(kSum)) return step(step(w, maker.inputs[0], depth + 1), maker.inputs[1], depth + 1);
    if (maker.is(kIf)) {
      path_.enter(gradient, [&](Value term) { w = step(w, term, depth + 1); });
      return w;
    }
    const Primitive& primitive = *step_for(edit_, maker);
    std::vector<Value> inputs{w, rate_};
    while (std::ssize(inputs) < primitive.inputs.least)
      inputs.push_back(path_.bring_out(maker.inputs[inputs.size() - 2]));
    return emit(primitive, inputs, maker.is(kMatMul) ? maker.arguments : Arguments());
  }

 private:
  Rewriter& edit_;
  const Value rate_;
  Path path_;
};

// Calls `visit` on the scatters that a gradient is the sum of. Returns false if it has a term of another kind.
bool for_each_scatter(Rewriter& edit, Path& path, Value gradient, int depth,
                      const std::function<void(const Node&)>& visit) {
  if (gradient.made_by(kAbsent) != nullptr) return true;
  const Node* maker = gradient->node;
  if (maker == nullptr || edit.uses(gradient) != 1 || depth > kDeepestTerm) return false;
  bool all_sparse = true;
  const auto follow = [&](Value term) { all_sparse &= for_each_scatter(edit, path, term, depth + 1, visit); };
  if (maker->is(kSum) || maker->is(kIdentity)) {
    for (const Value term : maker->inputs) follow(term);
  } else if (maker->is(kIf) && path.can_enter(gradient)) {
    path.enter(gradient, follow);
  } else {
    if (maker->is(kMatMul) || step_for(edit, *maker) == nullptr) return false;
    visit(*maker);
  }
  return all_sparse;
}

bool is_sure(const Type& type, DType dtype = DType::kFloat32) { return type.is_static(dtype) && !type.partial; }

// The gradient before GradientOf put zeros in the place of an absent one.
Value perhaps_absent(Rewriter& edit, Value gradient) {
  const Node* dense = edit.sole_use_of(gradient, kGradientOf);
  if (dense == nullptr) return gradient;
  const Type& type = edit.type(dense->inputs[0]);
  const bool fits = type.is_static(DType::kFloat32) && type.shape == edit.type(gradient).shape;
  return fits || dense->inputs[0].made_by(kAbsent) != nullptr ? dense->inputs[0] : gradient;
}

// A gradient as the outputs of SumRows.
struct Rows {
  Value rows, indices;
};

// For a gradient that fuse_clipping() has taken apart already.
std::optional<Rows> clipped_rows(Value gradient) {
  const Node* scatter = gradient.made_by(kScatterAdd);
  if (scatter == nullptr || scatter->inputs[1].made_by(kSumRows) == nullptr) return std::nullopt;
  return Rows{scatter->inputs[0], scatter->inputs[1]};
}

std::optional<Rows> summed_rows(Rewriter& edit, Value dense) {
  if (!is_sure(edit.type(dense))) return std::nullopt;
  const Value gradient = perhaps_absent(edit, dense);
  Path path(edit);
  int count = 0;
  const bool is_sparse = for_each_scatter(edit, path, gradient, 0, [&](const Node&) { ++count; });
  if (!is_sparse || count == 0) return std::nullopt;
  std::vector<Value> terms;
  const Value absent = edit.graph.add(kAbsent, {}).output();
  for_each_scatter(edit, path, gradient, 0, [&](const Node& scatter) {
    for (size_t i = 0; i < 3; ++i) {
      terms.push_back(i < 2 || scatter.is(kScatterBags) ? path.bring_out(scatter.inputs[i]) : absent);
    }
  });
  const Shape shape = edit.type(dense).shape;
  const Node& sum = edit.graph.add(kSumRows, terms, {{"shape", std::vector(shape.begin(), shape.end())}}, 2);
  return Rows{sum.outputs[0], sum.outputs[1]};
}

// Clipping leaves zeros as they are, so it needs only the rows that have a gradient.
bool fuse_clipping(Rewriter& edit, const Node& node) {
  if (!edit.types.is_static(node)) return false;
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  std::vector<Value> indices(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const std::optional<Rows> sparse = summed_rows(edit, inputs[i])) {
      inputs[i] = sparse->rows;
      indices[i] = sparse->indices;
    }
  }
  const Node& clip = edit.graph.add(kClipGradients, inputs, node.arguments, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Value clipped = clip.outputs[i];
    if (const Shape shape = edit.type(node.outputs[i]).shape; indices[i]) {
      clipped = emit(kScatterAdd, {clipped, indices[i], integers(edit.graph, std::span(shape.begin(), shape.end()))});
    }
    edit.replace(node.outputs[i], clipped);
  }
  return true;
}

// The node's place among the rules of UpdateKernel.
std::optional<int64_t> rule_of(const Node& node) {
  constexpr std::array kUpdates{&kSgdUpdate, &kMomentumUpdate, &kAdagradUpdate, &kAdamUpdate};
  const auto found = std::ranges::find(kUpdates, node.primitive);
  return found == kUpdates.end() ? std::nullopt : std::optional<int64_t>(found - kUpdates.begin());
}

bool fuse_step(Rewriter& edit, Node& node) {
  if (node.is(kClipGradients)) return fuse_clipping(edit, node);
  const std::optional<int64_t> rule = rule_of(node);
  if (!rule || !edit.types.is_static(node)) return false;
  const size_t tensors = node.outputs.size();
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!is_sure(edit.type(node.inputs[i]), i < tensors + 2 ? DType::kFloat32 : DType::kInt64)) return false;
  }
  const Value gradient = node.inputs[tensors];
  std::optional<Rows> sparse = clipped_rows(gradient);
  if (!sparse && node.is(kSgdUpdate) && node.args().real("l2", 0) == 0) {
    return edit.replace(node, StepBuilder(edit, node.inputs[2]).step(node.inputs[0], perhaps_absent(edit, gradient)));
  }
  if (!sparse) sparse = summed_rows(edit, gradient);
  if (!sparse) return false;
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  inputs[tensors] = sparse->rows;
  inputs.push_back(sparse->indices);
  Arguments arguments = node.arguments;
  arguments.emplace_back("rule", *rule);
  const Node& step = edit.graph.add(kSparseStep, inputs, std::move(arguments), tensors);
  for (size_t i = 0; i < tensors; ++i) edit.replace(node.outputs[i], step.outputs[i]);
  return true;
}

// Only the updates after the last node that can fail work in place, so they go last, with what depends on them.
void delay_updates(Graph& graph) {
  std::vector<bool> is_late(graph.value_count());
  const auto any_late = [&](const Values& values) {
    return std::any_of(values.begin(), values.end(), [&](Value value) { return is_late[value->id]; });
  };
  auto& nodes = graph.top().nodes;
  const std::vector<Node*> old(nodes.begin(), nodes.end());
  std::vector<Node*> delayed;
  nodes.clear();
  for (Node* node : old) {
    bool late = node->primitive->has(kUpdate);
    const auto visit = [&](const Node& reader) {
      late |= any_late(reader.inputs);
      for (const Block* region : reader.regions) late |= any_late(region->results);
    };
    visit(*node);
    for (const Block* region : node->regions) for_each_node(*region, visit);
    for (const Value output : node->outputs) is_late[output->id] = late;
    late ? delayed.push_back(node) : nodes.push_back(node);
  }
  nodes.insert(nodes.end(), delayed.begin(), delayed.end());
}

}  // namespace

void fuse_updates(Graph& graph, Types& types) {
  const auto& nodes = graph.top().nodes;
  if (std::none_of(nodes.begin(), nodes.end(), [](const Node* node) { return rule_of(*node).has_value(); })) return;
  Rewriter::run(graph, types, check_indices_apart);
  remove_dead_code(graph);
  Rewriter::run(graph, types, fuse_step);
  delay_updates(graph);
}

}  // namespace backflow
