#include <backflow/train.h>

#include <cmath>
#include <set>

#include "runtime/fail.h"

namespace backflow {
namespace {

constexpr std::string_view kPrefix = "backflow/optimizer/";

// How one kind of optimiser calls its primitive: TYPE(weight, states..., gradient, rate[, step]) -> weight, states...
struct Update {
  const char* type;
  std::vector<const char*> states;
  bool counts_steps = false;
  Arguments arguments;
};

Argument at_least_zero(const char* name, double value) {
  if (!std::isfinite(static_cast<float>(value)) || value < 0) {
    fail("the optimiser's {} must be a finite number, 0 or more, not {}", name, value);
  }
  return {name, value};
}

Argument below_one(const char* name, double value) {
  if (static_cast<float>(value) >= 1) fail("the optimiser's {} must be less than 1, not {}", name, value);
  return at_least_zero(name, value);
}

Net append_updates(Net net, const std::vector<Gradient>& gradients, double rate, std::string rate_blob,
                   const Update& update) {
  const auto add = [&](const char* type, std::vector<std::string> reads, std::vector<std::string> writes,
                       Arguments arguments = {}) {
    net.add(type, std::move(reads), std::move(writes), std::move(arguments)).domain = "backflow";
  };
  const Tensor fixed_rate = Tensor::scalar(std::get<float>(at_least_zero("rate", rate).value));
  if (gradients.empty()) return net;

  // Named after the first weight, so that two optimisers in one net keep apart.
  const auto name_for = [](std::string_view role, const Gradient& gradient) {
    return fmt::format("{}{}/{}", kPrefix, role, gradient.blob);
  };
  if (rate_blob.empty()) {
    rate_blob = name_for("rate", gradients.front());
    add("Constant", {}, {rate_blob}, {{"value", fixed_rate}});
  }
  const std::string step = name_for("step", gradients.front());
  if (update.counts_steps) add("Increment", {step}, {step});

  std::set<std::string_view> updated;
  for (const Gradient& gradient : gradients) {
    if (!updated.insert(gradient.blob).second) fail("{} would be updated twice in each step", quote(gradient.blob));
    std::vector<std::string> writes{gradient.blob};
    for (const char* role : update.states) {
      const std::string& state = writes.emplace_back(name_for(role, gradient));
      add("ZerosIfUnset", {state, gradient.blob}, {state});
    }
    std::vector<std::string> reads = writes;
    reads.insert(reads.end(), {gradient.name, rate_blob});
    if (update.counts_steps) reads.push_back(step);
    add(update.type, std::move(reads), std::move(writes), update.arguments);
  }
  return net;
}

}  // namespace

Net Sgd::apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob) const {
  return append_updates(std::move(net), gradients, rate, rate_blob, {.type = "SgdUpdate"});
}

Net Momentum::apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob) const {
  const Update update{.type = "MomentumUpdate", .states = {"velocity"}, .arguments = {below_one("momentum", momentum)}};
  return append_updates(std::move(net), gradients, rate, rate_blob, update);
}

Net Adagrad::apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob) const {
  const Update update{.type = "AdagradUpdate", .states = {"sum"}, .arguments = {at_least_zero("epsilon", epsilon)}};
  return append_updates(std::move(net), gradients, rate, rate_blob, update);
}

Net Adam::apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob) const {
  return AdamW{rate, beta1, beta2, epsilon, 0}.apply(std::move(net), gradients, rate_blob);
}

Net AdamW::apply(Net net, const std::vector<Gradient>& gradients, const std::string& rate_blob) const {
  const Update update{.type = "AdamUpdate",
                      .states = {"mean", "squares"},
                      .counts_steps = true,
                      .arguments = {below_one("beta1", beta1), below_one("beta2", beta2),
                                    at_least_zero("epsilon", epsilon), at_least_zero("weight_decay", weight_decay)}};
  return append_updates(std::move(net), gradients, rate, rate_blob, update);
}

}  // namespace backflow
