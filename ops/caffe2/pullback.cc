#include "ops/caffe2/pullback.h"

#include <algorithm>

#include "ops/caffe2/tables.h"
#include "ops/primitives.h"
#include "ops/registry.h"
#include "ops/reverse/pull_back.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {

const OperatorType& forward_type(std::string_view name) {
  for (const auto table : kTables) {
    if (table == gradient_operators) continue;
    for (const OperatorType& type : table()) {
      if (type.name == name) return type;
    }
  }
  fail("there is no operator of the type {}", quote(name));
}

Pullback::Pullback(Lowering& lowering, std::string_view forward_name, std::string_view roles)
    : op(lowering), forward(forward_name) {
  while (std::min(roles.find(' '), roles.size()) != op.input_count()) {
    if (roles.find(' ') == std::string_view::npos) fail("it cannot take {} inputs", op.input_count());
    roles.remove_prefix(roles.find(' ') + 1);
  }
  for (size_t i = 0; i < op.input_count(); ++i) (*this)[roles[i]] = op.input(i);
}

std::vector<Value> Pullback::gradients(std::string_view wanted) {
  std::vector<Value> inputs(values_.begin(), std::find(values_.begin(), values_.begin() + slot('G'), Value()));
  const size_t count = inputs.size();
  std::vector<int64_t> places;
  for (const char role : wanted) {
    if (slot(role) >= count) fail("with these inputs it cannot have {} outputs", op.output_count());
    places.push_back(static_cast<int64_t>(slot(role)));
  }
  for (const char role : {'G', 'H'}) {
    if ((*this)[role]) inputs.push_back((*this)[role]);
  }

  std::vector<Value> gradients = pull_back(inputs, places, [&](ValueList own) {
    const OperatorType& type = forward_type(forward);
    SeededOutputs seeded{std::vector<Value>(std::max(type.outputs.least, (*this)['H'] ? 2 : 1))};
    lower(own[0].graph(), type, op.op, own.first(count), seeded.outputs);
    seeded.seeds.resize(seeded.outputs.size());
    for (size_t i = 0, next = count; i < std::min<size_t>(seeded.outputs.size(), 2); ++i) {
      // Caffe2 asks only for the right number of elements.
      if (values_[slot('G') + i]) seeded.seeds[i] = reshape(own[next++], shape_of(seeded.outputs[i]));
    }
    return seeded;
  });
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i]) gradients[i] = broadcast(scalar_like(inputs[places[i]], 0), shape_of(inputs[places[i]]));
  }
  return gradients;
}

void Pullback::give(std::string_view order) {
  if (op.output_count() > order.size()) fail("with these arguments it cannot have {} outputs", op.output_count());
  const std::vector<Value> results = gradients(order.substr(0, op.output_count()));
  for (size_t i = 0; i < results.size(); ++i) op.set(results[i], i);
}

}  // namespace backflow::caffe2
