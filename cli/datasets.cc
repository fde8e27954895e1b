#include "cli/datasets.h"

#include "controlflow/dataflow.h"
#include "runtime/encodings_blob.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "train/checkpoint.h"
#include "train/dependence.h"
#include "train/model.h"
#include "train/peers.h"

namespace backflow::cli {
namespace {

bool feeds_blob(const std::vector<Feed>& feeds, const std::string& blob) {
  return std::ranges::find(feeds, blob, &Feed::blob) != feeds.end();
}

void check_blobs(const Job& job) {
  const Flags& flags = job.flags;
  std::vector<std::string> blobs;
  for (const Feed& feed : flags.data) {
    if (std::ranges::find(blobs, feed.blob) != blobs.end()) throw UsageError(quote(feed.blob) + " has --data twice");
    if (!flags.test.empty() && !feeds_blob(flags.test, feed.blob)) {
      throw UsageError(quote(feed.blob) + " has --data but no --test");
    }
    blobs.push_back(feed.blob);
  }
  require_read(job.net, blobs, flags.training.losses);
  if (flags.criterion && !feeds_blob(flags.data, flags.target) && !job.workspace.has(flags.target)) {
    fail("nothing feeds the target {}. Add --data {}=FILE.", quote(flags.target), printable(flags.target));
  }
}

// Leaves the training rows in `sources`, and returns the others.
std::vector<Source> hold_out(std::vector<Source>& sources, const Flags& flags) {
  const Source& first = sources[0];
  for (const Source& source : sources) {
    if (source.rows() != first.rows()) {
      fail("the data {} has {} rows, but {} has {}", quote(source.blob), source.rows(), quote(first.blob),
           first.rows());
    }
  }
  const RowSplit split = split_rows(first.rows(), flags.holdout, flags.training.seed);
  std::vector<Source> held;
  held.reserve(sources.size());
  for (Source& source : sources) {
    held.push_back(source.take(split.test));
    source = source.take(split.train);
  }
  return held;
}

// A target stays as it is, so that losses and predictions keep its units, and no answer is made up.
EncodingOptions preparation_of(const Job& job, const Source& source) {
  const Flags& flags = job.flags;
  const bool is_asked = flags.standardize || flags.missing != Missing::kRefuse;
  if (!is_asked || source.table() == nullptr || source.blob == flags.target) return {};
  std::vector<std::string> losses;
  losses.reserve(flags.training.losses.size());
  for (const Loss& loss : flags.training.losses) losses.push_back(loss.blob);
  if (!flags.criterion && !is_feature(source.blob, job.net, job.wrt(), losses)) return {};
  return {.standardize = flags.standardize, .missing = flags.missing};
}

// The --data whose encodings have these statistics.
std::vector<std::string> blobs_with(const Job& job, std::vector<double> Encoding::* statistics) {
  std::vector<std::string> blobs;
  for (const Feed& feed : job.flags.data) {
    const auto found = job.encodings.find(feed.blob);
    if (found != job.encodings.end() && !(found->second.*statistics).empty()) blobs.push_back(printable(feed.blob));
  }
  return blobs;
}

void report_filling(const Job& job) {
  const std::vector<std::string> blobs = blobs_with(job, &Encoding::fill);
  if (blobs.empty()) fail("--missing has nothing to work on. It takes a table's features, other than integers.");
  say("filling gaps in {} with means\n", join(blobs, ", "));
}

void report_standardizing(const Job& job) {
  const std::vector<std::string> blobs = blobs_with(job, &Encoding::mean);
  if (blobs.empty()) {
    fail(
        "--standardize has nothing to work on. It takes a table's columns of numbers, other than targets, integers and "
        "those that the weights were already trained on unscaled.");
  }
  say("standardising {}\n", join(blobs, ", "));
  if (file_ending(job.flags.out) == ".onnx") {
    warn("the graph will expect standardised inputs. For other runtimes, the statistics are in the model's metadata.");
  }
}

void warn_of_target_among_features(const Job& job, const std::vector<Source>& sources) {
  const auto target = std::ranges::find(sources, job.flags.target, &Source::blob);
  if (target == sources.end() || target->table() == nullptr) return;
  for (const Source& source : sources) {
    if (source.blob == target->blob || source.path != target->path) continue;
    const std::vector<std::string>& features = job.encodings.at(source.blob).columns;
    const auto shared = std::ranges::find_first_of(features, job.encodings.at(target->blob).columns);
    if (shared != features.end()) {
      warn(fmt::format("the column {} is in the target and also in {}, so the model can simply copy it", quote(*shared),
                       quote(source.blob)));
    }
  }
}

}  // namespace

void declare_data(Syntax& syntax, Flags& flags) {
  syntax
      .repeated("--data", "BLOB=FILE[:COLUMNS]", "An array, or a table's columns, with a row for each example",
                feeds(flags.data))
      .is_required = true;
  declare_per_example(syntax, flags);
}

void declare_datasets(Syntax& syntax, Flags& flags) {
  declare_data(syntax, flags);
  syntax.repeated("--test", "BLOB=FILE[:COLUMNS]", "The same, to evaluate on at the end", feeds(flags.test));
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

Datasets load_datasets(Job& job) {
  const Flags& flags = job.flags;
  check_blobs(job);
  for (const Feed& feed : flags.data) {
    // Caffe2's init nets often hold a placeholder for the data.
    job.parameters.erase(feed.blob);
    job.workspace.erase(feed.blob);
  }
  std::vector<Source> sources = open_feeds(flags.data);
  const std::vector<Source> test = flags.holdout > 0 ? hold_out(sources, flags) : open_feeds(flags.test);
  Datasets datasets;
  for (const Source& source : sources) datasets.train[source.blob] = job.read(source, preparation_of(job, source));
  // What is saved describes the training rows, and no blob of an earlier task.
  const std::vector<std::string> inputs = free_inputs(job.net);
  std::erase_if(job.encodings, [&](const auto& named) { return std::ranges::count(inputs, named.first) == 0; });
  const Encodings of_training = job.encodings;
  for (const Source& source : test) {
    try {
      datasets.test[source.blob] = job.read(source);
    } catch (const Error& error) {
      fail("in the {} rows: {}", flags.holdout > 0 ? "held-out" : "--test", error.what());
    }
  }
  job.encodings = of_training;
  if (flags.missing != Missing::kRefuse) report_filling(job);
  if (flags.standardize) report_standardizing(job);
  warn_of_target_among_features(job, sources);
  return datasets;
}

Encodings encodings_of_resumed_run(const Checkpoints& checkpoints, const Peers& peers) {
  if (!checkpoints.resume) return {};
  TensorMap stored;
  together(peers, [&] {
    if (peers.rank != 0) return;
    // The trainer will warn of any that is damaged.
    std::optional<Checkpoint> newest = CheckpointFolder(checkpoints.folder).newest([](const std::string&) {});
    if (newest) stored.insert(newest->tensors.extract(std::string(kEncodingsBlob)));
  });
  return stored_encodings(peers.count > 1 ? from_first(peers, stored) : stored);
}

void warn_of_unsaved_classes(const Job& job) {
  for (const auto& [blob, encoding] : job.encodings) {
    if (encoding.classes.empty() || job.saved_encodings.contains(blob)) continue;
    warn(fmt::format("the weights hold no class names for {}, so this table's {} are numbered in sorted order",
                     quote(blob), encoding.classes.size()));
  }
}

}  // namespace backflow::cli
