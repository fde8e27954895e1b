#pragma once

#include <backflow/tensor.h>

#include <array>

namespace backflow {

/// Free lists of tensor memory, by size. While a pool is in use on a thread, the buffers that the thread lets go are
/// kept and handed out again, the most recent first, while they are still in the cache. So a computation that repeats
/// stops allocating once it has seen its peak.
class BufferPool {
 public:
  class Use {
   public:
    explicit Use(BufferPool& pool);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    BufferPool* previous_;
  };

  BufferPool() = default;
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool() { clear(); }

  /// Gives the kept memory back to the system.
  void clear();

 private:
  friend class detail::Buffer;
  static constexpr int kSizeClasses = 256;

  std::array<detail::Buffer::Header*, kSizeClasses> free_{};
};

}  // namespace backflow
