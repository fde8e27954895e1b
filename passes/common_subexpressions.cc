// Computes once what several nodes compute alike.
//
//   a = Sin(x)                               a = Sin(x)
//   b = If(c) { Cos(Sin(x)) } { x }    =>    b = If(c) { Cos(a) } { x }
//   d = Cos(Sin(x))                          d = Cos(a)
//
// A region may use what was computed before it, but what it computes is not at hand afterwards.
#include <algorithm>
#include <unordered_set>

#include "ops/calls.h"
#include "passes/passes.h"

namespace backflow {
namespace {

struct SameWork {
  size_t operator()(const Node* node) const {
    size_t hash = std::hash<const void*>()(node->primitive);
    for (const Value input : node->inputs) hash = hash * 1000003 + input->id;
    return node->is(kConstant) ? hash_of_constant(node->args()) : hash;
  }
  bool operator()(const Node* a, const Node* b) const {
    return a->primitive == b->primitive && a->inputs == b->inputs && a->outputs.size() == b->outputs.size() &&
           same_arguments(a->arguments, b->arguments);
  }
};

class Merger {
 public:
  explicit Merger(const Graph& graph) : twins_(graph.value_count()) {}

  void merge(Block& block) {
    std::vector<const Node*> added;
    std::erase_if(block.nodes, [&](Node* node) {
      resolve(node->inputs);
      for (Block* region : node->regions) merge(*region);
      // Tapes that started as one value would have to keep the same fields, and unset blobs keep their names for
      // errors.
      if (!node->regions.empty() || (node->inputs.empty() && !node->is(kConstant))) return false;
      if (barrier_of(*node) != Barrier::kNone) return false;
      const auto [twin, is_new] = available_.insert(node);
      if (is_new) {
        added.push_back(node);
      } else {
        for (size_t i = 0; i < node->outputs.size(); ++i) twins_[node->outputs[i]->id] = (*twin)->outputs[i];
      }
      return !is_new;
    });
    resolve(block.results);
    for (const Node* node : added) available_.erase(node);
  }

 private:
  void resolve(Values& values) const {
    for (Value& value : values) {
      if (twins_[value->id]) value = twins_[value->id];
    }
  }

  std::unordered_set<const Node*, SameWork, SameWork> available_;
  std::vector<Value> twins_;
};

}  // namespace

size_t hash_of_constant(Args args) {
  constexpr size_t kBytesHashed = 64;
  const Tensor& value = args.tensor("value");
  return std::hash<std::string_view>()(
      {static_cast<const char*>(value.bytes()), std::min(value.byte_size(), kBytesHashed)});
}

void merge_common_subexpressions(Graph& graph) { Merger(graph).merge(graph.top()); }

}  // namespace backflow
