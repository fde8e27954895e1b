#include <backflow/gradient.h>

#include "controlflow/constructs.h"
#include "controlflow/faults.h"
#include "controlflow/inline_do.h"
#include "gradient/expand_recurrent.h"
#include "gradient/naming.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

void require_mentioned(const Lifted& lifted, const std::string& name, std::string_view role) {
  if (lifted.mentions(name)) return;
  std::vector<std::string> known;
  known.reserve(lifted.mentioned_count);
  for (int i = 0; i < lifted.mentioned_count; ++i) known.emplace_back(lifted.names[i]);
  fail("the net has no blob {} {}.{}", quote(name), role, did_you_mean(name, known));
}

}  // namespace

Differentiated differentiate(Net net, const GradientOptions& options) {
  if (options.losses.empty()) fail("there is nothing to differentiate: name a loss");
  check_nesting(net);
  inline_do(net);
  expand_recurrent_gradients(net);

  NameTable distinct;
  std::vector<std::string> sources;
  for (const std::string& name : options.wrt) {
    if (distinct.intern(name) == std::ssize(sources)) sources.push_back(name);
  }
  std::vector<std::string> results;
  for (const Loss& loss : options.losses) {
    results.push_back(loss.blob);
    if (!loss.seed.empty()) results.push_back(loss.seed);
  }
  Lifted lifted(net, sources, results);
  const Block& top = lifted.graph.top();

  std::vector<Value> losses;
  std::vector<Value> seeds;
  auto result = top.results.begin();
  for (const Loss& loss : options.losses) {
    losses.push_back(*result++);
    seeds.push_back(loss.seed.empty() ? Value() : *result++);
  }
  const BackwardPass pass = in_file(net, [&] {
    for (const Loss& loss : options.losses) require_mentioned(lifted, loss.blob, "to serve as the loss");
    for (const std::string& name : sources) require_mentioned(lifted, name, "to differentiate by");
    return sweep_backward(lifted.graph, losses, seeds, ValueList(top.arguments).first(sources.size()));
  });
  const std::vector<std::string> names = append_backward(net, lifted, pass);

  Differentiated differentiated{std::move(net)};
  for (const std::string& name : options.wrt) differentiated.gradients.push_back({name, names[distinct.find(name)]});
  return differentiated;
}

}  // namespace backflow
