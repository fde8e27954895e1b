#include "train/optimizers.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "gradient/presence.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"

namespace backflow {
namespace {

// How one kind of optimiser calls its primitive: TYPE(weight, states..., gradient, rate[, step][, present])
struct Update {
  const char* type;
  std::vector<const char*> states;
  bool counts_steps = false;
  Arguments arguments;
  double l2 = 0;
};

double at_least_zero(const char* name, double value) {
  if (!std::isfinite(static_cast<float>(value)) || value < 0) {
    fail("the optimiser's {} must be a finite number, 0 or more, not {}", name, value);
  }
  return value;
}

Argument setting(const char* name, double value) { return {name, at_least_zero(name, value)}; }

Argument below_one(const char* name, double value) {
  if (static_cast<float>(value) >= 1) fail("the optimiser's {} must be less than 1, not {}", name, value);
  return setting(name, value);
}

void check_trained_names(const std::vector<Gradient>& gradients, const std::vector<std::string>& lazy) {
  std::set<std::string> updated;
  for (const Gradient& gradient : gradients) {
    if (!updated.insert(gradient.blob).second) fail("{} would be updated twice in each step", quote(gradient.blob));
  }
  for (const std::string& name : lazy) {
    if (updated.contains(name)) continue;
    fail("{} is to be updated lazily, but is not trained.{}", quote(name),
         did_you_mean(name, std::vector(updated.begin(), updated.end())));
  }
}

Net append_updates(Net net, const std::vector<Gradient>& gradients, double rate, const UpdateOptions& options,
                   const Update& update, const Update& without_decay, const std::vector<std::string>& no_decay) {
  const auto add = [&](const char* type, std::vector<std::string> reads, std::vector<std::string> writes,
                       Arguments arguments = {}) {
    net.add(type, std::move(reads), std::move(writes), std::move(arguments)).domain = "backflow";
  };
  at_least_zero("rate", rate);
  check_trained_names(gradients, options.lazy);
  if (gradients.empty()) return net;

  // Named after the first weight, so that two optimisers in one net keep apart.
  const auto name_for = [](std::string_view role, const Gradient& gradient) {
    return fmt::format("{}{}/{}", reserved::kOptimizerState, role, gradient.blob);
  };
  std::string rate_blob = options.rate_blob;
  if (rate_blob.empty()) {
    rate_blob = name_for("rate", gradients.front());
    add("Constant", {}, {rate_blob}, {{"value", Tensor::scalar(rate)}});
  }
  // To plain SGD no gradient is the same as zeros.
  const bool moves_without_gradient = !update.states.empty() || update.l2 != 0;
  const std::vector<std::string> present =
      moves_without_gradient ? note_presence(net, gradients) : std::vector<std::string>(gradients.size());
  const auto if_present = [&](std::vector<std::string> reads, size_t i) {
    if (!present[i].empty()) reads.push_back(present[i]);
    return reads;
  };
  // The first goes last, since in stored state its count may be that of all.
  for (size_t i = gradients.size(); update.counts_steps && i-- > 0;) {
    const std::string count = name_for("step", gradients[i]);
    add("StepCount", if_present({count, name_for(update.states[0], gradients[i]), name_for("step", gradients[0])}, i),
        {count});
  }

  std::vector<std::string> names;
  names.reserve(gradients.size());
  for (const Gradient& gradient : gradients) names.push_back(gradient.name);
  Arguments limits;
  if (options.clip_value != 0) limits.emplace_back("value", at_least_zero("clip_value", options.clip_value));
  if (options.clip_norm != 0) limits.emplace_back("norm", at_least_zero("clip_norm", options.clip_norm));
  if (!limits.empty()) {
    const std::vector<std::string> unclipped = names;
    for (size_t i = 0; i < names.size(); ++i) names[i] = name_for("clipped", gradients[i]);
    add("ClipGradients", unclipped, names, std::move(limits));
  }

  for (size_t i = 0; i < gradients.size(); ++i) {
    const Gradient& gradient = gradients[i];
    std::vector<std::string> writes{gradient.blob};
    for (const char* role : update.states) {
      const std::string& state = writes.emplace_back(name_for(role, gradient));
      add("ZerosIfUnset", {state, gradient.blob}, {state});
    }
    std::vector<std::string> reads = writes;
    reads.insert(reads.end(), {names[i], rate_blob});
    if (update.counts_steps) reads.push_back(name_for("step", gradient));
    const Update& own = std::ranges::count(no_decay, gradient.blob) > 0 ? without_decay : update;
    Arguments arguments = own.arguments;
    if (own.l2 != 0) arguments.emplace_back("l2", at_least_zero("weight_decay", own.l2));
    if (std::ranges::count(options.lazy, gradient.blob) > 0) arguments.emplace_back("lazy", 1);
    add(update.type, if_present(std::move(reads), i), std::move(writes), std::move(arguments));
  }
  return net;
}

Update update_of(const Sgd& sgd) { return {.type = "SgdUpdate", .l2 = sgd.weight_decay}; }

Update update_of(const Momentum& momentum) {
  return {.type = "MomentumUpdate",
          .states = {"velocity"},
          .arguments = {below_one("momentum", momentum.momentum)},
          .l2 = momentum.weight_decay};
}

Update update_of(const Adagrad& adagrad) {
  return {.type = "AdagradUpdate",
          .states = {"sum"},
          .arguments = {setting("epsilon", adagrad.epsilon)},
          .l2 = adagrad.weight_decay};
}

Update update_of(const AdamW& adam) {
  return {.type = "AdamUpdate",
          .states = {"mean", "squares"},
          .counts_steps = true,
          .arguments = {below_one("beta1", adam.beta1), below_one("beta2", adam.beta2),
                        setting("epsilon", adam.epsilon), setting("weight_decay", adam.weight_decay)}};
}

Update update_of(const Adam& adam) {
  Update update = update_of(AdamW{adam.rate, adam.beta1, adam.beta2, adam.epsilon, 0});
  update.l2 = adam.weight_decay;
  return update;
}

}  // namespace

Net apply_optimizer(const Optimizer& optimizer, Net net, const std::vector<Gradient>& gradients,
                    const UpdateOptions& options, const std::vector<std::string>& no_decay) {
  const auto apply = [&](auto chosen) {
    const Update update = update_of(chosen);
    chosen.weight_decay = 0;
    return append_updates(std::move(net), gradients, chosen.rate, options, update, update_of(chosen), no_decay);
  };
  return std::visit(apply, optimizer);
}

Net Sgd::apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options) const {
  return apply_optimizer(*this, std::move(net), gradients, options, {});
}

Net Momentum::apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options) const {
  return apply_optimizer(*this, std::move(net), gradients, options, {});
}

Net Adagrad::apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options) const {
  return apply_optimizer(*this, std::move(net), gradients, options, {});
}

Net Adam::apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options) const {
  return apply_optimizer(*this, std::move(net), gradients, options, {});
}

Net AdamW::apply(Net net, const std::vector<Gradient>& gradients, const UpdateOptions& options) const {
  return apply_optimizer(*this, std::move(net), gradients, options, {});
}

}  // namespace backflow
