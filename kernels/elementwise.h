// Fused elementwise chains: a small register program, interpreted over tiles that stay in the first-level cache.
#pragma once

#include <backflow/tensor.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/work.h"

namespace backflow::kernels {

struct Instruction;

/// What an element costs, in additions. It decides how many threads a chain gets.
constexpr int kLikeAddition = 1, kLikeDivision = 3, kLikePolynomial = 8;

/// A function of single elements of certain types, compiled for the instruction set in use. elementwise-inl.h and
/// elementwise_loops.h make them.
struct VectorFunction {
  explicit operator bool() const { return run != nullptr; }

  void (*run)(const Instruction&, void* const* slots, int64_t count) = nullptr;
  int sources = 0;
  int cost = kLikeAddition;
  int granule = 1;  ///< It rounds `count` up to a multiple of this power of two.
};

VectorFunction copy_function(DType from, DType to);
/// Converts as Tensor::cast() does, between any two types.
VectorFunction cast_function(DType from, DType to);

struct Instruction {
  VectorFunction function;
  int destination = 0;
  std::array<int, 3> sources{};
  double a = 0, b = 0;            ///< Constants, for a function that takes them.
  DType dtype = DType::kFloat32;  ///< Of the result.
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
  /// The first registers start as the inputs. Any register may be written, and more than once; there is no gain in
  /// reusing them. `outputs` names the registers whose last values are the results.
  ElementwiseProgram(std::span<const DType> input_dtypes, std::span<const Instruction> instructions,
                     std::span<const int> outputs);

  /// Computes `count` elements of each output. `broadcasts` has an entry for each input, or is null if all are full.
  /// An output may be the same memory as a full input whose elements have its size: the result is as if all inputs
  /// were read first. An input that no instruction reads is not touched.
  void run(int64_t count, const void* const* inputs, const Broadcast* broadcasts, void* const* outputs) const;

  /// A run of elements, and more of its length that each start `stride` after the one before.
  struct Block {
    Range first_row;
    int64_t rows = 1, stride = 0;
  };
  /// As run(), for some of the elements and on the calling thread.
  void run_block(const Block& block, const void* const* inputs, const Broadcast* broadcasts,
                 void* const* outputs) const {
    interpreter_(code_, block, inputs, broadcasts, outputs);
  }
  /// What so many elements cost, in the unit of kTaskWork. A tile of floats has 512 elements.
  [[nodiscard]] int64_t work(int64_t count) const { return count * (code_.cost + code_.inputs) * 256 / code_.tile; }

  /// The size of a tile of the widest elements.
  static constexpr int kTileBytes = 2048;

  /// An input or an output.
  struct Port {
    int size;       ///< Of an element, in bytes.
    int last_step;  ///< The last step that reads the input, or the step that writes the output.
  };

  /// The program over slots: first the inputs, then the outputs, each written once, then the temporaries.
  struct Code {
    int inputs = 0, outputs = 0, slots = 0;
    int tile = kTileBytes, granule = 1;  ///< In elements.
    std::vector<Instruction> steps;
    std::vector<Port> ports;
    int64_t cost = 0;  ///< For one element, in additions.
  };

  using Interpreter = void (*)(const Code&, const Block&, const void* const* inputs, const Broadcast*,
                               void* const* outputs);

 private:
  static Interpreter choose_interpreter();

  Code code_;
  Interpreter interpreter_ = choose_interpreter();
};

}  // namespace backflow::kernels
