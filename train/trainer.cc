// The loop over the steps of a run.
#include <backflow/limits.h>
#include <backflow/train.h>

#include <algorithm>
#include <chrono>
#include <optional>

#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "train/dependence.h"
#include "train/finite_guard.h"
#include "train/non_finite.h"
#include "train/peers.h"
#include "train/run.h"
#include "train/run_record.h"
#include "train/split_step.h"
#include "train/step.h"
#include "train/ties.h"

namespace backflow {
namespace {

class Trainer {
 public:
  Trainer(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options)
      : data_(data),
        run_(TrainingRun::begin(std::move(net), workspace, data, options)),
        values_(reported_values(options).size()) {}

  Progress run() {
    const Peers& peers = run_.options.peers;
    together(peers, [this] { record_.open(); });
    if (peers.count > 1) record_.join_first_process();
    earlier_seconds_ = progress_.seconds;
    together(peers, [this] {
      warn_of_doubts();
      compile_step();
    });
    try {
      while (progress_.step < progress_.steps) {
        take_step();
        together(peers, [this] { after_step(); });
      }
    } catch (const Cancelled&) {
      together(peers, [this] {
        guard_.check();
        record_.write_all();
      });
      run_.notify(fmt::format("stopped after step {} of {}{}", progress_.step, progress_.steps,
                              record_.has_checkpoints() ? "; the run can resume from there" : ""));
      throw;
    }
    together(peers, [this] { guard_.check(); });
    try {
      together(peers, [this] { record_.write_all(); });
    } catch (const Error& error) {
      if (peers.rank != 0) throw;
      throw TrainingNotRecorded(error);
    }
    run_.history.report(progress_.metrics);
    return progress_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void warn_of_doubts() const {
    const TrainOptions& options = run_.options;
    if (!options.on_warning || options.peers.rank != 0) return;
    for (const std::string& doubt : doubts_about_ties(run_.net, options.wrt)) options.on_warning(doubt);
    const int64_t rows = options.per_example ? 1 : options.batch;
    const std::string doubt =
        doubt_about_batches(run_.net, run_.workspace, data_, rows, reported_blobs(options), "loss");
    if (!doubt.empty()) options.on_warning(doubt);
  }

  void compile_step() {
    const TrainOptions& options = run_.options;
    if (options.per_example || options.peers.count > 1) {
      split_.emplace(std::move(run_.net), run_.workspace, data_, options, progress_.steps, run_.state.handed_on());
      return;
    }
    whole_.emplace(std::move(run_.net), run_.workspace, data_, options, progress_.steps, true);
    feeder_.emplace(run_.workspace, data_);
    guard_.allow({.take = [this](int64_t step) { run_whole(step); },
                  .blame = [this](int64_t step, const std::string& fault) { blame(step, fault); }});
  }

  void run_whole(int64_t step) {
    feeder_->feed(run_.batches.of_step(step));
    whole_->run(step);
  }

  [[noreturn]] void blame(int64_t step, const std::string& fault) {
    feeder_->feed(run_.batches.of_step(step));
    fail_with_origin(fault, whole_->training(), run_.options.losses, run_.workspace);
  }

  void take_step() {
    const int64_t step = progress_.step;
    const std::span<const int64_t> rows = run_.batches.of_step(step);
    if (split_) {
      split_->run(step, rows, values_);
    } else {
      try {
        run_whole(step);
      } catch (const Error& error) {
        if (error.kind() != Error::Kind::kNotFinite) throw;
        guard_.check();
        blame(step, error.what());
      }
      std::ranges::fill(values_, 0);
      whole_->gauges().add_to(values_, 1);
    }
    run_.batches.count_steps(step + 1, progress_);
    progress_.seconds = earlier_seconds_ + std::chrono::duration<double>(Clock::now() - start_).count();
    run_.history.add(progress_, values_, std::ssize(rows), split_ ? split_->rate() : whole_->rate());
  }

  void after_step() {
    guard_.after_step();
    if (record_.is_checkpoint_due()) {
      guard_.check();
      record_.write_checkpoint();
    }
    if (run_.options.on_step) {
      run_.history.report(progress_.metrics);
      run_.options.on_step(progress_);
    }
  }

  const Clock::time_point start_ = Clock::now();
  double earlier_seconds_ = 0;  // before the run was resumed
  const TensorMap& data_;
  TrainingRun run_;
  Progress& progress_ = run_.progress;
  RunRecord record_{run_};
  FiniteGuard guard_{run_.state, progress_};

  std::optional<TrainingStep> whole_;
  std::optional<Feeder> feeder_;
  std::optional<SplitStep> split_;
  std::vector<double> values_;  // of the last step
};

}  // namespace

Progress train(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options) {
  const Peers& peers = options.peers;
  if (peers.rank < 0 || peers.rank >= peers.count)
    fail("there is no rank {} among {} processes", peers.rank, peers.count);
  if (peers.count > 1 && !peers.sum) fail("processes that train together need a function that sums over them");
  const ThreadLimit limit(options.threads);
  std::optional<Trainer> trainer;
  together(peers, [&] { trainer.emplace(std::move(net), workspace, data, options); });
  return trainer->run();
}

}  // namespace backflow
