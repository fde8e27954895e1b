#include "exec/plan.h"

#include <algorithm>
#include <unordered_map>

#include "exec/known_values.h"
#include "exec/small/whole_tapes.h"
#include "ops/primitives.h"
#include "ops/regions.h"
#include "passes/batching/expand_maps.h"
#include "passes/fused.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace backflow {
namespace {

class Planner {
 public:
  Planner(Plan& plan, const Graph& graph, const Types& types)
      : plan_(plan),
        types_(types),
        uses_(count_uses(graph)),
        slots_(graph.value_count(), -1),
        last_reader_(graph.value_count()),
        reader_in_(graph.block_count()),
        reads_from_outside_(graph.block_count()) {
    if (plan.tier != nullptr) find_islands(graph.top());
    find_last_readers(graph.top());
  }

  void plan_top(const Block& top, size_t input_count, size_t fetch_count) {
    for (const Value input : ValueList(top.arguments).first(input_count)) {
      plan_.input_slots.push_back(last_reader_[input->id] == nullptr ? -1 : slot(input));
    }
    plan_.top = plan_block(top);
    const auto may_be_missing = [&](Value fetch) { return types_[fetch].partial; };
    if (std::none_of(top.results.begin(), top.results.begin() + fetch_count, may_be_missing))
      allow_updates_in_place(top);
  }

 private:
  void find_islands(const Block& block) {
    for (std::vector<const Node*>& nodes : plan_.tier->islands_in(block)) {
      for (const Node* node : nodes) leaders_[node] = nodes[0];
      islands_[nodes[0]] = nodes;
    }
    for (const Node* node : block.nodes) {
      if (leaders_.contains(node) || node->is(kFusedChain)) continue;
      for (const Block* region : node->regions) find_islands(*region);
    }
  }

  // The node whose step does the work of this one: the first of its island, or itself.
  const Node* leader_of(const Node* node) const {
    const auto entry = leaders_.find(node);
    return entry == leaders_.end() ? node : entry->second;
  }

  // A read inside a region counts as a read by the node that holds it, and a result as a read by the block.
  void find_last_readers(const Block& block) {
    const auto read = [&](const Values& values) {
      for (const Value value : values) {
        last_reader_[value->id] = reader_in_[value->block->id];
        for (auto open = open_blocks_.rbegin(); *open != value->block; ++open) {
          reads_from_outside_[(*open)->id].emplace_back(value, reader_in_[(*open)->id]);
        }
      }
    };
    open_blocks_.push_back(&block);
    for (const Node* node : block.nodes) {
      reader_in_[block.id] = leader_of(node);
      read(node->inputs);
      for (const Block* region : node->regions) find_last_readers(*region);
    }
    reader_in_[block.id] = &block;
    read(block.results);
    open_blocks_.pop_back();
  }

  int slot(Value value) {
    int& number = slots_[value->id];
    if (number < 0) number = plan_.slot_count++;
    return number;
  }

  // Of a value that is listed twice, only the second read is the last.
  std::vector<Read> reads(const Values& values, const void* reader) {
    std::vector<Read> list(values.size());
    ++stamp_;
    for (size_t i = values.size(); i-- > 0;) {
      const int number = slot(values[i]);
      stamps_.resize(plan_.slot_count);
      const bool is_last = last_reader_[values[i]->id] == reader && values[i].made_by(kConstant) == nullptr;
      list[i] = {number, is_last && std::exchange(stamps_[number], stamp_) != stamp_};
    }
    return list;
  }

  Routine plan_block(const Block& block) {
    Routine routine;
    if (plan_.tier != nullptr) routine.arenas = plan_.tier->tapes.arenas_of(block);
    std::unordered_map<const void*, std::vector<int>> dying;
    const auto note_death = [&](Value value) { dying[last_reader_[value->id]].push_back(slot(value)); };
    for (const Value argument : block.arguments) note_death(argument);
    if (block.owner != nullptr) routine.unused_arguments = dying[nullptr];
    dying.erase(nullptr);

    for (const Node* node : block.nodes) {
      if (node->is(kConstant)) {
        plan_.constants.emplace_back(slot(node->output()), node->args().tensor("value"));
        continue;
      }
      if (leader_of(node) != node) continue;
      Step step = islands_.contains(node) ? plan_island(islands_[node]) : plan_step(*node);
      for (const Value output :
           step.island < 0 ? ValueList(node->outputs) : ValueList(plan_.tier->islands[step.island].outputs))
        note_death(output);
      for (const void* reader : {static_cast<const void*>(node), static_cast<const void*>(nullptr)}) {
        if (auto entry = dying.extract(reader))
          step.releases.insert(step.releases.end(), entry.mapped().begin(), entry.mapped().end());
      }
      routine.steps.push_back(std::move(step));
    }
    routine.results = reads(block.results, &block);
    const size_t skipped = block.results.size() - block.arguments.size();
    for (size_t i = 0; block.owner != nullptr && i < block.arguments.size(); ++i) {
      const Value result = block.results[skipped + i];
      routine.results_cross |= result->node == nullptr && result->block == &block && result != block.arguments[i];
    }
    return routine;
  }

  // Whether `last` is the tape `first` with more records, and nothing else reads any of it.
  bool only_pushes(Value first, Value last) const {
    while (last != first && uses_[last->id] == 1 && last.made_by(kPush) != nullptr) last = last->node->inputs[0];
    return last == first && uses_[first->id] == 1;
  }

  // What an If is the last to read, its branch's last reader may take, and so write over. A Loop takes its first
  // carries, unless a region reads them too.
  Routine plan_region(const Block& region, Step& step) {
    const Node& owner = *step.node;
    for (const Value argument : region.arguments) slots_[argument->id] = step.outputs[argument->index];
    auto& dying = reads_from_outside_[region.id];
    std::erase_if(dying, [&](const auto& read) { return last_reader_[read.first->id] != &owner; });
    for (const auto& [value, last] : dying) last_reader_[value->id] = owner.is(kIf) ? last : nullptr;
    for (size_t i = 0; i < owner.inputs.size(); ++i)
      step.inputs[i].is_last &= last_reader_[owner.inputs[i]->id] == &owner;
    Routine routine = plan_block(region);
    for (const auto& [value, last] : dying) last_reader_[value->id] = &owner;
    return routine;
  }

  Step plan_island(const std::vector<const Node*>& nodes) {
    const auto is_read_later = [&](Value value) {
      return last_reader_[value->id] != nullptr && last_reader_[value->id] != nodes[0];
    };
    Step step{.kind = Step::Kind::kIsland, .node = nodes[0], .island = plan_.tier->add_island(nodes, is_read_later)};
    const small::Island& island = plan_.tier->islands[step.island];
    step.inputs = reads({island.inputs.begin(), island.inputs.end()}, nodes[0]);
    for (const Value output : island.outputs) step.outputs.push_back(slot(output));
    return step;
  }

  Step plan_step(const Node& node) {
    Step step{.node = &node, .inputs = reads(node.inputs, &node)};
    for (const Value output : node.outputs) step.outputs.push_back(slot(output));
    if (plan_.tier != nullptr) step.flat_tape = small::whole_tape_of(node, plan_.tier->tapes);

    if (node.is(kIf) || node.is(kLoop)) {
      step.kind = node.is(kIf) ? Step::Kind::kIf : Step::Kind::kLoop;
      for (const Block* region : node.regions) step.regions.push_back(plan_region(*region, step));
      for (size_t i = 0; node.is(kLoop) && i < node.outputs.size(); ++i) {
        const Block &head = head_of(node), &body = body_of(node);
        const bool grows = head.results[i + 1] != head.arguments[i] || body.results[i] != body.arguments[i];
        if (grows && only_pushes(head.arguments[i], head.results[i + 1]) &&
            only_pushes(body.arguments[i], body.results[i])) {
          step.growing_tapes.push_back(step.outputs[i]);
        }
      }
    } else if (node.is(kSpreadMap)) {
      step.kind = Step::Kind::kSpread;
      step.spread = static_cast<int>(node.args().integer("index"));
    } else if (node.is(kFusedChain) && !types_[node.output()].is_static()) {
      step.kind = Step::Kind::kDynamic;
      step.cache = plan_.cache_count++;
      step.regions.push_back(plan_block(*node.regions[0]));
    } else if (node.is(kFusedChain)) {
      step.kind = Step::Kind::kKernel;
      step.launch = prepare_launch(node, types_);
      if (std::ranges::any_of(node.inputs, [&](Value input) { return types_[input].partial; })) {
        step.regions.push_back(plan_block(*node.regions[0]));
      }
    } else if (node.primitive->reference == nullptr || step.flat_tape != nullptr) {
      step.kind = Step::Kind::kBlobs;
    } else if (!types_.is_static(node)) {
      step.kind = Step::Kind::kDynamic;
      step.cache = plan_.cache_count++;
    } else {
      step.launch = prepare_launch(node, types_);
      step.kind = node.primitive->has(kView) ? Step::Kind::kView
                  : step.launch.kernel       ? Step::Kind::kKernel
                                             : Step::Kind::kReference;
    }
    if (node.primitive->has(kUpdate)) step.final_stores.assign(node.outputs.size(), -1);
    return step;
  }

  bool cannot_fail(const Node& node) const {
    const auto is_set = [&](Value input) { return !types_[input].partial; };
    const bool inputs_are_set = std::all_of(node.inputs.begin(), node.inputs.end(), is_set);
    // The steps that passes make skip what is missing, and are made only for operands that fit.
    if (node.primitive->has(kUpdate) && node.primitive->apply != nullptr) return true;
    return inputs_are_set && (node.is(kFusedChain) ? types_[node.output()].is_static() : types_.cannot_fail(node));
  }

  bool cannot_fail(const Step& step) const {
    const auto is_safe = [&](const Node* node) { return cannot_fail(*node); };
    return step.island < 0 ? is_safe(step.node) : std::ranges::all_of(plan_.tier->islands[step.island].nodes, is_safe);
  }

  // A failed run must leave the workspace as it was, so only the updates after the last possible fault work in place.
  void allow_updates_in_place(const Block& top) {
    std::vector<int> store_of(slots_.size(), -1);
    for (size_t i = 0; i < top.results.size(); ++i) store_of[top.results[i]->id] = static_cast<int>(i);
    Step* first_update = nullptr;
    for (auto step = plan_.top.steps.rbegin(); step != plan_.top.steps.rend() && cannot_fail(*step); ++step) {
      if (!step->final_stores.empty()) first_update = &*step;
      for (size_t i = 0; i < step->final_stores.size(); ++i) {
        step->final_stores[i] = store_of[step->node->inputs[i]->id] = store_of[step->node->outputs[i]->id];
      }
    }
    if (first_update != nullptr) first_update->commits = true;
  }

  Plan& plan_;
  const Types& types_;
  const std::vector<int> uses_;           // by value
  std::vector<int> slots_;                // by value
  std::vector<const void*> last_reader_;  // by value: a node of its block, that block, or null
  std::vector<const void*> reader_in_;    // by block, during the search
  std::vector<int> stamps_;               // by slot
  int stamp_ = 0;
  std::vector<const Block*> open_blocks_;  // during the search
  // By block, in order: the values of enclosing blocks that it reads, each with its reader there.
  std::vector<std::vector<std::pair<Value, const void*>>> reads_from_outside_;
  std::unordered_map<const Node*, const Node*> leaders_;
  std::unordered_map<const Node*, std::vector<const Node*>> islands_;  // by leader
};

SmallRows small_rows_in(small::Mode mode) {
  if (mode == small::Mode::kOff) return SmallRows::kBatched;
  // Bytecode makes the same choices as machine code, so that it gives the same bits.
  return scalar::has_lanes() ? SmallRows::kInLanes : SmallRows::kOneByOne;
}

Lifted lift_for_plan(const PlanSource& source) {
  return Lifted(source.net, source.inputs, source.stores, Lifted::PassedOn::kAsItself, Lifted::Calls::kInlinedButMaps);
}

const Net& net_of_nothing() {
  static const Net net;
  return net;
}

}  // namespace

Plan::Plan(const PlanSource& source, std::vector<Type> input_types, void (*after_pass)(const Graph&))
    : input_types_(std::move(input_types)), lifted_(lift_for_plan(source)) {
  plan_net(source, after_pass, nullptr);
}

Plan::Plan(const PlanSource& source, std::vector<Type> input_types, Prologue& prologue,
           std::span<const Blob* const> inputs)
    : input_types_(std::move(input_types)), lifted_(lift_for_plan(source)) {
  const FixedInputs weights = prologue.for_inputs(inputs, of_prologue_);
  plan_net(source, nullptr, weights.holdings.empty() ? nullptr : &weights);
}

void Plan::plan_net(const PlanSource& source, void (*after_pass)(const Graph&), const FixedInputs* weights) {
  Graph& graph = lifted_.graph;
  const small::Mode mode = small::mode();
  remove_dead_code(graph);
  if (holds_map(graph)) {
    Lifted as_loops(source.net, source.inputs, source.stores);  // It shows which values a row's type rules read.
    remove_dead_code(as_loops.graph);
    infer_with_needed_values(as_loops.graph, input_types_);
    std::vector<SpreadMap> spread;
    expand_maps(lifted_, types_.emplace(graph, input_types_), small_rows_in(mode), &spread);
    for (SpreadMap& map : spread) spread_maps.emplace_back(std::move(map), mode);
  } else {
    types_.emplace(infer_with_needed_values(graph, input_types_));
  }
  plan_steps(mode, source.fetch_count, after_pass, weights);
}

Plan::Plan(const Block& function, std::vector<Type> input_types, small::Mode mode)
    : input_types_(std::move(input_types)), lifted_(net_of_nothing(), {}, {}) {
  Graph& graph = lifted_.graph;
  Cloner(graph, Cloner::Serving::kOriginal).fill(graph.top(), function);
  expand_maps(lifted_, types_.emplace(graph, input_types_), small_rows_in(mode));
  plan_steps(mode, function.results.size(), nullptr, nullptr);
}

void Plan::plan_steps(small::Mode mode, size_t fetch_count, void (*after_pass)(const Graph&),
                      const FixedInputs* weights) {
  Graph& graph = lifted_.graph;
  Types& types = *types_;
  optimize(graph, types, after_pass, weights);
  if (mode != small::Mode::kOff) tier = std::make_unique<small::Tier>(graph, types);
  Planner(*this, graph, types).plan_top(graph.top(), input_types_.size(), fetch_count);
  if (tier != nullptr) tier->finish(mode);
}

const Operator* Plan::map_around(const Step& step) const {
  const auto map_of = [&](const Node* node) {
    const auto found = lifted_.maps_around.find(node->origin);
    return found == lifted_.maps_around.end() ? nullptr : found->second;
  };
  const Operator* map = map_of(step.node);
  const Node* owner = step.node->output()->block->owner;
  if (map == nullptr || (owner != nullptr && map_of(owner) == map)) return nullptr;
  const auto is_in_it = [&](const Node* node) { return map_of(node) == map; };
  return step.island < 0 || std::ranges::all_of(tier->islands[step.island].nodes, is_in_it) ? map : nullptr;
}

bool Plan::fits(std::span<const Blob* const> inputs) const {
  const auto has_value = [](const Blob* input, const Type& type) {
    return !type.value || input->tensor() == *type.value;
  };
  const auto holds = [&](const Reliance& reliance) { return reliance.holds(inputs[reliance.input]); };
  return fits_types(inputs) && std::equal(inputs.begin(), inputs.end(), input_types_.begin(), has_value) &&
         std::ranges::all_of(of_prologue_.reliances, holds);
}

bool Plan::fits_types(std::span<const Blob* const> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Type& type = input_types_[i];
    if (inputs[i]->is_tensor()) {
      const Tensor& tensor = inputs[i]->tensor();
      if (!type.is_tensor() || tensor.dtype() != type.dtype || tensor.shape() != type.shape) return false;
    } else if (Type::of(*inputs[i]).kind != type.kind) {
      return false;
    }
  }
  return true;
}

}  // namespace backflow
