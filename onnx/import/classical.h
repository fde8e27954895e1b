// The operators of the domain ai.onnx.ml, made fit for training.
#pragma once

#include "onnx/import/reader.h"

namespace backflow::onnx {

inline constexpr std::string_view kClassicalDomain = "ai.onnx.ml";

/// Appends `op`, which is what `call` was read as. The weights of a linear model become initializers, and its last
/// softmax or sigmoid an operator that a criterion can find:
///
///   label, p = LinearClassifier(x) coefficients=[...] post_transform="SOFTMAX"; q = Normalizer(p) norm="L1"
///   =>  label, s = LinearClassifier(x, "p/coefficients"); p = Softmax(s); q = Identity(p)
void add_classical(Reader& reader, const Call& call, Operator op, Net& net);

}  // namespace backflow::onnx
