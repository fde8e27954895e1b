// Moves what is done to each channel of a result onto the fixed weights that make it, where the prologue does it once:
//
//   (Conv(x, w) - mean) * factor + shift     =>   Conv(x, w * factor, (0 - mean) * factor + shift)
//   Linear(x, w, b) * factor                 =>   Linear(x, w * factor, b * factor)
//
// The folded weights are new values, so another reader of w is not affected.
#include "ops/primitives.h"
#include "ops/settings.h"
#include "ops/window.h"
#include "passes/rewriter.h"
#include "passes/weights/fixed_values.h"

namespace backflow {
namespace {

// Whether `term` broadcasts to `result` as one number for each place on axis 1.
bool is_per_channel(const Shape& term, const Shape& result) {
  const int axis = 1 - (result.rank() - term.rank());
  return axis >= 0 && term.rank() <= result.rank() && term[axis] == result[1] && term.size() == result[1];
}

class WeightFolder {
 public:
  WeightFolder(const Graph& graph, const Types& types, const FixedInputs& inputs) : fixed_(graph, types, inputs) {}

  bool fold(Rewriter& edit, const Node& node) {
    const bool commutes = node.is(kAdd) || node.is(kMul);
    if (!(commutes || node.is(kSub) || node.is(kDiv)) || !edit.types.is_static(node)) return false;
    const Type result = edit.type(node.output());
    if (!is_float(result.dtype) || result.shape.rank() < 2) return false;
    for (size_t side = 0; side < (commutes ? 2 : 1); ++side) {
      const Node* layer = fixed_layer(edit, node.inputs[side]);
      const Value term = node.inputs[1 - side];
      if (layer == nullptr || !fixed_.is_fixed(term) || edit.type(layer->output()).shape != result.shape) continue;
      if (is_per_channel(edit.type(term).shape, result.shape)) return fold_term(edit, node, *layer, term);
    }
    return false;
  }

 private:
  // Both kinds have a weight whose first axis is that of the channels, and then a bias.
  const Node* fixed_layer(Rewriter& edit, Value value) const {
    const Node* layer = edit.sole_use_of(value, kConv);
    if (layer == nullptr) layer = edit.sole_use_of(value, kLinear);
    if (layer == nullptr || !edit.types.is_static(*layer) || !fixed_.comes_of_weights(layer->inputs[1])) return nullptr;
    if (layer->is(kLinear) && (edit.type(value).shape.rank() != 2 || edit.type(layer->inputs[1]).shape.rank() != 2 ||
                               LinearSettings::of(layer->args()).axis_w != 1))
      return nullptr;
    return layer->inputs.size() < 3 || fixed_.is_fixed(layer->inputs[2]) ? layer : nullptr;
  }

  bool fold_term(Rewriter& edit, const Node& node, const Node& layer, Value term) {
    const auto& nodes = edit.graph.current_block().nodes;
    const size_t first_new = nodes.size();
    Value weight = layer.inputs[1];
    const Type weights = edit.type(weight);
    const int64_t channels = weights.shape[0];
    if (node.is(kMul) || node.is(kDiv)) {
      Shape column{channels};
      while (column.rank() < weights.shape.rank()) column.push_back(1);
      weight = emit(*node.primitive, {weight, edit.reshaped(term, column)});
    }
    Value bias = layer.inputs.size() < 3 ? constant(edit.graph, Tensor::zeros(weights.dtype, {channels}))
                                         : edit.reshaped(layer.inputs[2], {channels});
    bias = emit(*node.primitive, {bias, edit.reshaped(term, {channels})});
    edit.type(bias);
    for (size_t i = first_new; i < nodes.size(); ++i) fixed_.add(*nodes[i]);
    return edit.replace(node, emit(*layer.primitive, {layer.inputs[0], weight, bias}, layer.arguments));
  }

  FixedValues fixed_;
};

}  // namespace

void fold_into_weights(Graph& graph, Types& types, const FixedInputs& inputs) {
  WeightFolder folder(graph, types, inputs);
  Rewriter::run(graph, types, [&](Rewriter& edit, Node& node) { return folder.fold(edit, node); });
}

}  // namespace backflow
