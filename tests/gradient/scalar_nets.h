// Nets on scalars, whose values and derivatives can be worked out by hand.
#pragma once

#include <map>

#include "tests/support/nets.h"

namespace backflow::test {

using Names = std::vector<std::string>;
using Numbers = std::map<std::string, float>;

/// A body of one operator.
inline Net::Body does(const std::string& type, const Names& inputs, const std::string& output) {
  return [=](Net& net) { net.add(type, inputs, {output}); };
}

/// Also feeds the conditions `yes` and `no`, and the floats `zero` and `one`.
inline TensorMap scalars(const Numbers& numbers) {
  TensorMap tensors{{"yes", Tensor::scalar(true)},
                    {"no", Tensor::scalar(false)},
                    {"zero", Tensor::scalar(0.0F)},
                    {"one", Tensor::scalar(1.0F)}};
  for (const auto& [name, value] : numbers) tensors[name] = Tensor::scalar(value);
  return tensors;
}

/// Runs `body` as many times as the blob `trips` says.
inline void repeat(Net& net, const std::string& trips, const Net::Body& body) {
  const std::string counter = trips + "_done";
  net.add("Copy", {"zero"}, {counter});
  net.add_while("go", does("LT", {counter, trips}, "go"), [&](Net& trip) {
    body(trip);
    trip.add("Add", {counter, "one"}, {counter});
  });
}

/// Both the interpreter and the plan leave these values.
inline testing::AssertionResult gives(const Net& net, const Numbers& inputs, const Numbers& expected) {
  Names fetch;
  for (const auto& entry : expected) fetch.push_back(entry.first);
  for (const auto runner : {interpreted, compiled}) {
    const TensorMap results = runner(net, scalars(inputs), fetch);
    for (const auto& [name, value] : expected) {
      auto same = is_close(results.at(name).cast(DType::kFloat32).reshaped({}), Tensor::scalar(value));
      if (!same) return same << ", in '" << name << (runner == compiled ? "', compiled" : "', interpreted");
    }
  }
  return testing::AssertionSuccess();
}

/// The training net of the loss `y`.
inline Net trained(const Net& net, const Names& wrt) { return differentiate(net, {.losses = {"y"}, .wrt = wrt}).net; }

}  // namespace backflow::test
