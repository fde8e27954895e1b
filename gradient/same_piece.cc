#include "gradient/same_piece.h"

#include <algorithm>
#include <cmath>

#include "runtime/fail.h"

namespace backflow {
namespace {

constexpr double kBend = 1e-3;  // Curvature alone makes the two sides of so short a step differ by far less.
constexpr double kShortShare = 0x1p-12;

bool has_kernel_on(const Node& node, std::span<const Blob> inputs) {
  return node.primitive->reference != nullptr && std::ranges::all_of(inputs, &Blob::is_tensor);
}

bool is_float64(const Blob& blob) { return blob.tensor().dtype() == DType::kFloat64; }

bool are_alike(std::span<const Blob> some, std::span<const Blob> others) {
  return std::ranges::equal(some, others, [](const Blob& a, const Blob& b) {
    return a.tensor().dtype() == b.tensor().dtype() && a.tensor().shape() == b.tensor().shape();
  });
}

}  // namespace

void SamePiece::record(const Node& node, std::span<const Blob> inputs, std::span<const Blob> outputs) {
  if (!has_kernel_on(node, inputs)) return;
  record_.push_back({node.primitive, {inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}});
}

// At this share of the way from the recorded inputs to the present ones.
std::vector<Blob> SamePiece::outputs_along(const Node& node, const Evaluated& centre, std::span<const Blob> inputs,
                                           double share) {
  std::vector<Blob> moved = centre.inputs;
  for (size_t k = 0; k < moved.size(); ++k) {
    if (!is_float64(moved[k]) || moved[k].tensor() == inputs[k].tensor()) continue;
    Tensor tensor = moved[k].tensor();
    auto* values = tensor.mutable_data<double>();
    for (const double target : inputs[k].tensor().values<double>()) {
      if (target != *values) *values += share * (target - *values);  // An infinite mask stays one.
      ++values;
    }
    moved[k] = std::move(tensor);
  }
  std::vector<Blob> outputs(centre.outputs.size());
  evaluator_.evaluate(node, moved, outputs);
  if (!are_alike(outputs, centre.outputs)) fail("a shape changes near the point");
  return outputs;
}

// A kink lies on one side of the point, so the other side, mirrored, continues the piece. A much shorter step tells
// which is which.
void SamePiece::amend(const Node& node, std::span<const Blob> inputs, std::span<Blob> outputs) {
  if (!has_kernel_on(node, inputs)) return;
  const Evaluated* centre = next_ < record_.size() ? &record_[next_++] : nullptr;
  if (centre == nullptr || centre->primitive != node.primitive || !are_alike(inputs, centre->inputs) ||
      !are_alike(outputs, centre->outputs)) {
    fail("the run has left the path");
  }
  if (std::ranges::equal(inputs, centre->inputs, {}, &Blob::tensor, &Blob::tensor)) return;
  const std::vector<Blob> opposite = outputs_along(node, *centre, inputs, -1);
  std::vector<Blob> close;
  for (size_t k = 0; k < outputs.size(); ++k) {
    if (!is_float64(outputs[k])) {
      outputs[k] = centre->outputs[k];
      continue;
    }
    Tensor amended = outputs[k].tensor();
    const double *at = centre->outputs[k].tensor().data<double>(), *behind = opposite[k].tensor().data<double>();
    for (int64_t i = 0; i < amended.size(); ++i) {
      const double rise = amended.data<double>()[i] - at[i], mirrored = at[i] - behind[i];
      if (!(std::abs(rise - mirrored) > kBend * std::max(std::abs(rise), std::abs(mirrored)))) continue;
      if (close.empty()) close = outputs_along(node, *centre, inputs, kShortShare);
      const double straight = (close[k].tensor().data<double>()[i] - at[i]) / kShortShare;
      if (8 * std::abs(mirrored - straight) < std::abs(rise - straight)) {
        amended.mutable_data<double>()[i] = at[i] + mirrored;
      }
    }
    outputs[k] = std::move(amended);
  }
}

}  // namespace backflow
