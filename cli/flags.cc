#include "cli/flags.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>

#include "cli/messages.h"
#include "runtime/file.h"

namespace backflow::cli {
namespace {

// Paths and columns may both hold colons, so the path is the shortest start that exists.
size_t end_of_path(const std::string& word) {
  const auto exists = [&](size_t length) { return ::access(word.substr(0, length).c_str(), F_OK) == 0; };
  if (exists(word.size())) return word.size();
  for (size_t colon = word.find(':'); colon != std::string::npos; colon = word.find(':', colon + 1)) {
    if (exists(colon)) return colon;
  }
  return std::min(word.find(':'), word.size());
}

Reader losses(std::vector<Loss>& target) {
  return [&target](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == 0 || word.empty() || word.back() == '=') throw UsageError("BLOB or BLOB=SEED");
    target.emplace_back(word.substr(0, equals), equals == std::string::npos ? "" : word.substr(equals + 1));
  };
}

Reader two_shares(std::optional<std::pair<double, double>>& target) {
  return [&target](const std::string& word) {
    const auto read = [](const std::string& part, double& share) {
      return parse_number(part, share) && share >= 0 && share < 1;
    };
    const size_t comma = word.find(',');
    auto& [first, second] = target.emplace();
    if (comma == std::string::npos || !read(word.substr(0, comma), first) || !read(word.substr(comma + 1), second)) {
      throw UsageError("two numbers from 0 to below 1, such as 0.9,0.999");
    }
  };
}

// Settings that belong to whichever optimiser is chosen, and may come before it.
struct OptimizerFlags {
  void apply_to(TrainOptions& options) const {
    const auto set_common = [&](auto& chosen) {
      chosen.rate = rate.value_or(chosen.rate);
      chosen.weight_decay = weight_decay.value_or(chosen.weight_decay);
      if constexpr (requires { chosen.beta1; }) {
        if (betas) std::tie(chosen.beta1, chosen.beta2) = *betas;
      } else if (betas) {
        throw UsageError("--betas needs --optimizer adam or adamw");
      }
      if constexpr (requires { chosen.epsilon; }) {
        chosen.epsilon = epsilon.value_or(chosen.epsilon);
      } else if (epsilon) {
        throw UsageError("--epsilon needs --optimizer adam, adamw or adagrad");
      }
    };
    std::visit(set_common, options.optimizer);
    if (momentum) {
      auto* chosen = std::get_if<Momentum>(&options.optimizer);
      if (chosen == nullptr) throw UsageError("--momentum needs --optimizer momentum");
      chosen->momentum = *momentum;
    }
    options.update.clip_norm = clip_norm.value_or(0);
    options.update.clip_value = clip_value.value_or(0);
  }

  std::optional<double> rate, momentum, epsilon, weight_decay, clip_norm, clip_value;
  std::optional<std::pair<double, double>> betas;
};

void settle_criterion(Flags& flags) {
  if (!flags.criterion) {
    if (!flags.target.empty()) throw UsageError("--target needs --criterion");
    if (!flags.output.empty()) throw UsageError("--output needs --criterion. The flag for a file is --out.");
    return;
  }
  if (!flags.training.losses.empty()) throw UsageError("give --loss or --criterion, not both");
  if (flags.target.empty()) throw UsageError("--criterion needs --target");
  flags.training.losses = {"loss"};
  if (flags.criterion != Criterion::kMeanSquaredError) names(flags.training.metrics)("accuracy");
}

}  // namespace

Flags::Flags() {
  training.losses.clear();
  training.on_notice = [](const std::string& text) { say("{}\n", text); };
  training.on_warning = warn;
}

Reader feeds(std::vector<Feed>& target) {
  return [&target](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == 0 || equals >= word.size() - 1 || word.empty()) throw UsageError("BLOB=FILE");
    const std::string file = word.substr(equals + 1);
    const size_t end = end_of_path(file);
    target.push_back({word.substr(0, equals), file.substr(0, end), file.substr(std::min(end + 1, file.size()))});
  };
}

void declare_weights(Syntax& syntax, Flags& flags) {
  syntax.once("MODEL", "", "An ONNX file, or a NetDef as text or binary", text(flags.model)).is_required = true;
  syntax.once("--init", "FILE", "The parameters: a NetDef that is run once, or a .safetensors or .npz file",
              text(flags.init));
  syntax.repeated("--inputs", "FILE", "Feed every array in this .npz or .safetensors file",
                  [&flags](const std::string& word) { flags.archives.push_back(word); });
  syntax.repeated("--input", "BLOB=FILE[:COLUMNS]", "Feed a .npy or IDX array, or a table's columns",
                  feeds(flags.inputs));
  syntax.once("--encoding", "NAME", "Of the tables, as iconv names it (default: UTF-8, UTF-16 or Windows-1252)",
              text(flags.encoding));
  syntax.once("--seed", "N", "For random operators and shuffling (default: 0)",
              whole_number<uint64_t>(flags.training.seed, 0));
}

void declare_criterion(Syntax& syntax, Flags& flags) {
  syntax.once("--criterion", "NAME", "cross-entropy, bce or mse: the loss between --output and --target",
              choice(flags.criterion, {{"cross-entropy", Criterion::kCrossEntropy},
                                       {"bce", Criterion::kBinaryCrossEntropy},
                                       {"mse", Criterion::kMeanSquaredError}}));
  syntax.once("--output", "BLOB", "The model's answer (default: its only output)", text(flags.output));
  syntax.once("--target", "BLOB", "The fed blob that holds the right answer", text(flags.target));
}

void declare_model(Syntax& syntax, Flags& flags) {
  declare_weights(syntax, flags);
  syntax.repeated("--loss", "BLOB[=SEED]", "What to differentiate, seeded with ones or the blob SEED",
                  losses(flags.training.losses));
  declare_criterion(syntax, flags);
  syntax.repeated("--wrt", "NAME", "A blob, glob or scope to differentiate by (default: the float parameters)",
                  names(flags.training.wrt));
  syntax.repeated("--freeze", "NAME", "A parameter, glob or scope to leave out of --wrt", names(flags.freeze));
  syntax.afterwards.emplace_back([&flags] { settle_criterion(flags); });
}

void declare_data(Syntax& syntax, Flags& flags) {
  syntax
      .repeated("--data", "BLOB=FILE[:COLUMNS]", "An array, or a table's columns, with a row for each example",
                feeds(flags.data))
      .is_required = true;
  syntax.toggle("--per-example", "Run each row as if alone, so that it takes its own branches and trips",
                flags.training.per_example);
}

void declare_tangents(Syntax& syntax, Flags& flags) {
  syntax.repeated("--tangent", "BLOB=FED", "Forward mode: BLOB moves in the direction of the fed blob FED",
                  [&flags](const std::string& word) {
                    const size_t equals = word.find('=');
                    if (equals == 0 || word.empty() || equals >= word.size() - 1) throw UsageError("BLOB=FED");
                    flags.tangents.push_back({word.substr(0, equals), word.substr(equals + 1)});
                  });
}

void declare_fetch(Syntax& syntax, Flags& flags) {
  syntax.repeated("--fetch", "BLOB", "What to compute (default: the model's outputs)", names(flags.fetch));
}

void declare_map(Syntax& syntax, Flags& flags) {
  syntax.repeated("--map", "BLOB",
                  "This input has one more leading axis: run the model for each row of it, as if alone",
                  names(flags.map));
}

void declare_export_form(Syntax& syntax, Flags& flags) {
  syntax.toggle("--frozen", "Do not list the parameters as inputs, so that a runtime may fold and pack them",
                flags.frozen);
  std::vector<std::pair<std::string, int>> opsets;
  for (int opset = ExportOptions::kLowestOpset; opset <= ExportOptions::kHighestOpset; ++opset) {
    opsets.emplace_back(std::to_string(opset), opset);
  }
  syntax.once("--opset", "N", "ONNX's opset, from 13 to 21 (default: the lowest that serves)",
              choice(flags.opset, std::move(opsets)));
  syntax.afterwards.emplace_back([&flags] {
    if ((flags.frozen || flags.opset != 0) && file_ending(flags.out) != ".onnx") {
      throw UsageError(std::string(flags.frozen ? "--frozen" : "--opset") + " needs --out F.onnx");
    }
  });
}

void declare_json(Syntax& syntax, Flags& flags) {
  syntax.toggle("--json", "Print the result as one JSON object", flags.json);
}

void declare_recompute(Syntax& syntax, Flags& flags) {
  syntax.toggle("--recompute", "Save memory: keep some states of loops and long chains, and compute the rest again",
                flags.recompute);
}

void declare_optimizer(Syntax& syntax, Flags& flags) {
  const auto settings = std::make_shared<OptimizerFlags>();
  syntax.afterwards.emplace_back([settings, &flags] { settings->apply_to(flags.training); });
  syntax.once(
      "--optimizer", "NAME", "sgd, momentum, adagrad, adam (default) or adamw",
      choice(flags.training.optimizer,
             {{"sgd", Sgd{}}, {"momentum", Momentum{}}, {"adagrad", Adagrad{}}, {"adam", Adam{}}, {"adamw", AdamW{}}}));
  syntax.once("--lr", "X", "The learning rate (default: 0.001 for adam and adamw, else 0.01)", number(settings->rate));
  syntax.once("--momentum", "X", "For momentum (default: 0.9)", number(settings->momentum));
  syntax.once("--betas", "B1,B2", "For adam and adamw (default: 0.9,0.999)", two_shares(settings->betas));
  syntax.once("--epsilon", "X", "For adam and adamw (default: 1e-8), and adagrad (1e-10)", number(settings->epsilon));
  syntax.once("--weight-decay", "X", "Pull the weights towards zero (default: 0.01 for adamw, else 0)",
              number(settings->weight_decay));
  syntax.repeated("--no-decay", "NAME", "A parameter, glob or scope without weight decay",
                  names(flags.training.no_decay));
  syntax.once("--clip-norm", "X", "Scale the gradients down so that their joint norm is at most X",
              number(settings->clip_norm));
  syntax.once("--clip-value", "X", "Bring each element of a gradient within X of zero", number(settings->clip_value));
  syntax.repeated("--lazy", "BLOB", "Update only those rows of this table that have a gradient",
                  names(flags.training.update.lazy));
  syntax.once("--schedule", "NAME", "How the rate falls over the run: constant (default), cosine, linear or step",
              choice(flags.training.schedule, {{"constant", Schedule::kConstant},
                                               {"cosine", Schedule::kCosine},
                                               {"linear", Schedule::kLinear},
                                               {"step", Schedule::kStep}}));
  syntax.once("--warmup", "STEPS", "Raise the rate evenly over this many steps first",
              whole_number<int64_t>(flags.training.warmup, 0));
  syntax.once("--micro-batch", "N", "Save memory: run a step's batch N rows at a time, and add up their gradients",
              whole_number<int64_t>(flags.training.micro_batch, 1));
}

}  // namespace backflow::cli
