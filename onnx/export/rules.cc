#include "onnx/export/rules.h"

#include "ops/type_rules.h"

namespace backflow::onnx_export {
namespace {

constexpr RuleTable (*kTables[])(){
    elementwise_rules,  //
    function_rules,     //
    layout_rules,       //
    reduction_rules,    //
    layer_rules,        //
    resize_rules,       //
    window_rules,       //
    state_rules,        //
    recurrent_rules,    //
};

}  // namespace

Wire Translation::list(size_t i) const {
  if (const Tensor* known = value(i)) return build.integers(known->to_vector<int64_t>());
  return as_int64(rank(i) == 1 ? input(i) : as_vector(input(i)));
}

Wire Translation::single(size_t i) const {
  if (const Tensor* known = value(i)) return build.constant(known->reshaped({}));
  return rank(i) == 0 ? input(i) : as_scalar(input(i));
}

int Translation::axis(int rank, std::optional<int64_t> fallback) const {
  return checked_axis(args.integer("axis", fallback), rank);
}

Rule find_rule(const Primitive& primitive) {
  static const auto rules = [] {
    std::unordered_map<const Primitive*, Rule> all;
    for (const auto table : kTables) {
      for (const RuleRow& row : table()) all[&row.primitive] = row.rule;
    }
    return all;
  }();
  if (const auto found = rules.find(&primitive); found != rules.end()) return found->second;
  if (primitive.has(kPassesOn)) return [](Translation& node) { node.set(node.input(0)); };
  if (primitive.onnx.empty()) return nullptr;
  return [](Translation& node) { node.set(op(node.node.primitive->onnx, node.inputs())); };
}

}  // namespace backflow::onnx_export
