#include "ops/calls.h"
#include "passes/attention/fuse_attention.h"
#include "passes/memory/memory_passes.h"
#include "passes/nhwc/passes.h"
#include "passes/passes.h"
#include "passes/weights/fixed_values.h"

namespace backflow {

void optimize(Graph& graph, Types& types, void (*after_pass)(const Graph&), const FixedInputs* weights) {
  const auto checkpoint = [&] {
    if (after_pass != nullptr) after_pass(graph);
  };
  const auto tidy = [&] {
    checkpoint();
    merge_common_subexpressions(graph);
    checkpoint();
    do {
      remove_dead_code(graph);
      checkpoint();
    } while (remove_dead_fields(graph));
    types.infer_all();
  };
  // These passes change a graph only by giving it new values. Most find nothing to do, and then leave nothing to tidy.
  const auto changes = [&](const auto pass, const auto&... settings) {
    const int before = graph.value_count();
    pass(graph, types, settings...);
    checkpoint();
    return graph.value_count() > before;
  };
  simplify(graph, types);
  tidy();
  if (changes(fuse_attention)) tidy();
  if (changes(fuse_rotary)) tidy();
  if (cheapen(graph, types)) tidy();
  if (changes(fuse_norms)) tidy();
  if (changes(fuse_integer_products)) tidy();
  if (weights != nullptr && changes(fold_into_weights, *weights)) tidy();
  if (changes(move_channels_last)) {
    tidy();
    if (changes(fuse_normalizations)) tidy();
  }
  if (changes(fuse_convolutions)) tidy();
  if (changes(fuse_losses)) tidy();
  if (changes(straighten_products)) remove_dead_code(graph);
  if (changes(defer_loop_sums)) tidy();
  if (changes(fuse_updates)) tidy();
  if (changes(clip_in_updates)) tidy();
  remove_barriers(graph, Barrier::kExit);
  fuse_scatters(graph, types);
  checkpoint();
  if (changes(fuse_products)) tidy();
  hoist_invariants(graph, types);
  merge_common_subexpressions(graph);
  delay_writes(graph, types);
  checkpoint();
  if (trade_fields(graph, types)) tidy();
  remove_barriers(graph, Barrier::kEntry);
  if (weights != nullptr) {
    pack_weights(graph, types, *weights);
    weights->run_prologue(graph, types);
    checkpoint();
  }
  redo_cheap_values(graph, types);
  checkpoint();
  fuse_elementwise(graph, types);
  order_steps(graph, types);
  checkpoint();
}

}  // namespace backflow
