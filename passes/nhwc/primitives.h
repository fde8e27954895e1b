// Primitives on float32 tensors with their channels last. Only passes make them, for static shapes that they have
// checked, so they are never saved or differentiated, and their arguments hold all sizes.
#pragma once

#include <vector>

#include "graph/primitive.h"
#include "kernels/nhwc/conv.h"
#include "kernels/nhwc/pool.h"

namespace backflow {

/// PackFilter(w): w in one of the orders that the kernels read.
extern const Primitive kPackFilter;
Value packed_filter(Value w, const kernels::FilterShape& shape, kernels::FilterOrder order);

/// NhwcConv(x, filter, [bias], [addend], [gate]), and the same on dy for the gradient of x.
extern const Primitive kNhwcConv, kNhwcConvInputGradient;
/// (x, dy) -> (dw, [dbias])
extern const Primitive kNhwcConvWeightGradient;

/// The sizes of a convolution or a pool, and the shape of its first output.
Arguments window_arguments(const kernels::Conv& sizes, const Shape& result);

/// A node of NhwcConv or NhwcConvInputGradient, taken apart so that it can be made again with more to do.
struct FusedConv {
  static FusedConv of(const Node& node);
  Value emit() const;

  const Primitive* primitive;
  kernels::Conv sizes;
  Shape result;
  Value input, filter, bias, addend, gate;
  bool relu = false;
};

/// x -> (y, [winners]), and (dy, winners) -> dx.
extern const Primitive kNhwcMaxPool, kNhwcMaxPoolGradient;
/// Both take `count_padding`.
extern const Primitive kNhwcAveragePool, kNhwcAveragePoolGradient;

/// x -> (moments, mean, variance, factor), with `epsilon`.
extern const Primitive kChannelMoments;
/// (x, moments, [scale, bias, [addend]]), with `relu`.
extern const Primitive kNormalize;
/// (dy, x, moments, [scale, bias]) -> (dbias, dscale). With a bias, dy is the gradient behind a relu.
extern const Primitive kNormalizeSums;
/// (dy, dbias, dscale, x, moments, [scale, [bias]]) -> dx, likewise.
extern const Primitive kNormalizeGradient;

/// Each of these may have no value but the first two.
struct NormalizedSource {
  Value x, moments, scale, bias;
};
const Node& normalize_sums(Value dy, const NormalizedSource& source);
Value normalize_gradient(Value dy, const NormalizedSource& source);

}  // namespace backflow
