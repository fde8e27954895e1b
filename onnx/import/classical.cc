#include "onnx/import/classical.h"

#include <algorithm>
#include <ranges>

#include "graph/args.h"
#include "runtime/fail.h"

namespace backflow::onnx {
namespace {

void drop_argument(Operator& op, std::string_view name) {
  std::erase_if(op.arguments, [&](const Argument& argument) { return argument.name == name; });
}

// ZipMap's labels are only counted.
void refuse_strings(Operator& op) {
  if (op.type == "ZipMap") return;
  std::erase_if(op.arguments, [](const Argument& argument) {
    if (!argument.name.ends_with("_strings")) return false;
    if (std::holds_alternative<std::monostate>(argument.value)) return true;
    fail("it has {}, and no tensor here holds strings. Fit the model on integers in their place.",
         quote(argument.name));
  });
}

void make_weights_inputs(Reader& reader, const Call& call, Operator& op) {
  if (op.inputs.size() != 1 || op.outputs.empty()) fail("it takes 1 input, and has at least 1 output");
  for (const std::string_view name : {"coefficients", "intercepts"}) {
    const std::span<const float> values = Args(op.arguments).reals(name);
    if (!values.empty()) {
      op.inputs.push_back(reader.fresh(fmt::format("{}/{}", op.outputs.back(), name)));
      reader.add_initializer(op.inputs.back(),
                             Tensor::from<float>({std::ssize(values)}, {values.begin(), values.end()}),
                             *call.attributes.at(name).proto);
    }
    if (op.inputs.size() == 1) fail("it has no coefficients");
    drop_argument(op, name);
  }
}

bool is_softmax_of_rows(const Net& net, const std::string& blob) {
  return std::ranges::any_of(std::views::reverse(net.operators), [&](const Operator& op) {
    return op.type == "Softmax" && op.version >= 13 && op.outputs == Names{blob} && op.arguments.empty();
  });
}

}  // namespace

void add_classical(Reader& reader, const Call& call, Operator op, Net& net) {
  op.version = kNewestOpset;
  refuse_strings(op);
  if (op.type == "Normalizer" && Args(op.arguments).text("norm", "") == "L1" && op.inputs.size() == 1 &&
      is_softmax_of_rows(net, op.inputs[0])) {
    op.type = "Identity";
    drop_argument(op, "norm");
  }
  const bool is_classifier = op.type == "LinearClassifier";
  if (!is_classifier && op.type != "LinearRegressor") return net.operators.push_back(std::move(op));

  make_weights_inputs(reader, call, op);
  const std::string_view transform = Args(op.arguments).text("post_transform", "");
  if ((transform != "SOFTMAX" && transform != "LOGISTIC") || op.outputs.size() != (is_classifier ? 2 : 1)) {
    return net.operators.push_back(std::move(op));
  }
  Operator squashing = op;
  squashing.type = transform == "SOFTMAX" ? "Softmax" : "Sigmoid";
  squashing.arguments.clear();
  squashing.outputs = {op.outputs.back()};
  op.outputs.back() = reader.fresh(op.outputs.back() + "/scores");
  squashing.inputs = {op.outputs.back()};
  drop_argument(op, "post_transform");
  net.operators.push_back(std::move(op));
  net.operators.push_back(std::move(squashing));
}

}  // namespace backflow::onnx
