// Elementwise functions of several tensors, with NumPy's broadcasting, that have no vector kernel.
#include <bit>
#include <cmath>
#include <cstring>

#include "ops/pieces.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

void infer_comparison(Inference& node) {
  infer_broadcast(node);
  node.set(DType::kBool, Shape(node.output().shape));
}

void infer_logical(Inference& node) {
  if (node.dtype(0) != DType::kBool) fail("it takes bool, not {}", to_string(node.input(0)));
  infer_broadcast(node);
}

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

constinit const Primitive kMod{
    .name = "Mod",
    .doc = "The remainder of x / y. It has the sign of x or, with `floored`, of y.",
    .inputs = 2,
    .arguments = "floored",
    .traits = kElementwise | kFallible | kBroadcasts,
    .infer = infer_broadcast,
    .reference =
        [](Evaluation& node) {
          map_pairs(node, node.args.flag("floored") ? BinaryFunction(kFlooredRemainder) : kTruncatedRemainder);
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
    .traits = kElementwise | kFallible | kBroadcasts,
    .infer = infer_broadcast,
    .reference = [](Evaluation& node) { map_pairs(node, kPower); },
    .prepare = prepare_power,
    .gradient = pow_gradient,
    .onnx = "Pow",
};

constinit const Primitive kEqual{
    .name = "Equal",
    .doc = "x == y",
    .inputs = 2,
    .traits = kElementwise | kBroadcasts,
    .infer = infer_comparison,
    .reference = [](Evaluation& node) { map_pairs(node, []<class T>(T x, T y) { return T(x == y); }); },
    .prepare = prepare_test<float, std::equal_to<>>,
    .onnx = "Equal",
};

constinit const Primitive kLess{
    .name = "Less",
    .doc = "x < y",
    .inputs = 2,
    .traits = kElementwise | kBroadcasts,
    .infer = infer_comparison,
    .reference = [](Evaluation& node) { map_pairs(node, []<class T>(T x, T y) { return T(x < y); }); },
    .prepare = prepare_test<float, std::less<>>,
    .onnx = "Less",
};

constinit const Primitive kLessEqual{
    .name = "LessEqual",
    .doc = "x <= y",
    .inputs = 2,
    .traits = kElementwise | kBroadcasts,
    .infer = infer_comparison,
    .reference = [](Evaluation& node) { map_pairs(node, []<class T>(T x, T y) { return T(x <= y); }); },
    .prepare = prepare_test<float, std::less_equal<>>,
    .onnx = "LessOrEqual",
};

constinit const Primitive kAnd{
    .name = "And",
    .doc = "Logical conjunction.",
    .inputs = 2,
    .traits = kElementwise | kBroadcasts,
    .infer = infer_logical,
    .reference = [](Evaluation& node) { map_pairs(node, kSmaller); },
    .prepare = prepare_test<bool, std::bit_and<>>,
    .onnx = "And",
};

constinit const Primitive kOr{
    .name = "Or",
    .doc = "Logical disjunction.",
    .inputs = 2,
    .traits = kElementwise | kBroadcasts,
    .infer = infer_logical,
    .reference = [](Evaluation& node) { map_pairs(node, kLarger); },
    .prepare = prepare_test<bool, std::bit_or<>>,
    .onnx = "Or",
};

constinit const Primitive kSelect{
    .name = "Select",
    .doc = "(x, y, condition): x where the condition holds, and y elsewhere.",
    .inputs = 3,
    .traits = kElementwise | kBroadcasts,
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
  static constexpr std::array kTable{&kMod, &kPow, &kEqual, &kLess, &kLessEqual, &kAnd, &kOr, &kSelect};
  return kTable;
}

}  // namespace backflow
