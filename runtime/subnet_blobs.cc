#include "runtime/subnet_blobs.h"

#include "runtime/name_table.h"

namespace backflow {
namespace {

enum class Use : uint8_t { kRead, kWrite };

// Stops at the first use for which `test` holds. What an inner If or While lists is no use: only its condition is.
template <class Test>
bool any_use(const Operator& construct, const Test& test) {
  for (const Argument& argument : construct.arguments) {
    if (argument.net() == nullptr) continue;
    for (const Operator& op : argument.net()->operators) {
      if (shares_workspace(op)) {
        if ((!op.inputs.empty() && test(op.inputs[0], Use::kRead)) || any_use(op, test)) return true;
        continue;
      }
      for (const std::string& name : op.inputs) {
        if (test(name, Use::kRead)) return true;
      }
      for (const std::string& name : op.outputs) {
        if (test(name, Use::kWrite)) return true;
      }
    }
  }
  return false;
}

}  // namespace

bool subnets_read(const Operator& op, const std::string& name) {
  return any_use(op, [&](const std::string& blob, Use use) { return use == Use::kRead && blob == name; });
}

bool subnets_write(const Operator& op, const std::string& name) {
  return any_use(op, [&](const std::string& blob, Use use) { return use == Use::kWrite && blob == name; });
}

std::vector<std::string> subnet_outputs(const Operator& op) {
  NameTable read;
  NameTable written;
  any_use(op, [&](const std::string& blob, Use use) {
    (use == Use::kRead ? read : written).intern(blob);
    return false;
  });
  std::vector<std::string> outputs;
  outputs.reserve(written.size());
  for (const bool also_read : {false, true}) {
    for (int i = 0; i < written.size(); ++i) {
      if ((read.find(written[i]) >= 0) == also_read) outputs.emplace_back(written[i]);
    }
  }
  return outputs;
}

}  // namespace backflow
