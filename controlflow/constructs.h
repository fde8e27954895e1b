// The operators that hold subnets or scopes: what they are made of.
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "ops/lowering.h"

namespace backflow {

enum class Construct : uint8_t { kNone, kIf, kWhile, kDo, kCreateScope, kHasScope };

/// Their inputs, outputs and arguments. They have no lowering.
OperatorTable construct_types();

Construct construct_of(const Operator& op);
/// Throws unless the construct has the inputs, outputs and arguments that it takes. Does not look into subnets.
void check_construct(const Operator& op, Construct construct);

/// The two subnets of an If (then, else) or a While (cond, loop). One may be null.
std::array<const Net*, 2> subnets_of(const Operator& op, Construct construct);
/// "then", "else", "cond_net" or "loop_net"
std::string_view subnet_role(Construct construct, size_t index);

/// Inside a Do, `inner` is another name for the blob `outer`.
struct DoBinding {
  std::string_view inner;
  std::string_view outer;
};
std::vector<DoBinding> bindings_of(const Operator& op);

/// Throws if subnets nest deeper than the limit, so that other walks may recurse.
void check_nesting(const Net& net);

/// Whether `test` holds for an operator of the net or of a subnet.
bool any_operator(const Net& net, bool (*test)(const Operator&));

/// Calls `visit` on every operator, in every subnet, parents first.
template <class AnyNet, class Visit>
void for_each_operator(AnyNet& net, const Visit& visit) {
  for (auto& op : net.operators) {
    visit(op);
    for (auto& argument : op.arguments) {
      if (auto* subnet = argument.net()) for_each_operator(*subnet, visit);
    }
  }
}

/// The value of the condition of an If or a While. Throws unless it is a single bool.
bool condition_value(const Blob& blob, std::string_view name);

}  // namespace backflow
