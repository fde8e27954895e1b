// One of Caffe2's operators with its inputs, as a row of a table of tests.
#pragma once

#include <numeric>

#include "tests/support/nets.h"

namespace backflow::test {

inline Tensor any(const Shape& shape) {
  static unsigned seed = 0;
  return random_tensor(shape, ++seed, -2, 2);
}
inline Tensor positive(const Shape& shape) { return random_tensor(shape, shape.size(), 0.5, 2); }
inline Tensor list(const std::vector<float>& values) { return floats({std::ssize(values)}, values); }
inline Tensor int32s(const std::vector<int32_t>& values) { return Tensor::from({std::ssize(values)}, values); }
/// 1, 2, 3 and so on.
inline Tensor counting(const Shape& shape) {
  std::vector<float> values(shape.size());
  std::iota(values.begin(), values.end(), 1);
  return floats(shape, values);
}

/// Its inputs are called a, b, c and so on, and its outputs y0, y1 and so on.
struct Layer {
  TensorMap fed() const {
    TensorMap tensors;
    for (size_t i = 0; i < inputs.size(); ++i) tensors[input_name(i)] = inputs[i];
    return tensors;
  }
  Net net(size_t output_count) const {
    Net result;
    Operator& op = result.add(type, {}, {}, arguments);
    for (size_t i = 0; i < inputs.size(); ++i) op.inputs.push_back(input_name(i));
    for (size_t i = 0; i < output_count; ++i) op.outputs.push_back("y" + std::to_string(i));
    return result;
  }
  static std::string input_name(size_t i) { return {static_cast<char>('a' + i)}; }

  std::string type;
  std::vector<Tensor> inputs;
  Arguments arguments;
};

/// With the outputs that arithmetic gives.
struct Worked {
  Layer layer;
  std::vector<Tensor> outputs;
};

inline void expect_outputs(const std::vector<Worked>& cases) {
  for (const auto& [layer, expected] : cases) {
    SCOPED_TRACE(layer.type + " giving " + to_string(expected[0]));
    const Net net = layer.net(expected.size());
    const std::vector<std::string>& names = net.operators[0].outputs;
    TensorMap results = interpreted(net, layer.fed(), names);
    for (size_t i = 0; i < names.size(); ++i) EXPECT_TRUE(is_close(results[names[i]], expected[i])) << names[i];
    EXPECT_TRUE(plan_agrees(net, layer.fed(), names));
  }
}

}  // namespace backflow::test
