#include <backflow/io.h>

#include <csignal>

#include "cli/commands.h"
#include "cli/datasets.h"
#include "cli/job.h"
#include "cli/json.h"
#include "cli/mpi.h"
#include "cli/progress_display.h"
#include "cli/saving.h"
#include "cli/signals.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/parallel.h"
#include "train/batches.h"
#include "train/model.h"
#include "train/peers.h"

namespace backflow::cli {
namespace {

// A fault in the test data should show now, and not when the training is over.
void try_first_batch(const Job& job, const TensorMap& test, TrainOptions options) {
  options.on_warning = nullptr;
  try {
    const std::vector<int64_t> rows = rows_in_order(std::min(count_rows(test), options.batch));
    TensorMap batch;
    for (const auto& [name, tensor] : test) batch[name] = take_rows(tensor, rows);
    evaluate(job.net, job.workspace, batch, options);
  } catch (const Error& error) {
    fail("on the --test data: {}", error.what());
  }
}

void list_weights(const Job& job, const std::vector<std::string>& names) {
  int64_t count = 0;
  std::string list;
  for (const std::string& name : names) {
    const Tensor& tensor = job.workspace.tensor(name);
    count += tensor.size();
    list += fmt::format("  {} {}\n", printable(name), describe(tensor));
  }
  say("training {} weights:\n{}", count, list);
  std::vector<std::string> buffers = buffers_among(job.net, job.parameters);
  std::erase_if(buffers, [&](const std::string& name) { return std::ranges::count(names, name) > 0; });
  if (buffers.empty() || !job.flags.training.wrt.empty()) return;
  say("not training {}{}: a buffer is trained only if --wrt names it\n", printable(buffers[0]),
      buffers.size() > 1 ? fmt::format(" and {} more", buffers.size() - 1) : "");
}

JsonObject to_json(const Metrics& metrics) {
  JsonObject object;
  for (const auto& [name, value] : metrics) object.add(name, value);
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
    JsonObject object;
    object.add("steps", result.steps).add("seconds", result.seconds).add("train", to_json(result.metrics));
    if (!test.empty()) object.add("test", to_json(test));
    return object.print();
  }
  fmt::print("{} steps in {:.1f} s\n", result.steps, result.seconds);
  print_metrics("train", result.metrics, flags.training.metrics);
  if (!test.empty()) print_metrics("test", test, flags.training.metrics);
}

// Shows the progress, and lets a signal stop a run that has checkpoints.
Progress train_in_view(Job& job, const Datasets& datasets, TrainOptions options) {
  std::optional<ProgressDisplay> display;
  bool is_first = true;
  if (options.peers.rank == 0) {
    display.emplace(options.epochs);
    options.on_notice = [&](const std::string& text) { display->say(text); };
    options.on_warning = warn;
    options.on_step = [&](const Progress& progress) {
      // By now the model and the training data have shown themselves sound, and get no blame for the test data.
      if (std::exchange(is_first, false)) {
        if (!datasets.test.empty()) try_first_batch(job, datasets.test, options);
        list_weights(job, options.wrt);
      }
      display->update(progress);
    };
  }
  std::optional<StopSignals> signals;
  if (!options.checkpoints.folder.empty()) signals.emplace();
  return train(job.net, job.workspace, datasets.train, options);
}

void train_with(const Peers& peers, Flags flags) {
  if (peers.rank != 0) flags.out.clear();
  const Encodings begun_with = encodings_of_resumed_run(flags.training.checkpoints, peers);
  std::optional<Job> job;
  Datasets datasets;
  std::optional<Saver> saver;
  TrainOptions options;
  together(peers, [&] {
    if (flags.training.losses.empty()) throw UsageError("train needs --loss or --criterion");
    datasets = load_datasets(job.emplace(flags, begun_with));
    saver.emplace(*job, datasets);
    options = flags.training;
    // A checkpoint that serves as --init gives its weights, and not the state of its optimiser.
    for (const std::string& name : job->workspace.names()) {
      if (name.starts_with("backflow/optimizer/")) job->workspace.erase(name);
    }
    // With them a checkpoint serves `eval` and `predict`, as the weights from --out do.
    TensorMap encodings;
    store_encodings(job->saved_encodings, encodings);
    store_encodings(job->encodings, encodings);
    job->workspace.set(encodings);
    options.wrt = job->wrt();
  });
  options.peers = peers;
  Progress result;
  try {
    result = train_in_view(*job, datasets, options);
  } catch (const TrainingNotRecorded& error) {
    saver->save();
    fail("{}{}", error.what(), flags.out.empty() ? "" : ". The weights are in " + flags.out);
  }
  leave_peers();
  StopSignals::pass_on();
  if (peers.rank != 0) return;
  saver->save();
  const TensorMap& test = datasets.test;
  const Metrics test_metrics = test.empty() ? Metrics() : evaluate(job->net, job->workspace, test, options);
  report(flags, result, test_metrics);
}

void train_command(const Flags& flags) {
  // Whoever reads the progress may leave, as `head` does.
  std::signal(SIGPIPE, SIG_IGN);
  const Peers peers = join_peers();
  const ThreadLimit limit(flags.training.threads == 0 ? fair_share_of_cores() : 0);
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
