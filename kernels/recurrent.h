// One recurrent layer in one direction, over a batch of sequences.
#pragma once

#include "kernels/cells.h"
#include "kernels/schedule.h"

namespace backflow::kernels {

/// x and y have a row for each place of the schedule, and states one for each sequence. Only an LSTM has a second
/// state.
struct RecurrentInputs {
  Cell cell;
  int64_t width = 0;  ///< Of a row of x.
  const float* x = nullptr;
  const float* w = nullptr;  ///< [gates, width]
  const float* r = nullptr;  ///< [gates, hidden]
  const float* b = nullptr;  ///< [2, gates]: the bias that goes with w, then that which goes with r.
  std::array<const float*, 2> states{};
};

struct RecurrentOutputs {
  float* y = nullptr;
  std::array<float*, 2> states{};
  float* records = nullptr;  ///< One for each row of the schedule.
};

/// Padding is not read in x, and is zero in y.
void recurrent(const Schedule& schedule, const RecurrentInputs& in, const RecurrentOutputs& out);

struct RecurrentGradients {
  const float* records = nullptr;
  const float* dy = nullptr;
  std::array<const float*, 2> dlast{};
  /// The results. One that is null is not computed.
  float *dx = nullptr, *dw = nullptr, *dr = nullptr, *db = nullptr;
  std::array<float*, 2> dstates{};
};

void recurrent_gradient(const Schedule& schedule, const RecurrentInputs& in, const RecurrentGradients& gradients);

}  // namespace backflow::kernels
