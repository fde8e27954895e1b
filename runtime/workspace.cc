#include <backflow/workspace.h>

#include <algorithm>
#include <atomic>

#include "runtime/binding.h"
#include "runtime/fail.h"

namespace backflow {

std::string describe(const Blob& blob) {
  constexpr std::array kNames{"not set", "", "an absent gradient", "a tape", "a scope"};
  return blob.is_tensor() ? describe(blob.tensor()) : kNames[static_cast<size_t>(blob.kind())];
}

void Blob::not_a_tensor() const {
  fail(Error::Kind::kMisuse, "a tensor is needed, but the blob is {}", describe(*this));
}

Workspace::Workspace(const Workspace* parent) : parent_(parent) {
  static std::atomic<uint64_t> last_id = 0;
  id_ = ++last_id;
}

void Workspace::set(std::string_view name, Blob value) {
  WorkspaceBinding::store(*this, WorkspaceBinding::entry(*this, name), std::move(value));
}

void Workspace::set(const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) set(name, tensor);
}

void Workspace::erase(std::string_view name) {
  if (blobs_.contains(name)) set(name, Blob());
}

const Blob* Workspace::find(std::string_view name) const {
  for (const Workspace* level = this; level != nullptr; level = level->parent_) {
    const auto found = level->blobs_.find(name);
    if (found != level->blobs_.end() && found->second.is_set()) return &found->second;
  }
  return nullptr;
}

const Tensor& Workspace::tensor(std::string_view name) const {
  const Blob* blob = find(name);
  if (blob == nullptr)
    fail(Error::Kind::kUnset, "the workspace has no blob {}.{}", quote(name), did_you_mean(name, names()));
  if (!blob->is_tensor()) fail("the blob {} is {}, not a tensor", quote(name), describe(*blob));
  return blob->tensor();
}

std::vector<std::string> Workspace::names() const {
  std::vector<std::string> names;
  for (const Workspace* level = this; level != nullptr; level = level->parent_) {
    for (const auto& [name, blob] : level->blobs_) {
      if (blob.is_set()) names.push_back(name);
    }
  }
  std::sort(names.begin(), names.end());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

Blob& WorkspaceBinding::entry(Workspace& workspace, std::string_view name) {
  const auto found = workspace.blobs_.find(name);
  return found != workspace.blobs_.end() ? found->second : workspace.blobs_[std::string(name)];
}

}  // namespace backflow
