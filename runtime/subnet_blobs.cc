#include "runtime/subnet_blobs.h"

#include <algorithm>
#include <span>

#include "runtime/name_table.h"
#include "runtime/walk.h"

namespace backflow {
namespace {

enum class Use : uint8_t { kRead, kWrite };

// Stops at the first use for which `test` holds. What an inner If or While lists is no use: only its condition is.
template <class Test>
bool any_use(const Operator& construct, const Test& test) {
  return walk(std::span(&construct, 1), [&](const Operator& op, int depth) {
    const auto uses = [&](std::span<const std::string> names, Use use) {
      return std::ranges::any_of(names, [&](const std::string& name) { return test(name, use); });
    };
    if (depth == 0) return shares_workspace(op) ? Walk::kEnter : Walk::kSkip;
    if (!shares_workspace(op))
      return uses(op.inputs, Use::kRead) || uses(op.outputs, Use::kWrite) ? Walk::kStop : Walk::kSkip;
    return !op.inputs.empty() && test(op.inputs[0], Use::kRead) ? Walk::kStop : Walk::kEnter;
  });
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
