#include "gradient/expand_recurrent.h"

#include <algorithm>

#include <backflow/gradient.h>

#include "controlflow/constructs.h"
#include "controlflow/faults.h"
#include "controlflow/recurrent_loop.h"
#include "controlflow/regions.h"
#include "ops/registry.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

bool is_recurrent_gradient(const Operator& op) {
  return op.type == kRecurrentGradient.name && op.domain == kPrimitiveDomain;
}

void add_alias(Net& net, const std::string& from, const std::string& to) {
  net.add(std::string(kAlias.name), {from}, {to}).domain = kPrimitiveDomain;
}

// A carry has one name: that of its loop's output.
std::string name_of(Value value) {
  if (value->node == nullptr && value->block->owner != nullptr) value = value->block->owner->outputs[value->index];
  return "v" + std::to_string(value->id);
}

std::vector<std::string> names_of(ValueList values) {
  std::vector<std::string> names(values.size());
  std::transform(values.begin(), values.end(), names.begin(), name_of);
  return names;
}

// It takes only such loops as write_as_loop() makes.
void write_block(const Block& block, Net& net) {
  for (const Node* node : block.nodes) {
    if (!node->is(kLoop)) {
      net.add(std::string(node->primitive->name), names_of(ValueList(node->inputs)), names_of(ValueList(node->outputs)),
              node->arguments)
          .domain = kPrimitiveDomain;
      continue;
    }
    const auto set_carries = [&](const Values& values, Net& to) {
      for (size_t i = 0; i < values.size(); ++i) add_alias(to, name_of(values[i]), name_of(node->outputs[i]));
    };
    set_carries(node->inputs, net);
    net.add_while(
        name_of(head_of(*node).results[0]), [&](Net& head) { write_block(head_of(*node), head); },
        [&](Net& body) {
          write_block(body_of(*node), body);
          set_carries(body_of(*node).results, body);
        });
  }
}

// Appends what takes the place of `op`, with `prefix` before the name of each blob of its own. That does not read the
// records, so all that the gradients depend on is in plain sight.
void expand(const Operator& op, const std::string& prefix, Net& to) {
  checked_type(op);
  const recurrent::Form form = recurrent::Form::of(op.arguments);
  const size_t count = op.inputs.size() - form.gradient_extras();
  const std::span<const int64_t> wanted = form.checked_wanted(op.arguments, count, op.outputs.size());

  Graph graph;
  std::vector<Value> inputs(op.inputs.size());
  for (Value& input : inputs) input = graph.add_argument(graph.top());
  const std::vector<Value> outputs = recurrent::write_as_loop(form, std::span(inputs).first(count));
  GradientOptions options;
  for (size_t i = 0; i < outputs.size(); ++i)
    options.losses.emplace_back(name_of(outputs[i]), name_of(inputs[count + 1 + i]));
  for (const int64_t input : wanted) options.wrt.push_back(name_of(inputs[input]));
  Net layer;
  write_block(graph.top(), layer);
  auto [net, gradients] = differentiate(std::move(layer), options);

  for_each_operator(net, [&](Operator& inner) {
    if (inner.type == kGradientOf.name) {  // What is absent must stay so.
      inner.type = kAlias.name;
      inner.inputs.pop_back();
    }
    for (std::vector<std::string>* names : {&inner.inputs, &inner.outputs}) {
      for (std::string& name : *names) name.insert(0, prefix);
    }
  });
  Net whole;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i != count) add_alias(whole, op.inputs[i], prefix + name_of(inputs[i]));
  }
  std::ranges::move(net.operators, std::back_inserter(whole.operators));
  for (size_t i = 0; i < gradients.size(); ++i) add_alias(whole, prefix + gradients[i].name, op.outputs[i]);
  for_each_operator(whole, [&](Operator& inner) {
    inner.name = op.name;
    inner.scope = op.scope;
    inner.line = op.line;
    inner.is_gradient = true;
  });
  std::ranges::move(whole.operators, std::back_inserter(to.operators));
}

// A stem with which no blob of the net starts.
std::string unused_stem(Net& net) {
  constexpr std::string_view kWord = "recurrent";
  size_t underscores = 0;
  const auto avoid = [&](const std::string& name) {
    const size_t run = name.find_first_not_of('_');
    if (run != std::string::npos && name.compare(run, kWord.size(), kWord) == 0)
      underscores = std::max(underscores, run);
  };
  std::ranges::for_each(net.inputs, avoid);
  for_each_operator(net, [&](const Operator& op) {
    std::ranges::for_each(op.inputs, avoid);
    std::ranges::for_each(op.outputs, avoid);
  });
  return std::string(underscores + 1, '_').append(kWord);
}

void expand_within(Net& net, const std::string& stem, int& expanded) {
  for (Operator& op : std::exchange(net.operators, {})) {
    if (is_recurrent_gradient(op)) {
      at_operator(op, [&] { expand(op, fmt::format("{}{}/", stem, expanded++), net); });
      continue;
    }
    for (Argument& argument : op.arguments) {
      if (argument.net() != nullptr) expand_within(*argument.net(), stem, expanded);
    }
    net.operators.push_back(std::move(op));
  }
}

}  // namespace

void expand_recurrent_gradients(Net& net) {
  if (!any_operator(net, is_recurrent_gradient)) return;
  int expanded = 0;
  in_file(net, [&] { expand_within(net, unused_stem(net), expanded); });
}

}  // namespace backflow
