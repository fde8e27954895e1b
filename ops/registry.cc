#include "ops/registry.h"

#include <algorithm>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "ops/bags.h"
#include "ops/caffe2/tables.h"
#include "ops/channels.h"
#include "ops/custom.h"
#include "ops/fitting.h"
#include "ops/functions.h"
#include "ops/layer_norm.h"
#include "ops/linalg/factors.h"
#include "ops/microsoft/tables.h"
#include "ops/normalization.h"
#include "ops/onnx/tables.h"
#include "ops/placing.h"
#include "ops/primitives.h"
#include "ops/recurrent.h"
#include "ops/resize.h"
#include "ops/retired_flags.h"
#include "ops/searching.h"
#include "ops/sequences.h"
#include "ops/softmax_loss.h"
#include "ops/sparse_updates.h"
#include "ops/special.h"
#include "ops/spectral/spectral.h"
#include "ops/suppression.h"
#include "ops/transforms.h"
#include "ops/window.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// Explicit lists, because a static library drops objects that only register themselves.
constexpr std::array kPrimitiveTables{
    unary_primitives,         logic_primitives,      shape_primitives,         slicing_primitives,
    reduction_primitives,     indexing_primitives,   matrix_primitives,        softmax_primitives,
    random_primitives,        adjoint_primitives,    update_primitives,        fitting_primitives,
    bag_primitives,           searching_primitives,  softmax_loss_primitives,  convolution_primitives,
    pooling_primitives,       channel_primitives,    normalization_primitives, sparse_update_primitives,
    function_primitives,      placing_primitives,    transform_primitives,     sequence_primitives,
    recurrent_primitives,     packing_primitives,    layer_norm_primitives,    resize_primitives,
    suppression_primitives,   activation_primitives, arithmetic_primitives,    exponential_primitives,
    trigonometric_primitives, special_primitives,    factor_primitives,        spectral_primitives,
};

using Domain = std::unordered_map<std::string_view, OperatorType>;

OperatorType type_of(const Primitive& primitive) {
  return {.name = primitive.name,
          .doc = primitive.doc,
          .inputs = primitive.inputs,
          .outputs = primitive.outputs,
          .arguments = primitive.arguments,
          .primitive = &primitive,
          .retired = retired_flag_of(primitive)};
}

// The one domain that grows. Its entries never move, so only finding one needs the lock.
Domain& custom_domain() {
  static Domain domain;
  return domain;
}

std::shared_mutex& custom_mutex() {
  static std::shared_mutex mutex;
  return mutex;
}

std::shared_lock<std::shared_mutex> lock_for(std::string_view domain) {
  return domain == kCustomDomain ? std::shared_lock(custom_mutex()) : std::shared_lock<std::shared_mutex>();
}

Domain primitive_domain() {
  Domain domain;
  for (const auto table : kPrimitiveTables) {
    for (const Primitive* primitive : table()) domain[primitive->name] = type_of(*primitive);
  }
  return domain;
}

Domain lowered_domain(std::span<OperatorTable (*const)()> tables) {
  Domain domain;
  for (const auto table : tables) {
    for (const OperatorType& type : table()) domain[type.name] = type;
  }
  return domain;
}

const Domain& find_domain(std::string_view name) {
  static const Domain primitives = primitive_domain();
  static const Domain caffe2 = lowered_domain(caffe2::kTables);
  static const Domain onnx = lowered_domain(onnx::kTables);
  static const Domain microsoft = lowered_domain(microsoft::kTables);
  if (name.empty()) return caffe2;
  if (name == kPrimitiveDomain) return primitives;
  if (name == kOnnxDomain) return onnx;
  if (name == kMicrosoftDomain) return microsoft;
  if (name == kCustomDomain) return custom_domain();
  fail("the domain {} is not known", quote(name));
}

const OperatorType* find_type(std::string_view domain, std::string_view name) {
  const auto lock = lock_for(domain);
  const Domain& types = find_domain(domain);
  const auto found = types.find(name);
  return found == types.end() ? nullptr : &found->second;
}

bool lists(std::string_view words, std::string_view word) {
  for (size_t start = 0; start < words.size();) {
    const size_t end = std::min(words.find(' ', start), words.size());
    if (words.substr(start, end - start) == word) return true;
    start = end + 1;
  }
  return false;
}

std::vector<std::string> split(std::string_view words) {
  std::vector<std::string> list(1);
  for (const char c : words) {
    if (c == ' ') {
      list.emplace_back();
    } else {
      list.back() += c;
    }
  }
  return list;
}

void check_count(Arity arity, size_t count, std::string_view noun) {
  if (arity.allows(count)) return;
  const std::string range = to_string(arity);
  fail("it takes {} {}{}, but has {}", range, noun, range == "1" || range == "at least 1" ? "" : "s", count);
}

// Arguments that any operator of the domain may have.
std::string_view common_arguments(const Operator& op) {
  if (op.domain.empty()) return caffe2::kHarmlessArguments;
  static const std::string of_onnx = fmt::format("{} consumed_inputs", kOmittedInputs);  // A hint, before opset 6.
  return is_of_onnx(op.domain) ? std::string_view(of_onnx) : "";
}

std::span<const int64_t> omitted_inputs(const Operator& op) {
  return is_of_onnx(op.domain) ? Args(op.arguments).integers(kOmittedInputs) : std::span<const int64_t>();
}

void check_inputs(const Operator& op, Arity arity) {
  const std::span<const int64_t> omitted = omitted_inputs(op);
  const size_t count = op.inputs.size() + omitted.size();
  check_count(arity, count, "input");
  int64_t previous = -1;
  for (const int64_t place : omitted) {
    if (place <= previous || place >= static_cast<int64_t>(count) || place < arity.least || arity.most == kMany) {
      fail("its input {} cannot be left out", place);
    }
    previous = place;
  }
}

}  // namespace

std::vector<const OperatorType*> operator_types(std::string_view domain) {
  std::vector<const OperatorType*> types;
  const auto lock = lock_for(domain);
  for (const auto& [name, type] : find_domain(domain)) types.push_back(&type);
  std::sort(types.begin(), types.end(), [](const OperatorType* a, const OperatorType* b) { return a->name < b->name; });
  return types;
}

bool add_custom_type(const OperatorType& type) {
  const std::lock_guard lock(custom_mutex());
  return custom_domain().emplace(type.name, type).second;
}

void add_custom_primitive(const Primitive& primitive) { add_custom_type(type_of(primitive)); }

std::string to_string(Arity arity) {
  if (arity.least == arity.most) return std::to_string(arity.least);
  return arity.most == kMany ? fmt::format("at least {}", arity.least)
                             : fmt::format("{} to {}", arity.least, arity.most);
}

void check_against(const Operator& op, const OperatorType& type) {
  check_inputs(op, type.inputs);
  check_count(type.outputs, op.outputs.size(), "output");
  const std::string_view known = type.arguments;
  for (const Argument& argument : op.arguments) {
    const bool is_retired = type.retired != nullptr && argument.name == type.retired->name;
    if (!is_retired && !lists(known, argument.name) && !lists(common_arguments(op), argument.name)) {
      const std::string hint = did_you_mean(argument.name, split(known));
      fail("it has no argument {}.{}", quote(argument.name),
           !hint.empty() ? hint : fmt::format(" It takes: {}.", known.empty() ? "none" : known));
    }
    // Caffe2's builder repeats some arguments, with the same value.
    const Argument* first = Args(op.arguments).find(argument.name);
    if (first != &argument && !same_arguments({*first}, {argument})) {
      fail("the argument {} is given twice", quote(argument.name));
    }
  }
}

const OperatorType& checked_type(const Operator& op) {
  const OperatorType* found = find_type(op.domain, op.type);
  // A backward pass writes every primitive in the one domain, also those that a custom rule made.
  if (found == nullptr && op.domain == kPrimitiveDomain) found = find_type(kCustomDomain, op.type);
  if (found == nullptr) {
    if (find_type(kCustomDomain, op.type) != nullptr) fail("an operator of your own needs `domain: \"custom\"`");
    for (const std::string_view domain : {std::string_view(), kOnnxDomain, kMicrosoftDomain, kPrimitiveDomain}) {
      if (find_type(domain, op.type) == nullptr) continue;
      fail("there is no operator of the type {} in this domain, but there is one with `domain: {}`", quote(op.type),
           quote(domain));
    }
    std::vector<std::string> names{"If", "While", "Do"};
    for (const OperatorType* type : operator_types(op.domain)) names.emplace_back(type->name);
    fail("there is no operator of the type {}.{}", quote(op.type), did_you_mean(op.type, names));
  }
  check_against(op, *found);
  return *found;
}

bool is_random(const OperatorType& type, const Operator& op) {
  if (type.is_random == nullptr || !type.is_random(op.arguments)) return false;
  // In ONNX it is a last, optional input that switches draws on, as with Dropout.
  return op.domain != kOnnxDomain || op.inputs.size() + omitted_inputs(op).size() == size_t(type.inputs.most);
}

void lower(Graph& graph, const OperatorType& type, const Operator& op, ValueList inputs, std::span<Value> outputs) {
  const int first_new = graph.value_count();
  Value key;
  if (is_random(type, op)) {
    key = outputs.back() = emit(kNextRandom, {inputs.back()});
    inputs = inputs.first(inputs.size() - 1);
    outputs = outputs.first(outputs.size() - 1);
  }
  if (type.retired != nullptr) {
    outputs[0] = type.retired->lower(inputs, op.arguments);
    return;
  }
  if (type.primitive != nullptr) {
    const bool is_itself = !op.domain.empty() && op.domain != kOnnxDomain;
    const Node& node = graph.add(*type.primitive, inputs, is_itself ? op.arguments : Arguments(), outputs.size());
    if (node.is(kConstant)) node.args().tensor("value");  // Plans read it even on a path that never runs.
    std::copy(node.outputs.begin(), node.outputs.end(), outputs.begin());
    return;
  }
  std::fill(outputs.begin(), outputs.end(), Value());
  std::vector<Value> with_gaps;
  if (const std::span<const int64_t> omitted = omitted_inputs(op); !omitted.empty()) {
    with_gaps.assign(inputs.begin(), inputs.end());
    for (const int64_t place : omitted) with_gaps.emplace(with_gaps.begin() + place);
    inputs = ValueList(with_gaps);
  }
  Lowering lowering(graph, op, inputs, key, outputs);
  type.lower(lowering);
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (!*output) fail("with these arguments it has no output {}", output - outputs.begin());
    if ((*output)->id >= first_new && std::find(outputs.begin(), output, *output) != output) {
      *output = emit(kIdentity, {*output});
    }
  }
}

}  // namespace backflow
