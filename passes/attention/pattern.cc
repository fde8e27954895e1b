// The forms that are matched. Reshapes that keep the last axis may stand anywhere, and brackets mark what is optional.
//
//   s = MatMul(q, k^T)                               dw = MatMul(dy, v^T)        dv = MatMul(w^T, dy)
//   s = [s * c, s + mask, Select(s, fill, mask)]...  dw = [dw * dropout]
//   p = Softmax(s)                                   dp = [Select(dw, 0, p == p)]
//   w = [Select(p, 0, p == p)]                       ds = SoftmaxGradient(dp, p)
//   w = [w * dropout]                                ds = [ds * c, Select(ds, 0, mask)]...
//   y = MatMul(w, v)                                 dq = MatMul(ds, k)          dk = MatMul(ds^T, q)
//
// The right side is what the gradient rules make of the left. Still each node is checked for what it computes, since a
// net may hold anything.
#include "passes/attention/pattern.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/primitives.h"
#include "ops/settings.h"
#include "ops/type_rules.h"
#include "passes/strided_products.h"

namespace backflow::attention {
namespace {

constexpr size_t kMostScoreSteps = 8;

// A Select, seen from one of its two choices.
struct Choice {
  Choice(const Node& select, size_t own) : condition(select.inputs[2]), other(select.inputs[1 - own]), holds(own == 0) {
    for (; const Node* negation = condition.made_by(kNot); holds = !holds) condition = negation->inputs[0];
  }

  Value condition, other;
  bool holds;  // whether it is chosen where the condition holds
};

// A MatMul of something shaped like the scores.
struct ScoreProduct {
  Port other, result;
  bool sums_keys;
};

class Matcher {
 public:
  Matcher(const Types& types, const Readers& readers, const Node& softmax)
      : types_(types), readers_(readers), softmax_(softmax), known_{&softmax}, inner_{softmax.output()} {}

  std::optional<Pattern> match() {
    const Shape& shape = types_[softmax_.output()].shape;
    if (shape.rank() < 2 || shape.size() == 0 || !runs_along_keys(softmax_)) return {};
    found_.keys = shape[shape.rank() - 1];
    found_.queries = found_.rows = shape.size() / found_.keys;
    if (!match_scores(softmax_.inputs[0], 0) || !note_steps()) return {};
    match_weights();
    const Node* gradient = find_use(softmax_.output(), [&](const Node& node, size_t input) {
      return node.is(kSoftmaxGradient) && input == 1 && runs_along_keys(node);
    });
    if ((gradient != nullptr && !match_gradient(*gradient)) || !found_.v || !is_closed()) return {};
    const auto comes_late = [&](const Node* node) {
      return node == nullptr || (readers_.precedes(softmax_, *node) && readers_.precedes(*weights_->node, *node));
    };
    if (!comes_late(found_.y.node) || !comes_late(found_.dy.node)) return {};
    if (found_.dv && found_.dv.node != found_.dy.node && !readers_.precedes(*found_.dy.node, *found_.dv.node))
      return {};
    if (found_.y && found_.dy && !readers_.precedes(*found_.y.node, *found_.dy.node)) return {};
    return found_;
  }

 private:
  bool runs_along_keys(const Node& node) const {
    const int rank = types_[node.output()].shape.rank();
    return checked_axis(node.args().integer("axis", -1), rank) == rank - 1;
  }

  bool is_scores(Value value) const {
    const Shape& shape = types_[value].shape;
    return shape.rank() >= 2 && shape[shape.rank() - 1] == found_.keys && shape.size() == found_.rows * found_.keys;
  }

  bool is_usable(const Node* node) const {
    return node != nullptr && types_.is_static(*node) && node->output()->block == softmax_.output()->block;
  }

  bool only_reshapes(const Node* node) const {
    return is_usable(node) && node->is(kReshape) && only_follows_first(types_, *node) && is_scores(node->inputs[0]) &&
           is_scores(node->output());
  }

  Value unreshaped(Value value) const {
    while (only_reshapes(value->node)) value = value->node->inputs[0];
    return value;
  }

  bool is_zero(Value value) const { return types_.number(value) == 0; }

  // Calls `visit(node, input)` for each read of the value, or of a reshape of it. The node is null if it cannot belong.
  template <class Visit>
  void for_each_use(Value first, const Visit& visit) const {
    for (std::vector values{first}; !values.empty();) {
      const Value value = values.back();
      values.pop_back();
      for (const Node* reader : readers_.of(value)) {
        if (only_reshapes(reader)) {
          values.push_back(reader->output());
        } else if (is_usable(reader)) {
          for (size_t i = 0; i < reader->inputs.size(); ++i) {
            if (reader->inputs[i] == value) visit(reader, i);
          }
        } else {
          visit(nullptr, 0);
        }
      }
    }
  }

  template <class Test>
  const Node* find_use(Value value, const Test& test) {
    const Node* first = nullptr;
    for_each_use(value, [&](const Node* node, size_t input) {
      if (first == nullptr && node != nullptr && test(*node, input)) first = node;
    });
    if (first != nullptr) known_.push_back(first);
    return first;
  }

  // Adds a node whose result is not to be stored.
  Value absorb(const Node& node) {
    known_.push_back(&node);
    return inner_.emplace_back(node.output());
  }

  bool is_closed() const {
    bool is_known = true;
    for (const Value value : inner_)
      for_each_use(value, [&](const Node* node, size_t) { is_known &= std::ranges::count(known_, node) > 0; });
    return is_known;
  }

  // The operands of a MatMul that makes scores, or their gradient: by queries, and by keys.
  static std::pair<Port, Port> operands_of(const Node& product) {
    const auto [transpose_a, transpose_b] = MatMulSettings::of(product.args());
    return {{&product, 0, transpose_a}, {&product, 1, !transpose_b}};
  }

  std::optional<ScoreProduct> as_product(const Node& node, size_t input) const {
    if (!node.is(kMatMul)) return {};
    const Shape &result = types_[node.output()].shape, &scores = types_[node.inputs[input]].shape;
    if (result.size() == 0 || product(result, 0, result.rank() - 2) != product(scores, 0, scores.rank() - 2)) return {};
    const auto [transpose_a, transpose_b] = MatMulSettings::of(node.args());
    if (input == 0) return ScoreProduct{{&node, 1, transpose_b}, {&node, Port::kResult, false}, !transpose_a};
    return ScoreProduct{{&node, 0, !transpose_a}, {&node, Port::kResult, true}, transpose_b};
  }

  bool are_same(Port a, Port b) const {
    const auto views_of = [&](Port port) { return as_matrices(types_, port, sources_of(types_, port.value())); };
    const std::vector<View> left = views_of(a), right = views_of(b);
    return matrices_shape(types_, a) == matrices_shape(types_, b) &&
           std::ranges::find_first_of(left, right) != left.end();
  }

  bool match_scores(Value value, size_t depth) {
    value = unreshaped(value);
    const Node* node = value->node;
    if (!is_usable(node) || !is_scores(value) || depth > kMostScoreSteps) return false;
    if (node->is(kMatMul)) {
      std::tie(found_.q, found_.k) = operands_of(*node);
      return types_[node->inputs[0]].shape.size() > 0;
    }
    const std::optional<Scaling> scaling = as_scaling(types_, *node);
    for (size_t i = 0; i < std::min<size_t>(2, node->inputs.size()); ++i) {
      const bool may_be =
          scaling ? node->inputs[i] == scaling->x : node->is(kAdd) || node->is(kSelect) || (node->is(kSub) && i == 0);
      if (!may_be || !match_scores(node->inputs[i], depth + 1)) continue;
      found_.steps.push_back({node, i, scaling ? scaling->factor : 0});
      return true;
    }
    return false;
  }

  bool note_steps() {
    const auto note_queries = [&](const Shape& shape) {
      found_.queries = std::gcd(found_.queries, shape[shape.rank() - 2]);
    };
    note_queries(types_[absorb(*found_.q.node)].shape);
    for (const ScoreStep& step : found_.steps) {
      const Shape& shape = types_[absorb(*step.node)].shape;
      if (step.factor != 0) {
        found_.scale *= step.factor;
        continue;
      }
      if (found_.masked.rank() > 0 && found_.masked != shape) return false;
      note_queries(found_.masked = shape);
      if (step.hides()) selects_.push_back(step);
    }
    return std::abs(std::log2(std::abs(found_.scale))) <= 12;
  }

  // Whether the node puts zeros in the place of this input where the softmax is NaN.
  bool is_guard(const Node& node, size_t input) const {
    if (!node.is(kSelect) || input > 1 || !is_scores(node.output())) return false;
    const Choice choice(node, input);
    const Node* test = choice.condition.made_by(kEqual);
    return choice.holds && is_zero(choice.other) && test != nullptr && test->inputs[0] == test->inputs[1] &&
           unreshaped(test->inputs[0]) == softmax_.output();
  }

  // The DropoutMask by which the node multiplies this input, or null.
  const Node* dropout_of(const Node& node, size_t input) const {
    if (!node.is(kMul) || !is_scores(node.output())) return nullptr;
    const Node* mask = unreshaped(node.inputs[1 - input]).made_by(kDropoutMask);
    return is_usable(mask) && is_scores(mask->output()) ? mask : nullptr;
  }

  void match_weights() {
    weights_ = softmax_.output();
    const Node* guard = find_use(weights_, [&](const Node& node, size_t input) { return is_guard(node, input); });
    if (guard != nullptr) {
      found_.guarded = true;
      for (Value test = guard->inputs[2]; absorb(*test->node).made_by(kNot) != nullptr;) test = test->node->inputs[0];
      weights_ = absorb(*guard);
    }
    const Node* dropping = find_use(weights_, [&](const Node& node, size_t input) {
      found_.dropout = dropout_of(node, input);
      return found_.dropout != nullptr;
    });
    if (dropping != nullptr) weights_ = absorb(*dropping);
    for (const bool sums_keys : {true, false}) {
      find_use(weights_, [&](const Node& node, size_t input) {
        const std::optional<ScoreProduct> product = as_product(node, input);
        if (!product || product->sums_keys != sums_keys) return false;
        (sums_keys ? found_.v : found_.dy) = product->other;
        (sums_keys ? found_.y : found_.dv) = product->result;
        return true;
      });
    }
  }

  // The input of the node that makes `value` for which `test(node, input)` holds, or nothing.
  template <class Test>
  Value step_back(Value value, const Test& test) {
    const Node* node = value->node;
    for (size_t i = 0; is_usable(node) && i < node->inputs.size(); ++i) {
      if (!test(*node, i) || !is_scores(node->inputs[i])) continue;
      absorb(*node);
      return unreshaped(node->inputs[i]);
    }
    return {};
  }

  bool match_gradient(const Node& gradient) {
    Value slopes = unreshaped(gradient.inputs[0]);
    if (found_.guarded) slopes = step_back(slopes, [&](const Node& node, size_t i) { return is_guard(node, i); });
    if (slopes && found_.dropout != nullptr)
      slopes = step_back(slopes, [&](const Node& node, size_t i) { return dropout_of(node, i) == found_.dropout; });
    if (!slopes || !is_usable(slopes->node) || !slopes->node->is(kMatMul)) return false;
    const auto [dy, v] = operands_of(*absorb(*slopes->node)->node);
    if (types_[v.value()].shape.size() == 0) return false;
    if ((found_.dy && !are_same(found_.dy, dy)) || (found_.v && !are_same(found_.v, v))) return false;
    found_.dy = dy;
    if (!found_.v) found_.v = v;
    if (!follow_slopes(gradient.output(), 1, selects_.size(), 0)) found_.score_gradient = gradient.output();
    return true;
  }

  // Whether the node clears the gradient where this Select of the scores did not choose them.
  bool undoes(const Node& node, size_t input, const ScoreStep& select) const {
    if (!node.is(kSelect) || input > 1 || types_[node.output()].shape != found_.masked) return false;
    const Choice back(node, input), forth(*select.node, select.scores);
    return is_zero(back.other) && back.condition == forth.condition && back.holds == forth.holds;
  }

  // Looks for the gradients of q and k. Returns whether nothing else reads the slopes.
  bool follow_slopes(Value slopes, double scale, size_t selects_left, size_t depth) {
    bool are_all_known = true;
    for_each_use(slopes, [&](const Node* node, size_t input) {
      are_all_known &= node != nullptr && depth <= kMostScoreSteps && follow(*node, input, scale, selects_left, depth);
    });
    return are_all_known;
  }

  bool follow(const Node& node, size_t input, double scale, size_t selects_left, size_t depth) {
    if (const std::optional<Scaling> scaling = as_scaling(types_, node); scaling && scaling->x == node.inputs[input])
      return follow_slopes(node.output(), scale * scaling->factor, selects_left, depth + 1);
    if (selects_left > 0)
      return undoes(node, input, selects_[selects_left - 1]) &&
             follow_slopes(node.output(), scale, selects_left - 1, depth + 1);
    const std::optional<ScoreProduct> product = as_product(node, input);
    if (!product) return false;
    Port& result = product->sums_keys ? found_.dq : found_.dk;
    if (result || !are_same(product->other, product->sums_keys ? found_.k : found_.q)) return false;
    result = product->result;
    (product->sums_keys ? found_.dq_scale : found_.dk_scale) = scale;
    return true;
  }

  const Types& types_;
  const Readers& readers_;
  const Node& softmax_;
  Pattern found_;
  std::vector<const Node*> known_;
  std::vector<Value> inner_;
  std::vector<ScoreStep> selects_;
  Value weights_;  // what the values are multiplied by
};

}  // namespace

Shape matrices_shape(const Types& types, Port port) {
  const Shape &shape = types[port.value()].shape, &result = types[port.node->output()].shape;
  const int64_t rows = shape[shape.rank() - 2], columns = shape[shape.rank() - 1];
  return {product(result, 0, result.rank() - 2), port.transposed ? columns : rows, port.transposed ? rows : columns};
}

std::vector<View> as_matrices(const Types& types, Port port, std::vector<View> views) {
  const Shape &shape = types[port.value()].shape, &result = types[port.node->output()].shape;
  const Shape batch = sub_shape(result, 0, result.rank() - 2),
              matrix = sub_shape(shape, shape.rank() - 2, shape.rank());
  change_layouts(views, [&](const View& view) {
    const std::optional<Layout> all = view.layout.broadcast(shape, batch + matrix);
    return all && port.transposed ? all->transposed(Shape{batch.size()} + matrix, {0, 2, 1}) : all;
  });
  return views;
}

std::optional<Pattern> match(const Types& types, const Readers& readers, const Node& softmax) {
  return Matcher(types, readers, softmax).match();
}

}  // namespace backflow::attention
