#include "controlflow/lone_operator.h"

#include "ops/registry.h"

namespace backflow {

LoneOperator::LoneOperator(const Operator& op)
    : reads(op.inputs.begin(), op.inputs.end()), writes(op.outputs.begin(), op.outputs.end()) {
  const OperatorType& type = checked_type(op);
  if (is_random(type, op)) {
    reads.push_back(kRandomState);
    writes.push_back(kRandomState);
  }
  Block& block = graph.top();
  for (const std::string_view name : reads) graph.add_argument(block)->name = name;
  block.results.resize(writes.size());
  lower(graph, type, op, ValueList(block.arguments), block.results);
}

}  // namespace backflow
