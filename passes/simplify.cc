// Folds constants and decided branches, and drops what the types show to do nothing. With x of shape [2, 3]:
//
//   SumTo(g * x, Shape(x))               =>   g * x
//   If(Less(5, 6)) { a } { b }           =>   a
//   x + Broadcast(b, Shape(x))           =>   x + b
//   Sum(x, Broadcast(b, Shape(x)))       =>   x + b
//   MatMul(Transpose(x), g)              =>   MatMul(x, g) transpose_a
//   Sum(a, Absent(), b, c)               =>   Sum(Sum(a, b), c)
//
// Lowerings and gradient rules know no shapes, so they build nodes that ask. This is where those nodes go.
#include <algorithm>

#include "ops/calls.h"
#include "ops/fitting.h"
#include "ops/linalg/factors.h"
#include "ops/placing.h"
#include "ops/settings.h"
#include "passes/adding_scatters.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

bool same_static_type(const Type& a, const Type& b) {
  return a.is_static() && b.is_static(a.dtype) && a.shape == b.shape;
}

// Returns whether every output was a constant.
bool fold_constants(Rewriter& edit, const Node& node) {
  size_t folded = 0;
  for (const Value output : node.outputs) {
    const Tensor* value = edit.types.constant(output);
    if (value != nullptr && edit.replace(output, constant(edit.graph, *value))) ++folded;
  }
  return folded > 0 && folded == node.outputs.size();
}

bool simplify_if(Rewriter& edit, const Node& node) {
  const Tensor* condition = edit.types.constant(node.inputs[0]);
  if (condition != nullptr && condition->dtype() == DType::kBool && condition->size() == 1) {
    const Block& taken = *node.regions[condition->item<bool>() ? 0 : 1];
    for (Node* inner : taken.nodes) append_node(edit.graph.current_block(), *inner);
    for (size_t i = 0; i < node.outputs.size(); ++i) edit.replace(node.outputs[i], taken.results[i]);
    return true;
  }
  fold_constants(edit, node);
  return false;
}

// Unlike Sum, Add broadcasts, but it takes no absent term.
bool absorb_broadcast_term(Rewriter& edit, const Node& sum, const std::vector<Value>& terms) {
  if (!edit.types.is_static(sum) || edit.type(terms[0]).partial || edit.type(terms[1]).partial) return false;
  for (size_t i = 0; i < 2; ++i) {
    const Node* spread = terms[i].made_by(kBroadcast);
    if (spread != nullptr) return edit.replace(sum, terms[1 - i] + spread->inputs[0]);
  }
  return false;
}

// Chains of two terms let each be freed, or fused, as soon as it is added.
bool simplify_sum(Rewriter& edit, const Node& node) {
  std::vector<Value> terms;
  std::copy_if(node.inputs.begin(), node.inputs.end(), std::back_inserter(terms),
               [](Value term) { return term.made_by(kAbsent) == nullptr; });
  if (terms.size() == 2 && absorb_broadcast_term(edit, node, terms)) return true;
  if (terms.empty() || (terms.size() == 2 && node.inputs.size() == 2)) return false;
  if (terms.size() == 1) return edit.replace(node, edit.type(terms[0]).partial ? emit(kIdentity, terms) : terms[0]);
  Value total = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) total = emit(kSum, {total, terms[i]});
  return edit.replace(node, total);
}

// With one input sure to be there, each of the others that is known to be there or not needs no test.
bool simplify_densify(Rewriter& edit, const Node& node) {
  const size_t count = node.outputs.size();
  for (size_t i = 0; i < count; ++i) {
    const Type& output = edit.type(node.outputs[i]);
    const Type& input = edit.type(node.inputs[i]);
    if (!output.is_static() || output.partial) return false;
    if (node.inputs[i].made_by(kAbsent) == nullptr && (input.partial || !same_static_type(input, output))) return false;
  }
  for (size_t i = 0; i < count; ++i) {
    Value dense = node.inputs[i];
    if (dense.made_by(kAbsent) != nullptr) {
      const Value zero = constant(edit.graph, Tensor::zeros(edit.type(node.outputs[i]).dtype, {}));
      dense = broadcast(zero, node.inputs[count + i]);
    }
    edit.replace(node.outputs[i], dense);
  }
  return true;
}

bool always_holds(Rewriter& edit, Value condition) {
  const Tensor* value = edit.types.constant(condition);
  return value != nullptr && value->dtype() == DType::kBool && std::ranges::count(value->values<bool>(), false) == 0;
}

// Whether the output is input 0 with the same elements in the same order.
bool only_reshapes(Rewriter& edit, const Node& node) {
  const Type& input = edit.type(node.inputs[0]);
  const Type& output = edit.type(node.output());
  const auto is_partial = [&](Value other) { return edit.type(other).partial; };
  if (!edit.types.is_static(node) || std::any_of(node.inputs.begin() + 1, node.inputs.end(), is_partial)) return false;
  if (node.primitive->has(kView) || (node.is(kConcat) && node.inputs.size() == 1)) return true;
  if (const Tensor* pads = node.is(kPad) ? edit.types.constant(node.inputs[1]) : nullptr)
    return *pads == Tensor::zeros(pads->dtype(), pads->shape());
  return node.primitive->has(kKeepsOrder) && input.dtype == output.dtype && input.shape.size() == output.shape.size();
}

bool simplify_reshape(Rewriter& edit, const Node& node) {
  Value source = node.inputs[0];
  if (const Node* earlier = source.made_by(kReshape); earlier != nullptr && only_reshapes(edit, *earlier)) {
    source = earlier->inputs[0];
  }
  return edit.replace(node, edit.reshaped(source, edit.type(node.output()).shape));
}

// An elementwise program broadcasts by itself, so a Broadcast before it can go if the other input gives the shape.
bool absorb_broadcast(Rewriter& edit, const Node& node) {
  if (!node.primitive->has(kBroadcasts) || node.inputs.size() != 2 || !edit.types.is_static(node)) return false;
  for (size_t i = 0; i < 2; ++i) {
    const Node* spread = node.inputs[i].made_by(kBroadcast);
    if (spread == nullptr || edit.type(spread->inputs[1]).partial) continue;
    if (edit.type(node.inputs[1 - i]).shape != edit.type(node.output()).shape) continue;
    std::array<Value, 2> inputs{node.inputs[0], node.inputs[1]};
    inputs[i] = spread->inputs[0];
    return edit.replace(node, emit(*node.primitive, inputs, node.arguments));
  }
  return false;
}

// Products read their operands in either layout.
bool absorb_transpose(Rewriter& edit, const Node& node) {
  std::array<Value, 2> inputs{node.inputs[0], node.inputs[1]};
  const auto settings = MatMulSettings::of(node.args());
  std::array flags{settings.transpose_a, settings.transpose_b};
  for (size_t i = 0; i < 2; ++i) {
    const Node* transpose = inputs[i].made_by(kTranspose);
    if (transpose == nullptr || !edit.types.is_static(*transpose)) continue;
    const int rank = edit.type(inputs[i]).shape.rank();
    const std::span<const int64_t> axes = transpose->args().integers("axes");
    bool swaps_last_two = axes.empty() ? rank == 2 : rank >= 2;
    for (int axis = 0; axis < std::ssize(axes); ++axis) {
      swaps_last_two &= axes[axis] == (axis < rank - 2 ? axis : 2 * rank - 3 - axis);
    }
    if (!swaps_last_two) continue;
    inputs[i] = transpose->inputs[0];
    flags[i] = !flags[i];
  }
  if (inputs[0] == node.inputs[0] && inputs[1] == node.inputs[1]) return false;
  return edit.replace(node, matmul(inputs[0], inputs[1], flags[0], flags[1]));
}

// No work is shared with another region, and a scatter is better put off than made dense.
bool is_needed_barrier(Rewriter& edit, const Node& node) {
  if (barrier_of(node) == Barrier::kNone) return false;
  const Value source = node.inputs[0];
  if (source->block != node.output()->block || edit.type(source).kind == Type::Kind::kNothing) return false;
  return barrier_of(node) == Barrier::kEntry || source->node == nullptr ||
         adding_form(*source->node->primitive) == nullptr;
}

bool simplify_node(Rewriter& edit, Node& node) {
  if (node.is(kIf)) return simplify_if(edit, node);
  // Inputs may have been replaced by ones of which more is known.
  if (node.regions.empty()) edit.types.infer(node);
  if (node.is(kConstant)) return false;
  if (fold_constants(edit, node)) return true;
  if (node.is(kLoop) || node.inputs.empty() || is_needed_barrier(edit, node)) return false;

  const Value first = node.inputs[0];
  const bool is_there = !edit.type(first).partial;
  if (node.is(kAlias) || (is_there && (node.is(kIdentity) || node.is(kZerosIfUnset)))) return edit.replace(node, first);
  if (node.is(kGradientOf) && is_there && same_static_type(edit.type(first), edit.type(node.output()))) {
    return edit.replace(node.outputs[0], first);  // Any other output is a constant.
  }
  if (node.is(kRequire) && edit.types.is_static(node) && is_there && always_holds(edit, node.inputs[1]))
    return edit.replace(node, first);
  if (node.is(kDensify)) return edit.types.refusal(node) == nullptr && simplify_densify(edit, node);
  if (node.is(kSum)) return simplify_sum(edit, node);
  if (node.is(kMatrixTranspose) && edit.type(node.output()).is_tensor())
    return edit.replace(node, matrix_transpose(first, edit.type(node.output()).shape.rank()));
  if (node.is(kMatMul)) return absorb_transpose(edit, node);
  return only_reshapes(edit, node) ? simplify_reshape(edit, node) : absorb_broadcast(edit, node);
}

}  // namespace

void simplify(Graph& graph, Types& types) { Rewriter::run(graph, types, simplify_node); }

}  // namespace backflow
