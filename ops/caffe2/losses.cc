// Caffe2's softmax, losses, distances and accuracy.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "ops/normalization.h"
#include "ops/softmax_loss.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

constexpr double kLeastProbability = 1e-20;

Value row_sums(Value matrix) { return reduce(kReduceSum, matrix, {1}); }

// One row for each entry of the first axis. A scalar is one row.
Value batch_rows(Value x) { return flatten(broadcast(x, integers(x.graph(), {1})), 1); }

Value one_for_each_row(Value values, Value matrix, const char* role) {
  return expect_shape(as_vector(values), dimension(matrix, 0), role);
}

// The element of each row that its label names, as a column.
Value labelled(Value matrix, Value labels) {
  return emit(kGatherElements, {matrix, unsqueeze(one_for_each_row(labels, matrix, "the labels"), 1)}, {{"axis", 1}});
}

void softmax(Lowering& op) {
  const Value x = op.input(0);
  const int64_t axis = op.args.integer("axis", 1);
  op.set(axis == -1 ? emit(kSoftmax, {x}) : reshape(emit(kSoftmax, {as_rows(x, axis)}), shape_of(x)));
}

Value softmax_row_losses(const Lowering& op, Value logits) {
  if (!op.args.flag("label_prob")) return softmax_loss(logits, as_vector(op.input(1)));
  const Value logarithms = emit(kLogSoftmax, {logits});
  const Value targets = expect_shape(as_rows(op.input(1), op.args.integer("axis", 1)), shape_of(logits), "the labels");
  return -row_sums(weighted_cost(targets, logarithms));
}

Value weighted_mean(const Lowering& op, Value losses, Value logits) {
  const bool by_batch_size = op.args.flag("average_by_batch_size");
  if (!op.has_input(2)) return mean_of_all(losses);
  const Value weights = one_for_each_row(op.input(2), logits, "the weights");
  const Value terms = weighted_cost(weights, losses);
  if (by_batch_size) return mean_of_all(terms);
  const Value total = emit(kReduceSum, {weights});
  const Value zero = scalar_like(total, 0);
  const Value weightless = equal(total, zero);
  const Value sum = emit(kReduceSum, {terms});
  return select(weightless, zero, sum / select(weightless, scalar_like(total, 1), total));
}

void softmax_with_loss(Lowering& op) {
  const Value logits = as_rows(op.input(0), op.args.integer("axis", 1));
  // Computed apart from the loss, so that fetching them alone needs no labels.
  const Value probabilities = emit(kSoftmax, {logits});
  op.set(reshape(probabilities, shape_of(op.input(0))));
  const Value loss = weighted_mean(op, softmax_row_losses(op, logits), logits);
  const double scale = op.args.real("scale", 1);
  op.set(scale == 1 ? loss : loss * scale, 1);
}

Value floored_log(Value probabilities) { return emit(kLog, {at_least(probabilities, kLeastProbability)}); }

// Rows of the first axis, except that a vector is one row.
Value distribution_rows(Value x) { return flatten(broadcast(x, integers(x.graph(), {1, 1})), 1); }

void label_cross_entropy(Lowering& op) {
  op.set(-floored_log(as_vector(labelled(distribution_rows(op.input(0)), op.input(1)))));
}

void cross_entropy(Lowering& op) {
  const Value rows = distribution_rows(op.input(0));
  const Value targets = expect_shape(distribution_rows(op.input(1)), shape_of(rows), "the labels");
  op.set(-row_sums(targets * floored_log(rows)));
}

void sigmoid_cross_entropy(Lowering& op) {
  const Value x = broadcast(op.input(0), integers(op.graph, {1}));
  const Value targets = second_of_same_shape(op);
  const bool log_trick = op.args.flag("log_D_trick");
  const bool unjoined = op.args.flag("unjoined_lr_loss");
  if (log_trick && unjoined) fail(R"(it takes "log_D_trick" or "unjoined_lr_loss", not both)");
  Value losses;
  if (log_trick) {
    const Value if_true = emit(kSoftplus, {-x});
    losses = affine(targets, 2, -1) * if_true;
  } else if (unjoined) {
    const Value if_false = emit(kSoftplus, {x});
    const Value first = weighted_cost(affine(targets, -1, 1), if_false);
    losses = first - weighted_cost(targets, x);
  } else {
    // Softplus(x) - x * targets would cancel where the answer is sure and right.
    const Value answer = cast_like(less(scalar_like(x, 0), x), x);
    const Value doubt = emit(kSoftplus, {x * affine(answer, -2, 1)});
    losses = weighted_cost(answer - targets, x) + doubt;
  }
  op.set(reduce(kReduceMean, losses, {-1}));
}

Value difference_rows(const Lowering& op) { return batch_rows(op.input(0) - second_of_same_shape(op)); }

void squared_l2_distance(Lowering& op) {
  const Value difference = difference_rows(op);
  op.set(row_sums(difference * difference) * 0.5);
}

void cosine_similarity(Lowering& op) {
  const auto directions = [](Value given) {
    constexpr double kLeastNorm = 1e-6;
    const Value rows = batch_rows(given);
    return rows / at_least(reduce(kReduceNorm, rows, {1}, true), kLeastNorm);
  };
  const Value of_x = directions(op.input(0));
  op.set(row_sums(of_x * directions(second_of_same_shape(op))));
}

// A label's rank is the number of classes that score higher, or the same and come first.
void accuracy(Lowering& op) {
  const Value scores = expect_rank(op.input(0), 2, "the scores");
  const Value own = labelled(scores, op.input(1));
  const Value labels = unsqueeze(cast(as_vector(op.input(1)), DType::kInt64), 1);
  const Value earlier = less(count_to(dimension(scores, 1)), labels);
  const Value tied = emit(kAnd, {equal(own, scores), earlier});
  const Value ranks = row_sums(cast(emit(kOr, {less(own, scores), tied}), DType::kInt64));
  const Value correct = less(ranks, integers(op.graph, {op.args.integer("top_k", 1)}));
  op.set(emit(kReduceMean, {cast_like(correct, scores)}));
}

}  // namespace

OperatorTable loss_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Softmax",
       .doc = "exp(x), scaled to sum to 1 over all the axes from `axis` on.",
       .arguments = "axis",
       .lower = softmax},
      {.name = "SoftmaxWithLoss",
       .doc = "(logits, labels, [row weights]) -> (softmax, loss): the mean cross-entropy, times `scale`. With "
              "`label_prob`, the labels are distributions.",
       .inputs = {2, 3},
       .outputs = 2,
       .arguments = "axis scale label_prob average_by_batch_size only_loss",
       .lower = softmax_with_loss},
      {.name = "LabelCrossEntropy",
       .doc = "(probabilities, labels): -log of each row's probability for its label.",
       .inputs = 2,
       .lower = label_cross_entropy},
      {.name = "CrossEntropy",
       .doc = "(probabilities, targets): -sum(targets * log(probabilities)) of each row.",
       .inputs = 2,
       .lower = cross_entropy},
      {.name = "SigmoidCrossEntropyWithLogits",
       .doc = "(logits, targets): the mean binary cross-entropy along the last axis.",
       .inputs = 2,
       .arguments = "log_D_trick unjoined_lr_loss",
       .lower = sigmoid_cross_entropy},
      {.name = "AveragedLoss",
       .doc = "The mean of all elements.",
       .lower = [](Lowering& op) { op.set(mean_of_all(op.input(0))); }},
      {.name = "SquaredL2Distance",
       .doc = "Half the sum of (x - y)^2 of each row.",
       .inputs = 2,
       .lower = squared_l2_distance},
      {.name = "L1Distance",
       .doc = "The sum of |x - y| of each row.",
       .inputs = 2,
       .lower = [](Lowering& op) { op.set(row_sums(emit(kAbs, {difference_rows(op)}))); }},
      {.name = "DotProduct",
       .doc = "The sum of x * y of each row.",
       .inputs = 2,
       .lower = [](Lowering& op) { op.set(row_sums(batch_rows(op.input(0) * second_of_same_shape(op)))); }},
      {.name = "CosineSimilarity",
       .doc = "The cosine of the angle between each row of x and that of y.",
       .inputs = 2,
       .lower = cosine_similarity},
      {.name = "Accuracy",
       .doc = "(scores, labels): the share of rows whose label is among the `top_k` highest scores.",
       .inputs = 2,
       .arguments = "top_k",
       .lower = accuracy},
  };
  return kTable;
}

}  // namespace backflow::caffe2
