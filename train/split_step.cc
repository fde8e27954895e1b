#include "train/split_step.h"

#include <algorithm>
#include <cstring>

#include "gradient/presence.h"
#include "kernels/optimizers.h"
#include "ops/registry.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"
#include "runtime/reserved.h"
#include "train/non_finite.h"
#include "train/peers.h"

namespace backflow {
namespace {

constexpr size_t kNumbers = 2;  // among the totals

std::string sum_blob(const std::string& weight) { return reserved::kGradientSum + weight; }

std::string any_present_blob(const std::string& weight) { return reserved::kAnyPresent + weight; }

// A loss that is seeded row by row is a sum over the batch, not a mean. Its seed makes up for the part's share.
std::vector<Loss> with_scaled_seeds(Net& net, std::vector<Loss> losses, const TensorMap& data) {
  for (size_t i = 0; i < losses.size(); ++i) {
    if (!data.contains(losses[i].seed)) continue;
    const std::string scaled = reserved::kScaledSeed + std::to_string(i);
    net.add("CastLike", {reserved::kInverseShare, losses[i].seed}, {scaled}).domain = "backflow";
    net.add("Mul", {losses[i].seed, scaled}, {scaled}).domain = "backflow";
    losses[i].seed = scaled;
  }
  return losses;
}

void add_into(Tensor& total, int64_t offset, const Tensor& term) {
  if (term.dtype() == DType::kFloat32) {
    return kernels::sgd_update(term.size(), -1, term.data<float>(), total.mutable_data<float>() + offset);
  }
  kernels::sgd_update(term.size(), -1, term.data<double>(), total.mutable_data<double>() + offset);
}

void clear(Tensor& tensor) { std::memset(tensor.mutable_bytes(), 0, tensor.byte_size()); }

// Changes a blob's tensor on its own memory.
void clear(Blob& blob) {
  Tensor tensor = std::exchange(blob, Blob()).tensor();
  clear(tensor);
  blob = std::move(tensor);
}

}  // namespace

// What one thread works in.
struct SplitStep::Lane {
  Lane(const Workspace& parent, const TensorMap& data, const TrainOptions& options)
      : workspace(&parent), feeder(workspace, data), gauges(workspace, options) {}

  Workspace workspace;
  Feeder feeder;
  Gauges gauges;
  FedBlob minus_share{workspace, reserved::kMinusShare};
  FedBlob inverse_share{workspace, reserved::kInverseShare};
  FedBlob random{workspace, kRandomState};
  std::vector<Blob*> sums;
  std::vector<const Blob*> present;
  Tensor numbers;
};

SplitStep::SplitStep(Net net, Workspace& workspace, const TensorMap& data, const TrainOptions& options, int64_t steps,
                     const std::vector<std::string>& state)
    : workspace_(workspace),
      options_(options),
      losses_(with_scaled_seeds(net, options.losses, data)),
      rate_(workspace, options, steps) {
  TrainOptions scaled = options;
  scaled.losses = losses_;
  training_ = with_gradients(std::move(net), workspace, scaled);
  Net adding = training_.net;
  std::vector<std::string> fetch = append_checks(adding, scaled, true);

  std::array<int64_t, 3> sizes{0, 0, std::ssize(reported_values(options))};
  const auto place = [&](const std::string& name, size_t total) {
    return Place{name, total, std::exchange(sizes[total], sizes[total] + workspace.tensor(name).size())};
  };
  const std::vector<std::string> present = note_presence(adding, training_.gradients);
  fetch.insert(fetch.end(), present.begin(), present.end());
  users_ = std::exchange(sizes[kNumbers], sizes[kNumbers] + std::ssize(present));
  Net updating;
  std::vector<Gradient> totals;
  for (const auto& [weight, gradient] : training_.gradients) {
    const std::string sum = fetch.emplace_back(sum_blob(weight));
    // With minus the part's share of its batch as the rate, a step of SGD adds its gradient to the sum. The plan fuses
    // that step with the product or the scatter that makes the gradient, so a part never makes a dense one for a table.
    adding.add("SgdUpdate", {sum, gradient, reserved::kMinusShare}, {sum}).domain = "backflow";
    totals.push_back(gradient_if(updating, any_present_blob(weight), sum, weight));
    any_present_.emplace_back(workspace, any_present_blob(weight));
    gradients_.push_back(place(weight, workspace.tensor(weight).dtype() == DType::kFloat32 ? 0 : 1));
  }
  for (const std::string& name : state) {
    const Blob* blob = workspace.find(name);
    if (blob == nullptr || !blob->is_tensor() || name == kRandomState) continue;
    state_.push_back(place(fetch.emplace_back(name), kNumbers));
    has_statistics_ |= is_float(blob->tensor().dtype());
  }
  for (size_t i = 0; i < totals_.size(); ++i) {
    totals_[i] = Tensor::zeros(i == 0 ? DType::kFloat32 : DType::kFloat64, {sizes[i]});
  }
  gradient_program_.emplace(std::move(adding), CompileOptions{.fetch = fetch, .keep_state = false}, fed_blobs(data));
  update_program_.emplace(with_updates(std::move(updating), totals, options), CompileOptions{});

  lanes_.resize(options.per_example ? std::min<int64_t>(thread_count(), options.batch) : 1);
  for (std::unique_ptr<Lane>& lane : lanes_) {
    lane = std::make_unique<Lane>(workspace, data, options);
    lane->numbers = totals_[kNumbers];
    for (const std::string& flag : present) lane->present.push_back(&WorkspaceBinding::entry(lane->workspace, flag));
    for (const auto& [weight, total] : totals) {
      const std::string sum = sum_blob(weight);
      lane->workspace.set(sum, Tensor::zeros(workspace.tensor(weight).dtype(), workspace.tensor(weight).shape()));
      lane->sums.push_back(&WorkspaceBinding::entry(lane->workspace, sum));
    }
  }
}

SplitStep::~SplitStep() {
  for (const Place& gradient : gradients_) workspace_.erase(sum_blob(gradient.name));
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

void SplitStep::run_part(Lane& lane, const Part& part, bool finds_fault) const {
  const double share = static_cast<double>(part.rows.size()) / static_cast<double>(part.batch);
  lane.feeder.feed(part.rows);
  lane.minus_share.set(-share);
  lane.inverse_share.set(1 / share);
  // Each part draws from a sequence of its own, whichever thread or process runs it.
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  auto* const key = static_cast<uint64_t*>(lane.random.renew(DType::kInt64, {2}));
  key[0] = (~options_.seed * kOdd + part.step) * kOdd + part.first;
  key[1] = 0;
  try {
    run_checked(*gradient_program_, lane.workspace, part.step);
    const std::span numbers(lane.numbers.mutable_data<double>(), lane.numbers.size());
    lane.gauges.add_to(numbers, share);
    for (size_t i = 0; i < gradients_.size(); ++i)
      numbers[users_ + i] += *lane.present[i]->tensor().data<bool>() ? 1 : 0;
    add_state(lane, part, finds_fault);
    for (size_t i = 0; i < gradients_.size() && finds_fault; ++i) {
      if (is_finite(lane.sums[i]->tensor())) continue;
      fail(Error::Kind::kNotFinite, "the gradient of {} is not finite at step {}", quote(gradients_[i].name),
           part.step + 1);
    }
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kNotFinite) throw;
    for (const Place& state : state_) lane.workspace.erase(state.name);
    lane.feeder.feed(part.rows);
    fail_with_origin(error.what(), training_, losses_, lane.workspace);
  }
}

void SplitStep::add_state(Lane& lane, const Part& part, bool finds_fault) const {
  for (const Place& state : state_) {
    const Tensor& before = workspace_.tensor(state.name);
    Tensor after = lane.workspace.tensor(state.name);
    lane.workspace.erase(state.name);
    // What changes its shape is no statistic, but a placeholder for one of the net's own values.
    if (after.dtype() != before.dtype() || after.shape() != before.shape()) after = before;
    if (finds_fault && !is_finite(after) && is_finite(before)) {
      fail(Error::Kind::kNotFinite, "{} is not finite after step {}", quote(state.name), part.step + 1);
    }
    if (!is_float(after.dtype()) && part.first != 0) continue;
    const double share = static_cast<double>(part.rows.size()) / static_cast<double>(part.batch);
    const Tensor wide = after.cast(DType::kFloat64);
    double* sum = lane.numbers.mutable_data<double>() + state.offset;
    for (const double element : wide.values<double>()) *sum++ += is_float(after.dtype()) ? share * element : element;
  }
}

void SplitStep::add_up(const Part& share, bool finds_fault) {
  const int64_t count = std::ssize(share.rows);
  const int64_t busy = std::min(count, std::ssize(lanes_));
  for (Tensor& total : totals_) clear(total);
  if (busy == 0) return;
  parallel_for(busy, [&](int64_t index) {
    Lane& lane = *lanes_[index];
    clear(lane.numbers);
    for (Blob* sum : lane.sums) clear(*sum);
    if (!options_.per_example) return run_part(lane, share, finds_fault);
    for (int64_t i = count * index / busy; i < count * (index + 1) / busy; ++i) {
      try {
        run_part(lane, {share.step, share.rows.subspan(i, 1), share.first + i, share.batch}, finds_fault);
      } catch (const Error& error) {
        fail(error, "on example {}: {}", share.rows[i] + 1, error.what());
      }
    }
  });
  for (const std::unique_ptr<Lane>& lane : std::span(lanes_).first(busy)) {
    add_into(totals_[kNumbers], 0, lane->numbers);
    for (size_t i = 0; i < gradients_.size(); ++i) {
      add_into(totals_[gradients_[i].total], gradients_[i].offset, lane->sums[i]->tensor());
    }
  }
}

bool SplitStep::totals_are_finite() const {
  const auto is_sound = [&](const Place& state) {
    const Tensor& before = workspace_.tensor(state.name);
    return is_finite(Tensor::wrap({before.size()}, totals_[kNumbers].data<double>() + state.offset)) ||
           !is_finite(before);
  };
  return is_finite(totals_[0]) && is_finite(totals_[1]) && std::ranges::all_of(state_, is_sound);
}

void SplitStep::store_totals() {
  for (const Place& state : state_) {
    const Tensor& before = workspace_.tensor(state.name);
    Tensor after = Tensor::uninitialized(DType::kFloat64, before.shape());
    std::copy_n(totals_[kNumbers].data<double>() + state.offset, after.size(), after.mutable_data<double>());
    workspace_.set(state.name, after.cast(before.dtype()));
  }
  for (size_t i = 0; i < gradients_.size(); ++i) any_present_[i].set(totals_[kNumbers].data<double>()[users_ + i] > 0);
  const std::array memory{totals_[0].bytes(), totals_[1].bytes()};
  if (std::exchange(lent_, memory) == memory) return;
  for (const Place& gradient : gradients_) {
    const DType dtype = totals_[gradient.total].dtype();
    const char* start = static_cast<const char*>(memory[gradient.total]) + gradient.offset * size_of(dtype);
    workspace_.set(sum_blob(gradient.name), Tensor::wrap(dtype, workspace_.tensor(gradient.name).shape(), start));
  }
}

void SplitStep::run(int64_t step, std::span<const int64_t> rows, std::span<double> values) {
  const Part share = own_share(step, rows);
  together(options_.peers, [this, &share] {
    stop_if_cancelled();
    rate_.go_to(share.step);
    add_up(share, false);
    if (!totals_are_finite()) add_up(share, true);
  });
  for (Tensor& total : totals_) {
    if (options_.peers.count > 1 && total.size() > 0) options_.peers.sum(total);
  }
  std::copy_n(totals_[kNumbers].data<double>(), values.size(), values.begin());
  // From here on all processes must finish the step.
  const CancelWhen guard(kNeverCancelled);
  store_totals();
  update_program_->run(workspace_);
}

}  // namespace backflow
