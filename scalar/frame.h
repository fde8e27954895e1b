// What scalar code finds around it when it runs.
#pragma once

#include <backflow/tensor.h>

#include <cstddef>
#include <exception>
#include <vector>

#include "scalar/code.h"

namespace backflow::scalar {

/// Memory that is handed out in order, and taken back all at once. Its chunks are buffers, so limits count them.
class Arena {
 public:
  /// Scalar code works on these.
  struct Room {
    std::byte* next = nullptr;
    std::byte* end = nullptr;
    int64_t chunks_used = 0;
  };

  std::byte* allocate(size_t bytes) {
    if (static_cast<size_t>(room.end - room.next) < bytes) grow(bytes);
    return std::exchange(room.next, room.next + bytes);
  }
  /// Moves on to a chunk of at least so many bytes.
  void grow(size_t bytes);
  /// Also lets the chunks go.
  void clear() {
    room = start = {};
    chunks_.clear();
  }

  Room room;
  Room start;  ///< Copying this to `room` takes everything back.

 private:
  struct Chunk {
    detail::Buffer memory;
    size_t bytes = 0;
  };

  std::vector<Chunk> chunks_;
};

/// Does for scalar code what that cannot do itself. Either may throw, which stops the run at that site.
class Host {
 public:
  virtual void call(int site) = 0;
  virtual void grow(Arena& arena, size_t bytes, int site) = 0;

  std::exception_ptr thrown;

 protected:
  ~Host() = default;
};

/// The start of a frame.
struct Header {
  Host* host;
  Cell culprit;  ///< Left by the check that failed.
};

/// No exception may pass through machine code. These return whether there was none.
bool call_host(Header* frame, int site) noexcept;
bool grow_arena(Header* frame, int site, Arena* arena, size_t bytes) noexcept;

}  // namespace backflow::scalar
