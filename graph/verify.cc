#include <vector>

#include "graph/graph.h"
#include "graph/primitive.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : visible_(graph.value_count()) {}

  void check(const Block& block) {
    define(block.arguments, block, nullptr);
    for (const Node* node : block.nodes) {
      check(*node);
      define(node->outputs, block, node);
    }
    read(block.results, "a block's result");
    for (const Value argument : block.arguments) visible_[argument->id] = false;
    for (const Node* node : block.nodes) {
      for (const Value output : node->outputs) visible_[output->id] = false;
    }
  }

 private:
  void check(const Node& node) {
    const Primitive& primitive = *node.primitive;
    read(node.inputs, primitive.name);
    if (!primitive.inputs.allows(node.inputs.size()) || !primitive.outputs.allows(node.outputs.size())) {
      fail(Error::Kind::kInternal, "invalid graph: {} has {} inputs and {} outputs", primitive.name, node.inputs.size(),
           node.outputs.size());
    }
    if (primitive.fits_regions == nullptr ? !node.regions.empty() : !primitive.fits_regions(node)) {
      fail(Error::Kind::kInternal, "invalid graph: the regions of {} do not fit it", primitive.name);
    }
    for (const Block* region : node.regions) {
      if (region->owner != &node)
        fail(Error::Kind::kInternal, "invalid graph: a region of {} has another owner", primitive.name);
      check(*region);
    }
  }

  void define(ValueList values, const Block& block, const Node* node) {
    int index = 0;
    for (const Value value : values) {
      if (visible_[value->id] || value->block != &block || value->node != node || value->index != index++) {
        fail(Error::Kind::kInternal, "invalid graph: value {} is not defined where it says", value->id);
      }
      visible_[value->id] = true;
    }
  }

  void read(ValueList values, std::string_view reader) const {
    for (const Value value : values) {
      if (!value || !visible_[value->id])
        fail(Error::Kind::kInternal, "invalid graph: {} reads a value that is not defined there", reader);
    }
  }

  std::vector<bool> visible_;
};

}  // namespace

void verify(const Graph& graph) { Verifier(graph).check(graph.top()); }

}  // namespace backflow
