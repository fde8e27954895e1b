// Saying which operator a fault lies in.
#pragma once

#include <backflow/error.h>
#include <backflow/net.h>

#include <string>
#include <string_view>

namespace backflow {

/// The type, and the operator's name or else the blob that best identifies it.
std::string type_and_name(const Operator& op);
/// The same, and its scope.
std::string label(const Operator& op);
Error::Place place_of(const Operator& op);

/// Lists what an operator read, for the end of a message.
class InputNotes {
 public:
  void add(std::string_view name, std::string_view description);
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  int count_ = 0;
};

/// For a fault of the operator itself.
[[noreturn]] void fail_at(const Operator& op, const Error& error, const InputNotes& notes = {});

template <class Action>
decltype(auto) at_operator(const Operator& op, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail_at(op, error);
  }
}

}  // namespace backflow
