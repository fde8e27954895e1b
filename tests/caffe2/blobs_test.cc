// Caffe2's operators that only manage blobs, and init nets.
#include <backflow/io.h>

#include <cmath>

#include "controlflow/dataflow.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "train/model.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

TEST(Caffe2Blobs, PassThroughDevicesAndAreFreedWithoutATrace) {
  Net net;
  net.add("CopyCPUToGPU", {"x"}, {"there"});
  net.add("Alias", {"there"}, {"same"});
  net.add("Sqr", {"same"}, {"square"});
  net.add("Free", {"there", "same"}, {"there", "same"});
  net.add("CopyGPUToCPU", {"square"}, {"y"});
  net.add("Print", {"y"}, {});
  EXPECT_EQ(final_outputs(net), Names{"y"});
  const TensorMap inputs{{"x", floats({}, {3})}};
  EXPECT_EQ(compiled(differentiate(net, {{"y"}, {"x"}}).net, inputs, {"y", "x_grad"}),
            (TensorMap{{"y", floats({}, {9})}, {"x_grad", floats({}, {6})}}));
  Workspace workspace;
  workspace.set(inputs);
  testing::internal::CaptureStderr();
  run(net, workspace);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "y: " + to_string(floats({}, {9})) + "\n");
}

TEST(Caffe2Blobs, AWriteThatCaffe2WouldShowThroughAnAliasIsRefused) {
  Net net;
  net.add("Alias", {"x"}, {"same"});
  net.add("Relu", {"same"}, {"same"});
  net.add("Sqr", {"same"}, {"y"});
  EXPECT_NO_THROW(validate(net));
  net.add("Add", {"x", "y"}, {"z"});
  EXPECT_TRUE(fails_with([&] { validate(net); }, {"Add", R"(reads "x" after "same" was written)"}));
}

TEST(Caffe2Blobs, ScopesAreNoOutputs) {
  Net net{.outputs = {"y", "scope"}};
  net.add("CreateScope", {}, {"scope"});
  net.add_if("c", [](Net& then) { then.add("Copy", {"x"}, {"y"}); });
  EXPECT_EQ(final_outputs(net), Names{"y"});
  EXPECT_EQ(conditional_blobs(net), Names{"y"});
}

TEST(Caffe2Blobs, Log1pKeepsItsDigitsNearZero) {
  Net net;
  net.add("Log1p", {"x"}, {"y"});
  for (const float x : {1e-20F, -1e-7F, 1e-3F, 0.49F, -0.5F, 1e30F}) {
    EXPECT_FLOAT_EQ(compiled(net, {{"x", floats({}, {x})}}, {"y"}).at("y").item<float>(), std::log1p(x));
  }
}

TEST(InitNets, HoldEveryTypeOfCaffe2InItsOwnOperators) {
  TensorMap tensors{{"digits", Tensor::from<double>({5}, {0.1, -1e-12 / 3, -0.0, 1e30, INFINITY})},
                    {"long", ints({(int64_t{1} << 60) + 1})},
                    {"none", Tensor::zeros(DType::kUint8, {0, 2})}};
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kInt8, DType::kInt16, DType::kInt32, DType::kUint8,
                            DType::kUint16, DType::kBool}) {
    tensors[std::string(to_string(dtype))] = ints({0, -100, 127}).cast(dtype);
  }
  const auto expect_kept = [&](bool is_plain) {
    const std::string text = to_text(init_net(tensors));
    EXPECT_EQ(text.find("domain") == std::string::npos, is_plain);
    Workspace workspace;
    run(parse_net(text), workspace);
    for (const auto& [name, tensor] : tensors) EXPECT_EQ(workspace.tensor(name), tensor) << name;
  };
  expect_kept(true);
  tensors.insert(
      {{"tiny", Tensor::scalar(1e-300)}, {"huge", Tensor::scalar(1e300)}, {"wide", Tensor::scalar(UINT64_MAX)}});
  expect_kept(false);
}

TEST(InitNets, MayCarryStringsAndOldDeviceNumbers) {
  const Net net = parse_net(R"(device_option { cuda_gpu_id: 2 }
    op { type: "GivenTensorStringFill" output: "labels" arg { name: "shape" ints: 1 } arg { name: "values" strings: "cat" } }
    op { type: "ConstantFill" output: "w" device_option { device_type: 1 cuda_gpu_id: 3 } })");
  EXPECT_EQ(interpreted(net, {}, {"w"}).at("w"), floats({}, {0}));
  for (const char* spelt : {"device_id: 2", "device_id: 3"}) EXPECT_NE(to_text(net).find(spelt), std::string::npos);
}

}  // namespace
}  // namespace backflow::test
