#include "ops/updates.h"

#include <algorithm>
#include <cmath>

#include "kernels/work.h"
#include "runtime/fail.h"

namespace backflow {

std::optional<UpdateRule> update_rule(const Primitive& primitive) {
  if (&primitive == &kSgdUpdate) return UpdateRule::kSgd;
  if (&primitive == &kMomentumUpdate) return UpdateRule::kMomentum;
  if (&primitive == &kAdagradUpdate) return UpdateRule::kAdagrad;
  if (&primitive == &kAdamUpdate) return UpdateRule::kAdam;
  return std::nullopt;
}

UpdateSettings UpdateSettings::of(UpdateRule rule, Args args) {
  return {.beta1 = args.real(rule == UpdateRule::kMomentum ? "momentum" : "beta1", 0.9),
          .beta2 = args.real("beta2", 0.999),
          .epsilon = args.real("epsilon", rule == UpdateRule::kAdagrad ? 1e-10 : 1e-8),
          .weight_decay = args.real("weight_decay", 0),
          .l2 = args.real("l2", 0),
          .lazy = args.flag("lazy")};
}

ClipSettings ClipSettings::of(Args args) {
  const auto limit = [&](std::string_view name) {
    const double given = args.real(name, INFINITY);
    if (!(given > 0)) fail("the limit on the {} must be positive, not {}", name, given);
    return given;
  };
  return {limit("value"), limit("norm")};
}

// A gradient that is not finite stays so, and is not hidden by a factor of zero.
double ClipSettings::factor(double squares) const {
  return std::isfinite(squares) && std::sqrt(squares) > norm ? norm / std::sqrt(squares) : 1;
}

template <class T>
UpdateKernel<T>::UpdateKernel(UpdateRule rule, const Inference& node, size_t input_count)
    : rule_(rule),
      settings_(UpdateSettings::of(rule, node.args)),
      rate_(node, tensors() + 1),
      rows_(node.rank(0) == 0 ? 1 : node.shape(0)[0]),
      width_(rows_ == 0 ? 0 : node.shape(0).size() / rows_),
      switch_(input_count > update_switch(tensors()) ? update_switch(tensors()) : 0) {}

// The other rules take what they need of Adam's settings.
template <class T>
kernels::AdamStep UpdateKernel<T>::step_of(const Operands& at) const {
  kernels::AdamStep step{rate_(at), settings_.beta1, settings_.beta2, settings_.epsilon, settings_.weight_decay};
  if (rule_ == UpdateRule::kAdam) {
    const auto count = static_cast<double>(*at.in<int64_t>(tensors() + 2));
    step.correction1 = 1 - std::pow(settings_.beta1, count);
    step.correction2 = 1 - std::pow(settings_.beta2, count);
  }
  return step;
}

template <class T>
void UpdateKernel<T>::run(const kernels::AdamStep& step, const Operands& at, int64_t offset, int64_t count,
                          const T* g) const {
  T* const w = at.out<T>() + offset;
  const double l2 = settings_.l2;
  switch (rule_) {
    case UpdateRule::kSgd:
      return kernels::sgd_update(count, step.rate, g, w, l2);
    case UpdateRule::kMomentum:
      return kernels::momentum_update(count, step.rate, step.beta1, g, at.out<T>(1) + offset, w, l2);
    case UpdateRule::kAdagrad:
      return kernels::adagrad_update(count, step.rate, step.epsilon, g, at.out<T>(1) + offset, w, l2);
    case UpdateRule::kAdam:
      return kernels::adam_update(count, step, g, at.out<T>(1) + offset, at.out<T>(2) + offset, w, l2);
  }
}

template <class T>
void UpdateKernel<T>::run_row(const kernels::AdamStep& step, const Operands& at, int64_t row, const T* g) const {
  if (settings_.lazy && std::all_of(g, g + width_, [](T element) { return element == 0; })) return;
  run(step, at, row * width_, width_, g);
}

template <class T>
void UpdateKernel<T>::run_without_gradient(const kernels::AdamStep& step, const Operands& at, int64_t first,
                                           int64_t last) const {
  static constexpr std::array<T, 2048> kZeros{};
  for (int64_t offset = first * width_; offset < last * width_; offset += std::ssize(kZeros)) {
    run(step, at, offset, std::min<int64_t>(std::ssize(kZeros), last * width_ - offset), kZeros.data());
  }
}

template <class T>
void UpdateKernel<T>::operator()(const Operands& at) const {
  if (is_skipped(at)) return;
  const kernels::AdamStep step = step_of(at);
  const T* const g = at.in<T>(tensors());
  if (!settings_.lazy) return run(step, at, 0, rows_ * width_, g);
  kernels::for_ranges(rows_, rows_ * width_, 1, [&](kernels::Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) run_row(step, at, row, g + row * width_);
  });
}

template <class T>
void UpdateKernel<T>::on_rows(const Operands& at, std::span<const int64_t> rows) const {
  constexpr int64_t kAhead = 8;
  if (is_skipped(at)) return;
  const kernels::AdamStep step = step_of(at);
  const T* const g = at.in<T>(tensors());
  const int64_t row_work = static_cast<int64_t>(tensors()) * width_;
  const bool others_rest =
      settings_.lazy || (T(settings_.l2) == 0 && (rule_ == UpdateRule::kSgd || rule_ == UpdateRule::kAdagrad));
  if (others_rest) {
    const int64_t count = std::ssize(rows);
    return kernels::for_ranges(count, count * (row_work + 64), 1, [&](kernels::Range range) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        for (size_t k = 0; k < tensors() && i + kAhead < range.end; ++k) {
          __builtin_prefetch(at.out<T>(k) + rows[i + kAhead] * width_);
        }
        run_row(step, at, rows[i], g + i * width_);
      }
    });
  }
  kernels::for_ranges(rows_, rows_ * row_work, 1, [&](kernels::Range range) {
    int64_t next = range.begin;
    for (auto row = std::ranges::lower_bound(rows, next); row != rows.end() && *row < range.end; next = *row++ + 1) {
      run_without_gradient(step, at, next, *row);
      run_row(step, at, *row, g + (row - rows.begin()) * width_);
    }
    run_without_gradient(step, at, next, range.end);
  });
}

template <class T>
void UpdateKernel<T>::on_clipped(const Operands& at, double limit, double factor) const {
  if (factor == 1 && std::isinf(limit)) return (*this)(at);
  if (is_skipped(at)) return;
  const kernels::AdamStep step = step_of(at);
  const int64_t size = rows_ * width_;
  kernels::for_ranges(size, 2 * static_cast<int64_t>(tensors()) * size, kernels::kLineOf<T>, [&](kernels::Range range) {
    alignas(64) std::array<T, 512> tile;  // So short that the fetching of the other operands never stops.
    for (int64_t offset = range.begin; offset < range.end; offset += std::ssize(tile)) {
      const int64_t count = std::min<int64_t>(std::ssize(tile), range.end - offset);
      std::copy_n(at.in<T>(tensors()) + offset, count, tile.data());
      kernels::clamp_and_scale(count, limit, factor, tile.data());
      run(step, at, offset, count, tile.data());
    }
  });
}

template class UpdateKernel<float>;
template class UpdateKernel<double>;

}  // namespace backflow
