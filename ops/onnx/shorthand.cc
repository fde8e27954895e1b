#include "ops/onnx/shorthand.h"

#include "ops/registry.h"

namespace backflow::onnx {

DType element_type(int64_t number) {
  static constexpr std::string_view kNames[]{
      "undefined", "float32",    "uint8",      "int8",         "uint16",         "int16",      "int32",
      "int64",     "string",     "bool",       "float16",      "float64",        "uint32",     "uint64",
      "complex64", "complex128", "bfloat16",   "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz",
      "uint4",     "int4",       "float4e2m1", "float8e8m0",   "uint2",          "int2"};
  if (number < 0 || number >= std::ssize(kNames)) fail("the element type {} is not supported", number);
  for (int code = 0; code <= static_cast<int>(DType::kBool); ++code) {
    if (to_string(static_cast<DType>(code)) == kNames[number]) return static_cast<DType>(code);
  }
  fail("the element type {} is not supported", kNames[number]);
}

std::optional<DType> element_type(Args args, std::string_view name) {
  const int64_t number = args.integer(name, 0);
  if (number == kFloat16Number || number == kBfloat16Number) return DType::kFloat32;
  return number == 0 ? std::nullopt : std::optional(element_type(number));
}

bool is_input(const Lowering& op, size_t input, std::string_view name, int64_t since) {
  if (opset(op) >= since ? op.args.has(name) : op.has_input(input)) {
    fail("{} is an argument before opset {}, and an input from then on", quote(name), since);
  }
  return op.has_input(input);
}

Value integer_list(const Lowering& op, size_t input, std::string_view name, int64_t since) {
  if (is_input(op, input, name, since)) return op.input(input);
  return op.args.has(name) ? integers(op.graph, op.args.integers(name)) : Value();
}

Value required_list(const Lowering& op, size_t input, std::string_view name, int64_t since) {
  const Value list = integer_list(op, input, name, since);
  if (!list) fail("the {} {} is missing", opset(op) >= since ? "input" : "argument", quote(name));
  return list;
}

Value lowered(std::string_view type, ValueList inputs, Arguments arguments) {
  return lowered_outputs(type, inputs, std::move(arguments), 1)[0];
}

std::vector<Value> lowered_outputs(std::string_view type, ValueList inputs, Arguments arguments, size_t count) {
  const Operator op{.type = std::string(type),
                    .inputs = std::vector<std::string>(inputs.size()),
                    .outputs = std::vector<std::string>(count),
                    .arguments = std::move(arguments),
                    .domain = std::string(kOnnxDomain)};
  std::vector<Value> outputs(count);
  lower(inputs[0].graph(), checked_type(op), op, inputs, outputs);
  return outputs;
}

Value along(Value vector, Value like, int64_t axis) {
  Graph& graph = vector.graph();
  const Value rank = rank_of(like);
  const Value place = emit(kGather, {count_to(rank), number(graph, axis)}, {{"wrap", 1}});
  return emit(kUnsqueeze, {vector, count_from(number(graph, 1), rank - place)});
}

Value strides_of(Value dims) {
  const Value axes = count_to(shape_of(dims));
  const Value is_later = less(unsqueeze(axes, 1), axes);
  return reduce(kReduceProd, select(is_later, dims, scalar_like(dims, 1)), {1});
}

}  // namespace backflow::onnx
