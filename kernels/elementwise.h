// Fused elementwise chains: a small register program, interpreted over tiles that stay in the first-level cache.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace backflow::kernels {

/// x, y and z are the sources, in order; a and b are the immediates.
enum class Opcode : uint8_t {
  kCopy,
  kNeg,
  kAbs,
  kAffine,  ///< x * a + b. With b = -0.0f it is exactly x * a.
  kSqrt,
  kExp,
  kLog,
  kSin,
  kCos,
  kTanh,
  kSigmoid,
  kExpm1,
  kNormalCdf,
  kErf,
  kSoftsign,
  kRelu,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kSaturate,     ///< x, kept between -y and y
  kReluGrad,     ///< y > 0 ? x : 0
  kTanhGrad,     ///< x * (1 - y * y)
  kSigmoidGrad,  ///< x * y * (1 - y)
  kMulAdd,       ///< x * y + z
};

struct Instruction {
  Opcode opcode = Opcode::kCopy;
  int destination = 0;
  std::array<int, 3> sources{};
  float a = 0, b = 0;
};

/// How an input spreads over the output. Making one allocates nothing.
struct Broadcast {
  static constexpr int kMaxRank = 8;

  /// An input with as many elements as the output.
  Broadcast() = default;
  /// By NumPy's rule. The caller has checked that `input` broadcasts to `output`.
  Broadcast(std::span<const int64_t> input, std::span<const int64_t> output);

  [[nodiscard]] bool is_full() const { return rank == 0; }
  [[nodiscard]] bool is_scalar() const { return rank == 1 && innermost_repeats; }

  /// Merged axes of the output, innermost first. They take turns at repeating the input and advancing through it.
  int rank = 0;
  bool innermost_repeats = false;
  std::array<int64_t, kMaxRank> extents{};
};

class ElementwiseProgram {
 public:
  /// Registers 0 to `inputs` - 1 start as the inputs. Any register may be written, and more than once; there is no
  /// gain in reusing them. `outputs` names the registers whose last values are the results.
  ElementwiseProgram(int inputs, std::span<const Instruction> instructions, std::span<const int> outputs);

  /// Computes `count` elements of each output. `broadcasts` has an entry for each input, or is null if all are full.
  /// An output may be the same memory as a full input: the result is as if all inputs were read first.
  /// An input that no instruction reads is not touched.
  void run(int64_t count, const float* const* inputs, const Broadcast* broadcasts, float* const* outputs) const;

  /// The program over slots: first the inputs, then the outputs, each written once, then the temporaries.
  struct Code {
    int inputs = 0, outputs = 0, slots = 0;
    std::vector<Instruction> steps;
    std::vector<int> last_step;  ///< The last step that reads each input, then the step that writes each output.
    int64_t cost = 0;            ///< For one element, in additions.
  };

 private:
  Code code_;
};

}  // namespace backflow::kernels
