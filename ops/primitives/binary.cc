// Elementwise functions of several tensors, with NumPy's broadcasting.
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/elementwise.h"
#include "ops/pieces.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

using kernels::Opcode;

constexpr int code(Opcode opcode) { return static_cast<int>(opcode); }

void infer_arithmetic(Inference& node) {
  require_same_dtype(node, 2);
  node.set(node.dtype(0), broadcast_shapes(node.shape(0), node.shape(1)));
}

void infer_comparison(Inference& node) {
  infer_arithmetic(node);
  node.set(DType::kBool, Shape(node.output().shape));
}

void infer_logical(Inference& node) {
  if (node.dtype(0) != DType::kBool) fail("it takes bool, not {}", to_string(node.input(0)));
  infer_arithmetic(node);
}

void infer_activation_gradient(Inference& node) {
  require_same_dtype(node, 2);
  if (!shapes_agree(node.shape(0), node.shape(1))) fail("the gradient must have the shape of the activation");
  infer_same_float(node);
}

void pairs(Evaluation& node, const BinaryFunction& function) {
  node.set(combine(node.input(0), node.input(1), node.shape(), function));
}

constexpr auto kQuotient = []<class T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) fail("integer division by zero");
    if (std::is_signed_v<T> && b == T(-1)) return kWrappingSub(T{0}, a);
  }
  return a / b;
};

constexpr auto kTruncatedRemainder = []<class T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return kWrappingSub(a, kWrappingMul(kQuotient(a, b), b));
  } else {
    return std::fmod(a, b);
  }
};

constexpr auto kFlooredRemainder = []<class T>(T a, T b) {
  const T remainder = kTruncatedRemainder(a, b);
  return remainder != 0 && std::signbit(remainder) != std::signbit(b) ? remainder + b : remainder;
};

constexpr auto kPower = []<class T>(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (std::signbit(exponent)) base = kQuotient(T{1}, base);
    T result = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, base = kWrappingMul(base, base)) {
      if ((bits & 1) != 0) result = kWrappingMul(result, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
};

// Asks for the shape, not the tensor, so that a loop need not save an input just to measure it.
void give_summed(Backward& back, size_t i, Value gradient) { back.give(i, sum_to(gradient, shape_of(back.input(i)))); }

void pow_gradient(Backward& back) {
  const auto [x, y] = back.inputs<2>();
  const Value zero = scalar_like(back.grad(), 0);
  const Value one = scalar_like(back.grad(), 1);
  // x^0 and 0^y are constant. Moving the operand, not the result, keeps infinities out of higher derivatives too.
  if (back.wants(0)) {
    const Value base = select(emit(kAnd, {equal(y, zero), equal(x, zero)}), one, x);
    give_summed(back, 0, back.grad() * (y * emit(kPow, {base, y - one})));
  }
  if (back.wants(1)) give_summed(back, 1, back.grad() * (back.output() * emit(kLog, {select(equal(x, zero), one, x)})));
}

void extremum_gradient(Backward& back) {
  const auto [x, y] = back.inputs<2>();
  const Value share = select(equal(x, y), back.grad() * 0.5, back.grad());
  const Value zero = scalar_like(back.grad(), 0);
  for (size_t i = 0; i < 2; ++i) {
    if (back.wants(i)) give_summed(back, i, select(equal(back.input(i), back.output()), share, zero));
  }
}

void select_elements(Evaluation& node) {
  Tensor result = broadcast_to(node.input(1), node.shape());
  const Tensor yes = broadcast_to(node.input(0), node.shape());
  const Elements<bool> condition(broadcast_to(node.input(2), node.shape()));
  const size_t bytes = size_of(result.dtype());
  auto* to = static_cast<char*>(result.mutable_bytes());
  for (int64_t i = 0; i < result.size(); ++i) {
    if (condition[i]) std::memcpy(to + i * bytes, static_cast<const char*>(yes.bytes()) + i * bytes, bytes);
  }
  node.set(result);
}

template <class T, class Test>
Kernel prepare_test(const Inference& node) {
  if (node.dtype(0) != dtype_of<T>()) return {};
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
  return [pieces = Pieces(node)](const Operands& at) {
    Pieces::Reader<Stored> first(pieces, at, 0);
    Pieces::Reader<Stored> second(pieces, at, 1);
    pieces.for_each([&](int64_t start, const std::array<int64_t, 3>& offsets, int64_t length) {
      const Stored* x = first(offsets[0], length);
      const Stored* y = second(offsets[1], length);
      uint8_t* result = at.out<uint8_t>() + start;
      for (int64_t i = 0; i < length; ++i) result[i] = Test()(x[i], y[i]);
    });
  };
}

// With masks, because a branch on the data would often be mispredicted.
Kernel prepare_select(const Inference& node) {
  if (node.dtype(0) != DType::kFloat32) return {};
  return [pieces = Pieces(node)](const Operands& at) {
    Pieces::Reader<float> first(pieces, at, 0);
    Pieces::Reader<float> second(pieces, at, 1);
    Pieces::Reader<uint8_t> third(pieces, at, 2);
    pieces.for_each([&](int64_t start, const std::array<int64_t, 3>& offsets, int64_t length) {
      const float* yes = first(offsets[0], length);
      const float* no = second(offsets[1], length);
      const uint8_t* condition = third(offsets[2], length);
      float* result = at.out() + start;
      for (int64_t i = 0; i < length; ++i) {
        const uint32_t mask = -static_cast<uint32_t>(condition[i]);
        result[i] =
            std::bit_cast<float>((std::bit_cast<uint32_t>(yes[i]) & mask) | (std::bit_cast<uint32_t>(no[i]) & ~mask));
      }
    });
  };
}

// Models square and cube with Pow. The exponent is often a weight, so only a run can tell.
Kernel prepare_power(const Inference& node) {
  if (node.dtype(0) != DType::kFloat32 || node.shape(1).size() != 1) return {};
  return [count = node.output().shape.size()](const Operands& at) {
    const float exponent = *at.in(1);
    const auto apply = [&](auto power) { std::transform(at.in(0), at.in(0) + count, at.out(), power); };
    if (exponent == 1) return apply([](float x) { return x; });
    if (exponent == 2) return apply([](float x) { return x * x; });
    if (exponent == 3) return apply([](float x) { return x * x * x; });
    apply([exponent](float x) { return std::pow(x, exponent); });
  };
}

}  // namespace

constinit const Primitive kAdd{
    .name = "Add",
    .doc = "x + y",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kWrappingAdd); },
    .opcode = code(Opcode::kAdd),
    .gradient =
        [](Backward& back) {
          if (back.wants(0)) give_summed(back, 0, back.grad());
          if (back.wants(1)) give_summed(back, 1, back.grad());
        },
};

constinit const Primitive kSub{
    .name = "Sub",
    .doc = "x - y",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kWrappingSub); },
    .opcode = code(Opcode::kSub),
    .gradient =
        [](Backward& back) {
          if (back.wants(0)) give_summed(back, 0, back.grad());
          if (back.wants(1)) give_summed(back, 1, -back.grad());
        },
};

constinit const Primitive kMul{
    .name = "Mul",
    .doc = "x * y",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kWrappingMul); },
    .opcode = code(Opcode::kMul),
    .gradient =
        [](Backward& back) {
          const auto [x, y] = back.inputs<2>();
          if (back.wants(0)) give_summed(back, 0, back.grad() * y);
          if (back.wants(1)) give_summed(back, 1, back.grad() * x);
        },
};

constinit const Primitive kDiv{
    .name = "Div",
    .doc = "x / y. Integers round towards zero.",
    .inputs = 2,
    .traits = kElementwise | kFallible,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kQuotient); },
    .opcode = code(Opcode::kDiv),
    .gradient =
        [](Backward& back) {
          const Value scaled = back.grad() / back.input(1);
          if (back.wants(0)) give_summed(back, 0, scaled);
          if (back.wants(1)) give_summed(back, 1, -(scaled * back.output()));
        },
};

constinit const Primitive kMod{
    .name = "Mod",
    .doc = "The remainder of x / y. It has the sign of x or, with `floored`, of y.",
    .inputs = 2,
    .arguments = "floored",
    .traits = kElementwise | kFallible,
    .infer = infer_arithmetic,
    .reference =
        [](Evaluation& node) {
          pairs(node, node.args.flag("floored") ? BinaryFunction(kFlooredRemainder) : kTruncatedRemainder);
        },
    .gradient =
        [](Backward& back) {
          const auto [x, y] = back.inputs<2>();
          if (back.wants(0)) give_summed(back, 0, back.grad());
          if (back.wants(1)) give_summed(back, 1, -(back.grad() * emit(kFloor, {(x - back.output()) / y + 0.5})));
        },
};

constinit const Primitive kPow{
    .name = "Pow",
    .doc = "x to the power of y.",
    .inputs = 2,
    .traits = kElementwise | kFallible,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kPower); },
    .prepare = prepare_power,
    .gradient = pow_gradient,
};

constinit const Primitive kMax{
    .name = "Max",
    .doc = "The larger of x and y. At a tie each gets half of the gradient.",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kLarger); },
    .opcode = code(Opcode::kMax),
    .gradient = extremum_gradient,
};

constinit const Primitive kMin{
    .name = "Min",
    .doc = "The smaller of x and y. At a tie each gets half of the gradient.",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_arithmetic,
    .reference = [](Evaluation& node) { pairs(node, kSmaller); },
    .opcode = code(Opcode::kMin),
    .gradient = extremum_gradient,
};

constinit const Primitive kReluGradient{
    .name = "ReluGradient",
    .doc = "(g, y): g where y > 0, and 0 elsewhere.",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_activation_gradient,
    .reference = [](Evaluation& node) { pairs(node, []<class T>(T g, T y) { return y > 0 ? g : 0; }); },
    .opcode = code(Opcode::kReluGrad),
    .differentiable = 1,
    .gradient = [](Backward& back) { back.give(0, emit(kReluGradient, {back.grad(), back.input(1)})); },
};

constinit const Primitive kTanhGradient{
    .name = "TanhGradient",
    .doc = "(g, y): g * (1 - y * y)",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_activation_gradient,
    .reference = [](Evaluation& node) { pairs(node, []<class T>(T g, T y) { return g * (1 - y * y); }); },
    .opcode = code(Opcode::kTanhGrad),
    .gradient =
        [](Backward& back) {
          const auto [g, y] = back.inputs<2>();
          if (back.wants(0)) back.give(0, emit(kTanhGradient, {back.grad(), y}));
          if (back.wants(1)) back.give(1, back.grad() * g * (y * -2));
        },
};

constinit const Primitive kSigmoidGradient{
    .name = "SigmoidGradient",
    .doc = "(g, y): g * y * (1 - y)",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_activation_gradient,
    .reference = [](Evaluation& node) { pairs(node, []<class T>(T g, T y) { return g * y * (1 - y); }); },
    .opcode = code(Opcode::kSigmoidGrad),
    .gradient =
        [](Backward& back) {
          const auto [g, y] = back.inputs<2>();
          if (back.wants(0)) back.give(0, emit(kSigmoidGradient, {back.grad(), y}));
          if (back.wants(1)) back.give(1, back.grad() * g * affine(y, -2, 1));
        },
};

constinit const Primitive kEqual{
    .name = "Equal",
    .doc = "x == y",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_comparison,
    .reference = [](Evaluation& node) { pairs(node, []<class T>(T x, T y) { return T(x == y); }); },
    .prepare = prepare_test<float, std::equal_to<>>,
};

constinit const Primitive kLess{
    .name = "Less",
    .doc = "x < y",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_comparison,
    .reference = [](Evaluation& node) { pairs(node, []<class T>(T x, T y) { return T(x < y); }); },
    .prepare = prepare_test<float, std::less<>>,
};

constinit const Primitive kLessEqual{
    .name = "LessEqual",
    .doc = "x <= y",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_comparison,
    .reference = [](Evaluation& node) { pairs(node, []<class T>(T x, T y) { return T(x <= y); }); },
    .prepare = prepare_test<float, std::less_equal<>>,
};

constinit const Primitive kAnd{
    .name = "And",
    .doc = "Logical conjunction.",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_logical,
    .reference = [](Evaluation& node) { pairs(node, kSmaller); },
    .prepare = prepare_test<bool, std::bit_and<>>,
};

constinit const Primitive kOr{
    .name = "Or",
    .doc = "Logical disjunction.",
    .inputs = 2,
    .traits = kElementwise,
    .infer = infer_logical,
    .reference = [](Evaluation& node) { pairs(node, kLarger); },
    .prepare = prepare_test<bool, std::bit_or<>>,
};

constinit const Primitive kSelect{
    .name = "Select",
    .doc = "(x, y, condition): x where the condition holds, and y elsewhere.",
    .inputs = 3,
    .traits = kElementwise,
    .infer =
        [](Inference& node) {
          require_same_dtype(node, 2);
          if (node.dtype(2) != DType::kBool) fail("the condition must be bool, not {}", to_string(node.input(2)));
          node.set(node.dtype(0), broadcast_shapes(broadcast_shapes(node.shape(0), node.shape(1)), node.shape(2)));
        },
    .reference = select_elements,
    .prepare = prepare_select,
    .differentiable = 2,
    .gradient =
        [](Backward& back) {
          const Value zero = scalar_like(back.grad(), 0);
          if (back.wants(0)) give_summed(back, 0, select(back.input(2), back.grad(), zero));
          if (back.wants(1)) give_summed(back, 1, select(back.input(2), zero, back.grad()));
        },
};

PrimitiveTable binary_primitives() {
  static constexpr std::array kTable{&kAdd,
                                     &kSub,
                                     &kMul,
                                     &kDiv,
                                     &kMod,
                                     &kPow,
                                     &kMax,
                                     &kMin,
                                     &kReluGradient,
                                     &kTanhGradient,
                                     &kSigmoidGradient,
                                     &kEqual,
                                     &kLess,
                                     &kLessEqual,
                                     &kAnd,
                                     &kOr,
                                     &kSelect};
  return kTable;
}

}  // namespace backflow
