#include <backflow/limits.h>
#include <backflow/train.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "controlflow/dataflow.h"
#include "ops/registry.h"
#include "runtime/encodings_blob.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "train/checkpoint.h"
#include "train/dependence.h"
#include "train/fingerprint.h"
#include "train/history.h"
#include "train/model.h"
#include "train/non_finite.h"
#include "train/peers.h"
#include "train/split_step.h"
#include "train/ties.h"

namespace backflow {
namespace {

constexpr std::string_view kOptimizerState = "backflow/optimizer/";
constexpr const char* kStepsDone = "backflow/progress/step";
constexpr const char* kSecondsSpent = "backflow/progress/seconds";
constexpr double kSecondsBetweenCheckpoints = 60;

// The workspace's tensors of those names.
TensorMap tensors_named(const std::vector<std::string>& names, const Workspace& workspace) {
  TensorMap tensors;
  for (const std::string& name : names) {
    const Blob* blob = workspace.find(name);
    if (blob != nullptr && blob->is_tensor()) tensors[name] = blob->tensor();
  }
  return tensors;
}

class Trainer {
 public:
  // Needs no peer, and touches no file.
  Trainer(Net net, Workspace& workspace, const TensorMap& data, TrainOptions options)
      : net_(std::move(net)),
        workspace_(workspace),
        data_(data),
        options_(std::move(options)),
        batches_(data, options_),
        history_(options_, batches_.in_epoch(), batches_.in_run()),
        values_(reported_values(options_).size()),
        progress_{.steps = batches_.in_run()} {
    const Checkpoints& checkpoints = options_.checkpoints;
    if (checkpoints.every < 0) fail("there cannot be a checkpoint every {} steps", checkpoints.every);
    if (checkpoints.folder.empty() && (checkpoints.resume || checkpoints.every > 0)) fail("checkpoints need a folder");
    validate(net_);
    for (const auto& [name, tensor] : net_.initializers) {
      if (!workspace.has(name) && !data.contains(name)) workspace.set(name, tensor);
    }
    sort_blobs();
    // The weights may have been drawn from the sequence of the seed itself.
    seed_random(workspace, ~options_.seed);
  }

  Progress run() {
    const Peers& peers = options_.peers;
    together(peers, [this] { open_files(); });
    if (peers.count > 1) join_first_process();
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
        finite_state();
        record();
      });
      notify(fmt::format("stopped after step {} of {}{}", progress_.step, progress_.steps,
                         folder_ ? "; the run can resume from there" : ""));
      throw;
    }
    together(peers, [this] { finite_state(); });
    try {
      together(peers, [this] { record(); });
    } catch (const Error& error) {
      if (peers.rank != 0) throw;
      throw NotRecorded(error.what());
    }
    return progress_;
  }

 private:
  // Decides which of the net's inputs are trained, which the net itself changes, and which stay as they are.
  void sort_blobs() {
    std::vector<std::string> fed;
    for (const auto& [name, tensor] : data_) {
      if (std::ranges::count(options_.wrt, name) > 0) fail("{} is data, so it cannot also be trained", quote(name));
      fed.push_back(name);
    }
    require_read(net_, fed, options_.losses);
    std::vector<std::string> inputs = free_inputs(net_);
    std::erase_if(inputs, [&](const std::string& name) { return data_.contains(name) || name == kRandomState; });
    if (options_.wrt.empty()) {
      TensorMap parameters = tensors_named(inputs, workspace_);
      for (const Loss& loss : options_.losses) parameters.erase(loss.seed);
      options_.wrt = trained_by_default(net_, parameters);
    }
    std::ranges::sort(options_.wrt);  // Stored state may have one count of steps, named after the first.
    if (!options_.checkpoints.folder.empty() || options_.peers.count > 1) run_ = fingerprint(net_, data_, options_);
    net_ = in_training_mode(std::move(net_), options_.wrt, options_.per_example);
    own_state_ = state_blobs(net_);
    std::erase_if(own_state_, [&](const std::string& name) { return data_.contains(name); });

    std::set<std::string> changing(own_state_.begin(), own_state_.end());
    changing.insert(options_.wrt.begin(), options_.wrt.end());
    changing_.assign(changing.begin(), changing.end());
    std::erase_if(inputs, [&](const std::string& name) { return changing.contains(name); });
    fixed_ = std::move(inputs);
    for (const auto& [name, tensor] : tensors_named(changing_, workspace_)) {
      if (is_finite(tensor)) must_stay_finite_.insert(name);
    }
  }

  // Buffers used to be trained by default. A run that has begun so goes on so, since they have moved.
  void train_buffers_if_so_does(const data::Metadata& other, const TensorMap& its_tensors) {
    if (trains(other, options_.wrt)) return;
    const auto widened = [&](const std::vector<std::string>& more) {
      std::vector<std::string> names;
      std::ranges::merge(options_.wrt, more, std::back_inserter(names));
      return names;
    };
    std::vector<std::string> buffers = buffers_among(net_, tensors_named(fixed_, workspace_));
    if (!trains(other, widened(buffers))) {
      std::erase_if(buffers, [&](const std::string& name) {
        return !its_tensors.contains(name) || its_tensors.at(name) == workspace_.tensor(name);
      });
    }
    if (!trains(other, widened(buffers))) return;
    set_trained(run_, options_.wrt = widened(buffers));
    changing_.insert(changing_.end(), buffers.begin(), buffers.end());
    std::erase_if(fixed_, [&](const std::string& name) { return std::ranges::binary_search(buffers, name); });
    notify(fmt::format("this run began by training buffers such as {}, and so it goes on", quote(buffers[0])));
  }

  void warn_of_doubts() const {
    if (!options_.on_warning || options_.peers.rank != 0) return;
    for (const std::string& doubt : doubts_about_ties(net_, options_.wrt)) options_.on_warning(doubt);
    const int64_t rows = options_.per_example ? 1 : options_.batch;
    const std::string doubt = doubt_about_batches(net_, workspace_, data_, rows, reported_blobs(options_), "loss");
    if (!doubt.empty()) options_.on_warning(doubt);
  }

  std::vector<std::string> state_names() const {
    std::vector<std::string> names = changing_;
    for (std::string& name : workspace_.names()) {
      if (name.starts_with(kOptimizerState)) names.push_back(std::move(name));
    }
    return names;
  }

  TensorMap state() const { return tensors_named(state_names(), workspace_); }

  void set_state(const TensorMap& tensors) {
    for (const std::string& name : state_names()) workspace_.erase(name);
    workspace_.set(tensors);
  }

  // All that a run needs to go on from here.
  TensorMap capture() const {
    TensorMap tensors = state();
    tensors.merge(tensors_named(fixed_, workspace_));
    tensors.merge(tensors_named({std::string(kEncodingsBlob)}, workspace_));
    tensors[kStepsDone] = Tensor::scalar(progress_.step);
    tensors[kSecondsSpent] = Tensor::scalar(progress_.seconds);
    history_.save(tensors);
    return tensors;
  }

  void restore(TensorMap tensors) {
    const auto step = tensors.extract(kStepsDone);
    const auto seconds = tensors.extract(kSecondsSpent);
    if (!step || !seconds || step.mapped().item<int64_t>() < 0) fail("it does not say how far the run had come");
    const auto done = step.mapped().item<int64_t>();
    if (done > progress_.steps) fail("it is at step {}, and this run has only {}", done, progress_.steps);
    history_.restore(tensors);
    batches_.count_steps(saved_step_ = done, progress_);
    earlier_seconds_ = progress_.seconds = seconds.mapped().item<double>();
    set_state(tensors);
  }

  void notify(const std::string& text) const {
    if (options_.on_notice && options_.peers.rank == 0) options_.on_notice(text);
  }

  void require_same_parameters(const TensorMap& saved) const {
    for (const auto& [name, tensor] : tensors_named(options_.wrt, workspace_)) {
      const auto then = saved.find(name);
      const std::string was = then == saved.end() ? "missing" : describe(then->second);
      if (was != describe(tensor))
        fail("the model is not the same: {} was {}, and is now {}", quote(name), was, describe(tensor));
    }
    for (const auto& [name, tensor] : tensors_named(fixed_, workspace_)) {
      const auto then = saved.find(name);
      if (then == saved.end() || then->second == tensor) continue;
      fail("the model is not the same: {}, which is not trained, has another value", quote(name));
    }
  }

  void resume_from(Checkpoint checkpoint) {
    std::vector<std::string> changes;
    try {
      train_buffers_if_so_does(checkpoint.texts, checkpoint.tensors);
      changes = compare_runs(checkpoint.texts, run_);
      require_same_parameters(checkpoint.tensors);
      restore(std::move(checkpoint.tensors));
    } catch (const Error& error) {
      fail("{}: cannot resume from this checkpoint: {}. To start a new run, choose another folder.", checkpoint.path,
           error.what());
    }
    notify(fmt::format("resuming after step {} of {}, from {}", progress_.step, progress_.steps, checkpoint.path));
    for (const std::string& change : changes) notify(change);
  }

  void open_files() {
    if (options_.peers.rank != 0) return;
    const Checkpoints& checkpoints = options_.checkpoints;
    if (!checkpoints.folder.empty()) folder_.emplace(checkpoints.folder);
    for (const std::string& path : options_.logs) History::check_path(path);
    if (!folder_) return;
    if (!checkpoints.resume && !folder_->is_empty()) {
      fail("{}: the folder holds checkpoints already. Carry on from them with --resume, or choose another folder.",
           checkpoints.folder);
    }
    auto checkpoint = folder_->newest([this](const std::string& warning) { notify(warning); });
    if (checkpoint) resume_from(std::move(*checkpoint));
  }

  // A process with other data or settings would wait for ever, or train to no purpose.
  void join_first_process() {
    const Peers& peers = options_.peers;
    data::Metadata first;
    for (const auto& [key, text] : run_) first[key] = from_first(peers, text);
    TensorMap tensors = from_first(peers, capture());
    together(peers, [&] {
      try {
        train_buffers_if_so_does(first, tensors);
        for (const std::string& change : compare_runs(first, run_)) fail("{}", change);
        restore(std::move(tensors));
      } catch (const Error& error) {
        fail("this is not the run of rank 0: {}", error.what());
      }
    });
  }

  void compile_step() {
    if (options_.per_example || options_.peers.count > 1) {
      split_.emplace(std::move(net_), workspace_, data_, options_, progress_.steps, own_state_);
    } else {
      whole_.emplace(std::move(net_), workspace_, options_, progress_.steps, true);
      feeder_.emplace(workspace_, data_);
      remember(state(), progress_.step);
    }
    next_checkpoint_ = progress_.seconds + kSecondsBetweenCheckpoints;
  }

  void run_whole(int64_t step) {
    feeder_->feed(batches_.of_step(step));
    whole_->run(step);
  }

  void take_step() {
    const int64_t step = progress_.step;
    const std::span<const int64_t> rows = batches_.of_step(step);
    if (split_) {
      split_->run(step, rows, values_);
    } else {
      try {
        run_whole(step);
      } catch (const NotFinite& error) {
        finite_state();
        fail_with_origin(error.what(), whole_->training(), options_.losses, workspace_);
      }
      std::ranges::fill(values_, 0);
      whole_->gauges().add_to(values_, 1);
    }
    batches_.count_steps(step + 1, progress_);
    progress_.seconds = earlier_seconds_ + std::chrono::duration<double>(Clock::now() - start_).count();
    history_.add(progress_, values_, std::ssize(rows), split_ ? split_->rate() : whole_->rate());
  }

  void after_step() {
    if (whole_ && progress_.seconds >= next_memory_) remember(finite_state(), progress_.step);
    const int64_t every = options_.checkpoints.every;
    if (folder_ && (every > 0 ? progress_.step % every == 0 : progress_.seconds >= next_checkpoint_))
      write_checkpoint();
    if (options_.on_step) {
      history_.report(progress_.metrics);
      options_.on_step(progress_);
    }
  }

  void write_checkpoint() {
    finite_state();
    folder_->write(progress_.step, run_, capture());
    saved_step_ = progress_.step;
    next_checkpoint_ = progress_.seconds + kSecondsBetweenCheckpoints;
  }

  void record() {
    if (progress_.step > 0) history_.report(progress_.metrics);
    if (folder_ && saved_step_ != progress_.step) write_checkpoint();
    if (options_.peers.rank != 0 || !history_.has_entries()) return;
    for (const std::string& path : options_.logs) history_.write(path);
  }

  // A gradient can be NaN where the loss is finite, and a fused step never holds its gradients to look at. So now and
  // then the state is checked and kept, and a run that has gone wrong is replayed from there.
  void remember(TensorMap tensors, int64_t step) {
    constexpr double kMostBytes = 256e6;
    constexpr double kBytesPerSecond = 20e6;  // About a hundredth of what checking and copying could do.
    double bytes = 0;
    for (const auto& [name, tensor] : tensors) bytes += static_cast<double>(tensor.byte_size());
    memory_ = bytes <= kMostBytes ? std::move(tensors) : TensorMap();
    memory_step_ = step;
    next_memory_ = progress_.seconds + 1 + bytes / kBytesPerSecond;
  }

  // The name of a weight that is no longer finite or, failing that, of other such state.
  std::optional<std::string> spoilt_blob(const TensorMap& tensors) const {
    std::optional<std::string> found;
    for (const auto& [name, tensor] : tensors) {
      const bool is_weight = must_stay_finite_.contains(name);
      if (!(is_weight || name.starts_with(kOptimizerState)) || is_finite(tensor)) continue;
      found = name;
      if (is_weight) break;
    }
    return found;
  }

  // The state, or else an error about the step that spoilt it.
  TensorMap finite_state() {
    TensorMap tensors = state();
    const std::optional<std::string> spoilt = spoilt_blob(tensors);
    if (!spoilt) return tensors;
    const std::string fault = fmt::format("{} is no longer finite after step {}", quote(*spoilt), progress_.step);
    try {
      if (!memory_.empty()) fail_at_spoiling_step(*spoilt);
    } catch (const Cancelled&) {
      fail("{}, and the search for the cause was cancelled", fault);
    }
    fail("{}. Try a lower rate, or clipping.", fault);
  }

  // Bisects, and leaves the workspace as it was before that step.
  [[noreturn]] void fail_at_spoiling_step(std::string spoilt) {
    int64_t bad = progress_.step;
    while (bad - memory_step_ > 1) {
      const int64_t middle = memory_step_ + (bad - memory_step_) / 2;
      set_state(memory_);
      for (int64_t step = memory_step_; step < middle; ++step) run_whole(step);
      TensorMap tensors = state();
      if (const std::optional<std::string> earlier = spoilt_blob(tensors)) {
        spoilt = *earlier;
        bad = middle;
      } else {
        memory_ = std::move(tensors);
        memory_step_ = middle;
      }
    }
    set_state(memory_);
    feeder_->feed(batches_.of_step(memory_step_));
    fail_with_origin(fmt::format("{} would not be finite after step {}", quote(spoilt), bad), whole_->training(),
                     options_.losses, workspace_);
  }

  using Clock = std::chrono::steady_clock;

  const Clock::time_point start_ = Clock::now();
  Net net_;
  Workspace& workspace_;
  const TensorMap& data_;
  TrainOptions options_;
  Batches batches_;
  History history_;
  std::vector<double> values_;
  Progress progress_;
  double earlier_seconds_ = 0;

  std::vector<std::string> own_state_;  // what the net itself hands from step to step
  std::vector<std::string> changing_;   // that, and the trained blobs
  std::vector<std::string> fixed_;
  std::set<std::string> must_stay_finite_;  // A mask may hold infinities from the start.

  std::optional<TrainingStep> whole_;
  std::optional<Feeder> feeder_;
  std::optional<SplitStep> split_;

  data::Metadata run_;
  std::optional<CheckpointFolder> folder_;
  int64_t saved_step_ = 0;
  double next_checkpoint_ = 0;

  TensorMap memory_;
  int64_t memory_step_ = 0;
  double next_memory_ = 0;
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
