#pragma once

#include <backflow/net.h>

namespace backflow {

/// Throws at a While whose subnets never write its condition. Such a net is valid, since the loop may never begin.
void check_loops_can_end(const Net& net);

}  // namespace backflow
