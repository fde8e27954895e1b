#include "proto/onnx_tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>

#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/half.h"

namespace backflow::onnx {
namespace {

namespace fs = std::filesystem;
using Proto = pb::TensorProto;

static_assert(std::endian::native == std::endian::little, "raw_data is little-endian");

// In the order of DType.
constexpr std::array kDataTypes{Proto::FLOAT, Proto::DOUBLE, Proto::INT8,   Proto::INT16,  Proto::INT32, Proto::INT64,
                                Proto::UINT8, Proto::UINT16, Proto::UINT32, Proto::UINT64, Proto::BOOL};

Shape read_shape(const google::protobuf::RepeatedField<int64_t>& dims) {
  return Shape(std::span(dims.data(), dims.size()));
}

// A stretch of a file in the model's folder.
class ExternalData {
 public:
  ExternalData(const Proto& proto, const std::string& model_path) {
    std::optional<uint64_t> length;
    for (const pb::StringStringEntryProto& entry : proto.external_data()) {
      if (entry.key() == "location") location_ = entry.value();
      if (entry.key() == "offset") offset_ = number_in(entry);
      if (entry.key() == "length") length = number_in(entry);
    }
    find_file(model_path);
    std::error_code error;
    const uint64_t file_size = fs::file_size(path_, error);
    if (error) fail("its external data {} is not a plain file", quote(location_));
    length_ = length.value_or(file_size - std::min(offset_, file_size));
    if (offset_ > file_size || length_ > file_size - offset_) {
      fail("its external data is {} bytes at offset {}, but {} has only {} bytes", length_, offset_, quote(location_),
           file_size);
    }
    runs_to_end_ = !length;
  }

  uint64_t size() const { return length_; }
  bool runs_to_end() const { return runs_to_end_; }

  void read(void* to, size_t count) const {
    std::ifstream file(path_, std::ios::binary);
    file.seekg(static_cast<std::streamoff>(offset_));
    if (!file.read(static_cast<char*>(to), static_cast<std::streamsize>(count))) fail_on_file(quote(location_), "read");
  }

 private:
  static uint64_t number_in(const pb::StringStringEntryProto& entry) {
    const std::string& text = entry.value();
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || end != text.data() + text.size()) {
      fail("the {} of its external data must be a count of bytes, not {}", entry.key(), quote(text));
    }
    return number;
  }

  void find_file(const std::string& model_path) {
    if (location_.empty() || location_.find('\0') != std::string::npos) fail("its external data has no valid location");
    const auto refuse = [&](std::string_view how) {
      fail("its external data {} {} outside the model's folder", quote(location_), how);
    };
    const fs::path relative(location_);
    if (relative.is_absolute() || std::find(relative.begin(), relative.end(), "..") != relative.end())
      refuse("may lie");
    std::error_code error;
    const fs::path folder = fs::canonical((fs::path(".") / model_path).parent_path(), error);
    if (!error) path_ = fs::canonical(folder / relative, error);
    if (error) fail("cannot open its external data {}: {}", quote(location_), error.message());
    if (std::mismatch(folder.begin(), folder.end(), path_.begin(), path_.end()).first != folder.end()) {
      refuse("is a link to a file");
    }
  }

  std::string location_;
  fs::path path_;
  uint64_t offset_ = 0;
  uint64_t length_ = 0;
  bool runs_to_end_ = false;
};

// Sizes are checked before any memory is taken.
Tensor for_bytes(DType dtype, const Shape& shape, uint64_t bytes, bool may_be_more = false) {
  const auto count = static_cast<uint64_t>(shape.size());
  if (bytes / size_of(dtype) < count || (!may_be_more && bytes != count * size_of(dtype))) {
    fail("it is {}, which is {} elements of {} bytes, but its data has {} bytes", describe(dtype, shape), count,
         size_of(dtype), bytes);
  }
  return Tensor::uninitialized(dtype, shape);
}

template <class T>
Tensor from_field(DType dtype, const Shape& shape, const google::protobuf::RepeatedField<T>& field) {
  if (shape.size() != field.size()) {
    fail("it is {}, which is {} elements, but its data has {}", describe(dtype, shape), shape.size(), field.size());
  }
  Tensor tensor = Tensor::uninitialized(dtype_of<T>(), shape);
  std::copy(field.begin(), field.end(), tensor.mutable_data<T>());
  return tensor.cast(dtype);
}

Tensor from_fields(DType dtype, const Shape& shape, const Proto& proto) {
  if (dtype == DType::kFloat32) return from_field(dtype, shape, proto.float_data());
  if (dtype == DType::kFloat64) return from_field(dtype, shape, proto.double_data());
  if (dtype == DType::kInt64) return from_field(dtype, shape, proto.int64_data());
  if (dtype == DType::kUint32 || dtype == DType::kUint64) return from_field(dtype, shape, proto.uint64_data());
  return from_field(dtype, shape, proto.int32_data());
}

Half half_format(int64_t data_type) { return data_type == Proto::FLOAT16 ? Half::kFloat16 : Half::kBfloat16; }

}  // namespace

DType from_onnx_type(int64_t data_type) {
  const auto* found = std::find(kDataTypes.begin(), kDataTypes.end(), data_type);
  if (found != kDataTypes.end()) return static_cast<DType>(found - kDataTypes.begin());
  if (data_type == Proto::UNDEFINED) fail("the element type is missing");
  fail("the element type {} is not supported", onnx_type_name(data_type));
}

std::string onnx_type_name(int64_t data_type) {
  const bool is_named = data_type > 0 && data_type <= Proto::DataType_MAX;
  std::string name = is_named ? Proto::DataType_Name(static_cast<int>(data_type)) : std::to_string(data_type);
  for (char& c : name) c = static_cast<char>(std::tolower(c));
  return name;
}

bool is_half(int64_t data_type) { return data_type == Proto::FLOAT16 || data_type == Proto::BFLOAT16; }

bool is_readable(int64_t data_type) { return is_half(data_type) || std::ranges::count(kDataTypes, data_type) > 0; }

int32_t to_onnx_type(DType dtype) { return kDataTypes[static_cast<size_t>(dtype)]; }

Tensor read_tensor(const Proto& proto, const std::string& model_path) {
  const DType dtype = is_half(proto.data_type()) ? DType::kUint16 : from_onnx_type(proto.data_type());
  const Shape shape = read_shape(proto.dims());
  if (proto.has_segment()) fail("tensors in segments are not supported");
  Tensor tensor;
  if (proto.data_location() == Proto::EXTERNAL) {
    const ExternalData data(proto, model_path);
    tensor = for_bytes(dtype, shape, data.size(), data.runs_to_end());
    data.read(tensor.mutable_bytes(), tensor.byte_size());
  } else if (proto.has_raw_data()) {
    tensor = for_bytes(dtype, shape, proto.raw_data().size());
    std::copy_n(proto.raw_data().data(), tensor.byte_size(), static_cast<char*>(tensor.mutable_bytes()));
  } else {
    tensor = from_fields(dtype, shape, proto);
  }
  if (is_half(proto.data_type())) return from_half_bits(tensor, half_format(proto.data_type()));
  if (dtype == DType::kBool) {
    for (uint8_t& byte : std::span(static_cast<uint8_t*>(tensor.mutable_bytes()), tensor.byte_size())) {
      byte = std::min<uint8_t>(byte, 1);
    }
  }
  return tensor;
}

Tensor read_tensor(const pb::SparseTensorProto& proto, const std::string& model_path) {
  const Tensor values = read_tensor(proto.values(), model_path);
  const Shape shape = read_shape(proto.dims());
  Tensor dense = Tensor::zeros(values.dtype(), shape);
  if (values.size() == 0) return dense;
  // An index is either one number, into the flattened tensor, or one for each axis.
  const Tensor indices = read_tensor(proto.indices(), model_path);
  const Shape bounds = indices.rank() == 1 ? Shape{shape.size()} : shape;
  if (indices.dtype() != DType::kInt64 ||
      (indices.shape() != Shape{values.size()} && indices.shape() != Shape{values.size(), shape.rank()})) {
    fail("its indices are {}, which does not fit {} values in {}", describe(indices), values.size(), to_string(shape));
  }
  const size_t width = size_of(values.dtype());
  const auto* index = indices.data<int64_t>();
  auto* to = static_cast<char*>(dense.mutable_bytes());
  for (int64_t i = 0; i < values.size(); ++i) {
    int64_t place = 0;
    for (const int64_t bound : bounds) {
      if (*index < 0 || *index >= bound) fail("the index {} is outside its shape {}", *index, to_string(shape));
      place = place * bound + *index++;
    }
    std::memcpy(to + place * width, static_cast<const char*>(values.bytes()) + i * width, width);
  }
  return dense;
}

void write_tensor(const Tensor& tensor, Proto& proto) {
  const bool stays_half = is_half(proto.data_type()) && tensor.dtype() == DType::kFloat32;
  const Tensor stored = stays_half ? to_half_bits(tensor, half_format(proto.data_type())) : tensor;
  if (!stays_half) proto.set_data_type(to_onnx_type(tensor.dtype()));
  proto.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
  const auto* bytes = static_cast<const char*>(stored.bytes());
  proto.mutable_raw_data()->assign(bytes, bytes + stored.byte_size());
  proto.clear_float_data();
  proto.clear_int32_data();
  proto.clear_int64_data();
  proto.clear_double_data();
  proto.clear_uint64_data();
  proto.clear_external_data();
  if (proto.data_location() == Proto::EXTERNAL) proto.clear_data_location();
}

}  // namespace backflow::onnx
