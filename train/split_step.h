#pragma once

#include <memory>

#include "ops/updates.h"
#include "train/label_weight.h"
#include "train/step.h"

namespace backflow {

/// Whether a run with batches of so many rows needs a SplitStep.
bool is_split(const TrainOptions& options, int64_t rows);

/// A step whose batch is run in parts: one for each process, in that one for each micro-batch and, with `per_example`,
/// one for each row. Each thread adds up the gradients of its parts, and the optimiser takes the total. Nothing is
/// exchanged while a net runs, so parts may take different branches and trips. Where it pays, a thread runs many rows
/// as one Map.
class SplitStep {
 public:
  /// How the parts make up the whole.
  struct Joining {
    /// The blobs that the net hands from step to step. Floats become the mean of what the parts leave there, and others
    /// what the first part leaves.
    std::vector<std::string> state;
    LabelWeight labels;
    bool losses_are_sums = false;  ///< Over the rows, and of any shape. Otherwise they are means.
  };

  /// The options are as `joining.labels` has them reported. They, the workspace and the data must outlive the step.
  SplitStep(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options, int64_t steps,
            const Joining& joining);
  SplitStep(const SplitStep&) = delete;
  SplitStep& operator=(const SplitStep&) = delete;
  ~SplitStep();

  /// Trains on these rows, and gives the reported_values(). If it throws, it does in every process, and the workspace
  /// is as it was.
  void run(int64_t step, std::span<const int64_t> rows, std::span<double> values);
  double rate() const { return rate_.value(); }
  void release_memory() const;

 private:
  struct Pass;
  struct Lane;
  struct Part {
    Part piece(int64_t start, int64_t count) const { return {step, rows.subspan(start, count), first + start, batch}; }
    double share() const { return static_cast<double>(rows.size()) / static_cast<double>(batch); }

    int64_t step;
    std::span<const int64_t> rows;
    int64_t first;  // its place in the batch
    int64_t batch;
  };
  // Where a blob's elements are among a lane's numbers.
  struct Place {
    std::string name;
    int64_t offset;
  };

  Part own_share(int64_t step, std::span<const int64_t> rows) const;
  void add_up(const Part& share, bool finds_fault);
  void run_part(Lane& lane, const Part& part, bool finds_fault) const;
  void run_micro_batches(Lane& lane, const Part& part, bool finds_fault) const;
  void run_each_row(Lane& lane, const Part& part, bool finds_fault) const;
  bool run_mapped(Lane& lane, const Part& part) const;
  void map_part(Lane& lane, const Part& part) const;
  void write_key(const Part& part, uint64_t* key) const;
  void add_state(Lane& lane, const Place& state, Tensor after, const Part& part, bool finds_fault) const;
  bool totals_are_finite() const;
  void update_weights();

  Workspace& workspace_;
  const TrainOptions& options_;
  std::unique_ptr<const Pass> plain_, mapped_;
  int64_t most_mapped_ = 1;  // rows in a run
  bool has_row_keys_ = false;
  std::optional<Executable> update_program_;
  StepRate rate_;
  const LabelWeight labels_;
  const ClipSettings clipping_;
  // A lane's numbers are the values, how many parts used each weight, and the state.
  int64_t users_ = 0;  // where those counts start
  std::vector<Place> state_;
  std::deque<FedBlob> any_present_;
  std::vector<Blob*> lent_sums_;  // for the update to read
  bool has_statistics_ = false;
  std::vector<std::unique_ptr<Lane>> lanes_;  // The first ends up with the totals.
};

}  // namespace backflow
