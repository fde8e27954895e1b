// Whatever a net is, the interpreter, a plan, an exported file and finite differences must not contradict each other.
#include <backflow/backflow.h>

#include <cmath>
#include <set>

#include "controlflow/constructs.h"
#include "controlflow/declared_types.h"
#include "controlflow/interpreter.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "tests/fuzz/targets.h"
#include "tests/support/modes.h"
#include "tests/support/scratch.h"

namespace backflow::fuzz {
namespace {

using Names = std::vector<std::string>;

void feed_declared_inputs(Net& net) {
  Dice dice(1);
  for (const std::string& name : net.inputs) {
    if (net.initializers.contains(name)) continue;
    const TensorType type = net.types.contains(name) ? net.types[name] : TensorType();
    Shape shape = type.shape.value_or(Shape{2});
    for (int axis = 0; axis < shape.rank(); ++axis) shape[axis] = shape[axis] < 0 ? 2 : shape[axis];
    Tensor values = Tensor::uninitialized(DType::kFloat64, shape);
    std::generate_n(values.mutable_data<double>(), values.size(), [&] { return (dice.below(1999) + 1) / 1001.0; });
    net.initializers[name] = values.cast(type.dtype);
  }
}

// Fetching no others leaves the passes free to fuse.
Names unread_outputs(const Net& net, const Workspace& results) {
  std::set<std::string> unread;
  for (const Operator& op : net.operators) {
    for (const std::string& name : op.inputs) unread.erase(name);
    unread.insert(op.outputs.begin(), op.outputs.end());
  }
  std::erase_if(unread,
                [&](const std::string& name) { return !results.has(name) || !results.find(name)->is_tensor(); });
  return {unread.begin(), unread.end()};
}

// Relative to the largest element, since sums cancel.
double distance(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) return INFINITY;
  const std::vector<double> a = actual.to_vector<double>();
  const std::vector<double> b = expected.to_vector<double>();
  double size = 1;
  double gap = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    size = std::max(size, std::abs(b[i]));
    gap = std::isfinite(a[i]) ? std::max(gap, std::abs(a[i] - b[i])) : INFINITY;
  }
  return gap / size;
}

// A run of the interpreter, to hold others against.
class Reference {
 public:
  explicit Reference(const Net& net) : net_(net) {
    for (const auto& [name, tensor] : net.initializers) look_at(tensor);
    InterpreterHooks hooks;
    hooks.after_node = [&](const Node&, std::span<Blob> outputs) {
      for (const Blob& blob : outputs) look_at(blob);
    };
    interpret(net, results_, hooks);
  }

  const Workspace& results() const { return results_; }
  /// Whether all its numbers were far from overflow.
  bool is_tame() const { return is_tame_; }
  bool has_empty_axis() const { return has_empty_axis_; }

  void expect(const std::string& name, const Tensor& actual, std::string_view source) const {
    constexpr double kTolerance = 1e-3;
    const Tensor& expected = results_.tensor(name);
    const double gap = is_tame_ ? distance(actual, expected) : 0;
    if (gap <= kTolerance || is_sensitive(name, kTolerance / 3)) return;
    throw Finding(fmt::format("{} is {} from {}, and {} from the interpreter:\n{}", quote(name), to_string(actual),
                              source, to_string(expected), to_text(net_)));
  }

  /// Whether rounding each result in another way moves this one so far.
  bool is_sensitive(const std::string& name, double far) const {
    Dice dice(1);
    InterpreterHooks hooks;
    hooks.after_node = [&](const Node&, std::span<Blob> outputs) {
      for (Blob& blob : outputs) {
        if (!blob.is_tensor() || !is_float(blob.tensor().dtype())) continue;
        std::vector<double> values = blob.tensor().to_vector<double>();
        for (double& value : values) value += (std::abs(value) + 0.1) * (dice.chance(2) ? 1e-6 : -1e-6);
        blob = Tensor::from(blob.tensor().shape(), values).cast(blob.tensor().dtype());
      }
    };
    for (int attempt = 0; attempt < 8; ++attempt) {
      Workspace shaken;
      try {
        interpret(net_, shaken, hooks);
        if (distance(shaken.tensor(name), results_.tensor(name)) > far) return true;
      } catch (const Error&) {
        return true;
      }
    }
    return false;
  }

 private:
  void look_at(const Blob& blob) {
    if (!blob.is_tensor() || !is_float(blob.tensor().dtype())) return;
    has_empty_axis_ |= blob.tensor().size() == 0;
    for (const double value : blob.tensor().to_vector<double>()) is_tame_ &= std::abs(value) < 1e3;
  }

  const Net& net_;
  Workspace results_;
  bool is_tame_ = true;
  bool has_empty_axis_ = false;
};

void compare_plan(const Net& net, const Reference& reference, const Names& fetch) {
  if (fetch.empty()) return;
  std::vector<test::Outcome> outcomes;
  for (const test::Mode mode : test::kModes) {
    const test::Outcome& actual = outcomes.emplace_back(test::outcome_in(mode, net, {}, fetch));
    if (actual.error.find("The limit is") != std::string::npos) return;
    if (!actual.error.empty() && reference.is_tame() && !reference.is_sensitive(fetch[0], INFINITY)) {
      throw Finding(fmt::format("only the plan fails, as {}: {}\n{}", test::name_of(mode), actual.error, to_text(net)));
    }
    for (const auto& [name, tensor] : actual.tensors) reference.expect(name, tensor, test::name_of(mode));
  }
  // However wild the numbers are.
  if (const std::string gap = test::difference(outcomes[2], outcomes[1]); !gap.empty()) {
    throw Finding(fmt::format("machine code against bytecode: {}\n{}", gap, to_text(net)));
  }
}

// Export may refuse a net. What it writes must mean the same.
void compare_export(const Net& net, const Reference& reference, const Names& fetch) {
  if (fetch.empty()) return;
  const test::Scratch folder;
  try {
    export_onnx(net, folder.path("net.onnx"), {.fetch = fetch});
  } catch (const Error&) {
    return;
  }
  if (!reference.is_tame() || reference.has_empty_axis() || reference.results().has(kRandomState)) return;
  Net exported;
  Workspace actual;
  try {
    exported = load_net(folder.path("net.onnx"));
    run(exported, actual);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("The limit is") != std::string_view::npos) return;
    throw Finding(fmt::format("only the exported file fails: {}\n{}", error.what(), to_text(net)));
  }
  for (size_t i = 0; i < fetch.size(); ++i) reference.expect(fetch[i], actual.tensor(exported.outputs.at(i)), "ONNX");
}

GradientOptions float_paths(const Net& net, const Workspace& results, const Names& fetch) {
  GradientOptions options;
  for (const std::string& name : fetch) {
    if (is_float(results.tensor(name).dtype())) options.losses.emplace_back(name);
  }
  for (const Operator& op : net.operators) {
    for (const std::string& name : op.inputs) {
      const auto found = net.initializers.find(name);
      if (found != net.initializers.end() && is_float(found->second.dtype()) && options.wrt.size() < 4 &&
          std::ranges::count(options.wrt, name) == 0) {
        options.wrt.push_back(name);
      }
    }
  }
  return options;
}

void compare_differences(const Net& net, const GradientOptions& options, int order) {
  // ONNX declares their scales and regions to have no gradient.
  if (any_operator(net, [](const Operator& op) { return op.type == "Resize" || op.type == "Upsample"; })) return;
  Workspace inputs;
  inputs.set(net.initializers);
  // A whole number often lies on a kink.
  Dice dice(1);
  for (const std::string& name : options.wrt) {
    std::vector<double> values = inputs.tensor(name).to_vector<double>();
    for (double& value : values) value += 1e-3 * static_cast<double>(1 + dice.below(997)) / 997;
    inputs.set(name, Tensor::from(inputs.tensor(name).shape(), values).cast(inputs.tensor(name).dtype()));
  }
  const GradientCheck check = check_gradients(net, inputs, options, order);
  if (check.fault.starts_with("A derivative")) throw Finding(check.fault + "\n" + to_text(net));
}

}  // namespace

void exercise(Net net) {
  feed_declared_inputs(net);
  validate(net);
  check_declared_types(net, Workspace());
  std::optional<Reference> forward;
  try {
    forward.emplace(net);
  } catch (const Error&) {
    // The fast path must be as safe with a net that fails.
    Workspace workspace;
    if (!net.operators.empty()) compile(net, {.fetch = net.operators.back().outputs, .threads = 1}).run(workspace);
    throw;
  }
  const Names fetch = unread_outputs(net, forward->results());
  compare_plan(net, *forward, fetch);

  // One of the costly checks for each net, and always the same one.
  const size_t choice = std::hash<std::string>()(to_text(net)) % 4;
  if (choice == 0) compare_export(net, *forward, fetch);
  const GradientOptions options = float_paths(net, forward->results(), fetch);
  if (options.losses.empty() || options.wrt.empty()) return;
  const auto [training, gradients] = differentiate(net, options);
  Names names;
  for (const Gradient& gradient : gradients) names.push_back(gradient.name);
  const Reference backward(training);
  compare_plan(training, backward, names);
  if (choice == 1) compare_export(training, backward, names);
  if (choice == 2 && backward.is_tame()) compare_differences(net, options, net.operators.size() < 4 ? 2 : 1);
}

}  // namespace backflow::fuzz
