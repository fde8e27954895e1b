// Rewrites of convolutional nets, in the order in which they run. They leave the types out of date.
#pragma once

#include "passes/types.h"

namespace backflow {

/// Has float32 convolutions of static shapes, and what follows them, work with the channels last.
void move_channels_last(Graph& graph, Types& types);
/// Has batch normalisations and their gradients do the work around them.
void fuse_normalizations(Graph& graph, Types& types);
/// Has convolutions and pools do the work that follows them.
void fuse_convolutions(Graph& graph, Types& types);

}  // namespace backflow
