#include "onnx/export/emitter.h"

#include <algorithm>
#include <map>

#include "onnx/export/prepare.h"
#include "onnx/export/refusals.h"
#include "onnx/export/rules.h"
#include "onnx/export/sequences.h"
#include "ops/regions.h"
#include "ops/updates.h"
#include "passes/rewriter.h"
#include "runtime/fail.h"

namespace backflow::onnx_export {
namespace {

// Joins flags by "And" or "Or". The same set always gives the same wire, so that its nodes share a guard.
Wire combine(std::string_view type, Wires flags) {
  std::ranges::sort(flags, [](Wire a, Wire b) { return a->id < b->id; });
  flags.erase(std::unique(flags.begin(), flags.end()), flags.end());
  Wire all;
  for (const Wire flag : flags) all = all ? op(type, {all, flag}) : flag;
  return all;
}

// Null if one of them is certain to be there.
Wire any_present(const std::vector<Held>& terms) {
  Wires flags;
  for (const Held& term : terms) {
    if (!term.present) return {};
    flags.push_back(term.present);
  }
  return combine("Or", flags);
}

class Emitter {
 public:
  using Handler = void (Emitter::*)(const Node&);

  Emitter(Builder& build, const Graph& graph, const Types& types)
      : build_(build),
        graph_(graph),
        types_(types),
        slots_(graph, types),
        uses_(count_uses(graph)),
        known_(graph.value_count()) {}

  Wires run(const Wires& arguments) {
    for (const Value argument : graph_.top().arguments) {
      if (arguments[argument->index]) bind(argument, {{arguments[argument->index]}});
    }
    emit(graph_.top());
    refusals_.throw_if_any();
    Wires results;
    for (const Value result : graph_.top().results) {
      if (!types_[result].is_tensor()) fail("the output {} is not a tensor", quote(result->name));
      results.push_back(required(result, result->name));
    }
    return results;
  }

  // For the primitives that take more than tensors. The others have a Rule.
  static Handler handler_of(const Primitive& primitive) {
    static const std::map<const Primitive*, Handler> handlers{
        {&kIf, &Emitter::emit_if},
        {&kLoop, &Emitter::emit_loop},
        {&kAbsent, &Emitter::emit_nothing},
        {&kUnset, &Emitter::emit_nothing},
        {&kNewTape, &Emitter::emit_nothing},
        {&kAlias, &Emitter::emit_alias},
        {&kAbsentIfUnset, &Emitter::emit_alias},
        {&kIdentity, &Emitter::emit_alias},
        {&kRequireSet, &Emitter::emit_require_set},
        {&kZerosIfUnset, &Emitter::emit_zeros_if_unset},
        {&kIncrement, &Emitter::emit_increment},
        {&kStepCount, &Emitter::emit_step_count},
        {&kSum, &Emitter::emit_sum},
        {&kSumFields, &Emitter::emit_sum},
        {&kGradientOf, &Emitter::emit_gradient_of},
        {&kDensify, &Emitter::emit_densify},
        {&kPush, &Emitter::emit_push},
        {&kPop, &Emitter::emit_pop},
        {&kNotEmpty, &Emitter::emit_not_empty},
    };
    if (works_on_sequences(primitive)) return &Emitter::emit_sequence;
    const auto found = handlers.find(&primitive);
    return found == handlers.end() ? nullptr : found->second;
  }

 private:
  struct Known {
    Held held;
    Step* guard = nullptr;  // the If inside which its wire lies, until something outside reads it
  };
  // A tape to which each trip of a loop adds one record, and which nothing in the loop reads.
  struct Collection {
    size_t carry;
    const Node* push;
    const TapeLayout* layout;
    std::vector<Held> record;
  };

  void bind(Value value, Held held, Step* guard = nullptr) {
    if (!types_[value].partial && guard == nullptr) held.present = {};
    if (types_[value].is_tensor() && !held.wires.empty() && held.wires[0]->name.empty())
      held.wires[0]->name = value->name;
    known_[value->id] = {std::move(held), guard};
  }

  // Ends the guard that the value lies in, if any.
  const Held& fetch(Value value) {
    Known& known = known_[value->id];
    if (Step* guard = std::exchange(known.guard, nullptr)) {
      if (std::erase(open_guards_, guard) > 0) build_.place(*guard);
      const Builder::Inside otherwise(build_, *guard->bodies[1]);
      known.held.wires[0] = build_.add_result(*guard, known.held.wires[0], absent_tensor(build_, types_[value]));
    }
    return known.held;
  }

  bool is_nothing(Value value) const { return known_[value->id].held.wires.empty(); }
  Wire tensor(Value value) { return is_nothing(value) ? absent_tensor(build_, types_[value]) : fetch(value).wires[0]; }
  Wire condition(Value value) {
    if (is_nothing(value)) return build_.constant(Tensor::scalar(false));  // Only on a path that cannot run.
    return types_[value].shape.rank() == 0 ? tensor(value) : as_scalar(tensor(value));
  }

  Wire required(Value value, std::string_view blob) {
    const Wire x = tensor(value);
    const Wire present = is_nothing(value) ? build_.constant(Tensor::scalar(false)) : fetch(value).present;
    return present ? checked(x, present, std::string(blob) + " is not set") : x;
  }

  // Nodes that may be skipped under the same flag go into one If, for as long as nothing else reads their results.
  Step* guard_for(Wire flag) {
    if (!flag) return nullptr;
    for (Step* guard : open_guards_) {
      if (guard->inputs[0] == flag && guard->bodies[0]->parent == &build_.current()) return guard;
    }
    return open_guards_.emplace_back(&build_.start_branch(flag));
  }

  void emit(const Block& block) {
    const Node* const outer = build_.source;
    for (const Node* node : block.nodes) {
      build_.source = node;
      emit_nothing(*node);
      try {
        const Handler handler = handler_of(*node->primitive);
        handler != nullptr ? (this->*handler)(*node) : translate(*node, find_rule(*node->primitive));
      } catch (const Error& error) {
        refusals_.add(*node, error.what());
      }
    }
    build_.source = outer;
  }

  void translate(const Node& node, Rule rule) {
    if (!types_[node.output()].is_tensor()) return;
    Wires flags;
    std::vector<const Type*> input_types;
    for (const Value input : node.inputs) {
      if (is_nothing(input)) return;
      if (const Wire flag = known_[input->id].held.present) flags.push_back(flag);
      input_types.push_back(&types_[input]);
    }
    const Wire present = combine("And", flags);
    Step* const guard = guard_for(present);
    Wires inputs;
    inputs.reserve(node.inputs.size());
    for (const Value input : node.inputs) {
      const Known& known = known_[input->id];
      inputs.push_back((known.guard == guard ? known.held : fetch(input)).wires[0]);
    }
    std::vector<const Type*> output_types;
    output_types.reserve(node.outputs.size());
    for (const Value output : node.outputs) output_types.push_back(&types_[output]);

    const Builder::Inside inside(build_, guard != nullptr ? *guard->bodies[0] : build_.current());
    Translation translation(build_, node, std::move(inputs), std::move(input_types), std::move(output_types));
    rule(translation);
    for (const Value output : node.outputs) bind(output, {{translation.outputs[output->index]}, present}, guard);
  }

  void emit_nothing(const Node& node) {
    for (const Value output : node.outputs) known_[output->id] = {};
  }

  void emit_alias(const Node& node) { bind(node.output(), fetch(node.inputs[0])); }

  void emit_require_set(const Node& node) {
    if (!types_[node.output()].is_tensor()) return emit_alias(node);
    bind(node.output(), {{required(node.inputs[0], node.args().text("blob"))}});
  }

  void emit_zeros_if_unset(const Node& node) {
    const Wire like = tensor(node.inputs[1]);
    const auto zeros = [&] { return Wires{filled(like->dtype, shape_of(like))}; };
    const Held& state = fetch(node.inputs[0]);
    if (!state.present) return bind(node.output(), {state.wires.empty() ? zeros() : state.wires});
    bind(node.output(), {build_.branch(state.present, [&] { return state.wires; }, zeros)});
  }

  void emit_increment(const Node& node) {
    const Value counter = node.inputs[0];
    bind(node.output(), {{is_nothing(counter) ? build_.integer(1) : as_int64(as_scalar(tensor(counter))) + 1}});
  }

  void emit_step_count(const Node& node) {
    const Value counter = node.inputs[is_nothing(node.inputs[0]) && !is_nothing(node.inputs[1]) ? 2 : 0];
    const Wire added = node.inputs.size() > 3 ? as_int64(condition(node.inputs[3])) : build_.integer(1);
    bind(node.output(), {{is_nothing(counter) ? added : as_int64(as_scalar(tensor(counter))) + added}});
  }

  std::vector<Held> those_that_exist(ValueList values) {
    std::vector<Held> all;
    for (const Value value : values) {
      if (!is_nothing(value)) all.push_back(fetch(value));
    }
    return all;
  }

  void emit_sum(const Node& node) {
    const auto is_like_first = [&](Value term) {
      return !is_nothing(term) && known_[term->id].held.present == known_[node.inputs[0]->id].held.present;
    };
    if (std::ranges::all_of(node.inputs, is_like_first)) return translate(node, find_rule(kSum));
    const std::vector<Held> terms = those_that_exist(node.inputs);
    if (terms.empty()) return;
    Wire total;
    for (const Held& term : terms) total = total ? total + term.wires[0] : term.wires[0];
    bind(node.output(), {{total}, any_present(terms)});
  }

  void emit_gradient_of(const Node& node) {
    if (is_nothing(node.inputs[1])) return;
    const Wire blob = tensor(node.inputs[1]);
    const Held& gradient = fetch(node.inputs[0]);
    if (node.outputs.size() > 1) {
      bind(node.outputs[1],
           {{gradient.present ? gradient.present : build_.constant(Tensor::scalar(!gradient.wires.empty()))}});
    }
    if (gradient.wires.empty()) return bind(node.output(), {{filled(blob->dtype, shape_of(blob))}});
    bind(node.output(), {{gradient.present ? expand(gradient.wires[0], shape_of(blob)) : gradient.wires[0]}});
  }

  void emit_densify(const Node& node) {
    const size_t count = node.outputs.size();
    const std::vector<Held> gradients = those_that_exist(ValueList(node.inputs).first(count));
    const std::vector<Held> shapes = those_that_exist(ValueList(node.inputs).last(count));
    if (gradients.empty() || shapes.size() < count) return;
    Wires flags{any_present(gradients)};
    for (const Held& shape : shapes) flags.push_back(shape.present);
    std::erase(flags, Wire());
    const Wire present = combine("And", flags);
    Step* const guard = guard_for(present);
    const Builder::Inside inside(build_, guard != nullptr ? *guard->bodies[0] : build_.current());
    for (const Value output : node.outputs) {
      const Held& gradient = fetch(node.inputs[output->index]);
      const Wire shape = shapes[output->index].wires[0];
      const Wire dense = gradient.wires.empty() ? filled(types_[output].dtype, shape)
                         : gradient.present     ? expand(gradient.wires[0], shape)
                                                : gradient.wires[0];
      bind(output, {{dense}, present}, guard);
    }
  }

  Wires tape_of(Value value, const TapeLayout& layout) {
    return is_nothing(value) ? layout.empty(build_) : fetch(value).wires;
  }

  void emit_push(const Node& node) {
    const TapeLayout& layout = *slots_[node.output()].tape;
    std::vector<Held> record;
    for (const Value field : ValueList(node.inputs).subspan(1)) record.push_back(fetch(field));
    if (const auto found = collecting_.find(&node); found != collecting_.end()) {
      found->second->record = std::move(record);
    } else {
      bind(node.output(), {layout.push(tape_of(node.inputs[0], layout), record)});
    }
  }

  // An absent tape is an empty one, and all that is popped from it is absent.
  void emit_pop(const Node& node) {
    if (is_nothing(node.inputs[0])) return;
    const Slot slot = slots_[node.inputs[0]];
    const Wires tape = fetch(node.inputs[0]).wires;
    Wires rest = tape;
    rest[0] = slot.type.partial ? at_least(tape[0] - 1, 0) : tape[0] - 1;
    bind(node.output(), {rest});
    std::vector<Held> record =
        slot.type.partial ? slot.tape->read_if(is_positive(tape[0]), tape, rest[0]) : slot.tape->read(tape, rest[0]);
    for (size_t i = 0; i < record.size(); ++i) {
      const Value field = node.outputs[i + 1];
      if (types_[field].is_tensor() || types_[field].fields != nullptr) bind(field, std::move(record[i]));
    }
  }

  void emit_not_empty(const Node& node) {
    const Held& tape = fetch(node.inputs[0]);
    bind(node.output(), {{tape.wires.empty() ? build_.constant(Tensor::scalar(false)) : is_positive(tape.wires[0])}});
  }

  void emit_sequence(const Node& node) {
    std::vector<Held> inputs;
    inputs.reserve(node.inputs.size());
    for (const Value input : node.inputs) inputs.push_back(fetch(input));
    std::vector<Held> outputs = translate_sequence(build_, node, inputs, slots_);
    for (const Value output : node.outputs) bind(output, std::move(outputs[output->index]));
  }

  // The wires of `values`, each in the slot of its target.
  Wires pack(ValueList values, ValueList targets) {
    Wires wires;
    for (size_t i = 0; i < values.size(); ++i) slots_[targets[i]].pack(build_, fetch(values[i]), wires);
    return wires;
  }

  void unpack(ValueList targets, Wires::const_iterator& next) {
    for (const Value target : targets) bind(target, slots_[target].unpack(next));
  }

  void emit_if(const Node& node) {
    const auto side = [&](const Block& branch) {
      emit(branch);
      return pack(branch.results, node.outputs);
    };
    const Wires merged = build_.branch(
        condition(node.inputs[0]), [&] { return side(*node.regions[0]); }, [&] { return side(*node.regions[1]); });
    auto next = merged.cbegin();
    unpack(node.outputs, next);
  }

  const Node* sole_push(const Node& loop, size_t carry) const {
    const Node* found = nullptr;
    for (const Block* region : loop.regions) {
      const Value before = region->arguments[carry];
      const Value after = ValueList(region->results).last(loop.inputs.size())[carry];
      if (uses_[before->id] != 1) return nullptr;
      if (after == before) continue;
      const Node* push = after.made_by(kPush);
      if (push == nullptr || push->inputs[0] != before || uses_[after->id] != 1 || found != nullptr) return nullptr;
      found = push;
    }
    return found;
  }

  // Returns the condition.
  Wire emit_head(const Node& loop, ValueList carries) {
    const Block& head = head_of(loop);
    for (const Value argument : head.arguments) bind(argument, fetch(carries[argument->index]));
    emit(head);
    return condition(head.results[0]);
  }

  // head (body head)* is a head, and then a Loop of a body and a head.
  void emit_loop(const Node& node) {
    const Block& head = head_of(node);
    const Block& body = body_of(node);
    const Wire first_condition = emit_head(node, node.inputs);

    std::vector<Collection> collections;
    std::vector<Value> results, arguments, outputs;  // of the other carries
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (const Node* push = sole_push(node, i)) {
        collections.push_back({i, push, slots_[node.outputs[i]].tape});
        continue;
      }
      results.push_back(head.results[i + 1]);
      arguments.push_back(body.arguments[i]);
      outputs.push_back(node.outputs[i]);
    }
    Wires initial = pack(results, arguments);
    std::vector<Column> columns;
    Wires filled;
    for (Collection& collection : collections) {
      const TapeLayout& layout = *collection.layout;
      const Wires tape = tape_of(head.results[collection.carry + 1], layout);
      initial.push_back(tape[0]);
      if (layout.has_index()) initial.push_back(layout.ends_of(tape));
      std::ranges::copy(layout.columns(), std::back_inserter(columns));
      std::ranges::copy(layout.used_columns(tape), std::back_inserter(filled));
      collecting_[collection.push] = &collection;
    }

    const Wires last = collecting_loop(first_condition, initial, columns, filled, [&](const Wires& carries) {
      auto next = carries.cbegin();
      unpack(arguments, next);
      emit(body);
      Builder::Trip trip{emit_head(node, body.results), pack(results, arguments)};
      for (Collection& collection : collections) {
        trip.carries.push_back(*next++ + 1);
        Wire ends = collection.layout->has_index() ? *next++ : Wire();
        collection.record.resize(collection.layout->fields().size());
        std::ranges::copy(collection.layout->rows(build_, collection.record, ends), std::back_inserter(trip.scanned));
        if (ends) trip.carries.push_back(ends);
        collecting_.erase(collection.push);
      }
      return trip;
    });

    auto next = last.cbegin();
    unpack(outputs, next);
    auto column = last.cend() - std::ssize(columns);
    for (const Collection& collection : collections) {
      Wires tape{*next};
      next += collection.layout->has_index() ? 2 : 1;
      for (size_t i = 0; i < collection.layout->columns().size(); ++i) tape.push_back(*column++);
      bind(node.outputs[collection.carry], {tape});
    }
  }

  Builder& build_;
  const Graph& graph_;
  const Types& types_;
  Slots slots_;
  const std::vector<int> uses_;
  std::vector<Known> known_;
  std::vector<Step*> open_guards_;
  std::map<const Node*, Collection*> collecting_;
  Refusals refusals_;
};

}  // namespace

bool can_emit(const Primitive& primitive) {
  return Emitter::handler_of(primitive) != nullptr || find_rule(primitive) != nullptr;
}

Wires emit_graph(Builder& build, const Graph& graph, const Types& types, const Wires& arguments) {
  Refusals refusals;
  refusals.inspect(graph, types);
  refusals.throw_if_any();
  return Emitter(build, graph, types).run(arguments);
}

}  // namespace backflow::onnx_export
