// Which tapes are flat, and how their records are laid out.
//
// A record of a flat tape is plain numbers in an arena, after a link to the next older record. So a flat tape is still
// an immutable list, and Push and Pop are a few stores and loads. A slot holds one as an int64 scalar.
//
// Where one loop alone fills a tape, its records lie side by side in blocks, and only a block starts with a link.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "exec/small/form.h"
#include "passes/tape_groups.h"
#include "passes/types.h"

namespace backflow::small {

struct RecordLayout {
  /// Blocks are aligned, so a record's address says where in one it lies. The empty end looks like a full block.
  static constexpr int64_t kBlockBytes = kEmptyEnd + 1;
  static constexpr int64_t kLinkBytes = 8;

  struct Field {
    Type type;
    int64_t offset = 0;
    int64_t state_offset = 0;              ///< Of a byte, if the type is partial.
    const RecordLayout* nested = nullptr;  ///< If it is a tape.
  };

  std::vector<Field> fields;
  int64_t bytes = 0;
  int arena = 0;
  bool has_arrays = false;
  bool is_in_blocks = false;
};

class FlatTapes {
 public:
  /// At first every tape is flat that can be: its fields are static and not large, and it stays inside the plan.
  FlatTapes(const Graph& graph, const Types& types);

  /// Null unless the value is a flat tape, or stands for one that is missing.
  const RecordLayout* layout(Value value) const;
  /// Makes it an ordinary tape, and with it those that depend on its being flat.
  void give_up(Value tape) { give_up(groups_.of(tape)); }
  /// Whether the small tier can hold the value.
  bool can_hold(Value value) const;
  bool may_be_unset(Value value) const { return types_[value].partial && may_be_unset_[groups_.of(value)]; }
  int group(Value value) const { return groups_.of(value); }

  /// Once no more is given up: lays the records out, and gives them arenas.
  void settle();
  int arena_count() const { return static_cast<int>(arenas_.size()); }
  /// The arenas of the tapes that never leave one run of this region of a loop. Each run takes them back.
  std::vector<int> arenas_of(const Block& region) const;

 private:
  struct Tape {
    RecordLayout layout;
    std::vector<int> holders;         // the groups that have this one as a field
    std::vector<const Node*> makers;  // of its records
    bool is_flat = true;
    bool is_summed = false;
    bool is_exposed = false;
    bool has_fields = false;
  };

  Tape* find(int group);
  void survey(const Node& node);
  void add_record(const Node& node, const std::vector<Type>& fields);
  void check_reader(const Node& node);
  void check_fields(int group, Tape& tape);
  static void lay_out(RecordLayout& layout, bool may_use_blocks);
  void give_up(int group);
  void expose(int group);
  bool is_summed(int group);

  const Graph& graph_;
  const Types& types_;
  const TapeGroups groups_;
  std::unordered_map<int, Tape> tapes_;                  // by group
  std::vector<bool> may_be_unset_;                       // by group
  std::map<std::pair<const Block*, bool>, int> arenas_;  // Blocks have their own, where nothing comes between them.
};

}  // namespace backflow::small
