// Files of named arrays: shards, 16-bit floats, and archives that are written as they are made.
#include <backflow/io.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <cmath>
#include <filesystem>
#include <thread>

#include "data/formats.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

TEST(NamedFiles, HalvesAreWrittenInTheirOwnType) {
  const Scratch scratch;
  // Ties go to the even neighbour: float16 has steps of 2 from 2048 on, and bfloat16 from 256 on.
  const Tensor values = floats({4}, {257, 259, 2049, 2051});
  const data::NamedTensors named{{{"f", values}, {"b", values}, {"wide", values}, {"ids", ints({1})}},
                                 {{"f", Half::kFloat16}, {"b", Half::kBfloat16}, {"ids", Half::kFloat16}}};
  data::save_named(named, scratch.path("a.safetensors"));
  data::NamedTensors read = data::load_named(scratch.path("a.safetensors"));
  TensorMap expected = named.tensors;
  expected["f"] = floats({4}, {257, 259, 2048, 2052});
  expected["b"] = floats({4}, {256, 260, 2048, 2048});
  EXPECT_EQ(read.tensors, expected);
  EXPECT_EQ(read.halves, (Halves{{"f", Half::kFloat16}, {"b", Half::kBfloat16}}));

  data::save_named(named, scratch.path("a.npz"));
  read = data::load_named(scratch.path("a.npz"));
  expected["b"] = values;
  EXPECT_EQ(read.tensors, expected);
  EXPECT_EQ(read.halves, (Halves{{"f", Half::kFloat16}}));
}

TEST(NamedFiles, OverflowIsReportedJustWhereRoundingGivesInfinity) {
  for (const auto& [format, edge] : {std::pair(Half::kFloat16, 65520.0F), std::pair(Half::kBfloat16, 0x1.ffp127F)}) {
    for (const float value : {-edge, edge, std::nextafter(edge, 0.0F), -65504.0F}) {
      const auto rounded = widened_tensor(format, {}, stored_bytes(Tensor::scalar(value), format)).item<float>();
      EXPECT_EQ(std::isinf(rounded), std::abs(value) == edge) << value;
      EXPECT_EQ(overflow_in(floats({3}, {INFINITY, NAN, value}), format).has_value(), std::isinf(rounded)) << value;
    }
  }
}

TEST(NamedFiles, LargeArraysPassInParts) {
  const Scratch scratch;
  std::vector<float> counts(600'001);
  for (size_t i = 0; i < counts.size(); ++i) counts[i] = static_cast<float>(i % 2039);
  const Tensor tensor = Tensor::from({std::ssize(counts)}, counts);
  const data::NamedTensors named{{{"half", tensor}, {"whole", tensor}}, {{"half", Half::kFloat16}}};
  for (const char* name : {"a.safetensors", "a.npz"}) {
    data::save_named(named, scratch.path(name));
    EXPECT_TRUE(load_tensors(scratch.path(name)) == named.tensors) << name;
  }
  ASSERT_EQ(::mkfifo(scratch.path("pipe.npz").c_str(), 0600), 0);
  const std::jthread writer([&] { data::save_named(named, scratch.path("pipe.npz")); });
  EXPECT_TRUE(read_file(scratch.path("pipe.npz")) == read_file(scratch.path("a.npz")));
}

TEST(Shards, LoadThroughTheirIndexOrNameTheFault) {
  const Scratch scratch;
  std::filesystem::create_directory(scratch.path("in"));
  const TensorMap all{{"a", floats({1}, {1})}, {"b", floats({1}, {2})}, {"c", ints({3})}};
  data::save_named({{*all.find("a"), *all.find("b")}, {{"b", Half::kBfloat16}}, "pt"},
                   scratch.path("in/1.safetensors"));
  for (const char* name : {"in/2.safetensors", "2.safetensors"}) save_tensors({*all.find("c")}, scratch.path(name));
  std::filesystem::create_symlink("../2.safetensors", scratch.path("in/link"));
  scratch.write("in/pointer", "version https://git-lfs.github.com/spec/v1\n");
  scratch.write("in/short", read_file(scratch.path("2.safetensors")).substr(0, 70));
  const auto index = [&](const std::string& more) {
    return scratch.write("in/index.json", R"({"metadata": {}, "weight_map": {"a": "1.safetensors", )" + more + "}}");
  };
  const std::string b = R"("b": "1.safetensors", )";
  const data::NamedTensors read = data::load_named(index(b + R"("c": "2.safetensors")"));
  EXPECT_EQ(read.tensors, all);
  EXPECT_EQ(read.halves, (Halves{{"b", Half::kBfloat16}}));
  EXPECT_EQ(read.framework, "pt");

  const std::pair<std::string, const char*> cases[] = {
      {b + R"("c": "3.safetensors")", R"(cannot open the shard "3.safetensors")"},
      {b + R"("c": "1.safetensors")", R"(puts "c" in "1.safetensors", which does not hold it)"},
      {R"("b": "2.safetensors")", R"(holds "b", which the index puts in "2.safetensors")"},
      {R"("c": "2.safetensors")", R"(holds "b", which the index does not list)"},
      {b + R"("c": "../2.safetensors")", "outside"},
      {b + R"("c": ")" + scratch.path("2.safetensors") + '"', "outside"},
      {b + R"("c": "link")", "outside"},
      {b + R"("c": "pointer")", "Git LFS"},
      {b + R"("c": "short")", R"("short": the file is cut short)"},
      {b + R"("c": 2)", R"(no file's name for "c")"},
      {b, "damaged"},
  };
  for (const auto& bad : cases)
    EXPECT_TRUE(fails_with([&] { load_tensors(index(bad.first)); }, {"index.json", bad.second}));
  EXPECT_TRUE(fails_with([&] { load_tensors(scratch.write("config.json", R"({"vocab_size": 5})")); }, {"weight_map"}));
}

}  // namespace
}  // namespace backflow::test
