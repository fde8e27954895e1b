#include "gradient/presence.h"

#include <map>

#include "controlflow/constructs.h"
#include "ops/primitives.h"
#include "runtime/reserved.h"

namespace backflow {

std::vector<std::string> note_presence(Net& net, const std::vector<Gradient>& gradients) {
  std::map<std::string, const Operator*> last_writers;
  for (const Gradient& gradient : gradients) last_writers[gradient.name] = nullptr;
  for_each_operator(net, [&](const Operator& op) {
    for (const std::string& output : op.outputs) {
      if (const auto found = last_writers.find(output); found != last_writers.end()) found->second = &op;
    }
  });
  std::map<std::string, std::string> flags;
  for (Operator& op : net.operators) {
    if (op.domain != "backflow" || op.type != kGradientOf.name || op.outputs.empty()) continue;
    const auto found = last_writers.find(op.outputs[0]);
    if (found == last_writers.end() || found->second != &op) continue;
    if (op.outputs.size() == 1) op.outputs.push_back(reserved::kIsPresent + found->first);
    flags[found->first] = op.outputs[1];
  }
  std::vector<std::string> names;
  names.reserve(gradients.size());
  for (const Gradient& gradient : gradients) names.push_back(flags[gradient.name]);
  return names;
}

Gradient gradient_if(Net& net, const std::string& is_present, const std::string& value, const std::string& weight) {
  const std::string name = reserved::kGradient + weight;
  net.add_if(
      is_present, [&](Net& used) { used.add("Identity", {value}, {name}).domain = "backflow"; },
      [&](Net& unused) { unused.add("Absent", {}, {name}).domain = "backflow"; });
  net.add("GradientOf", {name, weight}, {name}).domain = "backflow";
  return {weight, name};
}

}  // namespace backflow
