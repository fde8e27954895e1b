// Trades work on large tensors for less of it, and lets go of what only a gradient rule could need:
//
//   x / 4                            =>   x * 0.25
//   Pow(x, 2), Pow(x, 1)             =>   x * x, x
//   Select(a, b, And(false, c))      =>   b                    as in the gradient of such a power
//   Select(c, x, x < c)              =>   Max(x, c)            and likewise Min, for a number c, as in Clip
//   Sum(g * x, g * x)                =>   Sum(g, g) * x        where g is the smaller, as in the gradient of x * x
//   LuSolve(a, b, factors, pivots)   =>   LuSolve(factors, b, factors, pivots), so that no tape holds `a`
//
// All keep every bit, Max but for the sign of a zero, and the sum but for products that underflow or a g that is about
// to overflow.
#include <cmath>

#include "ops/linalg/factors.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

bool multiply_by_reciprocal(Rewriter& edit, const Node& quotient) {
  const Tensor* divisor = edit.types.constant(quotient.inputs[1]);
  if (divisor == nullptr || divisor->size() != 1) return false;
  int exponent = 0;
  const auto number = divisor->item<double>();
  if (std::abs(std::frexp(number, &exponent)) != 0.5 || std::abs(exponent) > 100) return false;
  const Value factor = constant(edit.graph, Tensor::full(divisor->dtype(), divisor->shape(), 1 / number));
  return edit.replace(quotient, quotient.inputs[0] * factor);
}

bool multiply_for_power(Rewriter& edit, const Node& power) {
  const Value base = power.inputs[0];
  if (edit.type(base).shape != edit.type(power.output()).shape || edit.type(base).partial) return false;
  if (edit.types.number(power.inputs[1]) == 1) return edit.replace(power, base);
  return edit.types.number(power.inputs[1]) == 2 && edit.replace(power, base * base);
}

bool drop_decided_select(Rewriter& edit, const Node& select) {
  const Node* both = select.inputs[2].made_by(kAnd);
  const Type& result = edit.type(select.output());
  if (both == nullptr || result.partial || edit.type(select.inputs[1]).shape != result.shape) return false;
  return edit.types.number(both->inputs[0]) == 0 && edit.replace(select, select.inputs[1]);
}

bool take_extreme(Rewriter& edit, const Node& select) {
  const Value bound = select.inputs[0], x = select.inputs[1];
  const Node* test = select.inputs[2].made_by(kLess);
  if (test == nullptr || std::isnan(edit.types.number(bound).value_or(NAN))) return false;
  if (test->inputs[0] == x && test->inputs[1] == bound) return edit.replace(select, emit(kMax, {x, bound}));
  return test->inputs[0] == bound && test->inputs[1] == x && edit.replace(select, emit(kMin, {x, bound}));
}

bool double_smaller_factor(Rewriter& edit, const Node& sum) {
  const Value term = sum.inputs[0];
  const Node* product = term.made_by(kMul);
  if (sum.inputs.size() != 2 || sum.inputs[1] != term || product == nullptr || edit.uses(term) != 2 ||
      term->block != sum.output()->block)
    return false;
  for (size_t i = 0; i < 2; ++i) {
    const Value factor = product->inputs[i];
    if (edit.type(factor).shape.size() < edit.type(term).shape.size())
      return edit.replace(sum, (factor + factor) * product->inputs[1 - i]);
  }
  return false;
}

bool read_factors_alone(Rewriter& edit, const Node& node) {
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  const Value factors = inputs[inputs.size() - 2];
  if (edit.type(inputs[0]).partial || inputs[0] == factors) return false;
  inputs[0] = factors;
  const Node& fresh = edit.graph.add(*node.primitive, inputs, node.arguments, node.outputs.size());
  for (const Value output : node.outputs) edit.replace(output, fresh.outputs[output->index]);
  return true;
}

bool cheapen_node(Rewriter& edit, Node& node) {
  if (!edit.types.is_static(node)) return false;
  if (node.is(kLuSolve) || node.is(kLuLogDet)) return read_factors_alone(edit, node);
  const Type& result = edit.type(node.output());
  if (!result.is_tensor() || !is_float(result.dtype) || result.shape.size() < kCostlyPass) return false;
  if (node.is(kDiv)) return multiply_by_reciprocal(edit, node);
  if (node.is(kPow)) return multiply_for_power(edit, node);
  if (node.is(kSelect)) return drop_decided_select(edit, node) || take_extreme(edit, node);
  return node.is(kSum) && double_smaller_factor(edit, node);
}

}  // namespace

bool cheapen(Graph& graph, Types& types) { return Rewriter::run(graph, types, cheapen_node); }

}  // namespace backflow
