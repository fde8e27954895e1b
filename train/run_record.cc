#include "train/run_record.h"

#include <algorithm>
#include <iterator>

#include "runtime/fail.h"
#include "runtime/reserved.h"
#include "train/fingerprint.h"
#include "train/model.h"
#include "train/peers.h"

namespace backflow {
namespace {}  // namespace

void RunRecord::open() {
  if (run_.options.peers.rank != 0) return;
  const Checkpoints& checkpoints = run_.options.checkpoints;
  if (!checkpoints.folder.empty()) folder_.emplace(checkpoints.folder);
  for (const std::string& path : run_.options.logs) History::check_path(path);
  if (!folder_) return;
  if (!checkpoints.resume && !folder_->is_empty()) {
    fail("{}: the folder holds checkpoints already. Carry on from them with --resume, or choose another folder.",
         checkpoints.folder);
  }
  auto checkpoint = folder_->newest([this](const std::string& warning) { run_.notify(warning); });
  if (checkpoint) resume_from(std::move(*checkpoint));
}

// A process with other data or settings would wait for ever, or train to no purpose.
void RunRecord::join_first_process() {
  const Peers& peers = run_.options.peers;
  data::Metadata first;
  for (const auto& [key, text] : run_.fingerprint) first[key] = from_first(peers, text);
  TensorMap tensors = from_first(peers, capture());
  together(peers, [&] {
    try {
      train_buffers_if_so_does(first, tensors);
      for (const std::string& change : compare_runs(first, run_.fingerprint)) fail("{}", change);
      restore(std::move(tensors));
    } catch (const Error& error) {
      fail(error, "this is not the run of rank 0: {}", error.what());
    }
  });
}

bool RunRecord::is_checkpoint_due() const {
  constexpr double kSecondsBetweenCheckpoints = 60;
  const int64_t every = run_.options.checkpoints.every;
  const Progress& progress = run_.progress;
  return folder_ &&
         (every > 0 ? progress.step % every == 0 : progress.seconds >= saved_seconds_ + kSecondsBetweenCheckpoints);
}

void RunRecord::write_checkpoint() {
  folder_->write(run_.progress.step, run_.fingerprint, capture());
  saved_step_ = run_.progress.step;
  saved_seconds_ = run_.progress.seconds;
}

void RunRecord::write_all() {
  if (folder_ && saved_step_ != run_.progress.step) write_checkpoint();
  if (run_.options.peers.rank != 0 || !run_.history.has_entries()) return;
  for (const std::string& path : run_.options.logs) run_.history.write(path);
}

// All that a run needs to go on from here.
TensorMap RunRecord::capture() const {
  TensorMap tensors = run_.state.changing();
  tensors.merge(run_.state.fixed());
  tensors.merge(tensors_named({std::string(kEncodingsBlob)}, run_.workspace));
  tensors[reserved::kStepsDone] = Tensor::scalar(run_.progress.step);
  tensors[reserved::kSecondsSpent] = Tensor::scalar(run_.progress.seconds);
  run_.history.save(tensors);
  return tensors;
}

void RunRecord::restore(TensorMap tensors) {
  Progress& progress = run_.progress;
  const auto step = tensors.extract(reserved::kStepsDone);
  const auto seconds = tensors.extract(reserved::kSecondsSpent);
  if (!step || !seconds || step.mapped().item<int64_t>() < 0) fail("it does not say how far the run had come");
  const auto done = step.mapped().item<int64_t>();
  if (done > progress.steps) fail("it is at step {}, and this run has only {}", done, progress.steps);
  run_.history.restore(tensors);
  run_.batches.count_steps(saved_step_ = done, progress);
  saved_seconds_ = progress.seconds = seconds.mapped().item<double>();
  run_.state.set_changing(tensors);
}

void RunRecord::resume_from(Checkpoint checkpoint) {
  std::vector<std::string> changes;
  try {
    train_buffers_if_so_does(checkpoint.texts, checkpoint.tensors);
    changes = compare_runs(checkpoint.texts, run_.fingerprint);
    require_same_parameters(checkpoint.tensors);
    restore(std::move(checkpoint.tensors));
  } catch (const Error& error) {
    fail(error, "{}: cannot resume from this checkpoint: {}. To start a new run, choose another folder.",
         checkpoint.path, error.what());
  }
  const Progress& progress = run_.progress;
  run_.notify(fmt::format("resuming after step {} of {}, from {}", progress.step, progress.steps, checkpoint.path));
  for (const std::string& change : changes) run_.notify(change);
}

void RunRecord::require_same_parameters(const TensorMap& saved) const {
  for (const auto& [name, tensor] : tensors_named(run_.options.wrt, run_.workspace)) {
    const auto then = saved.find(name);
    const std::string was = then == saved.end() ? "missing" : describe(then->second);
    if (was != describe(tensor))
      fail("the model is not the same: {} was {}, and is now {}", quote(name), was, describe(tensor));
  }
  for (const auto& [name, tensor] : run_.state.fixed()) {
    const auto then = saved.find(name);
    if (then == saved.end() || then->second == tensor) continue;
    fail("the model is not the same: {}, which is not trained, has another value", quote(name));
  }
}

// Checkpoints of format 1 train buffers by default. A run that has begun so goes on so, since they have moved.
void RunRecord::train_buffers_if_so_does(const data::Metadata& other, const TensorMap& its_tensors) {
  std::vector<std::string>& trained = run_.options.wrt;
  if (trains(other, trained)) return;
  const auto widened = [&](const std::vector<std::string>& more) {
    std::vector<std::string> names;
    std::ranges::merge(trained, more, std::back_inserter(names));
    return names;
  };
  std::vector<std::string> buffers = buffers_among(run_.net, run_.state.fixed());
  if (!trains(other, widened(buffers))) {
    std::erase_if(buffers, [&](const std::string& name) {
      return !its_tensors.contains(name) || its_tensors.at(name) == run_.workspace.tensor(name);
    });
  }
  if (!trains(other, widened(buffers))) return;
  set_trained(run_.fingerprint, trained = widened(buffers));
  run_.state.unfix(buffers);
  run_.notify(fmt::format("this run began by training buffers such as {}, and so it goes on", quote(buffers[0])));
}

}  // namespace backflow
