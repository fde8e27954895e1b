// Rules for convolution and pooling. ONNX takes their geometry as attributes, so what depends on a free size is done
// by other operators.
#include <algorithm>
#include <cmath>

#include "onnx/export/rules.h"
#include "ops/window.h"

namespace backflow::onnx_export {
namespace {

bool all_are(const List& list, int64_t value) { return std::ranges::count(list, value) == std::ssize(list); }

// The settings that ops/window.h describes, with an entry for every axis.
struct Geometry {
  explicit Geometry(const Translation& node) : Geometry(node, WindowSettings::of(node.args)) {}
  Geometry(const Translation& node, const WindowSettings& settings)
      : build(node.build),
        rank(node.rank(0) - 2),
        kernel(settings.kernel.begin(), settings.kernel.end()),
        strides(list_or(settings.strides, rank, 1)),
        dilations(list_or(settings.dilations, rank, 1)),
        pads(list_or(settings.pads, 2 * rank, 0)),
        padding(settings.padding),
        rounding(settings.rounding),
        groups(settings.groups),
        count_padding(settings.count_padding) {}

  static List list_or(std::span<const int64_t> given, int count, int64_t fallback) {
    return given.empty() ? List(count, fallback) : List(given.begin(), given.end());
  }

  bool has_plain_pads() const { return padding.empty() && std::ranges::min(pads) >= 0; }
  List spatial_axes() const { return axes_between(2, rank + 2); }
  Arguments attributes(bool with_pads) const {
    Arguments result;
    if (!all_are(strides, 1)) result.emplace_back("strides", strides);
    if (!all_are(dilations, 1)) result.emplace_back("dilations", dilations);
    if (with_pads && !all_are(pads, 0)) result.emplace_back("pads", pads);
    if (groups != 1) result.emplace_back("group", groups);
    return result;
  }

  Builder& build;
  int rank;
  List kernel, strides, dilations, pads;
  std::string_view padding, rounding;
  int64_t groups;
  bool count_padding;
};

// Where the windows lie, as vectors with an entry for each spatial axis.
struct Placement {
  Placement(const Geometry& geometry, Wire input, Wire kernel) {
    Builder& build = geometry.build;
    const Wire strides = build.integers(geometry.strides);
    const Wire extent = (kernel - 1) * build.integers(geometry.dilations) + 1;
    if (!geometry.padding.empty()) {
      output = (input + strides - 1) / strides;
      Wire total = (output - 1) * strides + extent - input;
      if (geometry.padding != "same_centred") total = at_least(total, 0);
      const Wire half = total / number(total, 2);
      before = geometry.padding == "same_lower" ? total - half : half;
      after = total - before;
      return;
    }
    const auto middle = geometry.pads.begin() + geometry.rank;
    before = build.integers({geometry.pads.begin(), middle});
    after = build.integers({middle, geometry.pads.end()});
    const Wire slack = input + before + after - extent;
    if (geometry.rounding == "down") {
      output = slack / strides + 1;
      return;
    }
    const Wire last = (slack + strides - 1) / strides;
    output = last + as_int64(less(last * strides, input + before));
    if (geometry.rounding == "caffe") after = after + at_least((output - 1) * strides - slack, 0);
  }

  Wire before, after, output;
};

Wire pad(const Geometry& geometry, Wire x, Wire before, Wire after) {
  return op("Pad", {x, concat({before, after}), {}, geometry.build.integers(geometry.spatial_axes())});
}

Wire padded(const Geometry& geometry, Wire x, Wire kernel) {
  if (geometry.has_plain_pads()) return x;
  const Placement place(geometry, dimensions(x, 2), kernel);
  return pad(geometry, x, place.before, place.after);
}

void convolve(Translation& node) {
  const Geometry geometry(node);
  Wires inputs = node.inputs();
  inputs[0] = padded(geometry, inputs[0], dimensions(inputs[1], 2));
  node.set(op("Conv", inputs, geometry.attributes(geometry.has_plain_pads())));
}

// All that the windows cover, which is then cut or filled to the input's size.
void convolve_back(Translation& node) {
  const Geometry geometry(node);
  const Wire dy = node.input(0);
  const Wire w = node.input(1);
  const bool has_shape = node.input_count() == 3;
  if (!has_shape && geometry.has_plain_pads()) return node.set(op("ConvTranspose", {dy, w}, geometry.attributes(true)));
  const Wire covered = op("ConvTranspose", {dy, w}, geometry.attributes(false));
  const Wire spread = dimensions(covered, 2);
  const Wire pads = node.build.integers(geometry.pads);
  const Wire size = has_shape ? slice(node.list(2), 2, kLastPlace)
                    : geometry.padding.empty()
                        ? spread - slice(pads, 0, geometry.rank) - slice(pads, geometry.rank, kLastPlace)
                        : dimensions(dy, 2) * node.build.integers(geometry.strides);
  const Wire before = Placement(geometry, size, dimensions(w, 2)).before;
  const Wire start = at_least(before, 0);
  const Wire enough = pad(geometry, covered, start - before, at_least(size + before - spread, 0));
  node.set(op("Slice", {enough, start, start + size, node.build.integers(geometry.spatial_axes())}));
}

// A convolution of x with dy in which the batch is the channels, and strides and dilations trade places.
void weight_gradient(Translation& node) {
  Geometry geometry(node);
  Builder& build = node.build;
  const Wire shape = node.list(2);
  const Wire kernel = slice(shape, 2, kLastPlace);
  List swapped = axes_between(0, node.rank(0));
  std::swap(swapped[0], swapped[1]);
  Wire x = padded(geometry, node.input(0), kernel);
  Wire dy = node.input(1);
  if (node.shape(0)[0] <= 0) {  // A convolution needs a channel, so an empty batch gains an example of zeros.
    const Wire extra = concat({build.integers({0}), as_int64(equal(dimensions(x, 0, 1), 0))});
    for (Wire* batch : {&x, &dy}) *batch = op("Pad", {*batch, extra, {}, build.integers({0})});
  }
  if (geometry.groups == 1) {
    x = transpose(x, swapped);
  } else {
    const Wire channels = slice(shape, 1, 2);
    const Wire plane = dimensions(x, 2);
    const Wire grouped = reshape(x, concat({dimensions(x, 0, 1), build.integers({geometry.groups}), channels, plane}));
    List order = axes_between(0, node.rank(0) + 1);
    std::swap(order[0], order[2]);
    x = reshape(transpose(grouped, order), concat({channels, build.integers({-1}), plane}));
  }
  std::swap(geometry.strides, geometry.dilations);
  const Wire sums = op("Conv", {x, transpose(dy, swapped)}, geometry.attributes(geometry.has_plain_pads()));
  const Wire corner = build.integers(List(geometry.rank));
  node.set(op("Slice", {transpose(sums, swapped), corner, kernel, build.integers(geometry.spatial_axes())}));
  if (node.output_count() == 1) return;
  swapped.erase(swapped.begin());
  node.set(reduce("ReduceSum", node.input(1), swapped), 1);
}

// The taps of a pool, as matrices with a row for each window. They serve every geometry and element type.
struct Taps {
  Taps(const Translation& node, Wire input_shape) : shape(input_shape) {
    const Geometry geometry(node);
    Builder& build = node.build;
    const int rank = geometry.rank;
    const Wire input = slice(shape, 2, kLastPlace);
    const Wire kernel = geometry.kernel.empty() ? input : build.integers(geometry.kernel);
    const Placement place(geometry, input, kernel);
    const auto run = [&](Wire counts, int axis, int along, int64_t step) {
      List others = axes_between(0, 2 * rank);
      others.erase(others.begin() + along);
      return unsqueeze(count_to(entry(counts, axis)) * static_cast<double>(step), others);
    };
    for (int axis = 0; axis < rank; ++axis) {
      const Wire starts = run(place.output, axis, axis, geometry.strides[axis]) - entry(place.before, axis);
      const Wire at = starts + run(kernel, axis, rank + axis, geometry.dilations[axis]);
      const Wire size = entry(input, axis);
      const Wire within = both(is_positive(at + 1), less(at, size));
      const Wire counts = geometry.count_padding ? less(at, size + entry(place.after, axis)) : within;
      offsets = axis == 0 ? at : offsets * size + at;
      is_inside = axis == 0 ? within : both(is_inside, within);
      is_counted = axis == 0 ? counts : both(is_counted, counts);
    }
    offsets = where(is_inside, offsets, 0);
    for (Wire* table : {&offsets, &is_inside, &is_counted}) *table = flatten(*table, 2 * rank, rank);
    pooled_shape = concat({slice(shape, 0, 2), place.output});
  }

  // With one row for each channel of each example.
  static Wire planes(Wire x) { return op("Flatten", {x}, {{"axis", 2}}); }
  // [planes, windows, taps]
  Wire read(Wire x, double padding) const { return where(is_inside, gather(planes(x), offsets, 1), padding); }
  Wire zero_planes(DType dtype) const { return planes(filled(dtype, shape)); }
  // The transpose of read().
  Wire write(Wire values) const {
    const Wire places = expand(offsets, shape_of(values));
    const Wire sums = scatter(zero_planes(values->dtype), flatten(places, 3, 1), flatten(values, 3, 1), 1);
    return reshape(sums, shape);
  }
  Wire divisors(DType dtype) const { return at_least(reduce("ReduceSum", cast(is_counted, dtype), {1}), 1); }

  Wire shape, pooled_shape, offsets, is_inside, is_counted;
};

double lowest(DType dtype) { return dtype == DType::kBool ? 0 : -HUGE_VAL; }

// The geometry for which one of ONNX's pools does the same, if there is one. Rounding up becomes more padding, since
// opsets and runtimes disagree on whether `ceil_mode` keeps a window that starts in the padding.
std::optional<Geometry> standard_pool(const Translation& node, Geometry geometry) {
  if (node.dtype(0) != DType::kFloat32 || geometry.kernel.empty() || !geometry.has_plain_pads()) return {};
  if (geometry.rounding != "down" && geometry.count_padding) return {};
  for (int axis = 0; axis < geometry.rank; ++axis) {
    int64_t& after = geometry.pads[geometry.rank + axis];
    const int64_t reach = (geometry.kernel[axis] - 1) * geometry.dilations[axis];
    if (geometry.rounding != "down" && after <= reach) after = std::min(after + geometry.strides[axis] - 1, reach);
    if (std::max(geometry.pads[axis], after) >= geometry.kernel[axis]) return {};
  }
  return geometry;
}

// ONNX Runtime folds a Pad into the pool behind it, which then ignores the zeros. It first removes what does nothing.
Wire kept_apart_from_pad(Wire x) {
  constexpr std::array kMayDoNothing{"Cast", "Reshape", "Expand", "Slice", "Transpose", "Add", "Sub", "Mul", "Div"};
  const Step* step = x->step;
  while (step != nullptr && std::ranges::find(kMayDoNothing, step->type) != kMayDoNothing.end()) {
    step = (step->inputs[0].constant() ? step->inputs.back() : step->inputs[0])->step;
  }
  return step != nullptr && step->type == "Pad" ? at_least(x, -HUGE_VAL) : x;
}

void pool(Translation& node) {
  const Geometry geometry(node);
  const bool is_max = node.node.is(kMaxPool);
  const Wire x = node.input(0);
  if (geometry.kernel.empty() && geometry.padding.empty() && all_are(geometry.pads, 0)) {
    return node.set(reduce(is_max ? "ReduceMax" : "ReduceMean", x, geometry.spatial_axes(), true));
  }
  if (const std::optional<Geometry> standard = standard_pool(node, geometry)) {
    Arguments attributes = standard->attributes(true);
    attributes.emplace_back("kernel_shape", geometry.kernel);
    if (geometry.count_padding) attributes.emplace_back("count_include_pad", 1);
    return node.set(op(is_max ? "MaxPool" : "AveragePool", {kept_apart_from_pad(x)}, attributes));
  }
  const Taps taps(node, shape_of(x));
  const Wire pooled = is_max ? reduce("ReduceMax", taps.read(x, lowest(x->dtype)), {2})
                             : reduce("ReduceSum", taps.read(x, 0), {2}) / taps.divisors(x->dtype);
  node.set(reshape(pooled, taps.pooled_shape));
}

void average_back(Translation& node) {
  const Taps taps(node, node.list(1));
  const Wire shares = Taps::planes(node.input(0)) / taps.divisors(node.dtype(0));
  node.set(taps.write(where(taps.is_inside, unsqueeze(shares, {2}), 0)));
}

// Moves values between each window and the place of its maximum.
void route(Translation& node) {
  const Wire values = node.input(0);
  const Wire x = node.input(1);
  const bool backwards = node.node.is(kMaxPoolGradient);
  const Taps taps(node, shape_of(x));
  const Wire windows = taps.read(x, lowest(x->dtype));
  Wire merit = cast(both(equal(windows, reduce("ReduceMax", windows, {2}, true)), taps.is_inside), DType::kInt32);
  if (is_float(x->dtype)) merit = where(op("IsNaN", {windows}), number(merit, 2), merit);
  const Wire first = op("ArgMax", {merit}, {{"axis", 2}});
  const auto at_first = [&](Wire table) { return op("GatherElements", {table, first}, {{"axis", 2}}); };
  Wire counts = is_positive(at_first(merit));

  if (WindowSettings::of(node.args).all_ties) {
    const Wire is_first = equal(count_to(entry(shape_of(windows), 2)), first);
    const Wire wins = both(counts, either(is_first, both(equal(windows, at_first(windows)), taps.is_inside)));
    if (backwards) return node.set(taps.write(where(wins, unsqueeze(Taps::planes(values), {2}), 0)));
    return node.set(reshape(reduce("ReduceSum", where(wins, taps.read(values, 0), 0), {2}), taps.pooled_shape));
  }
  const Wire table = shape_of(taps.offsets);
  const Wire places =
      gather(as_vector(taps.offsets), flatten(first, 3, 1) + count_to(entry(table, 0)) * entry(table, 1));
  counts = flatten(counts, 3, 1);
  if (backwards) {
    const Wire routed = where(counts, Taps::planes(values), 0);
    return node.set(reshape(scatter(taps.zero_planes(values->dtype), places, routed, 1), taps.shape));
  }
  const Wire chosen = op("GatherElements", {Taps::planes(values), places}, {{"axis", 1}});
  node.set(reshape(where(counts, chosen, 0), taps.pooled_shape));
}

constexpr RuleRow kWindowRules[]{
    {kConv, convolve},
    {kConvInputGradient, convolve_back},
    {kConvWeightGradient, weight_gradient},
    {kMaxPool, pool},
    {kAveragePool, pool},
    {kAveragePoolGradient, average_back},
    {kMaxPoolGradient, route},
    {kMaxPoolSelect, route},
};

}  // namespace

RuleTable window_rules() { return kWindowRules; }

}  // namespace backflow::onnx_export
