// Adds the gradient of a slice where it belongs, in the memory of the running total.
//
//   Sum(total, Unslice(g, shape, bounds...))   =>   AddToSlice(total, g, bounds...)
//
// An Unslice is a whole tensor of mostly zeros, so adding up those of n slices would cost n whole tensors.
#include <algorithm>

#include "ops/primitives.h"
#include "ops/slice.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "runtime/fail.h"
#include "runtime/tape.h"

namespace backflow {
namespace {

void add_to_slice(Args args, std::span<Blob> in, std::span<Blob> out) {
  out[0] = std::move(in[0]);
  if (std::any_of(in.begin() + 1, in.end(), is_absent)) return;
  const Shape whole(args.integers("shape"));
  SliceBounds bounds{};
  for (size_t i = 2; i < in.size(); ++i) bounds[i - 2] = &in[i].tensor();
  const Strided box = slice_of(whole, bounds);
  const Tensor& part = in[1].tensor();
  if (part.shape() != box.shape) fail("{} does not fill the box {}", to_string(part.shape()), to_string(box.shape));
  Tensor total = is_absent(out[0]) ? Tensor::zeros(DType::kFloat32, whole) : out[0].tensor();
  out[0] = Blob();  // With another owner, it would be copied.
  add_strided(total, box, part);
  out[0] = std::move(total);
}

/// AddToSlice(total, x, bounds...) with `shape`: Sum(total, Unslice(x, shape, bounds...)), in the memory of `total`.
constinit const Primitive kAddToSlice{
    .name = "AddToSlice",
    .inputs = {4, 6},
    .traits = kFallible,
    .infer =
        [](Inference& node) {
          Type type = Type::tensor(DType::kFloat32, Shape(node.args.integers("shape")));
          for (size_t i = 1; i < node.input_count(); ++i)
            type.partial |= node.input(0).partial && node.input(i).partial;
          node.set(type);
        },
    .apply = add_to_slice,
};

bool fuse_unslice(Rewriter& edit, Node& node) {
  if (!node.is(kSum) || node.inputs.size() != 2) return false;
  for (size_t i = 2; i-- > 0;) {
    const Node* unslice = edit.sole_use_of(node.inputs[i], kUnslice);
    if (unslice == nullptr || edit.type(unslice->inputs[1]).partial) continue;
    const Type term = edit.type(node.inputs[i]), total = edit.type(node.inputs[1 - i]);
    if (!term.is_static(DType::kFloat32) || !total.is_static(DType::kFloat32) || term.shape != total.shape) continue;
    std::vector<Value> inputs{node.inputs[1 - i], unslice->inputs[0]};
    inputs.insert(inputs.end(), unslice->inputs.begin() + 2, unslice->inputs.end());
    const std::vector<int64_t> shape(term.shape.begin(), term.shape.end());
    return edit.replace(node, emit(kAddToSlice, inputs, {{"shape", shape}}));
  }
  return false;
}

}  // namespace

void fuse_slices(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_unslice); }

}  // namespace backflow
