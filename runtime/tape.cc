#include "runtime/tape.h"

#include <memory>

#include "runtime/access.h"

namespace backflow {
namespace {

using detail::Access;

// The blobs follow the count in the same buffer.
struct alignas(Blob) Record {
  std::span<Blob> blobs() { return {reinterpret_cast<Blob*>(this + 1), count}; }

  size_t count;
  int64_t length;  // of the tape that starts here
};

Record* record_of(const Blob& tape) { return static_cast<Record*>(Access::buffer(tape).data()); }

void destroy_record(void* memory) {
  const std::span<Blob> blobs = static_cast<Record*>(memory)->blobs();
  Blob older = std::move(blobs[0]);
  std::destroy(blobs.begin(), blobs.end());
  // Unlinks the older records one by one; their destructors would recurse as deep as the tape is long.
  while (is_tape(older) && Access::buffer(older).owners() == 1) {
    Blob next = std::move(record_of(older)->blobs()[0]);
    older = std::move(next);
  }
}

}  // namespace

Blob absent_blob() { return Access::make_blob(Blob::Kind::kAbsent); }
Blob empty_tape() { return Access::make_blob(Blob::Kind::kTape); }

Blob make_tape(std::span<Blob> record) {
  detail::Buffer memory(sizeof(Record) + record.size_bytes(), destroy_record);
  auto* made = new (memory.data()) Record{record.size(), tape_length(record[0]) + 1};
  std::uninitialized_move(record.begin(), record.end(), made->blobs().begin());
  return Access::make_blob(Blob::Kind::kTape, std::move(memory));
}

std::span<const Blob> newest_record(const Blob& tape) {
  Record* record = record_of(tape);
  if (record == nullptr) return {};
  // A long tape has left the cache, and the processor cannot guess where a list goes on.
  const std::span<const Blob> blobs = record->blobs();
  Access::prefetch(blobs[0], sizeof(Record) + blobs.size_bytes());
  for (const Blob& field : blobs.subspan(1)) Access::prefetch(field, 1);
  return blobs;
}

int64_t tape_length(const Blob& tape) {
  const Record* record = is_tape(tape) ? record_of(tape) : nullptr;
  return record == nullptr ? 0 : record->length;
}

}  // namespace backflow
