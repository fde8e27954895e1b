#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <backflow/tensor.h>

namespace backflow {

/// What a name in a workspace holds. Nearly always that is a tensor.
class Blob {
 public:
  enum class Kind : uint8_t {
    kUnset,   ///< never written
    kTensor,  ///< see tensor()
    kAbsent,  ///< a gradient that nothing contributed to
    kTape,    ///< values that a branch or a loop saved for its backward pass
    kScope,   ///< the workspaces of a Do operator
  };

  Blob() = default;
  Blob(Tensor tensor) : tensor_(std::move(tensor)), kind_(Kind::kTensor) {}

  Kind kind() const { return kind_; }
  bool is_set() const { return kind_ != Kind::kUnset; }
  bool is_tensor() const { return kind_ == Kind::kTensor; }
  /// Throws if the blob holds something else.
  const Tensor& tensor() const {
    if (!is_tensor()) not_a_tensor();
    return tensor_;
  }

 private:
  friend struct detail::Access;

  [[noreturn]] void not_a_tensor() const;

  Tensor tensor_;  // The other kinds use only its buffer.
  Kind kind_ = Kind::kUnset;
};

/// Named blobs. A child reads its parent's blobs without copying them, and its own writes stay local.
/// One thread at a time may use a workspace; many children may read one parent that nobody writes.
class Workspace {
 public:
  /// The parent, if any, must outlive the workspace.
  explicit Workspace(const Workspace* parent = nullptr);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  void set(std::string_view name, Blob value);
  void set(const TensorMap& tensors);
  /// Forgets a local blob. A parent's blob of that name shows again.
  void erase(std::string_view name);

  bool has(std::string_view name) const { return find(name) != nullptr; }
  /// The blob, here or in an ancestor, or null.
  const Blob* find(std::string_view name) const;
  /// Throws if there is no such tensor.
  const Tensor& tensor(std::string_view name) const;
  /// Every name that is set, here or in an ancestor, in order.
  std::vector<std::string> names() const;

 private:
  friend class WorkspaceBinding;

  const Workspace* parent_;
  std::map<std::string, Blob, std::less<>> blobs_;  // Entries are never removed, so pointers to them stay valid.
  uint64_t id_;                                     // Unlike an address, never reused.
  uint64_t version_ = 0;                            // Grows whenever a name becomes set or unset.
};

}  // namespace backflow
