// Convolutions work with the channels last, and so does whatever reads their results and can:
//
//   Relu(Conv(x, w) * s)      =>   ChannelsFirst(Relu(NhwcConv(ChannelsLast(x), PackFilter(w)) * s as a row))
//   Conv(x, w) of one pixel   =>   ChannelsFirst(MatMul(ChannelsLast(x), w) transpose_b)
//
// Each node that moves is replaced by a ChannelsFirst of its new form, which the next one looks through. So any other
// reader gets what it did before, and the ChannelsFirst that nothing reads are dead code.
#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "kernels/reach.h"
#include "ops/channels.h"
#include "ops/normalization.h"
#include "ops/placing.h"
#include "ops/reduction_kernels.h"
#include "ops/type_rules.h"
#include "ops/window.h"
#include "passes/nhwc/layout.h"
#include "passes/nhwc/passes.h"
#include "passes/nhwc/primitives.h"

namespace backflow {
namespace {

// With fewer, most lanes of a pool or a normalisation would be idle.
constexpr int64_t kFewestChannels = 4;

// Whether each element of x lies in just one window, and meets every filter.
bool cuts_into_patches(const kernels::Conv& conv) {
  return conv.groups == 1 && kernels::tiles_input(conv.height) && kernels::tiles_input(conv.width);
}

bool is_pointwise(const kernels::Conv& conv) { return cuts_into_patches(conv) && kernels::filter_of(conv).window == 1; }

class ChannelMover {
 public:
  explicit ChannelMover(const Graph& graph) : first_new_value_(graph.value_count()) {
    for_each_node(graph.top(), [&](const Node& node) {
      has_convolution_ |= node.is(kConv) || node.is(kConvInputGradient) || node.is(kConvWeightGradient);
      if (node.is(kMaxPoolGradient)) pooled_with_gradient_.insert(node.inputs[1]->id);
    });
    for_each_node(graph.top(), [&](const Node& node) {
      if (node.is(kMaxPool) && pooled_with_gradient_.contains(node.inputs[0]->id)) keeps_winners_.insert(&node);
    });
  }

  bool has_convolution() const { return has_convolution_; }

  bool move(Rewriter& edit, const Node& node) {
    edit_ = &edit;
    if (!node.regions.empty() || node.inputs.empty() || !edit.types.is_static(node) || shape(node.output()).size() == 0)
      return false;
    // The new node would not read that shape, and so not be absent when it is.
    const int shape_input = node.is(kConvWeightGradient) ? 2 : node.primitive->shape_input;
    if (shape_input >= 0 && shape_input < std::ssize(node.inputs) && edit.type(node.inputs[shape_input]).partial)
      return false;
    if (node.is(kConv)) return move_conv(node);
    if (node.is(kConvInputGradient)) return move_input_gradient(node);
    if (node.is(kConvWeightGradient)) return move_weight_gradient(node);
    if (node.primitive->has(kElementwise)) return move_elementwise(node);
    if (std::ranges::none_of(node.inputs, [&](Value input) { return is_moved(input); })) return false;
    if (node.is(kMaxPool) || node.is(kMaxPoolGradient)) return move_max_pool(node);
    if (node.is(kAveragePool) || node.is(kAveragePoolGradient)) return move_average_pool(node);
    if (node.is(kStandardizeGradient)) return move_standardize_gradient(node);
    if (node.is(kConcat)) return move_along_axis(node, node.inputs.size());
    if (!is_moved(node.inputs[0])) return false;
    if (node.is(kPad)) return move_pad(node);
    if (node.is(kSplit)) return move_along_axis(node, 1);
    if (node.is(kStandardize)) return move_standardize(node);
    if (node.is(kSumTo) || node.is(kReduceSum) || node.is(kReduceMean) || node.is(kReduceMax))
      return move_reduction(node);
    if (node.is(kChannelsLast)) return edit.replace(node, last(node.inputs[0]));
    if (node.is(kTranspose)) return move_transpose(node);
    return node.is(kReshape) && move_reshape(node);
  }

 private:
  Shape shape(Value value) { return edit_->type(value).shape; }
  // Also where a net turns the channels to the front itself, in a shape that has moved: that is a gradient on its way
  // to a convolution, or a block that is about to convolve again.
  bool is_moved(Value value) {
    if (value->id >= first_new_value_ && value.made_by(kChannelsFirst) != nullptr) return true;
    const Shape axes = permutation_of(*edit_, value);
    return axes.rank() > 2 && std::ranges::is_sorted(moved_shape(axes)) &&
           std::ranges::count(moved_shapes_, shape(value)) > 0;
  }
  Value last(Value value) { return channels_last(*edit_, value); }
  bool give(Value old, Value moved) { return give_as(old, emit(kChannelsFirst, {moved})); }
  bool give_as(Value old, Value moved_back) {
    if (std::ranges::count(moved_shapes_, shape(old)) == 0) moved_shapes_.push_back(shape(old));
    return edit_->replace(old, moved_back);
  }
  Shape moved_result(const Node& node) { return moved_shape(shape(node.output())); }

  // A row for each pixel.
  Value as_rows(Value x) {
    const Shape dims = shape(x);
    return reshaped_anew(*edit_, last(x), {dims.size() / dims[1], dims[1]});
  }
  Value as_matrix(Value w) { return reshaped_anew(*edit_, w, {shape(w)[0], shape(w).size() / shape(w)[0]}); }

  // An input that must be transposed anyway may as well become a row for each patch.
  bool is_product(const kernels::Conv& conv, Value x) {
    return is_pointwise(conv) || (cuts_into_patches(conv) && !is_moved(x));
  }
  Value as_patches(const kernels::Conv& conv, Value x) {
    if (is_pointwise(conv)) return as_rows(x);
    const kernels::WindowAxis &down = conv.height, &across = conv.width;
    const Value cut =
        edit_->reshaped(x, {conv.batch, conv.in_channels, down.output, down.kernel, across.output, across.kernel});
    return edit_->reshaped(permuted(cut, {0, 2, 4, 1, 3, 5}),
                           {conv.batch * down.output * across.output, kernels::filter_of(conv).taps()});
  }

  std::optional<kernels::Conv> conv_sizes(const Node& node, const Shape& x, const Shape& w) {
    const auto settings = WindowSettings::of(node.args());
    const Window window(settings, x, &w);
    if (edit_->type(node.output()).dtype != DType::kFloat32 || !window.is_planar() || x.size() == 0 || w.size() == 0)
      return {};
    const kernels::Conv conv{x[0], x[1], w[0], settings.groups, window.height(), window.width()};
    return !kernels::is_narrow(conv) || kernels::filter_of(conv).is_depthwise() ? std::optional(conv) : std::nullopt;
  }

  // Models from TensorFlow pad before each convolution, which can do that itself.
  Value without_zeros_around(Value x, kernels::Conv& conv) {
    const auto found = zeros_around_.find(x->id);
    if (found == zeros_around_.end()) return x;
    const auto& [inner, pads] = found->second;
    const int rank = shape(x).rank();
    for (int axis = 2; axis < rank; ++axis) {
      kernels::WindowAxis& window = axis == rank - 1 ? conv.width : conv.height;
      window.input -= pads[axis] + pads[rank + axis];
      window.pad_begin += pads[axis];
      window.pad_end += pads[rank + axis];
    }
    return inner;
  }

  bool move_pad(const Node& node) {
    const Tensor* given = edit_->types.constant(node.inputs[1]);
    if (given == nullptr) return false;
    const std::vector<int64_t> pads = given->to_vector<int64_t>();
    const int rank = shape(node.output()).rank();
    std::vector<int64_t> moved(pads.size());
    for (int i = 0; i < 2 * rank; ++i) moved[i / rank * rank + moved_axis(i % rank, rank)] = pads[i];
    const Value padded =
        emit(kChannelsFirst,
             {emit(kPad, {last(node.inputs[0]), integers(edit_->graph, moved), node.inputs[2]}, node.arguments)});
    const bool adds_zeros = node.args().text("mode", "constant") == "constant" &&
                            edit_->types.number(node.inputs[2]) == 0 && std::ranges::min(pads) >= 0;
    if (adds_zeros && rank <= 4 && pads[0] + pads[1] + pads[rank] + pads[rank + 1] == 0)
      zeros_around_[padded->id] = {node.inputs[0], pads};
    return give_as(node.output(), padded);
  }

  bool move_conv(const Node& node) {
    const Value w = node.inputs[1], bias = node.inputs.size() == 3 ? node.inputs[2] : Value();
    auto conv = conv_sizes(node, shape(node.inputs[0]), shape(w));
    if (!conv) return false;
    const Value x = without_zeros_around(node.inputs[0], *conv);
    if (is_product(*conv, x)) {
      const Value product = matmul(as_patches(*conv, x), as_matrix(w), false, true);
      return give(node.output(), edit_->reshaped(bias ? product + bias : product, moved_result(node)));
    }
    const Value input = last(x), filter = packed_filter(w, kernels::filter_of(*conv), kernels::FilterOrder::kForward);
    return give(node.output(), FusedConv{&kNhwcConv, *conv, moved_result(node), input, filter, bias}.emit());
  }

  bool move_input_gradient(const Node& node) {
    const Value dy = node.inputs[0], w = node.inputs[1];
    const auto conv = conv_sizes(node, shape(node.output()), shape(w));
    if (!conv) return false;
    if (is_pointwise(*conv))
      return give(node.output(), edit_->reshaped(matmul(as_rows(dy), as_matrix(w)), moved_result(node)));
    const Value input = last(dy);
    const Value filter = packed_filter(w, kernels::filter_of(*conv), kernels::input_gradient_order(*conv));
    return give(node.output(), FusedConv{&kNhwcConvInputGradient, *conv, moved_result(node), input, filter}.emit());
  }

  bool move_weight_gradient(const Node& node) {
    const Shape w = shape(node.output());
    auto conv = conv_sizes(node, shape(node.inputs[0]), w);
    if (!conv) return false;
    const Value x = without_zeros_around(node.inputs[0], *conv), dy = node.inputs[1];
    // The sums of dy alone would be there when x is absent.
    if (is_product(*conv, x) && (node.outputs.size() == 1 || !edit_->type(x).partial)) {
      const Value rows = as_rows(dy);
      if (node.outputs.size() == 2) edit_->replace(node.outputs[1], reduce(kReduceSum, rows, {0}));
      return edit_->replace(node, edit_->reshaped(matmul(rows, as_patches(*conv, x), true), w));
    }
    const Node& moved =
        edit_->graph.add(kNhwcConvWeightGradient, {last(x), last(dy)}, window_arguments(*conv, w), node.outputs.size());
    for (const Value output : node.outputs) edit_->replace(output, moved.outputs[output->index]);
    return true;
  }

  bool has_lanes_to_fill(Value x) { return edit_->type(x).dtype == DType::kFloat32 && shape(x)[1] >= kFewestChannels; }

  std::optional<kernels::Conv> pool_sizes(const Node& node, Value x) {
    const auto settings = WindowSettings::of(node.args());
    const Shape dims = shape(x);
    const Window window(settings, dims);
    if (!has_lanes_to_fill(x) || !has_lanes_to_fill(node.inputs[0]) || settings.all_ties || !window.is_planar() ||
        window.taps() > kernels::kLargestNhwcWindow)
      return {};
    return kernels::Conv{dims[0], dims[1], dims[1], 1, window.height(), window.width()};
  }

  // The gradient asks for the pool again, with its winners, and the two are later merged.
  bool move_max_pool(const Node& node) {
    const Value x = node.inputs.back();
    const auto pool = pool_sizes(node, x);
    if (!pool) return false;
    const bool is_gradient = node.is(kMaxPoolGradient);
    const Shape pooled = moved_shape(shape(is_gradient ? node.inputs[0] : node.output()));
    const Node& forward = edit_->graph.add(kNhwcMaxPool, {last(x)}, window_arguments(*pool, pooled),
                                           is_gradient || keeps_winners_.contains(&node) ? 2 : 1);
    if (!is_gradient) return give(node.output(), forward.output());
    return give(node.output(), emit(kNhwcMaxPoolGradient, {last(node.inputs[0]), forward.outputs[1]},
                                    window_arguments(*pool, moved_result(node))));
  }

  bool move_average_pool(const Node& node) {
    const bool is_gradient = node.is(kAveragePoolGradient);
    const auto pool = pool_sizes(node, is_gradient ? node.output() : node.inputs[0]);
    if (!pool) return false;
    Arguments arguments = window_arguments(*pool, moved_result(node));
    arguments.emplace_back("count_padding", WindowSettings::of(node.args()).count_padding);
    return give(node.output(),
                emit(is_gradient ? kNhwcAveragePoolGradient : kNhwcAveragePool, {last(node.inputs[0])}, arguments));
  }

  bool move_standardize(const Node& node) {
    if (!has_lanes_to_fill(node.inputs[0])) return false;
    const Value x = last(node.inputs[0]);
    const Node& moments = edit_->graph.add(kChannelMoments, {x}, node.arguments, 4);
    for (size_t i = 1; i < node.outputs.size(); ++i) edit_->replace(node.outputs[i], moments.outputs[i]);
    return give(node.output(), emit(kNormalize, {x, moments.output()}));
  }

  bool move_standardize_gradient(const Node& node) {
    const Node* y = is_moved(node.inputs[1]) ? last(node.inputs[1]).made_by(kNormalize) : nullptr;
    if (y == nullptr || node.inputs[2] != y->inputs[1]->node->outputs[3]) return false;
    return give(node.output(), normalize_gradient(last(node.inputs[0]), {y->inputs[0], y->inputs[1]}));
  }

  bool move_elementwise(const Node& node) {
    const Shape result = shape(node.output());
    const auto broadcasts = [&](Value input) {
      const Shape dims = with_rank(shape(input), result.rank());
      return std::ranges::equal(dims, result, [](int64_t size, int64_t whole) { return size == 1 || size == whole; });
    };
    const auto leads = [&](Value input) { return shape(input) == result && is_moved(input); };
    if (result.rank() < 3 || node.outputs.size() != 1 || node.primitive->shape_input >= 0 ||
        std::ranges::none_of(node.inputs, leads) || !std::ranges::all_of(node.inputs, broadcasts))
      return false;
    std::vector<Value> inputs;
    for (const Value input : node.inputs)
      inputs.push_back(shape(input) == result ? last(input) : operand_channels_last(*edit_, input, result.rank()));
    return give(node.output(), emit(*node.primitive, inputs, node.arguments));
  }

  // The first `count` inputs move.
  bool move_along_axis(const Node& node, size_t count) {
    const int rank = shape(node.output()).rank();
    const int64_t axis = moved_axis(checked_axis(node.args().integer("axis"), rank), rank);
    std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
    for (size_t i = 0; i < count; ++i) inputs[i] = last(inputs[i]);
    const Node& moved = edit_->graph.add(*node.primitive, inputs, {{"axis", axis}}, node.outputs.size());
    for (const Value output : node.outputs) give(output, moved.outputs[output->index]);
    return true;
  }

  bool move_reduction(const Node& node) {
    const Shape whole = shape(node.inputs[0]), result = shape(node.output());
    const Tensor* axes = node.inputs.size() > 1 ? edit_->types.constant(node.inputs[1]) : nullptr;
    if (whole.size() == 0 || (node.inputs.size() > 1 && axes == nullptr) || result.rank() > whole.rank()) return false;
    const Shape kept = node.is(kSumTo) ? with_rank(result, whole.rank()) : reduced_shape(whole, axes, true);
    const Shape moved = moved_shape(kept);
    std::vector<int64_t> reduced;
    for (int axis = 0; axis < moved.rank(); ++axis) {
      if (moved[axis] == 1) reduced.push_back(axis);
    }
    if (reduced.empty()) return false;
    const Value x = last(node.inputs[0]);
    const Value sums = node.is(kSumTo)
                           ? sum_to(x, integers(edit_->graph, std::span(moved.begin(), moved.end())))
                           : emit(*node.primitive, {x, integers(edit_->graph, reduced)}, {{"keep_dims", 1}});
    if (kept[1] == 1 || product(kept, 2, kept.rank()) == 1) return edit_->replace(node, edit_->reshaped(sums, result));
    return edit_->replace(node, edit_->reshaped(emit(kChannelsFirst, {sums}), result));
  }

  bool move_transpose(const Node& node) {
    Shape axes = permutation_of(*edit_, node.output());
    for (int i = 0; i < axes.rank(); ++i) axes[i] = moved_axis(static_cast<int>(axes[i]), axes.rank());
    return edit_->replace(node, permuted(last(node.inputs[0]), axes));
  }

  bool move_reshape(const Node& node) {
    const Shape from = shape(node.inputs[0]), to = shape(node.output());
    if (to.rank() < 3 || sub_shape(from, 0, 2) != sub_shape(to, 0, 2)) return false;
    return give(node.output(), reshaped_anew(*edit_, last(node.inputs[0]), moved_shape(to)));
  }

  const int first_new_value_;
  bool has_convolution_ = false;
  std::unordered_set<int> pooled_with_gradient_;
  std::unordered_set<const Node*> keeps_winners_;
  std::vector<Shape> moved_shapes_;
  std::unordered_map<int, std::pair<Value, std::vector<int64_t>>> zeros_around_;  // by value: what was padded, and how
  Rewriter* edit_ = nullptr;
};

}  // namespace

void move_channels_last(Graph& graph, Types& types) {
  ChannelMover mover(graph);
  if (mover.has_convolution())
    Rewriter::run(graph, types, [&](Rewriter& edit, Node& node) { return mover.move(edit, node); });
}

}  // namespace backflow
