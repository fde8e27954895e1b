// Walking a net and its subnets. These recurse on the nesting, so check_nesting() comes first for a net from outside.
#pragma once

#include <backflow/net.h>

#include <utility>
#include <vector>

namespace backflow {

enum class Walk : uint8_t { kEnter, kSkip, kStop };

/// Calls `visit(op, depth)` on each operator in order, and then on those of its subnets unless it says otherwise.
/// Returns whether it stopped.
template <class Operators, class Visit>
bool walk(Operators&& operators, const Visit& visit, int depth = 0) {
  for (auto& op : operators) {
    const Walk next = visit(op, depth);
    if (next == Walk::kStop) return true;
    if (next == Walk::kSkip) continue;
    for (auto& argument : op.arguments) {
      auto* subnet = argument.net();
      if (subnet != nullptr && walk(subnet->operators, visit, depth + 1)) return true;
    }
  }
  return false;
}

template <class AnyNet, class Visit>
void for_each_operator(AnyNet& net, const Visit& visit) {
  walk(net.operators, [&](auto& op, int /*depth*/) {
    visit(op);
    return Walk::kEnter;
  });
}

template <class Test>
bool any_operator(const Net& net, const Test& test) {
  return walk(net.operators, [&](const Operator& op, int /*depth*/) { return test(op) ? Walk::kStop : Walk::kEnter; });
}

/// The net itself, and then each subnet. `visit` may change a net's operators before the walk comes to them.
template <class AnyNet, class Visit>
void for_each_net(AnyNet& net, const Visit& visit) {
  visit(net);
  for_each_operator(net, [&](auto& op) {
    for (auto& argument : op.arguments) {
      if (auto* subnet = argument.net()) visit(*subnet);
    }
  });
}

/// `replace(op, operators)` appends what is to stand in the place of each operator, which it may move from.
template <class Replace>
void replace_operators(Net& net, const Replace& replace) {
  for_each_net(net, [&](Net& one) {
    std::vector<Operator> old = std::exchange(one.operators, {});
    one.operators.reserve(old.size());
    for (Operator& op : old) replace(op, one.operators);
  });
}

template <class Test>
void erase_operators(Net& net, const Test& test) {
  for_each_net(net, [&](Net& one) { std::erase_if(one.operators, test); });
}

/// Calls `visit` on the name of each blob that a net or a subnet reads, writes or declares.
template <class AnyNet, class Visit>
void for_each_blob(AnyNet& net, const Visit& visit) {
  const auto visit_lists = [&](auto& owner) {
    for (auto& name : owner.inputs) visit(name);
    for (auto& name : owner.outputs) visit(name);
  };
  for_each_net(net, [&](auto& one) {
    visit_lists(one);
    for (auto& op : one.operators) visit_lists(op);
  });
}

}  // namespace backflow
