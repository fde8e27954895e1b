// Branches and loops in scalar code.
//
// A loop is turned round, so that one test serves it:   head; while (condition) { body; head }
//
// The gradients that a backward loop carries start absent, and are there after a few trips. So an innermost loop is
// written twice: it keeps track of states until they are steady, and then goes on in a copy that knows them.
#include <algorithm>
#include <unordered_set>

#include "exec/small/lowering.h"
#include "exec/small/whole_tapes.h"
#include "ops/primitives.h"
#include "ops/regions.h"

namespace backflow::small {
namespace {

// The registers that make up a value, and the way back.
Regs parts_of(const Held& held, Form form) {
  Regs parts = form.is_array() ? Regs{held.address} : held.elements;
  parts.push_back(held.state);
  return parts;
}

Held from_parts(Regs parts, Form form) {
  Held held{.state = parts.back()};
  parts.pop_back();
  if (form.is_array()) {
    held.address = parts[0];
  } else {
    held.elements = std::move(parts);
  }
  return held;
}

bool holds_loop(const Node& node) {
  bool found = false;
  for (const Block* region : node.regions) for_each_node(*region, [&](const Node& inner) { found |= inner.is(kLoop); });
  return found;
}

// Whether the loop reads no record of a tape that it adds to.
bool only_records(const Node& loop, const FlatTapes& tapes) {
  std::unordered_set<int> written, read;
  bool takes_back = false;
  for (const Block* region : loop.regions) {
    takes_back |= !tapes.arenas_of(*region).empty();
    for_each_node(*region, [&](const Node& node) {
      takes_back |= whole_tape_of(node, tapes) != nullptr;
      for (const Block* inner : node.regions) takes_back |= !tapes.arenas_of(*inner).empty();
      if (node.is(kPush) || node.is(kPop)) (node.is(kPush) ? written : read).insert(tapes.group(node.output()));
    });
  }
  return !takes_back && !written.empty() &&
         std::ranges::none_of(read, [&](int group) { return written.contains(group); });
}

}  // namespace

void Lowering::when(Reg condition, const std::function<void()>& then) {
  if (const auto known = code.bits(condition)) return *known != 0 ? then() : void();
  code.begin_if(condition);
  then();
  code.begin_else();
  code.end_if();
}

void Lowering::branch(Reg condition, ValueList outputs, const std::function<void()>& yes,
                      const std::function<void()>& no) {
  if (const auto known = code.bits(condition)) return *known != 0 ? yes() : no();
  std::vector<Regs> variables(outputs.size());
  const auto deliver = [&] {
    Helds results;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Regs parts = parts_of(results.emplace_back(held(outputs[i])), form(outputs[i]));
      for (size_t k = variables[i].size(); k < parts.size(); ++k)
        variables[i].push_back(code.variable(code.kind(parts[k])));
      for (size_t k = 0; k < parts.size(); ++k) code.move(variables[i][k], parts[k]);
    }
    return results;
  };
  code.begin_if(condition);
  yes();
  const Helds first = deliver();
  code.begin_else();
  no();
  const Helds second = deliver();
  code.end_if();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Form merged_form = form(outputs[i]);
    Regs parts = parts_of(first[i], merged_form);
    const Regs others = parts_of(second[i], merged_form);
    for (size_t k = 0; k < parts.size(); ++k) {
      if (parts[k] != others[k]) parts[k] = code.take(variables[i][k]);
    }
    Held merged = from_parts(std::move(parts), merged_form);
    merged.may_be_unset = first[i].may_be_unset || second[i].may_be_unset;
    merged.is_neutral = first[i].is_neutral && second[i].is_neutral;
    merged.is_owned = first[i].is_owned && second[i].is_owned && claim(first[i]) && claim(second[i]);
    bind(outputs[i], std::move(merged));
  }
}

Reg Lowering::condition_of(const Node& construct, const Held& held) {
  if (!is_known(held.state, kIsThere)) {
    code.check(is_there(held), add_site({Site::Kind::kCondition, &construct}), held.state);
  }
  return held.elements[0];
}

void Lowering::lower_if(const Node& node) {
  const auto side = [&](size_t index) {
    return [&, index] {
      Helds results = lower_region(*node.regions[index], {});
      for (size_t i = 0; i < results.size(); ++i) bind(node.outputs[i], std::move(results[i]));
    };
  };
  const Tensor* known = types.constant(node.inputs[0]);
  const Reg condition =
      known != nullptr ? code.integer(known->item<bool>() ? 1 : 0) : condition_of(node, held(node.inputs[0]));
  branch(condition, ValueList(node.outputs), side(0), side(1));
}

// Writes one loop. Between trips, its state is what the loop's outputs are bound to.
class Lowering::Carries {
 public:
  Carries(Lowering& lower, const Node& loop) : lower_(lower), code_(lower.code), loop_(loop) {
    const auto [entry, is_new] = lower.island_.trips.try_emplace(&loop);
    if (is_new) entry->second = code_.reserve(sizeof(int64_t));
    counter_ = entry->second;
    for (size_t i = 0; i < loop.outputs.size(); ++i) {
      const Block &head = head_of(loop), &body = body_of(loop);
      if (head.results[i + 1] != head.arguments[i] || body.results[i] != body.arguments[i]) changing_.push_back(i);
    }
  }

  void write() {
    Helds initial;
    for (const Value& input : loop_.inputs) initial.push_back(lower_.taken(input));
    for (size_t i = 0; i < initial.size(); ++i) initial[i].is_owned &= std::ranges::binary_search(changing_, i);
    trip_ = code_.integer(0);
    run_head(std::move(initial));
    for (const size_t i : changing_) move_in(i);

    std::vector<bool> certain(loop_.outputs.size());
    for (size_t i = 0; i < certain.size(); ++i) certain[i] = !lower_.type(loop_.outputs[i]).partial;
    const std::vector<bool> steady = holds_loop(loop_) ? certain : steady_states(certain);
    if (!are_there(steady)) repeat(certain, steady);
    // If the loop has ended before it was steady, these are its states.
    const Reg goes_on = again_;
    const Helds before = state();
    repeat(steady, {});
    for (const size_t i : changing_) {
      Held& carry = lower_.held_[loop_.outputs[i]->id];
      if (steady[i] && !certain[i]) carry.state = code_.select(goes_on, carry.state, before[i].state);
      if (steady[i] && !certain[i]) carry.may_be_unset = before[i].may_be_unset;
    }
  }

 private:
  Form form(size_t i) const { return lower_.form(loop_.outputs[i]); }
  Held& carry(size_t i) { return lower_.held_[loop_.outputs[i]->id]; }

  Helds state() {
    Helds all;
    for (const Value output : loop_.outputs) all.push_back(lower_.held(output));
    return all;
  }

  bool are_there(const std::vector<bool>& which) {
    return std::ranges::all_of(changing_, [&](size_t i) {
      return !which[i] || !lower_.type(loop_.outputs[i]).partial || lower_.is_known(carry(i).state, kIsThere);
    });
  }

  void run_head(Helds arguments) {
    code_.store(DType::kInt64, kNone, counter_, trip_);
    Helds results = lower_.lower_region(head_of(loop_), std::move(arguments));
    again_ = lower_.condition_of(loop_, results[0]);
    for (size_t i = 0; i < loop_.outputs.size(); ++i) lower_.bind(loop_.outputs[i], std::move(results[i + 1]));
  }

  void go_round() {
    const Reg is_last = code_.test(scalar::Relation::kEqual, trip_, lower_.context(offsetof(Context, most_trips)));
    code_.check(code_.negation(is_last), lower_.add_site({Site::Kind::kEndless, &loop_}));
    const Reg cancelled = code_.load(DType::kBool, lower_.context(offsetof(Context, cancelled)), 0);
    code_.check(code_.negation(cancelled), lower_.add_site({Site::Kind::kCancelled, &loop_}));
    Helds results = lower_.lower_region(body_of(loop_), state());
    trip_ = code_.apply(scalar::Op::kAdd, trip_, code_.integer(1));
    run_head(std::move(results));
  }

  // An array that changes has memory to itself, so the body may write over it.
  void move_in(size_t i) {
    if (!form(i).is_array() || lower_.claim(carry(i))) return;
    const Reg own = lower_.new_buffer(form(i));
    lower_.store(carry(i), form(i), own, 0);
    carry(i).address = own;
    carry(i).is_owned = true;
  }

  // A new array lies where the next trip will write, or is another's. So it is copied, but not over the old one, which
  // may be on its way to another carry.
  void move_back(size_t i, Reg home) {
    if (!form(i).is_array() || carry(i).address == home) return;
    const auto is_home = [&](Reg address) { return code_.test(scalar::Relation::kEqual, address, home); };
    const Reg first = lower_.new_buffer(form(i));
    const Reg spare = code_.select(is_home(first), lower_.new_buffer(form(i)), first);
    lower_.when(code_.negation(is_home(carry(i).address)), [&] { lower_.store(carry(i), form(i), spare, 0); });
    carry(i).address = code_.select(is_home(carry(i).address), home, spare);
  }

  // The arrays that only take each other's memory, and so need no copy.
  std::vector<bool> trading_places(const Helds& homes) {
    std::unordered_map<Reg, size_t> owner_of;
    for (const size_t i : changing_) {
      if (form(i).is_array() && carry(i).is_owned) owner_of[homes[i].address] = i;
    }
    std::vector<bool> in_cycle(homes.size());
    for (const auto& [home, first] : owner_of) {
      auto next = owner_of.find(carry(first).address);
      for (size_t left = owner_of.size(); left > 0 && next != owner_of.end() && next->second != first; --left) {
        next = owner_of.find(carry(next->second).address);
      }
      in_cycle[first] = next != owner_of.end() && next->second == first;
    }
    return in_cycle;
  }

  // Which carries come to be there, and then stay so. It tries trips out, and takes their code back.
  std::vector<bool> steady_states(const std::vector<bool>& certain) {
    if (std::ranges::all_of(changing_, [&](size_t i) { return certain[i]; })) return certain;
    const Helds start = state();
    const auto after_trip = [&](const std::vector<bool>& assumed) {
      const Mark mark = lower_.mark();
      const std::pair saved(trip_, again_);
      assume(take_all(variables()), assumed);
      go_round();
      std::vector<bool> found = certain;
      for (const size_t i : changing_) found[i] = certain[i] || lower_.is_known(carry(i).state, kIsThere);
      lower_.go_back(mark);
      std::tie(trip_, again_) = saved;
      for (size_t i = 0; i < start.size(); ++i) carry(i) = start[i];
      return found;
    };
    std::vector<bool> steady = certain;
    for (const size_t i : changing_) steady[i] = certain[i] || !lower_.is_known(start[i].state, kIsAbsent);
    constexpr int kMostTripsTried = 6;
    for (int trip = 0;; ++trip) {
      std::vector<bool> next = after_trip(steady);
      for (size_t i = 0; i < next.size() && trip >= kMostTripsTried; ++i) next[i] = next[i] && steady[i];
      if (next == steady) return steady;
      if (trip == 2 * kMostTripsTried) return certain;
      steady = std::move(next);
    }
  }

  // All that goes from trip to trip, apart from the condition.
  Regs parts() {
    Regs all{trip_};
    for (const size_t i : changing_) {
      Held held = carry(i);
      held.elements = lower_.neutral(held, form(i));
      const Regs own = parts_of(held, form(i));
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  Regs variables() {
    Regs all = parts();
    for (Reg& part : all) part = code_.variable(code_.kind(part));
    return all;
  }

  Regs take_all(Regs variables) {
    for (Reg& variable : variables) variable = code_.take(variable);
    return variables;
  }

  // Undoes parts(), with these carries known to be there.
  void assume(const Regs& all, const std::vector<bool>& known) {
    auto next = all.begin();
    trip_ = *next++;
    for (const size_t i : changing_) {
      const auto first = std::exchange(next, next + (form(i).is_array() ? 1 : form(i).size) + 1);
      Held held = from_parts({first, next}, form(i));
      if (known[i]) held.state = lower_.there();
      held.may_be_unset = lower_.tapes.may_be_unset(loop_.outputs[i]);
      held.is_neutral = true;
      held.is_owned = form(i).is_array();
      lower_.bind(loop_.outputs[i], std::move(held));
    }
  }

  // Goes round for as long as the condition holds and, if there is a `goal`, some of its carries are not yet there.
  void repeat(const std::vector<bool>& known, const std::vector<bool>& goal) {
    const Regs carried = variables();
    const Reg condition = code_.variable(scalar::Kind::kInteger), test = code_.variable(scalar::Kind::kInteger);
    const auto hand_over = [&] {
      Reg is_steady = code_.integer(goal.empty() ? 0 : 1);
      for (const size_t i : changing_) {
        if (!goal.empty() && goal[i]) is_steady = lower_.both(is_steady, lower_.is_there(carry(i)));
      }
      const Reg goes_on = lower_.both(again_, code_.negation(is_steady));
      const Regs all = parts();
      for (size_t k = 0; k < all.size(); ++k) code_.move(carried[k], all[k]);
      code_.move(condition, again_);
      code_.move(test, goes_on);
    };
    const Helds start = state();
    hand_over();
    code_.begin_loop(test);
    assume(take_all(carried), known);
    const Helds homes = state();
    go_round();
    const std::vector<bool> stays = trading_places(homes);
    for (const size_t i : changing_) {
      if (!stays[i]) move_back(i, homes[i].address);
    }
    hand_over();
    code_.end_loop(test);
    const Helds last = state();
    for (size_t i = 0; i < start.size(); ++i) carry(i) = start[i];
    assume(take_all(carried), known);
    for (const size_t i : changing_) {
      if (form(i).is_array() && last[i].address == homes[i].address) carry(i).address = start[i].address;
    }
    again_ = code_.take(condition);
  }

  Lowering& lower_;
  scalar::Builder& code_;
  const Node& loop_;
  std::vector<size_t> changing_;
  int64_t counter_;
  Reg trip_ = kNone;
  Reg again_ = kNone;
};

void Lowering::lower_loop(const Node& loop) {
  const bool is_recorder = recorder_ == nullptr && only_records(loop, tapes);
  if (is_recorder) recorder_ = &loop;
  Carries(*this, loop).write();
  if (!is_recorder) return;
  recorder_ = nullptr;
  code.check(code.negation(context(offsetof(Context, is_looking_ahead))), add_site({Site::Kind::kLookedAhead, &loop}));
}

}  // namespace backflow::small
