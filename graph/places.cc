#include "graph/places.h"

#include "runtime/fail.h"
#include "runtime/subnet_blobs.h"
#include "runtime/text.h"

namespace backflow {
namespace {

std::string located(const Operator& op) { return label(op) + (op.line > 0 ? fmt::format(" (line {})", op.line) : ""); }

bool goes_by_condition(const Operator& op) { return op.name.empty() && shares_workspace(op) && !op.inputs.empty(); }

}  // namespace

Error::Place place_of(const Operator& op) {
  Error::Place place{.type = op.type, .name = op.name, .scope = op.scope, .line = op.line};
  if (goes_by_condition(op)) {
    place.name = op.inputs[0];
  } else if (op.name.empty() && !op.outputs.empty()) {
    place.name = op.outputs[0];
  }
  return place;
}

std::string type_and_name(const Operator& op) {
  if (op.name.empty() && op.outputs.empty() && !goes_by_condition(op)) return visible(op.type);
  return fmt::format("{} {}{}", visible(op.type), goes_by_condition(op) ? "on " : "", quote(place_of(op).name));
}

std::string label(const Operator& op) { return type_and_name(op) + (op.scope.empty() ? "" : " in " + quote(op.scope)); }

void InputNotes::add(std::string_view name, std::string_view description) {
  constexpr int kMostShown = 12;
  if (++count_ <= kMostShown) text_ += fmt::format("\n  input {} is {}", quote(name), description);
}

void fail_at(const Operator& op, const Error& error, const InputNotes& notes) {
  fail_again(error, fmt::format("{}: {}{}", located(op), error.what(), notes.text()), place_of(op));
}

}  // namespace backflow
