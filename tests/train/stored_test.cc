// Files that earlier releases wrote. Never replace one: every version must open it.
//
// settle.onnx is a Loop of three trips with the buffer `inv_freq`. settle_format_N is its checkpoint after two epochs
// of kSettle, and settle_trained_N holds what the first release made of four: with the buffer trained, as it then was
// by default, and with it frozen.
#include <backflow/backflow.h>

#include "data/formats.h"
#include "tests/cli/command_line.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "train/fingerprint.h"

namespace backflow::test {
namespace {

constexpr const char* kSettle =
    "train settle.onnx --data x=stones.csv:length,mass --data label=stones.csv:kind@class --standardize "
    "--criterion cross-entropy --target label --lr 0.05 --batch 5 --checkpoint . --resume --out got.safetensors ";

class Stored : public CommandLine {
 protected:
  Stored() { shell("cp '" BACKFLOW_TRAIN_TESTS "'/stored/* ."); }

  TensorMap tensors(const std::string& name) const { return load_tensors(scratch.path(name + ".safetensors")); }
};

// It has had three steps of momentum on loss = x * w.
TEST_F(Stored, ACheckpointOfANetDefResumesAndRefusesAnotherNet) {
  const std::string stored = read_file(scratch.path("checkpoint_format_1.safetensors"));
  scratch.write("checkpoint-000000003.safetensors", stored);
  save_tensor(floats({2}, {1, 1}), scratch.path("ones.npy"));
  save_tensor(floats({1}, {100}), scratch.path("w.npy"));
  const std::string resume =
      "train line.pbtxt --input w=w.npy --data x=ones.npy --loss loss --wrt w --optimizer momentum --momentum 0.5 "
      "--lr 1 --batch 1 --epochs 2 --checkpoint . --resume --out w.safetensors";
  scratch.write("line.pbtxt", R"(op { type: "Add" input: ["x", "w"] output: "loss" })");
  EXPECT_TRUE(mentions(backflow(resume).err, "the model is not the same"));
  scratch.write("line.pbtxt", R"(op { type: "Mul" input: ["x", "w"] output: "loss" })");
  EXPECT_TRUE(mentions(output_of(resume), "train loss: -3.3750"));  // The mean of -2.5 and -4.25.
  EXPECT_EQ(tensors("w").at("w"), floats({1}, {-(1 + 1.5 + 1.75 + 1.875)}));

  std::string later = stored;
  constexpr std::string_view kVersion = R"("backflow_checkpoint":")";
  later[later.find(kVersion) + kVersion.size()] = '9';
  scratch.write("checkpoint-000000005.safetensors", later);
  EXPECT_TRUE(mentions(backflow(resume).err, "format version 9"));
}

TEST_F(Stored, CheckpointsOfALoopWithACriterionOnATableResume) {
  for (const std::string version : {"1", "2"}) {
    shell("rm -f checkpoint-*; cp settle_format_" + version + ".safetensors checkpoint-000000006.safetensors");
    EXPECT_TRUE(mentions(backflow(std::string(kSettle) + "--epochs 3").err, "resuming after step 6 "));
    EXPECT_TRUE(mentions(backflow(std::string(kSettle) + "--epochs 4").err, "resuming after step 9 "));
    const TensorMap got = tensors("got"), expected = tensors("settle_trained_" + version);
    for (const char* name : {"enter", "mix", "head", "inv_freq"}) {
      EXPECT_TRUE(is_close(got.at(name), expected.at(name), 1e-4)) << name << " " << version;
    }
  }
}

// The first release printed this loss for those weights.
TEST_F(Stored, WeightsKeepTheirClassesAndScales) {
  EXPECT_TRUE(mentions(output_of("eval settle.onnx --init settle_trained_1.safetensors --data x=stones.csv --data "
                                 "label=stones.csv --criterion cross-entropy --target label"),
                       "loss: 0.8531"));
}

TEST_F(Stored, ATrainingNetGivesTheGradientsOfItsModel) {
  const Net model = with_criterion(load_net(scratch.path("settle.onnx")), Criterion::kCrossEntropy, "label");
  const TensorMap inputs{{"x", random_tensor({3, 2}, 1)}, {"label", ints({2, 0, 1})}};
  const std::vector<std::string> fetch{"loss", "enter_grad", "mix_grad"};
  const TensorMap expected =
      interpreted(differentiate(model, {.losses = {"loss"}, .wrt = {"enter", "mix"}}).net, inputs, fetch);
  for (const auto& [name, tensor] : compiled(load_net(scratch.path("settle_gradient_1.pb")), inputs, fetch)) {
    EXPECT_TRUE(is_close(tensor, expected.at(name))) << name;
  }
}

TEST_F(Stored, AFingerprintOutlivesAChangeToWhatBackflowMakesOfAFile) {
  const Net model = load_net(scratch.path("settle.onnx"));
  const auto of = [](const Net& net, Criterion criterion = Criterion::kCrossEntropy) {
    return fingerprint(with_criterion(net, criterion, "label"), {{"x", random_tensor({3, 2}, 1)}}, {});
  };
  data::Metadata saved = of(model);
  EXPECT_EQ(saved.at("model/given"), "526a34a4") << "as in settle_format_2";
  saved["fixed/model"] = "#another";
  EXPECT_TRUE(compare_runs(saved, of(model)).empty());

  Net edited = model;
  edited.operators.front().type = "Gemm";
  EXPECT_TRUE(fails_with([&] { compare_runs(saved, of(edited)); }, {"model is not the same"}));
  EXPECT_TRUE(
      fails_with([&] { compare_runs(saved, of(model, Criterion::kMeanSquaredError)); }, {"model is not the same"}));

  std::erase_if(saved, [](const auto& text) { return text.first.starts_with("model/"); });  // As in version 1.
  EXPECT_TRUE(mentions(compare_runs(saved, of(model)).at(0), "only the parameters are compared"));
}

TEST(Fingerprints, OfVersion1OutliveTheOutputsThatAddIfLists) {
  Net net;
  net.add_if("c", [](Net& branch) { branch.add("Sin", {"w"}, {"loss"}); });
  Net released = net;
  released.operators[0].outputs.clear();
  data::Metadata saved = fingerprint(released, {}, {});
  std::erase_if(saved, [](const auto& text) { return text.first.starts_with("model/"); });
  EXPECT_TRUE(mentions(compare_runs(saved, fingerprint(net, {}, {})).at(0), "only the parameters are compared"));
}

// If a change to tracing moves this digest, raise kRevisionOfWrittenNets with it, or old checkpoints will be refused.
TEST(Fingerprints, OfTracedModelsStayWithinARevision) {
  const nn::Linear layer(2, 3);
  const auto loss = [&](const Array& x, const Array& label) {
    const Array h = cond(sum(x) > 0, [&] { return relu(layer(x)); }, [&] { return tanh(layer(x * 0.1)); });
    return cross_entropy(where(h > 1, 0.5, h), label);
  };
  const Net net = trace(loss, Input{"x", DType::kFloat32, {-1, 2}}, Input{"label", DType::kInt64, {-1}});
  EXPECT_EQ(std::pair(kRevisionOfWrittenNets, fingerprint(net, {}, {}).at("fixed/model")),
            std::pair(4, std::string("#b245a9a4")));
}

}  // namespace
}  // namespace backflow::test
