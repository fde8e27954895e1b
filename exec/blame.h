#pragma once

#include <functional>
#include <string>

#include "passes/types.h"

namespace backflow {

/// Throws a node's fault as that of the user's operator, with a note on what that read.
[[noreturn]] void blame(const Node& node, const Types& types, const Error& error,
                        const std::function<std::string(size_t)>& describe_input);

}  // namespace backflow
