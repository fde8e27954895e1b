#pragma once

#include <backflow/net.h>

namespace backflow::onnx {

/// Export spells a sigmoid out, as e / (e + 1) with e = Exp(Min(x, large)). This makes each a Sigmoid again, so that a
/// criterion still knows the model's answers for probabilities.
void restore_sigmoids(Net& net);

}  // namespace backflow::onnx
