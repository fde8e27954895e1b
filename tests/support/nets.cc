#include "tests/support/nets.h"

#include <cmath>
#include <random>

#include "tests/support/modes.h"

namespace backflow::test {
namespace {

TensorMap fetched(const Workspace& workspace, const std::vector<std::string>& fetch) {
  TensorMap tensors;
  for (const std::string& name : fetch) tensors[name] = workspace.tensor(name);
  return tensors;
}

}  // namespace

Tensor random_tensor(const Shape& shape, unsigned seed, double low, double high) {
  std::mt19937 random(seed);
  Tensor tensor = Tensor::uninitialized(DType::kFloat32, shape);
  std::generate_n(tensor.mutable_data<float>(), tensor.size(),
                  [&] { return low + (high - low) * std::ldexp(random(), -32); });
  return tensor;
}

TensorMap interpreted(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch) {
  Workspace workspace;
  workspace.set(inputs);
  run(net, workspace);
  return fetched(workspace, fetch);
}

TensorMap compiled(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch) {
  Workspace workspace;
  workspace.set(inputs);
  compile(net, {.fetch = fetch}).run(workspace);
  return fetched(workspace, fetch);
}

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape() ||
      (!is_float(actual.dtype()) && actual != expected)) {
    return testing::AssertionFailure() << to_string(actual) << " is not " << to_string(expected);
  }
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  for (size_t i = 0; i < got.size(); ++i) {
    const bool matches = std::isfinite(wanted[i])
                             ? std::abs(got[i] - wanted[i]) <= tolerance * (1 + std::abs(wanted[i]))
                             : got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]));
    if (!matches) return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not " << wanted[i];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult plan_agrees(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch,
                                     double tolerance) {
  const TensorMap expected = interpreted(net, inputs, fetch);
  // Small tensors would otherwise never meet the kernels.
  for (const Mode mode : kModes) {
    const WithMode chosen(mode);
    const Program program = compile(net, {.fetch = fetch});
    for (const char* which : {"first", "second"}) {
      Workspace workspace;
      workspace.set(inputs);
      program.run(workspace);
      for (const auto& [name, tensor] : expected) {
        testing::AssertionResult result = is_close(workspace.tensor(name), tensor, tolerance);
        if (!result) return result << ", in '" << name << "' after the " << which << " run as " << name_of(mode);
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult gradients_hold(const Net& net, const TensorMap& inputs, const GradientOptions& options,
                                        int order, double tolerance) {
  Workspace workspace;
  workspace.set(inputs);
  const GradientCheck check = check_gradients(net, workspace, options, order);
  if (!check.holds()) return testing::AssertionFailure() << check.fault;

  // Seeds of ones would hide a gradient that lands on the wrong element.
  GradientOptions seeded = options;
  TensorMap fed = inputs;
  run(net, workspace);
  for (Loss& loss : seeded.losses) {
    if (!loss.seed.empty()) continue;
    const Tensor& value = workspace.tensor(loss.blob);
    fed[loss.seed = "seed of " + loss.blob] = random_tensor(value.shape(), fed.size()).cast(value.dtype());
  }
  const auto [training, gradients] = differentiate(net, seeded);
  std::vector<std::string> fetch;
  fetch.reserve(options.losses.size() + gradients.size());
  for (const Loss& loss : options.losses) fetch.push_back(loss.blob);
  for (const Gradient& gradient : gradients) fetch.push_back(gradient.name);
  return plan_agrees(training, fed, fetch, tolerance);
}

}  // namespace backflow::test
