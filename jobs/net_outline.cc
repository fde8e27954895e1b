#include <backflow/io.h>
#include <backflow/outline.h>
#include <backflow/program.h>
#include <fmt/ranges.h>

#include <set>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/inline_do.h"
#include "ops/registry.h"
#include "plot/drawing.h"
#include "plot/folding.h"
#include "plot/graphviz.h"
#include "plot/listing.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/reserved.h"
#include "train/model.h"

namespace backflow {
namespace {

// The net that a view shows, free of Do, with the blobs to show as its outputs.
std::pair<Net, std::vector<std::string>> in_view(Net net, const TensorMap& examples, const NetOutline::View& view) {
  std::vector<std::string> outputs = view.fetch.empty() ? final_outputs(net) : view.fetch;
  if (!view.backward.losses.empty()) {
    Workspace workspace;
    workspace.set(examples);
    declare_inputs(net, workspace, view.backward.wrt);
    Differentiated training = differentiate(std::move(net), view.backward);
    net = std::move(training.net);
    for (const Gradient& gradient : training.gradients) outputs.push_back(gradient.name);
  }
  inline_do(net);
  return {std::move(net), std::move(outputs)};
}

}  // namespace

NetOutline::NetOutline(Net net, TensorMap parameters, TensorMap examples)
    : net_(std::move(net)), parameters_(std::move(parameters)), examples_(std::move(examples)) {
  validate(net_);
  parameters_.insert(net_.initializers.begin(), net_.initializers.end());
  examples_.insert(parameters_.begin(), parameters_.end());
  std::erase_if(parameters_, [](const auto& named) { return is_reserved(named.first); });
}

std::vector<std::string> NetOutline::inputs() const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const std::vector<std::string>& list : {net_.inputs, free_inputs(net_)}) {
    for (const std::string& name : list) {
      if (!parameters_.contains(name) && !is_reserved(name) && seen.insert(name).second) names.push_back(name);
    }
  }
  return names;
}

std::vector<std::string> NetOutline::outputs() const { return final_outputs(net_); }

std::vector<NetOutline::Weight> NetOutline::parameters() const {
  std::vector<Weight> weights;
  for (ParameterUse& use : describe_parameters(net_, parameters_)) {
    weights.push_back({use.name, parameters_.at(use.name), std::move(use.scopes), use.is_trained});
  }
  return weights;
}

std::string NetOutline::text(const View& view) const {
  TextRows rows;
  for (const auto& [name, value, scopes, is_trained] : parameters()) {
    rows.push_back({printable(name), describe(value), is_trained ? "trained" : "fixed",
                    scopes.empty() ? "" : printable(scopes[0])});
  }
  for (const auto& [name, value] : float_constants(net_)) {
    if (value.rank() > 0) rows.push_back({printable(name), describe(value), "constant", ""});
  }
  const auto [net, shown] = in_view(net_, examples_, view);
  return to_listing(net, Outline(net, examples_, shown), parameters_, rows);
}

void NetOutline::draw(const std::string& path, const View& view) const {
  const std::string ending = file_ending(path);
  if (ending != ".dot" && ending != ".svg") fail("{}: the name of a picture must end in .dot or .svg", path);
  in_view(net_, examples_, view);  // So that a fault is told in the user's own names.
  const auto [net, shown] = in_view(with_distinct_names(net_), examples_, view);
  const std::vector<std::string> pages = to_dot(net, Outline(net, examples_, shown), parameters_);
  write_file(path, ending == ".svg" ? dot_to_svg(pages) : fmt::to_string(fmt::join(pages, "")));
}

std::vector<OperatorSummary> operator_summaries() {
  std::vector<OperatorSummary> summaries;
  const auto add = [&](std::string_view domain, const OperatorType& type, bool is_control_flow) {
    summaries.push_back({std::string(domain), std::string(type.name), std::string(type.doc), to_string(type.inputs),
                         to_string(type.outputs), std::string(type.arguments), is_control_flow});
  };
  for (const OperatorType& type : construct_types()) add("", type, true);
  for (const std::string_view domain : {std::string_view(), kOnnxDomain, kMicrosoftDomain, kPrimitiveDomain}) {
    for (const OperatorType* type : operator_types(domain)) add(domain, *type, false);
  }
  return summaries;
}

}  // namespace backflow
