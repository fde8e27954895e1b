// From a table to predictions, and from an ONNX file to a fine-tuned one, as a user does them.
#include <backflow/io.h>
#include <backflow/model.h>
#include <backflow/table.h>
#include <fmt/format.h>

#include "data/stream.h"
#include "tests/cli/command_line.h"
#include "tests/support/nets.h"

namespace backflow {
namespace {

using Names = std::vector<std::string>;

constexpr int kRows = 30;
constexpr const char* kCriterion = " --criterion cross-entropy --target label ";

double number_after(const std::string& text, const std::string& key) {
  return std::stod(text.substr(text.rfind(key) + key.size()));
}

class Jobs : public test::CommandLine {
 protected:
  // The weather follows from the first two columns. The second file has rows and columns in another order.
  Jobs() {
    std::string days = "day,rain,high,low,wind,weather\n";
    std::string others;
    for (int day = 0; day < kRows; ++day) {
      const int rain = day % 3 == 0 ? 20 + day : 0;
      const int high = day % 3 == 1 ? 100 - day : 200 + day;
      days += fmt::format("d{},{},{},{},{},{}\n", day, rain, high, day % 4, day % 5, weather(day));
      others.insert(day * 7 % 2 == 0 ? 0 : others.size(),
                    fmt::format("{};{};{};{};d{}\n", day % 5, day % 4, high, rain, day));
    }
    scratch.write("days.csv", days);
    scratch.write("others.csv", "Wind;Low;High;Rain;Day\n" + others);
    shell("cp '" BACKFLOW_EXAMPLES "'/weather/*.pbtxt .");
  }

  static const char* weather(int day) { return day % 3 == 0 ? "wet" : day % 3 == 1 ? "cold" : "=warm"; }

  std::string train(const std::string& more) const {
    return output_of(
        "train experts.pbtxt --init experts_init.pbtxt --data x=days.csv:-day,-weather --standardize "
        "--data label=days.csv:weather@class --lr 0.05 --batch 8 --per-example" +
        (kCriterion + more));
  }

  // The lines of a file, in sorted order.
  std::string sorted(const std::string& file) const { return shell("LC_ALL=C sort " + file).out; }
};

TEST_F(Jobs, ATableIsLearntAndShufflingItChangesNoPrediction) {
  EXPECT_EQ(number_after(train("--epochs 6 --holdout 0.2 --out w.safetensors"), "test accuracy:"), 1);
  const std::string predict = "predict experts.pbtxt --init w.safetensors --keep day --data x=";
  EXPECT_EQ(backflow(predict + "days.csv --per-example --out a.csv").err, "");
  output_of(predict + "others.csv --per-example --threads 1 --out b.csv");
  shell("sed -i 1s/Day/day/ b.csv");
  EXPECT_EQ(sorted("a.csv"), sorted("b.csv"));

  const Table predictions = load_table(scratch.path("a.csv"));
  EXPECT_EQ(predictions.columns(),
            (Names{"day", "prediction", "p(=warm)", "p(cold)", "p(wet)", "p(unused 3)", "p(unused 4)"}));
  const Names names = predictions.text("prediction");
  for (int day = 0; day < kRows; ++day) EXPECT_EQ(names.at(day), day % 3 == 2 ? "'=warm" : weather(day));

  EXPECT_NE(backflow(predict + "days.csv --out c.csv").err.find("--per-example"), std::string::npos);
  EXPECT_NE(sorted("a.csv"), sorted("c.csv"));
}

TEST_F(Jobs, EveryFormatKeepsTheClassesAndTheTrainingRowsStatistics) {
  const std::string data = " --data x=days.csv --data label=days.csv --per-example" + std::string(kCriterion);
  std::string first;
  for (const std::string file : {"w.npz", "w.safetensors", "w.pbtxt", "w.pb", "w.onnx"}) {
    train("--holdout 0.5 --seed 3 --out " + file);
    const std::string report =
        output_of(fmt::format("eval {} {}{}", file == "w.onnx" ? "" : "experts.pbtxt --init", file, data));
    if (first.empty()) first = report;
    EXPECT_EQ(report, first) << file;
  }
  const Net exported = load_net(scratch.path("w.onnx"));
  EXPECT_EQ(exported.outputs, Names{"logits"});
  EXPECT_EQ(std::ranges::count(exported.inputs, "label"), 0);
  double wind = 0;
  for (const int64_t day : split_rows(kRows, 0.5, 3).train) wind += static_cast<double>(day % 5) / 15;
  EXPECT_NEAR(stored_encodings(exported.initializers).at("x").mean.at(3), wind, 1e-12);
}

TEST_F(Jobs, ATargetKeepsItsUnitsWhenTheModelHasItsOwnLoss) {
  scratch.write("line.csv", "a,b\n10,100\n30,300\n");
  scratch.write("line.pbtxt", R"(op { type: "FC" input: ["x", "w", "b"] output: "guess" }
                                 op { type: "SquaredL2Distance" input: ["guess", "y"] output: "errors" }
                                 op { type: "AveragedLoss" input: "errors" output: "loss" }
                                 external_output: ["guess", "loss"])");
  save_tensors({{"w", test::floats({1, 1}, {0})}, {"b", test::floats({1}, {0})}}, scratch.path("w.npz"));
  output_of(
      "train line.pbtxt --init w.npz --data x=line.csv:a --data y=line.csv:b --loss loss --standardize "
      "--optimizer sgd --lr 1 --out w.npz");
  output_of("predict line.pbtxt --init w.npz --data x=line.csv --out p.tsv --keep a");
  EXPECT_EQ(read_file(scratch.path("p.tsv")), "a\tguess\n10\t100\n30\t300\n");
}

TEST_F(Jobs, FineTuningChangesTheHeadOfAnOnnxFileAndNoOtherByte) {
  const Tensor x = test::random_tensor({kRows, 4}, 1);
  std::vector<int64_t> labels(kRows);
  for (int64_t row = 0; row < kRows; ++row) labels[row] = x.data<float>()[row * 4] > 0 ? 3 : 1;
  save_tensor(x.cast(DType::kFloat64), scratch.path("wide.npy"));
  save_tensor(x, scratch.path("x.npy"));
  save_tensor(test::ints(labels), scratch.path("label.npy"));
  output_of("export ponder.pbtxt --init ponder_init.pbtxt --input x=x.npy --out old.onnx");
  std::string bytes = read_file(scratch.path("old.onnx"));
  ASSERT_NE(bytes.find("Loop"), std::string::npos);

  const std::string data = " --data x=wide.npy --data label=label.npy --per-example" + std::string(kCriterion);
  output_of("train old.onnx --wrt head --lr 0.1 --epochs 8 --out new.onnx" + data);
  EXPECT_LT(number_after(output_of("eval new.onnx" + data), "loss:"),
            number_after(output_of("eval old.onnx" + data), "loss:") / 2);

  // The bias began as zeros, which other weights are too, so it is found from its name.
  const TensorMap before = load_net(scratch.path("old.onnx")).initializers;
  const TensorMap after = load_net(scratch.path("new.onnx")).initializers;
  for (const char* name : {"head.w", "head.b"}) {
    const std::string_view old_bytes = data::bytes_of(before.at(name));
    const size_t at = bytes.find(old_bytes, bytes.find(fmt::format("{}J", name)));
    ASSERT_NE(at, std::string::npos) << name;
    bytes.replace(at, old_bytes.size(), data::bytes_of(after.at(name)));
  }
  EXPECT_TRUE(bytes == read_file(scratch.path("new.onnx")));
}

TEST_F(Jobs, AGzippedTableIsReadUpToTheLimit) {
  shell("gzip -k days.csv");
  const std::string run = "run experts.pbtxt --init experts_init.pbtxt --input x=days.csv";
  EXPECT_EQ(output_of(run + ".gz:rain:wind"), output_of(run + ":rain:wind --limit decompressed-bytes=100"));
  EXPECT_NE(backflow(run + ".gz:rain:wind --limit decompressed-bytes=100").err.find("unpacks to too many"),
            std::string::npos);
}

TEST_F(Jobs, AWeightInAConstantIsTrainedByNameAndWrittenBack) {
  scratch.write("scale.pbtxt",
                R"(op { type: "ConstantFill" output: "k" arg { name: "shape" ints: [1] } arg { name: "value" f: 3 } }
                                  op { type: "Mul" input: ["x", "k"] output: "y" })");
  scratch.write("pair.csv", "a,b\n1,5\n");
  output_of("export scale.pbtxt --input x=pair.csv:a --out old.onnx");
  const TensorMap constants = float_constants(load_net(scratch.path("old.onnx")));
  ASSERT_EQ(constants.size(), 1);
  const std::string& name = constants.begin()->first;
  for (const std::string file : {"new.onnx", "new.npz"}) {
    output_of(
        fmt::format("train old.onnx --data x=pair.csv:a --data t=pair.csv:b --criterion mse --target t "
                    "--optimizer sgd --lr 0.5 --wrt '{}' --out {}",
                    name, file));
  }
  EXPECT_EQ(float_constants(load_net(scratch.path("new.onnx"))).at(name).item<float>(), 5);
  EXPECT_EQ(output_of("run old.onnx --init new.npz --input x=pair.csv"), "y: float32[1, 1] {5}\n");
}

TEST_F(Jobs, MistakesAreNamedAndWriteNothing) {
  train("--out w.npz");
  scratch.write("hail.csv", "rain,high,low,wind,weather\n1,2,3,4,wet\n1,2,3,4,hail\n");
  const std::string fresh = "train experts.pbtxt --init experts_init.pbtxt --out new.npz --data x=days.csv:rain:wind ";
  const std::string labelled = fresh + "--data label=days.csv:weather@class" + kCriterion;
  const std::string saved = " experts.pbtxt --init w.npz --data x=";
  const std::tuple<std::string, int, const char*> cases[] = {
      {"eval" + saved + "hail.csv --data label=hail.csv" + kCriterion, 1,
       "row 3, column \"weather\": \"hail\" is a class"},
      {"predict" + saved + "days.csv:day:low --out new.csv", 1, "column \"wind\""},
      {"predict" + saved + "days.csv --keep dya --out new.csv", 1, "Did you mean \"day\"?"},
      {"predict" + saved + "days.csv --keep day --out new.npz", 2, "--keep needs"},
      {fresh + "--data label=days.csv:weather@class --loss logits", 1, "nothing reads the data \"label\""},
      {fresh + "--data label=days.csv:low" + kCriterion, 1, "low@class"},
      {fresh + kCriterion, 1, "nothing feeds the target"},
      {fresh + "--criterion mse", 2, "--target"},
      {labelled + "--loss logits", 2, "not both"},
      {labelled + "--holdout 1", 2, "between 0 and 1"},
      {labelled + "--freeze haed", 1, "Did you mean \"head\"?"},
      {labelled + "--test x=hail.csv --test label=hail.csv", 1, "\"hail\" is a class that training never saw"},
  };
  const Names files = scratch.files();
  for (const auto& [words, status, cause] : cases) {
    const test::Outcome outcome = backflow(words);
    EXPECT_EQ(outcome.status, status) << words;
    EXPECT_NE(outcome.err.find(cause), std::string::npos) << words << "\n" << outcome.err;
  }
  EXPECT_EQ(scratch.files(), files);
}

TEST_F(Jobs, FineTuningSavesWhatDescribesTheNewTask) {
  train("--out w.npz");
  save_tensor(test::random_tensor({kRows, 5}, 1), scratch.path("t.npy"));
  output_of("train experts.pbtxt --init w.npz --data x=days.csv --data t=t.npy --criterion mse --target t --out w.npz");
  EXPECT_FALSE(stored_encodings(load_tensors(scratch.path("w.npz"))).contains("label"));

  scratch.write("one.pbtxt", R"(op { type: "Mul" input: ["x", "w"] output: "y" })");
  save_tensors({{"w", test::floats({1}, {0})}}, scratch.path("v.npz"));
  for (const std::string column : {"low", "wind"}) {
    output_of(
        "train one.pbtxt --init v.npz --out v.npz --data x=days.csv:rain --criterion mse --target t --data "
        "t=days.csv:" +
        column);
    EXPECT_EQ(stored_encodings(load_tensors(scratch.path("v.npz"))).at("t").columns, Names{column});
  }
}

TEST_F(Jobs, WeightsThatAreGivenAreUsedOrNamed) {
  Net net{.outputs = {"y"}, .initializers = {{"head.bias", test::floats({1}, {1})}}};
  net.add("Constant", {}, {"head.weight"}, {{"value", test::floats({1}, {2})}}).domain = "onnx";
  net.add("Mul", {"head.weight", "head.bias"}, {"y"});
  save_net(net, scratch.path("m.pbtxt"));
  save_tensors({{"head.bias", test::floats({1}, {5})}}, scratch.path("tuned.npz"));
  output_of("grad m.pbtxt --init tuned.npz --loss y --out g.pbtxt");
  EXPECT_EQ(output_of("run g.pbtxt --fetch y"), "y: float32[1] {10}\n");
  EXPECT_EQ(output_of("run m.pbtxt --loss y --wrt head"),
            "grad/head.bias: float32[1] {2}\ngrad/head.weight: float32[1] {1}\ny: float32[1] {2}\n");
  EXPECT_EQ(output_of("run m.pbtxt --loss y --freeze head.weight"),
            "grad/head.bias: float32[1] {2}\ny: float32[1] {2}\n");

  save_tensors({{"heed.bias", test::floats({1}, {5})}}, scratch.path("stray.npz"));
  const test::Outcome stray = backflow("run m.pbtxt --init stray.npz");
  EXPECT_EQ(stray.status, 1);
  EXPECT_NE(stray.err.find(R"(does not read "heed.bias". Did you mean "head.bias"?)"), std::string::npos) << stray.err;
}

TEST_F(Jobs, AnExportedModelsStatisticsAreNoWeights) {
  scratch.write("norm.pbtxt", R"(
    op { type: "SpatialBN" input: ["x", "scale", "bias", "mean", "variance"] output: ["y", "mean", "variance", "m", "v"]
         arg { name: "is_test" i: 0 } }
    external_output: "y")");
  TensorMap weights;
  for (const char* name : {"scale", "bias", "mean", "variance"}) weights[name] = test::floats({1}, {1});
  save_tensors(weights, scratch.path("w.npz"));
  save_tensor(test::random_tensor({4, 1, 2}, 1), scratch.path("x.npy"));
  output_of("train norm.pbtxt --init w.npz --data x=x.npy --data t=x.npy --criterion mse --target t --out n.onnx");
  const Net exported = load_net(scratch.path("n.onnx"));
  EXPECT_EQ(choose_parameters(exported, exported.initializers, {}), (Names{"bias", "scale"}));
}

}  // namespace
}  // namespace backflow
