// Caffe2's elementwise operators.
#include "ops/caffe2/tables.h"
#include "ops/primitives.h"

namespace backflow::caffe2 {

OperatorTable elementwise_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Copy", .doc = "Passes a blob on.", .primitive = &kIdentity},
      {.name = "Scale",
       .doc = "x * scale",
       .arguments = "scale",
       .lower = [](Lowering& op) { op.set(op.input(0) * op.args.real("scale", 1)); }},
  };
  return kTable;
}

}  // namespace backflow::caffe2
