#include "exec/machine.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "controlflow/constructs.h"
#include "controlflow/faults.h"
#include "controlflow/runaway.h"
#include "exec/blame.h"
#include "exec/small/whole_tapes.h"
#include "runtime/access.h"
#include "runtime/bounds.h"
#include "runtime/buffer_pool.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

using detail::Access;
using detail::Buffer;

constexpr size_t kLaunchesCached = 32;

template <class T>
std::span<T> first(std::vector<T>& scratch, size_t count) {
  if (scratch.size() < count) scratch.resize(count);
  return {scratch.data(), count};
}

}  // namespace

Machine::Machine(std::shared_ptr<const Plan> plan)
    : plan_(std::move(plan)),
      caches_(plan_->cache_count),
      spreaders_(plan_->spread_maps.size()),
      results_(plan_->top.results.size()) {
  if (plan_->tier != nullptr) {
    runners_.resize(plan_->tier->islands.size());
    arenas_.resize(plan_->tier->tapes.arena_count());
  }
  reset();
}

void Machine::reset() {
  slots_.assign(plan_->slot_count, Blob());
  for (const auto& [slot, value] : plan_->constants) slots_[slot] = value;
  inputs_.clear();
  outputs_.clear();
  evaluator_.forget();
  std::ranges::fill(runners_, nullptr);
  std::ranges::fill(spreaders_, nullptr);
  for (scalar::Arena& arena : arenas_) arena.clear();
}

std::span<Blob> Machine::run(std::span<const Blob* const> inputs, std::span<Blob* const> stores,
                             const Workspace& workspace) {
  stores_ = stores;
  workspace_ = &workspace;
  profile_ = Profile::current();
  cancellation_ = &cancellation_flag();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (plan_->input_slots[i] >= 0) slots_[plan_->input_slots[i]] = *inputs[i];
  }
  try {
    run(plan_->top);
  } catch (...) {
    reset();
    throw;
  }
  for (scalar::Arena& arena : arenas_) arena.clear();
  for (size_t i = 0; i < results_.size(); ++i) {
    const auto [slot, is_last] = plan_->top.results[i];
    results_[i] = is_last ? std::move(slots_[slot]) : slots_[slot];
  }
  return results_;
}

void Machine::run(const Routine& routine) {
  for (const int slot : routine.unused_arguments) Access::take(slots_[slot]);
  for (const int arena : routine.arenas) arenas_[arena].room = arenas_[arena].start;
  std::optional<CancelWhen> committed;
  for (const Step& step : routine.steps) {
    stop_if_cancelled(*cancellation_);
    if (step.commits) committed.emplace(*(cancellation_ = &kNeverCancelled));
    const Profile::Clock::time_point start = profile_ == nullptr ? Profile::Clock::time_point() : Profile::Clock::now();
    try {
      if (step.kind == Step::Kind::kIf) {
        run_if(step);
      } else if (step.kind == Step::Kind::kLoop) {
        run_loop(step);
      } else if (step.kind == Step::Kind::kIsland) {
        run_island(step);
      } else if (step.kind == Step::Kind::kSpread) {
        run_spread(step);
      } else {
        run_step(step);
      }
    } catch (const Error& error) {
      if (const Operator* map = plan_->map_around(step)) fail_inside(*map, 0, error, -1, "on a batch of rows");
      throw;
    }
    for (const int slot : step.releases) Access::take(slots_[slot]);
    if (profile_ != nullptr) profile_->add(plan_, step, start);
  }
}

void Machine::run_step(const Step& step) {
  const bool all_tensors =
      std::all_of(step.inputs.begin(), step.inputs.end(), [&](Read read) { return slots_[read.slot].is_tensor(); });
  const bool is_open_chain = step.kind == Step::Kind::kDynamic && !step.regions.empty();
  const Launch* prepared = is_open_chain && all_tensors ? &launch_of_chain(step) : &step.launch;
  if (!step.regions.empty() && (!all_tensors || !prepared->kernel)) {
    run(step.regions[0]);
    return deliver(step.regions[0], step.outputs);
  }
  try {
    switch (all_tensors ? step.kind : Step::Kind::kBlobs) {
      case Step::Kind::kKernel:
        return launch_kernel(step, *prepared);
      case Step::Kind::kView:
        return view(step, step.launch);
      case Step::Kind::kReference:
        return run_reference(step, step.launch.types);
      case Step::Kind::kDynamic:
        return is_open_chain ? launch_kernel(step, *prepared) : run_dynamic(step);
      default:
        return run_on_blobs(step);
    }
  } catch (const Error& error) {
    blame(*step.node, plan_->types(), error, [&](size_t i) {
      const Blob& blob = slots_[step.inputs[i].slot];
      const Type& type = plan_->types()[step.node->inputs[i]];
      // The step may have taken its input.
      return blob.is_set() || type.partial ? describe(blob) : to_string(type);
    });
  }
}

bool Machine::condition(const Step& step, Read read) const {
  const Operator& op = *step.node->origin;
  // A loop over rows may serve an operator that has no input.
  return at_operator(
      op, [&] { return condition_value(slots_[read.slot], op.inputs.empty() ? std::string_view() : op.inputs[0]); });
}

void Machine::run_if(const Step& step) {
  const size_t taken = condition(step, step.inputs[0]) ? 0 : 1;
  try {
    run(step.regions[taken]);
  } catch (const Error& error) {
    fail_inside(*step.node->origin, taken, error);
  }
  deliver(step.regions[taken], step.outputs);
}

// A carry has one slot: in the head, in the body and afterwards.
void Machine::run_loop(const Step& step) {
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    Blob& first = slots_[step.inputs[i].slot];
    slots_[step.outputs[i]] = step.inputs[i].is_last ? std::move(first) : first;
  }
  RunawayWatch watch;
  const auto run_region = [&](size_t index, int64_t trip) {
    try {
      run(step.regions[index]);
    } catch (const Error& error) {
      watch.blame(*step.node->origin, index, trip, error);
    }
  };
  const auto holds = [&, test = step.regions[0].results[0]](int64_t trip) {
    stop_if_cancelled(*cancellation_);
    run_region(0, trip);
    const bool again = condition(step, test);
    if (test.is_last) Access::take(slots_[test.slot]);
    deliver(step.regions[0], step.outputs);
    return again;
  };
  const auto go_round = [&](int64_t trip) {
    run_region(1, trip);
    deliver(step.regions[1], step.outputs);
    return holds(trip + 1);
  };
  const int64_t most_trips = limit(Limit::kLoopTrips);
  if (!holds(0)) return;
  for (int64_t trip = 0;; ++trip) {
    if (trip == most_trips) fail_endless(*step.node->origin);
    if (watch.has_grown() && !step.growing_tapes.empty()) {
      std::map<int, Blob> carries;
      for (const int slot : step.outputs) carries[slot] = slots_[slot];
      std::vector<scalar::Arena::Room> rooms;
      rooms.reserve(arenas_.size());
      for (const scalar::Arena& arena : arenas_) rooms.push_back(arena.room);
      watch.look_ahead(*step.node->origin, trip, go_round, [&] {
        for (const int slot : step.growing_tapes) slots_[slot] = carries[slot];
      });
      for (auto& [slot, blob] : carries) slots_[slot] = std::move(blob);
      for (size_t i = 0; i < rooms.size(); ++i) arenas_[i].room = rooms[i];
    }
    if (!go_round(trip)) return;
  }
}

// Moves the last results of a routine into these slots.
void Machine::deliver(const Routine& routine, std::span<const int> targets) {
  const std::span<const Read> sources = std::span(routine.results).last(targets.size());
  const std::span<Blob> staged = first(outputs_, routine.results_cross ? targets.size() : 0);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (sources[i].slot == targets[i] && !routine.results_cross) continue;
    Blob& source = slots_[sources[i].slot];
    Blob& target = routine.results_cross ? staged[i] : slots_[targets[i]];
    if (sources[i].is_last) {
      target = std::move(source);
    } else {
      target = source;
    }
  }
  for (size_t i = 0; i < staged.size(); ++i) slots_[targets[i]] = std::move(staged[i]);
}

void Machine::launch_kernel(const Step& step, const Launch& launch) {
  const std::span<const void*> in = first(input_memory_, step.inputs.size());
  const std::span<void*> out = first(output_memory_, step.outputs.size());
  for (size_t i = 0; i < in.size(); ++i) in[i] = Access::buffer(slots_[step.inputs[i].slot]).data();
  for (size_t i = 0; i < out.size(); ++i) {
    Buffer memory;
    if (!step.final_stores.empty()) memory = memory_to_update(step, i);
    for (const int donor : launch.donors[i]) {
      Blob& blob = slots_[step.inputs[donor].slot];
      if (!step.inputs[donor].is_last || Access::buffer(blob).owners() != 1) continue;
      memory = Access::take(blob);
      break;
    }
    if (memory.data() == nullptr) memory = Buffer(launch.layouts[i].byte_size());
    out[i] = memory.data();
    Access::assign(slots_[step.outputs[i]], launch.layouts[i], std::move(memory));
  }
  launch.kernel({in.data(), out.data()});
}

// The memory of input i if nobody else can see it change, and else a copy.
Buffer Machine::memory_to_update(const Step& step, size_t i) {
  const Read read = step.inputs[i];
  Blob& blob = slots_[read.slot];
  const Buffer& memory = Access::buffer(blob);
  const int store = step.final_stores[i];
  const bool is_in_store = store >= 0 && Access::buffer(*stores_[store]).data() == memory.data();
  const auto reads =
      std::count_if(step.inputs.begin(), step.inputs.end(), [&](Read other) { return other.slot == read.slot; });
  if (read.is_last && reads == 1 && memory.owners() == (is_in_store ? 2 : 1)) return Access::take(blob);
  const size_t bytes = blob.tensor().byte_size();
  Buffer copy = store >= 0 ? lasting_buffer(bytes) : Buffer(bytes);
  if (bytes > 0) std::memcpy(copy.data(), memory.data(), bytes);
  return copy;
}

std::span<Blob> Machine::gather(const Step& step, bool may_take) {
  const std::span<Blob> blobs = first(inputs_, step.inputs.size());
  for (size_t i = 0; i < blobs.size(); ++i) {
    Blob& source = slots_[step.inputs[i].slot];
    if (may_take && step.inputs[i].is_last) {
      blobs[i] = std::move(source);
    } else {
      blobs[i] = source;
    }
  }
  return blobs;
}

// Moves the scratch outputs into their slots, and lets go of the scratch inputs.
void Machine::scatter(const Step& step) {
  for (size_t i = 0; i < step.outputs.size(); ++i) slots_[step.outputs[i]] = std::move(outputs_[i]);
  for (size_t i = 0; i < step.inputs.size(); ++i) Access::take(inputs_[i]);
}

void Machine::run_reference(const Step& step, std::span<const Type> types) {
  Evaluation evaluation(step.node->args(), gather(step, true), types, first(outputs_, step.outputs.size()));
  step.node->primitive->reference(evaluation);
  scatter(step);
}

void Machine::view(const Step& step, const Launch& launch) {
  Blob& source = slots_[step.inputs[0].slot];
  Access::assign(slots_[step.outputs[0]], launch.layouts[0],
                 step.inputs[0].is_last ? Access::take(source) : Access::buffer(source));
}

void Machine::run_dynamic(const Step& step) {
  const Primitive& primitive = *step.node->primitive;
  const Launch* launch = cached_launch(step);
  if (launch == nullptr) {
    const Inference inference = evaluator_.infer(*step.node, gather(step, false));
    // Once the bounds of a slice have outrun the cache, a kernel for each would cost more than the copy.
    const bool keeps_moving = primitive.has(kPicks) && inference.read_value(1) && caches_[step.cache].oldest > 0;
    if ((primitive.prepare != nullptr || primitive.runs_on_tiles() || primitive.has(kView)) && !keeps_moving) {
      CachedLaunch entry{.launch = prepare_launch(*step.node, inference)};
      for (size_t i = 0; i < step.inputs.size(); ++i) {
        entry.inputs.push_back(inference.read_value(i) ? inference.input(i)
                                                       : Type::tensor(inference.dtype(i), inference.shape(i)));
      }
      launch = &keep_launch(step, std::move(entry));
    }
    evaluator_.forget();
    for (size_t i = 0; i < step.inputs.size(); ++i) Access::take(inputs_[i]);
  }
  if (launch == nullptr) return run_reference(step, evaluator_.output_types());
  if (primitive.has(kView)) return view(step, *launch);
  launch->kernel ? launch_kernel(step, *launch) : run_reference(step, launch->types);
}

// The type rule need not run again on inputs that it has passed.
const Launch* Machine::cached_launch(const Step& step) const {
  const auto matches = [&](const CachedLaunch& entry) {
    for (size_t i = 0; i < entry.inputs.size(); ++i) {
      const Type& then = entry.inputs[i];
      const Tensor& now = slots_[step.inputs[i].slot].tensor();
      if (then.shape != now.shape() || then.dtype != now.dtype() || (then.value && *then.value != now)) return false;
    }
    return true;
  };
  const std::vector<CachedLaunch>& entries = caches_[step.cache].entries;
  const auto found = std::ranges::find_if(entries, matches);
  return found == entries.end() ? nullptr : &found->launch;
}

const Launch& Machine::keep_launch(const Step& step, CachedLaunch entry) {
  Cache& cache = caches_[step.cache];
  if (cache.entries.size() < kLaunchesCached) return cache.entries.emplace_back(std::move(entry)).launch;
  return (cache.entries[cache.oldest++ % kLaunchesCached] = std::move(entry)).launch;
}

const Launch& Machine::launch_of_chain(const Step& step) {
  if (const Launch* known = cached_launch(step)) return *known;
  CachedLaunch entry;
  for (const Read read : step.inputs) entry.inputs.push_back(Type::of(slots_[read.slot]));
  entry.launch = prepare_launch(*step.node, entry.inputs);
  return keep_launch(step, std::move(entry));
}

void Machine::run_on_blobs(const Step& step) {
  const Node& node = *step.node;
  for (size_t i = 0; i < step.inputs.size() && !node.primitive->has(kTakesUnset); ++i) {
    const std::string_view name = node.inputs[i]->name;
    if (!slots_[step.inputs[i].slot].is_set()) fail_unset(name, did_you_mean(name, workspace_->names()));
  }
  const std::span<Blob> inputs = gather(step, true), outputs = first(outputs_, step.outputs.size());
  if (step.flat_tape != nullptr) {
    small::apply_to_flat_tape(node, *step.flat_tape, arenas_, inputs, outputs);
  } else {
    Evaluator::apply_to_blobs(node, inputs, outputs);
  }
  scatter(step);
}

void Machine::run_island(const Step& step) {
  std::unique_ptr<small::Runner>& runner = runners_[step.island];
  if (runner == nullptr)
    runner = std::make_unique<small::Runner>(plan_->tier->islands[step.island], plan_->types(), plan_->tier->tapes);
  for (size_t i = 0; i < step.inputs.size(); ++i)
    runner->set_input(i, slots_[step.inputs[i].slot], step.inputs[i].is_last);
  runner->run({arenas_, cancellation_, workspace_});
  for (size_t i = 0; i < step.outputs.size(); ++i) slots_[step.outputs[i]] = runner->output(i);
  runner->finish();
}

void Machine::run_spread(const Step& step) {
  std::unique_ptr<SpreadRunner>& runner = spreaders_[step.spread];
  if (runner == nullptr) runner = std::make_unique<SpreadRunner>(plan_->spread_maps[step.spread]);
  runner->run(gather(step, true), first(outputs_, step.outputs.size()), *workspace_);
  scatter(step);
}

}  // namespace backflow
