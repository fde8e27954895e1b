// Caffe2's smaller layers: dropout, and rearranging the channels and pixels of images.
#include "ops/caffe2/images.h"
#include "ops/caffe2/tables.h"
#include "ops/channels.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

void lower_dropout(Lowering& op) {
  const Value x = op.input(0);
  const double ratio = op.args.real("ratio", 0.5);
  if (!(ratio >= 0 && ratio < 1)) fail("the ratio must be at least 0 and below 1, not {}", ratio);
  if (op.args.integer("is_test") != 0) {
    op.set(x);
    if (op.has_output(1)) op.set(broadcast(constant(op.graph, Tensor::scalar(true)), shape_of(x)), 1);
    return;
  }
  const Value mask = emit(kDropoutMask, {op.random_key(), shape_of(x), scalar_like(x, ratio)});
  op.set(x * mask);
  if (op.has_output(1)) op.set(cast(mask, DType::kBool), 1);
}

}  // namespace

OperatorTable layer_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Dropout",
       .doc = "x -> (y, [mask]): unless `is_test`, zeroes a random share `ratio` of x and scales the rest up.",
       .outputs = {1, 2},
       .arguments = "ratio is_test",
       .lower = lower_dropout,
       .is_random = [](Args args) { return !args.flag("is_test"); }},
      {.name = "NCHW2NHWC", .doc = "Moves the channel axis to the end.", .primitive = &kChannelsLast},
      {.name = "NHWC2NCHW", .doc = "Moves the last axis to place 1.", .primitive = &kChannelsFirst},
  };
  return kTable;
}

}  // namespace backflow::caffe2
