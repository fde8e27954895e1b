// The initializers of a program. Those that it never writes are its weights, which plans may rely on.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "exec/launch.h"
#include "passes/weights/fixed_values.h"

namespace backflow {

struct PlanSource;

/// A plan fits only inputs for which these hold.
struct Reliance {
  bool holds(const Blob* given) const;

  size_t input;
  const Blob* initial;
  bool is_initial;  ///< Whether the input must be the weight, or must not be its stand-in.
  Blob shared;      ///< The weight, if a workspace may hold it too. A write there then goes to a copy.
};

/// Only initial() may be called by several threads at once.
class Weights {
 public:
  /// Takes the memory of the net's initializers, and leaves their types.
  Weights(PlanSource& source, std::span<const std::string> data);

  /// What stands for an input that the workspace lacks: its initializer, or an unset blob. For a large weight it is a
  /// stand-in, which has only a type, so every plan must hold the value itself.
  const Blob& initial(size_t input) const { return initials_[input]; }
  bool has_stand_in(size_t input) const { return weights_[input].has_stand_in; }

  /// Whether the input is neither data nor stored by the program.
  bool is_steady(size_t input) const { return weights_[input].is_steady; }

  /// For a new plan.
  std::vector<FixedInputs::Holding> holdings(std::span<const Blob* const> inputs);
  Reliance reliance(size_t input, bool is_initial) const;

  Tensor value(size_t input);
  /// `tensor` is what `moves` make of the weight, and can serve as its only copy.
  void note_rearranged(size_t input, std::shared_ptr<const Tensor> tensor, std::vector<Launch> moves);
  /// Frees the weight if nothing else holds it, and it can be had again.
  void let_go(size_t input);

 private:
  struct Weight {
    Blob value;  ///< Unset for another input, and while only `rearranged` has it.
    bool is_steady = false;
    bool has_stand_in = false;
    std::optional<FixedInputs::Holding> holding;
    std::shared_ptr<const Tensor> rearranged;
    std::vector<Launch> moves;
  };

  std::vector<Blob> initials_;
  std::vector<Weight> weights_;
};

}  // namespace backflow
