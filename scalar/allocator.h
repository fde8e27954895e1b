// Decides which of a processor's registers holds what, in one walk over finished code.
#pragma once

#include <array>
#include <vector>

#include "scalar/code.h"

namespace backflow::scalar {

/// A register of the processor: those for integers, and from kBankSize on those for floats.
using Physical = int;
inline constexpr int kBankSize = 16;
using PhysicalSet = uint32_t;

/// When there is no room, it drops the value whose next use is furthest away. A value that is ever dropped is stored
/// where it is computed, so dropping needs no code, and paths meet again by moves and loads alone. That takes two
/// walks: the first finds out what is dropped.
class Allocator {
 public:
  /// Writes the instructions that the allocator needs.
  class Mover {
   public:
    virtual void move(Physical to, Physical from) = 0;
    virtual void fetch(Physical to, Reg value) = 0;
    virtual void save(Reg value, Physical from) = 0;

   protected:
    ~Mover() = default;
  };
  struct Processor {
    std::array<std::vector<Physical>, 2> banks;  ///< What it may use, the best first.
    std::array<Physical, 2> scratch;
    PhysicalSet lost_in_calls;
  };
  /// What each register holds, or kNone.
  using State = std::array<Reg, 2 * size_t{kBankSize}>;

  Allocator(const Code& code, const Processor& processor, Mover& mover);

  /// Before each walk.
  void restart();
  /// Lets go of what the last instruction was the last to need.
  void advance_to(int position);

  /// Where a value is, or -1 if only in its cell.
  Physical find(Reg value) const { return places_[value]; }
  /// Puts an operand in a register, where it stays for this instruction.
  Physical use(Reg value);
  /// A register for the result. With `may_reuse`, it may be that of an operand which is not needed again.
  Physical define(Reg value, bool may_reuse = true);
  /// After the code that computes it.
  void computed(Reg value);
  /// For kMove and kTake, which need no code where the source ends.
  void pass(Reg to, Reg from, bool source_ends);
  bool ends_here(Reg value) const { return code_.registers[value].last <= position_; }
  /// After a call has read its operands.
  void lose_in_call();
  /// At the start of a loop, where only its variables earn a register.
  void keep_variables();

  /// Of what is needed after this instruction.
  State state();
  void resume(const State& state);
  /// Moves and loads what `state` holds into its place.
  void conform(const State& state);

 private:
  static int bank_of(Kind kind) { return kind == Kind::kInteger ? 0 : 1; }
  void bind(Reg value, Physical place);
  void unbind(Physical place);
  void drop(Physical place);
  Physical vacate(Reg value, bool may_reuse);
  int next_use(Reg value);

  const Code& code_;
  const Processor& processor_;
  Mover& mover_;
  std::vector<int> uses_;       // The instructions that read each value, in order, one value after another.
  std::vector<int> first_use_;  // by value: its start in that list
  std::vector<int> next_use_;   // by value: how far the walk has come there
  std::vector<bool> is_dropped_;
  std::vector<Physical> places_;
  State holds_{};
  PhysicalSet busy_ = 0;
  int position_ = 0;
};

}  // namespace backflow::scalar
