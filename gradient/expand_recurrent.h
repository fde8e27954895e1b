// The way to a recurrent layer's higher derivatives, and to the export of its first.
#pragma once

#include <backflow/net.h>

namespace backflow {

/// Replaces each RecurrentGradient by the layer as a While over plain primitives, and that While's backward pass.
void expand_recurrent_gradients(Net& net);

}  // namespace backflow
