// Clipping reads large gradients once, for their norm. Each is scaled as its update reads it, and is never written:
//
//   a, b = ClipGradients(g, h)                   f = ClipFactor(g, h)
//   w = AdamUpdate(w, ..., a, ...)       =>      b = Clipped(h, f)
//   t = SparseStep(t, ..., b, ...)               w = ClippedUpdate(w, ..., g, ..., f)
//                                                t = SparseStep(t, ..., b, ...)
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/work.h"
#include "ops/updates.h"
#include "passes/fused.h"
#include "passes/memory/lifetimes.h"
#include "passes/memory/memory_passes.h"
#include "passes/rewriter.h"
#include "passes/sparse_steps.h"

namespace backflow {
namespace {

// The sums of these are added in order, so the norm does not depend on the number of threads.
struct GradientPiece {
  size_t input;
  kernels::Range range;
  bool is_wide;
};

Kernel prepare_clip_factor(const Inference& node) {
  constexpr int64_t kPieceSize = 65536;
  const auto clipping = ClipSettings::of(node.args);
  std::vector<GradientPiece> pieces;
  int64_t work = 0;
  for (size_t i = 0; i < node.input_count() && std::isfinite(clipping.norm); ++i) {
    const int64_t size = node.shape(i).size();
    for (int64_t begin = 0; begin < size; begin += kPieceSize)
      pieces.push_back({i, {begin, std::min(size, begin + kPieceSize)}, node.dtype(i) == DType::kFloat64});
    work += size;
  }
  return [pieces, work, clipping](const Operands& at) {
    thread_local kernels::Scratch<double> scratch;
    const int64_t count = std::ssize(pieces);
    double* const sums = scratch.reserve(count);
    kernels::for_ranges(count, work, 1, [&](kernels::Range mine) {
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const auto& [input, range, is_wide] = pieces[i];
        sums[i] = is_wide ? kernels::clamped_squares(range.size(), clipping.value, at.in<double>(input) + range.begin)
                          : kernels::clamped_squares(range.size(), clipping.value, at.in<float>(input) + range.begin);
      }
    });
    *at.out<double>() = clipping.factor(std::accumulate(sums, sums + count, 0.0));
  };
}

Kernel prepare_clipped(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [count = node.shape(0).size(), limit = ClipSettings::of(node.args).value](const Operands& at) {
      if (at.out<T>() != at.in<T>(0)) std::copy_n(at.in<T>(0), count, at.out<T>());
      if (const double factor = *at.in<double>(1); factor != 1 || std::isfinite(limit))
        kernels::clamp_and_scale(count, limit, factor, at.out<T>());
    };
  });
}

Kernel prepare_clipped_update(const Inference& node) {
  const size_t last = node.input_count() - 1;
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    const UpdateKernel<T> update(static_cast<UpdateRule>(node.args.integer("rule")), node, last);
    return [update, last, limit = ClipSettings::of(node.args).value](const Operands& at) {
      update.on_clipped(at, limit, *at.in<double>(last));
    };
  });
}

// (gradients...), with the arguments of ClipGradients: what that would multiply them by, as a float64.
constinit const Primitive kClipFactor{
    .name = "ClipFactor",
    .inputs = {1, kMany},
    .infer = [](Inference& node) { node.set(DType::kFloat64, {}); },
    .reference = never_called,
    .prepare = prepare_clip_factor,
};

// (gradient, factor), with the same arguments.
constinit const Primitive kClipped{
    .name = "Clipped",
    .inputs = 2,
    .infer = [](Inference& node) { node.set(node.dtype(0), node.shape(0)); },
    .reference = never_called,
    .prepare = prepare_clipped,
    .reusable_input = [](const Node&) { return 0; },
};

// (operands..., factor): the update of that `rule`, on its gradient as Clipped would give it.
constinit const Primitive kClippedUpdate{
    .name = "ClippedUpdate",
    .inputs = {4, 8},
    .outputs = {1, 3},
    .traits = kUpdate,
    .infer = infer_updated,
    .reference = never_called,
    .prepare = prepare_clipped_update,
};

bool spread_clipping(Rewriter& edit, const Node& node) {
  if (!node.is(kClipGradients) || node.output()->block != &edit.graph.top() || edit.types.refusal(node) != nullptr)
    return false;
  int64_t bytes = 0;
  for (const Value gradient : node.inputs) {
    const Type& type = edit.type(gradient);
    if (!type.is_tensor() || type.partial) return false;
    bytes += bytes_of(type);
  }
  // In the cache a second pass costs less than a step for each gradient.
  if (bytes < kLargeTensorBytes * std::max<int64_t>(4, std::ssize(node.inputs) / 16)) return false;
  const Value factor = emit(kClipFactor, ValueList(node.inputs), node.arguments);
  for (const Value output : node.outputs)
    edit.replace(output, emit(kClipped, {node.inputs[output->index], factor}, node.arguments));
  return true;
}

bool clip_in_update(Rewriter& edit, const Node& node) {
  const std::optional<UpdateRule> rule = node.is(kDenseStep) ? UpdateRule::kSgd : update_rule(*node.primitive);
  if (!rule || !edit.types.is_static(node) || UpdateSettings::of(*rule, node.args()).lazy) return false;
  std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
  if (node.is(kDenseStep)) std::swap(inputs[1], inputs[2]);
  const size_t tensors = node.outputs.size();
  const Node* clipped = edit.sole_use_of(inputs[tensors], kClipped);
  const bool has_kernel = is_float(edit.type(inputs[tensors + 1]).dtype) &&
                          (rule != UpdateRule::kAdam || edit.type(inputs[tensors + 2]).dtype == DType::kInt64);
  if (clipped == nullptr || !has_kernel || std::ranges::any_of(inputs, [&](Value x) { return edit.type(x).partial; }))
    return false;
  inputs[tensors] = clipped->inputs[0];
  inputs.push_back(clipped->inputs[1]);
  Arguments arguments = node.arguments;
  arguments.insert(arguments.end(), clipped->arguments.begin(), clipped->arguments.end());
  arguments.emplace_back("rule", static_cast<int>(*rule));
  const Node& step = edit.graph.add(kClippedUpdate, inputs, std::move(arguments), tensors);
  for (size_t i = 0; i < tensors; ++i) edit.replace(node.outputs[i], step.outputs[i]);
  return true;
}

}  // namespace

void clip_in_updates(Graph& graph, Types& types) {
  if (std::ranges::none_of(graph.top().nodes, [](const Node* node) { return node->is(kClipGradients); })) return;
  if (Rewriter::run(graph, types, spread_clipping)) Rewriter::run(graph, types, clip_in_update);
}

}  // namespace backflow
