// Fused elementwise chains: a small register program, interpreted over tiles that stay in the first-level cache.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/work.h"

namespace backflow::kernels {

struct Instruction;

/// A function of single elements, compiled for the instruction set in use. kernels/elementwise-inl.h makes them.
struct VectorFunction {
  /// Runs over the whole vectors of a tile, which may reach beyond `count`.
  void (*run)(const Instruction&, float* const* slots, int64_t count);
  int sources;
  int cost;  ///< For one element, in additions.
};

VectorFunction copy_function();

struct Instruction {
  VectorFunction (*function)() = copy_function;
  int destination = 0;
  std::array<int, 2> sources{};
  float a = 0, b = 0;  ///< Constants, for a function that takes them.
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

  struct Step : Instruction {
    decltype(VectorFunction::run) run;
  };

  /// The program over slots: first the inputs, then the outputs, each written once, then the temporaries.
  struct Code {
    int inputs = 0, outputs = 0, slots = 0;
    std::vector<Step> steps;
    std::vector<int> last_step;  ///< The last step that reads each input, then the step that writes each output.
    int64_t cost = 0;            ///< For one element, in additions.
  };

  using Interpreter = void (*)(const Code&, Range, const float* const* inputs, const Broadcast*, float* const* outputs);

 private:
  static Interpreter choose_interpreter();

  Code code_;
  Interpreter interpreter_ = choose_interpreter();  // Chosen with the steps, so that their vectors have one width.
};

}  // namespace backflow::kernels
