#include "scalar/allocator.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace backflow::scalar {

Allocator::Allocator(const Code& code, const Processor& processor, Mover& mover)
    : code_(code),
      processor_(processor),
      mover_(mover),
      first_use_(code.registers.size() + 1),
      is_dropped_(code.registers.size()) {
  const auto for_each_use = [&](const auto& visit) {
    for (int i = 0; i < std::ssize(code.instructions); ++i) {
      for (const Reg operand : code.instructions[i].in) {
        if (operand != kNone) visit(operand, i);
      }
    }
  };
  for_each_use([&](Reg value, int) { ++first_use_[value + 1]; });
  std::partial_sum(first_use_.begin(), first_use_.end(), first_use_.begin());
  uses_.resize(first_use_.back());
  next_use_ = first_use_;
  for_each_use([&](Reg value, int at) { uses_[next_use_[value]++] = at; });
}

void Allocator::restart() {
  next_use_ = first_use_;
  places_.assign(code_.registers.size(), -1);
  holds_.fill(kNone);
  position_ = 0;
  busy_ = 0;
}

void Allocator::bind(Reg value, Physical place) {
  if (places_[value] >= 0) unbind(places_[value]);
  unbind(place);
  holds_[place] = value;
  places_[value] = place;
}

void Allocator::unbind(Physical place) {
  if (holds_[place] != kNone) places_[std::exchange(holds_[place], kNone)] = -1;
}

void Allocator::drop(Physical place) {
  if (holds_[place] != kNone && !ends_here(holds_[place])) is_dropped_[holds_[place]] = true;
  unbind(place);
}

void Allocator::advance_to(int position) {
  const Instruction& done = code_.instructions[position_];
  for (const Reg value : {done.in[0], done.in[1], done.in[2], done.in[3], done.out}) {
    if (value != kNone && places_[value] >= 0 && ends_here(value)) unbind(places_[value]);
  }
  position_ = position;
  busy_ = 0;
  for (const Reg value : code_.instructions[position].in) {
    if (value != kNone && places_[value] >= 0) busy_ |= PhysicalSet{1} << places_[value];
  }
}

int Allocator::next_use(Reg value) {
  int& at = next_use_[value];
  while (at < first_use_[value + 1] && uses_[at] <= position_) ++at;
  return at < first_use_[value + 1] ? uses_[at] : code_.registers[value].last;
}

Physical Allocator::vacate(Reg value, bool may_reuse) {
  Physical best = -1;
  int furthest = -1;
  for (const Physical place : processor_.banks[bank_of(code_.registers[value].kind)]) {
    const Reg held = holds_[place];
    const bool is_busy = (busy_ >> place & 1) != 0;
    const bool is_free = held == kNone || ends_here(held);
    if (is_busy && !(is_free && may_reuse)) continue;
    // An operand's own register spares a copy, where the processor writes over its operands.
    const int distance = is_free ? INT32_MAX - (is_busy ? 0 : 1) : next_use(held);
    if (distance > furthest) {
      furthest = distance;
      best = place;
    }
  }
  drop(best);
  busy_ |= PhysicalSet{1} << best;
  return best;
}

Physical Allocator::use(Reg value) {
  if (places_[value] < 0) {
    bind(value, vacate(value, false));
    mover_.fetch(places_[value], value);
  }
  return places_[value];
}

Physical Allocator::define(Reg value, bool may_reuse) {
  if (places_[value] >= 0) unbind(places_[value]);
  bind(value, vacate(value, may_reuse));
  return places_[value];
}

void Allocator::computed(Reg value) {
  if (is_dropped_[value]) mover_.save(value, places_[value]);
}

void Allocator::pass(Reg to, Reg from, bool source_ends) {
  const Physical source = places_[from];
  if (source >= 0 && source_ends) {
    bind(to, source);
  } else if (source >= 0) {
    mover_.move(define(to, false), source);
  } else {
    mover_.fetch(define(to, false), from);
  }
  computed(to);
}

void Allocator::lose_in_call() {
  for (Physical place = 0; place < std::ssize(holds_); ++place) {
    if ((processor_.lost_in_calls >> place & 1) != 0) drop(place);
  }
  busy_ = 0;
}

void Allocator::keep_variables() {
  for (Physical place = 0; place < std::ssize(holds_); ++place) {
    if (holds_[place] != kNone && !code_.registers[holds_[place]].is_variable) drop(place);
  }
}

Allocator::State Allocator::state() {
  resume(State(holds_));
  return holds_;
}

void Allocator::resume(const State& state) {
  for (Physical place = 0; place < std::ssize(holds_); ++place) unbind(place);
  for (Physical place = 0; place < std::ssize(holds_); ++place) {
    if (state[place] != kNone && !ends_here(state[place])) bind(state[place], place);
  }
}

void Allocator::conform(const State& state) {
  std::vector<std::pair<Physical, Physical>> moves;  // to and from
  for (Physical to = 0; to < std::ssize(state); ++to) {
    const Physical from = state[to] == kNone ? -1 : places_[state[to]];
    if (from >= 0 && from != to) moves.emplace_back(to, from);
  }
  while (!moves.empty()) {
    const auto is_safe = [&](const auto& move) {
      return std::ranges::none_of(moves, [&](const auto& other) { return other.second == move.first; });
    };
    if (const auto move = std::ranges::find_if(moves, is_safe); move != moves.end()) {
      mover_.move(move->first, move->second);
      moves.erase(move);
    } else {  // Only cycles are left.
      const Physical scratch = processor_.scratch[moves[0].second / kBankSize];
      mover_.move(scratch, std::exchange(moves[0].second, scratch));
    }
  }
  for (Physical to = 0; to < std::ssize(state); ++to) {
    const Reg value = state[to];
    if (value != kNone && places_[value] < 0 && code_.registers[value].last >= position_) mover_.fetch(to, value);
  }
  // What the other path does not hold must be in its cell on this one too.
  for (Physical place = 0; place < std::ssize(holds_); ++place) {
    if (holds_[place] != kNone && std::ranges::find(state, holds_[place]) == state.end()) drop(place);
  }
  resume(state);
}

}  // namespace backflow::scalar
