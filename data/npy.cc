// NumPy's .npy: a signature, a version, and a Python dictionary that describes the elements after it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstring>

#include "data/formats.h"
#include "runtime/fail.h"
#include "runtime/half.h"

namespace backflow::data {
namespace {

constexpr std::string_view kSignature = "\x93NUMPY";
// In the order of DType.
constexpr std::array<std::string_view, 11> kNumpyTypes{"f4", "f8", "i1", "i2", "i4", "i8",
                                                       "u1", "u2", "u4", "u8", "b1"};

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

struct StoredType {
  DType dtype;
  std::endian order;
  std::optional<Half> half;
};

StoredType parse_type(std::string_view text) {
  if (text.starts_with('[')) fail("the array has named fields; save each of them as an array of its own");
  const size_t end = text.find_first_of("'\"", 1);
  if (end == std::string_view::npos) damaged_header();
  const std::string_view description = text.substr(1, end - 1);
  const std::string_view code = skip(description, "<>|=");
  if (code.starts_with('O')) fail("the array holds pickled Python objects, which are never loaded; save numbers");
  std::optional<Half> half;
  if (code == "f2") half = Half::kFloat16;
  // So NumPy saves the bfloat16 of ml_dtypes, which JAX uses. Its own raw bytes have no byte order.
  if (description == "<V2") half = Half::kBfloat16;
  const auto found = std::ranges::find(kNumpyTypes, half ? "f4" : code);
  if (found == kNumpyTypes.end()) {
    fail("the element type {} is not supported; convert the array to float32, float64, bool or integers",
         quote(description));
  }
  return {static_cast<DType>(found - kNumpyTypes.begin()),
          description.starts_with('>') ? std::endian::big : std::endian::little, half};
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

struct Header {
  DType dtype;
  std::endian order;
  std::optional<Half> half;
  bool is_fortran;
  Shape shape;
  size_t size;  // in bytes, with all that precedes it
};

Header read_header(Stream& stream) {
  constexpr uint64_t kLongestHeader = 1 << 20;
  const int version = static_cast<uint8_t>(stream.read(kSignature.size() + 2)[kSignature.size()]);
  if (version < 1 || version > 3) fail("version {} of the .npy format is not supported", version);
  const size_t length_size = version == 1 ? 2 : 4;
  const uint64_t length = stream.read_integer(length_size, std::endian::little);
  if (length > kLongestHeader) damaged_header();
  const std::string header = stream.read(length);

  const auto [dtype, order, half] = parse_type(value_of(header, "descr"));
  const std::string_view fortran = value_of(header, "fortran_order");
  if (!fortran.starts_with("True") && !fortran.starts_with("False")) damaged_header();
  return {dtype,
          order,
          half,
          fortran.starts_with("True"),
          parse_shape(value_of(header, "shape")),
          kSignature.size() + 2 + length_size + length};
}

// Null if the system cannot map the file.
std::shared_ptr<const void> map_file(const std::string& path, size_t size) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  void* const memory = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  ::close(descriptor);
  if (memory == MAP_FAILED) return nullptr;
  // Batches take rows at random, so reading ahead is wasted on a file that cannot stay in memory.
  if (std::cmp_greater(size / ::sysconf(_SC_PAGESIZE), ::sysconf(_SC_PHYS_PAGES) / 2)) {
    ::madvise(memory, size, MADV_RANDOM);
  }
  return {memory, [size](void* pages) { ::munmap(pages, size); }};
}

}  // namespace

bool is_npy(std::string_view start) { return start.starts_with(kSignature); }

Tensor read_npy(Stream& stream, std::optional<Half>* half) {
  const Header header = read_header(stream);
  const Tensor tensor = stream.read_tensor(header.dtype, header.shape, header.order, header.half);
  stream.expect_end();
  if (half != nullptr) *half = header.half;
  return header.is_fortran ? from_fortran_order(tensor) : tensor;
}

std::optional<Tensor> map_npy(const std::string& path) {
  constexpr off_t kSmallestMapped = off_t{64} << 20;
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size < kSmallestMapped) return {};
  FileStream stream(path);
  const Header header = read_header(stream);
  const size_t width = size_of(header.dtype);
  const auto size = static_cast<size_t>(status.st_size);
  // Bools must be checked, and a file of the wrong length gets its message from the reader.
  if (header.is_fortran || header.half || (header.order != std::endian::native && width > 1) ||
      header.dtype == DType::kBool || header.size % width != 0 || size != header.size + header.shape.size() * width) {
    return {};
  }
  std::shared_ptr<const void> pages = map_file(path, size);
  const auto* const start = static_cast<const char*>(pages.get());
  if (start == nullptr || !is_npy({start, size})) return {};  // It may be gzipped.
  return Tensor::wrap(header.dtype, header.shape, start + header.size, std::move(pages));
}

std::string npy_header(const Tensor& tensor, bool as_float16) {
  constexpr size_t kAlignment = 64;
  constexpr size_t kPrefixSize = kSignature.size() + 4;
  std::string dims;
  for (const int64_t dim : tensor.shape()) dims += fmt::format("{}{}", dims.empty() ? "" : ", ", dim);
  std::string text = fmt::format(
      "{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", size_of(tensor.dtype()) == 1 ? '|' : '<',
      as_float16 ? "f2" : kNumpyTypes[static_cast<size_t>(tensor.dtype())], dims, tensor.rank() == 1 ? "," : "");
  text.append(kAlignment - 1 - (kPrefixSize + text.size()) % kAlignment, ' ') += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)};
  return std::string(kSignature) + version_and_length + text;
}

ByteSource npy_file(const Tensor& tensor, std::optional<Half> half) {
  if (half == Half::kBfloat16) half.reset();
  return ByteSource::joined({ByteSource::of_text(npy_header(tensor, half.has_value())), stored_bytes(tensor, half)});
}

}  // namespace backflow::data
