// Says each step in the form of the chosen opset. For opset 13:
//
//   ReduceMax(x, Constant([1]))         =>   ReduceMax(x) axes=[1]
//   Reshape(x, shape) allowzero=0       =>   Reshape(x, shape)
#include "onnx/export/opset.h"

#include <backflow/onnx.h>

#include <algorithm>

#include "graph/args.h"
#include "onnx/export/builder.h"
#include "onnx/export/refusals.h"
#include "runtime/fail.h"

namespace backflow::onnx_export {
namespace {

constexpr int64_t kAxesAsInput = 18;

// An operator that is younger than the lowest opset, or an attribute that is, or one of its values.
struct Novelty {
  int64_t since;
  std::string_view type;
  std::string_view attribute;
  std::string_view value;
};

constexpr Novelty kNovelties[]{
    {14, "Reshape", "allowzero"},
    {14, "SequenceInsert"},  // for the Identity that hands a sequence on
    {15, "Shape", "start"},
    {16, "ScatterElements", "reduction"},
    {18, "ScatterElements", "reduction", "max"},
    {18, "ScatterElements", "reduction", "min"},
    {18, "BitwiseAnd"},
    {18, "BitwiseOr"},
    {18, "BitwiseXor"},
    {18, "Resize", "antialias"},
    {18, "Resize", "axes"},
    {18, "Resize", "keep_aspect_ratio_policy"},
    {19, "Resize", "coordinate_transformation_mode", "half_pixel_symmetric"},
    {19, "AveragePool", "dilations"},
    {20, "DFT"},
};

void for_each_step(Body& body, const std::function<void(Step&)>& visit) {
  for (Step* step : body.steps) {
    visit(*step);
    for (Body* inner : step->bodies) for_each_step(*inner, visit);
  }
}

// Whether the step does the same without it.
bool is_idle(const Step& step, const Argument& attribute) {
  const Args args(step.attributes);
  if (attribute.name == "allowzero") {
    const Tensor* shape = step.inputs[1].constant();
    return !args.flag("allowzero") || (shape != nullptr && std::ranges::count(shape->values<int64_t>(), 0) == 0);
  }
  if (attribute.name == "antialias") return !args.flag("antialias");
  if (attribute.name == "reduction") return args.text("reduction") == "none";
  return attribute.name == "keep_aspect_ratio_policy" && args.text("keep_aspect_ratio_policy") == "stretch";
}

void drop_idle_attributes(Step& step) {
  Arguments kept;
  std::ranges::copy_if(step.attributes, std::back_inserter(kept), [&](const Argument& a) { return !is_idle(step, a); });
  step.attributes = std::move(kept);
}

bool once_took_axes_as_attribute(const Step& step) {
  return step.type.starts_with("Reduce") && step.type != "ReduceSum";
}

int64_t opset_needed(const Step& step) {
  const Args args(step.attributes);
  if (step.type == "Pad" && step.inputs.size() == 4) return kAxesAsInput;
  if (once_took_axes_as_attribute(step) && (step.inputs[1].constant() == nullptr || args.has("noop_with_empty_axes"))) {
    return kAxesAsInput;
  }
  int64_t opset = ExportOptions::kLowestOpset;
  for (const auto& [since, type, attribute, value] : kNovelties) {
    if (type != step.type || (!attribute.empty() && !args.has(attribute))) continue;
    if (value.empty() || args.text(attribute) == value) opset = std::max(opset, since);
  }
  return opset;
}

}  // namespace

int64_t settle_opset(Builder& build, int64_t asked) {
  int64_t opset = std::max<int64_t>(asked, ExportOptions::kLowestOpset);
  Refusals refusals;
  for_each_step(build.top(), [&](Step& step) {
    drop_idle_attributes(step);
    const int64_t needed = opset_needed(step);
    if (asked != 0 && needed > asked)
      refusals.add(*step.source, fmt::format("it needs opset {}, not {}", needed, asked));
    opset = std::max(opset, needed);
  });
  refusals.throw_if_any();
  for_each_step(build.top(), [&](Step& step) {
    if (opset >= kAxesAsInput || !once_took_axes_as_attribute(step)) return;
    step.attributes.emplace_back("axes", step.inputs[1].constant()->to_vector<int64_t>());
    step.inputs.pop_back();
  });
  return opset;
}

int64_t ir_version_of(int64_t opset) {
  constexpr std::array<int64_t, 3> kFirstOpsets{15, 19, 21};  // of versions 8, 9 and 10
  return 7 + std::ranges::count_if(kFirstOpsets, [&](int64_t first) { return opset >= first; });
}

}  // namespace backflow::onnx_export
