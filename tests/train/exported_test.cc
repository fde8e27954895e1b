// Fine-tuning what an exporter has merged, split, frozen or left in training mode.
#include <backflow/backflow.h>
#include <fmt/format.h>

#include <cmath>

#include "tests/cli/command_line.h"
#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "train/model.h"
#include "train/ties.h"

namespace backflow::test {
namespace {

Text weight(const Text& name, const Text& dims, const Text& values) {
  return fmt::format("initializer {{ name: '{}' data_type: 1 dims: [{}] float_data: [{}] }}", name, dims, values);
}

Text property(const Text& key, const Text& value) {
  return fmt::format(R"(metadata_props {{ key: "{}" value: "{}" }})", key, value);
}

Text signature(const Text& lines) { return property("pkg.torch.export.ExportedProgram.graph_signature", lines); }

std::string doubts(const Net& net) {
  std::string all;
  for (const std::string& doubt : doubts_about_ties(net, choose_parameters(net, net.initializers, {}))) all += doubt;
  return all;
}

class Exported : public CommandLine {
 protected:
  Exported() {
    save_tensor(floats({2, 1}, {1, 3}), scratch.path("x.npy"));
    save_tensor(floats({2, 1}, {0, 0}), scratch.path("t.npy"));
  }

  Outcome fit(const std::string& flags) const {
    return backflow("train model.onnx --data x=x.npy --data t=t.npy --criterion mse --target t --optimizer sgd " +
                    flags);
  }
  Tensor predicted(const std::string& model) const {
    output_of("predict " + model + " --data x=x.npy --fetch y --out y.npz");
    return load_tensors(scratch.path("y.npz")).at("y");
  }
};

// y = x * a + b, from a = b = 1. The loss has the slopes 14 and 6.
TEST_F(Exported, MergedWeightsAreReportedAndCanBeUntied) {
  const Text nodes = node("Identity", "a", "b") + node("Mul", "x a", "h") + node("Add", "h b", "y");
  scratch.write("model.onnx", model_bytes(graph("x", weight("a", "1", "1") + nodes, "y")));
  const std::string warning = fit("--lr 0.125 --out tied.npz").err;
  EXPECT_TRUE(mentions(warning, R"("b" is a copy of "a")"));
  EXPECT_TRUE(mentions(warning, "keep_initializers_as_inputs=True"));
  EXPECT_EQ(load_tensors(scratch.path("tied.npz")), (TensorMap{{"a", floats({1}, {-1.5})}}));

  EXPECT_FALSE(mentions(fit("--lr 0.125 --untie a --out apart.npz").err, "warning"));
  fit("--lr 0.125 --untie '*' --out apart.onnx");
  const TensorMap apart{{"a", floats({1}, {-0.75})}, {"b", floats({1}, {0.25})}};
  EXPECT_EQ(load_tensors(scratch.path("apart.npz")), apart);
  EXPECT_EQ(load_net(scratch.path("apart.onnx")).initializers, apart);
  for (const char* model : {"apart.onnx", "model.onnx --init apart.npz"}) {
    EXPECT_EQ(predicted(model), floats({2, 1}, {-0.5, -2})) << model;
  }
  EXPECT_TRUE(mentions(fit("--untie h").err, "nothing to untie"));
}

TEST(Ties, ABiasThatSharesItsZerosWithAStatisticIsReported) {
  const Text weights = weight("gain", "1", "2") + weight("bias", "1", "0") + weight("var", "1", "1");
  Net net = load_model(graph(
      "x", weights + node("Identity", "bias", "mean") + node("BatchNormalization", "x gain bias mean var", "y"), "y"));
  EXPECT_TRUE(mentions(doubts(net), R"("mean" is a copy of "bias")"));
  untie(net, {"bias"});
  EXPECT_EQ(choose_parameters(net, net.initializers, {}), (std::vector<std::string>{"bias", "gain"}));
  EXPECT_EQ(doubts(net), "");
}

TEST(Ties, AMergeWithoutAnAliasShowsInTheListOfParameters) {
  const Text nodes = weight("one.gain", "2", "1, 1") + node("Mul", "x one.gain", "h", "name: '/one/Mul'") +
                     node("Mul", "h one.gain", "y", "name: '/two/Mul'");
  const Text first = R"(p_one_gain: PARAMETER target='one.gain'\n)";
  EXPECT_EQ(doubts(load_model(graph("x", nodes, "y") + signature(first))), "");
  const std::string warning =
      doubts(load_model(graph("x", nodes, "y") + signature(first + "p_two_gain: PARAMETER target='two.gain'")));
  EXPECT_TRUE(mentions(warning, R"("two.gain" seems to have been merged into "one.gain")"));
  EXPECT_TRUE(mentions(warning, "optimize=False"));
}

TEST(Ties, ATableAndItsTransposeWereOneWeight) {
  const auto with_head = [](const Text& values) {
    const Text nodes = node("Gather", "table x", "h") + node("MatMul", "h head", "y");
    return doubts(load_model(
        graph("x", weight("table", "3, 2", "1, 2, 3, 4, 5, 6") + weight("head", "2, 3", values) + nodes, "y")));
  };
  EXPECT_TRUE(mentions(with_head("1, 3, 5, 2, 4, 6"), "do_constant_folding=False"));
  EXPECT_EQ(with_head("1, 2, 3, 4, 5, 6"), "");
}

TEST(Buffers, AreKnownByTheExportersNotesByNameOrByTheirInfinities) {
  Text weights = weight("mask", "2", "0, -inf");
  for (const char* name : {"w", "scale", "folded_w", "folded_scale", "rotary.inv_freq"})
    weights += weight(name, "2", "1, 2");
  const auto folded = [](const Text& name, const Text& sources) {
    return "value_info { name: '" + name + "' " + property("pkg.onnxscript.optimizer.folded_from", sources) + "}";
  };
  const Net net =
      load_model(graph("x", weights + node("Sum", "x w scale folded_w folded_scale rotary.inv_freq mask", "y"), "y") +
                 signature(R"(p_w: PARAMETER target='w'\nb_scale: BUFFER target='scale' persistent=True)") +
                 folded("folded_w", "['scale', 'w']") + folded("folded_scale", "['scale', 'val_3']"));
  using Words = std::vector<std::string>;
  EXPECT_EQ(choose_parameters(net, net.initializers, {}), (Words{"folded_w", "w"}));
  EXPECT_EQ(choose_parameters(net, net.initializers, {"scale", "rotary"}), (Words{"scale", "rotary.inv_freq"}));
}

// One step takes the statistics from 0 and 1 half way to the batch's 2 and 1.
TEST_F(Exported, AModelInTrainingModeCanBeWrittenForInference) {
  const Text weights = weight("gain", "1", "1") + weight("bias", "1", "0") + weight("mean", "1", "0") +
                       weight("var", "1", "1") + weight("ratio", "", "0.5") +
                       "initializer { name: 'on' data_type: 9 int32_data: 1 }";
  const Text settings =
      attribute("training_mode", "i: 1") + attribute("momentum", "f: 0.5") + attribute("epsilon", "f: 0");
  const Text nodes = node("BatchNormalization", "x gain bias mean var", "h new_mean new_var", settings) +
                     node("Dropout", "h ratio on", "y");
  scratch.write("model.onnx", model_bytes(graph("x", weights + nodes, "y new_mean")));
  EXPECT_TRUE(mentions(fit("--output y --lr 0 --out tuned.onnx").err, "--for-inference"));
  EXPECT_FALSE(mentions(fit("--output y --lr 0 --for-inference --out served.onnx").err, "warning"));
  const Net served = load_net(scratch.path("served.onnx"));
  EXPECT_FALSE(is_in_training_mode(served));
  const TensorMap results = interpreted(served, {{"x", floats({2, 1}, {1, 3})}}, {"y", "new_mean"});
  EXPECT_TRUE(is_close(results.at("y"), floats({2, 1}, {0, 2})));
  EXPECT_TRUE(is_close(results.at("y"), predicted("tuned.onnx")));
  EXPECT_EQ(results.at("new_mean"), floats({1}, {1}));
  EXPECT_EQ(fit("--output y --for-inference --out w.npz").status, 2);
}

// The data comes through a pipe, which is opened after the model has been read.
TEST_F(Exported, ASourceThatHasGoneOrChangedIsNamedAndTheWeightsAreKept) {
  const auto model = [](const char* type) {
    return model_bytes(graph("x", weight("a", "1", "1") + node(type, "x a", "y"), "y"));
  };
  scratch.write("other.onnx", model("Add"));
  for (const auto& [mishap, message] :
       {std::pair("rm model.onnx", "model.onnx has gone"), {"cp other.onnx model.onnx", "another model"}}) {
    scratch.write("model.onnx", model("Mul"));
    const Outcome outcome = shell(fmt::format(
        "rm -f pipe.npy; mkfifo pipe.npy; (exec 3>pipe.npy; {}; cat x.npy >&3) & "
        "'{}' train model.onnx --data x=pipe.npy --data t=t.npy --criterion mse --target t --optimizer sgd --lr 0.125 "
        "--out tuned.onnx; mv rescued-* kept.safetensors",
        mishap, BACKFLOW_BINARY));
    EXPECT_TRUE(mentions(outcome.err, message));
    EXPECT_EQ(load_tensors(scratch.path("kept.safetensors")).at("a"), floats({1}, {-0.25}));
  }
}

TEST_F(Exported, TrainingAndEvaluationSayWhenOneBranchDecidesForABatch) {
  const Text nodes = node("ReduceSum", "x", "total") + node("Greater", "total a", "c") +
                     node("If", "c", "y",
                          subgraph("then_branch", "", node("Mul", "x a", "p"), "p") +
                              subgraph("else_branch", "", node("Neg", "x", "q"), "q"));
  scratch.write("model.onnx", model_bytes(graph("x", weight("a", "1", "1") + nodes, "y")));
  const std::string eval = "eval model.onnx --data x=x.npy --data t=t.npy --criterion mse --target t ";
  const std::string errors = fit("--test x=x.npy --test t=t.npy").err;
  EXPECT_TRUE(mentions(errors, "decides once for up to 2 rows"));
  EXPECT_EQ(errors.find("decides once"), errors.rfind("decides once"));
  EXPECT_TRUE(mentions(backflow(eval).err, "decides once for up to 2 rows"));
  for (const std::string flag : {"--per-example", "--batch 1"}) {
    EXPECT_FALSE(mentions(fit(flag).err + backflow(eval + flag).err, "warning"));
  }
}

}  // namespace
}  // namespace backflow::test
