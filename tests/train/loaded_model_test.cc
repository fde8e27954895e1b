// What the command line does, done through the installed headers.
#include <backflow/backflow.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "data/formats.h"
#include "runtime/file.h"
#include "tests/onnx_import/models.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

using Words = std::vector<std::string>;

// y = w x, with w = 2.
std::string scaling_onnx(const std::string& where = "float_data: 2") {
  return model_bytes(graph("x", node("Mul", "x w", "y"), "y") + "initializer { name: 'w' data_type: 1 dims: 1 " +
                     where + " }");
}

// loss = mean((w x)^2), with w = 2.
Net squares_net() {
  Net net;
  net.initializers = {{"w", floats({1}, {2})}};
  net.add("Mul", {"x", "w"}, {"y"}).scope = "Scale";
  net.add("Sqr", {"y"}, {"squares"});
  net.add("AveragedLoss", {"squares"}, {"loss"});
  return net;
}

testing::AssertionResult is_refused(const std::function<void()>& action, std::string_view cause) {
  try {
    action();
  } catch (const Error& error) {
    return testing::AssertionResult(std::string_view(error.what()).find(cause) != std::string::npos) << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

TEST(FromMemory, ReadsEachFormatOfAFile) {
  const Scratch scratch;
  save_net(squares_net(), scratch.path("net.pb"));
  for (const std::string& bytes : {scaling_onnx(), read_file(scratch.path("net.pb")), to_text(squares_net())}) {
    EXPECT_EQ(compiled(load_net_from_memory(bytes), {{"x", floats({1}, {3})}}, {"y"}).at("y"), floats({1}, {6}));
  }
  EXPECT_TRUE(is_refused([] { load_net_from_memory(scaling_onnx().substr(0, 30)); }, "cut short"));
}

TEST(FromMemory, ReadsNoFileForExternalData) {
  const std::string bytes = scaling_onnx("data_location: 1 external_data { key: 'location' value: 'w.bin' }");
  EXPECT_TRUE(is_refused([&] { load_net_from_memory(bytes); }, "\"w\" is in an external file"));
}

TEST(SavedWeights, KeepTheFormatOfTheirMetadataAndNothingElse) {
  const Scratch scratch;
  const std::string path = scratch.path("w.safetensors");
  OutputFile file(path);
  data::write_safetensors_with({{"format", "pt"}, {"checksum", "1"}}, squares_net().initializers, file);
  file.commit();
  LoadedModel(squares_net(), {.init = path}).save(path);
  EXPECT_NE(read_file(path).find(R"("__metadata__":{"format":"pt"})"), std::string::npos);
}

TEST(ClassColumns, WarnThatTheyIgnoreNoLabel) {
  const Scratch scratch;
  for (const std::string label : {"-100", "-1"}) {
    const std::string path = scratch.write("rows.csv", "x,t\n1,0\n2," + label + "\n");
    std::string warnings;
    LoadedModel::Options options{.criterion = Criterion::kCrossEntropy, .target = "t"};
    options.training.on_warning = [&](const std::string& text) { warnings += text; };
    LoadedModel(load_net_from_memory(scaling_onnx()), options)
        .read_data({.data = {{"x", path, "x"}, {"t", path, "t@class"}}});
    EXPECT_EQ(warnings.find("-100 is the name of a class") != std::string::npos, label == "-100") << warnings;
  }
}

TEST(EvaluationMode, IsANetWithoutDropout) {
  Net net;
  net.add("Dropout", {"x"}, {"y", "mask"}, {{"ratio", 0.5}, {"is_test", 0}});
  const TensorMap inputs{{"x", random_tensor({64}, 1)}};
  EXPECT_NE(compiled(net, inputs, {"y"}).at("y"), inputs.at("x"));
  EXPECT_EQ(compiled(in_evaluation_mode(net), inputs, {"y"}).at("y"), inputs.at("x"));
}

TEST(Outlines, TellInputsParametersAndOutputsApart) {
  Net net = squares_net();
  net.inputs = {"unread"};
  net.add("Dropout", {"counts"}, {"dropped"}, {{"is_test", 0}});
  const NetOutline outline(net, {{"counts", ints({1})}}, {{"x", floats({3}, {1, 2, 3})}});
  EXPECT_EQ(outline.inputs(), (Words{"unread", "x"}));
  EXPECT_EQ(outline.outputs(), (Words{"loss", "dropped"}));
  const std::vector<NetOutline::Weight> weights = outline.parameters();
  ASSERT_EQ(weights.size(), 2);
  EXPECT_TRUE(weights[0].name == "counts" && !weights[0].is_trained);
  EXPECT_TRUE(weights[1].name == "w" && weights[1].is_trained && weights[1].scopes == Words{"Scale"});
  EXPECT_EQ(weights[1].value, floats({1}, {2}));
  EXPECT_TRUE(outline.text().find("  y: float32[3] = Mul(x, w)  in Scale\n") != std::string::npos) << outline.text();
}

TEST(Outlines, DrawTheBackwardPassIfAsked) {
  const Scratch scratch;
  const NetOutline outline(squares_net());
  outline.draw(scratch.path("forward.dot"));
  outline.draw(scratch.path("both.dot"), {.backward = {.losses = {"loss"}, .wrt = {"w"}}});
  EXPECT_EQ(read_file(scratch.path("forward.dot")).find("w_grad"), std::string::npos);
  EXPECT_NE(read_file(scratch.path("both.dot")).find("w_grad"), std::string::npos);
  EXPECT_TRUE(is_refused([&] { outline.draw(scratch.path("net.png")); }, ".dot or .svg"));
}

TEST(Outlines, SummariseEveryKindOfOperator) {
  std::map<std::pair<std::string, std::string>, OperatorSummary> types;
  for (const OperatorSummary& one : operator_summaries()) types[{one.domain, one.type}] = one;
  EXPECT_TRUE(types.at({"", "While"}).is_control_flow);
  EXPECT_EQ(types.at({"", "FC"}).inputs, "3");
  EXPECT_EQ(types.at({"onnx", "MatMul"}).inputs, "2");
  EXPECT_FALSE(types.at({"backflow", "Mul"}).is_control_flow);
}

TEST(Profiles, CountTheStepsThatRunWhileTheyLive) {
  const Scratch scratch;
  Workspace workspace;
  workspace.set("x", floats({2}, {1, 3}));
  const Program program = compile(squares_net(), {.fetch = {"y"}});
  program.run(workspace);
  const ProgramProfile profile;
  EXPECT_EQ(profile.text(), "");
  for (int i = 0; i < 3; ++i) program.run(workspace);
  const std::vector<ProgramProfile::Row> rows = profile.rows();
  const auto scale = std::ranges::find(rows, "Scale", &ProgramProfile::Row::scope);
  ASSERT_NE(scale, rows.end());
  EXPECT_EQ(scale->calls, 3);
  EXPECT_NE(profile.text().find("  Scale\n"), std::string::npos);
  profile.save_trace(scratch.path("trace.json"));
  EXPECT_NE(read_file(scratch.path("trace.json")).find(R"("scope":"Scale")"), std::string::npos);
}

// At x = {1, 3} the loss is 5 w^2, and its gradient 10 w.
LoadedModel fed_squares() {
  LoadedModel model(squares_net(), {.training = {.optimizer = Sgd{.rate = 0.05}}});
  model.workspace().set("x", floats({2}, {1, 3}));
  return model;
}

TEST(LoadedModels, RunCheckAndTime) {
  LoadedModel model = fed_squares();
  EXPECT_EQ(model.trained(), Words{"w"});
  EXPECT_EQ(model.outline().inputs(), Words{"x"});
  EXPECT_EQ(model.run({}), (TensorMap{{"loss", Tensor::scalar(20.0F)}}));
  EXPECT_EQ(model.run({.gradients = true}).at("grad/w"), floats({1}, {20}));
  const GradientCheck check = model.check(2);
  EXPECT_TRUE(check.holds() && check.compared > 0);
  const LoadedModel::Timing timing = fed_squares().bench(4);
  EXPECT_EQ(timing.first_losses, (std::vector<double>{20, 5, 1.25}));
  EXPECT_EQ(timing.last_loss, 0.3125);
}

TEST(LoadedModels, SaveWhatTheyTrainedInEveryForm) {
  const Scratch scratch;
  LoadedModel model(squares_net(), {.training = {.optimizer = Sgd{.rate = 0.05}}});
  const TensorMap rows{{"x", floats({2}, {1, 3})}};
  model.train({.rows = rows});
  const TensorMap trained{{"w", floats({1}, {1})}};
  EXPECT_EQ(model.parameters(), trained);
  EXPECT_EQ(model.export_options().parameters, trained);
  EXPECT_EQ(model.evaluate(rows).at("loss"), 5);
  for (const char* name : {"w.npz", "w.safetensors", "w.pbtxt", "w.pb"}) {
    model.save(scratch.path(name));
    EXPECT_EQ(LoadedModel(squares_net(), {.init = scratch.path(name)}).parameters(), trained) << name;
  }
  model.save(scratch.path("model.onnx"));
  EXPECT_EQ(compiled(load_net(scratch.path("model.onnx")), rows, {"loss"}).at("loss").item<float>(), 5);
  EXPECT_TRUE(is_refused([&] { model.check_save(scratch.path("w.csv")); }, "must end in"));
  EXPECT_TRUE(is_refused([&] { model.check_save(scratch.path("absent/w.npz")); }, "absent/w.npz"));
}

TEST(LoadedModels, TakeATableToPredictionsThroughASavedOnnxFile) {
  const Scratch scratch;
  const std::string table = scratch.write("old.csv", "size,price\n10,-3\n30,3\n");
  // Standardised, the sizes are -1 and 1. So the gradient is 2 (w - 3), and one step takes w to 3.
  LoadedModel model(
      scratch.write("model.onnx", scaling_onnx()),
      {.criterion = Criterion::kMeanSquaredError, .target = "price", .training = {.optimizer = Sgd{.rate = 0.5}}});
  model.train(model.read_data({.data = {{"x", table, "size"}, {"price", table, "price"}}, .standardize = true}));
  model.save(scratch.path("trained.onnx"));
  EXPECT_EQ(load_net(scratch.path("trained.onnx")).operators.size(), 1);

  const std::string fresh = scratch.write("new.csv", "id,size\na,40\n");
  LoadedModel again(scratch.path("trained.onnx"), {});
  for (LoadedModel* one : {&model, &again}) {
    one->predict({{"x", fresh}}, scratch.path("out.csv"), {}, {"id"});
    const Table out = load_table(scratch.path("out.csv"));
    EXPECT_EQ(out.columns(), (Words{"id", "y"}));
    EXPECT_NEAR(std::stod(out.text("y")[0]), 6, 1e-5);
  }
  EXPECT_TRUE(is_refused([&] { model.read_data({.data = {{"x", table}, {"x", table}}}); }, "twice"));
}

TEST(LoadedModels, KeepTheirWeightsIfALogCannotBeWritten) {
  const Scratch scratch;
  const std::string log = scratch.path("log.csv");
  const auto block_log = [&](const Progress&) { std::filesystem::create_directory(log); };
  LoadedModel model(squares_net(), {.training = {.optimizer = Sgd{.rate = 0.05}, .on_step = block_log, .logs = {log}}});
  EXPECT_THROW(model.train({.rows = {{"x", floats({2}, {1, 3})}}}), TrainingNotRecorded);
  EXPECT_EQ(model.parameters().at("w"), floats({1}, {1}));
}

}  // namespace
}  // namespace backflow::test
