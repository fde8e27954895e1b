#include "train/criteria.h"

#include <backflow/model.h>
#include <backflow/program.h>

#include <set>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/extender.h"
#include "controlflow/inline_do.h"
#include "ops/shorthand.h"
#include "ops/softmax_loss.h"
#include "runtime/fail.h"
#include "runtime/provenance.h"
#include "runtime/reserved.h"
#include "train/ending.h"
#include "train/label_weight.h"

namespace backflow {
namespace {

constexpr int64_t kIgnoredLabel = -100;

std::string only_output(const Net& net) {
  std::vector<std::string> outputs = final_outputs(net);
  std::erase_if(outputs, [](const std::string& name) { return name == "loss" || name == "accuracy"; });
  if (outputs.size() == 1) return outputs[0];
  std::string list;
  for (const std::string& name : outputs) list += (list.empty() ? " (" : ", ") + quote(name);
  fail("the model has {} outputs{} to apply the criterion to. Name one with --output.", outputs.size(),
       list.empty() ? "" : list + ")");
}

void check_names(const Net& net, const std::string& output, const std::string& target) {
  const std::vector<std::string> blobs = written_blobs(net);
  const std::set<std::string> written(blobs.begin(), blobs.end());
  if (!written.contains(output)) {
    fail("the model writes no blob {} to apply the criterion to.{}", quote(output), did_you_mean(output, blobs));
  }
  if (target.empty() || written.contains(target) || target == "loss" || target == "accuracy") {
    fail("the target cannot be called {}: the model or the criterion writes that blob. Feed it under another name.",
         quote(target));
  }
  for (const std::string& name : free_inputs(net)) {
    if ((name == "loss" || name == "accuracy") && !written.contains(name)) {
      fail("the model has an input {}, which the criterion would overwrite. Rename that input.", quote(name));
    }
  }
}

// The formulas of the criteria. Like lowerings, they know no shapes.
struct Judged {
  struct Figures {
    Value loss, accuracy, label_weight;
  };

  Figures cross_entropy(Value logits) const {
    Graph& graph = output.graph();
    const Value given = as_vector(fitted_target(dimensions(logits, 0, -1)));
    const Value wide = cast(given, DType::kInt64);
    const Value ignored = equal(wide, constant(graph, Tensor::scalar(kIgnoredLabel)));
    Value rows = flatten(logits, -1);
    if (logits != output) {
      const Value sums = reduce(kReduceSum, output, {-1});
      const Value is_off = less(scalar_like(sums, 1e-2), emit(kAbs, {sums + -1.0}));
      const std::string message = "the model's softmax must run over the last axis of " + output_name;
      rows = require(rows, emit(kNot, {is_off}), message.c_str());
    }
    const Value zero = scalar_like(rows, 0), one = scalar_like(rows, 1);
    const Value losses = select(ignored, zero, softmax_loss(rows, select(ignored, scalar_like(given, 0), given)));
    const Value counted = select(ignored, zero, one);
    // Without any label the loss is 0, and so are its gradients.
    const Value count = emit(kMax, {emit(kReduceSum, {counted}), one});
    const Value loss = emit(kReduceSum, {losses}) / count;
    const Value best = emit(kArgMax, {rows}, {{"axis", 1}, {"keep_dims", 0}});
    return {loss, emit(kReduceSum, {cast_like(equal(cast_like(best, wide), wide), rows)}) / count, mean(counted)};
  }

  Figures binary_cross_entropy(Value logits) const {
    const Value given = target_like(logits);
    const Value at_least_zero = emit(kLessEqual, {scalar_like(given, 0), given});
    const Value in_range = emit(kAnd, {at_least_zero, emit(kLessEqual, {given, scalar_like(given, 1)})});
    const Value truth = require(given, in_range, ("the target " + target_name + " must lie between 0 and 1").c_str());
    const Value if_true = truth * emit(kSoftplus, {-logits});
    const Value if_false = emit(kSoftplus, {logits});
    const Value loss = mean(if_true + affine(truth, -1, 1) * if_false);
    const Value says_yes = less(scalar_like(logits, 0), logits);
    return {loss, mean(cast_like(equal(says_yes, less(scalar_like(truth, 0.5), truth)), logits))};
  }

  Figures mean_squared_error() const {
    const Value error = output - target_like(output);
    return {mean(error * error)};
  }

  static Value mean(Value x) { return emit(kReduceMean, {x}); }

  // x, whose dimensions must be `dims` for as many as it has, and 1 beyond those. So [N] and [N, 1] fit each other,
  // and nothing is ever broadcast.
  static Value fitted(Value x, Value dims, const std::string& role) {
    const Value padded = join({dims, integers(x.graph(), std::vector<int64_t>(Shape::kMaxRank, 1))});
    return expect_shape(x, emit(kSlice, {padded, integers(x.graph(), {0}), shape_of(shape_of(x))}), role.c_str());
  }
  Value fitted_target(Value dims) const { return fitted(target, dims, "the target " + quote(target_name)); }

  Value target_like(Value scores) const {
    const Value given = fitted_target(shape_of(scores));
    const Value checked = fitted(scores, shape_of(given), "to match the target, the output " + quote(output_name));
    return cast_like(reshape(given, shape_of(checked)), checked);
  }

  Value output, target;
  const std::string& output_name;
  const std::string& target_name;
};

Lifted lift_for(const Net& net, const std::vector<std::string>& results) {
  return {net, {}, results, Lifted::PassedOn::kAsItself, Lifted::Calls::kKept};
}

// The scores that a cross-entropy takes.
Value logits_for(Criterion criterion, Graph& graph, const Net& net, const std::string& output) {
  const bool is_binary = criterion == Criterion::kBinaryCrossEntropy;
  Ending ending(graph, net, output);
  if (ending.squashing() == (is_binary ? Squashing::kSoftmax : Squashing::kSigmoid)) {
    fail("{} comes from a {}, so its criterion is {}", quote(output), is_binary ? "softmax" : "sigmoid",
         is_binary ? "cross-entropy, not bce" : "bce, not cross-entropy");
  }
  return ending.add_logits();
}

void append_criterion(Net& net, Criterion criterion, const std::string& target, const std::string& output) {
  const std::string scores = output.empty() ? only_output(net) : output;
  net.outputs = final_outputs(net);
  inline_do(net);
  check_names(net, scores, target);
  if (!net.inputs.empty() && std::ranges::find(net.inputs, target) == net.inputs.end()) net.inputs.push_back(target);

  Lifted lifted = lift_for(net, {scores, target});
  Block& top = lifted.graph.top();
  const bool is_squared = criterion == Criterion::kMeanSquaredError;
  const bool is_binary = criterion == Criterion::kBinaryCrossEntropy;
  const Value logits = is_squared ? Value() : logits_for(criterion, lifted.graph, net, scores);
  const Operator origin{.name = fmt::format("{} of {} and {}",
                                            is_squared  ? "mse"
                                            : is_binary ? "bce"
                                                        : "cross-entropy",
                                            scores, target)};
  const Graph::Appending appending(top, &origin);
  const Judged judged{top.results[0], top.results[1], scores, target};
  const auto [loss, accuracy, label_weight] = is_squared  ? judged.mean_squared_error()
                                              : is_binary ? judged.binary_cross_entropy(logits)
                                                          : judged.cross_entropy(logits);

  Extender extender(lifted);
  for (const auto& [value, name] : {std::pair(loss, "loss"), std::pair(accuracy, "accuracy")}) {
    if (!value) continue;
    extender.add_output(value, name);
    net.types.erase(name);
    if (std::ranges::find(net.outputs, name) == net.outputs.end()) net.outputs.emplace_back(name);
  }
  if (label_weight) extender.add_output(label_weight, reserved::kLabelWeight);
  extender.extend(net);
  if (label_weight) mark_means_over_labels(net);
}

}  // namespace

Squashing squashing_of(Net net, const std::string& blob) {
  check_nesting(net);
  inline_do(net);
  Lifted lifted = lift_for(net, {blob});
  return Ending(lifted.graph, net, blob).squashing();
}

std::string scores_of_own_loss(const Net& net) {
  constexpr std::string_view kLosses[] = {"LabelCrossEntropy", "SigmoidCrossEntropyWithLogits",
                                          "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"};
  std::string scores;
  for (const Operator& op : net.operators) {
    if (op.type == "SoftmaxWithLoss") scores = op.outputs.at(0);
    if (std::ranges::find(kLosses, op.type) != std::end(kLosses)) scores = op.inputs.at(0);
  }
  return scores;
}

Net with_criterion(Net net, Criterion criterion, const std::string& target, const std::string& output) {
  validate(net);
  change_on_request(net, {"criterion", std::to_string(static_cast<int>(criterion)), target, output},
                    [&] { append_criterion(net, criterion, target, output); });
  return net;
}

}  // namespace backflow
