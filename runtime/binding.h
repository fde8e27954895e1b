#pragma once

#include <backflow/workspace.h>

namespace backflow {

/// Lets a caller look names up once and keep the pointers, for as long as the workspace's stamp stays the same.
class WorkspaceBinding {
 public:
  struct Stamp {
    uint64_t id = 0;
    uint64_t version = 0;
    bool operator==(const Stamp&) const = default;
  };

  static Stamp stamp(const Workspace& workspace) {
    Stamp stamp{.id = workspace.id_};
    for (const Workspace* level = &workspace; level != nullptr; level = level->parent_) {
      stamp.version += level->version_;
    }
    return stamp;
  }

  /// The local entry for a name, unset if it is new. Write it with store().
  static Blob& entry(Workspace& workspace, std::string_view name);

  static void store(Workspace& workspace, Blob& entry, Blob value) {
    if (entry.is_set() != value.is_set()) ++workspace.version_;
    entry = std::move(value);
  }
};

}  // namespace backflow
