// Groups elementwise nodes of one shape into chains, which run tile by tile while their values are in the cache.
//
//   a = Sin(x)                b = FusedChain(x) { Sin(x) * x }
//   b = a * x           =>
//   c = MatMul(b, b)          c = MatMul(b, b)
//
// A chain also takes in the last large matrix product that it is the first to read, and runs on each block of that
// as soon as it is made:
//
//   x = Gemm(a, w)            x, y = FusedChain(a, w) { x = Gemm(a, w); x, x * NormalCdf(x) }
//   y = x * NormalCdf(x)  =>
//
// Only the values that are read outside a chain reach memory. Members may have any element types. A node that can fail
// stays out, so that its error names it. Where a dimension is unknown, as is the number of rows in a branch of a map,
// the chain is prepared as it runs, and falls apart into its members if their shapes turn out to differ.
#include "passes/fuse_elementwise.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ops/primitives.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

// Longer chains gain nothing, and keep more inputs alive.
constexpr size_t kLongestChain = 48;
// A smaller product is still in the cache when the next step reads it.
constexpr int64_t kSmallestWithEpilogue = 16384;

// Chains stay open, waiting for more nodes, until something outside them reads one of their values. So an open chain
// depends only on what has been placed, and closing chains in any order is safe.
class ChainFuser {
 public:
  ChainFuser(Graph& graph, Types& types)
      : graph_(graph), types_(types), uses_(count_uses(graph)), chain_of_(graph.value_count(), -1) {}

  void fuse(Block& block) {
    const std::vector<Node*> old(block.nodes.begin(), block.nodes.end());
    block.nodes.clear();
    for (Node* node : old) {
      if (can_be_member(*node)) {
        extend(block, *node);
        continue;
      }
      // Regions read values without listing them, and an update must find the old readers of its weight done.
      if (!node->regions.empty() || node->primitive->has(kUpdate)) close_all(block);
      for (const Value input : node->inputs) close(block, chain_of_[input->id]);
      for (Block* region : node->regions) fuse(*region);
      place(block, *node);
    }
    close_all(block);
  }

 private:
  bool can_be_member(const Node& node) const {
    return node.primitive->runs_on_tiles() && (types_.cannot_fail(node) || fails_only_by_shape(node)) &&
           tile_function(node, types_[node.inputs[0]].dtype, types_[node.output()].dtype);
  }

  bool fails_only_by_shape(const Node& node) const {
    const Primitive& primitive = *node.primitive;
    const Type& type = types_[node.output()];
    return type.is_tensor() && !type.is_static() && primitive.has(kElementwise) && primitive.shape_input < 0 &&
           (!primitive.has(kFallible) || is_float(type.dtype)) &&
           std::ranges::all_of(node.inputs, [&](Value input) { return types_[input].is_tensor(); });
  }

  void extend(Block& block, Node& node) {
    // A launch needs the value of a shape, which it has only for inputs of the chain.
    if (node.primitive->shape_input >= 0) close(block, chain_of_[node.inputs[node.primitive->shape_input]->id]);
    int joined = -1;
    for (const Value input : node.inputs) {
      const int chain = chain_of_[input->id];
      if (chain < 0 || chain == joined) continue;
      const size_t length = open_[chain].size() + (joined < 0 ? 0 : open_[joined].size());
      if (types_[input].shape != types_[node.output()].shape || length >= kLongestChain) {
        close(block, chain);
      } else if (joined < 0) {
        joined = chain;
      } else {
        for (Node* member : std::exchange(open_[chain], {})) add(joined, *member);
      }
    }
    if (joined < 0) {
      joined = static_cast<int>(open_.size());
      open_.emplace_back();
    }
    add(joined, node);
  }

  void add(int chain, Node& node) {
    open_[chain].push_back(&node);
    chain_of_[node.output()->id] = chain;
  }

  void place(Block& block, Node& node) {
    const bool shows_product = node.is(kReshape) && uses_[node.inputs[0]->id] == 1 &&
                               node.inputs[0].made_by(kGemm) != nullptr &&
                               unread_products_.contains(node.inputs[0]->id);
    for (const Value input : node.inputs) unread_products_.erase(input->id);
    block.nodes.push_back(&node);
    if ((node.is(kGemm) || shows_product) && types_.is_static(node) &&
        types_[node.output()].shape.size() >= kSmallestWithEpilogue)
      unread_products_.insert(node.output()->id);
  }

  // Takes a Gemm that the members read, and any Reshape of it, back out of the block. It needs an output to lie in.
  std::vector<Node*> take_product(Block& block, const std::vector<Node*>& members) {
    const Type& result = types_[members.back()->output()];
    std::vector<const Node*> makers;
    for (const Node* member : members) {
      for (const Value input : member->inputs) {
        if (!types_.cannot_fail(*member)) return {};
        const bool fits = types_[input].dtype == result.dtype && types_[input].shape == result.shape;
        if (fits && unread_products_.contains(input->id)) makers.push_back(input->node);
      }
    }
    if (makers.empty() || uses_[members.back()->output()->id] == 0) return {};
    Node* last = *std::find_first_of(block.nodes.rbegin(), block.nodes.rend(), makers.begin(), makers.end());
    const std::vector<Node*> taken = last->is(kGemm) ? std::vector{last} : std::vector{last->inputs[0]->node, last};
    for (const Node* node : taken)
      block.nodes.erase(std::find(block.nodes.rbegin(), block.nodes.rend(), node).base() - 1);
    unread_products_.erase(last->output()->id);
    return taken;
  }

  void close_all(Block& block) {
    for (int chain = 0; chain < std::ssize(open_); ++chain) close(block, chain);
    open_.clear();
    unread_products_.clear();
  }

  void close(Block& block, int chain) {
    if (chain < 0 || open_[chain].empty()) return;
    std::vector<Node*> members = std::exchange(open_[chain], {});
    const std::vector<Node*> product = take_product(block, members);
    for (const Node* node : product) chain_of_[node->output()->id] = chain;
    members.insert(members.begin(), product.begin(), product.end());
    if (members.size() == 1) {
      place(block, *members[0]);
    } else {
      wrap(block, members, chain);
      for (const Value input : block.nodes.back()->inputs) unread_products_.erase(input->id);
    }
    for (const Value output : block.nodes.back()->outputs) chain_of_[output->id] = -1;
  }

  void wrap(Block& block, const std::vector<Node*>& members, int chain) {
    std::vector<Value> inputs;
    std::unordered_map<int, int> inner_uses;
    for (const Node* member : members) {
      for (const Value input : member->inputs) {
        if (chain_of_[input->id] == chain) {
          ++inner_uses[input->id];
        } else if (std::find(inputs.begin(), inputs.end(), input) == inputs.end()) {
          inputs.push_back(input);
        }
      }
    }
    const Graph::Appending appending(block, *members[0]);
    Node& fused = graph_.add(kFusedChain, inputs, {}, 0);
    Block& region = graph_.add_region(fused);
    // A value that is read outside becomes an output of the fused node, and the member gets a new one.
    std::unordered_map<int, Value> inner;
    for (Node* member : members) {
      for (Value& input : member->inputs) {
        if (inner.contains(input->id)) input = inner[input->id];
      }
      const Value value = member->output();
      if (uses_[value->id] > inner_uses[value->id]) {
        member->outputs.clear();
        region.results.push_back(inner[value->id] = graph_.add_output(*member, region));
        types_.infer(*member);
        value->node = &fused;
        value->index = static_cast<int>(fused.outputs.size());
        fused.outputs.push_back(value);
      }
      append_node(region, *member);
    }
  }

  Graph& graph_;
  Types& types_;
  const std::vector<int> uses_;
  std::vector<int> chain_of_;  // by value: the open chain that makes it, or -1
  std::vector<std::vector<Node*>> open_;
  std::unordered_set<int> unread_products_;  // values that no placed node reads, and whose Gemm may still move
};

}  // namespace

kernels::VectorFunction tile_function(const Node& node, DType from, DType to) {
  const Primitive& primitive = *node.primitive;
  kernels::VectorFunction function;
  if (primitive.vector != nullptr) function = primitive.vector(from, to);
  if (!function && primitive.loop != nullptr) function = primitive.loop(from, to);
  // Other primitives may leave an input unread, which gives only a type or a shape.
  const bool reads_all = primitive.inputs.most == kMany;
  return reads_all && function.sources != std::ssize(node.inputs) ? kernels::VectorFunction{} : function;
}

void fuse_elementwise(Graph& graph, Types& types) { ChainFuser(graph, types).fuse(graph.top()); }

}  // namespace backflow
