// The binary and the examples, run as a user runs them.
#include <backflow/io.h>
#include <backflow/onnx.h>
#include <backflow/table.h>
#include <backflow/version.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "runtime/bounds.h"
#include "runtime/file.h"
#include "tests/cli/command_line.h"

namespace backflow {
namespace {

using Json = nlohmann::json;
using test::Outcome;

// Three trips of h += w, so h = x + 3 w; loss = mean(h^2).
constexpr const char* kModel = R"(
  op { type: "Copy" input: "x" output: "h" }
  op { type: "ConstantFill" output: "left" arg { name: "value" f: 3 } }
  op { type: "ConstantFill" output: "one" arg { name: "value" f: 1 } }
  op { type: "While" input: "more"
       arg { name: "cond_net" n { op { type: "GE" input: ["left", "one"] output: "more" } } }
       arg { name: "loop_net" n { op { type: "Add" input: ["h", "w"] output: "h" }
                                  op { type: "Sub" input: ["left", "one"] output: "left" } } } }
  op { type: "Sqr" input: "h" output: "squares" }
  op { type: "AveragedLoss" input: "squares" output: "loss" }
  external_output: "loss")";

constexpr const char* kInit = R"(
  op { type: "ConstantFill" output: "w" arg { name: "value" f: 1 } }
  op { type: "ConstantFill" output: "version" arg { name: "value" i: 7 } arg { name: "dtype" i: 2 } })";

class Cli : public test::CommandLine {
 protected:
  Cli() {
    scratch.write("model.pbtxt", kModel);
    scratch.write("init.pbtxt", kInit);
    const Tensor x = Tensor::from<float>({2}, {-1, 1});
    save_tensor(x, scratch.path("x.npy"));
    save_tensor(Tensor::from<float>({3}, {3, 3, 6}), scratch.path("test.npy"));
    save_tensors({{"x", x}, {"w", Tensor::scalar(2.0F)}, {"unread", x}}, scratch.path("in.npz"));
  }
};

testing::AssertionResult has(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
}

TEST_F(Cli, RefusesAFedSeedThatTheModelOverwrites) {
  const Outcome outcome = backflow("run model.pbtxt --inputs in.npz --input squares=x.npy --loss h=squares --wrt w");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "the seed cannot be called \"squares\""));
}

TEST_F(Cli, CheckValidatesAndComparesGradients) {
  EXPECT_TRUE(has(output_of("check model.pbtxt"), "valid"));
  // Two elements of x and one of w, at two orders.
  EXPECT_TRUE(
      has(output_of("check model.pbtxt --inputs in.npz --loss loss --wrt x --wrt w --order 2"), "6 derivatives"));
  scratch.write("typo.pbtxt", R"(op { type: "Sigmiod" input: "x" output: "y" })");
  const Outcome outcome = backflow("check typo.pbtxt");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "Sigmoid"));
}

TEST_F(Cli, CheckNamesTheDomainOfAnOperatorAndNoFarFetchedOne) {
  scratch.write("einsum.pbtxt", R"(op { type: "Einsum" input: "x" output: "y" })");
  EXPECT_TRUE(has(backflow("check einsum.pbtxt").err, R"(domain: "onnx")"));
  scratch.write("other.pbtxt", R"(op { type: "Zwosum" input: "x" output: "y" })");
  const Outcome outcome = backflow("check other.pbtxt");
  EXPECT_TRUE(has(outcome.err, "Zwosum"));
  EXPECT_FALSE(has(outcome.err, "Did you mean"));
}

TEST_F(Cli, CheckRefusesALoopThatCannotEnd) {
  scratch.write("stuck.pbtxt", R"(op { type: "If" input: "c" arg { name: "then_net" n {
    op { type: "While" input: "go" output: "go"
         arg { name: "cond_net" n { op { type: "LT" input: ["i", "n"] output: "goo" } } }
         arg { name: "loop_net" n { op { type: "Add" input: ["i", "one"] output: "i" } } } } } } })");
  const Outcome outcome = backflow("check stuck.pbtxt");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, R"(writes its condition "go")"));
}

TEST_F(Cli, OpsListsAndDescribesOperators) {
  for (const char* name : {"While", "SoftmaxWithLoss", "Push"}) EXPECT_TRUE(has(output_of("ops"), name));
  EXPECT_TRUE(has(output_of("ops FC"), "axis_w"));
  EXPECT_EQ(backflow("ops Sigmiod").status, 1);
}

TEST_F(Cli, PrintsHelpAndVersion) {
  EXPECT_TRUE(has(output_of("--help"), "train"));
  EXPECT_TRUE(has(output_of("train --help"), "--epochs"));
  EXPECT_TRUE(output_of("--version").starts_with("backflow 0."));
}

TEST_F(Cli, RunWritesFetchesAndGradients) {
  // The fed w = 2 replaces that of the init net.
  const TensorMap expected{{"h", Tensor::from<float>({2}, {5, 7})},
                           {"grad/w", Tensor::scalar(36.0F)},
                           {"grad/unread", Tensor::zeros(DType::kFloat32, {2})}};
  for (const std::string mode : {"--threads 1", "--reference", "--repeat 3"}) {
    EXPECT_EQ(output_of("run --fetch h --wrt w model.pbtxt --init init.pbtxt --inputs in.npz --loss loss --wrt unread "
                        "--out out.npz " +
                        mode),
              "");
    EXPECT_EQ(load_tensors(scratch.path("out.npz")), expected) << mode;
  }
}

TEST_F(Cli, RunDefaultsToTheOutputsAndTheParameters) {
  EXPECT_EQ(output_of("run model.pbtxt --init init.pbtxt --input x=x.npy --loss loss"),
            "grad/w: float32[] {18}\nloss: float32[] {10}\n");
}

TEST_F(Cli, RepeatedRunsShareAWorkspace) {
  scratch.write("square.pbtxt", R"(op { type: "Sqr" input: "w" output: "w" })");
  // The third run starts from w = 16.
  EXPECT_EQ(output_of("run square.pbtxt --inputs in.npz --repeat 3 --fetch w --loss w --wrt w"),
            "grad/w: float32[] {32}\nw: float32[] {256}\n");
}

TEST_F(Cli, GradWritesANetThatRuns) {
  for (const std::string file : {"back.pbtxt", "back.pb"}) {
    const Json report = Json::parse(output_of("grad model.pbtxt --loss loss --wrt w --json --out " + file));
    EXPECT_EQ(report.at("gradients"), Json({{"w", "w_grad"}}));
    EXPECT_GT(report.at("seconds"), 0);
    EXPECT_EQ(output_of("run " + file + " --inputs in.npz --fetch w_grad"), "w_grad: float32[] {36}\n");
  }
}

// loss = 1 + 9 w^2, so a step at the rate 1/36 halves w.
constexpr const char* kHalving = " --loss loss --optimizer sgd --lr 0.027777778 ";

TEST_F(Cli, BenchTakesExactlyTheStepsAskedFor) {
  const Json report =
      Json::parse(output_of("bench model.pbtxt --inputs in.npz --wrt w --steps 5 --json" + std::string(kHalving)));
  ASSERT_EQ(report.at("first_losses").size(), 3);
  EXPECT_NEAR(report["first_losses"][0], 37, 1e-5);
  EXPECT_NEAR(report["first_losses"][2], 3.25, 1e-5);
  EXPECT_NEAR(report.at("last_loss"), 1 + 9.0 / 64, 1e-5);
  EXPECT_GT(report.at("step_seconds"), 0);
  EXPECT_TRUE(Json::parse(output_of("bench model.pbtxt --inputs in.npz --json")).at("last_loss").is_null());
}

TEST_F(Cli, BenchRunsAModelWhoseDataIsAParameter) {
  scratch.write("sine.pbtxt", R"(op { type: "Sin" input: "data" output: "y" })");
  scratch.write("data.pbtxt", R"(op { type: "UniformFill" output: "data" arg { name: "shape" ints: 5000 } })");
  EXPECT_TRUE(has(backflow("bench sine.pbtxt --init data.pbtxt --steps 3 --profile").err, "Sin"));
}

TEST_F(Cli, BenchFeedsAnOverwrittenInputAgain) {
  scratch.write("spoil.pbtxt", R"(op { type: "Add" input: ["x", "w"] output: "x" })");
  const Json report =
      Json::parse(output_of("bench spoil.pbtxt --inputs in.npz --loss x --wrt w --lr 0 --steps 3 --json"));
  EXPECT_EQ(report.at("first_losses"), Json({4, 4, 4}));
}

TEST_F(Cli, TrainReportsAndSavesEveryParameter) {
  const std::string train =
      "train model.pbtxt --init init.pbtxt --data x=x.npy --test x=test.npy --metric h "
      "--batch 2 --epochs 2" +
      std::string(kHalving);
  for (const std::string file : {"w.safetensors", "w.npz", "w.pbtxt"}) {
    const Outcome outcome = backflow(fmt::format("{} --json --out {}", train, file));
    EXPECT_TRUE(has(outcome.err, "w float32[]\nepoch 1/2  loss 10.0000  h 3.0000"));
    const Json report = Json::parse(outcome.out);
    EXPECT_EQ(report.at("steps"), 2);
    EXPECT_NEAR(report.at("train").at("loss"), 3.25, 1e-5);
    EXPECT_NEAR(report.at("test").at("h"), 4.75, 1e-5);
    output_of("run model.pbtxt --input x=x.npy --fetch w --fetch version --out out.npz --init " + file);
    const TensorMap saved = load_tensors(scratch.path("out.npz"));
    EXPECT_NEAR(saved.at("w").item<double>(), 0.25, 1e-6);
    EXPECT_EQ(saved.at("version"), Tensor::scalar(7));
  }
  EXPECT_TRUE(output_of(train).ends_with("test loss: 24.5625\ntest h: 4.7500\n"));
}

TEST_F(Cli, JsonHoldsAnyName) {
  scratch.write("odd.pbtxt", R"(op { type: "Sin" input: "a\"\\\n\377" output: "y" })");
  const Json report = Json::parse(output_of("grad odd.pbtxt --loss y --wrt 'a\"\\\n\377' --out odd.pb --json"));
  EXPECT_TRUE(report.at("gradients").contains("a\"\\\nÿ"));
}

TEST_F(Cli, JsonKeepsTheOrderOfKeysAndEveryDigit) {
  scratch.write("two.pbtxt", R"(op { type: "Mul" input: ["z", "é"] output: "a" })");
  EXPECT_TRUE(output_of("grad two.pbtxt --loss a --wrt é --wrt z --out two.pb --json")
                  .starts_with(R"({"gradients":{"é":"é_grad","z":"z_grad"},"seconds":)"));
  save_tensors({{"z", Tensor::scalar(0.1)}, {"é", Tensor::scalar(3.0)}}, scratch.path("two.npz"));
  const Json report = Json::parse(output_of("bench two.pbtxt --inputs two.npz --loss a --wrt z --steps 1 --json"));
  EXPECT_EQ(report.at("last_loss").get<double>(), 0.1 * 3.0);
}

TEST_F(Cli, HasTheLibrarysVersionLimitsAndOpsets) {
  EXPECT_EQ(output_of("--version"), fmt::format("backflow {}.{}.{}\n", BACKFLOW_VERSION / 10000,
                                                BACKFLOW_VERSION / 100 % 100, BACKFLOW_VERSION % 100));
  EXPECT_TRUE(has(backflow("ops --limit none=1").err, fmt::format("one of {}, not", fmt::join(kLimitNames, ", "))));
}

TEST_F(Cli, EveryTableIsReadInTheEncodingThatIsNamed) {
  // In Shift JIS the first column is called 表, whose second byte is a backslash.
  scratch.write("jis.csv", "\x95\x5c,id\n-1,\x8e\x52\n1,\x90\xec\n");
  const std::string model = " model.pbtxt --init init.pbtxt --encoding SHIFT_JIS ";
  EXPECT_EQ(output_of("run" + model + "--input x=jis.csv:表"), "loss: float32[] {10}\n");
  EXPECT_EQ(output_of("eval" + model + "--loss loss --data x=jis.csv:表"), "loss: 10.0000\n");
  EXPECT_TRUE(has(output_of("train" + model + "--loss loss --lr 0 --data x=jis.csv:表 --test x=jis.csv:表"),
                  "test loss: 10.0000"));
  output_of("predict" + model + "--data x=jis.csv:表 --fetch h --keep id --out out.csv");
  EXPECT_EQ(load_table(scratch.path("out.csv")).text("id"), (std::vector<std::string>{"山", "川"}));
  EXPECT_EQ(backflow("run model.pbtxt --init init.pbtxt --input x=jis.csv:表").status, 1);
  EXPECT_TRUE(
      has(backflow("run model.pbtxt --input x=jis.csv --encoding klingon").err, "no text encoding \"klingon\""));
}

TEST_F(Cli, WarnsOfCaffe2sBackwardLoop) {
  scratch.write("saved.pbtxt", R"(op { type: "While" input: "more" is_gradient_op: true
    arg { name: "loop_net" n { op { type: "Do" input: "scope" output: "scope" is_gradient_op: true
                                    arg { name: "net" n {} } } } } })");
  EXPECT_TRUE(has(backflow("run saved.pbtxt").err, "only one trip's weight gradient"));
  output_of("grad model.pbtxt --loss loss --wrt w --out ours.pb");
  EXPECT_EQ(backflow("run ours.pb --inputs in.npz").err, "");
}

TEST_F(Cli, FailuresHaveTheirStatusAndTouchNoFile) {
  const std::string train = "train model.pbtxt --init init.pbtxt --loss loss --data x=x.npy ";
  const std::tuple<std::string, int, std::string_view> cases[] = {
      {"", 2, "a command is needed"},
      {"trian model.pbtxt", 2, "Did you mean \"train\"?"},
      {"run", 2, "MODEL"},
      {"run model.pbtxt --fetsh h", 2, "Did you mean \"--fetch\"?"},
      {"run model.pbtxt --repeat 0", 2, "--repeat takes a whole number from 1, not \"0\""},
      {"run model.pbtxt --input x.npy", 2, "BLOB=FILE"},
      {"run model.pbtxt --wrt w", 2, "--wrt needs --loss"},
      {"run model.pbtxt --out out.txt", 2, ".npz"},
      {"grad model.pbtxt --loss loss --out out.pb", 2, "--wrt"},
      {train + "--optimizer lion", 2, "one of sgd"},
      {train + "--lr 0,1", 2, "--lr takes a number"},
      {train + "--momentum 0.5", 2, "--optimizer momentum"},
      {train + "--betas 0.9", 2, "two numbers"},
      {train + "--betas 0.9,1", 2, "two numbers"},
      {train + "--optimizer sgd --betas 0.9,0.99", 2, "--betas needs --optimizer adam"},
      {train + "--optimizer sgd --epsilon 0.1", 2, "--epsilon needs"},
      {train + "--micro-batch 0", 2, "a whole number from 1"},
      {train + "--test y=x.npy", 2, "\"x\" has --data but no --test"},
      {"run absent.pbtxt --out older.npz", 1, "absent.pbtxt"},
      {"run model.pbtxt --input x=x.npy --out older.npz", 1, "\"w\""},
      {"run model.pbtxt --inputs in.npz --fetch lose --out new.npz", 1, "\"lose\""},
      {"run model.pbtxt --inputs in.npz --loss loss --wrt ww --out new.npz", 1, "\"ww\""},
      {"run model.pbtxt --inputs in.npz >/dev/full", 1, "standard output"},
      {train + "--out absent/w.npz", 1, "absent/w.npz"},
      {train + "--test x=integers.npy --out older.npz", 1, "on the --test data"},
      {train + "--optimizer sgd --lr 1e30 --epochs 3 --json --out older.npz", 1, "step 2"},
  };
  scratch.write("older.npz", "older");
  save_tensor(Tensor::zeros(DType::kInt32, {2}), scratch.path("integers.npy"));
  const std::vector<std::string> files = scratch.files();
  for (const auto& [words, status, cause] : cases) {
    const Outcome outcome = backflow(words);
    EXPECT_EQ(outcome.status, status) << words;
    EXPECT_EQ(outcome.out, "") << words;
    EXPECT_TRUE(has(outcome.err, cause)) << words;
  }
  EXPECT_EQ(shell("ulimit -f 0; '" BACKFLOW_BINARY "' run model.pbtxt --inputs in.npz --out older.npz").status, 1);
  EXPECT_EQ(scratch.files(), files);
  EXPECT_EQ(read_file(scratch.path("older.npz")), "older");
}

TEST_F(Cli, NestedNetExampleGivesItsGradient) {
  EXPECT_EQ(shell("'" BACKFLOW_EXAMPLES_BUILT "/nested_net' nested.pbtxt").out, "y = 12, dy/dw = 14\n");
  EXPECT_GT(load_net(scratch.path("nested.pbtxt")).operators.size(), 2);
}

TEST_F(Cli, ExampleModelsLearn) {
  // Class k lights up row 2 k of the image.
  constexpr int64_t kRows = 20;
  Tensor images = Tensor::zeros(DType::kUint8, {kRows, 28, 28});
  Tensor labels = Tensor::zeros(DType::kUint8, {kRows});
  for (int64_t row = 0; row < kRows; ++row) {
    labels.mutable_data<uint8_t>()[row] = row % 10;
    std::fill_n(images.mutable_data<uint8_t>() + (row * 28 + row % 10 * 2) * 28, 28, 255);
  }
  save_tensor(images, scratch.path("images.npy"));
  save_tensor(labels, scratch.path("labels.npy"));
  for (const std::string name : {"adaptive", "convnet"}) {
    const std::string model = BACKFLOW_EXAMPLES "/fashion_mnist/" + name;
    const Outcome first = shell(fmt::format(
        "'{0}/train_model' '{1}.pbtxt' '{1}_init.pbtxt' images.npy labels.npy w.npz", BACKFLOW_EXAMPLES_BUILT, model));
    ASSERT_EQ(first.status, 0) << first.err;
    const Json report = Json::parse(output_of(
        fmt::format("train '{}.pbtxt' --init w.npz --data image=images.npy --data label=labels.npy --epochs 8 "
                    "--test image=images.npy --test label=labels.npy --loss loss --metric accuracy --json",
                    model)));
    EXPECT_EQ(report.at("test").at("accuracy"), 1) << name;
  }
  const Json report =
      Json::parse(output_of(fmt::format("train '{0}.pbtxt' --init '{0}_init.pbtxt' --data image=images.npy --data "
                                        "label=labels.npy --epochs 30 --lr 0.005 --loss loss "
                                        "--metric accuracy --metric top --per-example --json",
                                        BACKFLOW_EXAMPLES "/fashion_mnist/experts")));
  EXPECT_EQ(report.at("train").at("accuracy"), 1);
  EXPECT_NEAR(report.at("train").at("top"), 0.4, 1e-9);  // The images of one batch take different branches.
}

}  // namespace
}  // namespace backflow
