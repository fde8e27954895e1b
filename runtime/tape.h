// The two kinds of blob that backward passes add to tensors: absent gradients and tapes.
#pragma once

#include <backflow/workspace.h>

#include <span>

namespace backflow {

Blob absent_blob();
inline bool is_absent(const Blob& blob) { return blob.kind() == Blob::Kind::kAbsent; }

/// A tape is an immutable linked list of records, the newest first. Pushing shares the older records.
Blob empty_tape();
inline bool is_tape(const Blob& blob) { return blob.kind() == Blob::Kind::kTape; }

/// A tape whose newest record is moved out of `record`: first the older tape, then the fields.
Blob make_tape(std::span<Blob> record);

/// The newest record of a tape, laid out as for make_tape(). Empty if the tape is.
std::span<const Blob> newest_record(const Blob& tape);

/// How many records lie before the tape ends, or is absent. Takes constant time.
int64_t tape_length(const Blob& tape);

}  // namespace backflow
