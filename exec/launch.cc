#include "exec/launch.h"

#include <algorithm>

#include "kernels/elementwise.h"
#include "passes/fused.h"
#include "runtime/access.h"

namespace backflow {
namespace {

std::span<const int64_t> dims(const Shape& shape) { return {shape.begin(), shape.end()}; }

void add_output(Launch& launch, const Type& type) {
  launch.types.push_back(Type::tensor(type.dtype, type.shape));
  launch.layouts.push_back(detail::Access::layout(type.dtype, type.shape));
  launch.donors.emplace_back();
}

}  // namespace

Launch prepare_launch(const Node& node, const Inference& inference) {
  if (!node.inputs.empty() && is_vectorized(node, inference.input(0), inference.output())) {
    std::vector<const Type*> types;
    types.reserve(node.inputs.size());
    for (size_t i = 0; i < node.inputs.size(); ++i) types.push_back(&inference.input(i));
    return prepare_chain(std::array{&node}, ValueList(node.inputs), ValueList(node.outputs), types, inference.output());
  }
  const Primitive& primitive = *node.primitive;
  Launch launch;
  for (size_t i = 0; i < node.outputs.size(); ++i) add_output(launch, inference.output(i));
  if (primitive.prepare != nullptr) launch.kernel = primitive.prepare(inference);
  if (const int reusable = primitive.reusable_input == nullptr ? -1 : primitive.reusable_input(node);
      reusable >= 0 && std::count(node.inputs.begin(), node.inputs.end(), node.inputs[reusable]) == 1) {
    launch.donors[0].push_back(reusable);
  }
  return launch;
}

Launch prepare_chain(std::span<const Node* const> members, ValueList inputs, ValueList results,
                     std::span<const Type* const> input_types, const Type& result_type) {
  std::vector<Value> registers(inputs.begin(), inputs.end());
  const auto register_of = [&](Value value) {
    return static_cast<int>(std::find(registers.begin(), registers.end(), value) - registers.begin());
  };
  std::vector<bool> is_read(inputs.size() + members.size());
  std::vector<kernels::Instruction> code;
  for (const Node* member : members) {
    const Primitive& primitive = *member->primitive;
    kernels::Instruction& instruction = code.emplace_back();
    instruction.function = primitive.vector;
    const int sources = primitive.vector().sources;  // The second input of a Broadcast is only its shape.
    for (int i = 0; i < sources; ++i) is_read[instruction.sources[i] = register_of(member->inputs[i])] = true;
    if (primitive.vector_constants != nullptr) {
      const auto [a, b] = primitive.vector_constants(member->args());
      instruction.a = a;
      instruction.b = b;
    }
    instruction.destination = static_cast<int>(registers.size());
    registers.push_back(member->output());
  }

  Launch launch;
  std::vector<int> outputs;
  for (const Value result : results) {
    add_output(launch, result_type);
    outputs.push_back(register_of(result));
  }
  const int64_t count = result_type.shape.size();
  std::vector<kernels::Broadcast> broadcasts(inputs.size());
  bool all_full = true;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!is_read[i]) continue;
    if (input_types[i]->shape.size() == count) {
      for (std::vector<int>& donors : launch.donors) donors.push_back(i);
    } else {
      broadcasts[i] = kernels::Broadcast(dims(input_types[i]->shape), dims(result_type.shape));
      all_full = false;
    }
  }
  if (all_full) broadcasts.clear();
  launch.kernel =
      [count, broadcasts = std::move(broadcasts),
       program = kernels::ElementwiseProgram(static_cast<int>(inputs.size()), code, outputs)](const Operands& at) {
        program.run(count, reinterpret_cast<const float* const*>(at.inputs),
                    broadcasts.empty() ? nullptr : broadcasts.data(), reinterpret_cast<float* const*>(at.outputs));
      };
  return launch;
}

}  // namespace backflow
