// What processes that train together say to each other. All of it is made of sums, and all must call it alike.
#pragma once

#include <backflow/train.h>

namespace backflow {

/// What the others throw when one process has failed. The first process has that message too.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// Runs `action`. If it throws in one process, all throw, so that none is left waiting.
void together(const Peers& peers, const std::function<void()>& action);

/// The cores of this machine or of its quota, divided among so many processes on it. 0, for all, if there is only one.
int fair_share_of_cores(int processes);

/// What the first process gave.
std::string from_first(const Peers& peers, const std::string& text);
TensorMap from_first(const Peers& peers, const TensorMap& tensors);

}  // namespace backflow
