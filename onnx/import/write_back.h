// Putting new weights into the model that they came from.
#pragma once

#include <backflow/tensor.h>

#include <cstdint>
#include <string>

namespace backflow::onnx {

/// A little less than protobuf can hold.
inline constexpr int64_t kMostInlineBytes = 2'000'000'000;

/// As save_onnx_weights(). External data moves into the model's own file, unless that would make it larger than
/// `most_inline_bytes`.
void write_back(const std::string& source, const TensorMap& weights, const std::string& path, int64_t most_inline_bytes,
                bool for_inference = false);

}  // namespace backflow::onnx
