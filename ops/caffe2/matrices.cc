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
  };
  return kTable;
}

}  // namespace backflow::caffe2
