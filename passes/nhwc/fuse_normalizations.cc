// Batch normalisation becomes one pass for its moments and one for its result, and its gradient two. With
// y = Normalize(x, moments):
//
//   Relu(y * scale + bias + skip)          =>   Normalize(x, moments, scale, bias, skip) relu
//   SumTo(g), SumTo(g * y)                 =>   NormalizeSums(g, x, moments)
//   NormalizeGradient(g * scale, ...)      =>   NormalizeGradient(g, ..., scale)
//
// So y is never stored. Where g is the gradient of the relu that follows at once, both passes work out from x where
// that is shut, and neither g nor the relu's result is read.
#include <unordered_map>
#include <unordered_set>

#include "ops/primitives.h"
#include "passes/nhwc/layout.h"
#include "passes/nhwc/passes.h"
#include "passes/nhwc/primitives.h"

namespace backflow {
namespace {

const Node* plain_normalization(Value value) {
  const Node* node = value.made_by(kNormalize);
  return node != nullptr && node->inputs.size() == 2 && !node->args().flag("relu") ? node : nullptr;
}

class NormalizationFuser {
 public:
  explicit NormalizationFuser(const Graph& graph) {
    for_each_node(graph.top(), [&](const Node& node) {
      for (size_t i = 0; node.is(kMul) && i < 2; ++i) {
        if (const Node* y = plain_normalization(node.inputs[i])) partners_.emplace(node.inputs[1 - i]->id, y);
      }
    });
  }

  bool fuse(Rewriter& edit, const Node& node) {
    if (!edit.types.is_static(node)) return false;
    if (node.is(kNormalize)) passed_.insert(&node);
    if (node.is(kAdd)) return fuse_shift(edit, node) || fuse_skip(edit, node);
    if (node.is(kSum)) return node.inputs.size() == 2 && !is_partial(edit, node) && fuse_skip(edit, node);
    if (node.is(kRelu)) return fuse_relu(edit, node);
    if (node.is(kSumTo)) return fuse_sum(edit, node);
    return node.is(kNormalizeGradient) && fuse_gradient(edit, node);
  }

 private:
  static bool is_partial(Rewriter& edit, const Node& node) {
    return edit.type(node.inputs[0]).partial || edit.type(node.inputs[1]).partial;
  }

  // `term` as a vector, if it has a number for each channel of `whole`.
  static Value as_channels(Rewriter& edit, Value term, Value whole) {
    const Shape shape = edit.type(term).shape;
    return is_row_of(shape, edit.type(whole).shape) ? reshaped_anew(edit, term, {shape.size()}) : Value();
  }

  static bool fuse_shift(Rewriter& edit, const Node& node) {
    for (size_t i = 0; i < 2; ++i) {
      const Node* scaled = edit.sole_use_of(node.inputs[i], kMul);
      for (size_t j = 0; scaled != nullptr && j < 2; ++j) {
        const Node* y = plain_normalization(scaled->inputs[j]);
        if (y == nullptr) continue;
        const Value scale = as_channels(edit, scaled->inputs[1 - j], y->output());
        const Value bias = as_channels(edit, node.inputs[1 - i], y->output());
        if (scale && bias) return edit.replace(node, emit(kNormalize, {y->inputs[0], y->inputs[1], scale, bias}));
      }
    }
    return false;
  }

  static bool fuse_skip(Rewriter& edit, const Node& node) {
    if (edit.type(node.inputs[0]).shape != edit.type(node.inputs[1]).shape) return false;
    for (size_t i = 0; i < 2; ++i) {
      const Node* open = edit.sole_use_of(node.inputs[i], kNormalize);
      if (open == nullptr || open->inputs.size() != 4 || open->args().flag("relu")) continue;
      std::vector<Value> inputs(open->inputs.begin(), open->inputs.end());
      inputs.push_back(node.inputs[1 - i]);
      return edit.replace(node, emit(kNormalize, inputs));
    }
    return false;
  }

  static bool fuse_relu(Rewriter& edit, const Node& node) {
    const Node* open = edit.sole_use_of(node.inputs[0], kNormalize);
    return open != nullptr && edit.replace(node, emit(kNormalize, ValueList(open->inputs), {{"relu", 1}}));
  }

  // If `g` has passed the relu of this very normalisation, gives what it was before, and notes the scale and the bias.
  static Value before_relu(Value g, NormalizedSource& source) {
    const Node* gate = g.made_by(kReluGradient);
    const Node* forward = gate != nullptr ? gate->inputs[1].made_by(kNormalize) : nullptr;
    if (forward == nullptr || forward->inputs.size() != 4 || forward->inputs[0] != source.x ||
        forward->inputs[1] != source.moments || (source.scale && source.scale != forward->inputs[2]))
      return g;
    source.scale = forward->inputs[2];
    source.bias = forward->inputs[3];
    return gate->inputs[0];
  }

  // Each asks for both sums, and common subexpressions leave one node.
  static bool take_sum(Rewriter& edit, const Node& node, Value g, const Node& y, size_t which) {
    const Shape whole = edit.type(y.output()).shape, result = edit.type(node.output()).shape;
    if (edit.type(g).shape != whole || !is_row_of(result, whole) || edit.type(node.inputs[1]).partial) return false;
    NormalizedSource source{y.inputs[0], y.inputs[1]};
    const Value dy = before_relu(g, source);
    return edit.replace(node, edit.reshaped(normalize_sums(dy, source).outputs[which], result));
  }

  bool fuse_sum(Rewriter& edit, const Node& node) const {
    const Value terms = node.inputs[0];
    if (const auto partner = partners_.find(terms->id); partner != partners_.end()) {
      const Node& y = *partner->second;
      if (passed_.contains(&y) && y.output()->block == node.output()->block && !edit.type(y.output()).partial &&
          take_sum(edit, node, terms, y, 0))
        return true;
    }
    const Node* product = terms.made_by(kMul);
    for (size_t i = 0; product != nullptr && i < 2; ++i) {
      const Node* y = plain_normalization(product->inputs[i]);
      if (y != nullptr && take_sum(edit, node, product->inputs[1 - i], *y, 1)) return true;
    }
    return false;
  }

  static bool fuse_gradient(Rewriter& edit, const Node& node) {
    const Node* scaled = node.inputs.size() == 5 ? node.inputs[0].made_by(kMul) : nullptr;
    for (size_t i = 0; scaled != nullptr && i < 2; ++i) {
      if (edit.type(scaled->inputs[i]).shape != edit.type(node.output()).shape) continue;
      NormalizedSource source{node.inputs[3], node.inputs[4], as_channels(edit, scaled->inputs[1 - i], node.output())};
      if (!source.scale) continue;
      const Value dy = before_relu(scaled->inputs[i], source);
      return edit.replace(node, normalize_gradient(dy, source));
    }
    return false;
  }

  std::unordered_map<int, const Node*> partners_;  // by value: the plain normalisation that it is multiplied by
  std::unordered_set<const Node*> passed_;
};

}  // namespace

void fuse_normalizations(Graph& graph, Types& types) {
  NormalizationFuser fuser(graph);
  Rewriter::run(graph, types, [&](Rewriter& edit, Node& node) { return fuser.fuse(edit, node); });
}

}  // namespace backflow
