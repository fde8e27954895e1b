// Finding an operator's type, and lowering it.
#pragma once

#include <string_view>
#include <vector>

#include "ops/lowering.h"
#include "runtime/reserved.h"

namespace backflow {

inline constexpr std::string_view kPrimitiveDomain = "backflow";
/// ONNX's standard operators. Each has its opset as its version.
inline constexpr std::string_view kOnnxDomain = "onnx";
/// Those of ONNX Runtime's own operators that its optimisers write.
inline constexpr std::string_view kMicrosoftDomain = "com.microsoft";
/// Whether ONNX files hold the operators of this domain.
inline bool is_of_onnx(std::string_view domain) { return domain == kOnnxDomain || domain == kMicrosoftDomain; }
/// An argument of any ONNX operator: the places, in rising order, of the optional inputs that are left out before a
/// later one. They are not among the operator's inputs, so no walk over blobs meets an empty name.
inline constexpr std::string_view kOmittedInputs = "omitted_inputs";

/// Every type of a domain, by name.
std::vector<const OperatorType*> operator_types(std::string_view domain);

/// Adds a primitive, which must live for ever, to the domain "custom". No other thread may be using the library.
void add_custom_primitive(const Primitive& primitive);

/// Throws unless the type exists, and the operator has the inputs, outputs and arguments that it takes.
const OperatorType& checked_type(const Operator& op);
/// The same for a type that the caller has found.
void check_against(const Operator& op, const OperatorType& type);

/// "2", "1 to 3" or "at least 1"
std::string to_string(Arity arity);

bool is_random(const OperatorType& type, const Operator& op);

/// Adds the operator's nodes to the graph's current block. Each output is one of the inputs, or a new value of its own.
/// For a random operator, `inputs` and `outputs` end with the random state.
void lower(Graph& graph, const OperatorType& type, const Operator& op, ValueList inputs, std::span<Value> outputs);

}  // namespace backflow
