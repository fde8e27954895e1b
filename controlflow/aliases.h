// Caffe2's Alias gives two blobs one memory, so a write to either shows in both. Here blobs are values.
#pragma once

#include <backflow/net.h>

namespace backflow {

/// Throws if the difference would show: an operator of the net, not of its subnets, reads one of two such blobs after
/// the other was written.
void check_aliases(const Net& net);

}  // namespace backflow
