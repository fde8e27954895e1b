#include "scalar/bytecode.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/dispatch.h"

namespace backflow::scalar {
namespace {

template <class T>
T number(Cell cell) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<uint32_t>(cell));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(cell);
  } else {
    return static_cast<T>(cell);
  }
}

template <class T>
Cell cell_of(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<Cell>(value);
  } else {
    return static_cast<Cell>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
  }
}

template <class Function>
[[gnu::always_inline]] inline Cell on_floats(Kind kind, Cell a, Cell b, const Function& function) {
  return kind == Kind::kFloat64 ? cell_of(function(number<double>(a), number<double>(b)))
                                : cell_of(function(number<float>(a), number<float>(b)));
}

template <class Function>
[[gnu::always_inline]] inline Cell on_numbers(Kind kind, Cell a, Cell b, const Function& function) {
  return kind == Kind::kInteger ? Cell(function(a, b)) : on_floats(kind, a, b, function);
}

[[gnu::always_inline]] inline bool holds(const Instruction& test, Cell a, Cell b) {
  const auto relate = [&](auto x, auto y) {
    switch (test.relation) {
      case Relation::kEqual:
        return x == y;
      case Relation::kLess:
        return x < y;
      case Relation::kLessEqual:
        return x <= y;
      default:
        return a < b;
    }
  };
  const bool found = test.from == Kind::kInteger ? relate(number<int64_t>(a), number<int64_t>(b))
                                                 : on_floats(test.from, a, b, relate) != 0;
  return found != test.is_negated;
}

Cell converted(Kind to, Kind from, Cell a) {
  if (from == Kind::kInteger) {
    const auto whole = number<int64_t>(a);
    return to == Kind::kFloat32 ? cell_of(static_cast<float>(whole)) : cell_of(static_cast<double>(whole));
  }
  const double real = from == Kind::kFloat32 ? number<float>(a) : number<double>(a);
  if (to != Kind::kInteger) return to == Kind::kFloat32 ? cell_of(static_cast<float>(real)) : cell_of(real);
  return cell_of(std::abs(real) < 0x1p63 ? static_cast<int64_t>(real) : std::numeric_limits<int64_t>::min());
}

// `operand(i)` is asked only for those that the instruction has, or for operand 1.
template <class Operand>
[[gnu::always_inline]] inline Cell compute(const Instruction& step, const Operand& operand) {
  const Cell a = operand(0), b = operand(1);
  switch (step.op) {
    case Op::kAdd:
      return on_numbers(step.kind, a, b, std::plus());
    case Op::kSub:
      return on_numbers(step.kind, a, b, std::minus());
    case Op::kMul:
      return on_numbers(step.kind, a, b, std::multiplies());
    case Op::kDiv:
      return on_floats(step.kind, a, b, std::divides());
    case Op::kAnd:
      return a & b;
    case Op::kOr:
      return a | b;
    case Op::kXor:
      return a ^ b;
    case Op::kSqrt:
      return on_floats(step.kind, a, a, [](auto x, auto) { return std::sqrt(x); });
    case Op::kFloor:
      return on_floats(step.kind, a, a, [](auto x, auto) { return std::floor(x); });
    case Op::kCeil:
      return on_floats(step.kind, a, a, [](auto x, auto) { return std::ceil(x); });
    case Op::kRound:
      return on_floats(step.kind, a, a, [](auto x, auto) { return std::nearbyint(x); });
    case Op::kConvert:
      return converted(step.kind, step.from, a);
    case Op::kNarrow:
      return dispatch(step.dtype, [&]<class T>(T) { return cell_of(number<T>(a)); });
    case Op::kFunction:
      return step.kind == Kind::kInteger
                 ? cell_of(std::bit_cast<IntegerFunction>(step.immediate)(number<int64_t>(a), number<int64_t>(b)))
                 : cell_of(std::bit_cast<RealFunction>(step.immediate)(number<double>(a), number<double>(b)));
    case Op::kTest:
      return holds(step, a, b) ? 1 : 0;
    case Op::kSelect:
      return operand(holds(step, a, b) ? 2 : 3);
    default:
      return a;
  }
}

Cell load(DType dtype, const std::byte* from) {
  return dispatch(dtype, [&]<class T>(T value) {
    std::memcpy(&value, from, sizeof(T));
    return cell_of(value);
  });
}

void store(DType dtype, std::byte* to, Cell cell) {
  dispatch(dtype, [&]<class T>(T) {
    const T value = number<T>(cell);
    std::memcpy(to, &value, sizeof(T));
  });
}

}  // namespace

Cell evaluate(const Instruction& instruction, const std::array<Cell, 4>& operands) {
  return compute(instruction, [&](int i) { return operands[i]; });
}

Bytecode::Bytecode(const Code& code) : instructions_(code.instructions) {
  std::vector<Instruction*> open;
  for (Instruction& step : instructions_) {
    // Cell 0 lies in the header, so it can stand for none, and be read in vain.
    for (Reg& operand : step.in) operand = operand == kNone ? 0 : code.registers[operand].cell;
    if (step.out != kNone) step.out = code.registers[step.out].cell;
    if (step.op == Op::kElse || step.op == Op::kEnd || step.op == Op::kRepeat) {
      open.back()->immediate = &step - open.back();
      step.immediate = open.back() - &step;
      open.pop_back();
    }
    if (step.op == Op::kIf || step.op == Op::kElse || step.op == Op::kLoop) open.push_back(&step);
  }
}

int Bytecode::run(Header* frame) const {
  Cell* const cells = reinterpret_cast<Cell*>(frame);
  const auto address = [&](Reg cell) {
    return cell == 0 ? reinterpret_cast<std::byte*>(frame) : std::bit_cast<std::byte*>(cells[cell]);
  };
  const Instruction* const end = instructions_.data() + instructions_.size();
  for (const Instruction* at = instructions_.data(); at != end; ++at) {
    const Instruction& step = *at;
    const auto operand = [&](int i) { return cells[step.in[i]]; };
    switch (step.op) {
      case Op::kAddress:
        cells[step.out] = std::bit_cast<Cell>(address(0) + step.immediate);
        break;
      case Op::kLoad:
        cells[step.out] = load(step.dtype, address(step.in[0]) + step.immediate);
        break;
      case Op::kAllocate: {
        auto* arena = std::bit_cast<Arena*>(operand(0));
        const bool fits = arena->room.end - arena->room.next >= step.immediate;
        if (!fits && !grow_arena(frame, step.site, arena, step.immediate)) return step.site;
        cells[step.out] = std::bit_cast<Cell>(arena->allocate(step.immediate));
        break;
      }
      case Op::kStore:
        store(step.dtype, address(step.in[0]) + step.immediate, operand(1));
        break;
      case Op::kCopy:
        step.in[1] == 0 ? std::memset(address(step.in[0]), 0, step.immediate)
                        : std::memcpy(address(step.in[0]), address(step.in[1]), step.immediate);
        break;
      case Op::kCall:
        if (!call_host(frame, step.site)) return step.site;
        break;
      case Op::kCheck:
        if (holds(step, operand(0), operand(1))) break;
        frame->culprit = operand(2);
        return step.site;
      case Op::kIf:
        if (!holds(step, operand(0), operand(1))) at += step.immediate;
        break;
      case Op::kElse:
        at += step.immediate;
        break;
      case Op::kEnd:
        break;
      case Op::kLoop:
        if (operand(0) == 0) at += step.immediate;
        break;
      case Op::kRepeat:
        if (operand(0) != 0) at += step.immediate;
        break;
      default:
        cells[step.out] = compute(step, operand);
    }
  }
  return 0;
}

}  // namespace backflow::scalar
