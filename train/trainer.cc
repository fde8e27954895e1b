// The loop over the steps of a run.
#include <backflow/limits.h>
#include <backflow/train.h>

#include <algorithm>
#include <chrono>
#include <optional>

#include "runtime/buffer_pool.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "train/dependence.h"
#include "train/finite_guard.h"
#include "train/held_out.h"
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
        held_out_(net, workspace, data, options),
        run_(TrainingRun::begin(std::move(net), workspace, data, options)) {}

  Progress run() {
    const Peers& peers = run_.options.peers;
    together(peers, [this] { record_.open(); });
    if (peers.count > 1) record_.join_first_process();
    earlier_seconds_ = progress_.seconds;
    together(peers, [this] {
      warn_of_doubts();
      compile_step();
    });
    first_step_ = progress_.step + 1;
    try {
      together(peers, [this] { measure_if_due(); });  // The run may have been stopped while it did so.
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
    const int64_t rows = options.per_example ? 1 : rows_at_once(options);
    const std::string doubt =
        doubt_about_batches(run_.net, run_.workspace, data_, rows, reported_blobs(options), "loss");
    if (!doubt.empty()) options.on_warning(doubt);
  }

  void compile_step() {
    const TrainOptions& options = step_options_ = run_.labels.reported(run_.options);
    values_.resize(reported_values(options).size());
    held_out_.forget(options.wrt);
    if (is_split(options, std::min(options.batch, count_rows(data_)))) {
      split_.emplace(std::move(run_.net), run_.workspace, data_, options, progress_.steps,
                     SplitStep::Joining{run_.state.handed_on(), run_.labels});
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
    // By now the model and the training data have shown themselves sound, and get no blame for the test data.
    if (progress_.step == first_step_ && held_out_.has_rows()) {
      make_room();
      held_out_.try_first_batch();
    }
    if (record_.is_checkpoint_due()) {
      guard_.check();
      record_.write_checkpoint();
    }
    if (run_.options.on_step) {
      run_.history.report(progress_.metrics);
      run_.options.on_step(progress_);
    }
    measure_if_due();
  }

  // So that evaluation takes the place of a step's values, and does not come on top of them.
  void make_room() const {
    constexpr int64_t kWorthGivingBack = int64_t{32} << 20;
    if (bytes_held() >= kWorthGivingBack) split_ ? split_->release_memory() : whole_->release_memory();
  }

  void measure_if_due() {
    if (!held_out_.is_watched() || !run_.history.awaits_test(progress_)) return;
    make_room();
    const std::optional<Metrics> metrics = held_out_.measure();
    if (!metrics) return;
    run_.history.add_test(progress_.step, *metrics);
    run_.history.report(progress_.metrics);
    if (run_.options.on_test) run_.options.on_test(progress_, *metrics);
  }

  const Clock::time_point start_ = Clock::now();
  double earlier_seconds_ = 0;  // before the run was resumed
  const TensorMap& data_;
  HeldOut held_out_;
  TrainingRun run_;
  Progress& progress_ = run_.progress;
  RunRecord record_{run_};
  FiniteGuard guard_{run_.state, progress_};

  int64_t first_step_ = 1;  // of this process

  TrainOptions step_options_;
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
