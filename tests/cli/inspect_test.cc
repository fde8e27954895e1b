// show, ops and profiles.
#include <backflow/io.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "tests/cli/command_line.h"

namespace backflow::test {
namespace {

constexpr const char* kHostileName = "a\"] x->y [&lt;<script>\\N\x1b[31m\xff";

class Inspect : public CommandLine {
 protected:
  Inspect() {
    Net net;
    net.initializers = {{"w", Tensor::zeros(DType::kFloat32, {3, 2})}, {"b", Tensor::zeros(DType::kFloat32, {3})}};
    net.add("FC", {"x", "w", "b"}, {"h"}).scope = "Net/Linear[first]";
    net.add_if("go", [](Net& branch) { branch.add("Sin", {"h"}, {"h"}).scope = "Net/Gate/Wave"; }).scope = "Net/Gate";
    net.add("Sqr", {"h"}, {kHostileName}).scope = kHostileName;
    net.add("SumElements", {kHostileName}, {"loss"});
    save_net(net, scratch.path("model.pbtxt"));
    save_tensors({{"x", Tensor::zeros(DType::kFloat32, {40, 2})}, {"go", Tensor::scalar(true)}},
                 scratch.path("in.npz"));
  }
};

testing::AssertionResult holds(const std::string& text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos) return testing::AssertionFailure() << part << " is not in:\n" << text;
  }
  if (text.find('\x1b') != std::string::npos) return testing::AssertionFailure() << "a name drives the terminal";
  return testing::AssertionSuccess();
}

TEST_F(Inspect, AnExportMayBeFrozenAndOfAGivenOpset) {
  for (const std::string command : {"export", "grad --loss loss"}) {
    output_of(command + " model.pbtxt --inputs in.npz --fetch loss --frozen --opset 19 --out frozen.onnx");
    const Net back = load_net(scratch.path("frozen.onnx"));
    EXPECT_TRUE(back.initializers.contains("w") && !back.types.contains("w"));
    EXPECT_EQ(back.operators.front().version, 19);
  }
  EXPECT_EQ(backflow("export model.pbtxt --inputs in.npz --opset 12 --out old.onnx").status, 2);
  EXPECT_TRUE(
      holds(backflow("grad model.pbtxt --loss loss --frozen --out net.pb").err, {"--frozen needs --out F.onnx"}));
}

TEST_F(Inspect, ShowListsInputsParametersShapesAndTheNest) {
  EXPECT_TRUE(holds(output_of("show model.pbtxt --inputs in.npz"),
                    {"inputs\n  x   float32[40, 2]\n  go  bool[]\n", "  w  float32[3, 2]  trained  Net/Linear[first]\n",
                     "outputs\n  loss  float32[]\n", "  h: float32[40, 3] = FC(x, w, b)  in Net/Linear[first]\n",
                     "  If go  in Net/Gate\n    then:\n      h: float32[40, 3] = Sin(h)  in Net/Gate/Wave\n"}));
  EXPECT_TRUE(holds(output_of("show model.pbtxt --loss loss"), {"= Cos(", "in Net/Gate/Wave  (backward)", "  w_grad"}));
}

TEST_F(Inspect, APictureHasABoxForEachScopeAndSubnetAndKeepsNamesAsText) {
  output_of("show model.pbtxt --inputs in.npz --loss loss --out net.svg");
  const std::string svg = read_file(scratch.path("net.svg"));
  EXPECT_TRUE(holds(
      svg, {">Net<", ">Linear[first]<", ">Gate<", ">then<", ">Wave<", "#cfe2f3", "#fbd5b5", "&amp;lt;&lt;script&gt;"}));
  EXPECT_EQ(svg.find("<script"), std::string::npos);
  const Outcome missing = shell("PATH=/nowhere '" BACKFLOW_BINARY "' show model.pbtxt --out other.svg");
  EXPECT_EQ(missing.status, 1);
  EXPECT_TRUE(holds(missing.err, {"Graphviz", ".dot"}));
}

int occurrences(const std::string& text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST_F(Inspect, APictureHasOneBackwardNodeForEachOperator) {
  output_of("show model.pbtxt --inputs in.npz --loss loss --out net.dot");
  const std::string dot = read_file(scratch.path("net.dot"));
  EXPECT_TRUE(holds(dot, {"\"FC gradient", "\"Sin gradient", "\"Sqr gradient", "\"SumElements gradient",
                          "\"If gradient", "\"Seed", "\"w_grad", "\"b_grad"}));
  EXPECT_EQ(occurrences(dot, "#fbd5b5"), 5);
  // Forward 3 into FC, 1 each into If and Sin, 2 into Sqr, and 2 on to the loss. Backward 3, the same 3 past the If,
  // and 2.
  EXPECT_EQ(occurrences(dot, " -> "), 17);

  // A saved training net no longer says which operator each primitive serves.
  output_of("grad model.pbtxt --loss loss --out training.pb");
  output_of("show training.pb --out saved.dot");
  const std::string saved = read_file(scratch.path("saved.dot"));
  EXPECT_TRUE(holds(saved, {"\"MatMul\"", "\"If gradient"}));
  for (const char* type : {"Shape", "SumTo", "ScalarLike", "Alias", "Push", "Pop"}) {
    EXPECT_EQ(occurrences(saved, '"' + std::string(type) + '"'), 0) << type;
  }
}

TEST_F(Inspect, ALargePictureHasPagesThatHoldEveryOperatorOnce) {
  Net net;
  net.initializers = {{"w", Tensor::zeros(DType::kFloat32, {2})}};
  net.add_if("go", [](Net& branch) {
    for (int i = 0; i < 400; ++i) branch.add("Mul", {"x", "w"}, {"x"});
  });
  net.add("SumElements", {"x"}, {"loss"});
  save_net(net, scratch.path("long.pbtxt"));
  output_of("show long.pbtxt --inputs in.npz --loss loss --out long.svg");
  const std::string svg = read_file(scratch.path("long.svg"));
  EXPECT_TRUE(holds(svg, {">page 1 of ", ">page 2 of ", ">from page 1<"}));
  EXPECT_EQ(occurrences(svg, ">Mul<"), 400);
  EXPECT_EQ(occurrences(svg, ">Mul gradient<"), 400);
  EXPECT_EQ(occurrences(svg, ">If<"), 1);
  EXPECT_EQ(occurrences(svg, "<svg "), occurrences(svg, "</svg>"));
  EXPECT_EQ(occurrences(svg, "<?xml"), 0);
}

TEST_F(Inspect, AProfileCountsEveryStepUnderItsScope) {
  const Outcome outcome =
      backflow("bench model.pbtxt --inputs in.npz --loss loss --steps 7 --json --profile --trace t.json");
  EXPECT_TRUE(nlohmann::json::parse(outcome.out).contains("step_seconds"));
  EXPECT_TRUE(holds(outcome.err, {"100.0%", "    Net\n", "        Wave\n", "FC \"h\" in Net/Linear[first]"}));
  const nlohmann::json trace = nlohmann::json::parse(read_file(scratch.path("t.json")));
  std::map<std::string, int> in_wave;
  for (const nlohmann::json& event : trace["traceEvents"]) {
    if (event["args"]["scope"] == "Net/Gate/Wave" && event["ph"] == "X") ++in_wave[event["cat"]];
  }
  EXPECT_EQ(in_wave["forward"], 7);
  EXPECT_GE(in_wave["backward"], 7);
}

TEST_F(Inspect, AProfileTotalsTheLayersOfADeepModel) {
  constexpr int kLayers = 100, kWidth = 32, kRows = 48, kSteps = 3;
  Net net;
  net.initializers = {{"w", Tensor::zeros(DType::kFloat32, {kWidth, kWidth})}};
  for (int i = 0; i < kLayers; ++i)
    net.add("MatMul", {i == 0 ? "x" : "h", "w"}, {"h"}).scope = fmt::format("layer{}", i);
  save_net(net, scratch.path("deep.pbtxt"));
  save_tensors({{"x", Tensor::zeros(DType::kFloat32, {kRows, kWidth})}}, scratch.path("rows.npz"));
  const Outcome outcome =
      backflow(fmt::format("bench deep.pbtxt --inputs rows.npz --fetch h --steps {} --profile", kSteps));
  EXPECT_TRUE(holds(outcome.err, {"in layer0, and others"}));
  EXPECT_LT(occurrences(outcome.err, "\n"), kLayers);

  const std::string header = "GFLOP/s  kernel\n";
  std::istringstream line(outcome.err.substr(outcome.err.find(header) + header.size()));
  std::string share, kernel;
  double calls = 0, milliseconds = 0, rate = 0;
  line >> share >> calls >> milliseconds >> rate >> kernel;
  EXPECT_EQ(kernel, "Gemm");
  EXPECT_EQ(calls, kLayers * kSteps);
  // Both figures are rounded as they are printed.
  const double millions = 2e-6 * calls * kRows * kWidth * kWidth;
  EXPECT_NEAR(rate * milliseconds, millions, 0.06 * milliseconds + 0.0006 * rate);
}

}  // namespace
}  // namespace backflow::test
