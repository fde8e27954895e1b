#include "runtime/buffer_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <memory>
#include <new>

#include "runtime/fail.h"

namespace backflow {
namespace {

using Header = detail::Buffer::Header;

thread_local BufferPool* current_pool = nullptr;

constexpr size_t kSmallest = 256;
constexpr std::align_val_t kAlignment{alignof(Header)};

// Four classes to each doubling, so at most a fifth of a buffer is unused.
int size_class_of(size_t bytes) {
  if (bytes <= kSmallest) return 0;
  const int shift = static_cast<int>(std::bit_width(bytes - 1)) - 3;
  return (shift - 6) * 4 + static_cast<int>((bytes - 1) >> shift) - 3;
}

size_t capacity_of(int size_class) { return static_cast<size_t>(4 + size_class % 4) << (6 + size_class / 4); }

size_t physical_memory() {
  static const size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

// Large tables are read at random, where small pages would miss the TLB on every row.
void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, memory, bytes) != nullptr) {
    madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

Header* allocate(size_t bytes, int size_class) {
  // The system would promise more than it has, and kill the process on first touch.
  void* memory = bytes > physical_memory()
                     ? nullptr
                     : ::operator new(sizeof(Header) + capacity_of(size_class), kAlignment, std::nothrow);
  if (memory == nullptr) fail("out of memory: a tensor needs {:.3g} GB", static_cast<double>(bytes) / 1e9);
  prefer_huge_pages(memory, bytes);
  return new (memory) Header{.size_class = size_class};
}

}  // namespace

BufferPool::Use::Use(BufferPool& pool) : previous_(std::exchange(current_pool, &pool)) {}
BufferPool::Use::~Use() { current_pool = previous_; }

void BufferPool::clear() {
  for (Header*& head : free_) {
    while (head != nullptr) ::operator delete(std::exchange(head, head->next), kAlignment);
  }
}

detail::Buffer::Buffer(size_t bytes, void (*destroy)(void*)) {
  const int size_class = size_class_of(bytes);
  BufferPool* pool = current_pool;
  if (pool != nullptr && pool->free_[size_class] != nullptr) {
    header_ = pool->free_[size_class];
    pool->free_[size_class] = header_->next;
  } else {
    header_ = allocate(bytes, size_class);
  }
  header_->owners.store(1, std::memory_order_relaxed);
  header_->data = header_ + 1;
  header_->destroy = destroy;
}

detail::Buffer::Buffer(const void* borrowed, std::shared_ptr<const void> keeper)
    : Buffer(sizeof(keeper), [](void* held) { std::destroy_at(static_cast<std::shared_ptr<const void>*>(held)); }) {
  new (header_ + 1) std::shared_ptr<const void>(std::move(keeper));
  header_->data = const_cast<void*>(borrowed);
}

void detail::Buffer::release(Header* header) noexcept {
  // A sole owner needs no atomic update: nobody else can be making a copy.
  if (header->owners.load(std::memory_order_acquire) != 1 &&
      header->owners.fetch_sub(1, std::memory_order_acq_rel) != 1) {
    return;
  }
  if (header->destroy != nullptr) header->destroy(header + 1);
  if (BufferPool* pool = current_pool) {
    header->next = std::exchange(pool->free_[header->size_class], header);
  } else {
    ::operator delete(header, kAlignment);
  }
}

}  // namespace backflow
