#include "onnx/import/linear_attention.h"

#include "ops/choice.h"

namespace backflow::onnx {
namespace {

using Proto = pb::AttributeProto;

enum Input : uint8_t { kPast = 3, kDecay, kBeta };

pb::NodeProto& add(Nodes& nodes, const char* type, const Names& inputs, const Names& outputs) {
  pb::NodeProto& node = *nodes.Add();
  node.set_op_type(type);
  for (const std::string& input : inputs) node.add_input(input);
  for (const std::string& output : outputs) node.add_output(output);
  return node;
}

Proto& set(pb::NodeProto& node, const char* name, Proto::AttributeType type) {
  Proto& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

void set_list(pb::NodeProto& node, const char* name, const std::vector<int64_t>& numbers) {
  set(node, name, Proto::INTS).mutable_ints()->Add(numbers.begin(), numbers.end());
}

std::string list(Nodes& nodes, const std::string& name, const std::vector<int64_t>& numbers) {
  set_list(add(nodes, "Constant", {}, {name}), "value_ints", numbers);
  return name;
}

void number_like_query(Nodes& nodes, const std::string& name, double value) {
  set(add(nodes, "Constant", {}, {name + " float"}), "value_float", Proto::FLOAT).set_f(static_cast<float>(value));
  add(nodes, "CastLike", {name + " float", "query"}, {name});
}

Arguments arguments_of(const Call& call) {
  Arguments arguments;
  for (const auto& [name, attribute] : call.attributes) {
    if (name == "update_rule") {
      arguments.emplace_back(std::string(name), attribute.proto->s());
    } else if (name == "scale") {
      arguments.emplace_back(std::string(name), attribute.proto->f());
    } else if (name == "q_num_heads" || name == "kv_num_heads") {
      arguments.emplace_back(std::string(name), attribute.proto->i());
    } else if (name != "chunk_size") {  // A hint, which changes no result.
      fail("it has no attribute {}", quote(name));
    }
  }
  return arguments;
}

// The state is [batch, heads, key size, value size]. Queries, keys and values are rows.
pb::GraphProto step(bool gated, bool delta) {
  pb::GraphProto body;
  Nodes& nodes = *body.mutable_node();
  for (const char* input : {"state", "q", "k", "v"}) body.add_input()->set_name(input);
  std::string state = "state";
  if (gated) {
    body.add_input()->set_name("log gate");
    add(nodes, "Exp", {"log gate"}, {"gate"});
    add(nodes, "Mul", {"state", "gate"}, {state = "decayed"});
  }
  if (delta) {
    body.add_input()->set_name("rate");
    add(nodes, "MatMul", {"k", state}, {"recalled"});
    add(nodes, "Sub", {"v", "recalled"}, {"error"});
    add(nodes, "Mul", {"rate", "error"}, {"correction"});
  }
  set_list(add(nodes, "Transpose", {"k"}, {"column"}), "perm", {0, 1, 3, 2});
  add(nodes, "Mul", {"column", delta ? "correction" : "v"}, {"written"});
  add(nodes, "Add", {state, "written"}, {"next"});
  add(nodes, "MatMul", {"q", "next"}, {"read"});
  for (const char* output : {"next", "read"}) body.add_output()->set_name(output);
  return body;
}

}  // namespace

pb::FunctionProto linear_attention(const Call& call) {
  const Arguments arguments = arguments_of(call);
  const Args args(arguments);
  const std::string_view rule = chosen(args, "update_rule", {"gated_delta", "gated", "delta", "linear"});
  const bool gated = rule.starts_with("gated");
  const bool delta = rule.ends_with("delta");
  const auto has = [&](size_t i) { return i < call.inputs.size() && !call.inputs[i].empty(); };
  if (!has(0) || !has(1) || !has(2)) fail("it needs a query, a key and a value");
  if (has(kDecay) != gated || has(kBeta) != delta) {
    fail("the rule {} takes {} decay and {} beta", quote(rule), gated ? "a" : "no", delta ? "a" : "no");
  }
  const int64_t heads = args.integer("kv_num_heads");
  const int64_t readers = args.integer("q_num_heads");
  if (heads < 1 || readers < 1 || readers % heads != 0) fail("q_num_heads must be a positive multiple of kv_num_heads");

  pb::FunctionProto function;
  function.set_name(std::string(kLinearAttention));
  function.add_opset_import()->set_version(kNewestOpset);
  for (const char* input : {"query", "key", "value", "past", "decay", "beta"}) function.add_input(input);
  for (const char* output : {"output", "present"}) function.add_output(output);
  Nodes& nodes = *function.mutable_node();

  Names inputs{has(kPast) ? "past" : "zeros"};
  const auto by_heads = [&](const std::string& name, const std::vector<int64_t>& dims) {
    add(nodes, "Reshape", {name, list(nodes, name + " dims", dims)}, {inputs.emplace_back(name + " heads")});
  };
  by_heads("query", {0, 0, heads, readers / heads, -1});
  by_heads("key", {0, 0, heads, 1, -1});
  by_heads("value", {0, 0, heads, 1, -1});
  if (gated) by_heads("decay", {0, 0, heads, -1, 1});
  if (delta) by_heads("beta", {0, 0, -1, 1, 1});
  set(add(nodes, "Shape", {"key heads"}, {"key size"}), "start", Proto::INT).set_i(-1);
  if (!has(kPast)) {
    set(add(nodes, "Shape", {"query"}, {"batch"}), "end", Proto::INT).set_i(1);
    set(add(nodes, "Shape", {"value heads"}, {"value size"}), "start", Proto::INT).set_i(-1);
    const Names dims{"batch", list(nodes, "heads", {heads}), "key size", "value size"};
    set(add(nodes, "Concat", dims, {"state dims"}), "axis", Proto::INT).set_i(0);
    number_like_query(nodes, "zero", 0);
    add(nodes, "Expand", {"zero", "state dims"}, {"zeros"});
  }

  pb::NodeProto& scan = add(nodes, "Scan", inputs, {"present", "reads"});
  *set(scan, "body", Proto::GRAPH).mutable_g() = step(gated, delta);
  set(scan, "num_scan_inputs", Proto::INT).set_i(std::ssize(inputs) - 1);
  set_list(scan, "scan_input_axes", std::vector<int64_t>(inputs.size() - 1, 1));
  set_list(scan, "scan_output_axes", {1});

  if (const double scale = args.real("scale", 0); scale != 0) {
    number_like_query(nodes, "scale", scale);
  } else {
    add(nodes, "CastLike", {"key size", "query"}, {"size"});
    add(nodes, "Sqrt", {"size"}, {"root"});
    add(nodes, "Reciprocal", {"root"}, {"scale"});
  }
  add(nodes, "Reshape", {"reads", list(nodes, "output dims", {0, 0, -1})}, {"joined"});
  add(nodes, "Mul", {"joined", "scale"}, {"output"});
  return function;
}

}  // namespace backflow::onnx
