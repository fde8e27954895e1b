// Recurrent layers and packed sequences.
#pragma once

#include "kernels/cells.h"
#include "kernels/schedule.h"
#include "ops/primitives.h"

namespace backflow {

PrimitiveTable recurrent_primitives();
extern const Primitive kRecurrent, kRecurrentGradient;

PrimitiveTable packing_primitives();
extern const Primitive kPack, kUnpack;

namespace recurrent {

/// The inputs of Recurrent. After the states may come the lengths, or for packed data the batch sizes.
enum Input : uint8_t { kX, kW, kR, kB, kStates };

/// The arguments of Recurrent and of its gradient.
struct Form {
  static Form of(Args args);
  Arguments arguments() const;

  size_t state_count() const { return cell.state_count(); }
  size_t lengths_input() const { return kStates + state_count(); }
  /// How many inputs the gradient has after those of its layer: the records, and the gradients of y and of the states.
  size_t gradient_extras() const { return 2 + state_count(); }

  /// Throws unless a layer of this form can have so many.
  void check_counts(size_t inputs, size_t outputs) const;
  /// The inputs that a gradient with so many outputs is for.
  std::span<const int64_t> checked_wanted(Args args, size_t layer_inputs, size_t outputs) const;

  kernels::Cell cell;  ///< Without its size.
  bool reverse = false;
  bool packed = false;
  bool peepholes = false;  ///< b ends with an LSTM's peephole weights, for the input, output and forget gates.
};

/// Adds a Recurrent. `lengths` may be null.
const Node& add_layer(const Form& form, Value x, Value w, Value r, Value b, ValueList states, Value lengths);

/// Plans the work on an x of this shape. Throws unless `lengths`, if any, fits it and the batch.
void plan(kernels::Schedule& schedule, const Form& form, const Shape& x, int64_t batch,
          std::optional<std::span<const int64_t>> lengths);

void reference(Evaluation& node);
void reference_gradient(Evaluation& node);

/// The `count` tensors along the first axis of x.
std::vector<Value> unstack(Value x, size_t count);
/// The parts along a new axis.
Value stack(ValueList parts, int64_t axis);
/// A bool matrix [steps, batch]: whether a step lies within its sequence. `steps` is a vector of one number.
Value within(Value lengths, Value steps);
/// x [steps, batch, ...], with `filler` past the end of each sequence.
Value fill_padding(Value x, Value lengths, double filler);

}  // namespace recurrent
}  // namespace backflow
