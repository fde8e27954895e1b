// Primitives that put elements in other places: around a tensor, or over some of its rows.
#pragma once

#include "ops/shorthand.h"

namespace backflow {

PrimitiveTable placing_primitives();
extern const Primitive kDimension, kPad, kScatter, kElementOffsets;

/// As dimension(), but a constant wherever that one dimension is known, even if others are not.
inline Value extent(Value x, int64_t axis) { return emit(kDimension, {x}, {{"axis", axis}}); }
/// A tensor of x's shape, in which each element is its own offset.
inline Value offsets_of(Value x) { return reshape(count_to(emit(kReduceProd, {shape_of(x)})), shape_of(x)); }

inline Value pad(Value x, Value pads, Value filler, std::string_view mode = "constant") {
  return emit(kPad, {x, pads, filler}, {{"mode", std::string(mode)}});
}
inline Value scatter(Value table, Value rows, Value places, std::string_view keep = "last") {
  return emit(kScatter, {table, rows, places}, {{"keep", std::string(keep)}});
}

}  // namespace backflow
