#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "cli/commands.h"
#include "cli/launcher.h"
#include "cli/loading.h"
#include "cli/messages.h"
#include "cli/mpi.h"
#include "cli/progress_display.h"
#include "cli/report.h"
#include "cli/signals.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/parallel.h"
#include "train/peers.h"

namespace backflow::cli {
namespace {

Json metrics_as_json(const Metrics& metrics) {
  Json object;
  for (const auto& [name, value] : metrics) object[json_name(name)] = value;
  return object;
}

// The loss, then the metrics in the user's order.
void print_metrics(std::string_view label, const Metrics& metrics, const std::vector<std::string>& order) {
  fmt::print("{} loss: {:.4f}\n", label, metrics.at("loss"));
  for (const std::string& name : order) {
    if (name != "loss") fmt::print("{} {}: {:.4f}\n", label, printable(name), metrics.at(name));
  }
}

void report(const Flags& flags, const Progress& result, const Metrics& test) {
  if (flags.json) {
    Json object{{"steps", result.steps}, {"seconds", result.seconds}, {"train", metrics_as_json(result.metrics)}};
    if (!test.empty()) object["test"] = metrics_as_json(test);
    return print_report(object);
  }
  fmt::print("{} steps in {:.1f} s\n", result.steps, result.seconds);
  print_metrics("train", result.metrics, flags.training.metrics);
  if (!test.empty()) print_metrics("test", test, flags.training.metrics);
}

// Tries folders that are likely to be on other disks. Returns the end of a message.
std::string rescue(const LoadedModel& model, const std::filesystem::path& out) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path folders[] = {out.parent_path(), "", fs::temp_directory_path(ignored), "/var/tmp", "/dev/shm"};
  std::string last_fault;
  for (const fs::path& folder : folders) {
    fs::path path;
    for (int number = ::getpid(); path.empty() || fs::exists(fs::symlink_status(path, ignored)); ++number) {
      path = folder / fmt::format("rescued-weights-{}.safetensors", number);
    }
    try {
      model.save(path);
      return fmt::format("The weights are kept in {}, which --init reads.", path.string());
    } catch (const Error& error) {
      last_fault = error.what();
    }
  }
  return fmt::format("Nor could the weights be kept anywhere else: {}", last_fault);
}

void save_result(const Flags& flags, const LoadedModel& model) {
  if (flags.out.empty()) return;
  try {
    model.save(flags.out, flags.for_inference);
  } catch (const std::exception& error) {
    fail("{}. {}", error.what(), rescue(model, flags.out));
  }
}

// Finds every fault that can be found before the training, so that none costs its result.
LoadedModel::Data prepare(const Flags& flags, LoadedModel& model) {
  require_weights(flags, model);
  LoadedModel::Data data = load_data(flags, model);
  if (file_ending(flags.out) != ".onnx") return data;  // The other formats hold any weights.
  if (flags.standardize) {
    warn("the graph will expect standardised inputs. For other runtimes, the statistics are in the model's metadata.");
  }
  model.check_save(flags.out, flags.for_inference);
  return data;
}

// Lets a signal stop a run that has checkpoints.
Progress train_until_stopped(const Flags& flags, LoadedModel& model, const LoadedModel::Data& data) {
  std::optional<StopSignals> signals;
  if (!flags.training.checkpoints.folder.empty()) signals.emplace();
  return model.train(data);
}

void train_with(const Peers& peers, Flags flags) {
  ProgressDisplay display(flags.training.epochs);
  flags.training.peers = peers;
  Metrics last_test;
  if (peers.rank == 0) {
    if (!flags.training.logs.empty()) {
      flags.training.on_test = [&](const Progress& progress, const Metrics& metrics) {
        display.show_test(progress, metrics);
        if (progress.step == progress.steps) last_test = metrics;
      };
    }
    flags.training.on_notice = [&](const std::string& text) { display.say(text); };
    flags.training.on_step = [&](const Progress& progress) { display.update(progress); };
  } else {
    flags.out.clear();
  }
  together(peers, [&] {
    if (flags.training.losses.empty()) throw UsageError("train needs --loss or --criterion");
    check_before_loading(flags);
  });
  std::optional<LoadedModel> model;
  LoadedModel::Data data;
  together(peers, [&] { data = prepare(flags, model.emplace(flags.model, flags)); });
  Progress result;
  try {
    result = train_until_stopped(flags, *model, data);
  } catch (const TrainingNotRecorded& error) {
    save_result(flags, *model);
    fail("{}{}", error.what(), flags.out.empty() ? "" : ". The weights are in " + flags.out);
  }
  display.wipe_bar();
  leave_peers();
  StopSignals::pass_on();
  if (peers.rank != 0) return;
  save_result(flags, *model);
  if (last_test.empty() && !data.test.empty()) last_test = std::move(*model).evaluate(data.test);
  report(flags, result, last_test);
}

void train_command(const Flags& flags) {
  // Whoever reads the progress may leave, as `head` does.
  std::signal(SIGPIPE, SIG_IGN);
  const Peers peers = join_peers();
  const ThreadLimit limit(flags.training.threads == 0 ? fair_share_of_cores(find_launch().processes_here) : 0);
  try {
    train_with(peers, flags);
  } catch (const PeerError&) {
    if (peers.rank != 0) end_after_first_peer();
    throw;
  } catch (const Cancelled&) {
    if (peers.rank != 0) end_after_first_peer();
    StopSignals::pass_on();
    throw;
  }
}

void declare_datasets(Syntax& syntax, Flags& flags) {
  declare_data(syntax, flags);
  syntax.repeated("--test", "BLOB=FILE[:COLUMNS]",
                  "The same, to evaluate on at the end, and after each epoch for --log", feeds(flags.test));
  syntax.once("--holdout", "FRACTION", "In place of --test: keep this share of the rows, chosen by the seed",
              [&flags](const std::string& word) {
                if (!parse_number(word, flags.holdout) || !(flags.holdout > 0 && flags.holdout < 1)) {
                  throw UsageError("a number between 0 and 1");
                }
              });
  syntax.toggle("--standardize", "Scale a table's features by the mean and deviation of the training rows",
                flags.standardize);
  syntax.once("--missing", "mean", "Fill gaps in a table's features with the mean of the training rows",
              choice(flags.missing, {{"mean", Missing::kMean}}));
  syntax.once("--out", "FILE", "Write all parameters (.safetensors, .npz, .pbtxt, .pb) or the trained model (.onnx)",
              file_ending_in(flags.out, {".safetensors", ".npz", ".pbtxt", ".pb", ".onnx"}));
  syntax.afterwards.emplace_back([&flags] {
    if (flags.holdout > 0 && !flags.test.empty()) throw UsageError("give --holdout or --test, not both");
  });
}

void declare_files(Syntax& syntax, TrainOptions& options) {
  Checkpoints& checkpoints = options.checkpoints;
  syntax.once("--checkpoint", "DIR", "Keep the last two checkpoints in this folder", text(checkpoints.folder));
  syntax.once("--checkpoint-every", "STEPS", "How often to write one (default: once a minute)",
              whole_number<int64_t>(checkpoints.every, 1));
  syntax.toggle("--resume", "Carry on from the newest checkpoint, if there is one", checkpoints.resume);
  syntax.repeated(
      "--log", "FILE", "Write the metrics over time: a table as .csv, or curves as .svg",
      [&options](const std::string& word) { file_ending_in(options.logs.emplace_back(), {".csv", ".svg"})(word); });
  syntax.once("--log-every", "STEPS", "Steps for each entry (default: so that there are at most 1000)",
              whole_number<int64_t>(options.log_every, 1));
  syntax.afterwards.emplace_back([&options, &checkpoints] {
    if (options.logs.empty() && options.log_every > 0) throw UsageError("--log-every needs --log");
    if (!checkpoints.folder.empty()) return;
    if (checkpoints.resume) throw UsageError("--resume needs --checkpoint");
    if (checkpoints.every > 0) throw UsageError("--checkpoint-every needs --checkpoint");
  });
}

void declare_train(Syntax& syntax, Flags& flags) {
  declare_model(syntax, flags);
  declare_datasets(syntax, flags);

  syntax.repeated("--metric", "BLOB", "Report this blob's mean beside the loss", names(flags.training.metrics));
  declare_optimizer(syntax, flags);
  declare_recompute(syntax, flags);
  syntax.once("--batch", "N", "Rows in a step (default: 64)", whole_number<int64_t>(flags.training.batch, 1));
  syntax.once("--epochs", "N", "Passes over the data (default: 1)", whole_number<int64_t>(flags.training.epochs, 1));
  syntax.repeated("--untie", "NAME", "Give each alias of this initializer a weight of its own", names(flags.untie));
  syntax.toggle("--for-inference", "Write the .onnx file with dropout off and stored statistics", flags.for_inference);
  syntax.afterwards.emplace_back([&flags] {
    if (flags.for_inference && file_ending(flags.out) != ".onnx")
      throw UsageError("--for-inference needs --out FILE.onnx");
  });
  declare_files(syntax, flags.training);
  declare_json(syntax, flags);
}

}  // namespace

constinit const Command kTrainCommand{"train", "Train a model on shuffled batches", declare_train, train_command};

}  // namespace backflow::cli
