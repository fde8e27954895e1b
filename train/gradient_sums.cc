#include "train/gradient_sums.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/optimizers.h"
#include "runtime/binding.h"
#include "runtime/reserved.h"
#include "train/non_finite.h"

namespace backflow {
namespace {

// Changes a blob's tensor on its own memory.
template <class Change>
void change_in_place(Blob& blob, const Change& change) {
  Tensor tensor = std::exchange(blob, Blob()).tensor();
  change(tensor);
  blob = std::move(tensor);
}

// Calls `visit(count, elements)`.
template <class Visit>
void visit_floats(Blob& blob, const Visit& visit) {
  change_in_place(blob, [&](Tensor& tensor) {
    tensor.dtype() == DType::kFloat32 ? visit(tensor.size(), tensor.mutable_data<float>())
                                      : visit(tensor.size(), tensor.mutable_data<double>());
  });
}

void add_up_as_one(const Peers& peers, DType dtype, const std::vector<Blob*>& blobs) {
  int64_t size = 0;
  for (const Blob* blob : blobs) size += blob->tensor().size();
  if (size == 0) return;
  Tensor joined = Tensor::uninitialized(dtype, {size});
  char* to = static_cast<char*>(joined.mutable_bytes());
  for (const Blob* blob : blobs) {
    to = std::copy_n(static_cast<const char*>(blob->tensor().bytes()), blob->tensor().byte_size(), to);
  }
  peers.sum(joined);
  const char* from = static_cast<const char*>(joined.bytes());
  for (Blob* blob : blobs) {
    change_in_place(*blob, [&](Tensor& tensor) {
      std::copy_n(from, tensor.byte_size(), static_cast<char*>(tensor.mutable_bytes()));
      from += tensor.byte_size();
    });
  }
}

}  // namespace

std::string sum_blob(const std::string& weight) { return reserved::kGradientSum + weight; }

void add_into(Tensor& total, const Tensor& term) {
  if (term.dtype() == DType::kFloat32) {
    return kernels::sgd_update(term.size(), -1, term.data<float>(), total.mutable_data<float>());
  }
  kernels::sgd_update(term.size(), -1, term.data<double>(), total.mutable_data<double>());
}

void set_to_zero(Tensor& tensor) {
  if (tensor.size() > 0) std::memset(tensor.mutable_bytes(), 0, tensor.byte_size());
}

GradientSums::GradientSums(Workspace& workspace, const std::vector<Gradient>& gradients) {
  for (const auto& [name, gradient] : gradients) {
    const Tensor& weight = workspace.tensor(name);
    workspace.set(sum_blob(name), Tensor::zeros(weight.dtype(), weight.shape()));
    sums_.push_back(&WorkspaceBinding::entry(workspace, sum_blob(name)));
  }
}

std::optional<size_t> GradientSums::first_not_finite() const {
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!is_finite(sums_[i]->tensor())) return i;
  }
  return std::nullopt;
}

void GradientSums::clear() {
  for (Blob* sum : sums_) change_in_place(*sum, set_to_zero);
}

void GradientSums::add(const GradientSums& other) {
  for (size_t i = 0; i < sums_.size(); ++i) change_in_place(*sums_[i], [&](Tensor& sum) { add_into(sum, other[i]); });
}

// Small tensors travel together, since each message has a cost of its own.
void GradientSums::add_up_over(const Peers& peers) {
  constexpr size_t kLargeBytes = size_t{1} << 20;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    std::vector<Blob*> small;
    for (Blob* sum : sums_) {
      if (sum->tensor().dtype() != dtype) continue;
      sum->tensor().byte_size() < kLargeBytes ? small.push_back(sum) : change_in_place(*sum, peers.sum);
    }
    add_up_as_one(peers, dtype, small);
  }
}

void GradientSums::divide_and_clip(double divisor, const ClipSettings& clipping) {
  const double limit = clipping.value * divisor;
  double squares = 0;
  for (size_t i = 0; i < sums_.size() && std::isfinite(clipping.norm); ++i) {
    visit_floats(*sums_[i], [&](int64_t count, auto* g) { squares += kernels::clamped_squares(count, limit, g); });
  }
  const double factor = clipping.factor(squares / (divisor * divisor)) / divisor;
  if (factor == 1 && std::isinf(limit)) return;
  for (Blob* sum : sums_) {
    visit_floats(*sum, [&](int64_t count, auto* g) { kernels::clamp_and_scale(count, limit, factor, g); });
  }
}

}  // namespace backflow
