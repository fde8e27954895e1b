// From an ONNX file to a Net.
#pragma once

#include <backflow/net.h>

#include <string>
#include <string_view>

#include "runtime/byte_source.h"

namespace backflow::onnx {

/// Whether a file that starts with these bytes is an ONNX model, as opposed to a NetDef.
bool is_model(std::string_view bytes);

/// `bytes` is the content of the file `path`. Without a path, external data is refused.
Net read_model(const ByteSource& bytes, const std::string& path);

}  // namespace backflow::onnx
