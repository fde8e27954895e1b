// The only file that includes CLI11, which is slow to compile.
#include "cli/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <cmath>

#include "cli/commands.h"
#include "runtime/fail.h"
#include "runtime/file.h"

namespace backflow::cli {
namespace {

// Takes the word after a flag. It throws UsageError to say what the word must be.
using Reader = std::function<void(const std::string&)>;

std::string join(const std::vector<std::string>& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) text.append(text.empty() ? "" : separator).append(word);
  return text;
}

Reader text(std::string& target) {
  return [&target](const std::string& word) {
    if (word.empty()) throw UsageError("a name");
    target = word;
  };
}

// A name that is given twice counts once.
Reader names(std::vector<std::string>& target) {
  return [&target](const std::string& word) {
    if (std::find(target.begin(), target.end(), word) == target.end()) target.push_back(word);
  };
}

template <class T>
bool parse_number(const std::string& word, T& value) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && end == word.data() + word.size();
}

template <class T>
Reader whole_number(T& target, T least) {
  return [&target, least](const std::string& word) {
    if (!parse_number(word, target) || target < least) throw UsageError(fmt::format("a whole number from {}", least));
  };
}

Reader number(std::optional<double>& target) {
  return [&target](const std::string& word) {
    if (!parse_number(word, target.emplace()) || !std::isfinite(*target) || *target < 0) {
      throw UsageError("a number, 0 or more");
    }
  };
}

template <class T>
Reader choice(T& target, std::vector<std::pair<std::string, T>> choices) {
  return [&target, choices = std::move(choices)](const std::string& word) {
    std::vector<std::string> known;
    for (const auto& [name, value] : choices) {
      if (name == word) return void(target = value);
      known.push_back(name);
    }
    throw UsageError("one of " + join(known, ", "));
  };
}

Reader feeds(std::vector<Feed>& target) {
  return [&target](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == 0 || equals >= word.size() - 1 || word.empty()) throw UsageError("BLOB=FILE");
    target.push_back({word.substr(0, equals), word.substr(equals + 1)});
  };
}

Reader losses(std::vector<Loss>& target) {
  return [&target](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == 0 || word.empty() || word.back() == '=') throw UsageError("BLOB or BLOB=SEED");
    target.emplace_back(word.substr(0, equals), equals == std::string::npos ? "" : word.substr(equals + 1));
  };
}

Reader file_ending_in(std::string& target, std::vector<std::string> endings) {
  return [&target, endings = std::move(endings)](const std::string& word) {
    if (std::find(endings.begin(), endings.end(), file_ending(word)) == endings.end()) {
      throw UsageError("a name that ends in " + join(endings, " or "));
    }
    target = word;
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

// Declares one command, with the flags that all commands take.
class Command {
 public:
  Command(CLI::App& parent, Flags& flags, const char* name, const char* summary, void (*command)(const Flags&))
      : app_(*parent.add_subcommand(name, summary)), flags_(flags) {
    app_.callback([&flags, command] { flags.command = command; });
    option("MODEL", "", "A NetDef, text or binary", text(flags.model))->required();
    option("--init", "FILE", "The parameters: a NetDef that is run once, or a .safetensors or .npz file",
           text(flags.init));
    repeated("--inputs", "FILE", "Feed every array in this .npz or .safetensors file",
             [&flags](const std::string& word) { flags.archives.push_back(word); });
    repeated("--input", "BLOB=FILE", "Feed one .npy or IDX array", feeds(flags.inputs));
    repeated("--loss", "BLOB[=SEED]", "What to differentiate, seeded with ones or the blob SEED",
             losses(flags.training.losses));
    repeated("--wrt", "BLOB", "Differentiate with respect to this (default: the float parameters)",
             names(flags.training.wrt));
    option("--seed", "N", "For random operators and shuffling (default: 0)",
           whole_number<uint64_t>(flags.training.seed, 0));
    option("--threads", "N", "Use at most N threads (default: one for each core)",
           whole_number(flags.training.threads, 1));
  }

  CLI::Option* option(const std::string& name, const std::string& value, const char* help, Reader read) {
    const auto read_all = [name, read = std::move(read)](const CLI::results_t& words) {
      for (const std::string& word : words) {
        try {
          read(word);
        } catch (const UsageError& wanted) {
          throw UsageError(fmt::format("{} takes {}, not {}", name, wanted.what(), quote(word)));
        }
      }
      return true;
    };
    return app_.add_option(name, CLI::callback_t(read_all), help)->type_name(value);
  }

  CLI::Option* repeated(const std::string& name, const std::string& value, const char* help, Reader read) {
    return option(name, value + "...", help, std::move(read))->take_all();
  }

  void toggle(const char* name, const char* help, bool& target) {
    app_.add_flag_callback(name, [&target] { target = true; }, help);
  }

  void json() { toggle("--json", "Print the result as one JSON object", flags_.json); }

  void fetch() { repeated("--fetch", "BLOB", "What to compute (default: the model's outputs)", names(flags_.fetch)); }

  void optimizer(OptimizerFlags& settings) {
    option(
        "--optimizer", "NAME", "sgd, momentum, adagrad, adam (default) or adamw",
        choice(
            flags_.training.optimizer,
            {{"sgd", Sgd{}}, {"momentum", Momentum{}}, {"adagrad", Adagrad{}}, {"adam", Adam{}}, {"adamw", AdamW{}}}));
    option("--lr", "X", "The learning rate (default: 0.001 for adam and adamw, else 0.01)", number(settings.rate));
    option("--momentum", "X", "For momentum (default: 0.9)", number(settings.momentum));
    option("--weight-decay", "X", "For adamw (default: 0.01)", number(settings.weight_decay));
    option("--schedule", "NAME", "constant (default), or cosine: the rate falls to zero over the run",
           choice(flags_.training.schedule, {{"constant", Schedule::kConstant}, {"cosine", Schedule::kCosine}}));
  }

 private:
  CLI::App& app_;
  Flags& flags_;
};

void declare_commands(CLI::App& app, Flags& flags, OptimizerFlags& optimizer) {
  Command run(app, flags, "run", "Compute a model's outputs and, with --loss, its gradients", run_command);
  run.fetch();
  run.option("--repeat", "N", "Run N times in one workspace", whole_number<int64_t>(flags.repeat, 1));
  run.toggle("--reference", "Use the slow reference interpreter", flags.reference);
  run.option("--out", "FILE", "Write the results to an .npz or .safetensors file, not a summary",
             file_ending_in(flags.out, {".npz", ".safetensors"}));

  Command grad(app, flags, "grad", "Write a model's forward and backward pass as one net", grad_command);
  grad.fetch();
  grad.option("--out", "FILE", "A .pbtxt or .pb file", file_ending_in(flags.out, {".pbtxt", ".pb"}))->required();
  grad.json();

  Command train(app, flags, "train", "Train a model on shuffled batches", train_command);
  train.repeated("--data", "BLOB=FILE", "A .npy or IDX array with a row for each example", feeds(flags.data))
      ->required();
  train.repeated("--test", "BLOB=FILE", "The same, to evaluate on at the end", feeds(flags.test));
  train.repeated("--metric", "BLOB", "Report this blob's mean beside the loss", names(flags.training.metrics));
  train.optimizer(optimizer);
  train.option("--batch", "N", "Rows in a step (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  train.option("--epochs", "N", "Passes over the data (default: 1)", whole_number<int64_t>(flags.training.epochs, 1));
  train.option("--out", "FILE", "Write all parameters: .safetensors, .npz, or an init net as .pbtxt or .pb",
               file_ending_in(flags.out, {".safetensors", ".npz", ".pbtxt", ".pb"}));
  train.json();

  Command bench(app, flags, "bench", "Time training steps or, without --loss, forward passes", bench_command);
  bench.fetch();
  bench.optimizer(optimizer);
  bench.option("--steps", "N", "How many to run (default: 100)", whole_number<int64_t>(flags.steps, 1));
  bench.json();

  Command check(app, flags, "check", "Validate a model and, with --loss, test its gradients", check_command);
  check.option("--order", "N", "Test derivatives up to this order (default: 1)", whole_number(flags.order, 1));

  CLI::App& ops = *app.add_subcommand("ops", "List the operators, or describe one");
  ops.callback([&flags] { flags.command = ops_command; });
  ops.add_option("NAME", flags.operator_type, "An operator's type");
  ops.add_option("--threads", flags.training.threads, "Has no effect here");
}

// CLI11 would complain first of what the misspelt word left missing.
void refuse_unknown_word(const CLI::App& app) {
  const std::vector<std::string> unknown = app.remaining(true);
  if (unknown.empty()) return;
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  std::vector<std::string> known;
  if (chosen.empty()) {
    for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  } else {
    for (const CLI::Option* option : std::as_const(*chosen[0]).get_options()) known.push_back(option->get_name());
  }
  throw UsageError(fmt::format("{} {}.{}",
                               chosen.empty() ? "there is no command" : chosen[0]->get_name() + " does not take",
                               quote(unknown[0]), did_you_mean(unknown[0], known)));
}

}  // namespace

std::optional<Flags> parse_flags(int argc, const char* const* argv) {
  CLI::App app("Backflow differentiates and trains nets with branches and loops, on the CPU.", "backflow");
  app.set_version_flag("--version", "backflow " BACKFLOW_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  Flags flags;
  OptimizerFlags optimizer;
  declare_commands(app, flags, optimizer);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse_unknown_word(app);
    throw UsageError(error.what());
  }
  if (flags.command == nullptr) throw UsageError("a command is needed: run, grad, train, bench, check or ops");
  optimizer.apply_to(flags.training.optimizer);
  return flags;
}

}  // namespace backflow::cli
