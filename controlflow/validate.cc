#include <backflow/program.h>

#include "controlflow/aliases.h"
#include "controlflow/constructs.h"
#include "controlflow/faults.h"
#include "controlflow/lone_operator.h"

namespace backflow {
namespace {

void validate_operators(const Net& net) {
  for (const Operator& op : net.operators) {
    const Construct construct = construct_of(op);
    if (construct == Construct::kNone) {
      at_operator(op, [&] { const LoneOperator lowered(op); });
      continue;
    }
    at_operator(op, [&] { check_construct(op, construct); });
    if (construct == Construct::kDo) {
      at_operator(op, [&] { bindings_of(op); });
      inside(op, "", [&] { validate_operators(*op.subnet("net")); });
    } else if (construct == Construct::kIf || construct == Construct::kWhile) {
      const auto subnets = subnets_of(op, construct);
      for (size_t i = 0; i < subnets.size(); ++i) {
        if (subnets[i] != nullptr) inside(op, subnet_role(construct, i), [&] { validate_operators(*subnets[i]); });
      }
    }
  }
  check_aliases(net);
}

}  // namespace

void validate(const Net& net) {
  check_nesting(net);
  in_file(net, [&] { validate_operators(net); });
}

}  // namespace backflow
