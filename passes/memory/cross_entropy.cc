#include "passes/memory/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/loss/cross_entropy.h"
#include "kernels/work.h"
#include "ops/float_kernels.h"
#include "ops/softmax_loss.h"
#include "passes/fused.h"

namespace backflow {
namespace {

constexpr int64_t kWorkOfExp = 8;
constexpr int64_t kNoLabel = -1;

std::vector<int64_t> rows_of_labels(const Inference& node) {
  const std::span<const int64_t> given = node.args.integers("rows");
  std::vector<int64_t> rows(given.begin(), given.end());
  if (rows.empty()) {
    rows.resize(node.shape(1)[0]);
    std::iota(rows.begin(), rows.end(), 0);
  }
  return rows;
}

// The scale of a row that was not read has the total 0.
template <class T>
void measure_rows(const Operands& at, std::span<const int64_t> rows, int64_t classes, const bool* ignored) {
  const auto* const labels = at.in<int64_t>(1);
  const int64_t count = std::ssize(rows);
  for (int64_t i = 0; i < count; ++i) checked_label(labels[i], classes);
  const auto is_read = [&](int64_t i) { return ignored == nullptr || !ignored[i]; };
  const auto scores = [&](int64_t i) { return at.in<T>(0) + rows[i] * classes; };
  auto* const scales = at.out<kernels::SoftmaxScale<T>>(1);
  // Ignored rows come in runs, so the threads take turns.
  const int64_t tasks = kernels::task_count(kWorkOfExp * count * classes, count);
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t i = task; i < count; i += tasks) {
      scales[i] = {};
      at.out<T>()[i] = 0;
      if (!is_read(i)) continue;
      stop_if_cancelled();
      const int64_t next = i + tasks < count && is_read(i + tasks) ? i + tasks : i;
      scales[i] = kernels::softmax_scale(classes, scores(i), scores(next));
      at.out<T>()[i] = scales[i].top - scores(i)[labels[i]] + std::log(scales[i].total);
    }
  });
}

Kernel prepare_cross_entropy(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [rows = rows_of_labels(node), classes = node.shape(0)[1], ignores = node.input_count() > 2](
               const Operands& at) { measure_rows<T>(at, rows, classes, ignores ? at.in<bool>(2) : nullptr); };
  });
}

template <class T>
void write_errors(const Operands& at, std::span<const int64_t> label_of_row, int64_t classes) {
  const int64_t count = std::ssize(label_of_row);
  const int64_t tasks = kernels::task_count(kWorkOfExp * count * classes, count);
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t row = task; row < count; row += tasks) {
      stop_if_cancelled();
      const T* const scores = at.in<T>(0) + row * classes;
      T* const errors = at.out<T>() + row * classes;
      const int64_t i = label_of_row[row];
      if (i == kNoLabel || at.in<T>(3)[i] == 0) {
        std::fill_n(errors, classes, T{0});
        continue;
      }
      auto scale = at.in<kernels::SoftmaxScale<T>>(2)[i];
      if (scale.total == 0) scale = kernels::softmax_scale(classes, scores, scores);
      kernels::softmax_error(classes, scores, scale, at.in<int64_t>(1)[i], at.in<T>(3)[i], errors);
    }
  });
}

Kernel prepare_cross_entropy_gradient(const Inference& node) {
  std::vector<int64_t> label_of_row(node.shape(0)[0], kNoLabel);
  for (int64_t i = 0; const int64_t row : rows_of_labels(node)) label_of_row[row] = i++;
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return
        [label_of_row, classes = node.shape(0)[1]](const Operands& at) { write_errors<T>(at, label_of_row, classes); };
  });
}

}  // namespace

constinit const Primitive kCrossEntropy{
    .name = "CrossEntropy",
    .inputs = {2, 3},
    .outputs = 2,
    .traits = kFallible,
    .infer =
        [](Inference& node) {
          node.set(node.dtype(0), node.shape(1));
          node.set(node.dtype(0), {node.shape(1)[0], 2}, 1);
        },
    .reference = never_called,
    .prepare = prepare_cross_entropy,
};

constinit const Primitive kCrossEntropyGradient{
    .name = "CrossEntropyGradient",
    .inputs = 4,
    .infer = [](Inference& node) { node.set(node.dtype(0), node.shape(0)); },
    .reference = never_called,
    .prepare = prepare_cross_entropy_gradient,
    .reusable_input = [](const Node&) { return 0; },
};

}  // namespace backflow
