// Finds the normalisations that older opsets and many models spell out. With d = x - mean(x):
//
//   d / Sqrt(mean(d^2) + epsilon) * gain + bias     =>   LayerNorm(x, gain, bias)
//   x * (1 / Sqrt(mean(x^2) + epsilon)) * gain      =>   LayerNorm(x, gain) rms
//
// Only where nothing else reads the inner values, as a backward pass does.
#include "ops/layer_norm.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

class NormMatcher {
 public:
  NormMatcher(Rewriter& edit, const Node& node) : edit_(edit), node_(node), shape_(edit.type(node.output()).shape) {}

  bool fuse() {
    for (size_t side = 0; side < 2; ++side) {
      const Value whole = node_.inputs[side], row = node_.inputs[1 - side];
      if (is_row(row) && edit_.type(whole).shape == shape_ &&
          (node_.is(kMul) ? fuse_gain(whole, row) : fuse_bias(whole, row)))
        return true;
    }
    return false;
  }

 private:
  bool fuse_gain(Value standardized, Value gain) {
    const Node* quotient = sole(standardized, kDiv);
    if (quotient != nullptr) return fuse_deviation(quotient->inputs[0], quotient->inputs[1], gain);
    const Node* product = sole(standardized, kMul);
    for (size_t side = 0; product != nullptr && side < 2; ++side) {
      const Value deviation = divisor_of_one(product->inputs[1 - side]);
      if (deviation && fuse_deviation(product->inputs[side], deviation, gain)) return true;
    }
    return false;
  }

  bool fuse_deviation(Value centred, Value deviation, Value gain) {
    const Node* root = sole(deviation, kSqrt);
    const Node* sum = root == nullptr ? nullptr : sole(root->inputs[0], kAdd);
    const std::optional<double> epsilon = sum == nullptr ? std::nullopt : number(sum->inputs[1]);
    const Value squares = epsilon && *epsilon > 0 ? averaged(sum->inputs[0]) : Value();
    const Node* square = squares ? sole(squares, kMul) : nullptr;
    if (square == nullptr || square->inputs[0] != centred || square->inputs[1] != centred) return false;
    const Node* difference = centred.made_by(kSub);
    const bool is_centred = difference != nullptr && averaged(difference->inputs[1]) == difference->inputs[0];
    return replace({is_centred ? difference->inputs[0] : centred, gain},
                   {{"axis", -1}, exact_real("epsilon", *epsilon), {"rms", !is_centred}});
  }

  bool fuse_bias(Value normalized, Value bias) {
    const Node* norm = sole(normalized, kLayerNorm);
    if (norm == nullptr || norm->inputs.size() > 2 || normalized != norm->output()) return false;
    if (edit_.uses(norm->outputs[1]) + edit_.uses(norm->outputs[2]) > 0 || norm->args().flag("rms")) return false;
    return norm->args().integer("axis", -1) == -1 && replace({norm->inputs[0], norm->inputs[1], bias}, norm->arguments);
  }

  bool replace(ValueList inputs, Arguments arguments) {
    return edit_.replace(node_, edit_.graph.add(kLayerNorm, inputs, std::move(arguments), 3).output());
  }

  const Node* sole(Value value, const Primitive& primitive) const {
    const Node* node = edit_.sole_use_of(value, primitive);
    return node != nullptr && edit_.types.is_static(*node) && !edit_.type(value).partial ? node : nullptr;
  }

  bool is_row(Value value) const {
    const Type& type = edit_.type(value);
    return !type.partial && type.shape == Shape{shape_[shape_.rank() - 1]};
  }

  std::optional<double> number(Value value) const {
    return edit_.type(value).shape.rank() == 0 ? edit_.types.number(value) : std::nullopt;
  }

  Value divisor_of_one(Value value) const {
    const Node* quotient = sole(value, kDiv);
    return quotient != nullptr && number(quotient->inputs[0]) == 1 ? quotient->inputs[1] : Value();
  }

  // What `means` has the mean of each row of, if it does.
  Value averaged(Value means) const {
    const Node* mean = sole(means, kReduceMean);
    Shape column = shape_;
    column[column.rank() - 1] = 1;
    return mean != nullptr && edit_.type(means).shape == column && edit_.type(mean->inputs[0]).shape == shape_
               ? mean->inputs[0]
               : Value();
  }

  Rewriter& edit_;
  const Node& node_;
  const Shape shape_;
};

bool fuse_norm(Rewriter& edit, Node& node) {
  if (!(node.is(kMul) || node.is(kAdd)) || !edit.types.is_static(node)) return false;
  const Type& result = edit.type(node.output());
  return is_float(result.dtype) && result.shape.size() >= kCostlyPass && NormMatcher(edit, node).fuse();
}

}  // namespace

void fuse_norms(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_norm); }

}  // namespace backflow
