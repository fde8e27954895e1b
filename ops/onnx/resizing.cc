// ONNX's Resize, and its forerunner.
#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"
#include "ops/registry.h"
#include "ops/resize.h"

namespace backflow::onnx {
namespace {

// Before opset 11, nearest neighbours round down along an axis that grows, and up along one that shrinks.
Value resized_from_corner(const Lowering& op, Value scales, bool may_shrink) {
  const auto resized = [&](Value x, Value by, const char* mode, const char* rounding) {
    return emit(kResize, {x, by},
                {{"mode", mode}, {"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", rounding}});
  };
  const Value x = op.input(0);
  if (chosen(op.args, "mode", {"nearest", "linear", "bilinear"}) != "nearest")
    return resized(x, scales, "linear", "floor");
  if (!may_shrink) return resized(x, scales, "nearest", "floor");
  const Value one = scalar_like(scales, 1);
  const Value shrunk = resized(x, emit(kMin, {scales, one}), "nearest", "ceil");
  return resized(shrunk, emit(kMax, {scales, one}), "nearest", "floor");
}

void resize(Lowering& op) {
  if (opset(op) < 11) {
    if (op.input_count() != 2 || op.args.all().size() > (op.args.has("mode") ? 1 : 0)) {
      fail("before opset 11 it takes x, scales and a mode, and nothing else");
    }
    return op.set(resized_from_corner(op, op.input(1), true));
  }
  if (!op.has_input(2) && !op.has_input(3)) fail("it needs scales or sizes");
  std::vector<Value> inputs{op.input(0), op.input(op.has_input(3) ? 3 : 2)};
  if (op.has_input(2) && op.has_input(3)) {
    inputs[1] = require(inputs[1], equal(shape_of(as_vector(op.input(2))), integers(op.graph, {0})),
                        "it takes either scales or sizes, not both");
  }
  const bool crops = op.args.text("coordinate_transformation_mode", "") == "tf_crop_and_resize";
  if (crops && op.has_input(1)) inputs.push_back(op.input(1));
  Arguments arguments = op.args.all();
  std::erase_if(arguments, [](const Argument& argument) { return argument.name == kOmittedInputs; });
  op.set(emit(kResize, inputs, std::move(arguments)));
}

void upsample(Lowering& op) {
  if (op.has_input(1) != (opset(op) >= 9)) fail("the scales are an attribute before opset 9, and then an input");
  std::vector<float> listed(op.args.reals("scales").begin(), op.args.reals("scales").end());
  if (opset(op) < 7) {
    listed = {1, 1, static_cast<float>(op.args.real("height_scale")), static_cast<float>(op.args.real("width_scale"))};
  }
  const Value scales = op.has_input(1) ? op.input(1) : constant(op.graph, Tensor::from({std::ssize(listed)}, listed));
  const Value grows = less_equal(scalar_like(scales, 1), scales);
  op.set(resized_from_corner(op, require(scales, grows, "each scale must be at least 1"), false));
}

}  // namespace

OperatorTable resizing_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Resize",
       .doc = "(x, [region, scales, sizes]): nearest, linear or cubic resampling. Only x has a gradient.",
       .inputs = {1, 4},
       .arguments = kResizeArguments,
       .lower = resize},
      {.name = "Upsample",
       .doc = "(x, [scales]): nearest or linear resampling to a larger size.",
       .inputs = {1, 2},
       .arguments = "mode scales height_scale width_scale",
       .lower = upsample},
  };
  return kTable;
}

}  // namespace backflow::onnx
