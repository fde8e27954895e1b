// What a primitive is made of: a type rule, a reference kernel, a fast kernel and a gradient rule.
#pragma once

#include <array>
#include <climits>
#include <functional>
#include <span>
#include <string_view>

#include "graph/args.h"
#include "graph/graph.h"
#include "graph/type.h"

namespace backflow {

namespace kernels {
struct VectorFunction;
}

inline constexpr int kMany = INT_MAX;

/// How many inputs or outputs are allowed: `2`, `{2, 3}` or `{1, kMany}`.
struct Arity {
  constexpr Arity(int exactly) : least(exactly), most(exactly) {}
  constexpr Arity(int at_least, int at_most) : least(at_least), most(at_most) {}
  constexpr bool allows(size_t count) const { return count >= size_t(least) && count <= size_t(most); }

  int least;
  int most;
};

/// What passes and export may assume of a primitive. They ask for these, and keep no lists of primitives.
enum Trait : uint16_t {
  kElementwise = 1 << 0,  ///< Each output element depends on the same, broadcast, element of each input.
  kView = 1 << 1,         ///< The output is input 0 under another shape.
  kMeasures = 1 << 2,     ///< Reads only the type and shape of its one input. Its type rule gives the value.
  kFallible = 1 << 3,     ///< Can fail on the values of inputs whose types are right.
  kTakesUnset = 1 << 4,   ///< An unset input is no error.
  kUpdate = 1 << 5,       ///< Output i is input i, changed. Its fast kernel is given both on the same memory.
  kBroadcasts = 1 << 6,   ///< Its inputs may have any shapes that broadcast together, by NumPy's rule.
  kKeepsOrder = 1 << 7,   ///< Where the output has the size and element type of input 0, it is only a reshape of that.
  kPassesOn = 1 << 8,     ///< The output is the tensor of input 0, unless a check fails.
  kAddsUp = 1 << 9,       ///< The output is the sum of the inputs that are not absent, which may be tapes.
  kPicks = 1 << 10,       ///< Each output element is one of input 0. The other inputs say which.
  kJoins = 1 << 11,       ///< Each output element is one of some input. No input's value says which.
  kIsLinear = 1 << 12,    ///< Its outputs are linear in its differentiable inputs, taken together.
  kIsBilinear = 1 << 13,  ///< Output 0 is linear in each of inputs 0 and 1, but for a bias in any differentiable third.
  kRearranges = 1 << 14,  ///< Its fast kernel moves the bits of each element of its one input, and adds only zeros.
};

/// The type rule's view of a node. With unknown dimensions or values it says what it can, and may leave an output
/// unknown. With all of them known it must give every output's shape, and refuse all that the kernels cannot take.
class Inference {
 public:
  Inference(Args arguments, std::span<const Type* const> inputs, std::span<Type> outputs)
      : args(arguments), inputs_(inputs), outputs_(outputs) {}

  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }
  const Type& input(size_t i) const { return *inputs_[i]; }
  const Shape& shape(size_t i) const { return inputs_[i]->shape; }
  DType dtype(size_t i) const { return inputs_[i]->dtype; }
  int rank(size_t i) const { return shape(i).rank(); }
  /// The value of an input, or null. Asking for one that is unknown makes the rule run again when it is known.
  const Tensor* value(size_t i) const {
    values_read_ |= uint64_t{1} << std::min<size_t>(i, 63);
    complete_ &= input(i).value.has_value();
    return input(i).value ? &*input(i).value : nullptr;
  }

  const Type& output(size_t i = 0) const { return outputs_[i]; }
  void set(Type type, size_t i = 0) { outputs_[i] = std::move(type); }
  void set(DType dtype, const Shape& shape, size_t i = 0) { outputs_[i] = Type::tensor(dtype, shape); }

  /// False if the rule asked for a value that was unknown.
  bool complete() const { return complete_; }
  bool read_value(size_t i) const { return (values_read_ >> std::min<size_t>(i, 63) & 1) != 0; }

  const Args args;

 private:
  std::span<const Type* const> inputs_;
  std::span<Type> outputs_;
  mutable uint64_t values_read_ = 0;
  mutable bool complete_ = true;
};

/// The reference kernel's view of a node whose type rule has passed.
class Evaluation {
 public:
  Evaluation(Args arguments, std::span<const Blob> inputs, std::span<const Type> types, std::span<Blob> outputs)
      : args(arguments), inputs_(inputs), types_(types), outputs_(outputs) {}

  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }
  const Tensor& input(size_t i) const { return inputs_[i].tensor(); }
  /// Of an output.
  const Shape& shape(size_t i = 0) const { return types_[i].shape; }
  DType dtype(size_t i = 0) const { return types_[i].dtype; }
  /// Stores an output, cast and reshaped to what the type rule said.
  void set(const Tensor& result, size_t i = 0) { outputs_[i] = result.cast(dtype(i)).reshaped(shape(i)); }

  const Args args;

 private:
  std::span<const Blob> inputs_;
  std::span<const Type> types_;
  std::span<Blob> outputs_;
};

/// The memory that a fast kernel works on. Outputs are allocated but not cleared.
struct Operands {
  template <class T = float>
  const T* in(size_t i) const {
    return static_cast<const T*>(inputs[i]);
  }
  template <class T = float>
  T* out(size_t i = 0) const {
    return static_cast<T*>(outputs[i]);
  }

  const void* const* inputs;
  void* const* outputs;
};

/// Made for fixed shapes. It must not allocate, and many threads may call it at once.
using Kernel = std::function<void(const Operands&)>;

/// The gradient rule's view of a node. Rules know no shapes or types: they build nodes that ask for them.
/// What they add must be linear in the incoming gradient, so that an absent gradient gives an absent result.
class Backward {
 public:
  Backward(const Node& forward, std::span<const Value> gradients, std::span<const uint8_t> wanted,
           std::span<Value> contributions)
      : node(forward), args(forward.args()), gradients_(gradients), wanted_(wanted), contributions_(contributions) {}

  size_t input_count() const { return node.inputs.size(); }
  Value input(size_t i) const { return node.inputs[i]; }
  template <size_t N>
  std::array<Value, N> inputs() const {
    std::array<Value, N> values;
    std::copy_n(node.inputs.begin(), N, values.begin());
    return values;
  }
  Value output(size_t i = 0) const { return node.outputs[i]; }
  /// The gradient of an output. Null if there is none, which only happens to nodes with several outputs.
  Value grad(size_t i = 0) const { return gradients_[i]; }

  bool wants(size_t i) const { return i < wanted_.size() && wanted_[i] != 0; }
  /// Gives the gradient of input i. A rule is called only if it wants at least one.
  void give(size_t i, Value gradient) { contributions_[i] = gradient; }

  const Node& node;
  const Args args;

 private:
  std::span<const Value> gradients_;
  std::span<const uint8_t> wanted_;
  std::span<Value> contributions_;
};

/// The operations of a result whose every element is a sum of so many products.
inline double sums_of_products(const Shape& result, int64_t terms) {
  return 2 * static_cast<double>(result.size()) * static_cast<double>(terms);
}

struct Primitive {
  bool has(Trait trait) const { return (traits & trait) != 0; }
  bool runs_on_tiles() const { return vector != nullptr || loop != nullptr; }
  bool differentiates(size_t input) const { return gradient != nullptr && input < size_t(differentiable); }

  std::string_view name;
  std::string_view doc;
  Arity inputs = 1;
  Arity outputs = 1;
  std::string_view arguments;  ///< Their names, separated by spaces.
  int traits = 0;
  int shape_input = -1;  ///< The input, if any, that only gives the shape of the result.

  void (*infer)(Inference&) = nullptr;
  /// Plain code for every element type. Absent inputs never reach it: they make all outputs absent.
  void (*reference)(Evaluation&) = nullptr;
  /// For primitives that take other blobs than tensors. It is used where `reference` cannot be, may move from its
  /// inputs, and makes `infer` responsible for every kind of type.
  void (*apply)(Args, std::span<Blob> inputs, std::span<Blob> outputs) = nullptr;
  /// Called after a complete `infer` on static types. May return an empty kernel, which leaves it to `reference`.
  Kernel (*prepare)(const Inference&) = nullptr;
  /// For profiles: the multiplications and additions of the plain formula, whatever the kernel saves. Called as
  /// `prepare`.
  double (*operations)(const Inference&) = nullptr;
  /// The input, if any, on whose memory the fast kernel can also write output 0.
  int (*reusable_input)(const Node&) = nullptr;
  /// Does the same on a tile of floats, alone or in a fused chain. It is told the element types of input 0 and of the
  /// output, and may decline them. ops/vectorized/define-inl.h makes it from a formula.
  kernels::VectorFunction (*vector)(DType from, DType to) = nullptr;
  /// The same as a plain loop, for what `vector` declines. kernels/elementwise_loops.h makes it from a formula.
  kernels::VectorFunction (*loop)(DType from, DType to) = nullptr;
  /// The numbers that either formula takes from the node's arguments.
  std::array<double, 2> (*vector_constants)(Args) = nullptr;

  int differentiable = kMany;  ///< How many leading inputs have a gradient.
  void (*gradient)(Backward&) = nullptr;

  /// The ONNX operator that does the same on the same inputs. A rule in onnx/export/ is for what that cannot say.
  std::string_view onnx;
  /// For a fused primitive: builds its outputs from simpler ones, given inputs of a known element type and rank.
  /// Export uses it where it has no rule of its own.
  std::vector<Value> (*decompose)(const Node&, const Inference&) = nullptr;

  bool (*fits_regions)(const Node&) = nullptr;
};

}  // namespace backflow
