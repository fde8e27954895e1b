#include "exec/launch.h"

#include <algorithm>

#include "kernels/elementwise.h"
#include "kernels/epilogue.h"
#include "ops/float_kernels.h"
#include "ops/primitives.h"
#include "passes/fuse_elementwise.h"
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

struct CompiledChain {
  const kernels::Broadcast* spread() const { return broadcasts.empty() ? nullptr : broadcasts.data(); }

  kernels::ElementwiseProgram program;
  std::vector<kernels::Broadcast> broadcasts;  // Empty if all inputs are full.
  std::vector<int> full_inputs;                // Those that are read.
};

// Also adds the outputs to `launch`.
CompiledChain compile_chain(std::span<const Node* const> members, ValueList inputs, ValueList results,
                            std::span<const Type* const> input_types, const Type& result_type, Launch& launch) {
  std::vector<Value> registers(inputs.begin(), inputs.end());
  const auto register_of = [&](Value value) {
    return static_cast<int>(std::find(registers.begin(), registers.end(), value) - registers.begin());
  };
  std::vector<const Type*> types(input_types.begin(), input_types.end()), operand_types;
  std::vector<Type> member_types(members.size());
  std::vector<bool> is_read(inputs.size() + members.size());
  std::vector<kernels::Instruction> code;
  for (const Node* member : members) {
    const Primitive& primitive = *member->primitive;
    operand_types.clear();
    for (const Value input : member->inputs) operand_types.push_back(types[register_of(input)]);
    Inference inference(member->args(), operand_types, {&member_types[code.size()], 1});
    primitive.infer(inference);
    const DType dtype = inference.output().dtype;
    kernels::Instruction instruction{.function = tile_function(*member, inference.dtype(0), dtype),
                                     .destination = static_cast<int>(registers.size()),
                                     .dtype = dtype};
    for (int i = 0; i < instruction.function.sources; ++i)
      is_read[instruction.sources[i] = register_of(member->inputs[i])] = true;
    if (primitive.vector_constants != nullptr) {
      const auto [a, b] = primitive.vector_constants(member->args());
      instruction.a = a;
      instruction.b = b;
    }
    code.push_back(instruction);
    registers.push_back(member->output());
    types.push_back(&inference.output());
  }

  std::vector<int> outputs;
  for (const Value result : results) {
    outputs.push_back(register_of(result));
    add_output(launch, *types[outputs.back()]);
  }
  const int64_t count = result_type.shape.size();
  std::vector<DType> dtypes;
  std::vector<kernels::Broadcast> broadcasts(inputs.size());
  std::vector<int> full_inputs;
  bool all_full = true;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    dtypes.push_back(types[i]->dtype);
    if (!is_read[i]) continue;
    if (types[i]->shape.size() != count) {
      broadcasts[i] = kernels::Broadcast(dims(types[i]->shape), dims(result_type.shape));
      all_full = false;
      continue;
    }
    full_inputs.push_back(i);
    for (size_t o = 0; o < launch.types.size(); ++o) {
      if (size_of(launch.types[o].dtype) == size_of(dtypes[i])) launch.donors[o].push_back(i);
    }
  }
  if (all_full) broadcasts.clear();
  return {kernels::ElementwiseProgram(dtypes, code, outputs), std::move(broadcasts), std::move(full_inputs)};
}

// The product is written to one output, its home. The other members read it there, and may write over it.
Launch prepare_product_chain(const Node& node, const Types& types) {
  const Block& region = *node.regions[0];
  const Node& gemm = *region.nodes[0];
  const auto first_member = region.nodes.begin() + (region.nodes[1]->is(kReshape) ? 2 : 1);
  const Value product = first_member[-1]->output();
  const Type& type = types[product];
  const bool is_kept = region.results[0] == product;
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  inputs.push_back(product);
  std::vector<const Type*> input_types;
  input_types.reserve(inputs.size());
  for (const Value input : inputs) input_types.push_back(&types[input]);
  Launch launch;
  if (is_kept) add_output(launch, type);
  CompiledChain chain = compile_chain(std::vector<const Node*>(first_member, region.nodes.end()), inputs,
                                      ValueList(region.results).subspan(is_kept ? 1 : 0), input_types, type, launch);
  const size_t home = is_kept ? 0 : launch.types.size() - 1, count = node.inputs.size();

  std::vector<int> operands;
  for (const Value input : gemm.inputs) operands.push_back(int(std::ranges::find(inputs, input) - inputs.begin()));
  for (std::vector<int>& donors : launch.donors)
    std::erase_if(donors, [&](int i) { return inputs[i] == product || std::ranges::count(operands, i) > 0; });
  launch.donors[home].clear();
  if (const int addend = kGemm.reusable_input(gemm); addend >= 0 &&
                                                     std::ranges::count(operands, operands[addend]) == 1 &&
                                                     std::ranges::count(chain.full_inputs, operands[addend]) == 0)
    launch.donors[home].push_back(operands[addend]);

  std::vector<int> fetched_inputs = chain.full_inputs, fetched_outputs;
  std::erase_if(fetched_inputs, [&](int i) { return inputs[i] == product || input_types[i]->dtype != type.dtype; });
  for (size_t o = 0; o < launch.types.size(); ++o) {
    if (o != home && launch.types[o].dtype == type.dtype) fetched_outputs.push_back(int(o));
  }
  const GemmSettings settings = GemmSettings::of(gemm.args());
  const kernels::Gemm sizes = settings.product(types[gemm.inputs[0]].shape, types[gemm.inputs[1]].shape);
  launch.kernel = float_kernel(type.dtype, [&]<class T>(T) {
    return [=](const Operands& at) {
      thread_local std::vector<const void*> in, fetched;
      in.assign(at.inputs, at.inputs + count);
      in.push_back(at.outputs[home]);
      fetched.clear();
      for (const int i : fetched_inputs) fetched.push_back(in[i]);
      for (const int o : fetched_outputs) {
        if (std::ranges::count(fetched, at.outputs[o]) == 0) fetched.push_back(at.outputs[o]);
      }
      const kernels::Epilogue epilogue{&chain.program, in.data(), chain.spread(), at.outputs + (is_kept ? 1 : 0),
                                       fetched};
      settings.multiply(sizes, [&](size_t i) { return at.in<T>(operands[i]); }, at.out<T>(home), &epilogue);
    };
  });
  return launch;
}

}  // namespace

Launch prepare_launch(const Node& node, const Inference& inference) {
  // Outside a chain, a primitive's own kernel saves the copy through a tile.
  if (node.primitive->prepare == nullptr && node.primitive->runs_on_tiles() &&
      tile_function(node, inference.dtype(0), inference.output().dtype)) {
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

Launch prepare_launch(const Node& node, const Types& types) {
  std::vector<const Type*> inputs;
  for (const Value input : node.inputs) inputs.push_back(&types[input]);
  if (!node.regions.empty()) {
    const Block& chain = *node.regions[0];
    if (chain.nodes[0]->is(kGemm)) return prepare_product_chain(node, types);
    return prepare_chain(std::vector<const Node*>(chain.nodes.begin(), chain.nodes.end()), ValueList(node.inputs),
                         ValueList(chain.results), inputs, types[node.output()]);
  }
  std::vector<Type> outputs(node.outputs.size());
  Inference inference(node.args(), inputs, outputs);
  node.primitive->infer(inference);
  return prepare_launch(node, inference);
}

Launch prepare_launch(const Node& chain, std::span<const Type> inputs) {
  const Block& region = *chain.regions[0];
  std::vector<Value> values(chain.inputs.begin(), chain.inputs.end());
  std::vector<const Type*> types, operands;
  for (const Type& type : inputs) types.push_back(&type);
  std::vector<Type> made(region.nodes.size(), Type::any());
  for (size_t i = 0; i < made.size(); ++i) {
    const Node& member = *region.nodes[i];
    operands.clear();
    for (const Value input : member.inputs)
      operands.push_back(types[std::ranges::find(values, input) - values.begin()]);
    Inference inference(member.args(), operands, {&made[i], 1});
    try {
      member.primitive->infer(inference);
    } catch (const Error&) {
      return {};  // The member's own step will say what is wrong.
    }
    if (!made[i].is_static() || made[i].shape != made[0].shape) return {};
    values.push_back(member.output());
    types.push_back(&made[i]);
  }
  return prepare_chain(std::vector<const Node*>(region.nodes.begin(), region.nodes.end()), ValueList(chain.inputs),
                       ValueList(region.results), std::span(types).first(inputs.size()), made[0]);
}

Launch prepare_chain(std::span<const Node* const> members, ValueList inputs, ValueList results,
                     std::span<const Type* const> input_types, const Type& result_type) {
  Launch launch;
  launch.kernel = [count = result_type.shape.size(),
                   chain = compile_chain(members, inputs, results, input_types, result_type, launch)](
                      const Operands& at) { chain.program.run(count, at.inputs, chain.spread(), at.outputs); };
  return launch;
}

}  // namespace backflow
