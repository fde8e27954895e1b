// NumPy's .npy: a signature, a version, and a Python dictionary that describes the elements after it.
#include <charconv>
#include <cstring>

#include "data/formats.h"
#include "runtime/fail.h"

namespace backflow::data {
namespace {

constexpr std::string_view kSignature = "\x93NUMPY";
// In the order of DType.
constexpr std::array<std::string_view, 11> kTypeCodes{"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"};

[[noreturn]] void damaged_header() { fail("the header of the array is damaged"); }

std::string_view skip(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

// The header from the value of `key` onwards.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(key);
  const size_t colon = header.find(':', at);
  if (colon == std::string_view::npos) damaged_header();
  return skip(header.substr(colon + 1), " ");
}

std::pair<DType, std::endian> parse_type(std::string_view text) {
  if (text.starts_with('[')) fail("the array has named fields; save each of them as an array of its own");
  const size_t end = text.find_first_of("'\"", 1);
  if (end == std::string_view::npos) damaged_header();
  const std::string_view description = text.substr(1, end - 1);
  const std::string_view code = skip(description, "<>|=");
  if (code.starts_with('O')) fail("the array holds pickled Python objects, which are never loaded; save numbers");
  const auto found = std::ranges::find(kTypeCodes, code);
  if (found == kTypeCodes.end()) {
    fail("the element type {} is not supported; convert the array to float32, float64, bool or integers",
         quote(description));
  }
  return {static_cast<DType>(found - kTypeCodes.begin()),
          description.starts_with('>') ? std::endian::big : std::endian::little};
}

Shape parse_shape(std::string_view text) {
  if (!text.starts_with('(')) damaged_header();
  Shape shape;
  // Python 2 wrote long integers as "3L".
  for (text = skip(text.substr(1), " "); !text.starts_with(')'); text = skip(text, "L, ")) {
    int64_t dim = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), dim);
    if (error != std::errc()) damaged_header();
    shape.push_back(dim);
    text.remove_prefix(end - text.data());
  }
  return shape;
}

Tensor from_fortran_order(const Tensor& stored) {
  const Shape& shape = stored.shape();
  const auto width = static_cast<int64_t>(size_of(stored.dtype()));
  std::array<int64_t, Shape::kMaxRank> strides{width};
  for (int axis = 1; axis < shape.rank(); ++axis) strides[axis] = strides[axis - 1] * shape[axis - 1];

  Tensor tensor = Tensor::uninitialized(stored.dtype(), shape);
  char* to = static_cast<char*>(tensor.mutable_bytes());
  std::array<int64_t, Shape::kMaxRank> index{};
  int64_t offset = 0;
  for (int64_t i = 0; i < tensor.size(); ++i, to += width) {
    std::memcpy(to, static_cast<const char*>(stored.bytes()) + offset, width);
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
  return tensor;
}

}  // namespace

bool is_npy(std::string_view start) { return start.starts_with(kSignature); }

Tensor read_npy(Stream& stream) {
  constexpr uint64_t kLongestHeader = 1 << 20;
  const int version = static_cast<uint8_t>(stream.read(kSignature.size() + 2)[kSignature.size()]);
  if (version < 1 || version > 3) fail("version {} of the .npy format is not supported", version);
  const uint64_t length = stream.read_integer(version == 1 ? 2 : 4, std::endian::little);
  if (length > kLongestHeader) damaged_header();
  const std::string header = stream.read(length);

  const auto [dtype, order] = parse_type(value_of(header, "descr"));
  const std::string_view fortran = value_of(header, "fortran_order");
  if (!fortran.starts_with("True") && !fortran.starts_with("False")) damaged_header();
  const Tensor tensor = stream.read_tensor(dtype, parse_shape(value_of(header, "shape")), order);
  stream.expect_end();
  return fortran.starts_with("True") ? from_fortran_order(tensor) : tensor;
}

std::string npy_header(const Tensor& tensor) {
  constexpr size_t kAlignment = 64;
  constexpr size_t kPrefixSize = kSignature.size() + 4;
  std::string dims;
  for (const int64_t dim : tensor.shape()) dims += fmt::format("{}{}", dims.empty() ? "" : ", ", dim);
  std::string text = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 size_of(tensor.dtype()) == 1 ? '|' : '<',
                                 kTypeCodes[static_cast<size_t>(tensor.dtype())], dims, tensor.rank() == 1 ? "," : "");
  text.append(kAlignment - 1 - (kPrefixSize + text.size()) % kAlignment, ' ') += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)};
  return std::string(kSignature) + version_and_length + text;
}

}  // namespace backflow::data
