// straighten_products() makes one matrix product where gradient rules leave a product and a second step:
//
//   SumTo(MatMul(x, g) transpose_a, [k, n])    =>   MatMul(rows of x, rows of g) transpose_a
//   Transpose(MatMul(a, b))                    =>   MatMul(b, a) transpose_a transpose_b
//
// fuse_products() has a product do the work that follows it, while its result is in registers:
//
//   Tanh(Linear(x, w, b) + h)                  =>   Gemm(x, w, b, h) transpose_b bias addend activation
//   MatMul(w, x) - column                      =>   Gemm(w, x, -column) addend column
//   ReduceSum(a * b)                           =>   SumOfProducts(a, b)
//   SumTo(-g, shape)                           =>   0 - SumTo(g, shape)
//   Loop { MatMul(h, w) }                      =>   Loop { Gemm(h, PackMatrix(w)) }
//
// A product that has another reader takes in nothing. hoist_invariants() then moves the packing out of the loop.
#include <algorithm>

#include "ops/primitives.h"
#include "ops/reduction_kernels.h"
#include "ops/regions.h"
#include "ops/settings.h"
#include "ops/type_rules.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "passes/strided_products.h"

namespace backflow {
namespace {

using kernels::Activation;

// Whether a value is defined outside a loop whose region directly holds the node being rewritten.
bool is_loop_invariant(Rewriter& edit, Value value) {
  const Block& block = edit.graph.current_block();
  return block.owner != nullptr && block.owner->is(kLoop) && value->block != &block && !edit.type(value).partial;
}

Value gemm(Rewriter& edit, std::vector<Value> inputs, GemmSettings settings) {
  const Shape a = edit.type(inputs[0]).shape, b = edit.type(inputs[1]).shape;
  if (settings.packed_columns == 0 && is_loop_invariant(edit, inputs[1]) && b.size() > kMostUnrolled &&
      !settings.fits_small_kernel(a, b)) {
    inputs[1] = emit(kPackMatrix, {inputs[1]}, {{"transpose_b", settings.transpose_b}});
    settings.packed_columns = b[settings.transpose_b ? 0 : 1];
  }
  return emit(kGemm, inputs, settings.arguments());
}

Value as_matrix(Rewriter& edit, Value x, int64_t axis) {
  const Shape shape = edit.type(x).shape;
  const int split = checked_axis(axis, shape.rank());
  return edit.reshaped(x, {product(shape, 0, split), product(shape, split, shape.rank())});
}

bool start_product(Rewriter& edit, const Node& node) {
  const Args args = node.args();
  Value result;
  if (node.is(kLinear)) {
    const auto [axis, axis_w] = LinearSettings::of(args);
    const Value x = as_matrix(edit, node.inputs[0], axis);
    const Value w = as_matrix(edit, node.inputs[1], axis_w);
    result = gemm(edit, {x, w, node.inputs[2]}, {.transpose_b = true, .has_bias = true});
  } else {
    const auto [transpose_a, transpose_b] = MatMulSettings::of(args);
    const bool is_batched = edit.type(node.inputs[0]).shape.rank() > 2;
    if (edit.type(node.inputs[1]).shape.rank() > 2 || (is_batched && transpose_a))
      return fuse_strided_product(edit, node);
    result = gemm(edit, {as_matrix(edit, node.inputs[0], -1), node.inputs[1]}, {transpose_a, transpose_b});
  }
  return edit.replace(node, edit.reshaped(result, edit.type(node.output()).shape));
}

// The product that makes `value`, perhaps through a reshape, if nothing else reads it and it has no activation yet.
const Node* open_product(Rewriter& edit, Value value) {
  const Node* view = edit.sole_use_of(value, kReshape);
  if (view != nullptr && edit.type(view->inputs[1]).partial) return nullptr;
  const Node* node = edit.sole_use_of(view != nullptr ? view->inputs[0] : value, kGemm);
  return node != nullptr && GemmSettings::of(node->args()).activation == Activation::kNone ? node : nullptr;
}

bool extend_product(Rewriter& edit, const Node& node, const std::vector<Value>& inputs, const GemmSettings& settings) {
  return edit.replace(node, edit.reshaped(gemm(edit, inputs, settings), edit.type(node.output()).shape));
}

// Whether a term has one element for each of so many rows, into which the leading axes of `shape` are joined.
bool is_column(const Shape& term, const Shape& shape, int64_t rows) {
  const int missing = shape.rank() - term.rank();
  for (int axis = 0; product(shape, 0, axis) < rows; ++axis) {
    if (shape[axis] != (axis < missing ? 1 : term[axis - missing])) return false;
  }
  return term.size() == rows;
}

// A Sub adds the negation of its second input, which pays only if that is a row or a column.
bool fuse_addition(Rewriter& edit, const Node& node) {
  const Shape shape = edit.type(node.output()).shape;
  for (size_t i = node.is(kSub) ? 1 : 2; i-- > 0;) {
    const Node* product = open_product(edit, node.inputs[i]);
    const Value term = node.inputs[1 - i];
    if (product == nullptr || edit.type(node.inputs[i]).shape != shape) continue;
    if (node.is(kSum) && (edit.type(term).partial || edit.type(node.inputs[i]).partial)) continue;
    GemmSettings settings = GemmSettings::of(product->args());
    std::vector<Value> inputs(product->inputs.begin(), product->inputs.end());
    const Shape matrix = edit.type(product->output()).shape;
    const Shape added = edit.type(term).shape;
    const bool is_whole = added.size() == matrix.size();
    const bool is_row = added.rank() > 0 && added.size() == matrix[1] && added[added.rank() - 1] == matrix[1];
    const bool is_first_term = !settings.has_bias && !settings.has_addend;
    const bool pays = !is_whole && matrix.size() >= kCostlyPass;
    if (node.is(kSub) && !pays) continue;
    const auto term_as = [&](const Shape& wanted) { return edit.reshaped(node.is(kSub) ? -term : term, wanted); };
    if (is_row && !settings.has_bias) {
      settings.has_bias = true;
      inputs.insert(inputs.begin() + 2, term_as({matrix[1]}));
    } else if (is_whole && !settings.has_addend) {
      settings.has_addend = true;
      inputs.push_back(term_as(matrix));
    } else if (pays && is_first_term && is_column(added, shape, matrix[0])) {
      settings.has_addend = settings.addend_is_column = true;
      inputs.push_back(term_as({matrix[0], 1}));
    } else {
      continue;
    }
    return extend_product(edit, node, inputs, settings);
  }
  return false;
}

bool fuse_activation(Rewriter& edit, const Node& node, Activation activation) {
  const Node* product = open_product(edit, node.inputs[0]);
  if (product == nullptr) return false;
  GemmSettings settings = GemmSettings::of(product->args());
  settings.activation = activation;
  return extend_product(edit, node, {product->inputs.begin(), product->inputs.end()}, settings);
}

// The Mul that makes `terms`, if storing it would cost a pass over memory.
const Node* needless_product(Rewriter& edit, Value terms) {
  const Node* product = edit.sole_use_of(terms, kMul);
  if (product == nullptr || !edit.types.is_static(*product)) return nullptr;
  const auto is_whole = [&](Value factor) { return edit.type(factor).shape == edit.type(terms).shape; };
  // A chain that makes both factors had better store only their product.
  const auto could_stay_in_chain = [&](Value factor) {
    return edit.uses(factor) == 1 && factor->node != nullptr && factor->node->primitive->has(kElementwise);
  };
  const Values& factors = product->inputs;
  return std::ranges::all_of(factors, is_whole) && !std::ranges::all_of(factors, could_stay_in_chain) ? product
                                                                                                      : nullptr;
}

bool fuse_reduction(Rewriter& edit, const Node& node) {
  const Shape shape = edit.type(node.inputs[0]).shape, result = edit.type(node.output()).shape;
  const Tensor* axes = node.inputs.size() > 1 ? edit.types.constant(node.inputs[1]) : nullptr;
  if (shape.size() < kCostlyPass || (node.inputs.size() > 1 && axes == nullptr)) return false;
  const Node* negation = edit.sole_use_of(node.inputs[0], kNeg);
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  if (negation != nullptr) inputs[0] = negation->inputs[0];
  Value sum;
  if (const Node* product = needless_product(edit, inputs[0])) {
    const Shape kept = node.is(kSumTo) ? result : reduced_shape(shape, axes, true);
    const Arguments arguments{{"kept", std::vector(kept.begin(), kept.end())}, {"mean", node.is(kReduceMean)}};
    sum = edit.reshaped(emit(kSumOfProducts, ValueList(product->inputs), arguments), result);
  } else if (negation != nullptr && edit.uses(inputs[0]) > 1) {
    sum = emit(*node.primitive, inputs, node.arguments);
  } else {
    return false;
  }
  // No sum is -0, which Neg would make of 0.
  return edit.replace(node, negation == nullptr ? sum : emit(kAffine, {sum}, {{"scale", -1}, {"shift", 0}}));
}

bool fuse_node(Rewriter& edit, Node& node) {
  if (!edit.types.is_static(node) || !is_float(edit.type(node.output()).dtype)) return false;
  if (node.is(kLinear) || node.is(kMatMul)) return start_product(edit, node);
  if (node.is(kAdd) || node.is(kSub) || (node.is(kSum) && node.inputs.size() == 2)) return fuse_addition(edit, node);
  if (node.is(kReduceSum) || node.is(kReduceMean) || node.is(kSumTo)) return fuse_reduction(edit, node);
  if (node.is(kRelu)) return fuse_activation(edit, node, Activation::kRelu);
  if (node.is(kTanh)) return fuse_activation(edit, node, Activation::kTanh);
  if (node.is(kSigmoid)) return fuse_activation(edit, node, Activation::kSigmoid);
  return fuse_strided_product(edit, node);
}

// The gradient of a weight that a batch shares is a sum of products, which is one product over all their rows.
bool merge_summed_batch(Rewriter& edit, const Node& sum) {
  const Node* node = edit.sole_use_of(sum.inputs[0], kMatMul);
  if (node == nullptr || !edit.types.is_static(*node) || edit.type(sum.inputs[1]).partial) return false;
  const Shape a = edit.type(node->inputs[0]).shape, b = edit.type(node->inputs[1]).shape;
  const Shape result = edit.type(sum.output()).shape;
  const bool sums_rows =
      MatMulSettings::of(node->args()).sums_rows() && sub_shape(a, 0, a.rank() - 1) == sub_shape(b, 0, b.rank() - 1);
  if (!sums_rows || result != Shape{a[a.rank() - 1], b[b.rank() - 1]}) return false;
  return edit.replace(sum, matmul(as_matrix(edit, node->inputs[0], -1), as_matrix(edit, node->inputs[1], -1), true));
}

bool straighten_node(Rewriter& edit, Node& node) {
  if (!edit.types.is_static(node)) return false;
  if (node.is(kSumTo)) return merge_summed_batch(edit, node);
  if (!node.is(kTranspose) || edit.type(node.output()).shape.rank() != 2) return false;
  const std::span<const int64_t> axes = node.args().integers("axes");
  const Node* product = edit.sole_use_of(node.inputs[0], kMatMul);
  if (product == nullptr || (!axes.empty() && checked_axis(axes[0], 2) == 0)) return false;
  const auto [transpose_a, transpose_b] = MatMulSettings::of(product->args());
  return edit.replace(node, matmul(product->inputs[1], product->inputs[0], !transpose_b, !transpose_a));
}

}  // namespace

void straighten_products(Graph& graph, Types& types) { Rewriter::run(graph, types, straighten_node); }

void fuse_products(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_node); }

}  // namespace backflow
