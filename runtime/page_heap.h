#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

namespace backflow {

/// Whole pages, for large buffers. Blocks lie side by side, and free neighbours join, so memory that one size let go
/// serves any other. A block goes into the smallest hole that holds it, and else on top. So the same requests get the
/// same places again, and touch no fresh page.
///
/// Idle memory counts as held while it is kept for a pool. Each function says how that count changes. Any thread may
/// call them.
class PageHeap {
 public:
  using Block = std::span<std::byte>;
  struct Taken {
    Block block;            ///< Empty if there is no memory.
    int64_t charged = 0;    ///< How many more bytes are held, or would be.
    bool is_fresh = false;  ///< It reaches higher than any block before.
  };

  /// Until it outgrows `cached_bytes`, idle blocks stay whole, for the next request of their size. Each thread then
  /// meets the part that it had before, which its core may still hold.
  explicit PageHeap(int64_t cached_bytes = 0) : cached_bytes_(cached_bytes) {}
  PageHeap(const PageHeap&) = delete;
  PageHeap& operator=(const PageHeap&) = delete;
  ~PageHeap();

  /// At least `bytes`, unless that would charge more than `room`.
  Taken take(size_t bytes, int64_t room);

  // These return how many bytes are no longer held.

  /// Without `keeps`, only a few tens of megabytes stay with the process.
  int64_t give_back(Block block, bool keeps) noexcept;
  /// Gives all idle memory to the system.
  int64_t trim() noexcept;
  /// Trims, and keeps nothing from now on. No more blocks may be taken.
  int64_t close() noexcept;

 private:
  bool make_room_on_top(size_t size);
  bool start_region(size_t size);
  void end_region() noexcept;
  void add_hole(Block block) noexcept;
  void join_whole_blocks() noexcept;
  int64_t drop_idle_pages() noexcept;

  const int64_t cached_bytes_;
  std::mutex mutex_;
  std::vector<Block> regions_;  // of address space; the top lies in the last
  std::vector<Block> holes_;    // by address
  std::vector<Block> whole_;    // idle, but no holes yet; the newest last
  // In rising order: the end of the blocks, the highest that it has been, and the end of what may be written.
  std::byte* top_ = nullptr;
  std::byte* reached_ = nullptr;
  std::byte* writable_ = nullptr;
  size_t blocks_ = 0;
  int64_t size_ = 0;    // of all that was ever reached
  int64_t idle_ = 0;    // in holes and whole blocks, and between top_ and reached_
  int64_t unheld_ = 0;  // of those, the bytes that do not count as held
  int64_t spare_ = 0;   // of those, the bytes that the system has not got back
  bool wants_huge_pages_ = false;
  bool is_closed_ = false;
};

}  // namespace backflow
