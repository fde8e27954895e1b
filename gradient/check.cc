// The gradient checker.
#include <backflow/gradient.h>
#include <backflow/program.h>

#include <cmath>
#include <random>
#include <set>

#include "controlflow/declared_types.h"
#include "controlflow/faults.h"
#include "controlflow/interpreter.h"
#include "ops/primitives.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

constexpr double kStep = 1e-6;
constexpr double kRelativeTolerance = 1e-5;
constexpr double kRoundingTolerance = 1e-8;  // of the size of the loss: some dozens of its ulps, divided by the step
constexpr int64_t kElementsSampled = 6;

// The seeded sum of the losses, and the sum of the magnitudes of its terms.
struct Objective {
  double value = 0;
  double magnitude = 0;
};

// Compares the first derivatives of one net. Higher orders are the first derivatives of a differentiated net.
class Checker {
 public:
  Checker(const Net& net, const Workspace& inputs, GradientOptions options)
      : net_(net), inputs_(&inputs), options_(std::move(options)) {
    for (const std::string& name : inputs.names()) {
      const Blob& blob = *inputs.find(name);
      if (blob.is_tensor() && is_float(blob.tensor().dtype())) inputs_.set(name, blob.tensor().cast(DType::kFloat64));
    }
    InterpreterHooks hooks{.all_float64 = true};
    hooks.after_node = [&](const Node& node, std::span<Blob> outputs) {
      if (node.is(kStopGradient)) stopped_.push_back(outputs[0]);
    };
    Workspace results(&inputs_);
    interpret(net_, results, hooks);
    std::erase_if(options_.losses, [&](const Loss& loss) { return !is_float(results.tensor(loss.blob).dtype()); });
    for (Loss& loss : options_.losses) {
      if (!loss.seed.empty()) continue;
      loss.seed = "check/seed";
      while (results.has(loss.seed) || inputs_.has(loss.seed)) loss.seed += '\'';
      inputs_.set(loss.seed, random_like(results.tensor(loss.blob)));
    }
    for (const Loss& loss : options_.losses) seeds_.push_back(results.tensor(loss.seed));
    centre_ = objective(results);
  }

  bool has_float_loss() const { return !options_.losses.empty(); }
  const Workspace& inputs() const { return inputs_; }

  Differentiated compare(GradientCheck& check) {
    Differentiated backward = differentiate(net_, options_);
    Workspace results(&inputs_);
    interpret(backward.net, results, {.all_float64 = true});
    for (const auto& [blob, name] : backward.gradients) {
      const Tensor& gradient = results.tensor(name);
      const int64_t size = gradient.size();
      if (size > kElementsSampled) compare_along(blob, gradient, random_like(gradient), "a random direction", check);
      for (int64_t i = 0; i < std::min(size, kElementsSampled); ++i) {
        const int64_t element = size > kElementsSampled ? static_cast<int64_t>(random_() % size) : i;
        Tensor direction = Tensor::zeros(DType::kFloat64, gradient.shape());
        direction.mutable_data<double>()[element] = 1;
        compare_along(blob, gradient, direction, fmt::format("element {}", element), check);
      }
    }
    return backward;
  }

 private:
  Tensor random_like(const Tensor& like) {
    Tensor tensor = Tensor::uninitialized(DType::kFloat64, like.shape());
    std::generate_n(tensor.mutable_data<double>(), tensor.size(), [&] { return std::ldexp(random_(), -31) - 1; });
    return tensor;
  }

  static void add_products(const Tensor& a, const Tensor& b, Objective& sum) {
    if (a.shape() != b.shape()) fail("a seed must have the shape of its loss: {} and {}", describe(a), describe(b));
    for (int64_t i = 0; i < a.size(); ++i) {
      const double term = a.data<double>()[i] * b.data<double>()[i];
      sum.value += term;
      sum.magnitude += std::abs(term);
    }
  }

  Objective objective(const Workspace& results) const {
    Objective sum;
    for (size_t i = 0; i < seeds_.size(); ++i) add_products(seeds_[i], results.tensor(options_.losses[i].blob), sum);
    return sum;
  }

  double objective_at(const std::string& blob, const Tensor& direction, double step) const {
    Tensor moved = inputs_.tensor(blob);
    auto* values = moved.mutable_data<double>();
    for (int64_t i = 0; i < moved.size(); ++i) values[i] += step * direction.data<double>()[i];
    Workspace results(&inputs_);
    results.set(blob, moved);
    // To a gradient, what passes a StopGradient is a constant, so it must not move here either.
    size_t next = 0;
    InterpreterHooks hooks{.all_float64 = true};
    hooks.after_node = [&](const Node& node, std::span<Blob> outputs) {
      if (node.is(kStopGradient) && next < stopped_.size()) outputs[0] = stopped_[next++];
    };
    interpret(net_, results, hooks);
    return objective(results).value;
  }

  void compare_along(const std::string& blob, const Tensor& gradient, const Tensor& direction, std::string_view where,
                     GradientCheck& check) const {
    if (!check.holds()) return;
    Objective slope;
    add_products(gradient, direction, slope);
    const double right = (objective_at(blob, direction, kStep) - centre_.value) / kStep;
    const double left = (centre_.value - objective_at(blob, direction, -kStep)) / kStep;
    const double central = (left + right) / 2;
    const double error = std::abs(slope.value - central);
    // In the middle of a jump both sides agree, on a slope that grows as the step shrinks.
    const auto is_unsettled = [&] {
      const double rise = objective_at(blob, direction, kStep / 4) - objective_at(blob, direction, -kStep / 4);
      return error <= 2 * std::abs(rise / (kStep / 2) - central);
    };
    if (error <= kRelativeTolerance * std::abs(central) + kRoundingTolerance * (1 + centre_.magnitude)) {
      ++check.compared;
    } else if (!std::isfinite(central) || error <= std::abs(left - right) || is_unsettled()) {
      ++check.skipped;
    } else {
      check.fault = fmt::format("by {}, {}: the gradient is {:.9g}, but finite differences give {:.9g}", quote(blob),
                                where, slope.value, central);
    }
  }

  const Net& net_;
  Workspace inputs_;
  GradientOptions options_;
  std::vector<Tensor> seeds_;  // constants to a gradient, even those that the net computes
  std::vector<Blob> stopped_;
  Objective centre_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a check should repeat.
};

// Checks each operator alone, on the values that it first meets.
std::string blame(const Net& net, const Workspace& inputs) {
  std::string verdict;
  std::set<const Operator*> seen;
  InterpreterHooks hooks{.all_float64 = true};
  hooks.before_operator = [&](const Operator& op, const TensorMap& read) {
    const auto is_read = [&](const std::string& name) { return read.contains(name); };
    if (!verdict.empty() || !seen.insert(&op).second || !std::all_of(op.inputs.begin(), op.inputs.end(), is_read))
      return;
    GradientOptions options{.losses = {op.outputs.begin(), op.outputs.end()}};
    for (const auto& [name, tensor] : read) {
      if (is_float(tensor.dtype())) options.wrt.push_back(name);
    }
    if (options.wrt.empty()) return;
    Workspace alone;
    alone.set(read);
    const Net single{.operators = {op}};
    Checker checker(single, alone, options);
    GradientCheck check;
    if (checker.has_float_loss()) checker.compare(check);
    if (!check.holds())
      verdict = fmt::format("The first rule that disagrees is that of {}, {}.", label(op), check.fault);
  };
  Workspace results(&inputs);
  interpret(net, results, hooks);
  return verdict.empty() ? "No operator's rule disagrees on its own." : verdict;
}

void check_from(const Net& net, const Workspace& inputs, const GradientOptions& options, int order, int last_order,
                GradientCheck& check) {
  Checker checker(net, inputs, options);
  if (!checker.has_float_loss()) fail("no loss is a float");
  const Differentiated backward = checker.compare(check);
  if (!check.holds()) {
    check.fault =
        fmt::format("A derivative of order {} is wrong, {}.\n{}", order, check.fault, blame(net, checker.inputs()));
  } else if (order < last_order) {
    GradientOptions next{.wrt = options.wrt};
    for (const Gradient& gradient : backward.gradients) next.losses.emplace_back(gradient.name);
    check_from(backward.net, checker.inputs(), next, order + 1, last_order, check);
  }
}

}  // namespace

GradientCheck check_gradients(const Net& net, const Workspace& workspace, const GradientOptions& options, int order) {
  if (order < 1) fail("the order of a derivative is at least 1, not {}", order);
  validate(net);
  check_declared_types(net, workspace);
  GradientCheck check;
  check_from(net, workspace, options, 1, order, check);
  if (check.holds() && check.compared == 0 && check.skipped > 0) {
    check.fault = "Nothing could be compared: at these inputs the loss is not finite, or not differentiable.";
  }
  return check;
}

}  // namespace backflow
