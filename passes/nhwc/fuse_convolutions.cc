// Has convolutions and pools do the work that follows them:
//
//   Relu(Conv(x, w))                           =>   ConvRelu(x, w)
//   ReluGradient(MaxPoolGradient(g, y), y)     =>   MaxPoolReluGradient(g, y)
#include "ops/window.h"
#include "passes/nhwc/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

bool fuse_into_window(Rewriter& edit, Node& node) {
  if (!edit.types.is_static(node) || edit.type(node.output()).dtype != DType::kFloat32) return false;
  if (node.is(kRelu)) {
    const Node* conv = edit.sole_use_of(node.inputs[0], kConv);
    return conv != nullptr && edit.replace(node, emit(kConvRelu, ValueList(conv->inputs), conv->arguments));
  }
  const Node* pool = node.is(kReluGradient) ? edit.sole_use_of(node.inputs[0], kMaxPoolGradient) : nullptr;
  if (pool == nullptr || pool->inputs[1] != node.inputs[1]) return false;
  return edit.replace(node, emit(kMaxPoolReluGradient, ValueList(pool->inputs), pool->arguments));
}

}  // namespace

void fuse_convolutions(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_into_window); }

}  // namespace backflow
