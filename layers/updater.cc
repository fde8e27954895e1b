// An optimiser's steps as a compiled net, whose workspace holds its state. There a weight has its own name, its
// gradient has "%" before that, and whether the gradient is there has "%%".
#include <backflow/nn.h>
#include <backflow/program.h>
#include <backflow/train.h>

#include <cmath>
#include <set>
#include <utility>

#include "gradient/presence.h"
#include "runtime/fail.h"
#include "runtime/no_gradient.h"
#include "runtime/reserved.h"
#include "trace/tracer.h"
#include "train/model.h"

namespace backflow::nn {
namespace {

// The stored format, which docs/training.md describes. These keep their names for ever.
constexpr int64_t kUpdaterFormat = 1;
constexpr const char* kFormatTensor = "backflow/updater/format";
constexpr const char* kKindTensor = "backflow/updater/optimizer";
constexpr const char* kStepsTensor = "backflow/updater/steps";
constexpr const char* kRateTensor = "backflow/updater/rate";
constexpr std::string_view kHasStateTensors = "backflow/updater/has_state/";  // then the weight's name

using Names = std::vector<std::string>;

double checked_rate(double rate) {
  if (!std::isfinite(static_cast<float>(rate)) || rate < 0) {
    fail("the rate must be a finite number, 0 or more, not {}", rate);
  }
  return rate;
}

const Tensor& stored(const TensorMap& values, std::string_view name) {
  const auto found = values.find(name);
  if (found == values.end()) fail("the updater's state has no {}", quote(name));
  return found->second;
}

const Tensor& stored_like(const TensorMap& values, std::string_view name, const Tensor& model) {
  const Tensor& value = stored(values, name);
  if (value.dtype() != model.dtype() || value.shape() != model.shape()) {
    fail("{} in the updater's state is {}, but must be {}", quote(name), describe(value), describe(model));
  }
  return value;
}

template <class T>
T stored_number(const TensorMap& values, std::string_view name) {
  return stored_like(values, name, Tensor::scalar(T{})).template item<T>();
}

void check_format(const TensorMap& values, const std::string& kind) {
  if (!values.contains(kFormatTensor)) fail("these tensors hold no state of an Updater");
  if (const auto format = stored_number<int64_t>(values, kFormatTensor); format != kUpdaterFormat) {
    fail("the updater's state has format {}, but this version of Backflow reads only {}", format, kUpdaterFormat);
  }
  const Tensor& letters = stored(values, kKindTensor);
  const std::string stored_kind(static_cast<const char*>(letters.bytes()), letters.byte_size());
  if (stored_kind != kind) fail("the state is of the optimiser {}, but this is {}", quote(stored_kind), quote(kind));
}

}  // namespace

struct Updater::Impl {
  void require_rate() const {
    if (!rule.step_with_options) {
      fail("the rate of {} cannot change: it needs a member `rate`, and an apply() that takes UpdateOptions",
           rule.kind);
    }
  }

  Net step_net(const Names& names) const {
    Net net;
    Names gradients;
    for (const std::string& name : names) gradients.push_back('%' + name);
    Arguments limits;
    if (options.clip_value != 0) limits.emplace_back("value", options.clip_value);
    if (options.clip_norm != 0) limits.emplace_back("norm", options.clip_norm);
    if (!limits.empty() && !names.empty()) {
      net.add("ClipGradients", gradients, gradients, std::move(limits)).domain = "backflow";
    }
    for (const std::string& name : names) {
      const Gradient gradient = gradient_if(net, "%%" + name, '%' + name, name);
      const Rule& own = no_decay.contains(name) ? without_decay : rule;
      net = feeds_rate ? own.step_with_options(std::move(net), gradient, {.rate_blob = reserved::kRate})
                       : own.step(std::move(net), gradient);
    }
    return net;
  }

  // Leaves the new weights in the workspace.
  void step(const NamedArrays& gradients, double step_rate, Workspace& workspace) {
    Names names;
    for (const auto& [name, gradient] : gradients) {
      const auto found = parameters.find(name);
      if (found == parameters.end()) fail("there is a gradient for {}, but no such parameter", quote(name));
      names.push_back(name);
      workspace.set(name, found->second.tensor());
      workspace.set('%' + name, gradient.tensor());
      workspace.set("%%" + name, Tensor::scalar(!is_no_gradient(gradient.tensor())));
    }
    if (feeds_rate) workspace.set(reserved::kRate, Tensor::scalar(step_rate));
    if (!programs.contains(names)) programs.emplace(names, compile(step_net(names), {}));
    programs.at(names).run(workspace);
  }

  TensorMap optimizer_state(const Workspace& workspace) const {
    TensorMap tensors;
    for (const std::string& name : workspace.names()) {
      if (name.starts_with('%') || name == reserved::kRate || parameters.contains(name)) continue;
      tensors.emplace(name, workspace.tensor(name));
    }
    return tensors;
  }

  // An optimiser does not say what it keeps, so a step on the side finds that out.
  TensorMap layout_of_state(const std::set<std::string>& weights) {
    NamedArrays gradients;
    for (const std::string& name : weights) {
      const Tensor weight = parameters.at(name).tensor();
      gradients.emplace(name, no_gradient(weight.dtype(), weight.shape()));
    }
    Workspace scratch;
    step(gradients, 0, scratch);
    return optimizer_state(scratch);
  }

  std::set<std::string> stored_as_having_state(const TensorMap& values) const {
    for (const auto& [name, value] : values) {
      if (!name.starts_with(kHasStateTensors)) continue;
      const std::string weight = name.substr(kHasStateTensors.size());
      if (!parameters.contains(weight)) fail("the state is for a parameter {}, but there is none", quote(weight));
    }
    std::set<std::string> weights;
    for (const auto& [weight, parameter] : parameters) {
      const std::string flag = std::string(kHasStateTensors) + weight;
      if (!values.contains(flag)) fail("the state was saved without the parameter {}", quote(weight));
      if (stored_number<bool>(values, flag)) weights.insert(weight);
    }
    return weights;
  }

  // Until then the optimiser is called as if there were no such thing, since one of the user's may read it otherwise.
  void feed_rate() {
    require_rate();
    if (!std::exchange(feeds_rate, true)) programs.clear();
  }

  std::map<std::string, Parameter> parameters;
  Rule rule, without_decay;
  std::set<std::string> no_decay;
  UpdaterOptions options;
  std::map<Names, Program> programs;  // by the parameters that they update
  bool feeds_rate = false;
  int64_t steps = 0;
  std::set<std::string> have_state;
  Workspace state;
};

std::shared_ptr<Updater::Impl> Updater::make(const std::vector<Parameter>& parameters, Rule rule, Rule without_decay,
                                             const UpdaterOptions& options) {
  for (const double limit : {options.clip_value, options.clip_norm}) {
    if (!std::isfinite(static_cast<float>(limit)) || limit < 0) {
      fail("a limit for clipping must be a finite number, 0 or more, not {}", limit);
    }
  }
  auto impl = std::make_shared<Impl>();
  impl->rule = std::move(rule);
  impl->options = options;
  if (options.rate_factor) impl->feed_rate();
  for (const Parameter& parameter : parameters) {
    const Parameter& kept = impl->parameters.emplace(parameter.name(), parameter).first->second;
    if (detail::Inside::state(kept) != detail::Inside::state(parameter)) {
      fail("two parameters are called {}", quote(parameter.name()));
    }
  }
  if (options.no_decay.empty()) return impl;
  if (!without_decay.step)
    fail("`no_decay` needs an optimiser with a member `weight_decay`, and {} has none", impl->rule.kind);
  impl->without_decay = std::move(without_decay);
  TensorMap weights;
  for (const auto& [name, parameter] : impl->parameters) weights[name] = parameter.tensor();
  impl->no_decay = parameters_named({}, weights, options.no_decay);
  return impl;
}

void Updater::operator()(const NamedArrays& gradients) {
  detail::refuse_in_trace("call an Updater");
  const auto& factor = impl_->options.rate_factor;
  impl_->step(gradients, factor ? checked_rate(rate() * factor(impl_->steps)) : impl_->rule.rate, impl_->state);
  for (const auto& [name, gradient] : gradients) {
    impl_->parameters.at(name).set(impl_->state.tensor(name));
    impl_->have_state.insert(name);
  }
  ++impl_->steps;
}

double Updater::rate() const {
  impl_->require_rate();
  return impl_->rule.rate;
}

void Updater::set_rate(double rate) {
  detail::refuse_in_trace("change the rate of an Updater");
  checked_rate(rate);
  impl_->feed_rate();
  impl_->rule.rate = rate;
}

int64_t Updater::steps() const { return impl_->steps; }

TensorMap Updater::tensors() const {
  TensorMap values = impl_->optimizer_state(impl_->state);
  const std::string& kind = impl_->rule.kind;
  values[kFormatTensor] = Tensor::scalar(kUpdaterFormat);
  values[kKindTensor] = Tensor::from({std::ssize(kind)}, std::vector<uint8_t>(kind.begin(), kind.end()));
  values[kStepsTensor] = Tensor::scalar(impl_->steps);
  values[kRateTensor] = Tensor::scalar(impl_->rule.rate);
  values[std::string(kRandomState)] = detail::random_key();
  for (const auto& [name, parameter] : impl_->parameters) {
    values[std::string(kHasStateTensors) + name] = Tensor::scalar(impl_->have_state.contains(name));
  }
  return values;
}

void Updater::load(const TensorMap& values) {
  detail::refuse_in_trace("load an Updater");
  check_format(values, impl_->rule.kind);
  const auto steps = stored_number<int64_t>(values, kStepsTensor);
  if (steps < 0) fail("the updater's state says that {} steps are done", steps);
  const double rate = checked_rate(stored_number<double>(values, kRateTensor));
  const Tensor key = stored_like(values, kRandomState, detail::random_key());
  std::set<std::string> have_state = impl_->stored_as_having_state(values);
  TensorMap state = impl_->layout_of_state(have_state);
  for (auto& [name, tensor] : state) tensor = stored_like(values, name, tensor);

  if (rate != impl_->rule.rate) set_rate(rate);
  for (const std::string& name : impl_->state.names()) impl_->state.erase(name);
  impl_->state.set(state);
  impl_->have_state = std::move(have_state);
  impl_->steps = steps;
  detail::random_key() = key;
}

}  // namespace backflow::nn
