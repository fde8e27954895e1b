// Models in float16 and bfloat16: computed in float32, and written in their own types.
#include <backflow/gradient.h>
#include <backflow/io.h>
#include <backflow/loaded_model.h>
#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "data/formats.h"
#include "runtime/provenance.h"
#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"
#include "train/model.h"

namespace backflow::test {
namespace {

Text cast_to(int type, const Text& from, const Text& to) {
  return node("Cast", from, to, attribute("to", fmt::format("i: {}", type)));
}

Text half_port(const Text& role, const Text& name) {
  return role + " { name: '" + name + "' type { tensor_type { elem_type: 10 shape { dim {} } } } } ";
}

// y = x * w, with w = 1.
std::string half_scaling() {
  return model_bytes(half_port("input", "x") + "initializer { name: 'w' data_type: 10 dims: 1 int32_data: 15360 }" +
                     node("Mul", "x w", "y") + half_port("output", "y"));
}

TEST(HalfModels, CastRoundsAndItsGradientPasses) {
  const Net net = load_model(graph("x", cast_to(10, "x", "h") + node("Mul", "h x", "y"), "y h"));
  const Tensor x = floats({6}, {2049, 2051, -65519, 65520, -3e38F, 0x1.8p-24F});
  const Differentiated backward = differentiate(net, {.losses = {{"h"}}, .wrt = {"x"}});
  for (const auto engine : {interpreted, compiled}) {
    const TensorMap results = engine(backward.net, {{"x", x}}, {"h", "x_grad"});
    EXPECT_EQ(results.at("h"), floats({6}, {2048, 2052, -65504, INFINITY, -INFINITY, 0x1p-23F}));
    EXPECT_EQ(results.at("x_grad"), Tensor::full(DType::kFloat32, {6}, 1));
  }
  Workspace point;
  point.set("x", floats({2}, {0.3F, -1.7F}));
  const GradientCheck check = check_gradients(net, point, {.losses = {{"y"}}, .wrt = {"x"}}, 2);
  EXPECT_TRUE(check.holds() && check.compared > 0 && check.skipped == 0) << check.fault;
}

// The reference kernel is Eigen's conversion. These are all exponents, with each way that the last kept bit can round.
TEST(HalfModels, TheFastCastAgreesOnEveryKindOfFloat) {
  std::vector<float> values;
  for (uint32_t high = 0; high < 512; ++high) {
    for (int bit = 0; bit < 23; ++bit) {
      for (const uint32_t low : {1U << bit, (1U << bit) - 1, (1U << bit) + 1, 3U << bit, ~0U << bit}) {
        values.push_back(std::bit_cast<float>(high << 23 | (low & 0x7fffff)));
      }
    }
  }
  const TensorMap inputs{{"x", Tensor::from({std::ssize(values)}, values)}};
  for (const int type : {10, 16}) {
    const Net net = load_model(graph("x", cast_to(type, "x", "y"), "y"));
    const auto fast = compiled(net, inputs, {"y"}).at("y").to_vector<float>();
    const auto plain = interpreted(net, inputs, {"y"}).at("y").to_vector<float>();
    const auto agree = [](float a, float b) {
      return std::isnan(a) ? std::isnan(b) : std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
    };
    EXPECT_TRUE(std::ranges::equal(fast, plain, agree)) << type;
  }
}

TEST(HalfModels, CastLikeKnowsTheTypeOfEveryValue) {
  const Text pass = subgraph("body", "i go a", node("CastLike", "x a", "each"), "go a each");
  const Text branches = subgraph("then_branch", "", node("Neg", "h", "t"), "t") + subgraph("else_branch", "", "", "h");
  const std::pair<Text, float> cases[] = {
      {node("Relu", "h", "like"), 2048},
      {cast_to(16, "x", "like"), 2048},
      {cast_to(1, "h", "like"), 2049},
      {node("Less", "h h", "c") + node("Where", "c x x", "like"), 2049},
      {node("Less", "x x", "c") + node("Where", "c h h", "like"), 2048},
      {node("Shape", "h", "s") + node("ConstantOfShape", "s", "like"), 2049},
      {node("Less", "x x", "c") + node("If", "c", "like", branches), 2048},
      {integer("n", 1) + node("Loop", "n - h", "like", pass), 2048},
      {integer("n", 1) + node("Loop", "n - h", "- like", pass), 2048},
      {integer("n", 1) + node("Loop", "n - x", "- like", pass), 2049},
      {node("Scan", "h", "like", subgraph("body", "a", "", "a") + attribute("num_scan_inputs", "i: 1")), 2048},
      {call("Same", "h", "like"), 2048},
      {node("Gelu", "h", "like", "domain: 'com.microsoft'"), 2048},
      {node("SkipLayerNormalization", "h h h", "n - - like", "domain: 'com.microsoft'"), 2048},
      {node("SkipLayerNormalization", "h h h", "n like", "domain: 'com.microsoft'"), 2049},
  };
  const Tensor x = floats({1}, {2049});
  for (const auto& [nodes, y] : cases) {
    const Net net = load_model(half_port("input", "h") + graph("x", nodes + node("CastLike", "x like", "y"), "y"),
                               function("Same", "a", node("Abs", "a", "b"), "b"));
    EXPECT_EQ(compiled(net, {{"x", x}, {"h", floats({1}, {1})}}, {"y"}).at("y"), floats({1}, {y})) << nodes;
  }
  const Text bits = half_port("input", "h") + graph("", node("BitCast", "h", "y", attribute("to", "i: 6")), "y");
  EXPECT_TRUE(fails_with([&] { load_model(bits, "", 26); }, {"16-bit float"}));
}

TEST(HalfModels, TypesSurviveExportAndNetDefs) {
  const Scratch scratch;
  const Net net = differentiate(load_net_from_memory(half_scaling()), {.losses = {{"y"}}, .wrt = {"w"}}).net;
  export_onnx(net, scratch.path("a.onnx"), {.fetch = {"y", "w_grad"}});
  save_net(net, scratch.path("a.pb"));
  save_net(net, scratch.path("a.pbtxt"));
  for (const std::string& name : scratch.files()) {
    const Net loaded = load_net(scratch.path(name));
    const Halves& halves = provenance_of(loaded).halves;
    for (const char* blob : {"w", "x", "y"}) EXPECT_EQ(half_of(halves, blob), Half::kFloat16) << name << blob;
    EXPECT_FALSE(halves.contains("w_grad")) << name;
    EXPECT_EQ(compiled(loaded, {{"x", floats({2}, {2048, 1})}}, {"w_grad"}).at("w_grad"), floats({1}, {2049})) << name;
  }
  const Net stored =
      parse_net(R"(arg { name: "backflow/bfloat16" strings: ["x", "y"] } op { type: "Relu" input: "x" output: "y" })");
  EXPECT_EQ(provenance_of(stored).halves, (Halves{{"x", Half::kBfloat16}, {"y", Half::kBfloat16}}));

  export_onnx(load_model(graph("x", cast_to(16, "x", "h") + cast_to(1, "h", "y"), "y")), scratch.path("b.onnx"),
              {.examples = {{"x", floats({1}, {0})}}});
  EXPECT_EQ(compiled(load_net(scratch.path("b.onnx")), {{"x", floats({1}, {259})}}, {"y"}).at("y"), floats({1}, {260}));
}

TEST(HalfModels, WeightsAndResultsAreSavedInTheirOwnTypesOrWithAWarning) {
  const Scratch scratch;
  const std::string path = scratch.write("model.onnx", half_scaling());
  std::string warnings;
  LoadedModel::Options options{.training = {.on_warning = [&](const std::string& text) { warnings += text; }}};
  const auto saved = [&](const LoadedModel& model) {
    model.save(scratch.path("w.safetensors"));
    return data::load_named(scratch.path("w.safetensors"));
  };
  LoadedModel model(path, options);
  model.workspace().set("w", floats({1}, {2049}));
  EXPECT_EQ(saved(model).halves, (Halves{{"w", Half::kFloat16}}));
  EXPECT_EQ(saved(model).tensors.at("w"), floats({1}, {2048}));
  EXPECT_EQ(warnings, "");

  model.workspace().set("w", floats({1}, {70000}));
  EXPECT_EQ(saved(model).tensors.at("w"), floats({1}, {70000}));
  EXPECT_NE(warnings.find(R"("w" is saved as float32, since 70000 is beyond the range of float16)"), std::string::npos);
  EXPECT_TRUE(fails_with([&] { model.save(scratch.path("tuned.onnx")); }, {"\"w\"", "70000"}));

  model.workspace().set("x", floats({2}, {1, 0.5}));
  std::move(model).run_once({}, scratch.path("y.npz"));
  EXPECT_EQ(load_tensors(scratch.path("y.npz")).at("y"), floats({2}, {INFINITY, 35008}));
  EXPECT_NE(warnings.find(R"("y" is written with an infinity)"), std::string::npos);

  options.init = scratch.path("init.safetensors");
  for (const Halves& halves : {Halves(), Halves{{"w", Half::kBfloat16}}}) {
    data::save_named({{{"w", floats({1}, {3})}}, halves}, options.init);
    EXPECT_EQ(saved(LoadedModel(path, options)).halves, halves);
  }
  options.init = scratch.path("init.pb");
  save_net(init_net({{"w", floats({1}, {2049})}}), options.init);
  EXPECT_EQ(saved(LoadedModel(path, options)).tensors.at("w"), floats({1}, {2049}));
}

}  // namespace
}  // namespace backflow::test
