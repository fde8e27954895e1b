// Files. Every function that saves replaces its file whole, or throws and leaves an older one as it was.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

/// Reads an ONNX model or a NetDef, text or binary, whatever the file is called.
Net load_net(const std::string& path);
/// The same from the bytes of such a file. An ONNX model must hold its weights itself, and not as external data.
Net load_net_from_memory(std::string_view bytes);
/// Writes a NetDef: text if the name ends in `.pbtxt`, binary if in `.pb`.
void save_net(const Net& net, const std::string& path);

/// Writes the ONNX model in the file `source` to `path`, with these weights in it and nothing else changed. Each is an
/// initializer or a float Constant, by its name in the loaded net, and keeps its type and shape. An alias that untie()
/// has set free becomes an initializer.
void save_onnx_weights(const std::string& source, const TensorMap& weights, const std::string& path);
/// The same, and in evaluation mode: dropout is off, and batch normalisation uses its stored statistics.
void save_onnx_for_inference(const std::string& source, const TensorMap& weights, const std::string& path);
/// The values of the net's ONNX Constant operators that hold floats, in subnets too. Some exporters put weights there.
TensorMap float_constants(const Net& net);
/// Turns these of float_constants() into initializers, so that they can be trained.
void promote_constants(Net& net, const std::vector<std::string>& names);

/// Reads a NetDef from protobuf's text format.
Net parse_net(std::string_view text);
/// The net in protobuf's text format, with one operator on a line.
std::string to_text(const Net& net);

/// Reads one array: NumPy's `.npy` or IDX, plain or gzipped, whatever the file is called.
Tensor load_tensor(const std::string& path);
/// Writes a `.npy` file.
void save_tensor(const Tensor& tensor, const std::string& path);

/// Reads named arrays: NumPy's `.npz`, safetensors or the index of its shards, whatever the file is called. Here and in
/// every other file, float16 and bfloat16 become float32.
TensorMap load_tensors(const std::string& path);
/// Writes the format that the name ends in: `.npz` or `.safetensors`.
void save_tensors(const TensorMap& tensors, const std::string& path);

}  // namespace backflow
