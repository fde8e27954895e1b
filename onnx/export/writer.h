#pragma once

#include <optional>
#include <string>
#include <vector>

#include "onnx/export/builder.h"
#include "runtime/byte_source.h"
#include "runtime/half.h"

namespace backflow::onnx_export {

/// An input or an output of the model.
struct Port {
  std::string name;  ///< An output gets a suffix if an input or an earlier output has that name.
  Wire wire;
  Shape shape;
  std::vector<std::string> dim_names;  ///< Empty, or one for each dimension.
  const Tensor* initializer = nullptr;
  bool is_frozen = false;    ///< It is only an initializer, which no run can replace.
  std::optional<Half> half;  ///< Its type in the file, to or from which the wire is cast.
};

/// The bytes of an ONNX file. The encodings of a table, if any, go into its metadata.
ByteSource write_model(Builder& build, const std::string& name, int64_t opset, const std::vector<Port>& inputs,
                       const std::vector<Port>& outputs, const Tensor* encodings);

}  // namespace backflow::onnx_export
