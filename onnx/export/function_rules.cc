// Rules for the less common functions, for padding and scattering, and for scans and transforms.
#include <algorithm>

#include "onnx/export/rules.h"
#include "ops/functions.h"
#include "ops/placing.h"
#include "ops/searching.h"
#include "ops/transforms.h"
#include "runtime/fail.h"

namespace backflow::onnx_export {
namespace {

// ONNX Runtime shifts no uint16.
void shift(Translation& node) {
  const DType dtype = node.dtype(0) == DType::kUint16 ? DType::kUint32 : node.dtype(0);
  const Wire x = cast(node.input(0), dtype);
  const Wire distance = cast(node.input(1), dtype);
  const Wire moved = op("BitShift", {x, distance}, {{"direction", node.node.is(kShiftLeft) ? "LEFT" : "RIGHT"}});
  const Wire stays = less(distance, number(distance, 8.0 * static_cast<double>(backflow::size_of(dtype))));
  node.set(cast(moved * cast(stays, dtype), node.dtype(0)));
}

void same_bits(Translation& node) {
  const DType to = node.output().dtype;
  if (is_float(to) != is_float(node.dtype(0))) fail("ONNX cannot reach the bits of a float before opset 26");
  node.set(cast(node.input(0), to));
}

// Pads and then cuts, since a negative pad may cut into the filler of the other side.
Wire pad_with_filler(const Translation& node, const List& known) {
  const int rank = node.rank(0);
  const Wire pads = node.list(1);
  const bool may_cut = known.empty() || std::ranges::min(known) < 0;
  Wire x = node.input(0);
  if (known.empty() || std::ranges::max(known) > 0) {
    const DType dtype = is_float(x->dtype) || backflow::size_of(x->dtype) != 2 ? x->dtype : DType::kInt32;
    x = op("Pad", {cast(x, dtype), may_cut ? at_least(pads, 0) : pads, cast(node.single(2), dtype)});
  }
  if (may_cut) {
    const Wire cuts = at_least(-pads, 0);
    x = op("Slice", {x, slice(cuts, 0, rank), shape_of(x) - slice(cuts, rank, kLastPlace)});
  }
  return cast(x, node.dtype(0));
}

// By Gather, because ONNX Runtime's Pad cannot make a border that is longer than the tensor.
Wire repeat_along(Wire x, int axis, Wire before, Wire after, std::string_view mode) {
  const Wire length = entry(shape_of(x), axis);
  const Wire first = at_least(-before, 0);
  const Wire kept = at_least(length - first - at_least(-after, 0), 1);
  const Wire places = count_to(length + before + after) - at_least(before, 0);
  if (mode == "edge") return gather(x, op("Min", {at_least(places, 0), kept - 1}) + first, axis);
  if (mode == "wrap") return gather(x, op("Mod", {places, kept}) + first, axis);
  const Wire period = at_least(kept * 2 - 2, 1);
  const Wire phase = op("Mod", {places, period});
  return gather(x, op("Min", {phase, period - phase}) + first, axis);
}

void add_border(Translation& node) {
  const int rank = node.rank(0);
  const std::string_view mode = node.args.text("mode", "constant");
  const List known = node.value(1) != nullptr ? node.value(1)->to_vector<int64_t>() : List();
  if (mode == "constant" && rank > 0) return node.set(pad_with_filler(node, known));
  const auto amount = [&](int i) { return known.empty() ? entry(node.list(1), i) : node.build.integer(known[i]); };
  Wire x = node.input(0);
  for (int axis = 0; axis < rank; ++axis) {
    if (!known.empty() && known[axis] == 0 && known[axis + rank] == 0) continue;
    const Wire before = amount(axis);
    x = repeat_along(x, axis, before, amount(axis + rank), mode);
  }
  node.set(x);
}

void write_rows(Translation& node) {
  const std::string keep(node.args.text("keep", "last"));
  const Wire column = unsqueeze(as_int64(node.input(2)), {1});
  const Wire places = node.shape(0)[1] == 1 ? column : expand(column, shape_of(node.input(1)));
  node.set(scatter(node.input(0), places, node.input(1), 0, keep == "last" ? "none" : keep.c_str()));
}

void rank_rows(Translation& node) {
  const Wire x = is_float(node.dtype(0)) ? node.input(0) : as_int64(node.input(0));
  if (node.dtype(0) == DType::kUint64) fail("ONNX Runtime cannot sort uint64");
  node.set(node.build.add("Unique", {x}, {{"axis", 0}}, {x->dtype, DType::kInt64, DType::kInt64})[2]);
}

void sum_along(Translation& node) {
  const auto settings = ScanSettings::of(node.args);
  node.set(op("CumSum", {node.input(0), as_int64(node.single(1))},
              {{"exclusive", settings.exclusive}, {"reverse", settings.reverse}}));
}

// ONNX Runtime wants a batch axis first, and its inverse divides by the length.
void fourier(Translation& node) {
  const Wire x = node.input(0);
  const Wire axis = op("Mod", {as_int64(node.single(1)), node.build.integer(node.rank(0))});
  const bool inverse = node.args.flag("inverse");
  const Wire batch = op("DFT", {unsqueeze(x, {0}), Wire(), axis + 1}, {{"inverse", inverse}});
  const Wire y = reshape(batch, shape_of(x));
  node.set(inverse ? y * cast(gather(shape_of(x), axis), x->dtype) : y);
}

constexpr RuleRow kFunctionRules[]{
    {kShiftLeft, shift},    {kShiftRight, shift},   {kBitCast, same_bits}, {kPad, add_border},
    {kScatter, write_rows}, {kRankRows, rank_rows}, {kCumSum, sum_along},  {kFourier, fourier},
};

}  // namespace

RuleTable function_rules() { return kFunctionRules; }

}  // namespace backflow::onnx_export
