#include "graph/scope.h"

#include <algorithm>
#include <vector>

#include "runtime/fail.h"

namespace backflow {

std::string Scope::path() const {
  std::vector<std::string_view> names;
  for (const Scope* scope = this; scope->parent != nullptr; scope = scope->parent) names.push_back(scope->name);
  std::string text;
  for (; !names.empty(); names.pop_back()) text.append(text.empty() ? "" : "/").append(names.back());
  return text;
}

const Scope& ScopeTrie::at(const Scope& base, std::string_view path) {
  require_own(base);
  auto* scope = const_cast<Scope*>(&base);
  while (!path.empty()) {
    const std::string_view name = path.substr(0, path.find('/'));
    path.remove_prefix(std::min(name.size() + 1, path.size()));
    if (name.empty()) continue;
    auto child = scope->children.find(name);
    if (child == scope->children.end()) {
      scopes_.push_back({this, scope, std::string(name)});
      child = scope->children.emplace(scopes_.back().name, &scopes_.back()).first;
    }
    scope = child->second;
  }
  return *scope;
}

void ScopeTrie::require_own(const Scope& scope) const {
  if (scope.trie != this) fail("the scope {} belongs to another graph", quote(scope.path()));
}

}  // namespace backflow
