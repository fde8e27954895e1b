// What a net keeps of how it came to be.
#pragma once

#include <backflow/net.h>

#include <functional>
#include <set>

#include "runtime/half.h"

namespace backflow {

struct detail::Provenance {
  std::string given;  ///< A digest of the user's file, and of what they have asked to be done to it since.
  std::string made;   ///< One of the operators that came of that. If they change, `given` no longer holds.
  std::set<std::string, std::less<>> buffers;  ///< Initializers of which the exporter says that they are not learned.
  std::vector<std::string> lost_parameters;    ///< Those that the exporter lists, but that no initializer stands for.
  Halves halves;                               ///< The float32 blobs that the model declares, or computes, in 16 bits.
};

/// Empty for a net that has none.
const detail::Provenance& provenance_of(const Net& net);

/// A digest of what the user gave, which no change to how Backflow reads or extends a model can alter. There is none
/// for a net with operators that Backflow wrote, as in a trace, unless its provenance explains them.
std::string given_digest(const Net& net);

/// Runs `change`, and keeps the provenance true. `request` is what the user asked for, in words that never change.
void change_on_request(Net& net, const std::vector<std::string>& request, const std::function<void()>& change);

}  // namespace backflow
