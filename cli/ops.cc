#include "cli/commands.h"
#include "controlflow/constructs.h"
#include "ops/registry.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

void ops_command(const Flags& flags) {
  std::vector<const OperatorType*> control;
  control.reserve(construct_types().size());
  for (const OperatorType& type : construct_types()) control.push_back(&type);
  const std::array groups{std::pair("Control flow", control), std::pair("Caffe2's operators", operator_types("")),
                          std::pair("Primitives (domain \"backflow\")", operator_types(kPrimitiveDomain))};
  std::vector<std::string> names;
  bool found = flags.operator_type.empty();
  for (const auto& [title, types] : groups) {
    if (flags.operator_type.empty()) fmt::print("{}\n", title);
    for (const OperatorType* type : types) {
      names.emplace_back(type->name);
      if (flags.operator_type.empty()) fmt::print("  {:<30} {}\n", type->name, type->doc);
      if (flags.operator_type != type->name) continue;
      found = true;
      fmt::print("{}: {}\n  {}\n  inputs: {}\n  outputs: {}\n  arguments: {}\n", title, type->name, type->doc,
                 to_string(type->inputs), to_string(type->outputs), type->arguments.empty() ? "none" : type->arguments);
    }
  }
  if (!found) {
    fail("there is no operator of the type {}.{}", quote(flags.operator_type),
         did_you_mean(flags.operator_type, names));
  }
}

void declare(Syntax& syntax, Flags& flags) { syntax.once("NAME", "", "An operator's type", text(flags.operator_type)); }

}  // namespace

constinit const Command kOpsCommand{"ops", "List the operators, or describe one", declare, ops_command};

}  // namespace backflow::cli
