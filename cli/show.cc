#include <backflow/io.h>

#include <algorithm>

#include "cli/commands.h"
#include "cli/drawing.h"
#include "cli/job.h"
#include "controlflow/constructs.h"
#include "controlflow/inline_do.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/model.h"

namespace backflow::cli {
namespace {

using TextRows = std::vector<std::vector<std::string>>;

void print_table(std::string_view title, const TextRows& rows) {
  if (rows.empty()) return;
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  fmt::print("{}\n", title);
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("  {:<{}}", row[i], widths[i]);
    fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
  }
}

void print_operators(const Net& net, const Outline& outline, const std::string& indent) {
  for (const Operator& op : net.operators) {
    const Construct construct = construct_of(op);
    std::string notes = op.scope.empty() ? "" : "  in " + printable(op.scope);
    if (op.is_gradient) notes += "  (backward)";
    if (construct == Construct::kIf || construct == Construct::kWhile) {
      fmt::print("{}{} {}{}\n", indent, op.type, printable(op.inputs[0]), notes);
      const auto subnets = subnets_of(op, construct);
      for (size_t side = 0; side < subnets.size(); ++side) {
        if (subnets[side] == nullptr) continue;
        fmt::print("{}  {}:\n", indent, subnet_role(construct, side));
        print_operators(*subnets[side], outline, indent + "    ");
      }
      continue;
    }
    std::vector<std::string> inputs, outputs;
    std::transform(op.inputs.begin(), op.inputs.end(), std::back_inserter(inputs), printable);
    for (const std::string& name : op.outputs) {
      const std::string type = outline.type_of({&op, name});
      outputs.push_back(printable(name) + (type.empty() ? "" : ": " + type));
    }
    fmt::print("{}{} = {}({}){}\n", indent, join(outputs, ", "), op.type, join(inputs, ", "), notes);
  }
}

void print_outline(const Job& job, const Outline& outline, const TextRows& parameters) {
  TextRows inputs, outputs;
  for (const std::string& name : outline.inputs) {
    if (job.parameters.contains(name) || name.starts_with("backflow/")) continue;
    inputs.push_back({printable(name), outline.type_of({nullptr, name})});
  }
  for (const auto& [name, type] : outline.output_types) outputs.push_back({printable(name), type});
  print_table("inputs", inputs);
  print_table("parameters", parameters);
  print_table("outputs", outputs);
  fmt::print("operators\n");
  print_operators(job.net, outline, "  ");
}

TextRows parameter_table(const Job& job) {
  TextRows rows;
  for (const auto& [name, scopes, is_trained, is_buffer] : describe_parameters(job.net, job.parameters)) {
    rows.push_back({printable(name), describe(job.parameters.at(name)), is_trained ? "trained" : "fixed",
                    scopes.empty() ? "" : printable(scopes[0])});
  }
  for (const auto& [name, value] : float_constants(job.net)) {
    if (value.rank() > 0) rows.push_back({printable(name), describe(value), "constant", ""});
  }
  return rows;
}

void show_command(const Flags& flags) {
  Job job(flags);
  const TextRows parameters = parameter_table(job);
  std::vector<std::string> outputs = job.fetch();
  if (!flags.training.losses.empty()) {
    const GradientOptions options{.losses = flags.training.losses, .wrt = job.wrt()};
    declare_inputs(job.net, job.workspace, options.wrt);
    Differentiated training = differentiate(std::move(job.net), options);
    job.net = std::move(training.net);
    for (const Gradient& gradient : training.gradients) outputs.push_back(gradient.name);
  }
  inline_do(job.net);
  const Outline outline(job.net, job.workspace, outputs);
  if (flags.out.empty()) return print_outline(job, outline, parameters);
  const std::string dot = to_dot(job.net, outline, job.parameters);
  write_file(flags.out, file_ending(flags.out) == ".svg" ? dot_to_svg(dot) : dot);
}

void declare_show(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_fetch(syntax, flags);
  syntax.once("--out", "FILE", "Draw it in a .dot or .svg file", file_ending_in(flags.out, {".dot", ".svg"}));
}

}  // namespace

constinit const Command kShowCommand{"show", "Print or draw a model and, with --loss, its backward pass", declare_show,
                                     show_command};

}  // namespace backflow::cli
