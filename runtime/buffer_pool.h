#pragma once

#include <backflow/tensor.h>

#include <array>
#include <memory>
#include <vector>

namespace backflow {

class PageHeap;

/// Idle tensor memory. While a pool is in use on a thread, the buffers that the thread lets go are kept and handed out
/// again. So a computation that repeats stops allocating once it has seen its peak. Small ones lie in free lists by
/// size, and the most recent goes first, while it is still in the cache. Large ones share a PageHeap, so that they need
/// about the peak of their sum, and not the sum of each size's peak.
class BufferPool {
 public:
  class Use {
   public:
    explicit Use(BufferPool& pool);
    /// With null, what the thread lets go goes back to the system.
    explicit Use(BufferPool* pool);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    BufferPool* previous_;
  };

  BufferPool() = default;
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  /// This thread's, or null.
  static BufferPool* current();

  /// Gives the kept memory back to the system, that of its tasks' pools too.
  void clear();

  /// Readies a pool for each of `count` tasks that run at once. This one must lie idle while they do.
  void expect_tasks(int64_t count);
  BufferPool* for_task(int64_t index) const { return for_tasks_[index].get(); }

 private:
  friend class detail::Buffer;
  static constexpr int kSizeClasses = 256;

  static detail::Buffer::Header* allocate_large(size_t bytes);
  static void release_large(detail::Buffer::Header* header) noexcept;

  std::array<detail::Buffer::Header*, kSizeClasses> free_{};
  std::shared_ptr<PageHeap> heap_;  // Made when it is first needed. Each of its buffers owns it too.
  bool keeps_common_pages_ = false;
  std::vector<std::unique_ptr<BufferPool>> for_tasks_;
};

/// Memory for what outlives the run, as a weight or an optimiser's state does. If it were the pool's, the next run
/// would miss it, and have to touch fresh pages.
detail::Buffer lasting_buffer(size_t bytes);

/// False under AddressSanitizer.
bool large_buffers_share_pages();

/// For fresh memory that will soon be written whole: has the system back it at once, and not by a fault for each page.
void prepare_pages(void* memory, size_t bytes);

/// The bytes of all buffers, in use or in pools.
int64_t bytes_held();
/// What this thread has taken from the system for buffers, less what it has given back. Only differences mean anything.
const int64_t& bytes_taken_by_thread();

}  // namespace backflow
