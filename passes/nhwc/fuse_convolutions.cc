// Has convolutions and pools do the work that follows them, and spares the backward pass some tensors:
//
//   Relu(NhwcConv(x, f) + skip)                         =>   NhwcConv(x, f, skip) addend relu
//   ReluGradient(NhwcConvInputGradient(g, f), y)        =>   NhwcConvInputGradient(g, f, y) gate
//   ReluGradient(NhwcMaxPoolGradient(g, winners), y)    =>   NhwcMaxPoolGradient(ReluGradient(g, pooled y), winners)
//   ReluGradient(MaxPoolGradient(g, y), y)              =>   MaxPoolReluGradient(g, y)
//   NhwcConvWeightGradient(Normalize(x), g)             =>   NhwcConvWeightGradient(Normalize(x) again, g)
#include <optional>

#include "ops/window.h"
#include "passes/nhwc/layout.h"
#include "passes/nhwc/passes.h"
#include "passes/nhwc/primitives.h"

namespace backflow {
namespace {

// The convolution that makes `value`, if nothing else reads it and it can do more.
std::optional<FusedConv> open_convolution(Rewriter& edit, Value value) {
  const Node* node = edit.sole_use_of(value, kNhwcConv);
  if (node == nullptr) node = edit.sole_use_of(value, kNhwcConvInputGradient);
  if (node == nullptr || node->args().flag("gate")) return {};
  return FusedConv::of(*node);
}

bool fuse_term(Rewriter& edit, const Node& node) {
  if (node.is(kSum) && (edit.type(node.inputs[0]).partial || edit.type(node.inputs[1]).partial)) return false;
  for (size_t i = 2; i-- > 0;) {
    auto conv = open_convolution(edit, node.inputs[i]);
    if (!conv || conv->relu || conv->addend || conv->result != edit.type(node.output()).shape) continue;
    const Value term = node.inputs[1 - i];
    if (edit.type(term).shape == conv->result) {
      conv->addend = term;
    } else if (!conv->bias && is_row_of(edit.type(term).shape, conv->result)) {
      conv->bias = term;
    } else {
      continue;
    }
    return edit.replace(node, conv->emit());
  }
  return false;
}

// ReluGradient(g, y), if the node that makes g can take it in. Otherwise no value.
Value gated_at_source(Rewriter& edit, Value g, Value y) {
  if (auto conv = open_convolution(edit, g)) {
    conv->gate = y;
    return conv->emit();
  }
  if (const Node* pool = edit.sole_use_of(g, kMaxPoolGradient); pool != nullptr && pool->inputs[1] == y)
    return emit(kMaxPoolReluGradient, ValueList(pool->inputs), pool->arguments);
  const Node* pool = edit.sole_use_of(g, kNhwcMaxPoolGradient);
  const Node* forward = pool != nullptr ? pool->inputs[1].made_by(kNhwcMaxPool) : nullptr;
  if (forward == nullptr || forward->inputs[0] != y) return {};
  Value small = gated_at_source(edit, pool->inputs[0], forward->output());
  if (!small) small = emit(kReluGradient, {pool->inputs[0], forward->output()});
  return emit(kNhwcMaxPoolGradient, {small, pool->inputs[1]}, pool->arguments);
}

// A normalisation's gradient keeps its input. So its result need not be kept too, for the gradient of the next filter.
bool normalize_again(Rewriter& edit, const Node& node, size_t input) {
  constexpr int64_t kLeastWorthFreeing = 1 << 18;
  const Value x = node.inputs[input];
  const Shape shape = edit.type(x).shape;
  const Value source = x.made_by(kReshape) != nullptr ? x->node->inputs[0] : x;
  const Node* forward = source.made_by(kNormalize);
  // With the moments and the result, there are two readers before the gradient's.
  if (forward == nullptr || forward->inputs.size() != 4 || edit.uses(forward->inputs[0]) <= 2 ||
      shape.size() < kLeastWorthFreeing)
    return false;
  Arguments arguments = forward->arguments;
  arguments.emplace_back("again", 1);
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  inputs[input] = edit.reshaped(emit(kNormalize, ValueList(forward->inputs), arguments), shape);
  const Node& fresh = edit.graph.add(*node.primitive, inputs, node.arguments, node.outputs.size());
  for (const Value output : node.outputs) edit.replace(output, fresh.outputs[output->index]);
  return true;
}

bool fuse_into_window(Rewriter& edit, Node& node) {
  if (!edit.types.is_static(node) || edit.type(node.output()).dtype != DType::kFloat32) return false;
  if (node.is(kAdd) || (node.is(kSum) && node.inputs.size() == 2)) return fuse_term(edit, node);
  if (node.is(kRelu)) {
    auto conv = open_convolution(edit, node.inputs[0]);
    if (conv) conv->relu = true;
    return conv && edit.replace(node, conv->emit());
  }
  if (node.is(kReluGradient)) {
    const Value gated = gated_at_source(edit, node.inputs[0], node.inputs[1]);
    return gated && edit.replace(node, gated);
  }
  if (node.is(kNhwcConvWeightGradient)) return normalize_again(edit, node, 0);
  return node.is(kMatMul) && node.args().flag("transpose_a") && normalize_again(edit, node, 1);
}

}  // namespace

void fuse_convolutions(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_into_window); }

}  // namespace backflow
