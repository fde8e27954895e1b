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
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include <backflow/array.h>
#include <backflow/gradient.h>
#include <backflow/nest.h>
#include <backflow/workspace.h>

namespace backflow {
struct UpdateOptions;
}

namespace backflow::detail {
struct ModuleState;
/// Without its namespaces and template arguments.
std::string class_name(const std::type_info& type);
size_t place_in_list(int64_t index, size_t size);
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
  /// Makes this module a list, and names the child by its place in that.
  void add_to_list(const AnyModule& child);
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

/// Modules of one type, named by their places, for a `forward` of your own to call. Copies share the list.
template <std::derived_from<AnyModule> Item>
class ModuleList : public AnyModule {
 public:
  ModuleList() : AnyModule("ModuleList") {}
  ModuleList(std::initializer_list<Item> items) : ModuleList() {
    for (const Item& item : items) push_back(item);
  }
  /// Of what `make(0)`, `make(1)` and so on give.
  template <std::invocable<int64_t> Make>
  ModuleList(int64_t count, const Make& make) : ModuleList() {
    for (int64_t i = 0; i < count; ++i) push_back(make(i));
  }

  void push_back(const Item& item) {
    add_to_list(item);
    items_->push_back(item);
  }

  size_t size() const { return items_->size(); }
  /// A negative index counts from the end. Throws if there is no such item.
  const Item& operator[](int64_t index) const { return (*items_)[detail::place_in_list(index, size())]; }
  auto begin() const { return items_->cbegin(); }
  auto end() const { return items_->cend(); }

 private:
  std::shared_ptr<std::vector<Item>> items_ = std::make_shared<std::vector<Item>>();
};
template <std::invocable<int64_t> Make>
ModuleList(int64_t, Make) -> ModuleList<std::invoke_result_t<Make, int64_t>>;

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

struct GELU : Module<GELU> {
  /// `by_tanh` takes the approximation that GPT-2 has.
  explicit GELU(bool by_tanh = false) : is_approximate(by_tanh) {}
  Array forward(const Array& x) const;

  const bool is_approximate;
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

/// Which keys each query sees. All that are given apply. A query that sees none has weights of zero.
struct AttentionMasks {
  bool causal = false;           ///< Query i sees the keys up to i.
  std::optional<Array> padding;  ///< Bools, [batch, keys] or [keys]: true where a key is padding, and so hidden.
  std::optional<Array> allowed;  ///< Bools that broadcast to [..., queries, keys]: true where a query may see a key.
  std::optional<Array> bias;     ///< Floats that broadcast likewise, and are added to the scores. -inf hides a key.
};

struct DotProductOptions {
  double dropout = 0;           ///< Of the weights. It applies whenever it is given, since a function has no mode.
  std::optional<double> scale;  ///< 1 / sqrt(size) by default.
};

/// softmax(scale * query keyᵀ) value, for a query [..., queries, size], a key [..., keys, size] and a value
/// [..., keys, any size]. The leading axes broadcast.
Array scaled_dot_product_attention(const Array& query, const Array& key, const Array& value,
                                   const AttentionMasks& masks = {}, const DotProductOptions& options = {});

struct MultiheadOptions {
  double dropout = 0;  ///< Of the attention weights.
  bool has_bias = true;
  bool batch_first = false;
  std::optional<int64_t> key_size;  ///< If it is not that of the queries.
  std::optional<int64_t> value_size;
};

/// On [steps, batch, size], on [batch, steps, size] if `batch_first`, or on [steps, size]. The masks `allowed` and
/// `bias` are [queries, keys], or have an axis for each of [batch, heads, queries, keys], which may be of size 1.
class MultiheadAttention : public AnyModule {
 public:
  MultiheadAttention(int64_t size, int64_t heads, const MultiheadOptions& options = {});

  /// Self-attention.
  Array operator()(const Array& x, const AttentionMasks& masks = {}) const { return (*this)(x, x, x, masks); }
  Array operator()(const Array& query, const Array& key, const Array& value, const AttentionMasks& masks = {}) const;
  /// What each head attends to, without dropout: [batch, heads, queries, keys].
  Array weights(const Array& query, const Array& key, const AttentionMasks& masks = {}) const;

 private:
  /// The query, the key and perhaps the value, each projected to [batch, heads, steps, size / heads].
  Arrays in_heads(const Arrays& inputs, const AttentionMasks& masks) const;

  int64_t size_, heads_;
  MultiheadOptions options_;
  std::vector<Parameter> in_weights_;  // One for all three inputs, or one for each.
  std::optional<Parameter> in_bias_;
  Linear out_;
};

struct TransformerOptions {
  int64_t hidden = 2048;  ///< The width of the feed-forward part.
  double dropout = 0.1;
  bool gelu = false;  ///< In place of ReLU.
  double epsilon = 1e-5;
  bool batch_first = false;
  bool norm_first = false;  ///< Normalises what goes into each part, and not the sum that comes out.
};

/// Self-attention and then a feed-forward part, each added to its input.
class TransformerEncoderLayer : public AnyModule {
 public:
  TransformerEncoderLayer(int64_t size, int64_t heads, const TransformerOptions& settings = {});
  Array operator()(const Array& x, const AttentionMasks& masks = {}) const;

  const TransformerOptions options;
  MultiheadAttention self_attn;
  Linear linear1, linear2;
  LayerNorm norm1, norm2;
  Dropout dropout;
};

struct UpdaterOptions {
  double clip_value = 0;  ///< If not 0, each element of a gradient is first brought within this of zero.
  double clip_norm = 0;   ///< If not 0, all gradients are then scaled down so that their joint norm is at most this.
  /// A factor for the rate, given how many steps are done. rate_schedule() in train.h gives those of the trainer.
  std::function<double(int64_t step)> rate_factor;
  std::vector<std::string> no_decay;  ///< Parameters without weight decay: names, globs or modules.
};

/// An optimiser of train.h with its state, for a loop of your own: `Updater update(model.parameters(), Adam{})`.
/// Copies share that state.
class Updater {
 public:
  template <class Optimizer>
  Updater(const std::vector<Parameter>& parameters, const Optimizer& optimizer)
      : Updater(parameters, optimizer, UpdaterOptions()) {}
  template <class Optimizer>
  Updater(const std::vector<Parameter>& parameters, const Optimizer& optimizer, const UpdaterOptions& options)
      : impl_(make(parameters, rule_of(optimizer), rule_without_decay(optimizer), options)) {}

  /// Takes one step for each parameter that is named, unless grad() found that the loss did not use it, as in a branch
  /// that was not taken. Not for use inside a trace.
  void operator()(const NamedArrays& gradients);

  /// Without the `rate_factor`. It starts as the optimiser's.
  double rate() const;
  void set_rate(double rate);
  /// How many steps are done.
  int64_t steps() const;

  /// All that a resumed loop needs besides the parameters: the optimiser's state, the rate, the count of steps and this
  /// thread's random state. Their names begin with "backflow/", so one file can hold them and the parameters.
  TensorMap tensors() const;
  /// Restores all those. If they are of another optimiser or of other parameters, it throws and changes nothing.
  void load(const TensorMap& values);

 private:
  struct Impl;
  /// An optimiser of any type. One of your own may have only `step`.
  struct Rule {
    std::string kind;
    std::function<Net(Net, const Gradient&)> step;
    std::function<Net(Net, const Gradient&, const UpdateOptions&)> step_with_options;
    double rate = 0;
  };

  template <class Optimizer>
  static Rule rule_of(const Optimizer& optimizer) {
    Rule rule;
    rule.kind = detail::class_name(typeid(Optimizer));
    rule.step = [optimizer](Net net, const Gradient& one) { return optimizer.apply(std::move(net), {one}); };
    if constexpr (requires(const Gradient& one, const UpdateOptions& options) {
                    optimizer.apply(Net(), {one}, options);
                    rule.rate = optimizer.rate;
                  }) {
      rule.step_with_options = [optimizer](Net net, const Gradient& one, const UpdateOptions& options) {
        return optimizer.apply(std::move(net), {one}, options);
      };
      rule.rate = optimizer.rate;
    }
    return rule;
  }
  template <class Optimizer>
  static Rule rule_without_decay(Optimizer optimizer) {
    if constexpr (requires { optimizer.weight_decay = 0; }) {
      optimizer.weight_decay = 0;
      return rule_of(optimizer);
    } else {
      return {};
    }
  }
  static std::shared_ptr<Impl> make(const std::vector<Parameter>& parameters, Rule rule, Rule without_decay,
                                    const UpdaterOptions& options);

  std::shared_ptr<Impl> impl_;
};

}  // namespace backflow::nn
