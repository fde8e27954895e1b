#include "train/criteria.h"

#include <backflow/model.h>
#include <backflow/program.h>

#include <set>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/inline_do.h"
#include "controlflow/lift.h"
#include "controlflow/regions.h"
#include "ops/primitives.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "runtime/provenance.h"
#include "train/model.h"

namespace backflow {
namespace {

Squashing squashing_by(const Operator& op) {
  if (op.type == "Softmax" || op.type == "SoftmaxWithLoss") return Squashing::kSoftmax;
  return op.type == "Sigmoid" ? Squashing::kSigmoid : Squashing::kNone;
}

bool only_reshapes(const Operator& op) {
  constexpr std::string_view kTypes[] = {"Reshape",    "Flatten",   "Squeeze", "Unsqueeze",
                                         "ExpandDims", "Transpose", "ZipMap"};
  const bool is_idle_dropout =
      op.type == "Dropout" && (op.domain == kOnnxDomain ? op.inputs.size() < 3 : Args(op.arguments).flag("is_test"));
  return is_copy(op) || is_idle_dropout || std::ranges::find(kTypes, op.type) != std::end(kTypes);
}

// The operators from a model's last softmax or sigmoid to a blob, on every path.
struct Ending {
  Squashing squashing = Squashing::kNone;
  std::set<const Operator*> operators;
};

// The net must be free of Do.
Ending ending_of(const Net& net, const std::string& blob) {
  const Lifted lifted(net, {}, std::span(&blob, 1), Lifted::PassedOn::kAsCopy);
  const std::vector<std::string> state = state_blobs(net);
  Ending ending;
  std::set<Squashing> kinds;
  std::set<int> seen;
  std::vector<Value> pending{lifted.graph.top().results[0]};
  while (!pending.empty()) {
    Value value = pending.back();
    pending.pop_back();
    if (!seen.insert(value->id).second || value.made_by(kUnset) != nullptr) continue;
    if (value->node == nullptr && value->block->owner == nullptr) {
      // A blob that the net writes has its first value only after a loop of no trips, or an untaken branch.
      if (std::ranges::count(state, value->name) == 0) kinds.insert(Squashing::kNone);
      continue;
    }
    if (value->node == nullptr || !value->node->regions.empty()) {
      for_each_source(value, [&](Value source) { pending.push_back(source); });
      continue;
    }
    const Operator* op = value->node->origin;
    const bool is_first_output = op != nullptr && !op->outputs.empty() && op->outputs[0] == value->name;
    if (is_first_output) ending.operators.insert(op);
    if (!is_first_output || !only_reshapes(*op)) {
      kinds.insert(is_first_output ? squashing_by(*op) : Squashing::kNone);
      continue;
    }
    while (value->node != nullptr && value->node->origin == op) value = value->node->inputs[0];
    pending.push_back(value);
  }
  if (kinds.size() > 1) {
    fail(
        "{} comes from a softmax or a sigmoid on some paths only, so it is neither logits nor probabilities. "
        "Choose an output that holds logits.",
        quote(blob));
  }
  if (!kinds.empty()) ending.squashing = *kinds.begin();
  return ending;
}

std::string logits_of(const std::string& blob) { return "backflow/logits/" + blob; }

// Repeats the ending without its squashing, on blobs of its own. The logarithm of a probability would not do: once
// that has rounded to 0 or 1, the rows that are most wrong get no gradient.
void keep_logits(Net& net, const Ending& ending) {
  std::vector<Operator> operators;
  for (Operator& op : net.operators) {
    for (Argument& argument : op.arguments) {
      if (Net* subnet = argument.net()) keep_logits(*subnet, ending);
    }
    if (ending.operators.contains(&op)) {
      Operator twin{.type = "Identity", .inputs = {op.inputs[0]}, .domain = std::string(kPrimitiveDomain)};
      if (only_reshapes(op)) {
        twin = op;
        twin.inputs[0] = logits_of(op.inputs[0]);
      }
      twin.outputs.resize(only_reshapes(op) ? op.outputs.size() : 1);
      for (size_t i = 0; i < twin.outputs.size(); ++i) twin.outputs[i] = logits_of(op.outputs[i]);
      operators.push_back(std::move(twin));
    }
    operators.push_back(std::move(op));
  }
  net.operators = std::move(operators);
}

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
  std::set<std::string> written;
  for_each_operator(net, [&](const Operator& op) { written.insert(op.outputs.begin(), op.outputs.end()); });
  if (!written.contains(output)) {
    fail("the model writes no blob {} to apply the criterion to.{}", quote(output),
         did_you_mean(output, std::vector(written.begin(), written.end())));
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

// Appends the primitives of a criterion. Like a lowering, it knows no shapes.
class Appender {
 public:
  Appender(Net& net, std::string_view name, std::string output, std::string target)
      : net_(net), name_(name), output_(std::move(output)), target_(std::move(target)) {}

  void cross_entropy(const std::string& logits, bool follows_softmax) {
    const std::string rows_shape = add("Slice", {shape(logits), integers({0}), integers({-1})});
    const std::string labels = add("Reshape", {fitted_target(rows_shape), integers({-1})});
    std::string rows = add("Flatten", {logits}, {{"axis", -1}});
    if (follows_softmax) {
      const std::string sums = add("ReduceSum", {output_, integers({-1})});
      const std::string is_off = add("Less", {number(sums, 1e-2), add("Abs", {affine(sums, 1, -1)})});
      rows = require(rows, add("Not", {is_off}), "the model's softmax must run over the last axis of " + output_);
    }
    const std::string losses = add("SoftmaxLoss", {rows, labels});
    net_.operators.back().outputs.push_back(losses + "/softmax");
    mean(losses, "loss");
    const std::string best = add("ArgMax", {rows}, {{"axis", 1}, {"keep_dims", 0}});
    mean(add("CastLike", {add("Equal", {best, add("CastLike", {labels, best})}), rows}), "accuracy");
  }

  void binary_cross_entropy(const std::string& logits) {
    const std::string given = target_like(logits);
    const std::string at_least_zero = add("LessEqual", {number(given, 0), given});
    const std::string in_range = add("And", {at_least_zero, add("LessEqual", {given, number(given, 1)})});
    const std::string target = require(given, in_range, "the target " + target_ + " must lie between 0 and 1");
    const std::string if_true = add("Mul", {target, add("Softplus", {add("Neg", {logits})})});
    const std::string if_false = add("Mul", {affine(target, -1, 1), add("Softplus", {logits})});
    mean(add("Add", {if_true, if_false}), "loss");
    const std::string says_yes = add("Less", {number(logits, 0), logits});
    const std::string is_right = add("Equal", {says_yes, add("Less", {number(target, 0.5), target})});
    mean(add("CastLike", {is_right, logits}), "accuracy");
  }

  void mean_squared_error() {
    const std::string error = add("Sub", {output_, target_like(output_)});
    mean(add("Mul", {error, error}), "loss");
  }

 private:
  std::string add(const char* type, std::vector<std::string> inputs, Arguments arguments = {}) {
    std::string result = fmt::format("backflow/criterion/{}", net_.operators.size());
    Operator& op = net_.add(type, std::move(inputs), {result}, std::move(arguments));
    op.domain = kPrimitiveDomain;
    op.name = fmt::format("{} of {} and {}", name_, output_, target_);
    return result;
  }
  std::string integers(const std::vector<int64_t>& values) {
    return add("Constant", {}, {{"value", Tensor::from({std::ssize(values)}, values)}});
  }
  std::string number(const std::string& like, double value) { return add("ScalarLike", {like}, {{"value", value}}); }
  std::string shape(const std::string& x) { return add("Shape", {x}); }
  std::string affine(const std::string& x, double scale, double shift) {
    return add("Affine", {x}, {{"scale", scale}, {"shift", shift}});
  }
  std::string require(const std::string& x, const std::string& condition, const std::string& message) {
    return add("Require", {x, condition}, {{"message", message}});
  }
  void mean(const std::string& x, const char* result) {
    add("ReduceMean", {x});
    net_.operators.back().outputs = {result};
    net_.types.erase(result);
    if (std::ranges::find(net_.outputs, result) == net_.outputs.end()) net_.outputs.emplace_back(result);
  }

  // x, whose dimensions must be `dims` for as many as it has, and 1 beyond those. So [N] and [N, 1] fit each other,
  // and nothing is ever broadcast.
  std::string fitted(const std::string& x, const std::string& dims, const std::string& role) {
    const std::string ones = integers(std::vector<int64_t>(Shape::kMaxRank, 1));
    const std::string padded = add("Concat", {dims, ones}, {{"axis", 0}});
    const std::string wanted = add("Slice", {padded, integers({0}), shape(shape(x))});
    return add("ExpectShape", {x, wanted}, {{"role", role}});
  }
  std::string fitted_target(const std::string& dims) { return fitted(target_, dims, "the target " + quote(target_)); }

  std::string target_like(const std::string& scores) {
    const std::string target = fitted_target(shape(scores));
    const std::string checked = fitted(scores, shape(target), "to match the target, the output " + quote(output_));
    return add("CastLike", {add("Reshape", {target, shape(checked)}), checked});
  }

  Net& net_;
  std::string_view name_;
  std::string output_;
  std::string target_;
};

void append_criterion(Net& net, Criterion criterion, const std::string& target, const std::string& output) {
  const std::string scores = output.empty() ? only_output(net) : output;
  net.outputs = final_outputs(net);
  inline_do(net);
  check_names(net, scores, target);
  if (!net.inputs.empty() && std::ranges::find(net.inputs, target) == net.inputs.end()) net.inputs.push_back(target);
  if (criterion == Criterion::kMeanSquaredError) return Appender(net, "mse", scores, target).mean_squared_error();

  const bool is_binary = criterion == Criterion::kBinaryCrossEntropy;
  const Ending ending = ending_of(net, scores);
  if (ending.squashing == (is_binary ? Squashing::kSoftmax : Squashing::kSigmoid)) {
    fail("{} comes from a {}, so its criterion is {}", quote(scores), is_binary ? "softmax" : "sigmoid",
         is_binary ? "cross-entropy, not bce" : "bce, not cross-entropy");
  }
  const bool is_squashed = ending.squashing != Squashing::kNone;
  if (is_squashed) keep_logits(net, ending);
  const std::string logits = is_squashed ? logits_of(scores) : scores;
  if (is_binary) {
    Appender(net, "bce", scores, target).binary_cross_entropy(logits);
  } else {
    Appender(net, "cross-entropy", scores, target).cross_entropy(logits, is_squashed);
  }
}

}  // namespace

Squashing squashing_of(Net net, const std::string& blob) {
  check_nesting(net);
  inline_do(net);
  return ending_of(net, blob).squashing;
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
