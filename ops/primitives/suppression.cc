// Non-maximum suppression. It computes in float32, where the thresholds were chosen.
#include "ops/suppression.h"

#include <cmath>

#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

struct Box {
  Box(const float* numbers, bool from_centre) {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = numbers[axis];
      const float b = numbers[axis + 2];
      low[axis] = from_centre ? a - b / 2 : std::min(a, b);
      high[axis] = from_centre ? a + b / 2 : std::max(a, b);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }
  /// The area of the intersection over that of the union.
  float overlap(const Box& other) const {
    float shared = 1;
    for (int axis = 0; axis < 2; ++axis) {
      shared *= std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    }
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }

  std::array<float, 2> low{}, high{};
};

// Example, class and box, for each box that is kept. The inputs are the primitive's.
std::vector<int64_t> survivors(Args args, const std::vector<const Tensor*>& inputs) {
  const Tensor boxes = inputs[0]->cast(DType::kFloat32);
  const Elements<float> scores(*inputs[1]);
  const Shape& shape = inputs[1]->shape();
  const auto most = inputs[2]->item<int64_t>();
  const auto limit = inputs[3]->item<float>();
  if (!(limit >= 0 && limit <= 1)) fail("the overlap must be between 0 and 1, not {}", limit);
  const std::optional<float> least = inputs.size() == 5 ? std::optional(inputs[4]->item<float>()) : std::nullopt;
  const bool from_centre = args.flag("center_point_box");
  std::vector<int64_t> result;
  for (int64_t line = 0; line * shape[2] < scores.size(); ++line) {
    const int64_t example = line / shape[1];
    const auto score = [&](int64_t i) { return scores[line * shape[2] + i]; };
    std::vector<int64_t> order;
    for (int64_t i = 0; i < shape[2]; ++i) {
      if (least ? score(i) > *least : !std::isnan(score(i))) order.push_back(i);
    }
    std::sort(order.begin(), order.end(),
              [&](int64_t i, int64_t j) { return score(i) == score(j) ? i < j : score(i) > score(j); });
    std::vector<Box> kept;
    for (const int64_t i : order) {
      if (std::ssize(kept) >= most) break;
      const Box box(boxes.data<float>() + 4 * (example * shape[2] + i), from_centre);
      if (std::any_of(kept.begin(), kept.end(), [&](const Box& better) { return box.overlap(better) > limit; }))
        continue;
      kept.push_back(box);
      result.insert(result.end(), {example, line % shape[1], i});
    }
  }
  return result;
}

void infer_suppression(Inference& node) {
  require_float(node, 0);
  require_float(node, 1);
  const Shape& scores = node.shape(1);
  if (scores.rank() != 3 || !shapes_agree(node.shape(0), {scores[0], scores[2], 4})) {
    fail("it takes boxes [batch, count, 4] and scores [batch, classes, count], not {} and {}", to_string(node.input(0)),
         to_string(node.input(1)));
  }
  std::vector<const Tensor*> values(node.input_count());
  for (size_t i = 0; i < values.size(); ++i) values[i] = i < 2 ? node.value(i) : single_value(node, i, "each limit");
  node.set(DType::kInt64, {node.complete() ? std::ssize(survivors(node.args, values)) / 3 : kUnknownDim, 3});
}

void suppress(Evaluation& node) {
  std::vector<const Tensor*> values(node.input_count());
  for (size_t i = 0; i < values.size(); ++i) values[i] = &node.input(i);
  node.set(Tensor::from(node.shape(), survivors(node.args, values)));
}

}  // namespace

constinit const Primitive kNonMaxSuppression{
    .name = "NonMaxSuppression",
    .doc =
        "(boxes, scores, most, overlap, [least score]): a row of example, class and box for the best boxes of each "
        "class, except those that a better one overlaps by more than that share of their union.",
    .inputs = {4, 5},
    .arguments = "center_point_box",
    .infer = infer_suppression,
    .reference = suppress,
};

PrimitiveTable suppression_primitives() {
  static constexpr std::array kTable{&kNonMaxSuppression};
  return kTable;
}

}  // namespace backflow
