// Multiplies bytes as integers. A lowering knows no types, so it spells that in float64, which is exact too:
//
//   Cast(Cast(MatMul(Cast(a) - Cast(a_zero), Cast(b) - Cast(b_zero)), int64), int32)
//     =>   IntegerProduct(a, a_zero, PackBytes(b), b_zero)
#include <algorithm>
#include <cmath>

#include "kernels/integer_gemm.h"
#include "ops/primitives.h"
#include "ops/settings.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

kernels::IntegerGemm byte_packing_of(const Inference& node) {
  return {.n = node.shape(0)[1], .k = node.shape(0)[0], .b_is_signed = node.dtype(0) == DType::kInt8};
}

constinit const Primitive kPackBytes{
    .name = "PackBytes",
    .infer = [](Inference& node) { node.set(DType::kInt8, {kernels::packed_bytes_size(byte_packing_of(node))}); },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [packing = byte_packing_of(node)](const Operands& at) {
        kernels::pack_bytes(packing, at.inputs[0], at.out<int8_t>());
      };
    },
};

constinit const Primitive kIntegerProduct{
    .name = "IntegerProduct",
    .inputs = 4,
    .infer = [](Inference& node) { node.set(DType::kInt32, {node.shape(0)[0], node.args.integer("columns")}); },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      const kernels::IntegerGemm product{.m = node.shape(0)[0],
                                         .n = node.output().shape[1],
                                         .k = node.shape(0)[1],
                                         .a_is_signed = node.dtype(0) == DType::kInt8,
                                         .b_is_signed = node.args.flag("signed_b"),
                                         .one_zero_for_a = node.shape(1).size() == 1,
                                         .one_zero_for_b = node.shape(3).size() == 1};
      return [product](const Operands& at) {
        kernels::integer_gemm(
            product, {at.inputs[0], at.in<int32_t>(1), at.in<int8_t>(2), at.in<int32_t>(3), at.out<int32_t>()});
      };
    },
    .operations = [](const Inference& node) { return sums_of_products(node.output().shape, node.shape(0)[1]); },
};

// The static node of that primitive which makes the value's elements, in their order.
const Node* behind_views(const Types& types, Value value, const Primitive& primitive) {
  while (value->node != nullptr && value->node->primitive->has(kView) && types.is_static(*value->node))
    value = value->node->inputs[0];
  const Node* node = value.made_by(primitive);
  return node != nullptr && types.is_static(*node) && !types[value].partial ? node : nullptr;
}

// The bytes that a float64 value is a cast of, if any.
Value bytes_behind(const Types& types, Value value) {
  const Node* cast = behind_views(types, value, kCast);
  const DType from = cast == nullptr ? DType::kBool : types[cast->inputs[0]].dtype;
  return from == DType::kInt8 || from == DType::kUint8 ? cast->inputs[0] : Value();
}

bool holds_bytes(const Types& types, Value value) {
  const Tensor* known = types.constant(value);
  const auto is_byte = [](double x) { return x >= INT8_MIN && x <= UINT8_MAX && x == std::trunc(x); };
  return known != nullptr ? std::ranges::all_of(known->values<double>(), is_byte) : bool(bytes_behind(types, value));
}

struct Quantised {
  Value bytes;
  Value zeros;  // in float64, or null
};

// A matrix may have one zero point, or one for each place along all axes but `shared`, which counts from the end.
Quantised as_quantised(const Types& types, Value operand, int shared) {
  const Node* difference = behind_views(types, operand, kSub);
  if (difference == nullptr) return {bytes_behind(types, operand)};
  const Value zeros = difference->inputs[1];
  const Shape &shape = types[operand].shape, &given = types[zeros].shape;
  if (!holds_bytes(types, zeros) || types[difference->inputs[0]].shape.size() != shape.size()) return {};
  const int axis = given.rank() - shared;
  const bool spans_the_rest = types[difference->output()].shape == shape && (axis < 0 || given[axis] == 1) &&
                              given.size() * shape[shape.rank() - shared] == shape.size();
  if (given.size() != 1 && !spans_the_rest) return {};
  return {bytes_behind(types, difference->inputs[0]), zeros};
}

Value zeros_as_integers(Rewriter& edit, Value zeros) {
  if (!zeros) return constant(edit.graph, Tensor::scalar<int32_t>(0));
  const Value bytes = bytes_behind(edit.types, zeros);
  return cast(bytes ? bytes : zeros, DType::kInt32);
}

bool fuse_integer_product(Rewriter& edit, Node& node) {
  const Types& types = edit.types;
  if (!node.is(kCast) || !types.is_static(node) || types[node.output()].dtype != DType::kInt32) return false;
  const Node* whole = behind_views(types, node.inputs[0], kCast);
  if (whole == nullptr || types[whole->output()].dtype != DType::kInt64) return false;
  const Node* matmul = behind_views(types, whole->inputs[0], kMatMul);
  if (matmul == nullptr || types[matmul->output()].dtype != DType::kFloat64) return false;
  const auto [transpose_a, transpose_b] = MatMulSettings::of(matmul->args());
  const Shape left = types[matmul->inputs[0]].shape, right = types[matmul->inputs[1]].shape;
  if (transpose_a || transpose_b || right.rank() != 2 || left.size() == 0 || right.size() == 0) return false;
  const Quantised a = as_quantised(types, matmul->inputs[0], 1), b = as_quantised(types, matmul->inputs[1], 2);
  if (!a.bytes || !b.bytes) return false;
  const Value product =
      emit(kIntegerProduct,
           {edit.reshaped(a.bytes, {left.size() / right[0], right[0]}), zeros_as_integers(edit, a.zeros),
            emit(kPackBytes, {edit.reshaped(b.bytes, right)}), zeros_as_integers(edit, b.zeros)},
           {{"columns", right[1]}, {"signed_b", types[b.bytes].dtype == DType::kInt8}});
  return edit.replace(node, edit.reshaped(product, types[node.output()].shape));
}

}  // namespace

void fuse_integer_products(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_integer_product); }

}  // namespace backflow
