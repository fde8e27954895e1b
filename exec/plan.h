// A net, specialised to the types of its inputs: lists of steps on numbered slots. A plan never changes, so threads
// share it.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "controlflow/lift.h"
#include "exec/launch.h"
#include "exec/prologue.h"
#include "exec/small/tier.h"
#include "exec/spread_plan.h"
#include "passes/types.h"

namespace backflow {

/// Reading a slot. The last reader may take its blob, and leaves it empty.
struct Read {
  int slot;
  bool is_last;
};

struct Step;

struct Routine {
  std::vector<int> unused_arguments;
  std::vector<Step> steps;
  std::vector<Read> results;
  std::vector<int> arenas;     ///< Those of the flat tapes which last for one run of it.
  bool results_cross = false;  ///< A carry moves to the slot of another, so all must be read before any is written.
};

struct Step {
  enum class Kind : uint8_t {
    kKernel,     ///< a fast kernel, prepared in advance
    kView,       ///< the same memory under a known shape
    kReference,  ///< a reference kernel, on types known in advance
    kDynamic,    ///< types are worked out as it runs
    kBlobs,      ///< a primitive that has only `apply`
    kIf,
    kLoop,
    kIsland,  ///< several nodes as scalar code, of which `node` is the first
    kSpread,  ///< a map whose rows go to threads and lanes
  };

  Kind kind;
  const Node* node;
  std::vector<Read> inputs;
  std::vector<int> outputs;
  std::vector<int> releases;  ///< Slots that nothing reads after this step.
  Launch launch;
  /// For an update that nothing can fail after: the store that output i ends up in, or -1. It may then work on the
  /// memory that the workspace still holds there.
  std::vector<int> final_stores;
  /// The regions of an If or a Loop. For a fused chain, its nodes one by one, in case an input is absent or their
  /// shapes differ.
  std::vector<Routine> regions;
  std::vector<int> growing_tapes;  ///< Of a Loop: the slots of the carries that it only pushes onto.
  bool commits = false;  ///< The first update that works in place. From its start on, the run is not cancelled.
  int cache = -1;        ///< Of a dynamic step: the number of its list of launches.
  int island = -1;
  int spread = -1;
  const small::RecordLayout* flat_tape = nullptr;  ///< Of a step on blobs that reads or makes one whole.
};

/// What all plans of a program have in common.
struct PlanSource {
  Net net;
  std::vector<std::string> inputs;
  std::vector<std::string> stores;  ///< The fetches, and then the rest of the state.
  size_t fetch_count = 0;
};

class Plan {
 public:
  /// Of the values that the types offer, it relies on those that shapes depend on. `after_pass` is for tests.
  Plan(const PlanSource& source, std::vector<Type> input_types, void (*after_pass)(const Graph&) = nullptr);
  /// It also relies on those of the inputs that are the program's own weights.
  Plan(const PlanSource& source, std::vector<Type> input_types, Prologue& prologue,
       std::span<const Blob* const> inputs);
  /// For a part of another plan, which must outlive it. It relies on all values, and spreads no map.
  Plan(const Block& function, std::vector<Type> input_types, small::Mode mode);

  bool fits(std::span<const Blob* const> inputs) const;
  /// Whatever their values.
  bool fits_types(std::span<const Blob* const> inputs) const;
  /// With the values that it relies on.
  const std::vector<Type>& input_types() const { return input_types_; }
  const Graph& graph() const { return lifted_.graph; }
  const Types& types() const { return *types_; }
  /// The Map in whose net the step's operator lies, if the step does that operator's work for all rows.
  const Operator* map_around(const Step& step) const;

  Routine top;
  std::vector<int> input_slots;                   ///< -1 for an input that is not read.
  std::vector<std::pair<int, Tensor>> constants;  ///< Their slots are filled once, and never emptied.
  int slot_count = 0;
  int cache_count = 0;
  std::unique_ptr<small::Tier> tier;  ///< Null if it is switched off.
  std::deque<SpreadPlan> spread_maps;

 private:
  void plan_net(const PlanSource& source, void (*after_pass)(const Graph&), const FixedInputs* weights);
  void plan_steps(small::Mode mode, size_t fetch_count, void (*after_pass)(const Graph&), const FixedInputs* weights);

  std::vector<Type> input_types_;
  Prologue::Share of_prologue_;
  Lifted lifted_;
  std::optional<Types> types_;
};

}  // namespace backflow
