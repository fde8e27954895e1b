// Rewrites of a graph that keep its results. Those that take types leave them out of date.
#pragma once

#include "passes/types.h"

namespace backflow {

enum class Barrier : uint8_t;
struct FixedInputs;

/// Removes the nodes, branch outputs and loop carries that no result depends on.
void remove_dead_code(Graph& graph);
/// Removes the fields of tapes that nothing reads. Returns whether there were any.
bool remove_dead_fields(Graph& graph);
void merge_common_subexpressions(Graph& graph);
/// Reads only the first elements.
size_t hash_of_constant(Args args);
/// Keeps the types.
void remove_barriers(Graph& graph, Barrier kind);

/// Folds constants and decided branches, and drops what the types show to do nothing.
void simplify(Graph& graph, Types& types);
/// Puts cheaper arithmetic in the place of dearer, and unties solves from the matrices that they do not read. Returns
/// whether it changed anything.
bool cheapen(Graph& graph, Types& types);
/// Makes one node of a layer or RMS normalisation that is spelled out.
void fuse_norms(Graph& graph, Types& types);
/// Multiplies matrices of bytes as integers, where a lowering has done that in float64.
void fuse_integer_products(Graph& graph, Types& types);
/// Makes a single matrix product of a sum of a batch of them, and of the transpose of one.
void straighten_products(Graph& graph, Types& types);
/// Turns a loop's running sums of small matrix products, of rows and of scattered rows into a single one after the
/// loop.
void defer_loop_sums(Graph& graph, Types& types);

/// Only for code whose errors are not shown, since it changes their places.
void merge_branches(Graph& graph);
/// Makes each SGD step, and any optimiser's step on a table, read the operands of its gradient, so that no dense
/// gradient is made and none for a branch that did not run. Moves updates to the end.
void fuse_updates(Graph& graph, Types& types);
/// Folds biases, sums and activations into the matrix products before them, and changes of layout into batched
/// products.
void fuse_products(Graph& graph, Types& types);
/// Adds the gradient of a slice or of a lookup where it belongs, without making the zeros around it. Keeps the types.
void fuse_scatters(Graph& graph, Types& types);
/// Moves each write to some rows of a table behind the other readers of that table, so that it needs no copy.
void delay_writes(Graph& graph, const Types& types);
/// Moves what cannot fail, and is the same on every trip, out of loops.
void hoist_invariants(Graph& graph, const Types& types);
/// Takes small values off tapes where the reverse can cheaply compute them, and puts on what it would dearly.
/// Returns whether it changed anything.
bool trade_fields(Graph& graph, Types& types);
/// Groups chains of float32 elementwise nodes. It keeps the types, and must come last.
void fuse_elementwise(Graph& graph, Types& types);

/// All of them. `after_pass` is for tests. `weights` is null unless some arguments are fixed.
void optimize(Graph& graph, Types& types, void (*after_pass)(const Graph&) = nullptr,
              const FixedInputs* weights = nullptr);

}  // namespace backflow
