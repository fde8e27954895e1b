// IDX, the format of MNIST: two zeros, a type code, the rank, 32-bit dimensions and the elements, all big-endian.
#include <optional>

#include "data/formats.h"

namespace backflow::data {
namespace {

std::optional<DType> idx_type(char code) {
  constexpr std::pair<char, DType> kTypes[] = {{0x08, DType::kUint8}, {0x09, DType::kInt8},    {0x0b, DType::kInt16},
                                               {0x0c, DType::kInt32}, {0x0d, DType::kFloat32}, {0x0e, DType::kFloat64}};
  for (const auto& [known, dtype] : kTypes) {
    if (code == known) return dtype;
  }
  return std::nullopt;
}

}  // namespace

bool is_idx(std::string_view start) {
  return start.size() >= 4 && start[0] == 0 && start[1] == 0 && idx_type(start[2]);
}

Tensor read_idx(Stream& stream) {
  const std::string magic = stream.read(4);
  Shape shape;
  while (shape.rank() < static_cast<uint8_t>(magic[3])) shape.push_back(stream.read_integer(4, std::endian::big));
  Tensor tensor = stream.read_tensor(idx_type(magic[2]).value(), shape, std::endian::big);
  stream.expect_end();
  return tensor;
}

}  // namespace backflow::data
