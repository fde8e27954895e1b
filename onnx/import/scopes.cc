#include "onnx/import/scopes.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <vector>

namespace backflow::onnx {
namespace {

using Path = std::vector<std::string_view>;

const std::string* metadata(const pb::NodeProto& node, std::string_view key) {
  for (const pb::StringStringEntryProto& entry : node.metadata_props()) {
    if (entry.key() == key) return &entry.value();
  }
  return nullptr;
}

// The strings of a list in Python's syntax, which quotes each in one of two ways.
Path python_list(const std::string* text) {
  Path items;
  for (std::string_view rest = text == nullptr ? std::string_view() : *text;;) {
    const size_t open = rest.find_first_of("'\"");
    const size_t close = open == std::string_view::npos ? open : rest.find(rest[open], open + 1);
    if (close == std::string_view::npos) return items;
    items.push_back(rest.substr(open + 1, close - open - 1));
    rest.remove_prefix(close + 1);
  }
}

// "/features/features.0/Conv", without the operator at its end.
Path modules_in_name(std::string_view name) {
  Path modules;
  if (!name.starts_with('/')) return modules;
  for (size_t start = 1, end = 0; (end = name.find('/', start)) != std::string_view::npos; start = end + 1) {
    modules.push_back(name.substr(start, end - start));
  }
  return modules;
}

// Both exporters repeat the name of the parent: "features.0" in "features".
std::string_view own_name(const Path& modules, size_t i) {
  const std::string_view name = modules[i];
  const std::string_view parent = i == 0 ? std::string_view() : modules[i - 1];
  const bool repeats = !parent.empty() && name.starts_with(parent) && name.substr(parent.size()).starts_with('.');
  return repeats ? name.substr(parent.size() + 1) : name;
}

}  // namespace

std::optional<std::string> own_scope(const pb::NodeProto& node) {
  const std::string* scope = metadata(node, "backflow.scope");
  return scope == nullptr ? std::nullopt : std::optional(*scope);
}

std::string torch_scope(const pb::NodeProto& node) {
  Path modules = python_list(metadata(node, "pkg.torch.onnx.name_scopes"));
  Path classes = python_list(metadata(node, "pkg.torch.onnx.class_hierarchy"));
  if (classes.size() != modules.size()) classes.clear();
  if (modules.empty()) {
    modules = modules_in_name(node.name());
  } else {
    modules.pop_back();  // It is the operation itself.
  }
  std::string scope;
  for (size_t i = 0; i < modules.size(); ++i) {
    if (modules[i].starts_with("_empty_nn_module_stack")) continue;
    std::string step(own_name(modules, i));
    if (!classes.empty()) {
      const std::string type(classes[i].substr(classes[i].rfind('.') + 1));
      step = step.empty() ? type : fmt::format("{}[{}]", type, step);
    }
    std::replace(step.begin(), step.end(), '/', '.');
    if (!step.empty()) scope.append(scope.empty() ? "" : "/").append(step);
  }
  return scope;
}

}  // namespace backflow::onnx
