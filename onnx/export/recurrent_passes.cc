#include "onnx/export/recurrent_passes.h"

#include <algorithm>

#include "ops/recurrent_loop.h"
#include "ops/shorthand.h"
#include "passes/rewriter.h"

namespace backflow::onnx_export {
namespace {

using recurrent::Form;

// Applies `rule` if the graph has a node of that primitive. Returns whether any node went.
bool rewrite(Graph& graph, Types& types, const Primitive& needed, const Rewriter::Rule& rule) {
  bool is_there = false, changed = false;
  for_each_node(graph.top(), [&](const Node& node) { is_there |= node.is(needed); });
  if (!is_there) return false;
  Rewriter::run(graph, types, [&](Rewriter& edit, Node& node) {
    const bool goes = rule(edit, node);
    changed |= goes;
    return goes;
  });
  return changed;
}

// The node of that primitive which has `value` as its output `index`, or null.
const Node* maker(Value value, const Primitive& primitive, int index = 0) {
  return value->index == index ? value.made_by(primitive) : nullptr;
}

// Pack turns lengths into batch sizes, and Unpack turns them back. This names a batch by the first of such a chain.
struct Batch {
  static Batch of_lengths(Value lengths) {
    const Node* unpack = maker(lengths, kUnpack, 1);
    return unpack != nullptr ? of_sizes(unpack->inputs[1]) : Batch{.lengths = lengths};
  }
  static Batch of_sizes(Value sizes) {
    const Node* pack = maker(sizes, kPack, 1);
    return pack != nullptr ? of_lengths(pack->inputs[1]) : Batch{.sizes = sizes};
  }
  bool operator==(const Batch&) const = default;

  Value lengths, sizes;
};

// The Pack that made `data`, if that is the packing of this batch.
const Node* pack_of(Value data, const Batch& batch) {
  const Node* pack = maker(data, kPack);
  return pack != nullptr && Batch::of_lengths(pack->inputs[1]) == batch ? pack : nullptr;
}

const Node* padded_layer_of(Value y) {
  const Node* layer = maker(y, kRecurrent);
  return layer != nullptr && !Form::of(layer->args()).packed ? layer : nullptr;
}

// As the two directions of a layer are.
bool is_joined_by_features(Value x) {
  const Node* concat = x.made_by(kConcat);
  return concat != nullptr && concat->args().integer("axis") == 2;
}

// Padded values with the same source have the same number of steps.
Value source_of_steps(Value x) {
  while (padded_layer_of(x) != nullptr || is_joined_by_features(x)) x = x->node->inputs[0];
  const Node* unpack = maker(x, kUnpack);
  return unpack != nullptr && unpack->inputs.size() == 2 ? unpack->inputs[1] : x;
}

bool has_zero_padding(Value x, const Batch& batch) {
  if (is_joined_by_features(x)) {
    return std::ranges::all_of(x->node->inputs, [&](Value part) { return has_zero_padding(part, batch); });
  }
  const Node* layer = padded_layer_of(x);
  return layer != nullptr && layer->inputs.size() > Form::of(layer->args()).lengths_input() &&
         Batch::of_lengths(layer->inputs.back()) == batch;
}

Value pack(Value x, Value lengths) { return x.graph().add(kPack, {x, lengths}, {}, 2).output(); }

bool push_past_layer(Rewriter& edit, const Node& node) {
  Form form = Form::of(node.args());
  if (!std::exchange(form.packed, false)) return false;
  form.check_counts(node.inputs.size(), node.outputs.size());
  const Value data = node.inputs[recurrent::kX], sizes = node.inputs.back();
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  if (const Node* packed = pack_of(data, Batch::of_sizes(sizes))) {
    inputs[recurrent::kX] = packed->inputs[0];
    inputs.back() = packed->inputs[1];
  } else {
    const Node& unpack = edit.graph.add(kUnpack, {data, sizes}, {}, 2);
    inputs[recurrent::kX] = unpack.outputs[0];
    inputs.back() = unpack.outputs[1];
  }
  const Node& layer = edit.graph.add(kRecurrent, inputs, form.arguments(), node.outputs.size());
  for (size_t i = 1; i < node.outputs.size(); ++i) edit.replace(node.outputs[i], layer.outputs[i]);
  return edit.replace(node, pack(layer.output(), inputs.back()));
}

bool push_past_directions(Rewriter& edit, const Node& node) {
  const Node* first = maker(node.inputs[0], kPack);
  const int64_t axis = node.args().integer("axis");
  if (first == nullptr || (axis != 1 && axis != -1)) return false;
  std::vector<Value> parts;
  for (const Value input : node.inputs) {
    const Node* packed = pack_of(input, Batch::of_lengths(first->inputs[1]));
    if (packed == nullptr || padded_layer_of(packed->inputs[0]) == nullptr) return false;
    parts.push_back(packed->inputs[0]);
    if (source_of_steps(parts.back()) != source_of_steps(parts[0])) return false;
  }
  return edit.replace(node, pack(join(parts, 2), first->inputs[1]));
}

// Packing forgets what the padding held and how long it was, so what replaces it must do the same.
bool cancel_pack(Rewriter& edit, const Node& unpack) {
  const Batch batch = Batch::of_sizes(unpack.inputs[1]);
  const Node* packed = pack_of(unpack.inputs[0], batch);
  if (packed == nullptr) return false;
  const Value lengths = cast(packed->inputs[1], DType::kInt64);
  Value x = packed->inputs[0];
  if (!has_zero_padding(x, batch)) x = recurrent::fill_padding(x, lengths, 0);
  const Value start = integers(edit.graph, {0}), longest = emit(kReduceMax, {lengths, start}, {{"keep_dims", 1}});
  x = emit(kSlice, {x, start, longest, start});
  if (unpack.inputs.size() == 3) {
    x = emit(kUnslice, {x, join({as_count(unpack.inputs[2]), dimensions(x, 1)}), start, longest, start});
  }
  edit.replace(unpack.outputs[1], lengths);
  return edit.replace(unpack, x);
}

bool is_number(Rewriter& edit, Value value, int64_t number) {
  const Tensor* known = edit.types.constant(value);
  return known != nullptr && known->size() == 1 && known->item<int64_t>() == number;
}

// The first of these batch sizes as a vector, or null. No sequence is empty, so it is the size of the batch.
Value first_size(Value sizes) {
  if (const Node* packed = maker(sizes, kPack, 1)) return dimension(packed->inputs[0], 1);
  const Node* conversion = sizes.made_by(kCast);
  const Value first = conversion != nullptr ? first_size(conversion->inputs[0]) : Value();
  return first ? emit(kCast, {first}, conversion->arguments) : first;
}

// The index is only read: it may be a constant that others need as it is.
bool read_first_size(Rewriter& edit, const Node& node) {
  const bool is_slice = node.is(kSlice);
  if (!is_number(edit, node.inputs[1], 0)) return false;
  if (is_slice &&
      (!is_number(edit, node.inputs[2], 1) || (node.inputs.size() == 5 && !is_number(edit, node.inputs[4], 1)))) {
    return false;
  }
  const Value first = first_size(node.inputs[0]);
  if (!first) return false;
  return edit.replace(node, is_slice ? first : edit.reshaped(first, edit.type(node.inputs[1]).shape));
}

}  // namespace

bool push_packing_past_layers(Graph& graph, Types& types) {
  return rewrite(graph, types, kRecurrent, [](Rewriter& edit, const Node& node) {
    return node.is(kRecurrent) ? push_past_layer(edit, node) : node.is(kConcat) && push_past_directions(edit, node);
  });
}

bool remove_needless_packing(Graph& graph, Types& types) {
  return rewrite(graph, types, kPack, [](Rewriter& edit, const Node& node) {
    if (node.is(kUnpack)) return cancel_pack(edit, node);
    return (node.is(kGather) || node.is(kSlice)) && read_first_size(edit, node);
  });
}

bool write_other_layers_as_loops(Graph& graph, Types& types) {
  return rewrite(graph, types, kRecurrent, [](Rewriter& edit, const Node& node) {
    if (!node.is(kRecurrent)) return false;
    const Type& state = edit.type(node.outputs[1]);
    if (!state.is_tensor()) return false;
    const Form form = Form::of(node.args());
    // Runtimes differ in how they read the settings of other activations, and none differs over a loop.
    if (state.dtype == DType::kFloat32 && state.shape[1] != kUnknownDim && !form.cell.variant) return false;
    std::vector<Value> outputs = recurrent::write_as_loop(form, ValueList(node.inputs));
    outputs.push_back(constant(edit.graph, Tensor::zeros(state.dtype, {0, 0})));  // Nothing reads the records.
    for (size_t i = 0; i < outputs.size(); ++i) edit.replace(node.outputs[i], outputs[i]);
    return true;
  });
}

}  // namespace backflow::onnx_export
