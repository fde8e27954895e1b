#include <backflow/outline.h>

#include "cli/commands.h"
#include "runtime/fail.h"

namespace backflow::cli {
namespace {

struct Group {
  std::string title;
  std::vector<OperatorSummary> types;
};

std::string title_of(const OperatorSummary& type) {
  if (type.is_control_flow) return "Control flow";
  if (type.domain.empty()) return "NetDef operators";
  const char* kind = type.domain == "backflow" ? "Primitives"
                     : type.domain == "onnx"   ? "ONNX operators"
                                               : "ONNX Runtime operators";
  return fmt::format(R"({} (domain "{}"))", kind, type.domain);
}

std::vector<Group> groups() {
  std::vector<Group> all;
  for (const OperatorSummary& type : operator_summaries()) {
    if (all.empty() || all.back().title != title_of(type)) all.push_back({title_of(type)});
    all.back().types.push_back(type);
  }
  return all;
}

void describe_one(const std::string& name) {
  std::vector<std::string> names;
  bool found = false;
  for (const auto& [title, types] : groups()) {
    for (const OperatorSummary& type : types) {
      if (names.emplace_back(type.type) != name) continue;
      found = true;
      fmt::print("{}: {}\n  {}\n  inputs: {}\n  outputs: {}\n  arguments: {}\n", title, type.type, type.doc,
                 type.inputs, type.outputs, type.arguments.empty() ? "none" : type.arguments);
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
    for (const OperatorSummary& type : types) {
      fmt::print("| {} | {} | {} | {} | {} |\n", type.type, type.inputs, type.outputs, type.arguments,
                 table_cell(type.doc));
    }
  }
}

void ops_command(const Flags& flags) {
  if (!flags.operator_type.empty()) return describe_one(flags.operator_type);
  if (flags.markdown) return print_reference();
  for (const auto& [title, types] : groups()) {
    fmt::print("{}\n", title);
    for (const OperatorSummary& type : types) fmt::print("  {:<30} {}\n", type.type, type.doc);
  }
}

void declare_ops(Syntax& syntax, Flags& flags) {
  syntax.once("NAME", "", "An operator's type", text(flags.operator_type));
  syntax.toggle("--markdown", "List them as a page of Markdown, with their arguments", flags.markdown);
}

}  // namespace

constinit const Command kOpsCommand{"ops", "List the operators, or describe one", declare_ops, ops_command};

}  // namespace backflow::cli
