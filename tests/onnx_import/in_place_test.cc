// Large tensors pass between files and their own memory, and never through protobuf.
#include <backflow/io.h>
#include <fmt/format.h>

#include <filesystem>

#include "proto/formats.h"
#include "proto/onnx.pb.h"
#include "runtime/access.h"
#include "runtime/digest.h"
#include "runtime/file.h"
#include "runtime/provenance.h"
#include "tests/onnx_import/models.h"
#include "tests/support/errors.h"
#include "tests/support/limits.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

namespace fs = std::filesystem;
using onnx::pb::ModelProto;
using onnx::pb::TensorProto;

void set_elements(TensorProto& proto, const Tensor& tensor, bool as_list = false) {
  proto.set_data_type(TensorProto::FLOAT);
  proto.add_dims(tensor.size());
  proto.set_doc_string("after the elements");
  if (!as_list) return proto.set_raw_data(tensor.bytes(), tensor.byte_size());
  for (const float value : tensor.values<float>()) proto.add_float_data(value);
}

// Protobuf itself writes this, with the tensors at every depth.
std::string model_holding(const TensorMap& weights) {
  const Text inner = "initializer { name: 'inner' }" + node("Constant", "", "constant", attribute("value", "t {}"));
  const Text branches = subgraph("then_branch", "", inner, "constant") + subgraph("else_branch", "", "", "raw");
  const Text stored = "initializer { name: 'raw' } initializer { name: 'listed' }";
  ModelProto model;
  EXPECT_TRUE(proto::parse_binary(model_bytes(graph("c", stored + node("If", "c", "y", branches), "y")), model));
  auto& top = *model.mutable_graph();
  auto& branch = *top.mutable_node(0)->mutable_attribute(0)->mutable_g();
  set_elements(*top.mutable_initializer(0), weights.at("raw"));
  set_elements(*top.mutable_initializer(1), weights.at("listed"), true);
  set_elements(*branch.mutable_initializer(0), weights.at("inner"));
  set_elements(*branch.mutable_node(0)->mutable_attribute(0)->mutable_t(), weights.at("constant"));
  return proto::print_binary(model);
}

TensorMap weights_of_size(int64_t size, unsigned seed = 0) {
  TensorMap weights;
  for (const char* name : {"raw", "listed", "inner", "constant"}) weights[name] = random_tensor({size}, ++seed);
  return weights;
}

TensorMap weights_in(const Net& net) {
  TensorMap weights = float_constants(net);
  weights.insert(net.initializers.begin(), net.initializers.end());
  return weights;
}

// The sizes are those of a stand-in, either side of the least that is held, and more than is read at once.
TEST(InPlace, ReadsAndWritesWhatProtobufDoes) {
  const Scratch scratch;
  for (const int64_t size : {4, 255, 256, 5000, 530'000}) {
    const TensorMap old = weights_of_size(size);
    const std::string bytes = model_holding(old);
    const std::string path = scratch.write("model.onnx", bytes);
    const Net net = load_net(path);
    EXPECT_TRUE(weights_in(net) == old) << size;
    EXPECT_TRUE(weights_in(load_net_from_memory(bytes)) == old) << size;
    save_net(net, scratch.path("net.pb"));
    EXPECT_TRUE(weights_in(load_net(scratch.path("net.pb"))) == old) << size;

    TensorMap tuned = old;
    for (const char* name : {"raw", "inner", "constant"}) tuned[name].mutable_data<float>()[size - 1] += 1;
    save_onnx_weights(path, tuned, path);
    EXPECT_TRUE(read_file(path) == model_holding(tuned)) << size;
    EXPECT_TRUE(weights_in(net) == old) << size;
  }
}

// Checkpoints hold the digest, so it must not depend on how the file was read.
TEST(InPlace, TheDigestSeesTheElementsOfAConstant) {
  ModelProto model;
  ASSERT_TRUE(proto::parse_binary(model_bytes(node("Constant", "", "k", attribute("value", "t {}"))), model));
  auto& value = *model.mutable_graph()->mutable_node(0)->mutable_attribute(0);
  set_elements(*value.mutable_t(), random_tensor({500}, 1));
  Digest digest;
  digest.add(std::vector<std::string>{" 18"});
  for (const int64_t count : {0, 0, 1}) digest.add(count);
  digest.add(std::string(" Constant "));
  digest.add(int64_t{0});
  digest.add(std::vector<std::string>{"k"});
  digest.add(std::vector{proto::print_binary(value)});
  digest.add(int64_t{0});
  EXPECT_EQ(given_digest(load_net_from_memory(proto::print_binary(model))), digest.text());
}

TEST(InPlace, TheNetAloneHoldsItsWeightsAndWritingBackTakesNoCopy) {
  const Scratch scratch;
  const std::string path = scratch.write("model.onnx", model_holding(weights_of_size(300'000)));
  const Net net = load_net(path);
  for (const auto& [name, tensor] : net.initializers) EXPECT_EQ(detail::Access::buffer(tensor).owners(), 1) << name;
  const TensorMap tuned = weights_of_size(300'000, 10);
  {
    const WithLimit none(Limit::kMemoryBytes, 1);
    save_onnx_weights(path, tuned, path);
  }
  EXPECT_TRUE(weights_in(load_net(path)) == tuned);
}

TEST(InPlace, EqualWeightsShareMemoryUntilOneIsWritten) {
  TensorMap weights = weights_of_size(300'000);
  weights["listed"] = weights["inner"] = weights["raw"];
  weights["inner"].mutable_data<float>()[299'999] += 1;
  Net net = load_net_from_memory(model_holding(weights));
  EXPECT_TRUE(weights_in(net) == weights);
  EXPECT_EQ(net.initializers["raw"].bytes(), net.initializers["listed"].bytes());
  net.initializers["raw"].mutable_data<float>()[0] += 1;
  EXPECT_TRUE(net.initializers["listed"] == weights["listed"]);
}

TEST(InPlace, AListMayComeInParts) {
  const Tensor tensor = random_tensor({600}, 1);
  std::string parts = "\x08\xd8\x04\x10\x01\x42\x01w";  // 600 floats called w
  for (const size_t start : {0, 1200}) parts += "\x22\xb0\x09" + ByteSource::of_tensor(tensor).part(start, 1200).text();
  ASSERT_EQ(parts.size(), 2414);
  const std::string in_graph = "\x3a\xf1\x12\x2a\xee\x12";
  EXPECT_EQ(load_net_from_memory(model_bytes("") + in_graph + parts).initializers.at("w"), tensor);
}

TEST(InPlace, AFileThatEndsInsideATensorIsRefused) {
  const std::string bytes = model_holding(weights_of_size(1000));
  for (size_t size = 500; size < 16'000; size += 1000) {
    EXPECT_TRUE(fails_with([&] { load_net_from_memory(bytes.substr(0, size)); }, {"cut short"})) << size;
  }
}

TEST(HubCache, LinksIntoOneFolderAreReadButNeverWritten) {
  for (const Text store : {"blobs", "objects"}) {
    const Scratch scratch;
    for (const Text& folder : {store + "/deeper", Text("snapshots/main"), Text("other")}) {
      fs::create_directories(scratch.path(folder));
    }
    const auto link = [&](const Text& name, const Text& target, std::string_view bytes) {
      const std::string path = scratch.path("snapshots/main/" + name);
      fs::remove(path);
      fs::create_symlink("../../" + target, path);
      scratch.write(target, bytes);
      return path;
    };
    const Tensor w = floats({2}, {1, 2});
    const std::string data = ByteSource::of_tensor(w).text();
    const std::string bytes = model_bytes(
        "initializer { name: 'w' data_type: 1 dims: 2 data_location: 1 external_data { key: 'location' value: 'data' } "
        "}");
    const std::string model = link("model.onnx", store + "/0a", bytes);
    for (const Text& target : {Text("other/1b"), store + "/deeper/1b"}) {
      link("data", target, data);
      EXPECT_TRUE(fails_with([&] { load_net(model); }, {"outside the model's folder"})) << target;
    }
    const std::string data_link = link("data", store + "/1b", data);
    EXPECT_EQ(load_net(model).initializers.at("w"), w);
    EXPECT_TRUE(fails_with([&] { load_net(scratch.write("snapshots/main/copy.onnx", bytes)); }, {"outside"}));

    const TensorMap tuned{{"w", floats({2}, {3, 4})}};
    for (const std::string& path : {model, data_link}) {
      EXPECT_TRUE(fails_with([&] { save_onnx_weights(model, tuned, path); }, {"link into a cache"}));
    }
    if (store == "blobs") {
      EXPECT_TRUE(fails_with([&] { check_writable(model); }, {"link into a cache"}));
    }
    save_onnx_weights(model, tuned, scratch.path("tuned.onnx"));
    EXPECT_EQ(load_net(scratch.path("tuned.onnx")).initializers, tuned);
    EXPECT_EQ(load_net(model).initializers.at("w"), w);
  }
}

}  // namespace
}  // namespace backflow::test
