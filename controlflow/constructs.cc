#include "controlflow/constructs.h"

#include <algorithm>

#include "controlflow/faults.h"
#include "graph/args.h"
#include "ops/registry.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// In the order of Construct.
constexpr std::array<OperatorType, 5> kConstructs{{
    {"If", "Runs one subnet or the other, as the first input says.", {1, kMany}, {0, kMany}, "then_net else_net"},
    {"While",
     "Runs `cond_net`, and then `loop_net` and `cond_net` for as long as the first input is true.",
     {1, kMany},
     {0, kMany},
     "loop_net cond_net"},
    {"Do",
     "Runs `net` in a workspace of its own. The last input and output is a scope.",
     {1, kMany},
     {1, kMany},
     "net inner_blobs outer_blobs_idx copy_external_blobs reuse_workspace saved_fwd_blobs"},
    {"CreateScope", "Makes an empty scope for Do.", 0, 1},
    {"HasScope", "Whether a Do has left a workspace on the scope."},
}};

void check_subnet(const Operator& op, std::string_view name, bool required) {
  const Argument* argument = Args(op.arguments).find(name);
  if (argument == nullptr && required) fail("the argument {} is missing", quote(name));
  if (argument != nullptr && argument->net() == nullptr) fail("the argument {} must be a net", quote(name));
}

void check_nesting(const Net& net, int depth) {
  check_depth(depth);
  for (const Operator& op : net.operators) {
    for (const Argument& argument : op.arguments) {
      if (const Net* subnet = argument.net()) check_nesting(*subnet, depth + 1);
    }
  }
}

}  // namespace

Construct construct_of(const Operator& op) {
  if (!op.domain.empty()) return Construct::kNone;
  const std::string_view type = op.type;
  if (type == "If") return Construct::kIf;
  if (type == "While") return Construct::kWhile;
  if (type == "Do") return Construct::kDo;
  if (type == "CreateScope") return Construct::kCreateScope;
  return type == "HasScope" ? Construct::kHasScope : Construct::kNone;
}

OperatorTable construct_types() { return kConstructs; }

void check_construct(const Operator& op, Construct construct) {
  check_against(op, kConstructs[static_cast<size_t>(construct) - 1]);
  if (construct == Construct::kIf || construct == Construct::kWhile) {
    check_subnet(op, construct == Construct::kIf ? "then_net" : "loop_net", true);
    check_subnet(op, construct == Construct::kIf ? "else_net" : "cond_net", false);
  } else if (construct == Construct::kDo) {
    check_subnet(op, "net", true);
    if (op.inputs.back() != op.outputs.back()) fail("its last input and its last output must be the same scope");
  }
}

std::array<const Net*, 2> subnets_of(const Operator& op, Construct construct) {
  if (construct == Construct::kIf) return {op.subnet("then_net"), op.subnet("else_net")};
  return {op.subnet("cond_net"), op.subnet("loop_net")};
}

std::string_view subnet_role(Construct construct, size_t index) {
  if (construct == Construct::kIf) return index == 0 ? "then" : "else";
  return index == 0 ? "cond_net" : "loop_net";
}

std::vector<DoBinding> bindings_of(const Operator& op) {
  const Args args(op.arguments);
  const std::span<const std::string> inner = args.texts("inner_blobs");
  const std::span<const int64_t> places = args.integers("outer_blobs_idx");
  if (inner.size() != places.size()) fail("inner_blobs and outer_blobs_idx must be equally long");
  const int64_t inputs = std::ssize(op.inputs) - 1;
  const int64_t outputs = std::ssize(op.outputs) - 1;
  std::vector<DoBinding> bindings;
  bindings.reserve(inner.size());
  for (size_t i = 0; i < inner.size(); ++i) {
    const int64_t place = places[i];
    if (place < 0 || place >= inputs + outputs) {
      fail("outer_blobs_idx holds {}, but there are {} outer blobs", place, inputs + outputs);
    }
    bindings.push_back({inner[i], place < inputs ? op.inputs[place] : op.outputs[place - inputs]});
  }
  std::sort(bindings.begin(), bindings.end(), [](const DoBinding& a, const DoBinding& b) { return a.inner < b.inner; });
  const auto twice = std::adjacent_find(bindings.begin(), bindings.end(),
                                        [](const DoBinding& a, const DoBinding& b) { return a.inner == b.inner; });
  if (twice != bindings.end()) fail("inner_blobs lists {} twice", quote(twice->inner));
  return bindings;
}

void check_nesting(const Net& net) {
  in_file(net, [&] { check_nesting(net, 0); });
}

bool any_operator(const Net& net, bool (*test)(const Operator&)) {
  for (const Operator& op : net.operators) {
    if (test(op)) return true;
    for (const Argument& argument : op.arguments) {
      if (argument.net() != nullptr && any_operator(*argument.net(), test)) return true;
    }
  }
  return false;
}

bool condition_value(const Blob& blob, std::string_view name) {
  if (!blob.is_tensor() || blob.tensor().dtype() != DType::kBool || blob.tensor().size() != 1) {
    fail("the condition {} must be a bool with one element, but is {}", quote(name), describe(blob));
  }
  return *blob.tensor().data<bool>();
}

}  // namespace backflow
