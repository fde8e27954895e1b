#include "exec/profile.h"

#include "controlflow/faults.h"
#include "controlflow/row_loop.h"
#include "exec/plan.h"
#include "ops/primitives.h"
#include "ops/regions.h"
#include "passes/fused.h"

namespace backflow {
namespace {

thread_local Profile* current_profile = nullptr;

std::string family_name(const Step& step) {
  const Node& node = *step.node;
  std::string text(node.primitive->name);
  if (node.is(kFusedChain)) {
    text.clear();
    for (const Node* member : node.regions[0]->nodes)
      text.append(text.empty() ? "" : "+").append(member->primitive->name);
  }
  if (step.kind == Step::Kind::kReference) text += " (plain)";
  if (step.kind == Step::Kind::kDynamic) text += " (dynamic)";
  return text;
}

std::string kernel_name(const Plan& plan, const Step& step) {
  const Node& node = *step.node;
  if (node.outputs.empty() || !why_row_by_row(node).empty() || !plan.types()[node.output()].is_tensor())
    return family_name(step);
  return family_name(step) + " " + to_string(plan.types()[node.output()]);
}

double operations_in(const Node& node, const Types& types) {
  if (node.primitive->operations == nullptr || !types.is_static(node)) return 0;
  std::vector<const Type*> inputs;
  std::vector<Type> outputs;
  for (const Value input : node.inputs) inputs.push_back(&types[input]);
  for (const Value output : node.outputs) outputs.push_back(types[output]);
  return node.primitive->operations(Inference(node.args(), inputs, outputs));
}

// A step that does the work of a few nodes at once does their operations.
double operations_in(const Plan& plan, const Step& step) {
  if (step.kind != Step::Kind::kKernel && step.kind != Step::Kind::kReference) return 0;
  double total = operations_in(*step.node, plan.types());
  for (const Block* region : step.node->regions)
    for_each_node(*region, [&](const Node& member) { total += operations_in(member, plan.types()); });
  return total;
}

// "machine code: 2 loops, 51 nodes"
std::string island_name(const small::Island& island) {
  int loops = 0, nodes = 0;
  const auto count = [&](const Node& node) {
    loops += node.is(kLoop) ? 1 : 0;
    nodes += node.regions.empty() && !node.is(kConstant) ? 1 : 0;
  };
  for (const Node* node : island.nodes) {
    count(*node);
    for (const Block* region : node->regions) for_each_node(*region, count);
  }
  const auto counted = [](int number, const char* what) {
    return fmt::format("{} {}{}", number, what, number == 1 ? "" : "s");
  };
  return fmt::format("{}{}: {}{}", island.machine_code != nullptr ? "machine code" : "bytecode",
                     island.lanes != nullptr ? " in lanes" : "", loops == 0 ? "" : counted(loops, "loop") + ", ",
                     counted(nodes, "node"));
}

// Why it runs the rows of a map one by one, if it does.
std::string row_loops_in(const Step& step, const small::Island* island) {
  std::string reasons;
  const auto note = [&](const Node& node) {
    const std::string_view why = why_row_by_row(node);
    if (reasons.find(why) == std::string::npos) reasons.append(reasons.empty() ? Profile::kRowByRow : "; ").append(why);
  };
  if (island == nullptr) note(*step.node);
  for (const Node* node : island == nullptr ? std::span<const Node* const>() : island->nodes) {
    note(*node);
    for (const Block* region : node->regions) for_each_node(*region, note);
  }
  return reasons;
}

Profile::Row row_for(const Plan& plan, const Step& step) {
  const small::Island* island = step.island < 0 ? nullptr : &plan.tier->islands[step.island];
  const Node* node = step.node;
  if (island != nullptr) {  // Its first loop speaks for it, if it has one.
    const auto loop = std::ranges::find(island->nodes, &kLoop, &Node::primitive);
    if (loop != island->nodes.end()) node = *loop;
  }
  const small::RowProgram* row = step.spread < 0 ? nullptr : plan.spread_maps[step.spread].row.get();
  const Operator* origin = node->origin;
  ProgramProfile::Row shown{
      .scope = node->scope->path(),
      .source = origin == nullptr ? "" : type_and_name(*origin),
      .kernel = row != nullptr
                    ? fmt::format("{}{}{}", island_name(row->island()), Profile::kRowByRow, kRowsAreSmall)
                    : (island != nullptr ? island_name(*island) : kernel_name(plan, step)) + row_loops_in(step, island),
      .is_backward = origin != nullptr && origin->is_gradient,
      .holds_steps =
          step.kind == Step::Kind::kIf || step.kind == Step::Kind::kLoop || (step.spread >= 0 && row == nullptr)};
  return {std::move(shown), island != nullptr || row != nullptr ? "scalar code" : family_name(step),
          operations_in(plan, step)};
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
