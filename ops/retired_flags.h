// Flags that primitives once had for the sake of a pass. Stored nets may hold them, so they are still read, as the
// separate nodes that they stood for. No node has one, so nothing writes one.
#pragma once

#include "graph/primitive.h"

namespace backflow {

struct RetiredFlag {
  const Primitive* primitive;
  std::string_view name;
  /// Builds what the primitive gave with the flag set, from its other arguments.
  Value (*spell_out)(ValueList inputs, const Arguments& others);

  Value lower(ValueList inputs, Arguments arguments) const;
};

/// Null if the primitive never had one.
const RetiredFlag* retired_flag_of(const Primitive& primitive);

}  // namespace backflow
