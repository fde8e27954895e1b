#include "onnx/export/refusals.h"

#include <algorithm>

#include "controlflow/faults.h"
#include "onnx/export/emitter.h"
#include "onnx/export/prepare.h"
#include "ops/regions.h"
#include "runtime/fail.h"

namespace backflow::onnx_export {
namespace {

// The head of a loop is written twice: before the loop, and at the end of its body.
constexpr int kMostNestedHeads = 8;

bool is_unknown(const Type& type) { return type.kind == Type::Kind::kAny; }

bool may_be_one_bool(const Type& type) {
  const auto may_be_one = [](int64_t dim) { return dim == 1 || dim == kUnknownDim; };
  return type.dtype == DType::kBool && std::ranges::all_of(type.shape, may_be_one);
}

int heads_around(const Block* block) {
  int count = 0;
  for (; block->owner != nullptr; block = block->owner->output()->block) {
    if (block->owner->is(kLoop) && block == &head_of(*block->owner)) ++count;
  }
  return count;
}

bool loses_type(const Node& node, const Types& types) {
  const auto has_no_type = [&](Value value) { return is_unknown(types[value]); };
  return std::ranges::none_of(node.inputs, has_no_type) && std::ranges::any_of(node.outputs, has_no_type);
}

// An output of an If, or a carry of a Loop, whose type is lost there.
Value first_unknown_merge(const Node& node, const Types& types) {
  for (const Value merged : node.is(kIf) ? node.outputs : head_of(node).arguments) {
    bool is_inherited = false;
    for_each_source(merged, [&](Value source) {
      // What comes round again from the body may be unknown only because the carry is.
      is_inherited |= is_unknown(types[source]) && (node.is(kIf) || source == node.inputs[merged->index]);
    });
    if (is_unknown(types[merged]) && !is_inherited) return merged;
  }
  return {};
}

std::string fault_of(const Node& node, const Types& types) {
  if (!node.regions.empty()) {
    if (node.is(kLoop) && heads_around(&head_of(node)) == kMostNestedHeads + 1) {
      return fmt::format("more than {} loops lie each in the cond_net of the last", kMostNestedHeads);
    }
    const Type& condition = types[node.is(kIf) ? node.inputs[0] : head_of(node).results[0]];
    if (is_tape(condition) || (condition.is_tensor() && !may_be_one_bool(condition))) {
      return fmt::format("its condition must be one bool, not {}", to_string(condition));
    }
    const Value merged = first_unknown_merge(node, types);
    if (!merged) return {};
    return fmt::format("{} is not known to have one element type and rank {}",
                       merged->name.empty() ? "a value" : quote(merged->name),
                       node.is(kIf) ? "in both branches" : "on every trip");
  }
  if (node.is(kRequireSet) && types[node.inputs[0]].kind == Type::Kind::kNothing) {
    return fmt::format("the blob {} is not set; if it is an input, give an example of it",
                       quote(node.args().text("blob")));
  }
  if (loses_type(node, types)) {
    const std::string error = type_error(node, types);
    return error.empty() ? "the rank of its result depends on sizes or values that export leaves free" : error;
  }
  const auto is_tensor = [&](Value value) { return types[value].is_tensor(); };
  if (can_emit(*node.primitive) || (node.primitive->decompose && !std::ranges::all_of(node.inputs, is_tensor)))
    return {};
  return fmt::format("ONNX has no standard form of {}", node.primitive->name);
}

}  // namespace

std::string type_error(const Node& node, const Types& types) {
  const Error* refusal = node.regions.empty() && loses_type(node, types) ? types.refusal(node) : nullptr;
  return refusal == nullptr ? "" : refusal->what();
}

void Refusals::add(const Node& node, std::string_view reason) {
  std::string line = node.origin == nullptr ? "an output" : label(*node.origin);
  if (node.origin != nullptr && node.origin->line > 0) line += fmt::format(" (line {})", node.origin->line);
  line.append(": ").append(reason);
  if (std::ranges::find(lines_, line) == lines_.end()) lines_.push_back(std::move(line));
}

void Refusals::inspect(const Graph& graph, const Types& types) {
  for_each_node(graph.top(), [&](const Node& node) {
    if (const std::string fault = fault_of(node, types); !fault.empty()) add(node, fault);
  });
}

void Refusals::throw_if_any() const {
  if (lines_.empty()) return;
  std::string list;
  for (const std::string& line : lines_) list.append("\n  ").append(line);
  fail("the net cannot be exported to ONNX:{}", list);
}

}  // namespace backflow::onnx_export
