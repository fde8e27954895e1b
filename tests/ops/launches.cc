#include "tests/ops/launches.h"

#include <cstring>

#include "controlflow/lift.h"
#include "exec/launch.h"
#include "graph/evaluator.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

std::string fault_in(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// As in a plan, the kernel is made without the values that the type rule does not ask for.
Launch launch_for(const Node& node, const Inference& knowing_all) {
  std::vector<Type> inputs, outputs(node.outputs.size());
  std::vector<const Type*> pointers;
  inputs.reserve(node.inputs.size());
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    pointers.push_back(&inputs.emplace_back(knowing_all.input(i)));
    if (!knowing_all.read_value(i)) inputs.back().value.reset();
  }
  Inference inference(node.args(), pointers, outputs);
  node.primitive->infer(inference);
  return prepare_launch(node, inference);
}

// Output 0 lies on a copy of the input `donor`, unless that is negative.
std::vector<Tensor> run_kernel(const Node& node, const Launch& launch, std::span<const Blob> inputs, int donor) {
  std::vector<const void*> in;
  for (const Blob& input : inputs) in.push_back(input.tensor().bytes());
  std::vector<Tensor> results;
  std::vector<void*> out;
  for (const Type& type : launch.types) {
    Tensor& result = results.emplace_back(Tensor::uninitialized(type.dtype, type.shape));
    const int source = node.primitive->has(kUpdate) ? static_cast<int>(out.size()) : out.empty() ? donor : -1;
    out.push_back(std::memset(result.mutable_bytes(), 0x7f, result.byte_size()));
    if (source >= 0) in[source] = std::memcpy(out.back(), in[source], result.byte_size());
  }
  launch.kernel({in.data(), out.data()});
  return results;
}

testing::AssertionResult agrees_with_reference(const Node& node, const Tensor& actual, const Tensor& expected) {
  if (actual == expected) return testing::AssertionSuccess();
  const bool only_moves = node.primitive->has(kPicks) || node.primitive->has(kJoins);
  if (is_float(expected.dtype()) && !only_moves) {
    return is_close(actual, expected, expected.dtype() == DType::kFloat32 ? 1e-5 : 1e-13);
  }
  return testing::AssertionFailure() << to_string(actual) << " is not " << to_string(expected);
}

// Leaves the outputs unset if the reference throws.
Route compare_on_node(const Node& node, std::span<const Blob> inputs, std::span<Blob> outputs) {
  Evaluator evaluator;
  std::vector<Blob> taken(inputs.begin(), inputs.end());
  const std::string fault = fault_in([&] { evaluator.evaluate(node, taken, outputs); });
  const Primitive& primitive = *node.primitive;
  if (primitive.reference == nullptr || primitive.has(kView) || primitive.has(kMeasures)) return Route::kNoKernel;
  if (!fault_in([&] { evaluator.infer(node, inputs); }).empty()) return Route::kRefused;
  const Launch launch = launch_for(node, evaluator.infer(node, inputs));
  if (!launch.kernel) return Route::kReference;

  std::vector<int> donors = launch.donors[0];
  donors.push_back(-1);
  for (const int donor : donors) {
    SCOPED_TRACE(donor < 0 ? "on new memory" : "on the memory of input " + std::to_string(donor));
    std::vector<Tensor> results;
    EXPECT_EQ(fault_in([&] { results = run_kernel(node, launch, inputs, donor); }), fault);
    for (size_t i = 0; i < results.size() && fault.empty(); ++i) {
      EXPECT_TRUE(agrees_with_reference(node, results[i], outputs[i].tensor())) << "output " << i;
    }
  }
  const bool is_native = std::strstr(launch.kernel.target_type().name(), "8backflow6native") != nullptr;
  return is_native ? Route::kNative : Route::kOtherFast;
}

}  // namespace

Net lone_primitive(const std::string& primitive, size_t inputs, const Arguments& arguments, int outputs) {
  Operator op{.type = primitive, .arguments = arguments, .domain = "backflow"};
  for (size_t i = 0; i < inputs; ++i) op.inputs.push_back("x" + std::to_string(i));
  for (int i = 0; i < outputs; ++i) op.outputs.push_back("y" + std::to_string(i));
  Net net;
  net.operators.push_back(op);
  return net;
}

Route compare_kernels(const std::string& primitive, const std::vector<Tensor>& inputs, const Arguments& arguments,
                      int outputs) {
  std::string call = primitive + " of";
  for (const Tensor& input : inputs) call += " " + to_string(input);
  SCOPED_TRACE(call);
  const Net net = lone_primitive(primitive, inputs.size(), arguments, outputs);
  const Lifted lifted(net, net.operators[0].inputs, net.operators[0].outputs);
  std::vector<Blob> values(lifted.graph.value_count());
  for (size_t i = 0; i < inputs.size(); ++i) values[lifted.graph.top().arguments[i]->id] = inputs[i];
  // A retired flag is lifted to other nodes, which may come first.
  for (const Node* node : lifted.graph.top().nodes) {
    std::vector<Blob> in, out(node->outputs.size());
    for (const Value input : node->inputs) in.push_back(values[input->id]);
    const Route route = compare_on_node(*node, in, out);
    if (node->primitive->name == primitive) return route;
    if (!out[0].is_set()) return Route::kRefused;
    for (size_t i = 0; i < out.size(); ++i) values[node->outputs[i]->id] = out[i];
  }
  return Route::kNoKernel;
}

Tensor retyped(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() != DType::kFloat32) return tensor;
  std::vector<double> values = tensor.to_vector<double>();
  // A float64 gets digits that float32 lacks, so that a kernel which narrows it is found out.
  for (double& x : values) x = dtype == DType::kFloat64 ? x * (1 - 0x1p-30) : is_float(dtype) ? x : 3 * x;
  return Tensor::from(tensor.shape(), values).cast(dtype);
}

}  // namespace backflow::test
