// The scores of a large vocabulary may be the largest tensor of a step. After these rewrites it exists once, and is
// read twice: for the loss, and to be written over by its gradient.
//
//   GatherElements(LogSoftmax(x), labels)     =>   -SoftmaxLoss(x, labels), and likewise its gradient
//   ChannelsLast(Transpose(x))                =>   x, where the two undo each other
//
//   losses, p = SoftmaxLoss(x, labels)        =>   losses, scales = CrossEntropy(x, labels)
//   SoftmaxLossGradient(g, p, labels)         =>   CrossEntropyGradient(x, labels, scales, g)
//
// Those two also take in a Slice of the rows of x with its Unslice, and the mask of a Select that drops some losses.
#include <algorithm>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "ops/channels.h"
#include "ops/gradient_parts.h"
#include "ops/settings.h"
#include "ops/slice.h"
#include "ops/softmax_loss.h"
#include "ops/type_rules.h"
#include "passes/memory/cross_entropy.h"
#include "passes/memory/memory_passes.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

// Fewer scores stay in the cache, where a stored softmax is cheaper than a second exp.
constexpr int64_t kLeastScores = 65536;
constexpr int64_t kLeastClasses = 128;

int last_axis(const Shape& shape) { return shape.rank() - 1; }

bool has_sure_inputs(const Types& types, const Node& node) {
  return types.is_static(node) && std::ranges::none_of(node.inputs, [&](Value input) { return types[input].partial; });
}

int class_axis(const Types& types, const Node& node) {
  return checked_axis(node.args().integer("axis", -1), types[node.inputs[0]].shape.rank());
}

// For a SoftmaxLoss or a LogSoftmax.
bool has_many_scores(const Types& types, const Node& node) {
  if (!has_sure_inputs(types, node)) return false;
  const Shape& shape = types[node.inputs[0]].shape;
  return shape.size() >= kLeastScores && shape[class_axis(types, node)] >= kLeastClasses;
}

// What `value` is a reshape of. With `only_for_it`, through values that nothing else reads.
Value unshaped(Rewriter& edit, Value value, bool only_for_it) {
  while (const Node* view = value.made_by(kReshape)) {
    if (!edit.types.is_static(*view) || edit.type(view->inputs[1]).partial) break;
    if (only_for_it && edit.uses(value) != 1) break;
    value = view->inputs[0];
  }
  return value;
}

// By value: the nodes that list it as an input.
std::unordered_multimap<int, const Node*> readers_of(const Graph& graph) {
  std::unordered_multimap<int, const Node*> readers;
  for_each_node(graph.top(), [&](const Node& node) {
    for (const Value input : node.inputs) readers.emplace(input->id, &node);
  });
  return readers;
}

std::vector<int64_t> axes_in_order(int rank) {
  std::vector<int64_t> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

// The order of axes that moves one of them to another place.
std::vector<int64_t> moving_axis(int rank, int from, int to) {
  std::vector<int64_t> axes = axes_in_order(rank);
  axes.erase(axes.begin() + from);
  axes.insert(axes.begin() + to, from);
  return axes;
}

// For a node that only puts axes in another order: the axis of its input that each of its output is.
std::optional<std::vector<int64_t>> order_of_axes(Rewriter& edit, const Node* node) {
  if (node == nullptr || !(node->is(kTranspose) || node->is(kChannelsLast) || node->is(kChannelsFirst)) ||
      !edit.types.is_static(*node))
    return std::nullopt;
  const int rank = edit.type(node->output()).shape.rank();
  if (rank < 2) return std::nullopt;
  if (node->is(kChannelsLast)) return moving_axis(rank, 1, rank - 1);
  if (node->is(kChannelsFirst)) return moving_axis(rank, rank - 1, 1);
  std::vector<int64_t> axes;
  for (const int64_t axis : node->args().integers("axes")) axes.push_back(checked_axis(axis, rank));
  while (std::ssize(axes) < rank) axes.push_back(rank - 1 - std::ssize(axes));
  return axes;
}

// A tensor, seen as lines along one axis.
struct Lines {
  Value value;
  int axis;
};

// The same lines in the same order, before a node that only moves their axis, or else as they are.
Lines before_moving(Rewriter& edit, Lines lines) {
  const auto order = edit.uses(lines.value) == 1 ? order_of_axes(edit, lines.value->node) : std::nullopt;
  if (!order) return lines;
  const auto from = static_cast<int>((*order)[lines.axis]);
  const bool moves_only_it = *order == moving_axis(static_cast<int>(order->size()), from, lines.axis);
  return moves_only_it ? Lines{lines.value->node->inputs[0], from} : lines;
}

// What holds the same lines in the same order, before such a node and any reshapes, if nothing else reads those.
// Its axis is -1 if a reshape has broken them up.
Lines source_of(Rewriter& edit, Lines lines) {
  lines = before_moving(edit, lines);
  const Value source = unshaped(edit, lines.value, true);
  const Shape seen = edit.type(lines.value).shape, shape = edit.type(source).shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == seen[lines.axis] && product(shape, 0, axis) == product(seen, 0, lines.axis))
      return {source, axis};
  }
  return {source, -1};
}

// Turns the negative log-likelihood of a LogSoftmax into a SoftmaxLoss.
class LikelihoodRule {
 public:
  explicit LikelihoodRule(const Graph& graph) {
    for_each_node(graph.top(), [&](const Node& node) {
      if (node.is(kLogSoftmaxGradient)) gradient_reads_.insert(node.inputs[1]->id);
    });
  }

  bool operator()(Rewriter& edit, const Node& node) {
    if (!edit.types.is_static(node)) return false;
    if (node.is(kGatherElements)) return take_loss(edit, node);
    return node.is(kLogSoftmaxGradient) && take_gradient(edit, node);
  }

 private:
  struct Loss {
    const Node* gather;
    const Node* fused;
    int axis;
  };

  static int index_axis(Rewriter& edit, const Node& node) {
    return checked_axis(IndexSettings::of(node.args()).axis, edit.type(node.output()).shape.rank());
  }

  static Value labels_of(Rewriter& edit, const Node& gather, int64_t classes) {
    const Value indices = gather.inputs[1];
    const Value labels = cast(edit.reshaped(indices, {edit.type(indices).shape.size()}), DType::kInt64);
    if (!IndexSettings::of(gather.args()).wrap) return labels;
    const auto number = [&](int64_t value) { return constant(edit.graph, Tensor::scalar(value)); };
    const Value is_negative = less(labels, number(0)), is_in_range = less(number(-classes - 1), labels);
    const Value wraps = emit(kAnd, {is_negative, is_in_range});
    return select(wraps, labels + number(classes), labels);
  }

  bool take_loss(Rewriter& edit, const Node& gather) {
    const int gathered = index_axis(edit, gather);
    const auto [y, axis] = source_of(edit, {gather.inputs[0], gathered});
    const Node* softmax = y.made_by(kLogSoftmax);
    if (softmax == nullptr || !has_many_scores(edit.types, *softmax) || !has_sure_inputs(edit.types, gather) ||
        y->block != gather.output()->block || edit.uses(y) != 1 + static_cast<int>(gradient_reads_.count(y->id)))
      return false;
    const Shape shape = edit.type(y).shape, seen = edit.type(gather.inputs[0]).shape;
    if (axis != class_axis(edit.types, *softmax)) return false;
    const int64_t classes = shape[axis];
    Shape one_each = seen;
    one_each[gathered] = 1;
    const Type indices = edit.type(gather.inputs[1]);
    if (indices.shape != one_each || indices.dtype == DType::kUint64) return false;

    const Value moved =
        emit(kTranspose, {softmax->inputs[0]}, {{"axes", moving_axis(shape.rank(), axis, last_axis(shape))}});
    const Value scores = edit.reshaped(moved, {shape.size() / classes, classes});
    const Value losses = softmax_loss(scores, labels_of(edit, gather, classes));
    losses_[y->id] = {&gather, losses->node, axis};
    return edit.replace(gather, edit.reshaped(-losses, one_each));
  }

  bool take_gradient(Rewriter& edit, const Node& node) {
    const auto found = losses_.find(node.inputs[1]->id);
    if (found == losses_.end()) return false;
    const Lines given = source_of(edit, {node.inputs[0], class_axis(edit.types, node)});
    const Node* scatter = given.value.made_by(kScatterAddElements);
    if (scatter == nullptr || !edit.types.is_static(*scatter) || given.axis != index_axis(edit, *scatter)) return false;
    const auto [gather, fused, axis] = found->second;
    const bool undoes_gather = scatter->inputs[1] == gather->inputs[1] && !edit.type(scatter->inputs[2]).partial &&
                               edit.type(scatter->output()).shape == edit.type(gather->inputs[0]).shape &&
                               index_axis(edit, *scatter) == index_axis(edit, *gather) &&
                               IndexSettings::of(scatter->args()).wrap == IndexSettings::of(gather->args()).wrap;
    if (!undoes_gather || class_axis(edit.types, node) != axis || gather->output()->block != node.output()->block)
      return false;

    const Value labels = fused->inputs[1];
    const Value g = -edit.reshaped(scatter->inputs[0], Shape(edit.type(labels).shape));
    const Value errors = emit(kSoftmaxLossGradient, {g, fused->outputs[1], labels});
    const Shape shape = edit.type(node.output()).shape;
    Shape moved;
    for (const int64_t from : moving_axis(shape.rank(), axis, last_axis(shape))) moved.push_back(shape[int(from)]);
    const Arguments back{{"axes", moving_axis(shape.rank(), last_axis(shape), axis)}};
    return edit.replace(node, emit(kTranspose, {edit.reshaped(errors, moved)}, back));
  }

  std::unordered_multiset<int> gradient_reads_;  // of the outputs of LogSoftmax
  std::unordered_map<int, Loss> losses_;         // likewise
};

// Looks back through any number of such nodes for a tensor whose elements are in the same order.
bool undo_transposes(Rewriter& edit, const Node& node) {
  const Shape shape = edit.type(node.output()).shape;
  std::vector<int64_t> axes = axes_in_order(shape.rank());
  std::erase_if(axes, [&](int64_t axis) { return shape[int(axis)] == 1; });
  for (const Node* step = &node; const auto order = order_of_axes(edit, step); step = step->inputs[0]->node) {
    for (int64_t& axis : axes) axis = (*order)[axis];
    if (std::ranges::is_sorted(axes)) return edit.replace(node, edit.reshaped(step->inputs[0], shape));
  }
  return false;
}

// Which rows a Slice or an Unslice picks from a tensor of this shape, if it takes whole rows of that many classes.
std::optional<std::vector<int64_t>> sliced_rows(Rewriter& edit, const Node& node, const Shape& whole, int64_t classes) {
  const size_t first_bound = node.is(kSlice) ? 1 : 2;
  SliceBounds bounds{};
  for (size_t i = first_bound; i < node.inputs.size(); ++i) {
    bounds[i - first_bound] = edit.types.constant(node.inputs[i]);
    if (bounds[i - first_bound] == nullptr) return std::nullopt;
  }
  Strided part = slice_of(whole, bounds);
  const int last = last_axis(whole);
  if (whole[last] != classes || part.shape[last] != classes || part.strides[last] != 1) return std::nullopt;
  part.shape[last] = 1;
  std::vector<int64_t> rows;
  for_each_offset(part, [&](int64_t offset) { rows.push_back(offset / classes); });
  return rows;
}

class CrossEntropyRule {
 public:
  explicit CrossEntropyRule(const Graph& graph) : readers_(readers_of(graph)), is_made_(graph.value_count()) {}

  bool operator()(Rewriter& edit, const Node& node) {
    for (const Value output : node.outputs) is_made_[output->id] = true;
    if (node.is(kSoftmaxLoss)) return take_loss(edit, node);
    if (node.is(kSoftmaxLossGradient)) return take_gradient(edit, node);
    return node.is(kUnslice) && edit.types.is_static(node) && take_unslice(edit, node);
  }

 private:
  struct Loss {
    const Node* fused;
    const Node* slice;  // or null
  };

  // Whether the softmax serves only to give the gradient of these losses.
  bool needs_no_softmax(Rewriter& edit, const Node& loss) const {
    const auto [first, end] = readers_.equal_range(loss.outputs[1]->id);
    const auto is_gradient = [&](const auto& read) {
      const Node& reader = *read.second;
      return reader.is(kSoftmaxLossGradient) && reader.inputs[2] == loss.inputs[1] && edit.types.is_static(reader);
    };
    return std::all_of(first, end, is_gradient) && std::distance(first, end) == edit.uses(loss.outputs[1]);
  }

  // Where the losses will be replaced by something else, if that is known before they are made.
  Value mask_of(Rewriter& edit, Value losses) const {
    const Block* block = losses->block;
    for (Value value = losses; edit.uses(value) == 1 && readers_.contains(value->id);) {
      const Node& reader = *readers_.find(value->id)->second;
      if (reader.output()->block != block || !edit.types.is_static(reader)) break;
      if (reader.is(kSelect) && reader.inputs[1] == value) {
        const Value mask = reader.inputs[2];
        const Type& type = edit.type(mask);
        const bool fits = !type.partial && type.dtype == DType::kBool && type.shape == edit.type(value).shape;
        return fits && (mask->node == nullptr || is_made_[mask->id]) ? mask : Value();
      }
      if (!reader.is(kReshape) && !reader.is(kNeg)) break;
      value = reader.output();
    }
    return {};
  }

  bool take_loss(Rewriter& edit, const Node& node) {
    if (!has_many_scores(edit.types, node) || !needs_no_softmax(edit, node)) return false;
    Value scores = node.inputs[0];
    const Shape shape = edit.type(scores).shape;
    Arguments arguments;
    const Node* slice = edit.sole_use_of(unshaped(edit, scores, true), kSlice);
    if (slice != nullptr) {
      const Shape whole = edit.type(slice->inputs[0]).shape;
      // The rest of a much larger tensor is better let go.
      const bool is_most = has_sure_inputs(edit.types, *slice) && whole.size() <= 2 * shape.size();
      if (auto rows = is_most ? sliced_rows(edit, *slice, whole, shape[1]) : std::nullopt) {
        scores = edit.reshaped(slice->inputs[0], {whole.size() / shape[1], shape[1]});
        arguments.emplace_back("rows", *std::move(rows));
      } else {
        slice = nullptr;
      }
    }
    std::vector<Value> inputs{scores, node.inputs[1]};
    if (edit.type(inputs[1]).dtype != DType::kInt64) inputs[1] = cast(inputs[1], DType::kInt64);
    if (const Value mask = mask_of(edit, node.outputs[0])) inputs.push_back(edit.reshaped(mask, {shape[0]}));
    const Node& fused = edit.graph.add(kCrossEntropy, inputs, std::move(arguments), 2);
    losses_[node.outputs[1]->id] = {&fused, slice};
    return edit.replace(node.outputs[0], fused.outputs[0]);
  }

  bool take_gradient(Rewriter& edit, const Node& node) {
    const auto found = losses_.find(node.inputs[1]->id);
    if (found == losses_.end()) return false;
    const auto [fused, slice] = found->second;
    const Value errors =
        emit(kCrossEntropyGradient, {fused->inputs[0], fused->inputs[1], fused->outputs[1], node.inputs[0]},
             fused->arguments);
    if (slice == nullptr) return edit.replace(node, errors);
    std::vector<Value> inputs(slice->inputs.begin(), slice->inputs.end());
    inputs[0] = edit.reshaped(errors, Shape(edit.type(inputs[0]).shape));
    const Value picked = emit(kSlice, inputs);
    whole_errors_[picked->id] = errors;
    return edit.replace(node, edit.reshaped(picked, Shape(edit.type(node.output()).shape)));
  }

  // The other rows of the errors are zero already.
  bool take_unslice(Rewriter& edit, const Node& node) {
    const auto found = whole_errors_.find(unshaped(edit, node.inputs[0], false)->id);
    if (found == whole_errors_.end() || edit.type(node.inputs[1]).partial) return false;
    const Value errors = found->second;
    const Shape whole = edit.type(node.output()).shape, matrix = edit.type(errors).shape;
    const auto rows = whole.size() == matrix.size() ? sliced_rows(edit, node, whole, matrix[1]) : std::nullopt;
    return rows && std::ranges::equal(*rows, errors->node->args().integers("rows")) &&
           edit.replace(node, edit.reshaped(errors, whole));
  }

  const std::unordered_multimap<int, const Node*> readers_;
  std::vector<bool> is_made_;                    // by value: whether the walk has passed its node
  std::unordered_map<int, Loss> losses_;         // by softmax
  std::unordered_map<int, Value> whole_errors_;  // by their Slice
};

}  // namespace

void fuse_losses(Graph& graph, Types& types) {
  std::unordered_set<int64_t> sizes;
  for_each_node(graph.top(), [&](const Node& node) {
    if ((node.is(kSoftmaxLoss) || node.is(kLogSoftmax)) && has_many_scores(types, node))
      sizes.insert(types[node.inputs[0]].shape.size());
  });
  if (sizes.empty()) return;
  const auto rewrite = [&](const Rewriter::Rule& rule) {
    if (!Rewriter::run(graph, types, rule)) return;
    remove_dead_code(graph);
    types.infer_all();
  };
  rewrite(LikelihoodRule(graph));
  rewrite([&](Rewriter& edit, const Node& node) {
    return order_of_axes(edit, &node) && sizes.contains(edit.type(node.output()).shape.size()) &&
           undo_transposes(edit, node);
  });
  rewrite(CrossEntropyRule(graph));
}

}  // namespace backflow
