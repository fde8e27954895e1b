// Defines an elementwise primitive together with its vector kernels, for float32 and float64:
//
//   BACKFLOW_ELEMENTWISE(kSquare, on_vectors([](auto x) HWY_ATTR { return x * x; })){
//       .name = "Square",
//       .doc = "x * x",
//       .infer = infer_same_float,
//       .reference = [](Evaluation& node) { map_reals(node, [](double x) { return x * x; }); },
//       .loop = kernels::on_integers<kWrappingSquare>,  // Only if it takes integers too.
//       .gradient = [](Backward& back) { back.give(0, back.grad() * (back.input(0) * 2)); },
//       .decompose = [](const Node& node, const Inference&) { return std::vector{node.inputs[0] * node.inputs[0]}; },
//   };
//
// Highway compiles the files of this folder once for each instruction set, and this header with them. Every round
// gives a kernel, and the last one also gives the primitive, which chooses among the kernels when a plan is made.
#include <hwy/highway.h>

#include "graph/primitive.h"
#include "kernels/elementwise-inl.h"

#undef BACKFLOW_ELEMENTWISE
#define BACKFLOW_ELEMENTWISE(name, ...)                                               \
  namespace kernels::HWY_NAMESPACE {                                                  \
  static VectorFunction name##Kernel(DType dtype) { return (__VA_ARGS__).of(dtype); } \
  }                                                                                   \
  BACKFLOW_PRIMITIVE_OF_ROUND(name)

#undef BACKFLOW_PRIMITIVE_OF_ROUND
#if HWY_ONCE

namespace backflow {

struct VectorKernel {
  constexpr Primitive operator+(Primitive primitive) const {
    primitive.traits |= kElementwise;
    primitive.vector = choose;
    return primitive;
  }

  kernels::VectorFunction (*choose)(DType, DType);
};

}  // namespace backflow

// NOLINTBEGIN(bugprone-macro-parentheses): the braces after the macro complete it.
#define BACKFLOW_PRIMITIVE_OF_ROUND(name)                                                                    \
  namespace kernels {                                                                                        \
  HWY_EXPORT(name##Kernel);                                                                                  \
  static VectorFunction name##Choice(DType from, DType) { return HWY_DYNAMIC_DISPATCH(name##Kernel)(from); } \
  }                                                                                                          \
  constinit const Primitive name = VectorKernel{kernels::name##Choice} + Primitive
#else
#define BACKFLOW_PRIMITIVE_OF_ROUND(name) [[maybe_unused]] constexpr Primitive HWY_CONCAT(name, HWY_NAMESPACE)
// NOLINTEND(bugprone-macro-parentheses)
#endif
