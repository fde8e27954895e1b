#include "onnx/import/element_types.h"

#include <algorithm>

#include "proto/onnx_tensors.h"
#include "runtime/fail.h"

namespace backflow::onnx {

void ForeignValues::note(const std::string& blob, int64_t data_type) {
  if (half_of(data_type) || !is_readable(data_type)) types_[blob] = data_type;
}

void ForeignValues::follow(std::string_view type, std::span<const std::string> inputs,
                           std::span<const std::string> outputs) {
  constexpr std::string_view kMoves[] = {"Concat", "Expand", "Flatten", "Gather", "Identity",  "Reshape",
                                         "Slice",  "Split",  "Squeeze", "Tile",   "Transpose", "Unsqueeze"};
  const bool moves = std::ranges::count(kMoves, type) > 0;
  const bool ends = type == "Cast" || type == "CastLike" || type == "Shape" || type == "Size";
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto found = types_.find(inputs[i]);
    if (found == types_.end()) continue;
    const int64_t data_type = found->second;
    if (!half_of(data_type) || !(moves || (ends && i == 0))) refuse(inputs[i]);
    if (!moves) continue;
    for (const std::string& output : outputs) {
      if (!output.empty()) types_[output] = data_type;
    }
  }
}

void ForeignValues::refuse(const std::string& blob) const {
  const auto found = types_.find(blob);
  if (found == types_.end()) return;
  fail("{}: the element type {} is not supported{}", quote(blob), onnx_type_name(found->second),
       half_of(found->second) ? ", except in weights that are cast before any arithmetic" : "");
}

}  // namespace backflow::onnx
