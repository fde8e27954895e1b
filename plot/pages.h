// Graphviz lays an edge out as a node on every rank that it crosses, and takes time in the square of all those nodes.
// So a large picture is cut into pages, which it lays out one by one.
#pragma once

#include "plot/folding.h"

namespace backflow {

class Pages {
 public:
  /// Each page takes as many of the next operators as Graphviz lays out in a moment.
  Pages(const Net& net, const Folded& folded);

  int count() const { return count_; }
  /// Of an operator that is shown: its page, and its number among them all.
  int page_of(const Operator* op) const { return places_.at(op).page; }
  int number_of(const Operator* op) const { return places_.at(op).number; }
  /// Whether the operator, or one in its subnets, is shown on the page.
  bool reaches(const Operator* op, int page) const;

 private:
  struct Place {
    int number;
    int page = 0;
    int last_page = 0;
  };

  int note_last_pages(const Net& net);

  std::map<const Operator*, Place> places_;
  int count_ = 1;
};

}  // namespace backflow
