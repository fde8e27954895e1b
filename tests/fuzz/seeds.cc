#include <backflow/backflow.h>

#include "data/formats.h"
#include "proto/netdef.h"
#include "runtime/file.h"
#include "tests/fuzz/targets.h"
#include "tests/gradient/random_nets.h"
#include "tests/onnx_import/models.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::fuzz {
namespace {

using namespace std::string_literals;

Net with_inputs(unsigned seed) {
  test::RandomProgram program = test::random_program(seed);
  program.net.initializers = program.inputs;
  return program.net;
}

Net image_layers() {
  Net net = parse_net(R"(
    op { type: "Conv" input: ["x", "k", "b"] output: "c" arg { name: "kernel" i: 3 } arg { name: "pad" i: 1 } }
    op { type: "Relu" input: "c" output: "c" }
    op { type: "MaxPool" input: "c" output: "p" arg { name: "kernel" i: 2 } arg { name: "stride" i: 2 } }
    op { type: "FC" input: ["p", "w", "b"] output: "y" })");
  net.initializers = {{"x", test::random_tensor({2, 1, 4, 4}, 1)},
                      {"k", test::random_tensor({3, 1, 3, 3}, 2)},
                      {"b", test::random_tensor({3}, 3)},
                      {"w", test::random_tensor({3, 12}, 4)}};
  return net;
}

}  // namespace

std::vector<std::string> array_seeds() {
  const test::Scratch folder;
  const TensorMap tensors{{"w", test::random_tensor({2, 3}, 1)}, {"on", Tensor::scalar(true)}};
  save_tensor(tensors.at("w"), folder.path("a.npy"));
  save_tensors(tensors, folder.path("a.npz"));
  save_tensors(tensors, folder.path("a.safetensors"));
  data::save_named({tensors, {{"w", Half::kFloat16}}}, folder.path("half.npz"));
  data::save_named({tensors, {{"w", Half::kBfloat16}}}, folder.path("half.safetensors"));
  std::vector<std::string> seeds{
      "\0\0\x08\x02\0\0\0\x01\0\0\0\x02xy"s,
      "\x93NUMPY\x02\0\x34\0\0\0{'descr':'>i2','fortran_order':True,'shape':(2L,2)}\n12345678"s};
  for (const std::string& name : folder.files()) seeds.push_back(read_file(folder.path(name)));
  return seeds;
}

std::vector<std::string> table_seeds() {
  return {"age,kind\n1.5,a\n2e3,\"b, \"\"c\"\"\"\n",
          "\xef\xbb\xbfMessung\r\n\r\nH\xc3\xb6he;Art\r\n1.234,5;x\r\n-0,5;y\r\n", "sep=;\na;b\n1 000;\xe4\n",
          "\xff\xfex\0\t\0y\0\n\0001\0\t\0002\0\n\0"s};
}

std::vector<std::string> word_seeds() {
  return {"age, pixel0:pixel1, pixel*, -pixel0",
          "kind@class",
          "-1.234,5e3",
          "(rn[n(r)r]{a:r,b:[]})",
          "Net/Sequential[features]/*",
          "...i,ij->...j",
          R"({"version":1,"blobs":{"x":{"list":"age","columns":["age"],"classes":[],"mean":[1],"deviation":[2]}}})"};
}

std::vector<std::string> netdef_seeds() {
  Net net = test::random_program(5).net;
  net.initializers["w"] = test::ints({1, 2});
  net.initializers["large"] = Tensor::zeros(DType::kFloat32, {257});
  net.inputs = {"x"};
  net.types["x"] = {.shape = Shape{-1, 8}, .dim_names = {"batch", ""}};
  return {to_text(net), proto::write_binary_netdef(net).text(),
          "\xef\xbb\xbf# A comment\r\nop < type: 'Do' engine: \"\\x41\" arg { name: 'net' n { op { type: 'Sin' } } } "
          ">\r\n"};
}

std::vector<std::string> onnx_seeds() {
  using namespace test;
  const Text scan = subgraph("body", "s row", node("Add", "s row", "t") + node("Sin", "t", "each"), "t each");
  const Text loop = subgraph("body", "i go v", call("Twice", "v", "next"), "go next next");
  std::vector<std::string> seeds{
      model_bytes(
          graph("x first", node("Scan", "first x", "last all", scan + attribute("num_scan_inputs", "i: 1")), "all")),
      model_bytes(graph("x", integer("n", 3) + node("Loop", "n - x", "y trail", loop), "y trail"),
                  function("Twice", "a", node("Add", "a a", "b"), "b")),
      // The weight is large enough to be read in place.
      model_bytes(graph("x",
                        "initializer { name: 'w' data_type: 10 dims: 512 raw_data: '" + Text(1024, '<') + "' }" +
                            node("CastLike", "x w", "h") + node("ReduceMax", "w", "m") + node("Mul", "h m", "y"),
                        "y"))};
  const Scratch folder;
  for (const Net& net : {image_layers(), with_inputs(1), with_inputs(2)}) {
    export_onnx(net, folder.path("net.onnx"), {.fetch = {"x", "y"}});
    seeds.push_back(read_file(folder.path("net.onnx")));
  }
  return seeds;
}

std::vector<std::string> scalar_seeds() {
  std::vector<std::string> seeds(8, std::string(800, '\0'));
  Dice dice(1);
  for (std::string& choices : seeds) std::ranges::generate(choices, [&] { return static_cast<char>(dice.below(256)); });
  return seeds;
}

std::vector<std::string> program_seeds() {
  std::vector<std::string> seeds{proto::write_binary_netdef(image_layers()).text()};
  for (unsigned seed = 0; seed < 8; ++seed) seeds.push_back(proto::write_binary_netdef(with_inputs(seed)).text());
  return seeds;
}

}  // namespace backflow::fuzz
