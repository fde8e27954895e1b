#include "train/split_step.h"

#include <algorithm>
#include <cmath>

#include "gradient/presence.h"
#include "ops/registry.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "runtime/reserved.h"
#include "train/gradient_sums.h"
#include "train/non_finite.h"
#include "train/peers.h"
#include "train/rows.h"

namespace backflow {
namespace {

std::string any_present_blob(const std::string& weight) { return reserved::kAnyPresent + weight; }

// A loss that is seeded row by row is a sum over the batch, not a mean. Its seed makes up for the part's share.
std::vector<Loss> with_scaled_seeds(Net& net, std::vector<Loss> losses, const TensorMap& data, bool are_sums) {
  const auto add = [&](const char* type, std::vector<std::string> reads, const std::string& result) {
    net.add(type, std::move(reads), {result}).domain = kPrimitiveDomain;
  };
  for (size_t i = 0; i < losses.size(); ++i) {
    auto& [loss, seed] = losses[i];
    if (!are_sums && !data.contains(seed)) continue;
    const std::string scaled = reserved::kScaledSeed + std::to_string(i);
    add("CastLike", {reserved::kInverseShare, seed.empty() ? loss : seed}, scaled);
    if (seed.empty()) add("Shape", {loss}, scaled + "/shape");
    seed.empty() ? add("Broadcast", {scaled, scaled + "/shape"}, scaled) : add("Mul", {seed, scaled}, scaled);
    seed = scaled;
  }
  return losses;
}

ClipSettings clipping_of(const UpdateOptions& options) {
  Arguments limits;
  if (options.clip_value != 0) limits.emplace_back("value", options.clip_value);
  if (options.clip_norm != 0) limits.emplace_back("norm", options.clip_norm);
  return ClipSettings::of(Args(limits));
}

}  // namespace

bool is_split(const TrainOptions& options, int64_t rows) {
  return options.per_example || options.peers.count > 1 || (options.micro_batch > 0 && options.micro_batch < rows);
}

// A program that adds the gradients of a part to the sums in its workspace.
struct SplitStep::Pass {
  Pass(Net net, const Workspace& workspace, TrainOptions reported, std::vector<std::string> left,
       const std::vector<std::string>& fed, bool is_mapped)
      : options(std::move(reported)),
        state(std::move(left)),
        training(with_gradients(std::move(net), workspace, options)) {
    Net adding = training.net;
    // The program may let go of those that it has packed.
    for (const auto& [name, value] : std::exchange(training.net.initializers, {}))
      can_be_replayed &= workspace.has(name);
    std::vector<std::string> fetch = append_checks(adding, options, !is_mapped);
    present = note_presence(adding, training.gradients);
    fetch.insert(fetch.end(), present.begin(), present.end());
    for (const auto& [weight, gradient] : training.gradients) {
      const std::string sum = fetch.emplace_back(sum_blob(weight));
      // With minus the part's share of its batch as the rate, a step of SGD adds its gradient to the sum. The plan
      // fuses that step with the product or the scatter that makes the gradient, so a part never makes a dense one for
      // a table.
      adding.add("SgdUpdate", {sum, gradient, reserved::kMinusShare}, {sum}).domain = "backflow";
    }
    fetch.insert(fetch.end(), state.begin(), state.end());
    for (const Loss& loss : is_mapped ? options.losses : std::vector<Loss>()) fetch.push_back(loss.blob);
    program.emplace(std::move(adding), CompileOptions{.fetch = fetch, .keep_state = false}, fed);
  }

  const TrainOptions options;            // with the losses and the metrics as this net calls them
  const std::vector<std::string> state;  // likewise
  Differentiated training;
  bool can_be_replayed = true;
  std::vector<std::string> present;  // by weight: whether the part used it
  std::optional<Executable> program;
};

// What one thread works in.
struct SplitStep::Lane {
  // What a pass leaves in the workspace.
  struct Readings {
    Readings(Workspace& workspace, const Pass& pass) : gauges(workspace, pass.options) {
      for (const std::string& flag : pass.present) present.push_back(&WorkspaceBinding::entry(workspace, flag));
    }

    Gauges gauges;
    std::vector<const Blob*> present;
  };

  Lane(const Workspace& parent, const TensorMap& data, const Pass& pass, int64_t number_count)
      : workspace(&parent),
        feeder(workspace, data),
        plain(workspace, pass),
        sums(workspace, pass.training.gradients),
        numbers(Tensor::zeros(DType::kFloat64, {number_count})) {}

  void start_afresh() {
    set_to_zero(numbers);
    sums.clear();
  }
  void set_share(double share) {
    minus_share.set(-share);
    inverse_share.set(1 / share);
  }
  void add_numbers(const Readings& readings, double share, int64_t runs, int64_t users) {
    const std::span values(numbers.mutable_data<double>(), numbers.size());
    readings.gauges.add_to(values, share, runs);
    for (const Blob* flag : readings.present) values[users++] += *flag->tensor().data<bool>() ? 1 : 0;
  }

  Workspace workspace;
  Feeder feeder;
  Readings plain;
  std::optional<Readings> mapped;
  FedBlob minus_share{workspace, reserved::kMinusShare};
  FedBlob inverse_share{workspace, reserved::kInverseShare};
  FedBlob random{workspace, kRandomState};
  FedBlob row_keys{workspace, reserved::kRowKeys};
  GradientSums sums;
  Tensor numbers;
};

SplitStep::SplitStep(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options, int64_t steps,
                     const Joining& joining)
    : workspace_(workspace),
      options_(options),
      rate_(workspace, options, steps),
      labels_(joining.labels),
      clipping_(clipping_of(options.update)) {
  TrainOptions scaled = labels_.multiplied(options);
  scaled.losses = with_scaled_seeds(net, scaled.losses, data, joining.losses_are_sums);
  std::vector<std::string> tensors;
  std::ranges::copy_if(joining.state, std::back_inserter(tensors), [&](const std::string& name) {
    const Blob* blob = workspace.find(name);
    return blob != nullptr && blob->is_tensor() && name != kRandomState;
  });
  std::vector<std::string> fed = fed_blobs(data);
  plain_ = std::make_unique<Pass>(net, workspace, scaled, tensors, fed, false);
  // Rows that run together hold their tapes at once, which is not for a run that must save memory.
  if (options.per_example && options.batch > 1 && !options.recompute) {
    most_mapped_ = examples_per_run(net, workspace, data, reported_blobs(labels_.multiplied(options)));
    if (options.micro_batch > 0) most_mapped_ = std::min(most_mapped_, options.micro_batch);
  }
  if (most_mapped_ > 1) {
    std::vector<std::string> fetch = reported_values(scaled);
    fetch.erase(fetch.begin());
    const auto metric_count = std::ssize(fetch);
    fetch.insert(fetch.end(), tensors.begin(), tensors.end());
    has_row_keys_ = map_examples(net, data, fetch, scaled.losses);
    scaled.metrics.assign(fetch.begin(), fetch.begin() + metric_count);
    fetch.erase(fetch.begin(), fetch.begin() + metric_count);
    fed.emplace_back(reserved::kRowKeys);
    mapped_ = std::make_unique<Pass>(std::move(net), workspace, scaled, fetch, fed, true);
  }

  users_ = std::ssize(reported_values(options));
  int64_t number_count = users_ + std::ssize(plain_->present);
  for (const std::string& name : tensors) {
    state_.push_back({name, std::exchange(number_count, number_count + workspace.tensor(name).size())});
    has_statistics_ |= is_float(workspace.tensor(name).dtype());
  }
  Net updating;
  std::vector<Gradient> totals;
  for (const auto& [weight, gradient] : plain_->training.gradients) {
    totals.push_back(gradient_if(updating, any_present_blob(weight), sum_blob(weight), weight));
    any_present_.emplace_back(workspace, any_present_blob(weight));
    lent_sums_.push_back(&WorkspaceBinding::entry(workspace, sum_blob(weight)));
  }
  TrainOptions unclipped = options;  // A program would clip a copy of the sums.
  unclipped.update.clip_norm = unclipped.update.clip_value = 0;
  update_program_.emplace(with_updates(std::move(updating), totals, unclipped), CompileOptions{});

  lanes_.resize(options.per_example ? std::min<int64_t>(thread_count(), options.batch) : 1);
  for (std::unique_ptr<Lane>& lane : lanes_) {
    lane = std::make_unique<Lane>(workspace, data, *plain_, number_count);
    if (mapped_) lane->mapped.emplace(lane->workspace, *mapped_);
  }
}

SplitStep::~SplitStep() {
  for (Blob* sum : lent_sums_) WorkspaceBinding::store(workspace_, *sum, Blob());
}

void SplitStep::release_memory() const {
  plain_->program->release_memory();
  if (mapped_) mapped_->program->release_memory();
}

// The first process always has a share. Batch statistics need two rows, so then a short batch leaves more idle.
SplitStep::Part SplitStep::own_share(int64_t step, std::span<const int64_t> rows) const {
  const int64_t batch = std::ssize(rows);
  const int64_t busy =
      std::clamp<int64_t>(has_statistics_ && !options_.per_example ? batch / 2 : batch, 1, options_.peers.count);
  const auto start = [&](int64_t rank) { return batch * std::min(rank, busy) / busy; };
  const int64_t first = start(options_.peers.rank);
  return {step, rows.subspan(first, start(options_.peers.rank + 1) - first), first, batch};
}

// Each part draws from a sequence of its own, whichever thread or process runs it.
void SplitStep::write_key(const Part& part, uint64_t* key) const {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  key[0] = (~options_.seed * kOdd + part.step) * kOdd + part.first;
  key[1] = 0;
}

void SplitStep::run_part(Lane& lane, const Part& part, bool finds_fault) const {
  lane.feeder.feed(part.rows);
  lane.set_share(part.share());
  write_key(part, static_cast<uint64_t*>(lane.random.renew(DType::kInt64, {2})));
  try {
    run_checked(*plain_->program, lane.workspace, part.step);
    lane.add_numbers(lane.plain, part.share(), 1, users_);
    for (const Place& state : state_) {
      Tensor after = lane.workspace.tensor(state.name);
      lane.workspace.erase(state.name);
      add_state(lane, state, std::move(after), part, finds_fault);
    }
    if (const std::optional<size_t> spoilt = finds_fault ? lane.sums.first_not_finite() : std::nullopt) {
      fail(Error::Kind::kNotFinite, "the gradient of {} is not finite at step {}",
           quote(plain_->training.gradients[*spoilt].blob), part.step + 1);
    }
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kNotFinite || !plain_->can_be_replayed) throw;
    for (const Place& state : state_) lane.workspace.erase(state.name);
    lane.feeder.feed(part.rows);
    fail_with_origin(error.what(), plain_->training, plain_->options.losses, lane.workspace);
  }
}

void SplitStep::run_micro_batches(Lane& lane, const Part& part, bool finds_fault) const {
  lane.start_afresh();
  const int64_t count = std::ssize(part.rows);
  for (int64_t start = 0, size = 0; start < count; start += size) {
    size = std::min(options_.micro_batch > 0 ? options_.micro_batch : count, count - start);
    if (has_statistics_ && size > 2 && start + size + 1 == count) --size;  // Batch statistics need two rows.
    run_part(lane, part.piece(start, size), finds_fault);
  }
}

void SplitStep::run_each_row(Lane& lane, const Part& part, bool finds_fault) const {
  lane.start_afresh();
  for (int64_t i = 0; i < std::ssize(part.rows); ++i) {
    try {
      run_part(lane, part.piece(i, 1), finds_fault);
    } catch (const Error& error) {
      fail(error, "on example {}: {}", part.rows[i] + 1, error.what());
    }
  }
}

void SplitStep::map_part(Lane& lane, const Part& part) const {
  const int64_t count = std::ssize(part.rows);
  lane.feeder.feed(part.rows, true);
  lane.set_share(part.piece(0, 1).share());
  auto* const keys = has_row_keys_ ? static_cast<uint64_t*>(lane.row_keys.renew(DType::kInt64, {count, 2})) : nullptr;
  for (int64_t i = 0; i < count && has_row_keys_; ++i) write_key(part.piece(i, 1), keys + 2 * i);
  run_checked(*mapped_->program, lane.workspace, part.step);
  for (const Loss& loss : mapped_->options.losses) {
    if (loss.seed.empty() && lane.workspace.tensor(loss.blob).size() != count) fail("a row's loss must be one number");
  }
  lane.add_numbers(*lane.mapped, part.share(), count, users_);
  for (size_t k = 0; k < state_.size(); ++k) {
    const Tensor& after = lane.workspace.tensor(mapped_->state[k]);
    for (int64_t i = 0; i < count; ++i) add_state(lane, state_[k], take_row(after, i), part.piece(i, 1), false);
  }
}

// False if the rows must run one by one: to tell which is at fault, or since they differ in shape or fill the memory.
bool SplitStep::run_mapped(Lane& lane, const Part& part) const try {
  const int64_t count = std::ssize(part.rows);
  if (!lane.mapped || count == 1) return false;
  lane.start_afresh();
  const int64_t pieces = (count + most_mapped_ - 1) / most_mapped_;
  for (int64_t i = 0; i < pieces; ++i) {
    const int64_t start = count * i / pieces;
    map_part(lane, part.piece(start, count * (i + 1) / pieces - start));
  }
  return true;
} catch (const Error& error) {
  if (error.kind() == Error::Kind::kLimit) lane.mapped.reset();  // It takes long to reach one.
  return false;
}

void SplitStep::add_state(Lane& lane, const Place& state, Tensor after, const Part& part, bool finds_fault) const {
  const Tensor& before = workspace_.tensor(state.name);
  // What changes its shape is no statistic, but a placeholder for one of the net's own values.
  if (after.dtype() != before.dtype() || after.shape() != before.shape()) after = before;
  if (finds_fault && !is_finite(after) && is_finite(before)) {
    fail(Error::Kind::kNotFinite, "{} is not finite after step {}", quote(state.name), part.step + 1);
  }
  if (!is_float(after.dtype()) && part.first != 0) return;
  const double share = is_float(after.dtype()) ? part.share() : 1;
  const Tensor wide = after.cast(DType::kFloat64);
  double* sum = lane.numbers.mutable_data<double>() + state.offset;
  for (const double element : wide.values<double>()) *sum++ += share * element;
}

void SplitStep::add_up(const Part& share, bool finds_fault) {
  const int64_t count = std::ssize(share.rows);
  const int64_t busy = std::min(count, std::ssize(lanes_));
  Lane& total = *lanes_[0];
  if (busy == 0) return total.start_afresh();
  parallel_for(busy, [&](int64_t index) {
    Lane& lane = *lanes_[index];
    const int64_t start = count * index / busy;
    const Part part = share.piece(start, count * (index + 1) / busy - start);
    if (!options_.per_example) {
      run_micro_batches(lane, part, finds_fault);
    } else if (finds_fault || !run_mapped(lane, part)) {
      run_each_row(lane, part, finds_fault);
    }
  });
  for (int64_t i = 1; i < busy; ++i) {
    add_into(total.numbers, lanes_[i]->numbers);
    total.sums.add(lanes_[i]->sums);
  }
}

bool SplitStep::totals_are_finite() const {
  const Lane& total = *lanes_[0];
  const auto is_sound = [&](const Place& state) {
    const Tensor& before = workspace_.tensor(state.name);
    return is_finite(Tensor::wrap({before.size()}, total.numbers.data<double>() + state.offset)) || !is_finite(before);
  };
  return !total.sums.first_not_finite() && std::ranges::all_of(state_, is_sound);
}

void SplitStep::update_weights() {
  const Lane& total = *lanes_[0];
  const double* numbers = total.numbers.data<double>();
  for (const Place& state : state_) {
    const Tensor& before = workspace_.tensor(state.name);
    Tensor after = Tensor::uninitialized(DType::kFloat64, before.shape());
    std::copy_n(numbers + state.offset, after.size(), after.mutable_data<double>());
    workspace_.set(state.name, after.cast(before.dtype()));
  }
  for (size_t i = 0; i < lent_sums_.size(); ++i) {
    any_present_[i].set(numbers[users_ + i] > 0);
    WorkspaceBinding::store(workspace_, *lent_sums_[i], total.sums[i]);
  }
  update_program_->run(workspace_);
  // They stay set, or programs would look up their names again.
  for (Blob* sum : lent_sums_) *sum = Tensor();
}

void SplitStep::run(int64_t step, std::span<const int64_t> rows, std::span<double> values) {
  const Part share = own_share(step, rows);
  together(options_.peers, [this, &share] {
    stop_if_cancelled();
    rate_.go_to(share.step);
    add_up(share, false);
    if (!totals_are_finite()) add_up(share, true);
  });
  // From here on all processes must finish the step.
  const CancelWhen guard(kNeverCancelled);
  Lane& total = *lanes_[0];
  if (options_.peers.count > 1) {
    total.sums.add_up_over(options_.peers);
    options_.peers.sum(total.numbers);
  }
  std::copy_n(total.numbers.data<double>(), values.size(), values.begin());
  labels_.divide(values);
  // The shares of the parts need not add up to exactly 1. Without any label the sums are zeros already.
  const double weight = labels_.among(values);
  total.sums.divide_and_clip(weight > 0 && std::abs(weight - 1) > 1e-14 ? weight : 1, clipping_);
  update_weights();
}

}  // namespace backflow
