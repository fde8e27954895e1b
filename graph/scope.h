// Scopes say which module of a model a node belongs to.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>

namespace backflow {

class ScopeTrie;

/// A path in a trie, such as Net/Sequential[features]/Conv2d[0]. It lives as long as the trie.
struct Scope {
  /// Empty for the root.
  std::string path() const;

  const ScopeTrie* trie;
  const Scope* parent;
  std::string name;
  std::map<std::string_view, Scope*> children;
};

class ScopeTrie {
 public:
  ScopeTrie() { scopes_.push_back({this, nullptr}); }
  ScopeTrie(const ScopeTrie&) = delete;
  ScopeTrie& operator=(const ScopeTrie&) = delete;

  const Scope& root() const { return scopes_.front(); }
  /// The scope at a path of names between slashes, from the root or from `base`. It is added if it is new.
  const Scope& at(std::string_view path) { return path.empty() ? root() : at(root(), path); }
  const Scope& at(const Scope& base, std::string_view path);
  /// Throws unless the scope is one of this trie's.
  void require_own(const Scope& scope) const;

 private:
  std::deque<Scope> scopes_;
};

}  // namespace backflow
