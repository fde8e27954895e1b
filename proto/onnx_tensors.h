// Between ONNX's tensors and element types and Backflow's.
#pragma once

#include <backflow/tensor.h>

#include <cstdint>
#include <string>

#include "proto/onnx.pb.h"

namespace backflow::onnx {

/// For a TensorProto.DataType. Throws, with its name, if Backflow has no such element type.
DType from_onnx_type(int64_t data_type);
int32_t to_onnx_type(DType dtype);

/// "float16"
std::string onnx_type_name(int64_t data_type);
/// Whether read_tensor() takes that element type.
bool is_readable(int64_t data_type);
/// float16 or bfloat16, which are read as float32.
bool is_half(int64_t data_type);

/// External data must lie inside the folder of the file `model_path`.
Tensor read_tensor(const pb::TensorProto& proto, const std::string& model_path);
/// The same, with zeros in the places that are not listed.
Tensor read_tensor(const pb::SparseTensorProto& proto, const std::string& model_path);

/// Sets the element type, the dimensions and `raw_data`, and clears any other form of data. The name stays, and so
/// does a 16-bit float type, to which float32 values are rounded.
void write_tensor(const Tensor& tensor, pb::TensorProto& proto);

}  // namespace backflow::onnx
