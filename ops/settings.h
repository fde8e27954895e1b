// The arguments of the core primitives that have several. Each struct is the one place that knows their names and
// defaults, for the type rule, the kernels, the gradient rule, passes and export.
#pragma once

#include "graph/args.h"

namespace backflow {

struct AffineSettings {
  static AffineSettings of(Args args) { return {args.real("scale", 1), args.real("shift", -0.0)}; }

  double scale;
  double shift;  ///< Only -0.0 changes no product, not even a zero's sign.
};

struct ReshapeSettings {
  static ReshapeSettings of(Args args) { return {args.flag("copy_zeros"), args.flag("unless_empty")}; }

  bool copy_zeros, unless_empty;
};

struct FlattenSettings {
  static FlattenSettings of(Args args) { return {args.integer("axis"), args.flag("strict")}; }

  int64_t axis;
  bool strict;
};

/// Of the gathers and their transposes.
struct IndexSettings {
  static IndexSettings of(Args args) { return {args.integer("axis", 0), args.flag("wrap")}; }

  int64_t axis;
  bool wrap;
};

struct ReduceSettings {
  static ReduceSettings of(Args args) {
    return {args.flag("keep_dims"), args.flag("zero_if_empty"), args.real("p", 2)};
  }

  bool keep_dims;
  bool zero_if_empty;  ///< Of ReduceMean.
  double p;            ///< Of ReduceNorm.
};

struct ArgMaxSettings {
  static ArgMaxSettings of(Args args) {
    return {args.integer("axis"), args.flag("keep_dims"), args.flag("smallest"), args.flag("last")};
  }

  int64_t axis;
  bool keep_dims, smallest, last;
};

struct MatMulSettings {
  static MatMulSettings of(Args args) { return {args.flag("transpose_a"), args.flag("transpose_b")}; }
  /// Whether it sums over the rows of both operands, as the gradient of a weight does.
  bool sums_rows() const { return transpose_a && !transpose_b; }

  bool transpose_a, transpose_b;
};

struct LinearSettings {
  static LinearSettings of(Args args) { return {args.integer("axis", 1), args.integer("axis_w", 1)}; }

  int64_t axis, axis_w;
};

}  // namespace backflow
