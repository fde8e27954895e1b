// Follows the sizes that are known through shapes of which only a part is. With x of shape [?, 6]:
//
//   Gather(Shape(x), 1)                              =>   6
//   Reshape(x, Concat(Slice(Shape(x), 0, 1), 2, 3))  =>   KnownSizes(Reshape(...)) dims=[?, 2, 3]
//
// Type inference alone knows a list of integers wholly or not at all.
#include "onnx/export/known_sizes.h"

#include <algorithm>

#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/settings.h"
#include "ops/type_rules.h"
#include "passes/rewriter.h"

namespace backflow::onnx_export {
namespace {

// A short list of integers, of which some are known. The others are 1.
struct Entries {
  Tensor values;
  Tensor is_known;  // int64, so that every primitive that moves integers can move it too
};

bool is_short_list(const Type& type) {
  return type.is_static() && !is_float(type.dtype) && type.shape.size() <= int64_t{4} * Shape::kMaxRank;
}

void infer_known_sizes(Inference& node) {
  Shape shape(node.args.integers("dims"));
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == kUnknownDim) shape[axis] = node.shape(0)[axis];
  }
  node.set(node.dtype(0), shape);
}

class Follower {
 public:
  Follower(const Graph& graph, Types& types) : types_(types) {
    for_each_node(graph.top(), [&](const Node& node) {
      if (!node.is(kKnownSizes) || !types[node.output()].is_tensor()) return;
      marked_.try_emplace(node.inputs[0]->id, types[node.output()].shape);
    });
  }

  bool visit(Rewriter& edit, const Node& node) {
    if (!node.regions.empty() || node.outputs.size() != 1 || node.inputs.empty()) return false;
    types_.infer(node);
    const Type type = types_[node.output()];
    if (!type.is_tensor() || type.value) return false;
    if (node.is(kKnownSizes) && type.shape == types_[node.inputs[0]].shape) return edit.replace(node, node.inputs[0]);
    if (!type.is_static()) return mark_sizes(edit, node, type.shape);
    if (!is_short_list(type)) return false;
    const std::optional<Entries> result = entries_of(node);
    if (!result) return false;
    if (type.partial || std::ranges::count(result->is_known.values<int64_t>(), 0) > 0) {
      entries_[node.output()->id] = *result;
      return false;
    }
    return learnt = edit.replace(node, constant(edit.graph, result->values));
  }

  bool learnt = false;

 private:
  std::optional<Entries> entries_of(Value value) const {
    if (const auto found = entries_.find(value->id); found != entries_.end()) return found->second;
    const Type& type = types_[value];
    if (!is_short_list(type)) return {};
    return Entries{type.value.value_or(Tensor::full(type.dtype, type.shape, 1)),
                   Tensor::full(DType::kInt64, type.shape, type.value ? 1 : 0)};
  }

  Tensor evaluate(const Node& node, std::vector<Blob> inputs) {
    Blob output;
    evaluator_.evaluate(node, inputs, {&output, 1});
    return output.tensor();
  }

  std::optional<Entries> entries_of(const Node& node) {
    if (node.is(kShape)) {
      std::vector<int64_t> values, is_known;
      for (const int64_t dim : types_[node.inputs[0]].shape) {
        values.push_back(dim == kUnknownDim ? 1 : dim);
        is_known.push_back(dim == kUnknownDim ? 0 : 1);
      }
      return Entries{Tensor::from({std::ssize(values)}, values), Tensor::from({std::ssize(values)}, is_known)};
    }
    if (node.primitive->has(kPassesOn)) return entries_of(node.inputs[0]);
    const bool moves_all = node.primitive->has(kJoins);
    const bool moves_first = node.primitive->has(kView) || node.primitive->has(kPicks);
    const bool combines = node.primitive->has(kElementwise) && node.primitive->apply == nullptr;
    if (!moves_all && !moves_first && !combines) return {};
    std::vector<Blob> values, masks;
    for (const Value input : node.inputs) {
      const std::optional<Entries> entries = entries_of(input);
      const bool steers = moves_first && !values.empty();
      if (!entries || (steers && !types_[input].value)) return {};
      values.emplace_back(entries->values);
      masks.emplace_back(steers ? entries->values : entries->is_known);
    }
    try {
      const Tensor result = evaluate(node, values);
      if (!combines) return Entries{result, evaluate(node, masks)};
      if (node.is(kSelect)) masks = {evaluate(node, {masks[0], masks[1], values[2]}), masks[2]};
      Tensor is_known = Tensor::full(DType::kInt64, result.shape(), 1);
      for (const Blob& mask : masks) is_known = combine(is_known, mask.tensor(), result.shape(), kSmaller);
      return Entries{result, is_known};
    } catch (const Error&) {
      return {};  // It may be the stand-ins for unknown entries that are to blame.
    }
  }

  bool mark_sizes(Rewriter& edit, const Node& node, Shape shape) {
    const int operand = node.primitive->shape_input;
    if (operand < 0 || operand >= std::ssize(node.inputs)) return false;
    const std::optional<Entries> entries = entries_of(node.inputs[operand]);
    if (!entries) return false;
    // What an earlier round has marked is nothing new.
    const Shape marked = marked_.try_emplace(node.output()->id, shape).first->second;
    shape = marked;
    const Shape& given = types_[node.inputs[0]].shape;
    const auto reshaping = ReshapeSettings::of(node.args());
    const Shape dims = small_integers(entries->values);
    for (int i = 0; i < dims.rank(); ++i) {
      const int axis = shape.rank() - dims.rank() + i;
      const int source = given.rank() - dims.rank() + i;
      int64_t dim = dims[i];
      if (dim == 1 && node.is(kBroadcast) && source >= 0) dim = given[source];
      if (dim == 0 && reshaping.copy_zeros && !reshaping.unless_empty && i < given.rank()) dim = given[i];
      if (entries->is_known.data<int64_t>()[i] != 0 && dim > 0 && shape[axis] == kUnknownDim) shape[axis] = dim;
    }
    if (shape == marked) return false;
    const Value again = emit(*node.primitive, node.inputs, node.arguments);
    const Value sized = emit(kKnownSizes, {again}, {{"dims", std::vector(shape.begin(), shape.end())}});
    return learnt = edit.replace(node, sized);
  }

  Types& types_;
  Evaluator evaluator_;
  std::unordered_map<int, Shape> marked_;
  std::unordered_map<int, Entries> entries_;
};

}  // namespace

constinit const Primitive kKnownSizes{
    .name = "KnownSizes",
    .traits = kPassesOn,
    .infer = infer_known_sizes,
    .reference = [](Evaluation& node) { node.set(node.input(0)); },
};

bool follow_known_sizes(Graph& graph, Types& types) {
  Follower follower(graph, types);
  Rewriter::run(graph, types, [&](Rewriter& edit, const Node& node) { return follower.visit(edit, node); });
  return follower.learnt;
}

}  // namespace backflow::onnx_export
