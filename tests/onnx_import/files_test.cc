// Reading ONNX files, saving what was read as a NetDef, and writing weights back.
#include <backflow/io.h>
#include <fmt/format.h>

#include <filesystem>

#include "controlflow/declared_types.h"
#include "onnx/import/write_back.h"
#include "runtime/file.h"
#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/limits.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

// The bytes of the floats 1 and 2, and of 2 and 4, escaped.
constexpr const char* kOneTwo = R"(\000\000\200\077\000\000\000\100)";
constexpr const char* kTwoFour = R"(\000\000\000\100\000\000\200\100)";
constexpr std::string_view kDataFile{"skip\000\000\200\077\000\000\000\100tail", 16};

Text pair_of(const char* bytes) { return fmt::format("data_type: 1 dims: 2 raw_data: '{}'", bytes); }
Text initializer(const Text& name, const Text& fields) { return "initializer { name: '" + name + "' " + fields + " }"; }

Text external(const Text& name, const Text& location, const Text& offset = "4", const Text& length = "8") {
  const auto entry = [](const char* key, const Text& value) {
    return value.empty() ? "" : fmt::format("external_data {{ key: '{}' value: '{}' }} ", key, value);
  };
  return initializer(name, "data_type: 1 dims: 2 data_location: 1 " + entry("location", location) +
                               entry("offset", offset) + entry("length", length));
}

Text typed_input(const Text& name, int type, const Text& shape) {
  return fmt::format("input {{ name: '{}' type {{ tensor_type {{ elem_type: {} {} }} }} }}", name, type, shape);
}

Tensor result(const Net& net, const TensorMap& inputs) { return compiled(net, inputs, {"y"}).at("y"); }

TEST(OnnxReading, TensorsInEveryEncoding) {
  const std::pair<Text, Tensor> cases[] = {
      {initializer("t", pair_of(kOneTwo)), floats({2}, {1, 2})},
      {initializer("t", "data_type: 11 double_data: 0.1"), Tensor::scalar(0.1)},
      {initializer("t", "data_type: 3 dims: 1 int32_data: -5"), Tensor::from<int8_t>({1}, {-5})},
      {initializer("t", "data_type: 12 uint64_data: 4000000000"), Tensor::scalar<uint32_t>(4000000000)},
      {initializer("t", R"(data_type: 9 raw_data: '\007')"), Tensor::scalar(true)},
      {initializer("t", "data_type: 7 dims: 0"), ints({})},
      {"sparse_initializer { dims: [2, 2] values { name: 't' data_type: 1 dims: 1 float_data: 5 }"
       " indices { data_type: 7 dims: [1, 2] int64_data: [1, 0] } }",
       floats({2, 2}, {0, 0, 5, 0})},
  };
  for (const auto& [text, tensor] : cases) EXPECT_EQ(load_model(text).initializers.at("t"), tensor) << text;
}

TEST(OnnxReading, NodesAreSortedAndLoseTheirGaps) {
  const Text late = subgraph("then_branch", "", "", "a") + subgraph("else_branch", "", "", "x");
  const Net net = load_model(graph("c x top",
                                   node("If", "c", "y", late) + node("Clip", "x - top -", "a -") +
                                       node("Split", "x", "- half", attribute("num_outputs", "i: 2")),
                                   "y"));
  EXPECT_EQ(net.operators[0].inputs, (Names{"x", "top"}));
  EXPECT_EQ(net.operators[0].outputs, Names{"a"});
  EXPECT_EQ(net.operators[2].outputs, (Names{"unused", "half"}));
  EXPECT_EQ(result(net, {{"c", Tensor::scalar(true)}, {"x", floats({2}, {1, 5})}, {"top", floats({}, {2})}}),
            floats({2}, {1, 2}));
}

TEST(OnnxReading, SubgraphsKeepTheirNamesUnlessTheyClash) {
  const auto branch = [](const char* role, const char* bytes) {
    return subgraph(role, "", initializer("w", pair_of(bytes)) + node("Mul", "w w_2", "y"), "y");
  };
  const Net net = load_model(
      graph("c w_2", node("If", "c", "y", branch("then_branch", kOneTwo) + branch("else_branch", kTwoFour)), "y"));
  EXPECT_EQ(net.initializers, (TensorMap{{"w", floats({2}, {1, 2})}, {"w_3", floats({2}, {2, 4})}}));
  EXPECT_EQ(result(net, {{"c", Tensor::scalar(false)}, {"w_2", floats({}, {3})}}), floats({2}, {6, 12}));
}

TEST(OnnxReading, Functions) {
  const Text functions =
      function("Leak", "x top",
               node("LeakyRelu", "x", "t", attribute("alpha", "ref_attr_name: 'slope'")) + node("Clip", "t - top", "y"),
               "y", "attribute_proto { name: 'slope' f: 0.5 }") +
      function("Leak", "x", node("Unsqueeze", "x", "y", attribute("axes", "ints: 0")), "y",
               "overload: 'old' opset_import { version: 11 }") +
      function("Twice", "x", call("Leak", "x", "t", attribute("slope", "ref_attr_name: 'a'")) + call("Leak", "t", "y"),
               "y x");
  const std::pair<Text, Tensor> cases[] = {
      {call("Leak", "x", "y"), floats({2}, {-4, 8})},
      {call("Leak", "x t", "y", attribute("slope", "f: 2")), floats({2}, {-16, 3})},
      {call("Leak", "x", "y", "overload: 'old'"), floats({1, 2}, {-8, 8})},
      {call("Twice", "x", "y"), floats({2}, {-2, 8})},
      {call("Twice", "x", "u", attribute("a", "f: 3")) + node("Add", "u t", "y"), floats({2}, {-9, 11})},
      {call("Twice", "x", "- y"), floats({2}, {-8, 8})},
  };
  for (const auto& [nodes, y] : cases) {
    const Net net = load_model(graph("x t", nodes, "y"), functions);
    EXPECT_EQ(result(net, {{"x", floats({2}, {-8, 8})}, {"t", floats({}, {3})}}), y) << nodes;
  }
}

TEST(OnnxReading, AnInnerValueDoesNotReplaceASeed) {
  const Text step = function("Step", "x", node("Mul", "x x", "dy") + node("Add", "x dy", "y"), "y");
  const Differentiated backward =
      differentiate(load_model(graph("x", call("Step", "x", "y"), "y"), step), {.losses = {{"y", "dy"}}, .wrt = {"x"}});
  EXPECT_EQ(compiled(backward.net, {{"x", floats({}, {3})}, {"dy", floats({}, {2})}}, {"x_grad"}).at("x_grad"),
            floats({}, {14}));
}

TEST(OnnxReading, FunctionsExpandOnlySoFar) {
  Text functions = function("F0", "x", node("Neg", "x", "y"), "y");
  for (int i = 1; i < 60; ++i) {
    const Text inner = fmt::format("F{}", i - 1);
    functions += function(fmt::format("F{}", i), "x", call(inner, "x", "t") + call(inner, "t", "y"), "y");
  }
  const WithLimit lowered(Limit::kFunctionNodes, 500);
  EXPECT_NO_THROW(load_model(graph("x", call("F5", "x", "y"), "y"), functions));
  EXPECT_TRUE(fails_with([&] { load_model(graph("x", call("F59", "x", "y"), "y"), functions); }, {"function-nodes"}));
  const Text heavy = function("Heavy", "x", node("Neg", "x", Text(600'000, 'y')), "x");
  EXPECT_TRUE(fails_with([&] { load_model(graph("x", call("Heavy", "x", "y"), "y"), heavy); }, {"function-nodes"}));
}

Text nested_ifs(int depth) {
  Text before;
  Text after;
  for (int i = 0; i < depth; ++i) {
    before += "node { op_type: 'If' input: 'c' output: 'y' " + subgraph("else_branch", "", "", "c");
    before += "attribute { name: 'then_branch' g { output { name: 'y' } ";
    after += "} } }";
  }
  return before + node("Neg", "x", "y") + after;
}

TEST(OnnxReading, BadModelsAreRefusedByName) {
  const Text functions =
      function("Self", "x", call("Self", "x", "y"), "y") + function("Odd", "x", node("Baz", "x", "y"), "y");
  const Text copy = subgraph("body", "i go a", "", "go a");
  const std::pair<Text, const char*> cases[] = {
      {node("Neg", "z", "y") + node("Neg", "y", "z"), "cycle"},
      {node("Neg", "x", "y") + node("Abs", "x", "y"), "\"y\" is defined twice"},
      {node("Neg", "x", "y") + node("Abs", "c", "x"), "\"x\" is defined twice"},
      {node("Neg", "ghost", "y"), "\"ghost\" is not defined"},
      {"", "output \"y\""},
      {node("Foo", "x", "t", "domain: 'org.example'" + subgraph("g", "", node("Bar", "x", "u"), "u")) +
           call("Odd", "t", "y"),
       "3 operators that are not supported: Bar, Baz, Foo (domain org.example)"},
      {call("Self", "x", "y"), "calls itself"},
      {node("Elu", "x", "y", attribute("alpha", "ref_attr_name: 'a'")), "outside any function"},
      {initializer("y", "data_type: 17 int32_data: 1"), "\"y\": the element type float8e4m3fn is not supported"},
      {initializer("y", "data_type: 1 dims: 3 float_data: 1"), "float32[3]"},
      {initializer("y", "data_type: 1 dims: 1000000000000 raw_data: 'abcd'"), "has 4 bytes"},
      {initializer("y", "data_type: 1 dims: -1"), "negative"},
      {"sparse_initializer { dims: 2 values { name: 'y' data_type: 1 dims: 1 float_data: 5 }"
       " indices { data_type: 7 dims: 1 int64_data: 2 } }",
       "index 2 is outside"},
      {node("If", "c", "y", subgraph("then_branch", "", "", "x")), "\"else_branch\" is missing"},
      {node("Loop", "- c x x", "y", copy), "must have 4 inputs"},
      {node("Loop", "- c x", "y z", copy), "its body gives 1"},
      {node("Scan", "x", "y", copy + attribute("num_scan_inputs", "i: 2")), "cannot scan 2 of 1"},
      {nested_ifs(257), "256"},
  };
  for (const auto& [nodes, words] : cases) {
    EXPECT_TRUE(fails_with([&] { load_model(graph("c x", nodes, "y"), functions); }, {"model.onnx", words}));
  }
  EXPECT_TRUE(fails_with([] { load_model("", "", 28); }, {"opset 28"}));
  EXPECT_EQ(
      result(load_model(graph("c x", nested_ifs(256), "y")), {{"c", Tensor::scalar(true)}, {"x", floats({}, {1})}}),
      floats({}, {-1}));
}

TEST(OnnxReading, ExternalDataComesOnlyFromTheModelsFolder) {
  const Scratch scratch;
  std::filesystem::create_directories(scratch.path("in/sub"));
  const std::string outside = scratch.write("outside.bin", kDataFile);
  scratch.write("in/sub/data.bin", kDataFile);
  std::filesystem::create_symlink(outside, scratch.path("in/link.bin"));
  std::filesystem::create_directory_symlink("..", scratch.path("in/up"));
  const auto load = [&](const Text& text) { return load_net(scratch.write("in/model.onnx", model_bytes(text))); };
  for (const char* length : {"8", ""}) {
    EXPECT_EQ(load(external("w", "sub/data.bin", "4", length)).initializers.at("w"), floats({2}, {1, 2}));
  }
  const std::pair<Text, const char*> cases[] = {
      {external("w", "../outside.bin"), "outside the model's folder"},
      {external("w", outside), "outside the model's folder"},
      {external("w", "link.bin"), "outside the model's folder"},
      {external("w", "up/outside.bin"), "outside the model's folder"},
      {external("w", "missing.bin"), "missing.bin"},
      {external("w", "sub"), "not a plain file"},
      {external("w", ""), "location"},
      {external("w", "sub/data.bin", "12"), "only 16 bytes"},
      {external("w", "sub/data.bin", "-4"), "offset"},
      {external("w", "sub/data.bin", "4", "12"), "has 12 bytes"},
  };
  for (const auto& [text, words] : cases) EXPECT_TRUE(fails_with([&] { load(text); }, {"\"w\"", words}));
}

TEST(OnnxReading, Scopes) {
  const auto note = [](const char* key, const char* value) {
    return fmt::format(R"(metadata_props {{ key: "{}" value: "{}" }})", key, value);
  };
  const auto dynamo = [&](const char* names, const char* classes) {
    return note("pkg.torch.onnx.name_scopes", names) + note("pkg.torch.onnx.class_hierarchy", classes);
  };
  const std::pair<Text, const char*> cases[] = {
      {"name: '/features/features.0/features.0.1/Neg_1'", "features/0/1"},
      {"name: '/Neg'", ""},
      {"name: 'a/b'", ""},
      {dynamo("['', 'features', 'features.0', 'conv2d']",
              "['m.Net', 'nn.Sequential', 'nn.conv.Conv2d', 'aten.conv2d']"),
       "Net/Sequential[features]/Conv2d[0]"},
      {dynamo("['_empty_nn_module_stack_from_metadata_hook', 'size']", "['_empty', 'aten.size']"), ""},
      {"name: '/a/Neg'" + note("backflow.scope", "Mine/b"), "Mine/b"},
  };
  for (const auto& [more, scope] : cases) {
    EXPECT_EQ(load_model(graph("x", node("Neg", "x", "y", more), "y")).operators[0].scope, scope) << more;
  }
  const Text body = subgraph("body", "i go a", node("Neg", "a", "b"), "go b");
  const Net net = load_model(graph("n x", node("Loop", "n - x", "y", "name: '/cell/Loop'" + body), "y"));
  for (const Operator& op : net.operators) {
    EXPECT_EQ(op.scope + op.name, "cell/cell/Loop");
    if (op.type == "While") {
      EXPECT_EQ(op.subnet("loop_net")->operators[0].scope, "cell");
    }
  }
}

Net declaring_net() {
  return load_model(typed_input("x", 1, "shape { dim { dim_param: 'batch' } dim { dim_value: 2 } }") +
                    typed_input("ids", 6, "") + typed_input("w", 1, "shape { dim { dim_value: 2 } }") +
                    initializer("w", pair_of(kOneTwo)) + graph("", node("Mul", "x w", "y", "name: '/layer/Mul'"), "y"));
}

TEST(DeclaredTypes, BothEnginesRefuseOtherInputs) {
  const Net net = declaring_net();
  EXPECT_EQ(net.inputs, (Names{"x", "ids"}));
  const Tensor x = floats({1, 2}, {3, 4});
  const std::pair<TensorMap, const char*> cases[] = {
      {{}, "\"x\" was not fed"},
      {{{"x", x.reshaped({2})}}, "\"x\" is float32[2], but the model declares it as float32[batch, 2]"},
      {{{"x", x.reshaped({2, 1})}}, "float32[2, 1]"},
      {{{"x", x.cast(DType::kFloat64)}}, "float64[1, 2], but"},
      {{{"x", x}, {"w", x}}, "\"w\" is"},
  };
  for (const auto engine : {interpreted, compiled}) {
    EXPECT_EQ(engine(net, {{"x", x}}, {"y"}).at("y"), floats({1, 2}, {3, 8}));
    for (const auto& [inputs, words] : cases) EXPECT_TRUE(fails_with([&] { engine(net, inputs, {"y"}); }, {words}));
  }
}

TEST(DeclaredTypes, WideArraysAreNarrowed) {
  TensorMap arrays{{"x", Tensor::scalar(0.5)}, {"ids", ints({-7})}, {"w", ints({1})}, {"other", Tensor::scalar(0.5)}};
  TensorMap expected = arrays;
  expected["x"] = Tensor::scalar(0.5F);
  expected["ids"] = Tensor::from<int32_t>({1}, {-7});
  narrow_to_declared_types(declaring_net(), arrays);
  EXPECT_EQ(arrays, expected);
  arrays["ids"] = ints({0, 2147483648});
  EXPECT_TRUE(fails_with([&] { narrow_to_declared_types(declaring_net(), arrays); }, {"\"ids\"", "2147483648"}));
}

TEST(OwnNetDefFields, SurviveBothFormats) {
  Net net = declaring_net();
  net.initializers["large"] = random_tensor({40, 50}, 1);
  net.initializers["odd"] = floats({3}, {-0.0F, 1e-45F, 7.038531e-26F});
  net.types["scalar"] = {.dtype = DType::kBool, .shape = Shape()};
  const Scratch scratch;
  for (const char* name : {"net.pbtxt", "net.pb"}) {
    save_net(net, scratch.path(name));
    const Net loaded = load_net(scratch.path(name));
    EXPECT_EQ(loaded.initializers, net.initializers);
    EXPECT_EQ(loaded.operators[0].scope, "layer");
    EXPECT_EQ(loaded.types.size(), net.types.size());
    for (const auto& [blob, type] : net.types) {
      const TensorType& read = loaded.types.at(blob);
      EXPECT_TRUE(read.dtype == type.dtype && read.shape == type.shape && read.dim_names == type.dim_names) << blob;
    }
  }
  EXPECT_TRUE(to_text(net).starts_with("backflow_version: 1\n"));
}

// `grad` wrote these files in version 1, from a Scan that multiplies `w` by each element of `x`. Never rewrite them.
TEST(OwnNetDefFields, StoredTrainingNetsStillRun) {
  for (const char* name : {"/product_v1.pbtxt", "/product_v1.pb"}) {
    const TensorMap results = compiled(load_net(BACKFLOW_STORED + Text(name)), {{"x", floats({2}, {3, 5})}},
                                       {"products", "w_grad", "x_grad"});
    EXPECT_EQ(results,
              (TensorMap{
                  {"products", floats({2}, {6, 30})}, {"w_grad", floats({}, {18})}, {"x_grad", floats({2}, {12, 6})}}));
  }
}

TEST(OwnNetDefFields, ANewerVersionIsRefusedBeforeItsUnknownFields) {
  const Scratch scratch;
  for (const char* bytes : {"backflow_version: 4\nnovelty: 1", "\x12\x03\x22\x01Q\xc0\x3e\x04"}) {
    EXPECT_TRUE(fails_with([&] { load_net(scratch.write("net", bytes)); }, {"version 4", "newer"}));
  }
}

// Weights in every place that a file can hold them. Field 99 is one that the schema lacks.
std::string model_with_weights(const char* bytes, const Text& numbers) {
  const Text inner =
      initializer("w", pair_of(bytes)) + node("Constant", "", "k", attribute("value", "t {" + pair_of(bytes) + "}"));
  const Text nodes =
      initializer("w", pair_of(bytes)) + initializer("frozen", "data_type: 1 float_data: 3") +
      node("Constant", "", "list", attribute("value_floats", "floats: " + numbers)) +
      node("If", "c", "y", subgraph("then_branch", "", inner, "k") + subgraph("else_branch", "", "", "w"));
  return model_bytes(graph("c", nodes, "y"), "doc_string: 'kept'") + "\x98\x06\x2a";
}

TEST(WriteBack, ChangesTheWeightsAndNothingElse) {
  const Scratch scratch;
  const std::string source = scratch.write("old.onnx", model_with_weights(kOneTwo, "[1, 2]"));
  Net net = load_net(source);
  EXPECT_EQ(float_constants(net).size(), 2);
  promote_constants(net, {"k", "list"});
  EXPECT_TRUE(float_constants(net).empty());
  const Tensor fresh = floats({2}, {2, 4});
  EXPECT_EQ(result(net, {{"c", Tensor::scalar(true)}, {"k", fresh}}), fresh);
  EXPECT_TRUE(fails_with([&] { promote_constants(net, {"y"}); }, {"\"y\""}));

  TensorMap weights = net.initializers;
  for (const char* name : {"w", "w_2", "k", "list"}) weights.at(name) = fresh;
  const std::string path = scratch.path("new.onnx");
  save_onnx_weights(source, weights, path);
  EXPECT_TRUE(fails_with([&] { save_onnx_weights(source, {{"y", fresh}}, path); }, {"no initializer", "\"y\""}));
  EXPECT_TRUE(fails_with([&] { save_onnx_weights(source, {{"frozen", fresh}}, path); }, {"float32[]", "float32[2]"}));
  EXPECT_EQ(read_file(path), model_with_weights(kTwoFour, "[2, 4]"));
}

TEST(WriteBack, SparseWeightsAndThoseThatCallsShare) {
  const Scratch scratch;
  const Text sparse = "sparse_initializer { dims: 2 values { name: 's' data_type: 1 dims: 0 } }";
  const Text gain = function("Gain", "", node("Constant", "", "k", attribute("value_float", "f: 1")), "k");
  const std::string path =
      scratch.write("model.onnx", model_bytes(sparse + call("Gain", "", "a") + call("Gain", "", "b"), gain));
  const TensorMap both{{"k", floats({}, {2})}, {"k_2", floats({}, {2})}};
  EXPECT_TRUE(fails_with([&] { save_onnx_weights(path, {*both.begin()}, path); }, {"\"k\"", "function"}));
  save_onnx_weights(path, both, path);
  save_onnx_weights(path, {{"s", floats({2}, {5, 6})}}, path);
  EXPECT_EQ(float_constants(load_net(path)), both);
  EXPECT_EQ(load_net(path).initializers.at("s"), floats({2}, {5, 6}));
}

TEST(WriteBack, ExternalDataComesAlong) {
  const Scratch scratch;
  std::filesystem::create_directory(scratch.path("elsewhere"));
  const std::string data = scratch.write("new.onnx.data", kDataFile);
  const std::string source = scratch.write(
      "old.onnx", model_bytes(external("w", "new.onnx.data") + external("frozen", "new.onnx.data", "4", "")));
  const TensorMap expected{{"w", floats({2}, {5, 6})}, {"frozen", floats({2}, {1, 2})}};
  save_onnx_weights(source, expected, scratch.path("elsewhere/new.onnx"));
  EXPECT_EQ(load_net(scratch.path("elsewhere/new.onnx")).initializers, expected);
  onnx::write_back(source, expected, scratch.path("new.onnx"), 10);
  EXPECT_EQ(load_net(scratch.path("new.onnx")).initializers, expected);
  EXPECT_EQ(read_file(scratch.path("new.onnx.2.data")).size(), 16);
  EXPECT_EQ(read_file(data), kDataFile);
}

}  // namespace
}  // namespace backflow::test
