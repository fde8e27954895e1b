#include <backflow/io.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/file.h"

#include "tests/support/errors.h"
#include "tests/support/limits.h"
#include "tests/support/scratch.h"

namespace backflow {
namespace {

using namespace std::string_literals;
using test::fails_with;
using test::Scratch;

// Every kind of field, modelled or not, as to_text() lays it out.
constexpr std::string_view kEverything = R"(name: "all"
type: "dag"
num_workers: 4
device_option { device_type: 0 random_seed: 7 }
arg { name: "note" s: "a \"quote\", a \\ and \000\377" }
partition_info { name: "p" device_id: [1, 2] backend_options { backend_name: "b" option { key: "k" val: "v" } } }
external_input: "вход"
external_output: "y"
op { type: "A" domain: "d" op_version: 3 name: "a" input: "вход" input: "" output: "y" is_gradient_op: true }
op { type: "B" name: "" is_gradient_op: false engine: "E" control_input: "c" debug_info: "here" }
op { type: "C" arg { name: "f" f: 0.1 } arg { name: "i" i: -3 } arg { name: "both" f: 1 i: 2 } arg { name: "none" } }
op { type: "D" arg { name: "fs" floats: [-0, inf] } arg { name: "is" ints: 5 } arg { name: "ss" strings: "a" } }
op { type: "E" arg { name: "t" t { name: "kept" data_type: INT8 dims: 2 int32_data: [-1, 1] } } }
op { type: "F" arg { name: "t" t { data_type: STRING dims: 1 string_data: "s" } } arg { qtensors { scale: 0.5 } } }
op { type: "If" input: "c" arg { name: "then_net" n {
  op { type: "G" arg { name: "many" nets {
    name: "inner"
  } } }
} } }
)";

Net through_file(const Net& net, const char* name) {
  const Scratch scratch;
  save_net(net, scratch.path(name));
  return load_net(scratch.path(name));
}

Argument::Value through_file(const Argument::Value& value, const char* name) {
  Net net;
  net.add("Constant", {}, {"y"}, {{"value", value}});
  return through_file(net, name).operators.at(0).arguments.at(0).value;
}

std::string nested_text(int depth) {
  std::string text;
  for (int i = 0; i < depth; ++i) text += R"(op { type: "If" arg { name: "then_net" n { )";
  for (int i = 0; i < depth; ++i) text += "}}}";
  return text;
}

std::string nested_binary(int depth) {
  std::string bytes;
  for (int i = 0; i < 3 * depth; ++i) {
    std::string header(1, "\x42\x2a\x12"[i % 3]);  // Argument.n, OperatorDef.arg, NetDef.op
    size_t size = bytes.size();
    for (; size >= 0x80; size >>= 7) header += static_cast<char>(size | 0x80);
    bytes.insert(0, header + static_cast<char>(size));
  }
  return bytes;
}

TEST(NetDef, TextFillsTheFieldsOfANet) {
  const Net net = parse_net(kEverything);
  EXPECT_EQ(net.name, "all");
  EXPECT_EQ(net.inputs, std::vector<std::string>{"вход"});
  ASSERT_EQ(net.operators.size(), 7);
  const Operator& first = net.operators[0];
  EXPECT_EQ(std::tie(first.type, first.domain, first.version, first.name, first.is_gradient, first.line),
            std::make_tuple("A", "d", 3, "a", true, 9));
  EXPECT_EQ(first.inputs, (std::vector<std::string>{"вход", ""}));
  EXPECT_EQ(first.opaque, "");
  EXPECT_EQ(std::get<float>(net.operators[2].arguments[0].value), 0.1F);
  EXPECT_TRUE(std::holds_alternative<std::monostate>(net.operators[2].arguments[3].value));
  EXPECT_EQ(std::get<Tensor>(net.operators[4].arguments[0].value), Tensor::from<int8_t>({2}, {-1, 1}));
  EXPECT_EQ(net.operators[6].subnet("then_net")->operators.at(0).line, 16);
}

TEST(NetDef, LinesSurviveEverySpellingOfTheText) {
  const Net net = parse_net(R"(# op { "
    arg { n { op {} } } name: 'op { \' # '
    op: [{ arg { nets { op {} } } },
         < arg: { name: "body" n <
           op {} > } >]
    op {})");
  EXPECT_EQ(net.operators.at(0).line, 3);
  EXPECT_EQ(net.operators.at(1).line, 4);
  EXPECT_EQ(net.operators.at(1).subnet("body")->operators.at(0).line, 5);
  EXPECT_EQ(net.operators.at(2).line, 6);
}

TEST(NetDef, NeitherFormatLosesAnything) {
  for (const char* name : {"net.pbtxt", "net.pb"}) {
    const Net net = through_file(parse_net(kEverything), name);
    EXPECT_EQ(to_text(net), kEverything);
    EXPECT_TRUE(net.source.ends_with(name));
  }
}

TEST(NetDef, ReadsTheWireFormatPackedOrNot) {
  const Scratch scratch;
  // op { input: "x" output: "y" type: "Sin" arg { ints: 1 ints: [2, 3] } }
  const Net net =
      load_net(scratch.write("model.txt", "\x12\x13\x0a\x01x\x12\x01y\x22\x03Sin\x2a\x06\x30\x01\x32\x02\x02\x03"));
  EXPECT_EQ(to_text(net), "op { type: \"Sin\" input: \"x\" output: \"y\" arg { ints: [1, 2, 3] } }\n");
}

TEST(NetDef, UnknownFieldsSurviveInBinaryAndAreNotDroppedFromText) {
  const Scratch scratch;
  const std::string bytes = "\x12\x05\x22\x01Q\x78\x2a";  // op { type: "Q" 15: 42 }
  const Net net = load_net(scratch.write("in.pb", bytes));
  save_net(net, scratch.path("out.pb"));
  EXPECT_EQ(read_file(scratch.path("out.pb")), bytes);
  EXPECT_TRUE(fails_with([&] { to_text(net); }, {"field 15", ".pb"}));
}

TEST(NetDef, TensorsOfEveryTypeKeepTheirBits) {
  using Limits = std::numeric_limits<double>;
  std::vector<Tensor> tensors{
      Tensor::from<double>({2, 3}, {0.1, -0.0, Limits::max(), Limits::denorm_min(), -Limits::infinity(), 1.0 / 3}),
      Tensor::from<float>({2}, {std::bit_cast<float>(0xffc01234), 1}),
      Tensor::scalar(Limits::quiet_NaN()),
      Tensor::zeros(DType::kFloat32, {0, 3}),
  };
  const Tensor extremes = Tensor::from<double>({3}, {-1e30, 0, 1e30});
  for (int dtype = 0; dtype <= static_cast<int>(DType::kBool); ++dtype) {
    tensors.push_back(extremes.cast(static_cast<DType>(dtype)));
  }
  for (const Tensor& tensor : tensors) {
    for (const char* name : {"net.pbtxt", "net.pb"}) {
      EXPECT_EQ(std::get<Tensor>(through_file(tensor, name)), tensor) << to_string(tensor) << " in " << name;
    }
  }
}

TEST(NetDef, FloatsKeepTheirBitsInText) {
  using Limits = std::numeric_limits<float>;
  // The shortest digits of 7.038531e-26 round to its neighbour when they go through a double.
  std::vector<float> values{Limits::max(), Limits::lowest(), Limits::denorm_min(), Limits::quiet_NaN(), 7.038531e-26F};
  for (uint32_t i = 0; i < 5000; ++i) {
    if (const auto value = std::bit_cast<float>(i * 2654435761U); !std::isnan(value)) values.push_back(value);
  }
  const Shape shape{static_cast<int64_t>(values.size())};
  EXPECT_EQ(Tensor::from(shape, std::get<std::vector<float>>(through_file(values, "net.pbtxt"))),
            Tensor::from(shape, values));
}

void expect_nesting_limit(int levels) {
  const Scratch scratch;
  for (const auto nested : {nested_text, nested_binary}) {
    const Net deepest = load_net(scratch.write("deep", nested(levels)));
    EXPECT_EQ(to_text(through_file(deepest, "net.pb")), to_text(through_file(deepest, "net.pbtxt")));
    EXPECT_LT(to_text(deepest).size(), 150 * levels);
    for (const int depth : {levels + 1, 5000}) {
      EXPECT_TRUE(fails_with([&] { load_net(scratch.write("deep", nested(depth))); }, {"deep:", "nest"}));
    }
    Net deeper;
    deeper.add("If", {"c"}, {}, {{"then_net", deepest}});
    EXPECT_TRUE(fails_with([&] { to_text(deeper); }, {"nest"}));
  }
}

TEST(NetDef, NestsUpToTheLimitAndNoFurther) {
  expect_nesting_limit(256);
  const test::WithLimit raised(Limit::kNesting, 1024);
  expect_nesting_limit(1024);
  EXPECT_TRUE(fails_with([] { set_limit(Limit::kNesting, 1025); }, {"at most 1024"}));
}

TEST(NetDef, ReadsTextAsEditorsSaveIt) {
  const std::u16string wide = u"# note\r\nop { type: \"é→𝛑\" }\r\n";
  const std::string little(reinterpret_cast<const char*>(wide.data()), 2 * wide.size());
  std::string big = little;
  for (size_t i = 0; i < big.size(); i += 2) std::swap(big[i], big[i + 1]);
  const std::string old_mac = "# note\rop { type: \"é→𝛑\" }\r";
  const std::string narrow = "# note\r\nop { type: \"é→𝛑\" }\r\n";
  const Scratch scratch;
  for (const std::string& bytes :
       {narrow, "\xef\xbb\xbf" + narrow, "\xff\xfe" + little, "\xfe\xff" + big, little, big, old_mac}) {
    const Operator op = load_net(scratch.write("model.pb", bytes)).operators.at(0);
    EXPECT_EQ(op.type, "é→𝛑");
    EXPECT_EQ(op.line, 2);
  }
}

TEST(NetDef, BadFilesAreRefusedWithTheirCauseAndNothingIsLogged) {
  const std::pair<std::string, std::string_view> cases[] = {
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"},
      {"\x89PNG\r\n\x1a\n", "PNG"},
      {"\x08\x07\x12\x01p", "has no graph"},
      {"\x78\x01", "not a NetDef"},
      {"\x12\x03\x22\x01Q\x12\x09\x22\x03Si", "cut short"},
      {"\x12\x03\x22\x01Q\0\0\0"s, "damaged"},
      {"op {}\nop { inptu: \"x\" }", R"(line 2: OperatorDef has no field "inptu". Did you mean "input"?)"},
      {"\n\nop { type: \"Sin }\nop {}", "line 3"},
      {"op { type: \"Sin\"", "line 1"},
      {"op { type: \"Sin\" }\n\x1b[0m", "line 2: Invalid control characters"},
      {"\nop { type: \"C\" arg { name: \"v\" t { dims: 3 float_data: 1 } } }", R"(line 2: argument "v" of "C")"},
      {"op { arg { t { data_type: UINT8 int32_data: 256 } } }", "does not fit in uint8"},
      {"op { arg { t { dims: 1000000000000 raw_data: \"x\" } } }", "1 bytes"},
  };
  const Scratch scratch;
  testing::internal::CaptureStderr();
  for (const auto& bad : cases) {
    EXPECT_TRUE(fails_with([&] { load_net(scratch.write("bad.pb", bad.first)); }, {"bad.pb: ", bad.second}));
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_TRUE(fails_with([&] { load_net(scratch.path("absent.pb")); }, {"absent.pb", "No such file"}));
  EXPECT_TRUE(fails_with([&] { load_net(scratch.path("")); }, {"directory"}));
  EXPECT_TRUE(fails_with([&] { save_net({}, scratch.path("net.json")); }, {"net.json", ".pbtxt"}));
}

TEST(OutputFile, LeavesTheOlderFileUntilItIsCommitted) {
  const Scratch scratch;
  const std::string path = scratch.write("file", "old");
  OutputFile(path).write("abandoned");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(scratch.files(), std::vector<std::string>{"file"});

  ASSERT_EQ(::symlink("file", scratch.path("link").c_str()), 0);
  write_file(scratch.path("link"), "new");
  EXPECT_EQ(read_file(path), "new");
  EXPECT_TRUE(fails_with([&] { write_file(scratch.path("absent/file"), ""); }, {"absent/file", "cannot write"}));
}

}  // namespace
}  // namespace backflow
