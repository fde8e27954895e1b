// The work on a program's weights, such as packing them, which is done once, as the first plan that needs it is made.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "exec/weights.h"

namespace backflow {

/// One thread at a time may use it.
class Prologue {
 public:
  /// What a plan keeps of it.
  struct Share {
    std::vector<Reliance> reliances;
    std::vector<std::shared_ptr<const Tensor>> results;  ///< Later plans find them for as long as one plan has them.
  };

  explicit Prologue(Weights& weights) : weights_(weights) {}

  /// For the making of one plan, which fills `share`.
  FixedInputs for_inputs(std::span<const Blob* const> inputs, Share& share);

 private:
  class Run;

  /// A node on numbered terms, which mean the same in all plans. Weight i is term -1 - i.
  struct Formula {
    bool operator==(const Formula& other) const;

    const Primitive* primitive;
    Arguments arguments;
    std::vector<int> terms;
    size_t output_count;
  };
  struct FormulaHash {
    size_t operator()(const Formula& formula) const;
  };

  /// The term of its first output. The others follow.
  int number(Formula formula);

  Weights& weights_;
  std::unordered_map<Formula, int, FormulaHash> numbers_;
  std::vector<std::weak_ptr<const Tensor>> results_;  // by term
};

}  // namespace backflow
