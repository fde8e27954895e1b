#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace backflow {

namespace detail {
struct Fault;
}

/// A fault in a model, in its inputs or in a file. The message names the cause in the user's own names.
class Error : public std::runtime_error {
 public:
  /// Later versions may add kinds, and give them to faults that are kInvalid today.
  enum class Kind : uint8_t {
    kInvalid,    ///< A model, an input, a file or an option is at fault.
    kUnset,      ///< A blob was read that nothing had fed or written.
    kLimit,      ///< One of the limits in limits.h was reached.
    kNotFinite,  ///< Training met NaN or infinity.
    kMisuse,     ///< A tensor, a shape or a blob was taken for what it is not.
    kInternal,   ///< A bug in Backflow.
  };

  /// A file, or else an operator.
  struct Place {
    std::string file;
    std::string type;
    std::string name;  ///< The operator's own, or else its condition or its first output.
    std::string scope;
    int line = 0;            ///< In a text file, or 0.
    std::string subnet;      ///< The argument that holds the next place, such as "then_net".
    int64_t iteration = -1;  ///< Of a While that was running, from 0.
  };

  using std::runtime_error::runtime_error;

  Kind kind() const;
  /// Where the fault lies, from the outside in.
  const std::vector<Place>& places() const;
  /// The message, without the places and the notes that it gained on its way out.
  std::string cause() const;

 private:
  friend struct detail::Fault;

  std::shared_ptr<const detail::Fault> fault_;
};

}  // namespace backflow
