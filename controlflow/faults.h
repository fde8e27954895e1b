// An error gains its place as it unwinds:
//   model.pbtxt: While on "go" (iteration 3) > If on "c" (then) > FC "score" (line 12): what is wrong
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

#include <string>
#include <string_view>

namespace backflow {

/// The type, and the operator's name or else the blob that best identifies it.
std::string type_and_name(const Operator& op);
/// The same, and its scope.
std::string label(const Operator& op);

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
/// For a fault in one of its subnets.
[[noreturn]] void fail_inside(const Operator& op, std::string_view where, const Error& error);
/// For reading a blob that is not set. `hint` may be a did_you_mean().
[[noreturn]] void fail_unset(std::string_view name, std::string_view hint = {});
/// For a While that has reached the limit on trips.
[[noreturn]] void fail_endless(const Operator& op);
/// For one whose tape would reach the limit on memory after so many trips.
[[noreturn]] void fail_endless(const Operator& op, int64_t trips);

template <class Action>
decltype(auto) at_operator(const Operator& op, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail_at(op, error);
  }
}

template <class Action>
decltype(auto) inside(const Operator& op, std::string_view where, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail_inside(op, where, error);
  }
}

template <class Action>
decltype(auto) in_file(const Net& net, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    if (net.source.empty()) throw;
    throw Error(net.source + ": " + error.what());
  }
}

}  // namespace backflow
