#include "plot/pages.h"

#include <algorithm>

#include "runtime/walk.h"

namespace backflow {
namespace {

// In ranks that an edge crosses.
constexpr int kWholeCost = 4000;  // A picture is better whole, and may take longer for it.
constexpr int kPageCost = 1200;
constexpr int kNodeCost = 8;
constexpr int kBoxCost = 4;  // for each construct around a node

}  // namespace

Pages::Pages(const Net& net, const Folded& folded) {
  std::vector<Place*> order;
  std::vector<int> costs;
  walk(net.operators, [&](const Operator& op, int depth) {
    if (!folded.labels.contains(&op)) return Walk::kEnter;
    order.push_back(&(places_[&op] = {static_cast<int>(order.size())}));
    costs.push_back(kNodeCost + kBoxCost * depth);
    return Walk::kEnter;
  });
  std::vector<std::vector<int>> earlier_ends(order.size());
  for (const Folded::Edge& edge : folded.edges) {
    if (edge.from != nullptr && edge.to != nullptr) {
      const int from = number_of(edge.from), to = number_of(edge.to);
      earlier_ends[std::max(from, to)].push_back(std::min(from, to));
    } else if (edge.from != edge.to) {
      costs[number_of(edge.from != nullptr ? edge.from : edge.to)] += kNodeCost;
    }
  }
  const auto fill_pages = [&](int budget) {
    count_ = 1;
    for (int number = 0, first = 0, spent = 0; number < std::ssize(order); ++number) {
      spent += costs[number];
      for (const int end : earlier_ends[number]) spent += end < first ? kNodeCost : number - end;
      if (spent > budget && number > first) {
        ++count_;
        first = number;
        spent = costs[number];
      }
      order[number]->page = count_ - 1;
    }
  };
  fill_pages(kWholeCost);
  if (count_ > 1) fill_pages(kPageCost);
  note_last_pages(net);
}

int Pages::note_last_pages(const Net& net) {
  int last = 0;
  for (const Operator& op : net.operators) {
    const auto found = places_.find(&op);
    if (found == places_.end()) continue;
    last = found->second.page;
    for (const Argument& argument : op.arguments) {
      if (const Net* subnet = argument.net()) last = std::max(last, note_last_pages(*subnet));
    }
    found->second.last_page = last;
  }
  return last;
}

bool Pages::reaches(const Operator* op, int page) const {
  const auto found = places_.find(op);
  return found != places_.end() && found->second.page <= page && page <= found->second.last_page;
}

}  // namespace backflow
