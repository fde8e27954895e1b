#include "onnx/import/element_types.h"

#include <algorithm>

#include "onnx/import/reader.h"
#include "proto/onnx_tensors.h"
#include "runtime/fail.h"

namespace backflow::onnx {
namespace {

bool is_among(std::string_view type, std::initializer_list<std::string_view> types) {
  return std::ranges::find(types, type) != types.end();
}

// The input whose element type the outputs have, unless an attribute names another.
std::optional<size_t> typing_input(std::string_view type) {
  if (is_among(type, {"ArgMax", "ArgMin", "ConstantOfShape", "DynamicQuantizeLinear", "Equal", "Greater",
                      "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Multinomial", "NonMaxSuppression",
                      "NonZero", "OptionalHasElement", "QuantizeLinear", "SequenceLength", "Shape", "Size"})) {
    return {};
  }
  if (is_among(type, {"EmbedLayerNormalization", "MatMulIntegerToFloat", "OneHot", "QAttention"})) return 2;
  return is_among(type, {"CastLike", "DequantizeLinear", "Where"}) ? 1 : 0;
}

// Such an output has a type of its own.
bool is_index_mask_or_statistic(std::string_view type, size_t output) {
  if (type == "EmbedLayerNormalization") return output == 1;
  if (is_among(type, {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})) return output == 1 || output == 2;
  return output > 0 && is_among(type, {"BatchNormalization", "Dropout", "LayerNormalization", "MaxPool",
                                       "SimplifiedLayerNormalization", "TopK", "Unique"});
}

}  // namespace

void ForeignValues::note(const std::string& blob, int64_t data_type) {
  halves_.erase(blob);
  if (const std::optional<Half> format = half_of(data_type)) halves_[blob] = *format;
  if (!is_readable(data_type)) unreadable_[blob] = data_type;
}

void ForeignValues::note_like(const std::string& blob, const std::string& like) {
  if (const std::optional<Half> format = half(like); format && !blob.empty()) halves_[blob] = *format;
}

void ForeignValues::follow(const Call& call) {
  const std::string& type = call.node.op_type();
  if (type == "BitCast" && !call.inputs.empty() && half(call.inputs[0])) {
    fail("the bits of a 16-bit float cannot be read, since it is held as float32");
  }
  if (call.outputs.empty()) return;
  for (const char* name : {"to", "dtype", "output_dtype", "output_datatype"}) {
    const auto found = call.attributes.find(name);
    const int64_t named = found == call.attributes.end() ? 0 : found->second.proto->i();
    if (half_of(named)) note(call.outputs[0], named);
    if (named != 0) return;
  }
  const std::optional<size_t> input = typing_input(type);
  if (!input || *input >= call.inputs.size()) return;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    if (!is_index_mask_or_statistic(type, i)) note_like(call.outputs[i], call.inputs[*input]);
  }
}

void ForeignValues::refuse(const std::string& blob) const {
  const auto found = unreadable_.find(blob);
  if (found == unreadable_.end()) return;
  fail("{}: the element type {} is not supported", quote(blob), onnx_type_name(found->second));
}

}  // namespace backflow::onnx
