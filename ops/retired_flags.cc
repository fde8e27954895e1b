#include "ops/retired_flags.h"

#include <algorithm>

#include "ops/window.h"

namespace backflow {
namespace {

// Unlike ReluGradient, it takes any two element types, as the pools do.
Value zero_unless_positive(Value values, Value x) {
  const Value is_positive = less(scalar_like(x, 0), x);
  return select(is_positive, values, scalar_like(values, 0));
}

constexpr RetiredFlag kRetiredFlags[]{
    {&kConv, "relu", [](ValueList in, const Arguments& others) { return emit(kRelu, {emit(kConv, in, others)}); }},
    {&kMaxPoolGradient, "through_relu",
     [](ValueList in, const Arguments& others) {
       return zero_unless_positive(emit(kMaxPoolGradient, in, others), in[1]);
     }},
    {&kMaxPoolSelect, "through_relu",
     [](ValueList in, const Arguments& others) {
       return emit(kMaxPoolSelect, {zero_unless_positive(in[0], in[1]), in[1]}, others);
     }},
};

}  // namespace

Value RetiredFlag::lower(ValueList inputs, Arguments arguments) const {
  const bool is_set = Args(arguments).flag(name);
  std::erase_if(arguments, [&](const Argument& argument) { return argument.name == name; });
  return is_set ? spell_out(inputs, arguments) : emit(*primitive, inputs, std::move(arguments));
}

const RetiredFlag* retired_flag_of(const Primitive& primitive) {
  const auto* found = std::ranges::find(kRetiredFlags, &primitive, &RetiredFlag::primitive);
  return found == std::end(kRetiredFlags) ? nullptr : found;
}

}  // namespace backflow
