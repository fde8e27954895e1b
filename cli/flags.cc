#include "cli/flags.h"

#include <memory>

namespace backflow::cli {
namespace {

Reader losses(std::vector<Loss>& target) {
  return [&target](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == 0 || word.empty() || word.back() == '=') throw UsageError("BLOB or BLOB=SEED");
    target.emplace_back(word.substr(0, equals), equals == std::string::npos ? "" : word.substr(equals + 1));
  };
}

// Settings that belong to whichever optimiser is chosen, and may come before it.
struct OptimizerFlags {
  void apply_to(Optimizer& optimizer) const {
    if (rate) std::visit([&](auto& chosen) { chosen.rate = *rate; }, optimizer);
    if (momentum) {
      if (!std::holds_alternative<Momentum>(optimizer)) throw UsageError("--momentum needs --optimizer momentum");
      std::get<Momentum>(optimizer).momentum = *momentum;
    }
    if (weight_decay) {
      if (!std::holds_alternative<AdamW>(optimizer)) throw UsageError("--weight-decay needs --optimizer adamw");
      std::get<AdamW>(optimizer).weight_decay = *weight_decay;
    }
  }

  std::optional<double> rate;
  std::optional<double> momentum;
  std::optional<double> weight_decay;
};

}  // namespace

Reader feeds(std::vector<Feed>& target) {
  return [&target](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == 0 || equals >= word.size() - 1 || word.empty()) throw UsageError("BLOB=FILE");
    target.push_back({word.substr(0, equals), word.substr(equals + 1)});
  };
}

void declare_model(Syntax& syntax, Flags& flags) {
  syntax.once("MODEL", "", "A NetDef, text or binary", text(flags.model)).is_required = true;
  syntax.once("--init", "FILE", "The parameters: a NetDef that is run once, or a .safetensors or .npz file",
              text(flags.init));
  syntax.repeated("--inputs", "FILE", "Feed every array in this .npz or .safetensors file",
                  [&flags](const std::string& word) { flags.archives.push_back(word); });
  syntax.repeated("--input", "BLOB=FILE", "Feed one .npy or IDX array", feeds(flags.inputs));
  syntax.repeated("--loss", "BLOB[=SEED]", "What to differentiate, seeded with ones or the blob SEED",
                  losses(flags.training.losses));
  syntax.repeated("--wrt", "BLOB", "Differentiate with respect to this (default: the float parameters)",
                  names(flags.training.wrt));
  syntax.once("--seed", "N", "For random operators and shuffling (default: 0)",
              whole_number<uint64_t>(flags.training.seed, 0));
}

void declare_fetch(Syntax& syntax, Flags& flags) {
  syntax.repeated("--fetch", "BLOB", "What to compute (default: the model's outputs)", names(flags.fetch));
}

void declare_json(Syntax& syntax, Flags& flags) {
  syntax.toggle("--json", "Print the result as one JSON object", flags.json);
}

void declare_per_example(Syntax& syntax, Flags& flags) {
  syntax.toggle("--per-example", "Run rows one at a time, so that each takes its own branches and trips",
                flags.training.per_example);
}

void declare_optimizer(Syntax& syntax, Flags& flags) {
  const auto settings = std::make_shared<OptimizerFlags>();
  syntax.afterwards.emplace_back([settings, &flags] { settings->apply_to(flags.training.optimizer); });
  syntax.once(
      "--optimizer", "NAME", "sgd, momentum, adagrad, adam (default) or adamw",
      choice(flags.training.optimizer,
             {{"sgd", Sgd{}}, {"momentum", Momentum{}}, {"adagrad", Adagrad{}}, {"adam", Adam{}}, {"adamw", AdamW{}}}));
  syntax.once("--lr", "X", "The learning rate (default: 0.001 for adam and adamw, else 0.01)", number(settings->rate));
  syntax.once("--momentum", "X", "For momentum (default: 0.9)", number(settings->momentum));
  syntax.once("--weight-decay", "X", "For adamw (default: 0.01)", number(settings->weight_decay));
  syntax.once("--schedule", "NAME", "constant (default), or cosine: the rate falls to zero over the run",
              choice(flags.training.schedule, {{"constant", Schedule::kConstant}, {"cosine", Schedule::kCosine}}));
}

}  // namespace backflow::cli
