#include <backflow/io.h>
#include <gtest/gtest.h>

#include "runtime/file.h"
#include "tests/support/errors.h"
#include "tests/support/limits.h"
#include "tests/support/scratch.h"

namespace backflow {
namespace {

using namespace std::string_literals;
using test::fails_with;
using test::Scratch;

std::string from_hex(std::string_view hex) {
  std::string bytes;
  for (size_t i = 0; i < hex.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(std::string(hex.substr(i, 2)), nullptr, 16));
  }
  return bytes;
}

// Written by NumPy and Python's zipfile, deflated and with ZIP64 fields: "a/b" is int16 {0, 1, 2}.
const std::string kPackedNpz = from_hex(
    "504b03042d0000000800000021006acff251ffffffffffffffff07001400612f622e6e70790100100086000000000000004a00000000000000"
    "9bec17ea1b10c9c850c650ad9e925a9c5ca46ea5a06e9369a4aea3a09e965f54529498179f5f94920a12774bcc294e058a17672416a402f91a"
    "c63a9a3a0ab50a14002e06064606260600504b01022d032d0000000800000021006acff2514a00000086000000070000000000000000000000"
    "800100000000612f622e6e7079504b0506000000000100010035000000830000000000");
// Written by Python's gzip: the IDX file of uint8 {{7, 8, 255}}.
const std::string kGzippedIdx = from_hex("1f8b08000000000002036360e06062606060046266768eff006592605f0f000000");

std::string npy(const std::string& type, const std::string& fortran, const std::string& shape,
                const std::string& data) {
  const std::string header = "{'descr': " + type + ", 'fortran_order': " + fortran + ", 'shape': " + shape + ", }\n";
  return "\x93NUMPY\x01\0"s + static_cast<char>(header.size()) + '\0' + header + data;
}

std::string safetensors(const std::string& header, const std::string& data) {
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + data;
}

std::string with_byte_flipped(std::string bytes, size_t at) {
  bytes.at(at) = static_cast<char>(~bytes.at(at));
  return bytes;
}

TensorMap one_of_each_kind() {
  TensorMap tensors{{"scalar", Tensor::scalar(2.5F)}, {"grad/пусто", Tensor::zeros(DType::kInt32, {2, 0})}};
  for (int i = 0; i <= static_cast<int>(DType::kBool); ++i) {
    const auto dtype = static_cast<DType>(i);
    tensors[std::string(to_string(dtype))] = Tensor::from<double>({1, 3}, {-1e30, 0, 1e30}).cast(dtype);
  }
  return tensors;
}

TEST(Arrays, ReadsOtherProgramsFiles) {
  const std::pair<std::string, Tensor> cases[] = {
      {npy("'<f4'", "False", "()", "\0\0\xc0\x3f"s), Tensor::scalar(1.5F)},
      {npy("'>f8'", "False", "(1,)", "\xbf\xf8\0\0\0\0\0\0"s), Tensor::from<double>({1}, {-1.5})},
      {npy("'>u2'", "False", "(2L,)", "\1\2\0\3"s), Tensor::from<uint16_t>({2}, {258, 3})},
      {npy("'|b1'", "False", "(2,)", "\0\7"s), Tensor::from<bool>({2}, {false, true})},
      {npy("'|i1'", "True", "(2, 3, 2)", "\0\6\2\10\4\12\1\7\3\11\5\13"s),
       Tensor::from<int8_t>({2, 3, 2}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11})},
      {"\0\0\x0c\1\0\0\0\2\0\0\1\0\xff\xff\xff\xff"s, Tensor::from<int32_t>({2}, {256, -1})},
      {kGzippedIdx, Tensor::from<uint8_t>({1, 3}, {7, 8, 255})},
  };
  const Scratch scratch;
  for (const auto& [bytes, expected] : cases) {
    EXPECT_EQ(load_tensor(scratch.write("array", bytes)), expected) << to_string(expected);
  }
  const TensorMap expected{{"a/b", Tensor::from<int16_t>({3}, {0, 1, 2})}};
  EXPECT_EQ(load_tensors(scratch.write("packed", kPackedNpz)), expected);
  const std::string header =
      R"({"__metadata__":{"k":"v","n":1},"a/b":{"dtype":"I16","shape":[3],"data_offsets":[0,6]}})";
  EXPECT_EQ(load_tensors(scratch.write("weights", safetensors(header, "\0\0\1\0\2\0"s))), expected);
}

TEST(Arrays, WritesTheDocumentedLayouts) {
  const Scratch scratch;
  const Tensor tensor = Tensor::from<uint8_t>({2}, {1, 2});
  save_tensor(tensor, scratch.path("a.npy"));
  EXPECT_EQ(read_file(scratch.path("a.npy")),
            "\x93NUMPY\1\0\x76\0{'descr': '|u1', 'fortran_order': False, 'shape': (2,), }"s + std::string(60, ' ') +
                "\n\1\2");
  save_tensors({{"a", tensor}}, scratch.path("a.safetensors"));
  EXPECT_EQ(read_file(scratch.path("a.safetensors")),
            safetensors(R"({"a":{"data_offsets":[0,2],"dtype":"U8","shape":[2]}}   )", "\1\2"));
}

TEST(Arrays, EveryTypeSurvivesEveryFormat) {
  const Scratch scratch;
  for (const TensorMap& tensors : {one_of_each_kind(), TensorMap()}) {
    for (const char* name : {"all.npz", "all.safetensors"}) {
      save_tensors(tensors, scratch.path(name));
      EXPECT_EQ(load_tensors(scratch.path(name)), tensors) << name;
    }
    for (const auto& [name, tensor] : tensors) {
      save_tensor(tensor, scratch.path("one.npy"));
      EXPECT_EQ(load_tensor(scratch.path("one.npy")), tensor) << name;
    }
  }
}

TEST(Arrays, SixteenBitFloatsBecomeFloat32) {
  const Scratch scratch;
  // As float16 these bits are 1, minus the least subnormal, and infinity.
  const std::string little = from_hex("003c0180007c");
  const Tensor halves = Tensor::from<float>({3}, {1, -0x1p-24F, std::numeric_limits<float>::infinity()});
  EXPECT_EQ(load_tensor(scratch.write("a", npy("'<f2'", "False", "(3,)", little))), halves);
  EXPECT_EQ(load_tensor(scratch.write("a", npy("'>f2'", "False", "(3,)", from_hex("3c0080017c00")))), halves);
  const std::string header = R"({"a":{"dtype":"F16","shape":[3],"data_offsets":[0,6]},)"
                             R"("b":{"dtype":"BF16","shape":[],"data_offsets":[6,8]}})";
  EXPECT_EQ(load_tensors(scratch.write("a", safetensors(header, little + from_hex("20c0")))),
            (TensorMap{{"a", halves}, {"b", Tensor::scalar(-2.5F)}}));
}

TEST(Arrays, BadFilesAreRefusedWithTheirCause) {
  const Scratch scratch;
  const std::pair<std::string, std::string_view> arrays[] = {
      {"", "empty"},
      {"1,2,3\n", ".npy or IDX"},
      {kPackedNpz, "zip archive"},
      {npy("'|O'", "False", "(1,)", "\x80"), "pickled"},
      {npy("'<c8'", "False", "(1,)", "abcdefgh"), "\"<c8\" is not supported"},
      {npy("[('x', '<f4')]", "False", "(1,)", "abcd"), "named fields"},
      {npy("'<f4'", "False", "(2,)", "abcd"), "float32[2] needs 8 bytes, and 4"},
      {npy("'<f4'", "False", "(1,)", "abcdefgh"), "more data"},
      {npy("'<f4'", "False", "(-1,)", ""), "negative"},
      {npy("'<f4'", "False", "(4294967296, 4294967296)", ""), "too many elements"},
      {npy("'<f4'", "False", "(x,)", ""), "damaged"},
      {npy("'<f4'", "Maybe", "()", "abcd"), "damaged"},
      {kGzippedIdx.substr(0, kGzippedIdx.size() - 4), "cut short"},
      {with_byte_flipped(kGzippedIdx, kGzippedIdx.size() - 6), "damaged"},
  };
  for (const auto& bad : arrays) {
    EXPECT_TRUE(fails_with([&] { load_tensor(scratch.write("bad", bad.first)); }, {"bad: ", bad.second})) << bad.second;
  }

  save_tensors({{"w", Tensor::full(DType::kUint8, {64}, 'w')}}, scratch.path("good.npz"));
  const std::string npz = read_file(scratch.path("good.npz"));
  const std::pair<std::string, std::string_view> archives[] = {
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {npz.substr(0, npz.size() / 2), "cut short"},
      {with_byte_flipped(npz, npz.find("wwww")), "\"w\": the archive is damaged"},
      {safetensors(R"({"a":{"dtype":"F8_E5M2","shape":[],"data_offsets":[0,1]}})", "a"),
       "\"F8_E5M2\" is not supported"},
      {safetensors(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})", "abc"), "belongs at bytes 0 to 2"},
      {safetensors(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})", "a"), "cut short"},
      {safetensors(R"({"a":{"dtype":"U8","shape":[1.5],"data_offsets":[0,1]}})", "a"), "whole number"},
      {safetensors(R"({"a":[)", ""), "damaged"},
  };
  for (const auto& bad : archives) {
    EXPECT_TRUE(fails_with([&] { load_tensors(scratch.write("bad", bad.first)); }, {"bad: ", bad.second}))
        << bad.second;
  }
}

TEST(Arrays, AFailedSaveKeepsTheOlderFile) {
  const Scratch scratch;
  const std::string path = scratch.write("w.safetensors", "older");
  EXPECT_TRUE(fails_with([&] { save_tensors({{"__metadata__", Tensor()}}, path); }, {"__metadata__"}));
  EXPECT_TRUE(fails_with([&] { save_tensors({}, scratch.path("w.bin")); }, {"w.bin", ".npz"}));
  EXPECT_EQ(read_file(path), "older");
  EXPECT_EQ(scratch.files(), std::vector<std::string>{"w.safetensors"});
}

TEST(Arrays, ACompressedFileMayUnpackToTheLimitAndNoMore) {
  const test::Scratch scratch;
  const std::string path = scratch.write("three.gz", kGzippedIdx);
  const test::WithLimit enough(Limit::kDecompressedBytes, 15);
  EXPECT_EQ(load_tensor(path).size(), 3);
  const test::WithLimit too_few(Limit::kDecompressedBytes, 14);
  EXPECT_TRUE(test::fails_with([&] { load_tensor(path); }, {"three.gz", "decompressed-bytes"}));
}

}  // namespace
}  // namespace backflow
