#pragma once

#include <stdexcept>

namespace backflow {

/// A fault in a model, in its inputs or in a file. The message names the cause in the user's own names.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace backflow
