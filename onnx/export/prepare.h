// Rewrites a graph until every node has a rule and every value a type, as far as that can be done:
//
//   a fused primitive without a rule  =>   its decomposition
//   Sum(tape, other)                  =>   a Loop that pops both, and pushes the sums
//   Exp(x), where x may be unset      =>   Exp(RequireSet(x))
#pragma once

#include "passes/types.h"

namespace backflow::onnx_export {

/// Align, with a rank that follows from ranks alone. Its result broadcasts as Align's does.
extern const Primitive kAlignByRank;
/// TapeJoin, whose result for no elements has the element type and rank that it has for some.
extern const Primitive kJoinByRank;
/// Its input, which may be unset. The run fails if it is, and names the blob `blob`.
extern const Primitive kRequireSet;
/// Sum on the fields of two tapes, which need not have had one shape.
extern const Primitive kSumFields;

inline bool is_tape(const Type& type) { return type.kind == Type::Kind::kTape; }

/// `arguments` are the types of the graph's. Returns those of all its values.
Types prepare(Graph& graph, const std::vector<Type>& arguments);
/// For a prepared graph that has been edited.
void prepare_again(Graph& graph, Types& types);

}  // namespace backflow::onnx_export
