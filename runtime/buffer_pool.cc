#include "runtime/buffer_pool.h"

#include <sys/mman.h>

#include <bit>
#include <memory>
#include <new>

#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/page_heap.h"

// So that AddressSanitizer sees the true end of a buffer, and a use of one that lies in a pool. Otherwise they do
// nothing.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define BACKFLOW_CHECKS_ADDRESSES
#endif
#endif

namespace backflow {
namespace {

using Header = detail::Buffer::Header;

thread_local BufferPool* current_pool = nullptr;

constexpr size_t kSmallest = 256;
constexpr std::align_val_t kAlignment{alignof(Header)};

// The sanitizer finds leaks only among what the system's allocator gave, so there no buffer counts as large.
#if defined(__SANITIZE_ADDRESS__) || defined(BACKFLOW_CHECKS_ADDRESSES)
constexpr size_t kLeastLarge = SIZE_MAX;
#else
constexpr size_t kLeastLarge = size_t{256} << 10;
#endif
constexpr int kLargeClass = -1;
constexpr int64_t kCachedBytes = int64_t{24} << 20;  // About what a processor's caches hold.

// It lies before the header of a large buffer.
struct alignas(Header) Lease {
  std::shared_ptr<PageHeap> heap;
  PageHeap::Block block;
};

// For the large buffers that are made outside any pool. It is never destroyed, since tensors may be made at exit.
const std::shared_ptr<PageHeap>& common_heap() {
  static const auto* const heap = new std::shared_ptr<PageHeap>(std::make_shared<PageHeap>());
  return *heap;
}

// Four classes to each doubling, so at most a fifth of a buffer is unused.
int size_class_of(size_t bytes) {
  if (bytes <= kSmallest) return 0;
  const int shift = static_cast<int>(std::bit_width(bytes - 1)) - 3;
  return (shift - 6) * 4 + static_cast<int>((bytes - 1) >> shift) - 3;
}

size_t capacity_of(int size_class) { return static_cast<size_t>(4 + size_class % 4) << (6 + size_class / 4); }

std::atomic<int64_t> all_bytes = 0;
thread_local int64_t thread_bytes = 0;

void count_bytes(int64_t change) {
  if (change == 0) return;
  all_bytes.fetch_add(change, std::memory_order_relaxed);
  thread_bytes += change;
}

int64_t room_left() { return limit(Limit::kMemoryBytes) - all_bytes.load(std::memory_order_relaxed); }

[[noreturn]] void fail_to_allocate(size_t bytes, bool is_at_limit) {
  const std::string what = fmt::format("out of memory: a tensor needs {:.3g} GB, beside the {:.3g} GB in use",
                                       static_cast<double>(bytes) / 1e9, static_cast<double>(all_bytes) / 1e9);
  if (is_at_limit) fail_at_limit(Limit::kMemoryBytes, what);
  fail("{}", what);
}

int64_t footprint(int size_class) { return static_cast<int64_t>(sizeof(Header) + capacity_of(size_class)); }

Header* allocate(size_t bytes, int size_class) {
  const int64_t size = footprint(size_class);
  if (size > room_left() && current_pool != nullptr) current_pool->clear();
  const bool fits = size <= room_left();
  void* memory = fits ? ::operator new(size, kAlignment, std::nothrow) : nullptr;
  if (memory == nullptr) fail_to_allocate(bytes, !fits);
  count_bytes(size);
  ASAN_POISON_MEMORY_REGION(static_cast<Header*>(memory) + 1, capacity_of(size_class));
  return new (memory) Header{.size_class = size_class};
}

void deallocate(Header* header) {
  count_bytes(-footprint(header->size_class));
  ::operator delete(header, kAlignment);
}

// Scalars that are made or dropped outside any pool, as the arguments and results of a compiled function are, would
// spend longer in the system's allocator than in the function. So each thread keeps a few of the smallest buffers.
thread_local Header* spares = nullptr;
thread_local int room_for_spares = 32;

// Tensors may outlive it, and then find no room.
struct SparesKeeper {
  ~SparesKeeper() {
    room_for_spares = 0;
    while (spares != nullptr) deallocate(std::exchange(spares, spares->next));
  }
};

void keep_spare(Header* header) {
  thread_local const SparesKeeper keeper;
  --room_for_spares;
  header->next = std::exchange(spares, header);
}

}  // namespace

void prepare_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kPages = size_t{64} << 10;  // The largest size of a page.
  if (std::align(kPages, kPages, memory, bytes) != nullptr)
    madvise(memory, bytes / kPages * kPages, MADV_POPULATE_WRITE);
#endif
}

int64_t bytes_held() { return all_bytes.load(std::memory_order_relaxed); }
const int64_t& bytes_taken_by_thread() { return thread_bytes; }

BufferPool::Use::Use(BufferPool& pool) : previous_(std::exchange(current_pool, &pool)) {}
BufferPool::Use::Use(BufferPool* pool) : previous_(std::exchange(current_pool, pool)) {}
BufferPool::Use::~Use() { current_pool = previous_; }

BufferPool* BufferPool::current() { return current_pool; }

BufferPool::~BufferPool() {
  clear();
  if (heap_ != nullptr) count_bytes(-heap_->close());
}

void BufferPool::clear() {
  if (heap_ != nullptr) count_bytes(-heap_->trim());
  if (std::exchange(keeps_common_pages_, false)) count_bytes(-common_heap()->trim());
  for (Header*& head : free_) {
    while (head != nullptr) deallocate(std::exchange(head, head->next));
  }
  for (const std::unique_ptr<BufferPool>& pool : for_tasks_) pool->clear();
}

void BufferPool::expect_tasks(int64_t count) {
  while (std::ssize(for_tasks_) < count) for_tasks_.push_back(std::make_unique<BufferPool>());
}

Header* BufferPool::allocate_large(size_t bytes) {
  BufferPool* const pool = current_pool;
  if (pool != nullptr && pool->heap_ == nullptr) pool->heap_ = std::make_shared<PageHeap>(kCachedBytes);
  const std::shared_ptr<PageHeap>& heap = pool != nullptr ? pool->heap_ : common_heap();
  const size_t size = sizeof(Lease) + sizeof(Header) + bytes;
  PageHeap::Taken taken = heap->take(size, room_left());
  if (taken.block.empty()) {
    if (pool != nullptr) pool->clear();
    count_bytes(-common_heap()->trim());
    taken = heap->take(size, room_left());
    if (taken.block.empty()) fail_to_allocate(bytes, taken.charged > room_left());
  }
  count_bytes(taken.charged);
  // What loading left idle must not add to the peak of a run.
  if (taken.is_fresh && pool != nullptr) count_bytes(-common_heap()->trim());
  return new (new (taken.block.data()) Lease{heap, taken.block} + 1) Header{.size_class = kLargeClass};
}

void BufferPool::release_large(Header* header) noexcept {
  Lease* const stored = reinterpret_cast<Lease*>(header) - 1;
  const Lease lease = std::move(*stored);
  std::destroy_at(stored);
  BufferPool* const pool = current_pool;
  if (pool != nullptr && lease.heap == common_heap()) pool->keeps_common_pages_ = true;
  count_bytes(-lease.heap->give_back(lease.block, pool != nullptr));
}

bool large_buffers_share_pages() { return kLeastLarge != SIZE_MAX; }

detail::Buffer lasting_buffer(size_t bytes) {
  const BufferPool::Use pool(bytes < kLeastLarge ? current_pool : nullptr);
  return detail::Buffer(bytes);
}

detail::Buffer::Buffer(size_t bytes, void (*destroy)(void*)) {
  const int size_class = size_class_of(bytes);
  BufferPool* pool = current_pool;
  if (bytes >= kLeastLarge) {
    header_ = BufferPool::allocate_large(bytes);
  } else if (pool != nullptr && pool->free_[size_class] != nullptr) {
    header_ = pool->free_[size_class];
    pool->free_[size_class] = header_->next;
    __builtin_prefetch(header_->next, 1);  // A growing tape takes buffers that have long been idle.
  } else if (size_class == 0 && spares != nullptr) {
    header_ = std::exchange(spares, spares->next);
    ++room_for_spares;
  } else {
    header_ = allocate(bytes, size_class);
  }
  ASAN_UNPOISON_MEMORY_REGION(header_ + 1, bytes);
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
  if (header->size_class == kLargeClass) return BufferPool::release_large(header);
  ASAN_POISON_MEMORY_REGION(header + 1, capacity_of(header->size_class));
  if (BufferPool* pool = current_pool) {
    header->next = std::exchange(pool->free_[header->size_class], header);
  } else if (header->size_class == 0 && room_for_spares > 0) {
    keep_spare(header);
  } else {
    deallocate(header);
  }
}

}  // namespace backflow
