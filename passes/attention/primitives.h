// The primitives of fused attention. As those of passes/fused.h, they are never saved or differentiated.
#pragma once

#include <array>
#include <vector>

#include "graph/primitive.h"
#include "kernels/attention.h"

namespace backflow::attention {

/// PackAttentionMask(terms, [shown])
extern const Primitive kPackMask;
Arguments mask_arguments(const kernels::AttentionMask& mask);

/// Attention(q, k, v, [packed mask], [random key, ratio])
extern const Primitive kAttention;
/// AttentionGradient(q, k, v, [packed mask], [random key, ratio], dy)
extern const Primitive kAttentionGradient;

struct Settings {
  static Settings of(Args args);
  Arguments arguments() const;

  kernels::Attention form;
  bool drops = false;
  std::vector<Shape> shapes;                 ///< Of the outputs.
  kernels::Attention::Offsets outputs = {};  ///< For each part, the output that it is written to, or -1.
};

}  // namespace backflow::attention
