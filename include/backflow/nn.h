// Layers. Their parameters have PyTorch's names, shapes and initial distributions, and are drawn from this thread's
// random sequence.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <typeinfo>
#include <utility>
#include <vector>

#include <backflow/array.h>
#include <backflow/gradient.h>
#include <backflow/nest.h>
#include <backflow/workspace.h>

namespace backflow::detail {
struct ModuleState;
/// Without its namespaces and template arguments.
std::string class_name(const std::type_info& type);
}  // namespace backflow::detail

namespace backflow::nn {

/// What all modules have. Each of these functions also reaches the modules inside. Copies share parameters and mode.
class AnyModule {
 public:
  /// Those that are not trained too, such as running means.
  std::vector<Parameter> parameters() const;
  /// The parameters' values by name, as save_tensors() takes them.
  TensorMap tensors() const;
  /// Sets every parameter. If one is missing, or has another type or shape, it throws and changes nothing.
  void load(const TensorMap& values) const;
  /// Sets those that the workspace holds, as after train().
  void load(const Workspace& workspace) const;
  /// Converts the float parameters.
  void set_dtype(DType dtype) const;

  /// A module starts in training mode.
  bool is_training() const;
  void set_training(bool training) const;

 protected:
  explicit AnyModule(std::string type);

  /// Gives a module or a parameter its name in this one.
  template <std::derived_from<AnyModule> Child>
  Child add(std::string name, Child child) {
    adopt(std::move(name), child);
    return child;
  }
  Parameter add(std::string name, const Array& value, bool trained = true);
  /// "Conv2d[0]"
  NameScope open_scope() const;

 private:
  void adopt(std::string name, const AnyModule& child);

  std::shared_ptr<detail::ModuleState> state_;
};

/// `struct Net : Module<Net>` defines a const `forward`. A call runs that inside the module's scope.
template <class Self>
class Module : public AnyModule {
 public:
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): `Net{}` calls it from outside the class.
  Module() : AnyModule(detail::class_name(typeid(Self))) {}

  template <class... Args>
  auto operator()(const Args&... arguments) const {
    const NameScope scope = open_scope();
    return static_cast<const Self&>(*this).forward(arguments...);
  }
};

/// Calls its steps in turn: `Sequential{Linear(4, 8), ReLU(), Linear(8, 2)}`. They are named by their places.
class Sequential : public Module<Sequential> {
 public:
  /// A module, or any other function from an array to an array.
  struct Step {
    template <std::invocable<Array> F>
    Step(const F& step) : function(step) {
      if constexpr (std::derived_from<F, AnyModule>) module = step;
    }

    std::function<Array(const Array&)> function;
    std::optional<AnyModule> module;
  };

  Sequential(std::initializer_list<Step> steps);
  Array forward(const Array& x) const;

 private:
  std::vector<Step> steps_;
};

/// Along the last axis.
struct Linear : Module<Linear> {
  Linear(int64_t inputs, int64_t outputs, bool has_bias = true);
  Array forward(const Array& x) const;

  Parameter weight;
  std::optional<Parameter> bias;
};

struct ConvOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
  bool has_bias = true;
};

/// On [batch, channels, height, width].
struct Conv2d : Module<Conv2d> {
  Conv2d(int64_t inputs, int64_t outputs, int64_t kernel, const ConvOptions& settings = {});
  Array forward(const Array& x) const;

  const ConvOptions options;
  Parameter weight;
  std::optional<Parameter> bias;
};

struct MaxPool2d : Module<MaxPool2d> {
  /// The stride is the kernel's size by default.
  explicit MaxPool2d(int64_t size, std::optional<int64_t> step = {}, int64_t pad = 0)
      : kernel(size), stride(step.value_or(size)), padding(pad) {}
  Array forward(const Array& x) const;

  const int64_t kernel, stride, padding;
};

struct ReLU : Module<ReLU> {
  Array forward(const Array& x) const { return relu(x); }
};

/// Makes one axis of all but the first.
struct Flatten : Module<Flatten> {
  Array forward(const Array& x) const;
};

struct Dropout : Module<Dropout> {
  explicit Dropout(double share = 0.5);
  Array forward(const Array& x) const;

  const double ratio;
};

/// On [batch, channels, ...]. In training it uses the batch's moments, and moves the running ones towards them.
struct BatchNorm : Module<BatchNorm> {
  explicit BatchNorm(int64_t channels, double added = 1e-5, double rate = 0.1);
  Array forward(const Array& x) const;

  const double epsilon, momentum;
  Parameter weight, bias, running_mean, running_var;
};

/// Along the last axis.
struct LayerNorm : Module<LayerNorm> {
  explicit LayerNorm(int64_t size, double added = 1e-5);
  Array forward(const Array& x) const;

  const double epsilon;
  Parameter weight, bias;
};

struct Embedding : Module<Embedding> {
  Embedding(int64_t count, int64_t size);
  Array forward(const Array& indices) const;

  Parameter weight;
};

/// Sequences without their padding: the first step of each, then the second of those that have one, and so on.
struct Packed {
  auto fields() { return std::tie(data, batch_sizes, order); }

  Array data;
  Array batch_sizes;  ///< How many sequences have each step.
  Array order;        ///< Their places in the batch, the longest first.
};

/// From [steps, batch, ...], or [batch, steps, ...]. The lengths may come in any order.
Packed pack_padded(const Array& padded, const Array& lengths, bool batch_first = false);
/// Pads with zeros, to the longest sequence.
Array pad_packed(const Packed& packed, bool batch_first = false);

struct RecurrentOptions {
  int64_t layers = 1;
  bool bidirectional = false;
  bool batch_first = false;
  bool has_bias = true;
  double dropout = 0;  ///< Between the layers.
  bool relu = false;   ///< In place of tanh. Only for Elman.
};

/// Gives the outputs and the last state. A state is {h}, or {h, c} for an LSTM, each [layers * directions, batch,
/// hidden]. It starts as zeros by default.
class Recurrent : public AnyModule {
 public:
  std::pair<Array, Arrays> operator()(const Array& x, const Arrays& state = {}) const;
  std::pair<Packed, Arrays> operator()(const Packed& x, const Arrays& state = {}) const;

 protected:
  Recurrent(const char* type, int64_t gates, int64_t inputs, int64_t hidden, const RecurrentOptions& options);

 private:
  std::pair<Array, Arrays> run(const Array& x, const Arrays& state, const Arrays& packing) const;

  const char* type_;
  size_t state_count_;
  RecurrentOptions options_;
};

struct Elman : Recurrent {
  Elman(int64_t inputs, int64_t hidden, const RecurrentOptions& options = {})
      : Recurrent("Elman", 1, inputs, hidden, options) {}
};
struct GRU : Recurrent {
  GRU(int64_t inputs, int64_t hidden, const RecurrentOptions& options = {})
      : Recurrent("GRU", 3, inputs, hidden, options) {}
};
struct LSTM : Recurrent {
  LSTM(int64_t inputs, int64_t hidden, const RecurrentOptions& options = {})
      : Recurrent("LSTM", 4, inputs, hidden, options) {}
};

/// An optimiser of train.h with its state, for a loop of your own: `Updater update(model.parameters(), Adam{})`.
class Updater {
 public:
  template <class Optimizer>
  Updater(const std::vector<Parameter>& parameters, const Optimizer& optimizer)
      : impl_(make(parameters,
                   [optimizer](Net net, const Gradient& one) { return optimizer.apply(std::move(net), {one}); })) {}

  /// Takes one step for each parameter that is named, unless grad() found that the loss did not use it, as in a branch
  /// that was not taken. Not for use inside a trace.
  void operator()(const NamedArrays& gradients);

 private:
  struct Impl;
  static std::shared_ptr<Impl> make(const std::vector<Parameter>& parameters,
                                    std::function<Net(Net, const Gradient&)> step);

  std::shared_ptr<Impl> impl_;
};

}  // namespace backflow::nn
