#include "exec/plan_cache.h"

#include "controlflow/declared_types.h"

namespace backflow {
namespace {

constexpr int64_t kLargestOffered = 64;  // Enough for shapes, axes, bounds and the sizes of a split.
constexpr size_t kReplacementsPlanned = 2;

// A plan must not share memory with its caller, who may hold a pointer to it.
Tensor private_copy(const Tensor& tensor) {
  Tensor copy = tensor;
  copy.mutable_bytes();
  return copy;
}

}  // namespace

// Sequences come in hundreds of lengths, and planning costs more than a step. Only a large net's plans are worth
// forgetting sooner.
size_t plans_kept(const Plan& plan) {
  constexpr size_t kValuesKept = 250'000;
  return std::clamp<size_t>(kValuesKept / (plan.graph().value_count() + 1), 16, 512);
}

PlanCache::PlanCache(PlanSource& source, std::span<const std::string> data) : source_(source), weights_(source, data) {
  for (size_t i = 0; i < source.inputs.size(); ++i) histories_.push_back({.is_steady = weights_.is_steady(i)});
}

std::shared_ptr<const Plan> PlanCache::plan_for(std::span<const Blob* const> inputs) {
  const std::lock_guard lock(mutex_);
  if (bring_to_front(plans_, [&](const auto& plan) { return plan->fits(inputs); })) return plans_.front();
  for (size_t i = 0; i < inputs.size(); ++i) check_declared_type(source_.net, source_.inputs[i], *inputs[i]);
  note_replacements(inputs);
  std::vector<Type> types(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) types[i] = offered_type(i, *inputs[i]);
  auto plan = std::make_shared<const Plan>(source_, std::move(types), prologue_, inputs);
  if (!plans_.empty() && plans_.size() >= plans_kept(*plans_.back())) plans_.pop_back();
  plans_.insert(plans_.begin(), plan);
  return plan;
}

// A value that changes along with the shapes costs no plan of its own, so it does not count.
void PlanCache::note_replacements(std::span<const Blob* const> inputs) {
  const auto alike = std::ranges::find_if(plans_, [&](const auto& plan) { return plan->fits_types(inputs); });
  if (alike == plans_.end()) return;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<Tensor>& planned = (*alike)->input_types()[i].value;
    auto& [is_steady, replacements] = histories_[i];
    if (!is_steady || !planned) continue;
    const Tensor& value = inputs[i]->tensor();
    if (value == *planned || std::ranges::find(replacements, value) != replacements.end()) continue;
    replacements.push_back(private_copy(value));
    is_steady = replacements.size() <= kReplacementsPlanned;
  }
}

// Floats can give shapes too, as the scales of a Resize do, but only those that come with the net are worth a try.
Type PlanCache::offered_type(size_t input, const Blob& blob) const {
  if (!histories_[input].is_steady || !blob.is_tensor() || blob.tensor().size() > kLargestOffered) {
    return Type::of(blob);
  }
  const Tensor& value = blob.tensor();
  const auto initializer = source_.net.initializers.find(source_.inputs[input]);
  const bool is_initial = initializer != source_.net.initializers.end() && initializer->second == value;
  const bool is_integer = !is_float(value.dtype()) && value.dtype() != DType::kBool;
  return is_integer || is_initial ? Type::constant(private_copy(value)) : Type::of(blob);
}

}  // namespace backflow
