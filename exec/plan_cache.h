// The plans of one program.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "exec/plan.h"

namespace backflow {

/// How many plans like this one are worth keeping.
size_t plans_kept(const Plan& plan);

/// Moves the first item that passes the test to the front, and says whether there was one.
template <class T, class Test>
bool bring_to_front(std::vector<T>& items, const Test& test) {
  const auto found = std::find_if(items.begin(), items.end(), test);
  if (found == items.end()) return false;
  std::rotate(items.begin(), found, found + 1);
  return true;
}

/// Makes a plan for each set of input types and shapes, and of the values that shapes depend on. An input whose value
/// keeps changing is left to the run from then on. Any number of threads may use it.
class PlanCache {
 public:
  /// No plan relies on the values of `data`, or of what the program stores. The source must outlive the plans.
  /// It gives up the memory of its initializers.
  PlanCache(PlanSource& source, std::span<const std::string> data);

  /// What to give for an input that the workspace lacks.
  const Blob& initial(size_t input) const { return weights_.initial(input); }

  std::shared_ptr<const Plan> plan_for(std::span<const Blob* const> inputs);

 private:
  struct History {
    bool is_steady;
    std::vector<Tensor> replacements;  ///< The values that alone have called for a new plan.
  };

  void note_replacements(std::span<const Blob* const> inputs);
  Type offered_type(size_t input, const Blob& blob) const;

  const PlanSource& source_;
  std::mutex mutex_;
  Weights weights_;
  Prologue prologue_{weights_};
  std::vector<std::shared_ptr<const Plan>> plans_;  // the last used first
  std::vector<History> histories_;                  // by input
};

}  // namespace backflow
