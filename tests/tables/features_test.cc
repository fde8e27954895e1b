// What a cell becomes: its digits, truth values, categories and gaps.
#include <backflow/io.h>
#include <backflow/table.h>
#include <fmt/format.h>

#include <cmath>

#include "data/stream.h"
#include "tests/cli/command_line.h"
#include "tests/support/errors.h"

namespace backflow {
namespace {

class Features : public test::CommandLine {
 protected:
  Features() { shell("cp '" BACKFLOW_STORED "'/* ."); }

  Table table(std::string_view text) const { return load_table(scratch.write("t.csv", text)); }
  Tensor read(std::string_view text, std::string_view list, const EncodingOptions& options = {}) const {
    const Table rows = table(text);
    return encode(rows, fit_encoding(rows, list, options));
  }

  // y = x * w, in one element type. `declaration` may add to the type of x.
  void write_model(const std::string& type, const std::string& weights, const std::string& declaration = "") const {
    scratch.write("m.pbtxt", fmt::format(R"(op {{ type: "Mul" input: ["x", "w"] output: "y" }}
                                            blob_type {{ name: "x" data_type: {0} {2} }}
                                            initializer {{ name: "w" data_type: {0} {1} }})",
                                         type, weights, declaration));
  }
  Tensor predicted(const std::string& words) const {
    output_of("predict " + words + " --out y.npz");
    return load_tensors(scratch.path("y.npz")).at("y");
  }
  int version_in(const std::string& weights) const {
    const std::string json(data::bytes_of(load_tensors(scratch.path(weights)).at("backflow/encodings")));
    return std::stoi(json.substr(json.rfind(':') + 1));
  }
};

TEST_F(Features, CellsKeepTheirDigits) {
  EXPECT_EQ(read("t\n1700000001\n0.1\n1e300\n", "t", {.dtype = DType::kFloat64}),
            Tensor::from<double>({3, 1}, {1700000001, 0.1, 1e300}));
  EXPECT_EQ(read("t\n1700000001\n1700000003\n", "t", {.standardize = true, .dtype = DType::kFloat64}),
            Tensor::from<double>({2, 1}, {-1, 1}));
  const std::pair<const char*, int64_t> integers[] = {
      {"9007199254740993", 9007199254740993},
      {"9007199254740993.00", 9007199254740993},
      {"9.007.199.254.740.993", 9007199254740993},
      {"\u22129 007 199 254 740 993,0", -9007199254740993},
      {"-9223372036854775808", INT64_MIN},
      {"+9223372036854775807", INT64_MAX},
      {"1.5e3", 1500},
      {"-0", 0},
      {"TRUE", 1},
  };
  for (const auto& [cell, value] : integers) {
    EXPECT_EQ(read(fmt::format("n;id\n1;{}\n", cell), "id", {.dtype = DType::kInt64}).item<int64_t>(), value) << cell;
  }
  EXPECT_EQ(read("id\n18446744073709551615\n", "id", {.dtype = DType::kUint64}).data<uint64_t>()[0], UINT64_MAX);
  EXPECT_EQ(read("on\nTrue\n0\n", "on", {.dtype = DType::kBool}).cast(DType::kInt32),
            Tensor::from<int32_t>({2, 1}, {1, 0}));
}

TEST_F(Features, AnIntegerIsNeverRounded) {
  const std::tuple<const char*, DType, const char*> cases[] = {
      {"1.5", DType::kInt64, "not a whole number"},
      {"9007199254740993.5", DType::kInt64, "not a whole number"},
      {"9.0072E+15", DType::kInt64, "may have lost digits"},
      {"9223372036854775808", DType::kInt64, "does not fit in int64"},
      {"18446744073709551616", DType::kUint64, "does not fit in uint64"},
      {"2147483648", DType::kInt32, "does not fit in int32"},
      {"-1", DType::kUint8, "does not fit in uint8"},
      {"2", DType::kBool, "does not fit in bool"},
  };
  for (const auto& [cell, dtype, cause] : cases) {
    const std::string text = fmt::format("id\n1\n{}\n", cell);
    EXPECT_TRUE(test::fails_with([&, dtype = dtype] { read(text, "id", {.dtype = dtype}); }, {"row 3", cause}));
  }
  EXPECT_TRUE(
      test::fails_with([&] { read("id\n1\n", "id", {.standardize = true, .dtype = DType::kInt64}); }, {"int64"}));
}

TEST_F(Features, ThePandasIndexIsTakenOnlyByName) {
  const char* text = ",Unnamed: 0.1,Unnamed: 0,height,is_wet\n0,5,7,1.5,True\n1,6,8,2.5,false\n";
  for (const char* list : {"", "*", ":is_wet", "-Unnamed: 0", "-Unnamed*"}) {
    EXPECT_EQ(read(text, list), Tensor::from<float>({2, 2}, {1.5, 1, 2.5, 0})) << list;
  }
  for (const char* list : {"Unnamed: 0,height", "Unnamed: 0:height"}) {
    EXPECT_EQ(read(text, list), Tensor::from<float>({2, 2}, {7, 1.5, 8, 2.5})) << list;
  }
  EXPECT_EQ(read("Unnamed: 0,0,1\n0,3,4\n", ""), Tensor::from<float>({1, 2}, {3, 4}));
}

TEST_F(Features, CategoriesAreOneFeatureEachInSortedOrder) {
  const char* text = "size,h,soil\n10,1,sand\n9,5,None\n";
  EXPECT_EQ(read(text, "soil@onehot,h,size@onehot", {.standardize = true}),
            Tensor::from<float>({2, 5}, {0, 1, -1, 0, 1, 1, 0, 1, 1, 0}));
  EXPECT_EQ(read(text, "*,s*@onehot", {.dtype = DType::kInt32}),
            Tensor::from<int32_t>({2, 5}, {0, 1, 1, 0, 1, 1, 0, 5, 1, 0}));
  EXPECT_EQ(read("a@onehot,b\n7,8\n", "a@onehot,b"), Tensor::from<float>({1, 2}, {7, 8}));

  const Encoding soil = fit_encoding(table(text), "soil@onehot");
  EXPECT_TRUE(test::fails_with([&] { encode(table("soil\nSand\n"), soil); }, {"row 2", "never saw", "\"sand\"?"}));
  EXPECT_TRUE(test::fails_with([&] { read("a,b\n1,x\n2,\n", "b@onehot"); }, {"row 3", "--missing mean"}));
  EXPECT_TRUE(test::fails_with([&] { read("a,b\n1,3\n2,NA\n", "b@onehot"); }, {"row 3", "is a gap"}));
}

TEST_F(Features, AGapIsAsIfItHeldTheMean) {
  const EncodingOptions filled{.missing = Missing::kMean};
  EXPECT_EQ(read("h,soil\n1,sand\n,clay\n5,sand\nNA,\n3,sand\n", "h,soil@onehot", filled),
            Tensor::from<float>({5, 3}, {1, 0, 1, 3, 1, 0, 5, 0, 1, 3, 0.25, 0.75, 3, 0, 1}));
  EXPECT_EQ(read("h,k\n1,a\n?,a\n5,a\nNaN,a\n", "h", {.standardize = true, .missing = Missing::kMean}),
            read("h,k\n1,a\n3,a\n5,a\n3,a\n", "h", {.standardize = true}));
  // Rows that lack their numbers are no header.
  EXPECT_EQ(read("h,k\n,x\n,y\n4,z\n", "h", filled), Tensor::from<float>({3, 1}, {4, 4, 4}));
  EXPECT_TRUE(test::fails_with([&] { read("h,k\n,1\nNA,2\n", "h", filled); }, {"\"h\" has nothing but gaps"}));
  EXPECT_TRUE(test::fails_with([&] { read("h\n1\n2x\n", "h", filled); }, {"\"2x\" is not a number"}));
}

TEST_F(Features, TheModelGivesATableItsType) {
  scratch.write("ids.csv", "id\n16777217\n9007199254740993\n");
  write_model("INT64", "int64_data: 1", "shape { dims: -1 }");
  EXPECT_EQ(predicted("m.pbtxt --data x=ids.csv"), Tensor::from<int64_t>({2}, {16777217, 9007199254740993}));

  // The target has no declared type, and nor has x in the second model.
  scratch.write("times.csv", "a,b\n1700000001,1700000004\n");
  write_model("DOUBLE", "double_data: 1");
  scratch.write("plain.pbtxt", R"(op { type: "Mul" input: ["x", "w"] output: "y" }
                                  initializer { name: "w" data_type: DOUBLE double_data: 1 })");
  for (const std::string model : {"m.pbtxt", "plain.pbtxt"}) {
    EXPECT_EQ(output_of("eval " + model + " --data x=times.csv:a --data t=times.csv:b --criterion mse --target t"),
              "loss: 9.0000\n");
  }
}

TEST_F(Features, AStrayCategoryIsShownWhenTheModelHasNoRoomForIt) {
  write_model("FLOAT", "dims: 2 float_data: [1, 1]", "shape { dims: [-1, 2] }");
  scratch.write("soils.csv", "soil\nclay\nsand\nClay\n");
  const std::string error = backflow("predict m.pbtxt --data x=soils.csv:soil@onehot --out y.csv").err;
  EXPECT_NE(error.find(R"("soil" has 3 categories: "Clay", "clay", "sand")"), std::string::npos) << error;
}

TEST_F(Features, MeansComeFromTheTrainingRowsAndStayWithTheWeights) {
  write_model("FLOAT", "dims: 3 float_data: [1, 1, 1]");
  scratch.write("known.csv", "h,soil,p,q,r,gappy\n1,sand,0,0,0,1\n,clay,0,0,0,\n5,sand,0,0,0,1\n");
  scratch.write("new.csv", "soil,h,p,q,r\nsand,,0,0,0\nclay,70,0,0,0\n");
  const std::string train = "train m.pbtxt --criterion mse --target t --lr 0 --data t=known.csv:p:r ";
  const std::string gappy = train + "--data x=known.csv:h,soil@onehot ";
  EXPECT_NE(backflow(gappy).err.find("row 3, column \"h\": the cell is empty"), std::string::npos);
  output_of(gappy + "--missing mean --test x=new.csv --test t=new.csv --out w.npz");
  EXPECT_EQ(predicted("m.pbtxt --init w.npz --data x=new.csv"), Tensor::from<float>({2, 3}, {3, 0, 1, 70, 1, 0}));
  EXPECT_EQ(version_in("w.npz"), 2);
  EXPECT_NE(backflow("train m.pbtxt --criterion mse --target t --data x=known.csv:p:r --data t=known.csv:q:gappy "
                     "--missing mean")
                .err.find("column \"gappy\": the cell is empty"),
            std::string::npos);

  // Weights without means get them in a later training, but their columns cannot become categories.
  output_of(train + "--data x=known.csv:p:r --standardize --out old.npz");
  EXPECT_EQ(version_in("old.npz"), 1);
  scratch.write("later.csv", "p,q,r\n2,1,1\n,1,1\n4,1,1\n");
  output_of(train + "--init old.npz --data x=later.csv --missing mean --out new.npz");
  EXPECT_EQ(stored_encodings(load_tensors(scratch.path("new.npz"))).at("x").fill, (std::vector<double>{3, 1, 1}));
  EXPECT_NE(backflow(train + "--init old.npz --data x=known.csv:p,q,r@onehot").err.find("does not match"),
            std::string::npos);
}

// The first release wrote checkpoint_v1 after one epoch of this recipe, and weights_v1 after three. It took the old
// index for a feature, and rounded the cells and the rate of 0.1 to float32.
TEST_F(Features, ARunOfTheFirstReleaseGoesOnWithTheDataThatItHad) {
  shell("mkdir run && cp checkpoint_v1.safetensors run/checkpoint-000000002.safetensors");
  const std::string recipe =
      "train model.pbtxt --data x=twice.csv::b --data t=twice.csv:p:r --criterion mse --target t --batch 2 "
      "--optimizer sgd --lr 0.100000001490116119 --checkpoint run --resume --out w.npz ";
  EXPECT_NE(backflow(recipe + "--epochs 2").err.find("the data is not the same"), std::string::npos);
  output_of(recipe + "--standardize --epochs 2");
  EXPECT_NE(backflow(recipe + "--standardize --epochs 3").err.find("resuming after step 4"), std::string::npos);
  const Tensor reached = load_tensors(scratch.path("w.npz")).at("w");
  const Tensor unbroken = load_tensors(scratch.path("weights_v1.safetensors")).at("w");
  for (int i = 0; i < 3; ++i) EXPECT_NEAR(reached.data<double>()[i], unbroken.data<double>()[i], 1e-13);
  EXPECT_EQ(version_in("w.npz"), 1);
}

TEST_F(Features, StoredEncodingsOfEachVersionAreRead) {
  // The old index runs from 0 to 3. Outside a resumed run, it has all the digits of the input's type.
  const double weight = load_tensors(scratch.path("weights_v1.safetensors")).at("w").data<double>()[0];
  const Tensor first = predicted("model.pbtxt --init weights_v1.safetensors --data x=twice.csv:-p:r");
  EXPECT_NEAR(first.data<double>()[0], -1.5 / std::sqrt(1.25) * weight, 1e-15);

  // Trained at a rate of 0 on h,soil@onehot with --missing mean, where h was 0.1, 0.1 and a gap.
  scratch.write("new.csv", "soil,h\nsand,\nclay,1700000001\n");
  EXPECT_EQ(encode(load_table(scratch.path("new.csv")),
                   stored_encodings(load_tensors(scratch.path("weights_v2.safetensors"))).at("x")),
            Tensor::from<double>({2, 3}, {0.1, 0, 1, 1700000001, 1, 0}));
}

}  // namespace
}  // namespace backflow
