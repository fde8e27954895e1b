// What attaching a loss and predicting both need to know about a model's outputs.
#pragma once

#include <backflow/net.h>

#include <string>

namespace backflow {

/// The last thing that a model does to its scores.
enum class Squashing : uint8_t { kNone, kSoftmax, kSigmoid };

/// Throws if the blob holds probabilities on some paths only.
Squashing squashing_of(Net net, const std::string& blob);

/// The blob that the model's own classification loss reads its scores from, or nothing.
std::string scores_of_own_loss(const Net& net);

}  // namespace backflow
