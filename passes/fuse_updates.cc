#include <algorithm>

#include "controlflow/regions.h"
#include "ops/bags.h"
#include "ops/primitives.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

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

class StepBuilder {
 public:
  StepBuilder(Rewriter& edit, Value rate) : edit_(edit), rate_(rate) {}

  // Steps `w` by each term of `gradient`, which counts only if the branches in `path_` are taken.
  Value step(Value w, Value gradient, int depth = 0) {
    if (gradient.made_by(kAbsent) != nullptr) return w;
    if (!leads_to_step(edit_, gradient, depth)) return emit(kDenseStep, {w, rate_, bring_out(gradient)});
    const Node& maker = *gradient->node;
    if (maker.is(kSum)) return step(step(w, maker.inputs[0], depth + 1), maker.inputs[1], depth + 1);
    if (maker.is(kIf)) {
      // The outputs of an If from further out would not be at hand on the way back.
      const Block* here = path_.empty() ? gradient->block : path_.back().first->regions[path_.back().second];
      if (gradient->block != here) return emit(kDenseStep, {w, rate_, bring_out(gradient)});
      for (size_t side = 0; side < 2; ++side) {
        path_.emplace_back(gradient->node, side);
        w = step(w, maker.regions[side]->results[gradient->index], depth + 1);
        path_.pop_back();
      }
      return w;
    }
    const Primitive& primitive = *step_for(edit_, maker);
    std::vector<Value> inputs{w, rate_};
    while (std::ssize(inputs) < primitive.inputs.least) inputs.push_back(bring_out(maker.inputs[inputs.size() - 2]));
    return emit(primitive, inputs, maker.is(kMatMul) ? maker.arguments : Arguments());
  }

 private:
  Value bring_out(Value value) {
    for (size_t i = path_.size(); i-- > 0;) value = export_value(edit_, *path_[i].first, path_[i].second, value);
    return value;
  }

  Rewriter& edit_;
  const Value rate_;
  std::vector<std::pair<Node*, size_t>> path_;
};

bool fuse_step(Rewriter& edit, Node& node) {
  const auto is_sure_float = [&](Value value) {
    return edit.type(value).is_static(DType::kFloat32) && !edit.type(value).partial;
  };
  if (!node.is(kSgdUpdate) || !edit.types.is_static(node) ||
      !std::all_of(node.inputs.begin(), node.inputs.end(), is_sure_float)) {
    return false;
  }
  Value gradient = node.inputs[1];
  if (const Node* dense = edit.sole_use_of(gradient, kGradientOf)) {
    const Type& type = edit.type(dense->inputs[0]);
    const bool fits = type.is_static(DType::kFloat32) && type.shape == edit.type(gradient).shape;
    if (fits || dense->inputs[0].made_by(kAbsent) != nullptr) gradient = dense->inputs[0];
  }
  return edit.replace(node, StepBuilder(edit, node.inputs[2]).step(node.inputs[0], gradient));
}

}  // namespace

void fuse_updates(Graph& graph, Types& types) {
  const auto& nodes = graph.top().nodes;
  if (std::none_of(nodes.begin(), nodes.end(), [](const Node* node) { return node->is(kSgdUpdate); })) return;
  Rewriter::run(graph, types, check_indices_apart);
  remove_dead_code(graph);
  Rewriter::run(graph, types, fuse_step);
}

}  // namespace backflow
