// Files. Every function that saves replaces its file whole, or throws and leaves an older one as it was.
#pragma once

#include <string>
#include <string_view>

#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

/// Reads a NetDef, text or binary, whatever the file is called.
Net load_net(const std::string& path);
/// Writes a NetDef: text if the name ends in `.pbtxt`, binary if in `.pb`.
void save_net(const Net& net, const std::string& path);

/// Reads a NetDef from protobuf's text format.
Net parse_net(std::string_view text);
/// The net in protobuf's text format, with one operator on a line.
std::string to_text(const Net& net);

/// Reads one array: NumPy's `.npy` or IDX, plain or gzipped, whatever the file is called.
Tensor load_tensor(const std::string& path);
/// Writes a `.npy` file.
void save_tensor(const Tensor& tensor, const std::string& path);

/// Reads named arrays: NumPy's `.npz` or safetensors, whatever the file is called.
TensorMap load_tensors(const std::string& path);
/// Writes the format that the name ends in: `.npz` or `.safetensors`.
void save_tensors(const TensorMap& tensors, const std::string& path);

}  // namespace backflow
