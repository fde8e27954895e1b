// Finding places, by rank or by mask.
#include "ops/searching.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/native/lines.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

void infer_top(Inference& node) {
  const int axis = checked_axis(TopSettings::of(node.args).axis, node.rank(0));
  if (list_length(node, 1, "count").value_or(1) != 1) fail("k must be one number, not {}", to_string(node.input(1)));
  Shape shape = node.shape(0);
  const int64_t length = std::exchange(shape[axis], kUnknownDim);
  if (const Tensor* k = node.value(1)) {
    shape[axis] = k->item<int64_t>();
    if (shape[axis] < 0) fail("k is {}, but must not be negative", shape[axis]);
    if (length != kUnknownDim && shape[axis] > length)
      fail("k is {}, but axis {} has {} elements", shape[axis], axis, length);
  }
  node.set(DType::kInt64, shape);
}

void top_places(Evaluation& node) {
  const Tensor& x = node.input(0);
  const auto settings = TopSettings::of(node.args);
  const int axis = checked_axis(settings.axis, x.rank());
  const Around dims(x.shape(), axis);
  const int64_t k = node.shape()[axis];
  const BinaryFunction better = settings.smallest ? BinaryFunction(kSmaller) : kLarger;
  Result<int64_t> places(node.shape());
  if (places.size() == 0) return node.set(places);
  Result<int64_t> scratch({dims.length});
  int64_t* const order = &scratch[0];
  dispatch_wide(x.dtype(), [&]<class T>(T) {
    const Elements<T> elements(x);
    for (int64_t line = 0; line < dims.outer * dims.inner; ++line) {
      const int64_t outer = line / dims.inner;
      const int64_t inner = line % dims.inner;
      std::iota(order, order + dims.length, 0);
      std::partial_sort(order, order + k, order + dims.length, [&](int64_t i, int64_t j) {
        const T a = elements[(outer * dims.length + i) * dims.inner + inner];
        const T b = elements[(outer * dims.length + j) * dims.inner + inner];
        if (a == b || (std::isnan(a) && std::isnan(b))) return i < j;
        return std::isnan(a) || better(a, b) == a;
      });
      for (int64_t i = 0; i < k; ++i) places[(outer * k + i) * dims.inner + inner] = order[i];
    }
  });
  node.set(places);
}

Kernel prepare_top(const Inference& node) {
  const Shape& places = node.output().shape;
  if (places.size() == 0) return {};
  const auto settings = TopSettings::of(node.args);
  const int axis = checked_axis(settings.axis, places.rank());
  return native::top_kernel(node.dtype(0), Around(node.shape(0), axis), places[axis], settings.smallest);
}

void infer_true_places(Inference& node) {
  if (node.dtype(0) != DType::kBool) fail("the mask must be bool, not {}", to_string(node.input(0)));
  const Tensor* mask = node.value(0);
  node.set(DType::kInt64, {mask == nullptr ? kUnknownDim : std::ranges::count(mask->values<bool>(), true)});
}

void true_places(Evaluation& node) {
  const Elements<bool> mask(node.input(0));
  Result<int64_t> places(node.shape());
  for (int64_t i = 0, found = 0; i < mask.size(); ++i) {
    if (mask[i]) places[found++] = i;
  }
  node.set(places);
}

void rank_rows(Evaluation& node) {
  const int64_t width = node.input(0).shape()[1];
  Result<int64_t> ranks(node.shape());
  std::vector<int64_t> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  const std::function<bool(int64_t, int64_t)> precedes = dispatch_wide(node.input(0).dtype(), [&]<class T>(T) {
    return std::function([width, x = Elements<T>(node.input(0))](int64_t i, int64_t j) {
      for (int64_t k = 0; k < width; ++k) {
        const T a = x[i * width + k];
        const T b = x[j * width + k];
        if (a != b && !(std::isnan(a) && std::isnan(b))) return a < b || std::isnan(b);
      }
      return false;
    });
  });
  std::sort(order.begin(), order.end(), std::cref(precedes));
  for (size_t i = 1; i < order.size(); ++i) {
    ranks[order[i]] = ranks[order[i - 1]] + (precedes(order[i - 1], order[i]) ? 1 : 0);
  }
  node.set(ranks);
}

}  // namespace

constinit const Primitive kTopPlaces{
    .name = "TopPlaces",
    .doc =
        "(x, k): the places of the k largest (or `smallest`) elements along `axis`, best first. NaNs come before all, "
        "and equal elements keep their order.",
    .inputs = 2,
    .arguments = "axis smallest",
    .infer = infer_top,
    .reference = top_places,
    .prepare = prepare_top,
};

constinit const Primitive kTruePlaces{
    .name = "TruePlaces",
    .doc = "A vector with the offset of each true element.",
    .infer = infer_true_places,
    .reference = true_places,
};

constinit const Primitive kRankRows{
    .name = "RankRows",
    .doc =
        "For each row of a matrix, how many distinct rows come before it in lexical order. NaNs are equal, and last.",
    .infer =
        [](Inference& node) {
          if (node.rank(0) != 2) fail("it takes a matrix, not {}", to_string(node.input(0)));
          node.set(DType::kInt64, {node.shape(0)[0]});
        },
    .reference = rank_rows,
};

PrimitiveTable searching_primitives() {
  static constexpr std::array kTable{&kTopPlaces, &kTruePlaces, &kRankRows};
  return kTable;
}

}  // namespace backflow
