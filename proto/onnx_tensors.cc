#include "proto/onnx_tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <optional>

#include "runtime/access.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/half.h"

namespace backflow::onnx {
namespace {

using Proto = pb::TensorProto;

static_assert(std::endian::native == std::endian::little, "raw_data is little-endian");

// In the order of DType.
constexpr std::array kDataTypes{Proto::FLOAT, Proto::DOUBLE, Proto::INT8,   Proto::INT16,  Proto::INT32, Proto::INT64,
                                Proto::UINT8, Proto::UINT16, Proto::UINT32, Proto::UINT64, Proto::BOOL};

Shape read_shape(const google::protobuf::RepeatedField<int64_t>& dims) {
  return Shape(std::span(dims.data(), dims.size()));
}

// The type of the elements as they are stored.
DType stored_type(const Proto& proto) {
  return half_of(proto.data_type()) ? DType::kUint16 : from_onnx_type(proto.data_type());
}

uint64_t number_in(const pb::StringStringEntryProto& entry) {
  const std::string& text = entry.value();
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail("the {} of its external data must be a count of bytes, not {}", entry.key(), quote(text));
  }
  return number;
}

// Without a length of its own, it has `needed` bytes, or as many as there are.
ByteSource external_data(const Proto& proto, const std::string& model_path, uint64_t needed) {
  std::string location;
  uint64_t offset = 0;
  std::optional<uint64_t> length;
  for (const pb::StringStringEntryProto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = number_in(entry);
    if (entry.key() == "length") length = number_in(entry);
  }
  const std::string path = find_beside(model_path, location, "its external data");
  const uint64_t size = ByteSource::of_file(path).size();
  if (offset > size || length.value_or(0) > size - offset) {
    fail("its external data is {} bytes at offset {}, but {} has only {} bytes", length.value_or(needed), offset,
         quote(location), size);
  }
  // A model may have a file for each tensor, and more tensors than a process may keep files open.
  const ByteSource file(size, [path](size_t at, std::span<char> to) { ByteSource::of_file(path).read(at, to); });
  return file.part(offset, length.value_or(needed));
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

Tensor from_bytes(const ByteSource& bytes, const Proto& proto) {
  const Shape shape = read_shape(proto.dims());
  const std::optional<Half> half = half_of(proto.data_type());
  return half ? widened_tensor(*half, shape, bytes) : bytes.tensor(stored_type(proto), shape);
}

}  // namespace

DType from_onnx_type(int64_t data_type) {
  const auto* found = std::find(kDataTypes.begin(), kDataTypes.end(), data_type);
  if (found != kDataTypes.end()) return static_cast<DType>(found - kDataTypes.begin());
  if (half_of(data_type)) return DType::kFloat32;
  if (data_type == Proto::UNDEFINED) fail("the element type is missing");
  fail("the element type {} is not supported", onnx_type_name(data_type));
}

std::string onnx_type_name(int64_t data_type) {
  const bool is_named = data_type > 0 && data_type <= Proto::DataType_MAX;
  std::string name = is_named ? Proto::DataType_Name(static_cast<int>(data_type)) : std::to_string(data_type);
  for (char& c : name) c = static_cast<char>(std::tolower(c));
  return name;
}

std::optional<Half> half_of(int64_t data_type) {
  if (data_type == Proto::FLOAT16) return Half::kFloat16;
  return data_type == Proto::BFLOAT16 ? std::optional(Half::kBfloat16) : std::nullopt;
}

bool is_readable(int64_t data_type) { return half_of(data_type) || std::ranges::count(kDataTypes, data_type) > 0; }

int32_t to_onnx_type(DType dtype) { return kDataTypes[static_cast<size_t>(dtype)]; }

int32_t to_onnx_type(Half format) { return format == Half::kFloat16 ? Proto::FLOAT16 : Proto::BFLOAT16; }

void TensorStore::parse(const ByteSource& bytes, pb::ModelProto& model) {
  if (!large_.parse(bytes, model)) {
    fail("the ONNX model is cut short or damaged, or its subgraphs are nested more than {} deep",
         limit(Limit::kNesting));
  }
}

// Sizes are checked before any memory is taken.
std::optional<ByteSource> TensorStore::bytes_of(const Proto& proto) const {
  const DType dtype = stored_type(proto);
  const Shape shape = read_shape(proto.dims());
  if (proto.has_segment()) fail("tensors in segments are not supported");
  const uint64_t needed = shape.size() * size_of(dtype);
  std::optional<ByteSource> bytes;
  if (proto.data_location() == Proto::EXTERNAL) {
    bytes = external_data(proto, model_path_, needed);
  } else if (proto.has_raw_data()) {
    bytes = large_.bytes_of(proto.raw_data());
  } else if (is_float(dtype)) {
    bytes = dtype == DType::kFloat32 ? large_.behind(proto.float_data()) : large_.behind(proto.double_data());
  }
  if (bytes && bytes->size() != needed) {
    fail("it is {}{}, which is {} elements of {} bytes, but its data has {} bytes",
         half_of(proto.data_type()) ? onnx_type_name(proto.data_type()) : std::string(to_string(dtype)),
         to_string(shape), shape.size(), size_of(dtype), bytes->size());
  }
  return bytes;
}

Tensor TensorStore::layout(const Proto& proto) {
  return detail::Access::layout(from_onnx_type(proto.data_type()), read_shape(proto.dims()));
}

Tensor TensorStore::read(const Proto& proto) {
  constexpr size_t kLeastShared = size_t{1} << 20;
  constexpr size_t kSample = 64;
  const std::optional<ByteSource> bytes = bytes_of(proto);
  if (!bytes) {
    const Tensor listed = from_fields(stored_type(proto), read_shape(proto.dims()), proto);
    return half_of(proto.data_type()) ? from_bytes(ByteSource::of_tensor(listed), proto) : listed;
  }
  if (bytes->size() < kLeastShared) return from_bytes(*bytes, proto);
  const auto [entry, is_new] = earlier_.try_emplace(fmt::format("{} {} {}", proto.data_type(), describe(layout(proto)),
                                                                bytes->part(bytes->size() / 2, kSample).text()));
  if (is_new) entry->second = {*bytes, from_bytes(*bytes, proto)};
  return is_new || entry->second.bytes == *bytes ? entry->second.tensor : from_bytes(*bytes, proto);
}

bool TensorStore::holds(const Proto& proto, const Tensor& tensor) {
  const std::optional<ByteSource> bytes = bytes_of(proto);
  return bytes ? *bytes == stored_bytes(tensor, half_of(proto.data_type())) : read(proto) == tensor;
}

Tensor TensorStore::read(const pb::SparseTensorProto& proto) {
  const Tensor values = read(proto.values());
  const Shape shape = read_shape(proto.dims());
  Tensor dense = Tensor::zeros(values.dtype(), shape);
  if (values.size() == 0) return dense;
  // An index is either one number, into the flattened tensor, or one for each axis.
  const Tensor indices = read(proto.indices());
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

void TensorStore::write(const Tensor& tensor, Proto& proto) {
  const std::optional<Half> half = tensor.dtype() == DType::kFloat32 ? half_of(proto.data_type()) : std::nullopt;
  if (const auto overflow = half ? overflow_in(tensor, *half) : std::nullopt) fail("{}", *overflow);
  if (!half) proto.set_data_type(to_onnx_type(tensor.dtype()));
  proto.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
  set_raw_data(stored_bytes(tensor, half), proto);
}

void TensorStore::bring_inside(Proto& proto) {
  if (proto.data_location() != Proto::EXTERNAL) return;
  if (const std::optional<ByteSource> bytes = bytes_of(proto)) set_raw_data(*bytes, proto);
}

ByteSource TensorStore::take_raw_data(Proto& proto) const {
  const std::string field = std::move(*proto.mutable_raw_data());
  proto.clear_raw_data();
  return large_.behind(field).value_or(ByteSource::of_text(field));
}

void TensorStore::set_raw_data(const ByteSource& bytes, Proto& proto) {
  proto.set_raw_data(large_.hold(bytes));
  proto.clear_float_data();
  proto.clear_int32_data();
  proto.clear_int64_data();
  proto.clear_double_data();
  proto.clear_uint64_data();
  proto.clear_external_data();
  if (proto.data_location() == Proto::EXTERNAL) proto.clear_data_location();
}

}  // namespace backflow::onnx
