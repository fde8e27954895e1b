// Elementwise work that a matrix product does on each block of its result, while that is in the cache.
#pragma once

#include <span>

#include "kernels/elementwise.h"

namespace backflow::kernels {

/// A program over as many elements as C, with the operands that ElementwiseProgram::run() takes. C, whose rows must lie
/// end to end, is one of its inputs and may be an output. No output may overlap another operand of the product.
struct Epilogue {
  const ElementwiseProgram* program;
  const void* const* inputs;
  const Broadcast* broadcasts;
  void* const* outputs;
  /// Other inputs and outputs with the type and the shape of C. The product fetches them while it computes.
  std::span<const void* const> fetched;
};

}  // namespace backflow::kernels
