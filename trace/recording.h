// A whole function as a net.
#pragma once

#include <backflow/workspace.h>

#include "trace/tracer.h"

namespace backflow::detail {

struct Recording {
  /// Traces `f` for the types and shapes of these arguments.
  Recording(const FlatFunction& f, const Flat& arguments);

  /// Whether the parameters and modes are still as they were traced.
  bool is_current() const;
  /// The blobs that collect() needs: the results, the parameters that it writes, and any random state.
  std::vector<std::string> fetches() const;
  /// Sets the arguments, the parameters and the random state.
  void feed(const Flat& arguments, Workspace& workspace) const;
  /// Takes the result of a run, and stores what that changed.
  Flat collect(const Workspace& workspace) const;

  Net net;  ///< Its inputs and outputs are the leaves of the arguments and of the result.
  Flat result;
  Dependencies dependencies;
};

}  // namespace backflow::detail
