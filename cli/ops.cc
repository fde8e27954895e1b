#include "cli/commands.h"
#include "controlflow/constructs.h"
#include "ops/registry.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

struct Group {
  std::string_view title;
  std::vector<const OperatorType*> types;
};

std::vector<Group> groups() {
  std::vector<const OperatorType*> control;
  control.reserve(construct_types().size());
  for (const OperatorType& type : construct_types()) control.push_back(&type);
  return {{"Control flow", control},
          {"NetDef operators", operator_types("")},
          {R"(ONNX operators (domain "onnx"))", operator_types(kOnnxDomain)},
          {R"(Primitives (domain "backflow"))", operator_types(kPrimitiveDomain)}};
}

void describe_one(const std::string& name) {
  std::vector<std::string> names;
  bool found = false;
  for (const auto& [title, types] : groups()) {
    for (const OperatorType* type : types) {
      if (names.emplace_back(type->name) != name) continue;
      found = true;
      fmt::print("{}: {}\n  {}\n  inputs: {}\n  outputs: {}\n  arguments: {}\n", title, type->name, type->doc,
                 to_string(type->inputs), to_string(type->outputs), type->arguments.empty() ? "none" : type->arguments);
    }
  }
  if (!found) fail("there is no operator of the type {}.{}", quote(name), did_you_mean(name, names));
}

// Formulas hold characters that mean something in Markdown, outside backquotes.
std::string table_cell(std::string_view text) {
  std::string cell;
  bool in_code = false;
  for (const char c : text) {
    in_code ^= c == '`';
    if (c == '|' || (!in_code && (c == '*' || c == '<' || c == '['))) cell += '\\';
    cell += c;
  }
  return cell;
}

void print_reference() {
  fmt::print("# Operators\n\n`backflow ops --markdown` writes this page from the operator tables.\n");
  for (const auto& [title, types] : groups()) {
    fmt::print("\n## {}\n\n| type | inputs | outputs | arguments | does |\n| --- | --- | --- | --- | --- |\n", title);
    for (const OperatorType* type : types) {
      fmt::print("| {} | {} | {} | {} | {} |\n", type->name, to_string(type->inputs), to_string(type->outputs),
                 type->arguments, table_cell(type->doc));
    }
  }
}

void ops_command(const Flags& flags) {
  if (!flags.operator_type.empty()) return describe_one(flags.operator_type);
  if (flags.markdown) return print_reference();
  for (const auto& [title, types] : groups()) {
    fmt::print("{}\n", title);
    for (const OperatorType* type : types) fmt::print("  {:<30} {}\n", type->name, type->doc);
  }
}

void declare_ops(Syntax& syntax, Flags& flags) {
  syntax.once("NAME", "", "An operator's type", text(flags.operator_type));
  syntax.toggle("--markdown", "List them as a page of Markdown, with their arguments", flags.markdown);
}

}  // namespace

constinit const Command kOpsCommand{"ops", "List the operators, or describe one", declare_ops, ops_command};

}  // namespace backflow::cli
