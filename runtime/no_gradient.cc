#include "runtime/no_gradient.h"

#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>

#include "runtime/fail.h"

namespace backflow {
namespace {

// One block for each power of two. Large ones are pages that the system never has to back.
std::atomic<void*>& zero_block(size_t bytes) {
  static std::array<std::atomic<void*>, 65> blocks{};
  return blocks[std::bit_width(bytes)];
}

}  // namespace

Tensor no_gradient(DType dtype, const Shape& shape) {
  const size_t bytes = static_cast<size_t>(shape.size()) * size_of(dtype);
  std::atomic<void*>& block = zero_block(bytes);
  if (block.load() == nullptr) {
    void* fresh = std::calloc(1, size_t{1} << std::bit_width(bytes));
    if (fresh == nullptr) fail("there is not enough memory for a gradient of {} bytes", bytes);
    if (void* none = nullptr; !block.compare_exchange_strong(none, fresh)) std::free(fresh);
  }
  return Tensor::wrap(dtype, shape, block.load());
}

bool is_no_gradient(const Tensor& tensor) {
  return tensor.bytes() != nullptr && tensor.bytes() == zero_block(tensor.byte_size()).load();
}

}  // namespace backflow
