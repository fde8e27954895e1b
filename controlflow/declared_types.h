// Holding what is fed to a net against what the net declares.
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

#include <string_view>

namespace backflow {

/// Throws if the net declares a type for this input, and the blob is unset or of another type.
void check_declared_type(const Net& net, std::string_view input, const Blob& blob);
/// The same for every input that the net may read, taken from the workspace or else the initializers.
void check_declared_types(const Net& net, const Workspace& workspace);

/// For arrays from files, since NumPy makes the wide types by default: float64 and int64 become float32 and int32
/// where the net declares those. Throws if an integer would change.
void narrow_to_declared_types(const Net& net, TensorMap& tensors);

}  // namespace backflow
