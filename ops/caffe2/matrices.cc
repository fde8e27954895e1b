// Caffe2's matrix products.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"

namespace backflow::caffe2 {
namespace {

// Defaults are left out, which keeps the commonest nodes small.
Arguments axis_arguments(Args args, std::initializer_list<const char*> names) {
  Arguments arguments;
  for (const char* name : names) {
    if (const int64_t axis = args.integer(name, 1); axis != 1) arguments.emplace_back(name, axis);
  }
  return arguments;
}

void fully_connected(Lowering& op) { op.set(emit(kLinear, op.inputs(), axis_arguments(op.args, {"axis", "axis_w"}))); }

void fully_connected_transposed(Lowering& op) {
  const Value weight = emit(kTranspose, {as_rows(op.input(1), op.args.integer("axis_w", 1))});
  op.set(emit(kLinear, {op.input(0), weight, op.input(2)}, axis_arguments(op.args, {"axis"})));
}

void matrix_product(Lowering& op) {
  const Value a = as_rows(op.input(0), op.args.integer("axis_a", 1));
  const Value b = as_rows(op.input(1), op.args.integer("axis_b", 1));
  const Value y = matmul(a, b, op.args.flag("trans_a"), op.args.flag("trans_b"));
  op.set(op.has_input(2) ? reshape(y, shape_of(op.input(2))) : y);
}

// An operand of BatchMatMul. A vector becomes a matrix with one free axis, which the product then drops.
struct Factor {
  Factor(Value x, bool free_axis_first) {
    Graph& graph = x.graph();
    const Value shape = shape_of(x);
    const Value one = integers(graph, {1});
    // 1 for a vector, 0 for more axes, and an error for a scalar.
    const Value rank = shape_of(shape);
    added = cast(equal(require(rank, emit(kLessEqual, {one, rank}), "it takes no scalars"), one), DType::kInt64);
    matrix = emit(kUnsqueeze, {x, if_vector(free_axis_first ? 0 : 1)});
  }
  /// A list that holds `axis` if the operand is a vector, and is empty if not.
  Value if_vector(int64_t axis) const {
    Graph& graph = added.graph();
    return emit(kSlice, {integers(graph, {axis}), integers(graph, {0}), added});
  }

  Value added;
  Value matrix;
};

void batch_product(Lowering& op) {
  const bool transpose_a = op.args.flag("trans_a");
  const bool transpose_b = op.args.flag("trans_b");
  op.args.flag("broadcast");  // It only permits what is always allowed here.
  const Factor a(op.input(0), !transpose_a);
  const Factor b(op.input(1), transpose_b);
  const Value product = matmul(a.matrix, b.matrix, transpose_a, transpose_b);
  // The product of two vectors keeps one axis.
  const Value added_axes = join({a.if_vector(-2), b.if_vector(-1)});
  op.set(emit(kSqueeze, {product, emit(kSlice, {added_axes, integers(op.graph, {0}), integers(op.graph, {1})})}));
}

}  // namespace

OperatorTable matrix_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "FC",
       .doc = "(x, w, b): x times w transposed, plus b. The axes from `axis` on (in w, from `axis_w` on) are a row.",
       .inputs = 3,
       .arguments = "axis axis_w",
       .lower = fully_connected},
      {.name = "FCTransposed",
       .doc = "(x, w, b): as FC, with a weight that is stored transposed.",
       .inputs = 3,
       .arguments = "axis axis_w",
       .lower = fully_connected_transposed},
      {.name = "MatMul",
       .doc = "(a, b, [like]): the product of a and b as matrices, whose columns start at `axis_a` and `axis_b`.",
       .inputs = {2, 3},
       .arguments = "axis_a axis_b trans_a trans_b",
       .lower = matrix_product},
      {.name = "BatchMatMul",
       .doc = "(a, b): multiplies the matrices in the last two axes. The other axes broadcast. Either may be a vector.",
       .inputs = 2,
       .arguments = "trans_a trans_b broadcast",
       .lower = batch_product},
  };
  return kTable;
}

}  // namespace backflow::caffe2
