#pragma once

#include <backflow/workspace.h>

namespace backflow::detail {

/// The inside of tensors and blobs, for the code that manages their memory.
struct Access {
  /// Whether the memory is the caller's, from Tensor::wrap().
  static bool is_borrowed(const Tensor& tensor) {
    const Buffer::Header* header = tensor.buffer_.header_;
    return header != nullptr && header->data != header + 1;
  }
  /// The tensor's present values, which its lender can no longer change. For what outlives the call that was given it.
  static Tensor owned(Tensor tensor) {
    if (is_borrowed(tensor)) tensor.mutable_bytes();
    return tensor;
  }
  static const Buffer& buffer(const Tensor& tensor) { return tensor.buffer_; }
  static const Buffer& buffer(const Blob& blob) { return blob.tensor_.buffer_; }

  /// Starts to fetch the blob's buffer into the cache, as far as `bytes` of its contents.
  static void prefetch(const Blob& blob, size_t bytes) {
    const Buffer::Header* header = buffer(blob).header_;
    if (header == nullptr) return;
    for (size_t line = 0; line * sizeof(*header) < sizeof(*header) + bytes; ++line) __builtin_prefetch(header + line);
  }

  /// A blob of another kind than a tensor.
  static Blob make_blob(Blob::Kind kind, Buffer contents = {}) {
    Blob blob;
    blob.kind_ = kind;
    blob.tensor_.buffer_ = std::move(contents);
    return blob;
  }

  /// Makes `blob` a tensor of the type and shape of `layout`, on the given memory.
  static void assign(Blob& blob, const Tensor& layout, Buffer memory) {
    blob.kind_ = Blob::Kind::kTensor;
    blob.tensor_.size_ = layout.size_;
    blob.tensor_.shape_ = layout.shape_;
    blob.tensor_.dtype_ = layout.dtype_;
    blob.tensor_.buffer_ = std::move(memory);
  }

  /// A tensor with a type and a shape but no memory, for assign().
  static Tensor layout(DType dtype, const Shape& shape) {
    Tensor tensor;
    tensor.size_ = shape.size();
    tensor.shape_ = shape;
    tensor.dtype_ = dtype;
    return tensor;
  }

  /// Leaves the blob unset, and returns its memory.
  static Buffer take(Blob& blob) {
    blob.kind_ = Blob::Kind::kUnset;
    return std::move(blob.tensor_.buffer_);
  }
};

}  // namespace backflow::detail
