// ONNX's operators that read or write an image at computed places. A list of places has their coordinates along its
// last axis, so nothing here depends on the number of spatial axes.
#include "ops/channels.h"
#include "ops/functions.h"
#include "ops/onnx/tables.h"
#include "ops/onnx/windows.h"
#include "ops/suppression.h"

namespace backflow::onnx {
namespace {

Value places_to(Value length) { return count_to(as_scalar(length)); }
Value raised(Value x, double least) { return emit(kMax, {x, scalar_like(x, least)}); }
Value minus_one(Value x) { return plus(x, -1); }
Value clamped(Value places, Value dims) { return emit(kMin, {raised(places, 0), minus_one(dims)}); }

// Whether the condition holds for all coordinates.
Value for_all(Value condition) {
  const Value misses = reduce(kReduceSum, cast(emit(kNot, {condition}), DType::kInt64), {-1});
  return equal(misses, scalar_like(misses, 0));
}

Value reversed_coordinates(Value places, Value rank) { return gather(places, minus_one(rank) - places_to(rank), -1); }

// Every place in a box, in order.
Value lattice(Value dims) {
  const Value offsets = unsqueeze(places_to(product_of(dims)), 1);
  return emit(kMod, {offsets / strides_of(dims), dims});
}

Value is_inside(Value places, Value dims) {
  const Value above = less_equal(scalar_like(places, 0), places);
  return for_all(emit(kAnd, {above, less(places, dims)}));
}

// Offsets in a box, counted from `first`. Places outside it get 0.
Value offsets_in(Value places, Value dims, Value first) {
  const Value offsets = reduce(kReduceSum, places * strides_of(dims), {-1}) + first;
  const Value inside = is_inside(places, dims);
  return select(inside, offsets, scalar_like(offsets, 0));
}

// The channels of x at whole places, along a last axis, and zeros outside x. Entry i of `places` is read from the
// example `examples[i]`.
Value read(Value x, Value examples, Value places) {
  const Value dims = dimensions(x, 2);
  const Value rows = flatten(emit(kChannelsLast, {x}), -1);
  const Value zeros = broadcast(scalar_like(x, 0), join({integers(x.graph(), {1}), dimension(x, 1)}));
  const Value first = plus(examples * product_of(dims), 1);
  const Value aligned = emit(kPerChannel, {first, dimensions(places, 0, -1)}, {{"axis", 0}});
  return gather(join({zeros, rows}), offsets_in(places, dims, aligned));
}

// The whole places around each point, along a new axis, and the weight of each.
struct Neighbours {
  Neighbours(Value points, Value rank, bool cubic) {
    const Value floor = unsqueeze(emit(kFloor, {points}), -2);
    const Value fraction = unsqueeze(points, -2) - floor;
    Value steps = lattice(broadcast(scalar_like(rank, cubic ? 4 : 2), rank));
    if (cubic) steps = minus_one(steps);
    places = cast(floor, DType::kInt64) + steps;
    // Not Abs, whose gradient vanishes at a whole place.
    const Value ahead = cast_like(steps, points) - fraction;
    const Value is_ahead = less(scalar_like(steps, 0), steps);
    const Value distance = select(is_ahead, ahead, -ahead);
    weights = reduce(kReduceProd, cubic ? cubic_weight(distance, steps) : affine(distance, -1, 1), {-1});
  }

  static Value cubic_weight(Value distance, Value steps) {
    constexpr double kA = -0.75;
    const Value near = affine(distance, kA + 2, -(kA + 3)) * distance * distance + 1.0;
    const Value rest = distance + -2.0;
    const Value far = affine(distance, kA, -kA) * rest * rest;
    return select(equal(steps * steps, steps), near, far);
  }

  Value terms(Value x, Value examples) const {
    const Value values = read(x, examples, places);
    return values * unsqueeze(weights, -1);
  }
  Value blend(Value x, Value examples) const { return reduce(kReduceSum, terms(x, examples), {-2}); }

  Value places, weights;
};

Value reflected(Value places, Value dims, bool align_corners) {
  const Value span = align_corners ? minus_one(dims) : dims;
  const Value period = raised(span + span, 1);
  const Value phase = floored_remainder(places, period);
  const Value back = (align_corners ? period : minus_one(period)) - phase;
  return select(less(phase, dims), phase, back);
}

void grid_sample(Lowering& op) {
  const std::string_view mode = opset(op) < 20 ? chosen(op.args, "mode", {"bilinear", "nearest", "bicubic"})
                                               : chosen(op.args, "mode", {"linear", "nearest", "cubic"});
  const std::string_view padding = chosen(op.args, "padding_mode", {"zeros", "border", "reflection"});
  const bool align_corners = op.args.flag("align_corners");
  const Value x = op.input(0);
  const Value dims = dimensions(x, 2);
  const Value rank = shape_of(dims);
  const Value any_sizes = broadcast(scalar_like(dims, -1), rank);
  const Value grid = expect_shape(op.input(1), join({dimension(x, 0), any_sizes, rank}), "the grid");
  const Value shifted = cast_like(reversed_coordinates(grid, rank), x) + 1.0;
  const Value stretched = shifted * cast_like(align_corners ? minus_one(dims) : dims, x);
  const Value points = affine(stretched, 0.5, align_corners ? 0 : -0.5);
  const auto padded = [&](Value places) {
    return padding == "zeros"    ? places
           : padding == "border" ? clamped(places, dims)
                                 : reflected(places, dims, align_corners);
  };
  const Value examples = places_to(dimension(x, 0));
  if (mode == "nearest") {
    return op.set(emit(kChannelsFirst, {read(x, examples, padded(cast(emit(kRound, {points}), DType::kInt64)))}));
  }
  Neighbours around(points, rank, mode.ends_with("cubic"));
  around.places = padded(around.places);
  op.set(emit(kChannelsFirst, {around.blend(x, examples)}));
}

void affine_grid(Lowering& op) {
  const Value size = op.input(1);
  const Value zero = integers(op.graph, {0});
  const Value one = integers(op.graph, {1});
  const Value batch = emit(kSlice, {size, zero, one});
  const Value dims = emit(kSlice, {size, integers(op.graph, {2}), integers(op.graph, {kToEnd})});
  const Value rank = shape_of(dims);
  const Value theta = expect_shape(op.input(0), join({batch, rank, rank + one}), "theta");
  const Value places = lattice(dims);
  const Value centred = cast_like(places + places - minus_one(dims), theta);
  const Value span = cast_like(op.args.flag("align_corners") ? raised(minus_one(dims), 1) : dims, theta);
  const Value points = reversed_coordinates(centred / span, rank);
  const Value ones = broadcast(float_like(theta, 1), join({product_of(dims), one}));
  op.set(reshape(matmul(join({points, ones}, 1), theta, false, true), join({batch, dims, rank})));
}

// Values are [region, cell, sample, coordinate]. Each region has as many samples as the largest, but ignores some.
void roi_align(Lowering& op) {
  const std::string_view mapping =
      chosen(op.args, "coordinate_transformation_mode", {"half_pixel", "output_half_pixel"});
  const bool half_pixel = opset(op) >= 16 && mapping == "half_pixel";
  const bool is_max = chosen(op.args, "mode", {"avg", "max"}) == "max";
  const int64_t height = op.args.integer("output_height", 1);
  const int64_t width = op.args.integer("output_width", 1);
  const int64_t ratio = op.args.integer("sampling_ratio", 0);
  if (height < 1 || width < 1) fail("the output's height and width must be positive");
  const Value x = expect_rank(op.input(0), 4, "the input");
  const Value dims = dimensions(x, 2);
  const Value given = expect_rank(op.input(2), 1, "the batch indices");
  const Value examples = gather(places_to(dimension(x, 0)), given);  // Refuses those out of range.
  const Value boxes = expect_shape(op.input(1), join({shape_of(given), integers(op.graph, {4})}), "the regions");
  const Value scaled = emit(kUnsqueeze, {boxes * op.args.real("spatial_scale", 1), integers(op.graph, {1, 2})});
  const Value corner = gather(scaled, integers(op.graph, {1, 0}), 3);
  const Value size = gather(scaled, integers(op.graph, {3, 2}), 3) - corner;
  const Value cells = integers(op.graph, {height, width});
  const Value cell = (half_pixel ? size : raised(size, 1)) / cast_like(cells, x);

  const Value counts = ratio > 0 ? integers(op.graph, {ratio, ratio}) : cast(emit(kCeil, {cell}), DType::kInt64);
  Value samples = lattice(ratio > 0 ? counts : raised(reduce(kReduceMax, counts, {0, 1, 2}), 1));
  if (is_max) samples = emit(kMin, {samples, minus_one(counts)});  // A repeated sample changes no maximum.
  const Value divisors = cast_like(raised(counts, 1), x);
  const Value within = (cast_like(samples, x) + 0.5) / divisors;
  const Value from_corner = (unsqueeze(cast_like(lattice(cells), x), 1) + within) * cell;
  const Value points = from_corner + (half_pixel ? corner + -0.5 : corner);

  const Value extent = cast_like(dims, x);
  const Value not_before = less_equal(scalar_like(x, -1), points);
  const Value is_near = for_all(emit(kAnd, {not_before, less_equal(points, extent)}));
  const Value counted =
      emit(kUnsqueeze, {emit(kAnd, {is_near, is_inside(samples, counts)}), integers(op.graph, {3, 4})});
  Neighbours around(clamped(points, extent), shape_of(dims), false);
  around.places = select(counted, around.places, scalar_like(dims, -1));
  const Value terms = around.terms(x, examples);
  Value pooled = reduce(is_max ? kReduceMax : kReduceSum, terms, {2, 3});
  if (!is_max) pooled = pooled / reduce(kReduceProd, divisors, {-1});
  op.set(reshape(emit(kChannelsFirst, {pooled}), join({shape_of(given), dimension(x, 1), cells})));
}

// Where each tap of each window of a convolution lies.
struct Windows {
  Windows(Args args, Value dims, Value kernel) {
    const Pads pads(args, dims);
    const Value strides = per_axis(args, "strides", dims, 1);
    const Value dilations = per_axis(args, "dilations", dims, 1);
    const Value padded = dims + pads.before + pads.after;
    const Value slack = minus_one(padded - minus_one(kernel) * dilations);
    const Value fits = less_equal(scalar_like(dims, 0), slack);
    counts = plus(require(slack, fits, "the window does not fit in the image, padding included") / strides, 1);
    const Value origins = lattice(counts) * strides - pads.before;
    places = unsqueeze(lattice(kernel) * dilations, 1) + origins;
  }

  Value counts;
  Value places;  // [tap, window, coordinate]
};

void deform_conv(Lowering& op) {
  const int64_t group_count = op.args.integer("group", 1);
  const int64_t field_count = op.args.integer("offset_group", 1);
  if (group_count < 1 || field_count < 1) fail("the group counts must be positive");
  const Value groups = integers(op.graph, {group_count});
  const Value fields = integers(op.graph, {field_count});
  const Value x = op.input(0);
  const Value batch = dimension(x, 0);
  const Value dims = dimensions(x, 2);
  const Value rank = shape_of(dims);
  const Value sizes = op.args.integers("kernel_shape").empty() ? broadcast(scalar_like(dims, -1), rank)
                                                               : per_axis(op.args, "kernel_shape", dims, 1);
  const Value filters = dimension(op.input(1), 0);
  const Value w = expect_shape(op.input(1), join({filters, dimension(x, 1) / groups, sizes}), "the weight");
  const Windows windows(op.args, dims, dimensions(w, 2));
  const Value taps = dimension(windows.places, 0);
  const Value count = dimension(windows.places, 1);
  // Each group of channels that shares its offsets becomes an example of its own.
  const auto by_tap = [&](size_t input, Value depth, const char* role) {
    const Value given = expect_shape(op.input(input), join({batch, fields * taps * depth, windows.counts}), role);
    return transpose(reshape(given, join({batch * fields, taps, depth, count})), {0, 1, 3, 2});
  };
  const Value images = reshape(x, join({batch * fields, dimension(x, 1) / fields, dims}));
  const Value offsets = by_tap(2, rank, "the offsets");
  const Neighbours around(offsets + cast_like(windows.places, x), rank, false);
  Value patches = around.blend(images, places_to(batch * fields));
  if (op.has_input(4)) patches = patches * by_tap(4, integers(op.graph, {1}), "the mask");
  const Value depth = dimension(w, 1) * taps;
  const Value columns = reshape(emit(kChannelsFirst, {patches}), join({batch, groups, depth, count}));
  const Value products = matmul(reshape(w, join({groups, filters / groups, depth})), columns);
  const Value y = reshape(products, join({batch, filters, windows.counts}));
  op.set(op.has_input(3) ? y + per_channel(op.input(3), y) : y);
}

void col2im(Lowering& op) {
  const Value x = expect_rank(op.input(0), 3, "the input");
  const Value dims = op.input(1);
  const Windows windows(op.args, dims, expect_shape(op.input(2), shape_of(dims), "the block shape"));
  const Value one = integers(op.graph, {1});
  const Value targets = offsets_in(windows.places, dims, one);
  const Value outer = join({dimension(x, 0), dimension(x, 1) / dimension(targets, 0)});
  const Value blocks = reshape(x, join({outer, shape_of(targets)}));
  const Value sums = emit(kScatterAdd, {blocks, targets, join({outer, product_of(dims) + one})}, {{"axis", 2}});
  const Value inside = emit(kSlice, {sums, one, integers(op.graph, {kToEnd}), integers(op.graph, {2})});
  op.set(reshape(inside, join({outer, dims})));
}

void non_max_suppression(Lowering& op) {
  std::vector<Value> inputs{op.input(0), op.input(1)};
  inputs.push_back(op.has_input(2) ? op.input(2) : integers(op.graph, {0}));
  inputs.push_back(op.has_input(3) ? op.input(3) : scalar_like(op.input(0), 0));
  if (op.has_input(4)) inputs.push_back(op.input(4));
  op.set(emit(kNonMaxSuppression, inputs, {{"center_point_box", op.args.integer("center_point_box", 0)}}));
}

}  // namespace

OperatorTable sampling_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "GridSample",
       .doc = "(x, grid): x at the points of the grid, whose coordinates run from -1 to 1.",
       .inputs = 2,
       .arguments = "mode padding_mode align_corners",
       .lower = grid_sample},
      {.name = "AffineGrid",
       .doc = "(theta, size): the grid with which GridSample applies an affine map to each example.",
       .inputs = 2,
       .arguments = "align_corners",
       .lower = affine_grid},
      {.name = "RoiAlign",
       .doc = "(x, regions, batch indices): pools bilinear samples in each cell of each region.",
       .inputs = 3,
       .arguments = "mode output_height output_width sampling_ratio spatial_scale coordinate_transformation_mode",
       .lower = roi_align},
      {.name = "DeformConv",
       .doc = "(x, w, offsets, [bias, mask]): a convolution each of whose taps is moved, and perhaps weighted.",
       .inputs = {3, 5},
       .arguments = "kernel_shape strides dilations pads group offset_group",
       .lower = deform_conv},
      {.name = "Col2Im",
       .doc = "(columns, image shape, block shape): adds each column to its window of an image.",
       .inputs = 3,
       .arguments = "strides dilations pads",
       .lower = col2im},
      {.name = "NonMaxSuppression",
       .doc =
           "(boxes, scores, [most, overlap, least score]): the best boxes of each class that no better one overlaps.",
       .inputs = {2, 5},
       .arguments = "center_point_box",
       .lower = non_max_suppression},
  };
  return kTable;
}

}  // namespace backflow::onnx
