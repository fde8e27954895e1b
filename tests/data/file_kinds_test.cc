// A file of another kind is named, whatever was wanted in its place.
#include <backflow/io.h>
#include <backflow/table.h>
#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace backflow {
namespace {

using namespace std::string_literals;

// A short field of a protobuf message.
std::string wire_field(int number, const std::string& bytes) {
  const int tag = number * 8 + 2;
  const std::string start = tag < 128 ? std::string(1, static_cast<char>(tag))
                                      : std::string{static_cast<char>(tag | 128), static_cast<char>(tag >> 7)};
  return start + static_cast<char>(bytes.size()) + bytes;
}

std::string zip_entry(const std::string& name) { return "PK\x03\x04" + std::string(26, '\0') + name; }

TEST(FileKinds, AreNamedByEveryReader) {
  const std::string relu = wire_field(1, "x") + wire_field(2, "y") + wire_field(4, "Relu");
  const std::string node = wire_field(1, wire_field(1, "x") + wire_field(2, "Placeholder"));
  const std::pair<std::string, std::string_view> files[] = {
      {"PAR1\x15\x04\x15", "Parquet"},
      {"ARROW1\0\0"s, "Feather"},
      {zip_entry("docProps/app.xml") + zip_entry("xl/worksheets/sheet1.xml"), "Excel"},
      {"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel"},
      {zip_entry("model/data.pkl"), "PyTorch"},
      {zip_entry("scripted/data/0FB"), "PyTorch"},
      {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9", "PyTorch"},
      {"\x80\x05\x95", "pickle"},
      {"\x1c\0\0\0TFL3"s, "TensorFlow Lite"},
      {"SQLite format 3\0"s, "SQLite"},
      {"\3757zXZ\0"s, "xz"},
      {"rows.csv" + std::string(249, '\0') + "ustar  \0"s, "tar archive"},
      {"[\n  {\"a\": 1}]", "JSON"},
      {wire_field(1, "plan") + wire_field(2, wire_field(1, "net") + wire_field(2, relu)), "PlanDef"},
      {node + node, "GraphDef"},
      {"\x08\x01" + wire_field(2, wire_field(1, wire_field(4, "serve")) + wire_field(2, node)), "SavedModel"},
      {wire_field(1, "LeNet") + wire_field(100, wire_field(1, "conv1") + wire_field(2, "Convolution")), "Caffe,"},
      {"\x08\x01\x10\x01" + wire_field(9, "abcd"), "TensorProto"},
  };
  const test::Scratch scratch;
  for (const auto& [bytes, kind] : files) {
    const std::string path = scratch.write("file", bytes);
    EXPECT_TRUE(test::fails_with([&] { load_net(path); }, {"file: a model is needed", kind}));
    EXPECT_TRUE(test::fails_with([&] { load_tensors(path); }, {"named arrays", kind}));
    EXPECT_TRUE(test::fails_with([&] { load_tensor(path); }, {"one array", kind}));
    EXPECT_TRUE(test::fails_with([&] { load_table(path); }, {"a table is needed", kind}));
  }
  for (const char* plan : {"name: \"p\"\nnetwork { op { type: \"Relu\" } }", "execution_step { num_iter: 3 }"}) {
    EXPECT_TRUE(test::fails_with([&] { load_net(scratch.write("plan", plan)); }, {"PlanDef"}));
  }
}

TEST(FileKinds, OwnKindsAreNamedInTheWrongPlace) {
  const test::Scratch scratch;
  const std::string weights = scratch.path("w.safetensors");
  const std::string net = scratch.path("net.pb");
  save_tensors({{"w", Tensor::scalar(1.0F)}}, weights);
  save_net(parse_net(R"(op { type: "Relu" input: "x" output: "y" })"), net);
  EXPECT_TRUE(test::fails_with([&] { load_net(weights); }, {"safetensors"}));
  EXPECT_TRUE(test::fails_with([&] { load_table(weights); }, {"safetensors"}));
  EXPECT_TRUE(test::fails_with([&] { load_tensors(net); }, {"NetDef"}));
  EXPECT_TRUE(test::fails_with([&] { load_table(scratch.write("m", "\x08\x09" + wire_field(7, ""))); }, {"ONNX"}));
}

TEST(FileKinds, AColumnMayBeCalledAsASignatureReads) {
  const test::Scratch scratch;
  for (const std::string name : {"PAR1", "ORCID", "GGUF", "RIFF", "{a}", "[kg]"}) {
    EXPECT_EQ(load_table(scratch.write("t.csv", name + ",b\n1,2\n")).columns().at(0), name);
  }
}

}  // namespace
}  // namespace backflow
