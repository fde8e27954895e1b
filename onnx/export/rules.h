// How each primitive is said in ONNX's standard operators.
#pragma once

#include <span>

#include "graph/primitive.h"
#include "onnx/export/wires.h"

namespace backflow::onnx_export {

/// A rule's view of a node. Its inputs are all present, and of a known element type and rank. Any dimension may be
/// unknown. A rule that cannot serve the node throws, with the reason.
class Translation {
 public:
  Translation(Builder& builder, const Node& source, Wires inputs, std::vector<const Type*> input_types,
              std::vector<const Type*> output_types)
      : build(builder),
        node(source),
        args(source.args()),
        outputs(output_types.size()),
        inputs_(std::move(inputs)),
        input_types_(std::move(input_types)),
        output_types_(std::move(output_types)) {}

  const Wires& inputs() const { return inputs_; }
  size_t input_count() const { return inputs_.size(); }
  Wire input(size_t i) const { return inputs_[i]; }
  const Shape& shape(size_t i) const { return input_types_[i]->shape; }
  DType dtype(size_t i) const { return input_types_[i]->dtype; }
  int rank(size_t i) const { return shape(i).rank(); }
  /// The value of an input if it is certain, or null.
  const Tensor* value(size_t i) const { return input_types_[i]->value ? &*input_types_[i]->value : nullptr; }

  /// An input that holds a shape, axes or bounds, as an int64 vector.
  Wire list(size_t i) const;
  /// An input of one element, as a scalar.
  Wire single(size_t i) const;
  /// The argument "axis", counted from the front of that rank.
  int axis(int rank, std::optional<int64_t> fallback = {}) const;

  size_t output_count() const { return outputs.size(); }
  const Type& output(size_t i = 0) const { return *output_types_[i]; }
  void set(Wire wire, size_t i = 0) { outputs[i] = wire; }

  Builder& build;
  const Node& node;
  const Args args;
  Wires outputs;

 private:
  Wires inputs_;
  std::vector<const Type*> input_types_;
  std::vector<const Type*> output_types_;
};

using Rule = void (*)(Translation&);

struct RuleRow {
  const Primitive& primitive;
  Rule rule;
};

using RuleTable = std::span<const RuleRow>;

/// From the tables or else from the primitive's definition. Null if there is none: export then tries
/// Primitive::decompose.
Rule find_rule(const Primitive& primitive);

// One table for each file. rules.cc lists them.
RuleTable elementwise_rules();
RuleTable function_rules();
RuleTable layout_rules();
RuleTable reduction_rules();
RuleTable layer_rules();
RuleTable resize_rules();
RuleTable window_rules();
RuleTable state_rules();
RuleTable recurrent_rules();

/// A key for random operators that is new on each run.
Wire fresh_random_key(Builder& build);

}  // namespace backflow::onnx_export
