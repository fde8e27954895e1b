#include "ops/onnx/windows.h"

namespace backflow::onnx {
namespace {

using List = std::vector<int64_t>;

List checked_list(Args args, std::string_view name, int64_t least) {
  const std::span<const int64_t> numbers = args.integers(name);
  for (const int64_t number : numbers) {
    if (number < least || number > INT32_MAX) fail("{} is out of range for {}", number, quote(name));
  }
  return {numbers.begin(), numbers.end()};
}

}  // namespace

Arguments window_geometry(Args args) {
  Arguments geometry;
  const auto add = [&](const char* name, List list) {
    if (!list.empty()) geometry.emplace_back(name, std::move(list));
  };
  add("kernel", checked_list(args, "kernel_shape", 1));
  add("strides", checked_list(args, "strides", 1));
  add("dilations", checked_list(args, "dilations", 1));
  const List pads = checked_list(args, "pads", 0);
  const std::string_view rule = chosen(args, "auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""});
  if (rule == "NOTSET" || rule.empty()) {
    add("pads", pads);
  } else if (std::ranges::count(pads, 0) != std::ssize(pads)) {
    fail("it takes either pads or auto_pad, not both");
  } else if (rule != "VALID") {
    geometry.emplace_back("padding", rule == "SAME_UPPER" ? "same_upper" : "same_lower");
  }
  if (args.flag("ceil_mode")) geometry.emplace_back("rounding", "up");
  if (const int64_t groups = args.integer("group", 1); groups != 1) geometry.emplace_back("groups", groups);
  return geometry;
}

Value per_axis(Args args, const char* name, Value dims, int64_t fallback) {
  const List list = checked_list(args, name, fallback);
  if (list.empty()) return broadcast(scalar_like(dims, static_cast<double>(fallback)), shape_of(dims));
  return expect_shape(integers(dims.graph(), list), shape_of(dims), name);
}

Pads::Pads(Args args, Value dims) {
  const Value both = per_axis(args, "pads", join({dims, dims}), 0);
  const Node& halves = dims.graph().add(kSplit, {both}, {{"axis", 0}}, 2);
  before = halves.outputs[0];
  after = halves.outputs[1];
}

Value extended(Value x, Value shape) {
  const Value dims = shape_of(x);
  return emit(kUnslice, {x, shape, dims - dims, dims});
}

}  // namespace backflow::onnx
