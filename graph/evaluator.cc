#include "graph/evaluator.h"

#include <algorithm>

#include "runtime/fail.h"
#include "runtime/tape.h"

namespace backflow {

bool Evaluator::apply_to_blobs(const Node& node, std::span<Blob> inputs, std::span<Blob> outputs) {
  const Primitive& primitive = *node.primitive;
  const auto other = std::find_if(inputs.begin(), inputs.end(), [](const Blob& blob) { return !blob.is_tensor(); });
  if (other == inputs.end() && primitive.reference != nullptr) return false;
  if (primitive.apply != nullptr) {
    primitive.apply(node.args(), inputs, outputs);
  } else if (std::any_of(inputs.begin(), inputs.end(), is_absent)) {
    std::fill(outputs.begin(), outputs.end(), absent_blob());
  } else {
    fail("input {} must be a tensor, but is {}", other - inputs.begin(), describe(*other));
  }
  return true;
}

Inference Evaluator::infer(const Node& node, std::span<const Blob> inputs) {
  input_types_.clear();
  input_pointers_.clear();
  for (const Blob& input : inputs) input_types_.push_back(Type::constant(input.tensor()));
  for (const Type& type : input_types_) input_pointers_.push_back(&type);
  output_types_.assign(node.outputs.size(), Type::any());
  Inference inference(node.args(), input_pointers_, output_types_);
  node.primitive->infer(inference);
  for (const Type& type : output_types_) {
    if (!type.is_tensor()) fail(Error::Kind::kInternal, "the type rule of {} gave no answer", node.primitive->name);
    type.shape.size();  // Refuses negative and overflowing dimensions.
  }
  return inference;
}

void Evaluator::evaluate(const Node& node, std::span<Blob> inputs, std::span<Blob> outputs) {
  if (apply_to_blobs(node, inputs, outputs)) return;
  infer(node, inputs);
  forget();
  for (Type& type : output_types_) {
    if (all_float64_ && type.dtype == DType::kFloat32) type.dtype = DType::kFloat64;
  }
  Evaluation evaluation(node.args(), inputs, output_types_, outputs);
  node.primitive->reference(evaluation);
}

}  // namespace backflow
