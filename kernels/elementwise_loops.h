// Turns a formula on numbers into a plain typed loop that an elementwise program can call, once for each tile.
#pragma once

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/elementwise.h"
#include "runtime/dispatch.h"

namespace backflow::kernels {

/// Loops see a bool as a byte. They may run into the padding of a tile, where any byte can lie.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

constexpr int kLoopBlock = 16;

template <class... In, class Visit, size_t... kSource>
void with_sources(const Instruction& step, void* const* slots, const Visit& visit, std::index_sequence<kSource...>) {
  visit(static_cast<const Stored<In>*>(slots[step.sources[kSource]])...);
}

template <class T>
std::array<T, kLoopBlock> block_at(const T* x) {
  std::array<T, kLoopBlock> block;
  std::memcpy(block.data(), x, sizeof block);
  return block;
}

/// Each block is read before it is written, so the compiler can use SIMD although the result may replace a source.
template <const auto& kFormula, class Out, class... In>
void loop_in_blocks(const Instruction& step, void* const* slots, int64_t count) {
  const auto write = [](Stored<Out>* out, const auto&... x) {
    for (int k = 0; k < kLoopBlock; ++k) out[k] = static_cast<Out>(kFormula(x[k]...));
  };
  const auto loop = [=, out = static_cast<Stored<Out>*>(slots[step.destination])](const auto*... x) {
    for (int64_t i = 0; i < count; i += kLoopBlock) write(out + i, block_at(x + i)...);
  };
  with_sources<In...>(step, slots, loop, std::index_sequence_for<In...>());
}

/// For a formula that is cheap, and safe on any bits.
template <const auto& kFormula, class Out, class... In>
VectorFunction in_blocks() {
  return {loop_in_blocks<kFormula, Out, In...>, sizeof...(In), kLikeAddition, kLoopBlock};
}

template <class To, class From>
inline constexpr auto kConverted = [](Stored<From> x) { return convert<To>(x); };

/// The type in which the reference kernels compute. Compilers narrow the arithmetic again where that is exact.
template <class T>
using Wide = std::conditional_t<std::is_floating_point_v<T>, double,
                                std::conditional_t<std::is_same_v<T, uint64_t>, T, int64_t>>;

template <const auto& kFormula, class T>
inline constexpr auto kWidened = [](auto... x) { return kFormula(static_cast<Wide<T>>(x)...); };

/// Gives `make(T{})` for an integer type or bool, and declines floats.
template <class Make>
VectorFunction unless_float(DType dtype, const Make& make) {
  return dispatch(dtype, [&]<class T>(T zero) {
    if constexpr (std::is_floating_point_v<T>) {
      return VectorFunction{};
    } else {
      return make(zero);
    }
  });
}

/// From a cheap formula of one wide integer or two, which cannot fail.
template <const auto& kFormula>
VectorFunction on_integers(DType from, DType /*to*/) {
  return unless_float(from, []<class T>(T) {
    if constexpr (std::is_invocable_v<decltype(kFormula), int64_t>) {
      return in_blocks<kWidened<kFormula, T>, T, T>();
    } else {
      return in_blocks<kWidened<kFormula, T>, T, T, T>();
    }
  });
}

template <const auto& kTest>
VectorFunction comparing_integers(DType from, DType /*to*/) {
  return unless_float(from, []<class T>(T) { return in_blocks<kTest, bool, T, T>(); });
}

template <const auto& kFormula, class T>
void loop_exactly(const Instruction& step, void* const* slots, int64_t count) {
  const auto *x = static_cast<const T*>(slots[step.sources[0]]), *y = static_cast<const T*>(slots[step.sources[1]]);
  auto* out = static_cast<T*>(slots[step.destination]);
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_invocable_v<decltype(kFormula), Wide<T>, Wide<T>>) {
      out[i] = static_cast<T>(kFormula(Wide<T>{x[i]}, Wide<T>{y[i]}));
    } else {
      out[i] = static_cast<T>(kFormula(Wide<T>{x[i]}, Wide<T>{y[i]}, step.a));
    }
  }
}

/// From a formula of two wide numbers, and perhaps the instruction's first constant, that is slow or may throw. It
/// never sees padding.
template <const auto& kFormula>
VectorFunction one_by_one(DType from, DType /*to*/) {
  return dispatch(from, []<class T>(T) { return VectorFunction{loop_exactly<kFormula, T>, 2, 4 * kLikePolynomial}; });
}

}  // namespace backflow::kernels
