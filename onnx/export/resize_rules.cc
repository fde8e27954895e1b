// The rule for Resize.
#include <algorithm>
#include <cmath>

#include "onnx/export/rules.h"
#include "ops/resize.h"
#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

constexpr std::string_view kMapping = "coordinate_transformation_mode";

bool scales_to_whole_lengths(const Translation& node, const List& axes) {
  if (node.value(1) == nullptr) return false;
  const std::vector<float> scales = node.value(1)->to_vector<float>();
  return std::ranges::equal(axes, scales, [&](int64_t axis, float scale) {
    const int64_t given = node.shape(0)[checked_axis(axis, node.rank(0))];
    const float length = given == kUnknownDim ? scale : static_cast<float>(given) * scale;
    return length == std::floor(length);
  });
}

Wire resized(Wires inputs, Arguments attributes, std::string_view mapping) {
  attributes.emplace_back(std::string(kMapping), std::string(mapping));
  const Wire x = inputs[0];
  return x.builder().add("Resize", std::move(inputs), std::move(attributes), {x->dtype})[0];
}

// ONNX aligns the corners of the scaled length, but ONNX Runtime those of the rounded one. The two agree on a region
// that ends at the last place of the result. That has a place to spare where the runtime would only copy, or refuse.
Wire resized_as_region(const Translation& node, const List& axes, Arguments attributes) {
  const Wire given = cast(gather(shape_of(node.input(0)), node.build.integers(axes)), DType::kFloat32);
  const Wire lengths = given * cast(node.input(1), DType::kFloat32);
  const Wire sizes = op("Floor", {lengths});
  const Wire ample =
      sizes + cast(both(less(sizes, lengths), either(equal(sizes, given), equal(sizes, 0))), sizes->dtype);
  const Wire ends = where(less(number(ample, 1), ample), (ample - 1) / (lengths - 1), 0);
  const List starts(axes.size());
  const Wire region = concat({cast(node.build.integers(starts), ends->dtype), ends});
  std::erase_if(attributes, [](const Argument& a) { return a.name == "keep_aspect_ratio_policy"; });
  const Wire y = resized({node.input(0), region, Wire(), as_int64(ample)}, std::move(attributes), "tf_crop_and_resize");
  return op("Slice", {y, node.build.integers(starts), as_int64(sizes), node.build.integers(axes)});
}

void resize(Translation& node) {
  const auto settings = ResizeSettings::of(node.args);
  const std::string_view mapping = settings.mapping;
  if (mapping == "tf_half_pixel_for_nn") fail("ONNX has had no tf_half_pixel_for_nn since opset 13");
  Arguments attributes = node.args.all();
  List axes(settings.axes.begin(), settings.axes.end());
  std::erase_if(attributes,
                [&](const Argument& a) { return a.name == kMapping || (a.name == "axes" && axes.empty()); });
  if (axes.empty()) axes = axes_between(0, node.rank(0));

  Wires inputs{node.input(0), node.input_count() == 3 ? cast(node.input(2), DType::kFloat32) : Wire()};
  if (!is_float(node.dtype(1))) {
    // ONNX's shape inference takes a list whose length it has lost for an empty one.
    const Wire sizes = node.list(1);
    inputs.insert(inputs.end(), {Wire(), sizes.constant() ? sizes : reshape(sizes, List{std::ssize(axes)})});
  } else if (mapping == "align_corners" && !settings.antialias && !scales_to_whole_lengths(node, axes)) {
    return node.set(resized_as_region(node, axes, std::move(attributes)));
  } else {
    inputs.push_back(cast(node.input(1), DType::kFloat32));
  }
  node.set(resized(std::move(inputs), std::move(attributes),
                   mapping == "align_rounded_corners" ? "align_corners" : mapping));
}

constexpr RuleRow kResizeRules[]{{kResize, resize}};

}  // namespace

RuleTable resize_rules() { return kResizeRules; }

}  // namespace backflow::onnx_export
