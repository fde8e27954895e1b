#pragma once

#include <string_view>

namespace backflow {

/// The uint8 tensor of JSON in which the encodings of a table's columns travel with weights. In an ONNX file it is the
/// model's metadata of this key, so that the graph stays as it is.
inline constexpr std::string_view kEncodingsBlob = "backflow/encodings";

}  // namespace backflow
