// ONNX's losses, and dropout.
#include "ops/channels.h"
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"
#include "ops/softmax_loss.h"

namespace backflow::onnx {
namespace {

// Both losses take (scores, labels, [weights]). `loss_at` is given labels in which 0 stands for those to ignore.
void class_loss(Lowering& op, Value (*loss_at)(Value scores, Value labels)) {
  const Value scores = op.input(0);
  Value labels = expect_shape(op.input(1), join({dimension(scores, 0), dimensions(scores, 2)}), "the labels");
  Value ignored;
  if (op.args.has("ignore_index")) {
    labels = cast(labels, DType::kInt64);
    ignored = equal(labels, number(op.graph, op.args.integer("ignore_index")));
    labels = select(ignored, scalar_like(labels, 0), labels);
  }
  Value losses = loss_at(scores, labels);
  Value weights;
  if (op.has_input(2)) weights = gather(expect_shape(op.input(2), dimension(scores, 1), "the weights"), labels);
  if (ignored) {
    const Value zero = scalar_like(scores, 0);
    losses = select(ignored, zero, losses);
    weights = select(ignored, zero, weights ? weights : scalar_like(scores, 1));
  }
  if (op.has_input(2)) losses = weighted_cost(weights, losses);
  const std::string_view reduction = chosen(op.args, "reduction", {"mean", "sum", "none"});
  if (reduction == "none") return op.set(losses);
  if (reduction == "mean" && !weights) return op.set(emit(kReduceMean, {losses}));
  const Value total = emit(kReduceSum, {losses});
  op.set(reduction == "sum" ? total : total / emit(kReduceSum, {weights}));
}

Value negative_at_label(Value scores, Value labels) {
  const Value own = emit(kGatherElements, {scores, unsqueeze(labels, 1)}, {{"axis", 1}});
  return -reshape(own, shape_of(labels));
}

Value cross_entropy_at_label(Value scores, Value labels) {
  const Value rows = flatten(emit(kChannelsLast, {scores}), -1);
  return reshape(softmax_loss(rows, as_vector(labels)), shape_of(labels));
}

void softmax_cross_entropy(Lowering& op) {
  class_loss(op, cross_entropy_at_label);
  if (op.has_output(1)) op.set(emit(kLogSoftmax, {op.input(0)}, {{"axis", 1}}), 1);
}

void dropout(Lowering& op) {
  const Value x = op.input(0);
  if (opset(op) < 7 && !op.args.flag("is_test")) fail("before opset 7 it is supported only with is_test");
  if (!op.has_input(2)) {
    op.set(x);
    if (!op.has_output(1)) return;
    const Value kept = opset(op) < 10 ? scalar_like(x, 1) : constant(op.graph, Tensor::scalar(true));
    return op.set(broadcast(kept, shape_of(x)), 1);
  }
  const Value asked = op.has_input(1) ? cast_like(as_scalar(op.input(1)), x) : scalar_like(x, 0.5);
  const Value training = as_scalar(op.input(2));
  const Value ratio = select(training, asked, scalar_like(x, 0));
  Value key = op.random_key();
  // The draws still follow the run's seed, and differ from step to step.
  if (op.args.has("seed")) key = key + integers(op.graph, {op.args.integer("seed"), 0});
  const Value mask = emit(kDropoutMask, {key, shape_of(x), ratio});
  op.set(x * mask);
  if (op.has_output(1)) op.set(cast(mask, DType::kBool), 1);
}

}  // namespace

OperatorTable training_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "NegativeLogLikelihoodLoss",
       .doc = "(log probabilities, labels, [class weights]): minus the entry at each label, along axis 1.",
       .inputs = {2, 3},
       .arguments = "reduction ignore_index",
       .lower = [](Lowering& op) { class_loss(op, negative_at_label); }},
      {.name = "SoftmaxCrossEntropyLoss",
       .doc = "(scores, labels, [class weights]) -> (loss, [log probabilities]): the cross-entropy along axis 1.",
       .inputs = {2, 3},
       .outputs = {1, 2},
       .arguments = "reduction ignore_index",
       .lower = softmax_cross_entropy},
      {.name = "Dropout",
       .doc = "(x, [ratio, training]) -> (y, [mask]): in training, zeroes that share of x and scales up the rest.",
       .inputs = {1, 3},
       .outputs = {1, 2},
       .arguments = "ratio seed is_test consumed_inputs",
       .lower = dropout,
       .is_random = [](Args) { return true; }},
  };
  return kTable;
}

}  // namespace backflow::onnx
