#include "exec/plan.h"

#include <algorithm>
#include <unordered_map>

#include "exec/known_values.h"
#include "ops/primitives.h"
#include "ops/regions.h"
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
      reader_in_[block.id] = node;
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
      Step step = plan_step(*node);
      for (const Value output : node->outputs) note_death(output);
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

  Step plan_step(const Node& node) {
    Step step{.node = &node, .inputs = reads(node.inputs, &node)};
    for (const Value output : node.outputs) step.outputs.push_back(slot(output));
    std::vector<const Type*> input_types;
    for (const Value input : node.inputs) input_types.push_back(&types_[input]);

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
    } else if (node.is(kFusedChain)) {
      const Block& chain = *node.regions[0];
      step.kind = Step::Kind::kKernel;
      step.launch = prepare_chain(std::vector<const Node*>(chain.nodes.begin(), chain.nodes.end()),
                                  ValueList(node.inputs), ValueList(chain.results), input_types, types_[node.output()]);
      if (std::any_of(input_types.begin(), input_types.end(), [](const Type* type) { return type->partial; })) {
        step.regions.push_back(plan_block(chain));
      }
    } else if (node.primitive->reference == nullptr) {
      step.kind = Step::Kind::kBlobs;
    } else if (!types_.is_static(node)) {
      step.kind = Step::Kind::kDynamic;
      step.cache = plan_.cache_count++;
    } else {
      std::vector<Type> output_types(node.outputs.size());
      Inference inference(node.args(), input_types, output_types);
      node.primitive->infer(inference);
      step.launch = prepare_launch(node, inference);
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
    return inputs_are_set && (node.is(kFusedChain) || types_.cannot_fail(node));
  }

  // A failed run must leave the workspace as it was, so only the updates after the last possible fault work in place.
  void allow_updates_in_place(const Block& top) {
    std::vector<int> store_of(slots_.size(), -1);
    for (size_t i = 0; i < top.results.size(); ++i) store_of[top.results[i]->id] = static_cast<int>(i);
    Step* first_update = nullptr;
    for (auto step = plan_.top.steps.rbegin(); step != plan_.top.steps.rend() && cannot_fail(*step->node); ++step) {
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
};

}  // namespace

Plan::Plan(const PlanSource& source, std::vector<Type> input_types, void (*after_pass)(const Graph&))
    : input_types_(std::move(input_types)), lifted_(source.net, source.inputs, source.stores) {
  Graph& graph = lifted_.graph;
  remove_dead_code(graph);
  Types& types = types_.emplace(infer_with_needed_values(graph, input_types_));
  optimize(graph, types, after_pass);
  Planner(*this, graph, types).plan_top(graph.top(), source.inputs.size(), source.fetch_count);
}

bool Plan::fits(std::span<const Blob* const> inputs) const {
  const auto has_value = [](const Blob* input, const Type& type) {
    return !type.value || input->tensor() == *type.value;
  };
  return fits_types(inputs) && std::equal(inputs.begin(), inputs.end(), input_types_.begin(), has_value);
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
