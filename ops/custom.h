// The domain "custom". Any thread may add to it at any time.
#pragma once

#include "ops/lowering.h"

namespace backflow {

inline constexpr std::string_view kCustomDomain = "custom";

/// Returns false, and changes nothing, if the name is taken. What the type refers to must live for ever.
bool add_custom_type(const OperatorType& type);

}  // namespace backflow
