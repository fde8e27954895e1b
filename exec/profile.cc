#include "exec/profile.h"

#include "controlflow/faults.h"
#include "exec/plan.h"
#include "passes/fused.h"

namespace backflow {
namespace {

thread_local Profile* current_profile = nullptr;

std::string kernel_name(const Plan& plan, const Step& step) {
  const Node& node = *step.node;
  std::string text(node.primitive->name);
  if (node.is(kFusedChain)) {
    text.clear();
    for (const Node* member : node.regions[0]->nodes)
      text.append(text.empty() ? "" : "+").append(member->primitive->name);
  }
  if (step.kind == Step::Kind::kReference) text += " (plain)";
  if (step.kind == Step::Kind::kDynamic) text += " (dynamic)";
  if (node.outputs.empty() || !plan.type_of(node.output()).is_tensor()) return text;
  return text + " " + to_string(plan.type_of(node.output()));
}

Profile::Row row_for(const Plan& plan, const Step& step) {
  const Operator* origin = step.node->origin;
  return {.scope = step.node->scope->path(),
          .source = origin == nullptr ? "" : type_and_name(*origin),
          .kernel = kernel_name(plan, step),
          .is_backward = origin != nullptr && origin->is_gradient,
          .holds_steps = step.kind == Step::Kind::kIf || step.kind == Step::Kind::kLoop};
}

}  // namespace

Profile::Profile() : previous_(std::exchange(current_profile, this)) {}
Profile::~Profile() { current_profile = previous_; }

Profile* Profile::current() { return current_profile; }

void Profile::add(const std::shared_ptr<const Plan>& plan, const Step& step, Clock::time_point start) {
  using Seconds = std::chrono::duration<double>;
  const double seconds = Seconds(Clock::now() - start).count();
  const auto [entry, is_new] = row_of_.try_emplace(&step, rows_.size(), plan);
  if (is_new) rows_.push_back(row_for(*plan, step));
  const size_t row = entry->second.first;
  ++rows_[row].calls;
  rows_[row].seconds += seconds;
  if (events_.size() < kMostEvents) events_.push_back({row, Seconds(start - start_).count(), seconds});
}

}  // namespace backflow
