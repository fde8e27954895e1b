#include "controlflow/faults.h"

#include "controlflow/constructs.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"

namespace backflow {

namespace {

std::string located(const Operator& op) { return label(op) + (op.line > 0 ? fmt::format(" (line {})", op.line) : ""); }

}  // namespace

std::string type_and_name(const Operator& op) {
  const std::string quoted_type = quote(op.type);
  const std::string type = quoted_type.substr(1, quoted_type.size() - 2);
  const Construct construct = construct_of(op);
  if (!op.name.empty()) return type + " " + quote(op.name);
  if ((construct == Construct::kIf || construct == Construct::kWhile) && !op.inputs.empty()) {
    return type + " on " + quote(op.inputs[0]);
  }
  return op.outputs.empty() ? type : type + " " + quote(op.outputs[0]);
}

std::string label(const Operator& op) { return type_and_name(op) + (op.scope.empty() ? "" : " in " + quote(op.scope)); }

void InputNotes::add(std::string_view name, std::string_view description) {
  constexpr int kMostShown = 12;
  if (++count_ <= kMostShown) text_ += fmt::format("\n  input {} is {}", quote(name), description);
}

void fail_at(const Operator& op, const Error& error, const InputNotes& notes) {
  fail("{}: {}{}", located(op), error.what(), notes.text());
}

void fail_inside(const Operator& op, std::string_view where, const Error& error) {
  fail("{}{} > {}", label(op), where.empty() ? "" : fmt::format(" ({})", where), error.what());
}

void fail_unset(std::string_view name, std::string_view hint) {
  fail("the blob {} is not set: it was not fed, and no operator that ran wrote it.{}", quote(name), hint);
}

void fail_endless(const Operator& op) {
  fail_at_limit(Limit::kLoopTrips,
                located(op) + ": it may never end, as its condition is still true after so many trips");
}

void fail_endless(const Operator& op, int64_t trips) {
  fail_at_limit(
      Limit::kMemoryBytes,
      fmt::format("{}: it looks endless, and may never end: its condition is still true after {} trips, whose "
                  "tape would run out of memory",
                  located(op), trips));
}

}  // namespace backflow
