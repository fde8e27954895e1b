#include "tests/attention/fused.h"

#include <backflow/program.h>

#include <algorithm>
#include <numeric>

#include "tests/kernels/harness.h"
#include "tests/support/modes.h"

namespace backflow::test {
namespace {

testing::AssertionResult all_agree(const TensorMap& actual, const TensorMap& expected, double tolerance) {
  for (const auto& [name, tensor] : expected) {
    testing::AssertionResult result = is_close(actual.at(name), tensor, tolerance);
    if (!result) return result << ", in " << name;
  }
  return testing::AssertionSuccess();
}

}  // namespace

Trial::Trial(const std::function<Array(const NamedArrays&)>& function, TensorMap fed) : inputs(std::move(fed)) {
  std::vector<Input> declared;
  for (const auto& [name, tensor] : inputs) declared.push_back({name, tensor.dtype(), tensor.shape()});
  const auto on_flat = [&](const Flat& flat) {
    NamedArrays named;
    for (size_t i = 0; i < declared.size(); ++i) named[declared[i].name] = flat.leaves[i];
    return flatten(NamedArrays{{"y", function(named)}});
  };
  net = detail::trace(on_flat, declared);
}

Trial Trial::with_gradients(const std::vector<std::string>& wrt) const {
  Trial trial = *this;
  if (!inputs.contains("dy")) {
    const Tensor y = compiled(net, inputs, {"y"}).at("y");
    trial.inputs["dy"] = random_tensor(y.shape(), 9).cast(y.dtype());
  }
  const auto [training, gradients] = differentiate(net, {.losses = {{"y", "dy"}}, .wrt = wrt});
  trial.net = training;
  for (const Gradient& gradient : gradients) trial.fetch.push_back(gradient.name);
  return trial;
}

std::string Trial::kernels() const {
  const WithMode step_by_step(Mode::kOff);
  const ProgramProfile profile;
  compiled(net, inputs, fetch);
  std::vector<std::string> names;
  for (const ProgramProfile::Row& row : profile.rows())
    names.push_back(row.kernel.substr(0, row.kernel.find(' ')) + ' ');
  std::erase(names, "Reshape ");
  std::ranges::sort(names);
  return std::accumulate(names.begin(), names.end(), std::string());
}

testing::AssertionResult Trial::is_fused() const {
  const std::string names = kernels();
  const auto runs = [&](const char* name) { return (' ' + names).find(name) != std::string::npos; };
  if (runs("Softmax") || runs(" Attention ") != (fetch[0] == "y") || runs("AttentionGradient") != inputs.contains("dy"))
    return testing::AssertionFailure() << "it runs " << names;
  return testing::AssertionSuccess();
}

testing::AssertionResult Trial::agrees(double tolerance) const {
  return all_agree(compiled(net, inputs, fetch), interpreted(net, inputs, fetch), tolerance);
}

void Trial::expect_fused_and_right_everywhere(double tolerance) const {
  EXPECT_TRUE(is_fused());
  const TensorMap expected = interpreted(net, inputs, fetch);
  on_every_target([&] { EXPECT_TRUE(all_agree(compiled(net, inputs, fetch), expected, tolerance)); });
}

TensorMap heads_of(const Shape& batch, int64_t queries, int64_t keys, int64_t width, int64_t value_width) {
  const auto matrices = [&](int64_t rows, int64_t columns, unsigned seed) {
    Shape shape = batch;
    shape.push_back(rows);
    shape.push_back(columns);
    return random_tensor(shape, seed);
  };
  return {{"q", matrices(queries, width, 1)}, {"k", matrices(keys, width, 2)}, {"v", matrices(keys, value_width, 3)}};
}

Tensor mask_of(const Shape& shape, const std::function<double(int64_t, int64_t, int64_t)>& element) {
  const int64_t queries = shape[shape.rank() - 2], keys = shape[shape.rank() - 1];
  std::vector<float> values(shape.size());
  for (int64_t i = 0; i < shape.size(); ++i)
    values[i] = static_cast<float>(element(i / keys / queries, i / keys % queries, i % keys));
  return floats(shape, values);
}

Array last_two_swapped(const Array& x) {
  Axes order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[x.rank() - 1], order[x.rank() - 2]);
  return transpose(x, order);
}

Array guarded_by(const Array& weights, const Array& fill) {
  return where(weights != weights, fill, weights);  // NOLINT(misc-redundant-expression)
}

}  // namespace backflow::test
