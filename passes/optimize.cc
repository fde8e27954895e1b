#include "passes/passes.h"

namespace backflow {

void optimize(Graph& graph, Types& types, void (*after_pass)(const Graph&)) {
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
  simplify(graph, types);
  tidy();
  straighten_products(graph, types);
  checkpoint();
  remove_dead_code(graph);
  defer_loop_sums(graph, types);
  tidy();
  fuse_updates(graph, types);
  tidy();
  fuse_slices(graph, types);
  checkpoint();
  fuse_products(graph, types);
  tidy();
  hoist_invariants(graph, types);
  tidy();
  fuse_elementwise(graph, types);
  checkpoint();
}

}  // namespace backflow
