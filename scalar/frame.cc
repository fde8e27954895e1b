#include "scalar/frame.h"

#include <algorithm>

#include "runtime/buffer_pool.h"

namespace backflow::scalar {
namespace {

template <class Action>
bool catching(Host& host, const Action& action) try {
  action();
  return true;
} catch (...) {
  host.thrown = std::current_exception();
  return false;
}

}  // namespace

void Arena::grow(size_t bytes) {
  // Chunks double, but stay too small for huge pages: memory that is read in order gains little from those, and under a
  // hypervisor they can take ten times as long to come by.
  constexpr size_t kFirstChunk = 4096;
  constexpr int64_t kMostDoublings = 8;
  const auto index = static_cast<size_t>(room.chunks_used);
  if (index == chunks_.size()) chunks_.emplace_back();
  Chunk& chunk = chunks_[index];
  if (chunk.bytes < bytes) {
    const size_t size = std::max(bytes, kFirstChunk << std::min(room.chunks_used, kMostDoublings));
    const int64_t taken = bytes_taken_by_thread();
    chunk = {detail::Buffer(size), size};
    if (bytes_taken_by_thread() > taken) prepare_pages(chunk.memory.data(), size);
  }
  auto* first = static_cast<std::byte*>(chunk.memory.data());
  room = {first, first + chunk.bytes, room.chunks_used + 1};
  if (index == 0) start = room;
}

bool call_host(Header* frame, int site) noexcept {
  return catching(*frame->host, [&] { frame->host->call(site); });
}

bool grow_arena(Header* frame, int site, Arena* arena, size_t bytes) noexcept {
  return catching(*frame->host, [&] { frame->host->grow(*arena, bytes, site); });
}

}  // namespace backflow::scalar
