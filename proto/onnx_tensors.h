// Between ONNX's tensors and element types and Backflow's.
#pragma once

#include <backflow/tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "proto/large_fields.h"
#include "proto/onnx.pb.h"
#include "runtime/half.h"

namespace backflow::onnx {

/// The type that holds a TensorProto.DataType. Throws, with its name, if there is none.
DType from_onnx_type(int64_t data_type);
int32_t to_onnx_type(DType dtype);

/// "float16"
std::string onnx_type_name(int64_t data_type);
/// Whether a tensor of that element type can be read.
bool is_readable(int64_t data_type);
/// For float16 and bfloat16, which are read as float32.
std::optional<Half> half_of(int64_t data_type);
int32_t to_onnx_type(Half format);

/// The elements of one model's tensors. Large ones stay in their files until they are read, and go from the caller's
/// tensors straight to the file that is written.
class TensorStore {
 public:
  /// External data must lie beside that file, as for find_beside().
  explicit TensorStore(std::string model_path = {}) : model_path_(std::move(model_path)) {}

  const std::string& model_path() const { return model_path_; }
  /// Throws unless the bytes are a whole model. They must outlive the store.
  void parse(const ByteSource& bytes, pb::ModelProto& model);
  ByteSource print(const proto::Message& message) const { return large_.print(message); }

  /// Tensors with the same elements share their memory, until one is written.
  Tensor read(const pb::TensorProto& proto);
  /// With zeros in the places that are not listed.
  Tensor read(const pb::SparseTensorProto& proto);
  /// The type and shape that read() would give, without any memory.
  static Tensor layout(const pb::TensorProto& proto);
  /// Whether write() would leave the elements as they are, for a tensor of that layout.
  bool holds(const pb::TensorProto& proto, const Tensor& tensor);

  /// Sets the element type, the dimensions and `raw_data`, and clears any other form of data. The name stays, and so
  /// does a 16-bit float type, to which float32 values are rounded. Throws if one is beyond its range.
  void write(const Tensor& tensor, pb::TensorProto& proto);
  /// Turns external data into `raw_data`.
  void bring_inside(pb::TensorProto& proto);
  /// Clears `raw_data`, and returns it.
  ByteSource take_raw_data(pb::TensorProto& proto) const;

 private:
  struct Earlier {
    ByteSource bytes;
    Tensor tensor;
  };

  /// Nothing for elements that protobuf has parsed one by one.
  std::optional<ByteSource> bytes_of(const pb::TensorProto& proto) const;
  void set_raw_data(const ByteSource& bytes, pb::TensorProto& proto);

  std::string model_path_;
  proto::LargeFields large_;
  std::map<std::string, Earlier> earlier_;  // The first with each type, shape and sample of its bytes.
};

}  // namespace backflow::onnx
