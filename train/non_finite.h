// Finding where NaN or infinity came from.
#pragma once

#include <backflow/gradient.h>

#include <string>

namespace backflow {

/// True unless a float element is NaN or infinite.
bool is_finite(const Tensor& tensor);

/// Interprets the step that the workspace is ready for, and throws `what` with the place where the value began that
/// spoils a loss, or else a gradient or the net's own state.
[[noreturn]] void fail_with_origin(std::string_view what, const Differentiated& training,
                                   const std::vector<Loss>& losses, const Workspace& workspace);

}  // namespace backflow
