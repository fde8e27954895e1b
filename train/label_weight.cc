#include "train/label_weight.h"

#include <algorithm>
#include <map>

#include "controlflow/constructs.h"
#include "controlflow/extender.h"
#include "controlflow/inline_do.h"
#include "ops/onnx/shorthand.h"
#include "ops/registry.h"
#include "ops/shorthand.h"
#include "runtime/reserved.h"
#include "runtime/walk.h"
#include "train/model.h"
#include "train/step.h"

namespace backflow {
namespace {

std::string times_weight(const std::string& mean) { return reserved::kTimesLabelWeight + mean; }

// For each blob, the last operator of the top level that writes it, at any depth.
class LastWriters {
 public:
  explicit LastWriters(const Net& net) {
    int index = -1;
    walk(net.operators, [&](const Operator& op, int depth) {
      if (depth == 0) ++index;
      for (const std::string& name : op.outputs) writers_[name] = index;
      return holds_function(construct_of(op)) ? Walk::kSkip : Walk::kEnter;  // A function has names of its own.
    });
  }

  /// -1 for an input.
  int operator()(const std::string& blob) const {
    const auto found = writers_.find(blob);
    return found == writers_.end() ? -1 : found->second;
  }

 private:
  std::map<std::string, int> writers_;
};

bool is_mean_over_some_labels(const Operator& op) {
  const Args args(op.arguments);
  return op.domain == kOnnxDomain && (op.type == "SoftmaxCrossEntropyLoss" || op.type == "NegativeLogLikelihoodLoss") &&
         args.text("reduction", "mean") == "mean" && (args.has("ignore_index") || op.inputs.size() > 2);
}

bool is_cast_to_float(const Operator& op) {
  if (op.domain != kOnnxDomain || op.type != "Cast" || op.inputs.size() != 1) return false;
  const std::optional<DType> dtype = onnx::element_type(Args(op.arguments), "to");
  return dtype && is_float(*dtype);
}

// Such an operator, if the blob is its loss or a copy or cast of that, and its inputs last to the end of the net.
const Operator* own_mean_over_labels(const Net& net, const LastWriters& writer, const std::string& blob) {
  for (const std::string* name = &blob; writer(*name) >= 0;) {
    const int index = writer(*name);
    const Operator& op = net.operators[index];
    if (std::ranges::any_of(op.inputs, [&](const std::string& input) { return writer(input) >= index; })) break;
    if (!is_copy(op) && !is_cast_to_float(op))
      return is_mean_over_some_labels(op) && op.outputs[0] == *name ? &op : nullptr;
    name = op.inputs.data();
  }
  return nullptr;
}

// The product comes from the operator's sum, since its mean is NaN where no label counts.
void add_weight_of_own_loss(Net& net, Operator loss) {
  std::erase_if(loss.arguments, [](const Argument& argument) { return argument.name == "reduction"; });
  loss.arguments.emplace_back("reduction", "sum");
  loss.outputs = {reserved::kSumOverLabels};
  net.operators.push_back(loss);
  inline_do(net);

  std::vector<std::string> operands = loss.inputs;
  operands[0] = reserved::kSumOverLabels;
  Lifted lifted(net, {}, operands, Lifted::PassedOn::kAsItself, Lifted::Calls::kKept);
  Block& top = lifted.graph.top();
  const Graph::Appending appending(top, &loss);
  const Value sum = top.results[0];
  const Value labels = cast(top.results[1], DType::kInt64);
  const Args args(loss.arguments);
  const Value ignored = args.has("ignore_index")
                            ? equal(labels, constant(lifted.graph, Tensor::scalar(args.integer("ignore_index"))))
                            : less(labels, labels);
  const Value each = operands.size() > 2 ? gather(top.results[2], select(ignored, scalar_like(labels, 0), labels))
                                         : scalar_like(sum, 1);
  const Value weight = emit(kReduceMean, {select(ignored, scalar_like(sum, 0), each)});
  const Value product = sum / cast_like(emit(kReduceProd, {shape_of(labels)}), sum);

  Extender extender(lifted);
  extender.add_output(weight, reserved::kLabelWeight);
  extender.add_output(product, times_weight("loss"));
  extender.extend(net);
}

}  // namespace

void mark_means_over_labels(Net& net) {
  for (const char* mean : {"loss", "accuracy"}) {
    net.add("Mul", {mean, reserved::kLabelWeight}, {times_weight(mean)}).domain = kPrimitiveDomain;
  }
}

LabelWeight::LabelWeight(Net& net, const TrainOptions& options) {
  if (options.losses.size() != 1 || !options.losses[0].seed.empty()) return;
  const std::string& loss = options.losses[0].blob;
  const LastWriters writer(net);
  const auto is_marked = [&](const std::string& blob) {
    return writer(blob) >= 0 && writer(blob) <= writer(times_weight(blob));
  };
  const bool is_criterion = loss == "loss" && is_marked(loss);
  if (!is_criterion) {
    const Operator* own = own_mean_over_labels(net, writer, loss);
    // Gradients are divided by the weight afterwards, so it must not have one itself.
    if (own == nullptr || std::ranges::count(options.wrt, own->inputs.back()) > 0) return;
    add_weight_of_own_loss(net, *own);
  }
  for (const std::string& name : reported_values(options)) {
    weighs_.push_back(name == "loss" || name == loss || (is_criterion && is_marked(name)));
  }
}

TrainOptions LabelWeight::reported(TrainOptions options) const {
  if (!weighs_.empty()) options.metrics.emplace_back(reserved::kLabelWeight);
  return options;
}

TrainOptions LabelWeight::multiplied(TrainOptions options) const {
  if (weighs_.empty()) return options;
  const std::vector<std::string> names = reported_values(options);
  options.metrics.clear();
  for (size_t i = 1; i < names.size(); ++i) {
    options.metrics.push_back(!weighs(i) ? names[i]
                                         : times_weight(names[i] == options.losses[0].blob ? "loss" : names[i]));
  }
  options.losses = {times_weight("loss")};
  return options;
}

void LabelWeight::divide(std::span<double> values) const {
  const double weight = among(values);
  for (size_t i = 0; i < weighs_.size() && weight != 0; ++i) {
    if (weighs_[i]) values[i] /= weight;
  }
}

}  // namespace backflow
