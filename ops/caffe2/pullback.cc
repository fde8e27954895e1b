#include "ops/caffe2/pullback.h"

#include <unordered_map>

#include "ops/caffe2/tables.h"
#include "ops/primitives.h"
#include "ops/registry.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

// The backward sweep over nodes that have no regions. It has an entry for each value that depends on a source.
class Sweep {
 public:
  Sweep(std::span<Node* const> nodes, ValueList sources) : nodes_(nodes.begin(), nodes.end()) {
    for (const Value source : sources) terms_[source->id];
    for (const Node* node : nodes_) {
      if (std::ranges::count(wanted_inputs(*node), 1) == 0) continue;
      for (const Value output : node->outputs) terms_[output->id];
    }
  }

  void add(Value of, Value gradient) {
    if (const auto found = terms_.find(of->id); found != terms_.end()) found->second.push_back(gradient);
  }

  void run() {
    for (; !nodes_.empty(); nodes_.pop_back()) pull(*nodes_.back());
  }

  // Null if there is none.
  Value total(Value of) const {
    const auto found = terms_.find(of->id);
    if (found == terms_.end() || found->second.empty()) return {};
    return found->second.size() == 1 ? found->second[0] : emit(kSum, found->second);
  }

 private:
  std::vector<uint8_t> wanted_inputs(const Node& node) const {
    std::vector<uint8_t> wanted(node.inputs.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      wanted[i] = node.primitive->differentiates(i) && terms_.contains(node.inputs[i]->id) ? 1 : 0;
    }
    return wanted;
  }

  void pull(const Node& node) {
    std::vector<Value> gradients;
    for (const Value output : node.outputs) gradients.push_back(total(output));
    if (std::ranges::count(gradients, Value()) == std::ssize(gradients)) return;
    const std::vector<uint8_t> wanted = wanted_inputs(node);
    std::vector<Value> contributions(wanted.size());
    Backward back(node, gradients, wanted, contributions);
    node.primitive->gradient(back);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i] != 0 && contributions[i]) add(node.inputs[i], contributions[i]);
    }
  }

  std::vector<Node*> nodes_;
  std::unordered_map<int, std::vector<Value>> terms_;
};

}  // namespace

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
  // One blob may be two inputs, and each needs a gradient of its own.
  std::vector<Value> inputs;
  for (size_t i = 0; i < slot('G') && values_[i]; ++i) inputs.push_back(emit(kIdentity, {values_[i]}));
  std::vector<Value> sources;
  for (const char role : wanted) {
    if (slot(role) >= inputs.size()) fail("with these inputs it cannot have {} outputs", op.output_count());
    sources.push_back(inputs[slot(role)]);
  }

  const OperatorType& type = forward_type(forward);
  const std::pmr::vector<Node*>& nodes = op.graph.current_block().nodes;
  const size_t first = nodes.size();
  std::vector<Value> outputs(std::max(type.outputs.least, (*this)['H'] ? 2 : 1));
  lower(op.graph, type, op.op, inputs, outputs);

  Sweep sweep({nodes.data() + first, nodes.size() - first}, sources);
  for (size_t i = 0; i < std::min<size_t>(outputs.size(), 2); ++i) {
    // Caffe2 asks only for the right number of elements.
    if (const Value g = values_[slot('G') + i]) sweep.add(outputs[i], reshape(g, shape_of(outputs[i])));
  }
  sweep.run();
  for (Value& source : sources) {
    const Value total = sweep.total(source);
    source = total ? total : broadcast(scalar_like(source, 0), shape_of(source));
  }
  return sources;
}

void Pullback::give(std::string_view order) {
  if (op.output_count() > order.size()) fail("with these arguments it cannot have {} outputs", op.output_count());
  const std::vector<Value> results = gradients(order.substr(0, op.output_count()));
  for (size_t i = 0; i < results.size(); ++i) op.set(results[i], i);
}

}  // namespace backflow::caffe2
