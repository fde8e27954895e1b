// From an ONNX file to a Net.
#pragma once

#include <backflow/net.h>

#include <string>

namespace backflow::onnx {

/// `bytes` is the content of the file `path`.
Net read_model(std::string bytes, const std::string& path);

}  // namespace backflow::onnx
