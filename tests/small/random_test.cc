// BACKFLOW_SEEDS=5000 asks for more programs.
#include <backflow/io.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "scalar/builder.h"
#include "scalar/bytecode.h"
#include "scalar/machine_code.h"
#include "tests/small/scalar_programs.h"
#include "tests/support/modes.h"

namespace backflow::test {
namespace {

using namespace scalar;

unsigned seed_count(unsigned otherwise) {
  const char* asked = std::getenv("BACKFLOW_SEEDS");
  return asked == nullptr ? otherwise : std::stoul(asked);
}

// The shape may be unset, so the plan keeps a SumTo that has nothing to add up.
TEST(ScalarPrograms, KeepTheSignOfAZeroThatIsNotSummed) {
  Net net;
  net.add_if("c", [](Net& branch) { branch.add("Shape", {"x"}, {"shape"}).domain = "backflow"; });
  net.add("SumTo", {"x", "shape"}, {"y"}).domain = "backflow";
  const TensorMap inputs{{"c", Tensor::scalar(true)}, {"x", Tensor::scalar(-0.0)}};
  EXPECT_EQ(difference(outcome_in(Mode::kMachineCode, net, inputs, {"y"}), {{{"y", Tensor::scalar(-0.0)}}}), "");
}

TEST(ScalarPrograms, GiveTheSameBitsAsMachineCodeAsBytecodeAndInterpreted) {
  for (unsigned seed = 0; seed < seed_count(150); ++seed) {
    std::mt19937 random(seed);
    const Net net = scalar_program([&](size_t bound) { return random() % bound; });
    const std::string gap = disagreement(net);
    ASSERT_EQ(gap, "") << "seed " << seed << "\n" << to_text(net);
  }
}

// Scalar code with more live values than there are registers, across branches, loops and calls.
class CrowdedCode {
 public:
  static constexpr int64_t kInputs = sizeof(Header) + sizeof(Arena*), kCount = 3 * 24, kOutputs = kInputs + 8 * kCount;

  explicit CrowdedCode(unsigned seed) : random_(seed) {}

  static DType dtype(size_t i) { return std::array{DType::kInt64, DType::kFloat32, DType::kFloat64}[i % 3]; }

  Code write() {
    code_.reserve(sizeof(Arena*) + 16 * kCount);
    arena_ = code_.load(DType::kInt64, kNone, sizeof(Header));
    const size_t count = 3 * (1 + below(kCount / 3));
    for (size_t i = 0; i < count; ++i) live_.push_back(code_.load(dtype(i), kNone, kInputs + 8 * int64_t(i)));
    add_statements(0, 30);
    for (size_t i = 0; i < count; ++i) code_.store(dtype(i), kNone, kOutputs + 8 * int64_t(i), live_[i]);
    return std::move(code_).finish();
  }

 private:
  size_t below(size_t bound) { return random_() % bound; }
  Reg any(size_t kind) {
    if (below(8) == 0) return code_.number(kind_of(dtype(kind)), static_cast<double>(below(5)) - 1);
    return live_[below(live_.size() / 3) * 3 + kind % 3];
  }
  Reg condition() {
    const size_t kind = below(3);
    const Reg first = any(kind), second = any(kind);
    const Reg test = code_.test(Relation(below(kind == 0 ? 4 : 3)), first, second);
    return below(2) == 0 ? test : code_.negation(test);
  }

  Reg expression(size_t kind) {
    const Reg a = any(kind), b = any(kind);
    switch (below(10)) {
      case 0:
        return code_.select(condition(), a, b);
      case 1:
        return code_.convert(code_.kind(a), any(below(3)));
      case 2:
        if (kind == 0) return code_.function(IntegerFunction([](int64_t x, int64_t y) { return x / 2 - y / 4; }), a, b);
        return kind == 1 ? a : code_.function(RealFunction([](double x, double y) { return std::atan2(x, y); }), a, b);
      case 3:
        if (kind == 0) return below(2) == 0 ? condition() : code_.narrow(DType(2 + below(7)), a);
        return code_.apply(std::array{Op::kSqrt, Op::kFloor, Op::kCeil, Op::kRound}[below(4)], a);
      case 4: {
        const Reg record = code_.allocate(arena_, 1024, 1);
        code_.store(dtype(kind), record, 8, a);
        if (below(2) == 0) code_.call(2);
        return code_.load(dtype(kind), record, 8);
      }
      default:
        return code_.apply(
            kind == 0 ? std::array{Op::kAdd, Op::kSub, Op::kMul, Op::kXor, Op::kOr, Op::kAnd}[below(6)] : Op(below(4)),
            a, b);
    }
  }

  void add_statements(int depth, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      if (const size_t target = below(live_.size()); depth > 3 || below(8) > 0) {
        live_[target] = expression(target % 3);
      } else {
        add_construct(depth);
      }
    }
  }

  void add_construct(int depth) {
    const std::vector<Reg> before = live_;
    std::vector<std::pair<size_t, Reg>> carried;
    const size_t one_in = 1 + below(4);
    for (size_t i = 0; i < live_.size(); ++i) {
      if (below(one_in) == 0) carried.emplace_back(i, code_.variable(code_.kind(live_[i])));
    }
    const auto hand_over = [&] {
      for (const auto& [i, variable] : carried) code_.move(variable, live_[i]);
      live_ = before;
    };
    const auto take_over = [&] {
      for (const auto& [i, variable] : carried) live_[i] = code_.take(variable);
    };
    if (below(2) == 0) {
      code_.begin_if(condition());
      add_statements(depth + 1, below(12));
      hand_over();
      code_.begin_else();
      add_statements(depth + 1, below(12));
      hand_over();
      code_.end_if();
    } else {
      const Reg trips = code_.variable(Kind::kInteger);
      code_.move(trips, code_.integer(static_cast<int64_t>(below(4))));
      hand_over();
      code_.begin_loop(trips);
      const Reg left = code_.take(trips);
      take_over();
      add_statements(depth + 1, below(12));
      hand_over();
      code_.move(trips, code_.apply(Op::kSub, left, code_.integer(1)));
      code_.end_loop(trips);
    }
    take_over();
  }

  std::mt19937 random_;
  Builder code_;
  Reg arena_ = kNone;
  std::vector<Reg> live_;
};

struct CountingHost final : Host {
  void call(int /*site*/) override { calls = std::hypot(calls, 1); }
  void grow(Arena& arena, size_t bytes, int /*site*/) override { arena.grow(bytes); }

  double calls = 0;
};

template <class Run>
std::vector<Cell> outputs_of(const Code& code, unsigned seed, const Run& run) {
  CountingHost host;
  Arena arena;
  std::vector<Cell> frame(code.frame_bytes / sizeof(Cell));
  for (const Register& entry : code.registers) {
    if (entry.is_constant && entry.cell >= 0) frame[entry.cell] = entry.bits;
  }
  frame[0] = std::bit_cast<Cell>(static_cast<Host*>(&host));
  frame[sizeof(Header) / sizeof(Cell)] = std::bit_cast<Cell>(&arena);
  std::mt19937 random(seed);
  constexpr std::array<double, 5> kSpecial{0, -0.0, INFINITY, -INFINITY, NAN};
  for (size_t i = 0; i < CrowdedCode::kCount; ++i) {
    const double value = random() % 16 == 0 ? kSpecial[random() % 5] : static_cast<double>(random() % 2000) / 100 - 10;
    const Tensor input = Tensor::full(CrowdedCode::dtype(i), {}, value);
    std::memcpy(&frame[CrowdedCode::kInputs / 8 + i], input.bytes(), input.byte_size());
  }
  EXPECT_EQ(run(reinterpret_cast<Header*>(frame.data())), 0);
  std::vector<Cell> outputs(&frame[CrowdedCode::kOutputs / 8], &frame[CrowdedCode::kOutputs / 8] + CrowdedCode::kCount);
  for (size_t i = 0; i < outputs.size(); i += 3) {
    if (std::isnan(std::bit_cast<float>(static_cast<uint32_t>(outputs[i + 1])))) outputs[i + 1] = UINT64_MAX;
    if (std::isnan(std::bit_cast<double>(outputs[i + 2]))) outputs[i + 2] = UINT64_MAX;
  }
  outputs.push_back(std::bit_cast<Cell>(host.calls));
  return outputs;
}

TEST(MachineCode, AgreesWithBytecodeWhereRegistersRunOut) {
  if (!has_back_end()) GTEST_SKIP() << "this build or processor has no back end";
  for (unsigned seed = 0; seed < 4 * seed_count(100); ++seed) {
    const Code code = CrowdedCode(seed).write();
    const MachineCode assembled = assemble({&code, 1});
    ASSERT_EQ(assembled.entries.size(), 1);
    const Bytecode bytecode(code);
    ASSERT_EQ(outputs_of(code, seed, assembled.entries[0]),
              outputs_of(code, seed, [&](Header* frame) { return bytecode.run(frame); }))
        << "seed " << seed;
  }
}

}  // namespace
}  // namespace backflow::test
