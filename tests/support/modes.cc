#include "tests/support/modes.h"

#include <fmt/format.h>

#include <cmath>

namespace backflow::test {
namespace {

template <class Run>
Outcome outcome_of(const TensorMap& inputs, const std::vector<std::string>& fetch, const Run& run) try {
  Workspace workspace;
  workspace.set(inputs);
  run(workspace);
  Outcome outcome;
  for (const std::string& name : fetch) outcome.tensors[name] = workspace.tensor(name);
  return outcome;
} catch (const Error& error) {
  return {.error = error.what()};
}

}  // namespace

std::string name_of(Mode mode) {
  return mode == Mode::kOff ? "steps" : mode == Mode::kBytecode ? "bytecode" : "machine code";
}

Outcome outcome_in(Mode mode, const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch) {
  const WithMode chosen(mode);
  return outcome_of(inputs, fetch,
                    [&](Workspace& workspace) { compile(net, {.fetch = fetch, .threads = 1}).run(workspace); });
}

Outcome outcome_interpreted(const Net& net, const TensorMap& inputs, const std::vector<std::string>& fetch) {
  return outcome_of(inputs, fetch, [&](Workspace& workspace) { run(net, workspace); });
}

std::string difference(const Outcome& actual, const Outcome& expected) {
  if (actual.error != expected.error) return fmt::format("the error is '{}', not '{}'", actual.error, expected.error);
  for (const auto& [name, wanted] : expected.tensors) {
    const Tensor& got = actual.tensors.at(name);
    if (got == wanted) continue;
    if (!is_float(wanted.dtype()) || got.dtype() != wanted.dtype() || got.shape() != wanted.shape()) {
      return fmt::format("'{}' is {}, not {}", name, to_string(got), to_string(wanted));
    }
    const std::vector<double> a = got.to_vector<double>(), b = wanted.to_vector<double>();
    for (size_t i = 0; i < a.size(); ++i) {
      const bool is_same =
          std::isnan(b[i]) ? std::isnan(a[i]) : a[i] == b[i] && std::signbit(a[i]) == std::signbit(b[i]);
      if (!is_same) return fmt::format("element {} of '{}' is {}, not {}", i, name, a[i], b[i]);
    }
  }
  return {};
}

}  // namespace backflow::test
