#include "onnx/export/wires.h"

#include <algorithm>
#include <numeric>

namespace backflow::onnx_export {
namespace {

bool lists(std::string_view words, std::string_view word) {
  for (size_t at = words.find(word); at != std::string_view::npos; at = words.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

// Operators that lack some element types in ONNX Runtime 1.20. Their operands are the inputs in [first, last).
struct Gap {
  std::string_view types;
  std::string_view lacking;
  size_t first = 0;
  size_t last = SIZE_MAX;
};

constexpr std::string_view kAllButSigned = "bool int8 int16 uint8 uint16 uint32 uint64";
constexpr Gap kGaps[]{
    {"Abs Sign Mod", "bool"},
    {"Div Less LessOrEqual Greater GreaterOrEqual", "bool int8 int16 uint8 uint16 uint32"},
    {"Equal", "int8 int16 uint8 uint16 uint32 uint64"},
    {"Max Min", "bool int8 int16 uint8 uint16"},
    {"Neg Add Sub Mul Pow Range MatMul", kAllButSigned},
    {"Where", kAllButSigned, 1},
    {"ReduceSum ReduceProd CumSum", kAllButSigned, 0, 1},
    {"ReduceMax ReduceMin ArgMax ArgMin", "bool int16 uint16 uint32", 0, 1},
};

DType result_type(std::string_view type, const Wires& inputs) {
  if (lists("Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf", type)) return DType::kBool;
  if (lists("Shape Size ArgMax ArgMin NonZero", type)) return DType::kInt64;
  return inputs[type == "Where" ? 1 : 0]->dtype;
}

}  // namespace

Wire op(std::string_view type, Wires inputs, Arguments attributes) {
  const DType wanted = result_type(type, inputs);
  for (const Gap& gap : kGaps) {
    if (inputs.size() <= gap.first || !inputs[gap.first]) continue;
    const DType given = inputs[gap.first]->dtype;
    if (is_float(given) || !lists(gap.lacking, to_string(given)) || !lists(gap.types, type)) continue;
    for (size_t i = gap.first; i < std::min(gap.last, inputs.size()); ++i) {
      inputs[i] = cast(inputs[i], backflow::size_of(given) < 4 ? DType::kInt32 : DType::kInt64);
    }
  }
  Builder& build = inputs[0].builder();
  const DType computed = result_type(type, inputs);
  return cast(build.add(type, std::move(inputs), std::move(attributes), {computed})[0], wanted);
}

Wire cast(Wire x, DType dtype) {
  if (x->dtype == dtype) return x;
  if (const Tensor* value = x.constant()) return x.builder().constant(value->cast(dtype));
  return x.builder().add("Cast", {x}, {{"to", type_code(dtype)}}, {dtype})[0];
}

Wire dimensions(Wire x, int64_t first, int64_t last) {
  Arguments bounds{{"start", first}};
  if (last != kLastPlace) bounds.emplace_back("end", last);
  return op("Shape", {x}, std::move(bounds));
}

// One that moves nothing is never written: ONNX Runtime folds a Transpose into a Gemm without a look at its order.
Wire transpose(Wire x, List order) {
  if (const Step* earlier = x->step; earlier != nullptr && earlier->type == "Transpose") {
    for (int64_t& axis : order) axis = Args(earlier->attributes).integers("perm")[axis];
    x = earlier->inputs[0];
  }
  return std::ranges::is_sorted(order) ? x : op("Transpose", {x}, {{"perm", std::move(order)}});
}

Wire flatten(Wire x, int rank, int64_t axis) {
  if (axis < 0) axis += rank;
  return rank == 2 && axis == 1 ? x : op("Flatten", {x}, {{"axis", axis}});
}

Wire unsqueeze(Wire x, const List& axes) { return axes.empty() ? x : op("Unsqueeze", {x, x.builder().integers(axes)}); }

Wire concat(Wires parts, int64_t axis) {
  const Wire first = parts[0];
  std::erase_if(parts, [&](Wire part) {
    const Tensor* value = part.constant();
    return value != nullptr && axis >= 0 && axis < value->rank() && value->shape()[static_cast<int>(axis)] == 0;
  });
  if (parts.size() <= 1) return parts.empty() ? first : parts[0];
  return op("Concat", std::move(parts), {{"axis", axis}});
}

Wire slice(Wire x, Wire start, Wire end, int64_t axis) {
  return op("Slice", {x, start, end, x.builder().integers({axis})});
}

// ONNX has no assertion, but an index out of range stops a run, and the error names the step.
Wire checked(Wire x, Wire holds, std::string fault) {
  const Wire result = gather(unsqueeze(x, {0}), as_int64(op("Not", {holds})));
  result->step->label = std::move(fault);
  return result;
}

Wire filled(DType dtype, Wire shape, double value) {
  return shape.builder().add("ConstantOfShape", {shape}, {{"value", Tensor::full(dtype, {1}, value)}}, {dtype})[0];
}

Wire reduce(std::string_view type, Wire x, const List& axes, bool keep_dims) {
  return axes.empty() ? x : op(type, {x, x.builder().integers(axes)}, {{"keepdims", keep_dims}});
}

Wire scatter(Wire into, Wire indices, Wire values, int64_t axis, const char* reduction) {
  return op("ScatterElements", {into, as_int64(indices), values}, {{"axis", axis}, {"reduction", reduction}});
}

// Not by ScatterND, whose threads in ONNX Runtime race where an index comes twice.
Wire scatter_slices(Wire values, Wire indices, Wire shape, int rank, int axis, const char* reduction, double start) {
  const Wire line = as_vector(indices);
  Wires dims;
  if (axis > 0) dims.push_back(slice(shape, 0, axis));
  dims.push_back(shape_of(line));
  if (axis + 1 < rank) dims.push_back(slice(shape, axis + 1, rank));
  const Wire box = concat(dims);
  const Wire places = rank == 1 ? line : expand(unsqueeze(as_int64(line), axes_between(1, rank - axis)), box);
  return scatter(filled(values->dtype, shape, start), places, reshape(values, box), axis, reduction);
}

List axes_between(int first, int last) {
  List axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace backflow::onnx_export
