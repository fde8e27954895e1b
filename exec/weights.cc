#include "exec/weights.h"

#include <cstring>
#include <numeric>
#include <set>

#include "exec/plan.h"
#include "runtime/access.h"

namespace backflow {
namespace {

using detail::Access;
using Holding = FixedInputs::Holding;

constexpr int64_t kLeastWithStandIn = 4096;

bool is_same_tensor(const Blob& a, const Blob& b) {
  return a.is_tensor() && b.is_tensor() && a.tensor().bytes() == b.tensor().bytes() &&
         a.tensor().dtype() == b.tensor().dtype() && a.tensor().shape() == b.tensor().shape();
}

// Has the moves carry each element's number, from 1, in the place of its bits. That shows where each went.
template <class Number>
Tensor in_first_order(const Tensor& layout, const Tensor& rearranged, std::span<const Launch> moves) {
  Tensor numbers = Tensor::uninitialized(layout.dtype(), layout.shape());
  auto* first = static_cast<Number*>(numbers.mutable_bytes());
  std::iota(first, first + numbers.size(), 1);
  for (const Launch& move : moves) {
    Tensor moved = Tensor::zeros(layout.dtype(), move.types[0].shape);  // A kernel need not write all of its padding.
    const void* from = numbers.bytes();
    void* to = moved.mutable_bytes();
    move.kernel({&from, &to});
    numbers = std::move(moved);
  }
  Tensor result = Tensor::uninitialized(layout.dtype(), layout.shape());
  const auto* places = static_cast<const Number*>(numbers.bytes());
  const auto* from = static_cast<const Number*>(rearranged.bytes());
  auto* to = static_cast<Number*>(result.mutable_bytes());
  for (int64_t i = 0; i < numbers.size(); ++i) {
    if (places[i] != 0) std::memcpy(to + places[i] - 1, from + i, sizeof(Number));
  }
  return result;
}

}  // namespace

bool Reliance::holds(const Blob* given) const {
  return given == initial ? is_initial : !is_initial || is_same_tensor(*given, shared);
}

Weights::Weights(PlanSource& source, std::span<const std::string> data)
    : initials_(source.inputs.size()), weights_(source.inputs.size()) {
  std::set<std::string_view> changing(data.begin(), data.end());
  changing.insert(source.stores.begin(), source.stores.end());
  for (size_t i = 0; i < source.inputs.size(); ++i) weights_[i].is_steady = !changing.contains(source.inputs[i]);
  TensorMap& initializers = source.net.initializers;
  for (size_t i = 0; i < source.inputs.size(); ++i) {
    const auto found = initializers.find(source.inputs[i]);
    if (found == initializers.end()) continue;
    const Tensor& tensor = found->second;
    initials_[i] = tensor;
    // Its lender may change borrowed memory between runs.
    if (!is_steady(i) || Access::is_borrowed(tensor)) continue;
    weights_[i].value = tensor;
    weights_[i].has_stand_in = tensor.size() >= kLeastWithStandIn;
    if (has_stand_in(i)) initials_[i] = Access::layout(tensor.dtype(), tensor.shape());
  }
  for (auto& [name, tensor] : initializers) {
    if (tensor.size() >= kLeastWithStandIn) tensor = Access::layout(tensor.dtype(), tensor.shape());
  }
}

std::vector<Holding> Weights::holdings(std::span<const Blob* const> inputs) {
  std::vector<Holding> result(inputs.size(), Holding::kNone);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Blob& value = weights_[i].value;
    std::optional<Holding>& holding = weights_[i].holding;
    // The first plan settles it, since plans hold weights too, and none should depend on which came before.
    if (!holding) {
      holding = !value.is_set()                       ? Holding::kNone
                : Access::buffer(value).owners() == 1 ? Holding::kSole
                                                      : Holding::kShared;
    }
    if (reliance(i, true).holds(inputs[i])) result[i] = *holding;
  }
  return result;
}

Reliance Weights::reliance(size_t input, bool is_initial) const {
  const Weight& weight = weights_[input];
  return {input, &initials_[input], is_initial, weight.holding == Holding::kShared ? weight.value : Blob()};
}

Tensor Weights::value(size_t input) {
  Weight& weight = weights_[input];
  if (!weight.value.is_set()) {
    const Tensor& layout = initials_[input].tensor();
    const auto restore = size_of(layout.dtype()) == 4 ? in_first_order<uint32_t> : in_first_order<uint64_t>;
    weight.value = restore(layout, *weight.rearranged, weight.moves);
  }
  return weight.value.tensor();
}

void Weights::note_rearranged(size_t input, std::shared_ptr<const Tensor> tensor, std::vector<Launch> moves) {
  Weight& weight = weights_[input];
  const bool can_be_numbered = size_of(tensor->dtype()) >= 4 && tensor->size() < INT32_MAX / 2;
  if (weight.holding != Holding::kSole || weight.rearranged != nullptr || !can_be_numbered) return;
  weight.rearranged = std::move(tensor);
  weight.moves = std::move(moves);
}

void Weights::let_go(size_t input) {
  Weight& weight = weights_[input];
  if (weight.rearranged != nullptr && Access::buffer(weight.value).owners() == 1) weight.value = Blob();
}

}  // namespace backflow
