// Training a loaded model, and measuring it.
#include <algorithm>
#include <utility>

#include "jobs/job.h"
#include "plot/outline.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"
#include "train/model.h"
#include "train/peers.h"
#include "train/run_state.h"

namespace backflow {
namespace {

// A weight that something else holds is copied at its first update, and the old one stays. So while steps run, the job
// leaves the large weights to its workspace. The small ones are not worth the time that this takes in each step.
class LentWeights {
 public:
  explicit LentWeights(detail::Job& job) : workspace_(job.workspace) {
    constexpr size_t kLargeBytes = size_t{64} << 10;
    for (TensorMap* holder :
         {&job.parameters, &job.net.initializers, job.plain_net ? &job.plain_net->initializers : nullptr}) {
      for (const std::string& name : holder != nullptr ? job.updated : std::vector<std::string>()) {
        const auto held = holder->find(name);
        if (held == holder->end() || !workspace_.has(name) ||
            describe(held->second) != describe(workspace_.tensor(name)))
          continue;
        (held->second.byte_size() < kLargeBytes ? small_ : large_).push_back({holder, name});
      }
    }
    lend();
  }
  LentWeights(const LentWeights&) = delete;
  LentWeights& operator=(const LentWeights&) = delete;
  ~LentWeights() {
    fill(large_);
    fill(small_);
  }

  /// The job is whole meanwhile.
  template <class Action>
  void pause(const Action& action) const {
    fill(large_);
    action();
    lend();
  }

 private:
  struct Place {
    TensorMap* holder;
    std::string name;
  };

  void lend() const {
    for (const auto& [holder, name] : large_) (*holder)[name] = Tensor();
  }
  void fill(const std::vector<Place>& places) const {
    for (const auto& [holder, name] : places) {
      if (const Blob* blob = workspace_.find(name); blob != nullptr && blob->is_tensor())
        (*holder)[name] = blob->tensor();
    }
  }

  const Workspace& workspace_;
  std::vector<Place> small_, large_;
};

Metrics evaluate_job(const detail::Job& job, Net net, const TensorMap& rows) {
  job.refuse_map("evaluate()");
  job.warn_of_unsaved_classes();
  TrainOptions options = job.options.training;
  if (!job.updated.empty()) options.on_warning = nullptr;  // train() has given the same warnings.
  return evaluate(std::move(net), job.workspace, rows, options);
}

void list_weights(const detail::Job& job, const std::vector<std::string>& names) {
  int64_t count = 0;
  std::string list;
  for (const std::string& name : names) {
    const Tensor& tensor = job.workspace.tensor(name);
    count += tensor.size();
    list += fmt::format("\n  {} {}", printable(name), describe(tensor));
  }
  job.notify(fmt::format("training {} weights:{}", count, list));
  std::vector<std::string> buffers = buffers_among(job.net, job.parameters);
  std::erase_if(buffers, [&](const std::string& name) { return std::ranges::count(names, name) > 0; });
  if (buffers.empty() || !job.options.training.wrt.empty()) return;
  job.notify(fmt::format("not training {}{}: a buffer is trained only if --wrt names it", printable(buffers[0]),
                         buffers.size() > 1 ? fmt::format(" and {} more", buffers.size() - 1) : ""));
}

}  // namespace

Progress LoadedModel::train(const Data& data) {
  detail::Job& job = *job_;
  job.refuse_map("train()");
  TrainOptions options = job.options.training;
  options.recompute |= job.options.recompute;
  together(options.peers, [&] { options.wrt = job.trained(); });
  // A checkpoint that serves as `init` gives its weights, and not the state of its optimiser.
  for (const std::string& name : job.workspace.names()) {
    if (name.starts_with(reserved::kOptimizerState)) job.workspace.erase(name);
  }
  // With them a checkpoint serves evaluate() and predict(), as saved weights do.
  job.workspace.set(job.with_encodings({}));
  for (const auto& [blob, encoding] : job.encodings) job.known_encodings[blob] = encoding;
  job.rows = data.rows;
  job.updated = options.wrt;
  if (!data.test.empty()) options.test = data.test;

  Net net = job.net;
  const LentWeights lent(job);
  bool is_first = options.peers.rank == 0;
  options.on_step = [&](const Progress& progress) {
    lent.pause([&] {
      if (std::exchange(is_first, false)) list_weights(job, job.updated);
      if (job.options.training.on_step) job.options.training.on_step(progress);
    });
  };
  if (options.on_test) {
    options.on_test = [&](const Progress& progress, const Metrics& metrics) {
      lent.pause([&] { job.options.training.on_test(progress, metrics); });
    };
  }
  return backflow::train(std::move(net), job.workspace, data.rows, options);
}

Metrics LoadedModel::evaluate(const TensorMap& rows) const { return evaluate_job(*job_, job_->net, rows); }

Metrics LoadedModel::evaluate_once(const TensorMap& rows) && {
  const std::unique_ptr<detail::Job> job = std::move(job_);
  return evaluate_job(*job, job->hand_over(job->net), rows);
}

}  // namespace backflow
