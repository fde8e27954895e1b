#pragma once

#include <vector>

#include "graph/graph.h"

namespace backflow {

/// Groups the values that may hold the same blob, by way of merges, carries, sums and records. So all that can reach
/// one tape form a group, and so does each field of its records. A group goes by the id of one of its values.
class TapeGroups {
 public:
  explicit TapeGroups(const Graph& graph);

  int of(Value value) const { return parents_[value->id]; }
  /// The group of each field, as Push and Pop have them.
  const std::vector<int>& fields(int group) const { return records_[group].fields; }
  /// Whether they disagree on the number of fields. The fields of such a group are unruly too.
  bool is_unruly(int group) const { return records_[group].is_unruly; }
  /// By group: whether its records are made or read by anything but Push, Pop and Sum, or leave the graph.
  std::vector<bool> exposed(const Graph& graph) const;

 private:
  struct Record {
    std::vector<int> fields;
    bool is_known = false;
    bool is_unruly = false;
  };

  int root(int id);
  void join(int a, int b);
  void absorb(int id, Record other);
  void link(const Node& node);

  std::vector<int> parents_;
  std::vector<Record> records_;
  std::vector<std::pair<int, int>> to_join_;
  std::vector<int> unruly_;
};

}  // namespace backflow
