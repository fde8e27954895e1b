// Puts one step in the place of attention, and one in the place of its gradient:
//
//   p = Softmax(MatMul(Transpose(q), Transpose(k)) * c + mask)        m = PackAttentionMask(mask)
//   y = Transpose(MatMul(p, Transpose(v)))                      =>    y = Attention(q, k, v, m)
//   dq, dk, dv = what the gradient rules made of these                dq, dk, dv = AttentionGradient(q, k, v, m, dy)
//
// Only results are replaced, each by its equal. The old nodes go as dead code, and layers that share a mask share its
// packing as a common subexpression.
#include "passes/attention/fuse_attention.h"

#include <algorithm>
#include <unordered_map>

#include "ops/primitives.h"
#include "ops/type_rules.h"
#include "passes/attention/pattern.h"
#include "passes/attention/placement.h"
#include "passes/attention/primitives.h"
#include "passes/fused.h"
#include "passes/rewriter.h"

namespace backflow::attention {
namespace {

// The fused steps copy their operands, and the gradient computes the scores again. That costs more than it saves where
// a head is tiny, or where the scores are small beside the operands and no mask makes further passes over them.
bool pays(const Types& types, const Pattern& pattern) {
  constexpr int64_t kLeastSide = 16;
  const int64_t width = std::max(matrices_shape(types, pattern.q)[2], matrices_shape(types, pattern.v)[2]);
  const bool is_bare = pattern.masked.rank() == 0 && !pattern.guarded && pattern.dropout == nullptr;
  const int64_t least_keys = is_bare ? 2 * width : pattern.dy ? width : width / 2;
  return pattern.rows * pattern.keys >= kCostlyPass && pattern.keys >= std::max(kLeastSide, least_keys) &&
         (!pattern.dy || pattern.queries >= kLeastSide);
}

// The fused steps read all their inputs for each result, so only the seed may be absent.
bool has_all_inputs(const Types& types, const Pattern& pattern) {
  const Node* last = pattern.steps.empty() ? pattern.q.node : pattern.steps.back().node;
  return !types[last->output()].partial && !types[pattern.v.value()].partial &&
         (pattern.dropout == nullptr || !types[pattern.dropout->output()].partial);
}

// All steps on the scores as `(shown ? scale * scores : 0) + terms`. Masks are smaller than the scores.
struct JointMask {
  JointMask(Rewriter& edit, const Pattern& pattern) {
    const auto number = [&](double value) {
      return constant(edit.graph, Tensor::full(edit.type(pattern.q.value()).dtype, {}, value));
    };
    for (const ScoreStep& step : pattern.steps) {
      const Values& inputs = step.node->inputs;
      if (step.factor != 0) {
        if (terms) terms = terms * step.factor;
      } else if (step.hides()) {
        const auto choose = [&](Value own, Value other) {
          return step.scores == 0 ? select(inputs[2], own, other) : select(inputs[2], other, own);
        };
        terms = choose(terms ? terms : number(0), inputs[1 - step.scores]);
        shown = choose(shown ? shown : number(1), number(0));
      } else {
        const Value term = step.node->is(kSub) ? -inputs[1] : inputs[1 - step.scores];
        terms = terms ? terms + term : term;
      }
    }
    if (!terms) return;
    shape = edit.type(terms).shape;
    if (shown && edit.type(shown).shape != *shape)
      shown = broadcast(shown, integers(edit.graph, std::span(shape->begin(), shape->end())));
  }

  Value packed(const kernels::AttentionMask& mask) const {
    return emit(kPackMask, shown ? std::vector{terms, shown} : std::vector{terms}, mask_arguments(mask));
  }

  Value terms, shown;
  std::optional<Shape> shape;
};

void fuse(Rewriter& edit, const Readers& readers, const Pattern& pattern, bool is_gradient) {
  using enum kernels::Attention::Part;
  const JointMask mask(edit, pattern);
  const auto placed = (is_gradient ? place_gradient : place_forward)(edit.types, readers, pattern, mask.shape);
  if (!placed) return;
  const auto& tensors = placed->tensors;
  std::vector inputs{tensors[kQ], tensors[kK], tensors[kV]};
  if (mask.terms) inputs.push_back(mask.packed(placed->form.mask));
  if (pattern.dropout != nullptr) inputs.insert(inputs.end(), {pattern.dropout->inputs[0], pattern.dropout->inputs[2]});
  if (is_gradient) inputs.push_back(tensors[kY]);

  Settings settings{placed->form, pattern.dropout != nullptr};
  settings.outputs.fill(-1);
  std::vector<Value> results;
  for (const int part : {kY, kDq, kDk, kDv, kScores}) {
    if (!tensors[part] || (is_gradient && part == kY)) continue;
    settings.outputs[part] = std::ranges::find(results, tensors[part]) - results.begin();
    if (settings.outputs[part] < std::ssize(results)) continue;
    results.push_back(tensors[part]);
    settings.shapes.push_back(edit.type(tensors[part]).shape);
  }
  const Node& fused =
      edit.graph.add(is_gradient ? kAttentionGradient : kAttention, inputs, settings.arguments(), results.size());
  for (size_t i = 0; i < results.size(); ++i) edit.replace(results[i], fused.outputs[i]);
}

}  // namespace
}  // namespace backflow::attention

namespace backflow {

void fuse_attention(Graph& graph, Types& types) {
  using namespace attention;
  std::optional<Readers> readers;
  std::unordered_map<const Node*, Pattern> patterns;  // by the nodes where their steps are to go
  for_each_node(graph.top(), [&](const Node& node) {
    if (!node.is(kSoftmax) || !types.is_static(node)) return;
    if (!readers) readers.emplace(graph);
    const std::optional<Pattern> pattern = match(types, *readers, node);
    if (!pattern || !has_all_inputs(types, *pattern) || !pays(types, *pattern)) return;
    for (const Port port : {pattern->y, pattern->dy}) {
      if (port) patterns.emplace(port.node, *pattern);
    }
  });
  if (patterns.empty()) return;
  Rewriter::run(graph, types, [&](Rewriter& edit, const Node& node) {
    const auto found = patterns.find(&node);
    if (found != patterns.end()) fuse(edit, *readers, found->second, &node == found->second.dy.node);
    return false;
  });
}

}  // namespace backflow
