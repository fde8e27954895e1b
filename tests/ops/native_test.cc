// The native kernels against the reference: on random shapes and every element type, and at sizes that threads share.
#include <numeric>
#include <random>

#include "ops/reference.h"
#include "ops/type_rules.h"
#include "tests/ops/launches.h"
#include "tests/support/errors.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

class NativeKernels : public testing::Test {
 protected:
  int64_t between(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random_); }
  Tensor filled(const Shape& shape) { return retyped(random_tensor(shape, random_(), -9, 9), dtype_); }

  // For long sums, whose rounding errors would else exceed the tolerance.
  Tensor small(const Shape& shape) { return retyped(random_tensor(shape, random_(), -0.1, 0.1), dtype_); }

  // Of a random type. One in ten such tensors has some that are out of range.
  Tensor indices(const Shape& shape, int64_t length, bool wrap) {
    constexpr std::array kTypes{DType::kInt64, DType::kInt64, DType::kInt32, DType::kInt16, DType::kUint64};
    const int64_t excess = between(0, 9) == 0 ? 2 : 0;
    std::vector<int64_t> values(shape.size());
    for (int64_t& value : values) value = between((wrap ? -length : 0) - excess, length - 1 + excess);
    return Tensor::from(shape, values).cast(kTypes[between(0, kTypes.size() - 1)]);
  }

  static Tensor dims(const Shape& shape) { return ints({shape.begin(), shape.end()}); }
  static Shape with(Shape shape, int axis, int64_t extent) {
    shape[axis] = extent;
    return shape;
  }
  static void check(const std::string& primitive, const std::vector<Tensor>& inputs, const Arguments& arguments = {},
                    int outputs = 1) {
    EXPECT_TRUE(is_fast(compare_kernels(primitive, inputs, arguments, outputs))) << primitive;
  }

  static Tensor result_of(const std::string& primitive, const std::vector<Tensor>& inputs,
                          const Arguments& arguments = {}) {
    TensorMap named;
    for (const Tensor& input : inputs) named.emplace("x" + std::to_string(named.size()), input);
    return interpreted(lone_primitive(primitive, inputs.size(), arguments, 1), named, {"y0"})["y0"];
  }

  // Calls `test(x, axis)`. No x is empty.
  void for_random_tensors(const std::function<void(const Tensor&, int)>& test) {
    for (size_t round = 0; round < 20 * kEveryType.size() && !HasFailure(); ++round) {
      dtype_ = kEveryType[round % kEveryType.size()];
      Shape shape;
      for (int64_t rank = between(1, 4); rank > 0; --rank) shape.push_back(between(1, 6));
      test(filled(shape), static_cast<int>(between(0, shape.rank() - 1)));
    }
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      dtype_ = dtype;
      const Tensor large = filled({3, 101, 301});
      for (int axis = 0; axis < 3; ++axis) test(large, axis);
    }
  }

  // Calls `test(x, geometry, kernel)`, in float32 over three axes and in float64 over one to three.
  void for_random_windows(const std::function<void(const Tensor&, Arguments, const Shape&)>& test) {
    for (int round = 0; round < 80 && !HasFailure(); ++round) {
      const int rank = std::min(round % 4 + 1, 3);
      dtype_ = round % 4 == 3 ? DType::kFloat32 : DType::kFloat64;
      Shape shape{between(1, 2), between(1, 3)};
      std::vector<int64_t> kernel, strides, dilations, pads(2 * size_t(rank));
      for (int64_t& pad : pads) pad = between(-1, 3);
      for (int axis = 0; axis < rank; ++axis) {
        kernel.push_back(between(1, 3));
        strides.push_back(between(1, 3));
        dilations.push_back(between(1, 2));
        shape.push_back(between(7, 9));
      }
      test(small(shape), {{"kernel", kernel}, {"strides", strides}, {"dilations", dilations}, {"pads", pads}},
           Shape(kernel));
    }
    // Its patches come in several blocks, and its planes in several runs.
    dtype_ = DType::kFloat64;
    test(small({2, 20, 47, 45}), {{"kernel", {3, 3}}, {"pads", {1, 1, 1, 1}}}, {3, 3});
  }

 private:
  std::mt19937 random_{3};  // NOLINT(bugprone-random-generator-seed): a test should repeat.
  DType dtype_ = DType::kFloat32;
};

TEST_F(NativeKernels, ReduceAndTranspose) {
  for_random_tensors([&](const Tensor& x, int axis) {
    const int other = static_cast<int>(between(0, x.rank() - 1));
    const Tensor axes = axis == other ? ints({axis}) : ints({axis, other});
    for (const char* reduction : {"ReduceMax", "ReduceMin"}) check(reduction, {x, axes});
    check("ArgMax", {x}, {{"axis", axis}, {"smallest", between(0, 1)}, {"last", between(0, 1)}});
    if (!is_float(x.dtype())) {
      for (const char* reduction : {"ReduceSum", "ReduceProd"}) check(reduction, {x, axes});
    } else {
      for (const char* reduction : {"ReduceMean", "ReduceNorm"}) check(reduction, {x, axes});
      check("ReduceProd", {x, ints({0})});
    }
    std::vector<int64_t> order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[axis], order[other]);
    check("Transpose", {x}, {{"axes", order}});
  });
}

// The rows that ask for a tuned kernel rest on this.
TEST_F(NativeKernels, AreToldFromTunedOnes) {
  EXPECT_EQ(compare_kernels("Transpose", {ints({1, 2, 3, 4}).reshaped({2, 2})}), Route::kNative);
  EXPECT_EQ(compare_kernels("MaxPool", {filled({1, 1, 2, 2, 2})}), Route::kNative);
  EXPECT_EQ(compare_kernels("MaxPool", {filled({1, 1, 2, 2})}), Route::kOtherFast);
}

TEST_F(NativeKernels, CutAndJoin) {
  for_random_tensors([&](const Tensor& x, int axis) {
    const Shape& shape = x.shape();
    const int64_t cut = between(0, shape[axis]);
    check("Concat", {x, filled(with(shape, axis, between(0, 2))), x}, {{"axis", axis}});
    check("Split", {x, ints({cut, shape[axis] - cut})}, {{"axis", axis}}, 2);
    check("Broadcast", {filled(with(with(shape, axis, 1), 0, 1)), dims(shape)});
    std::vector<int64_t> order(x.rank()), starts, ends, steps;
    std::iota(order.begin(), order.end(), 0);
    for (const int64_t length : shape) {
      steps.push_back(std::array{1, 1, 1, 2, -1, -3}[between(0, 5)]);
      starts.push_back(steps.back() > 0 ? between(0, 1) : -1);
      ends.push_back(steps.back() > 0 ? length - between(0, 1) : -length - between(0, 1));
    }
    const Tensor first = ints(starts), last = ints(ends), axes = ints(order), by = ints(steps);
    check("Slice", {x, first, last, axes, by});
    check("Unslice", {result_of("Slice", {x, first, last, axes, by}), dims(shape), first, last, axes, by});
  });
}

TEST_F(NativeKernels, Pad) {
  for_random_tensors([&](const Tensor& x, int) {
    for (const char* mode : {"constant", "edge", "reflect", "wrap"}) {
      std::vector<int64_t> pads(2 * size_t(x.rank()));
      for (int axis = 0; axis < x.rank(); ++axis) {
        const int64_t length = x.shape()[axis], crop = length > 3 ? 1 : 0;
        for (const int side : {0, x.rank()})
          pads[side + axis] = between(-crop, std::min<int64_t>(length - 1 - crop, 4));
      }
      check("Pad", {x, ints(pads), filled({})}, {{"mode", mode}});
      // These may leave nothing, or go round more than once.
      for (int64_t& pad : pads) pad = between(-2, 3);
      compare_kernels("Pad", {x, ints(pads), filled({})}, {{"mode", mode}});
    }
  });
}

TEST_F(NativeKernels, GatherAndScatter) {
  for_random_tensors([&](const Tensor& x, int axis) {
    const Shape& shape = x.shape();
    const int64_t count = between(1, std::min<int64_t>(2 * shape[axis], 150));
    const bool wrap = between(0, 1) == 1;
    const Arguments arguments{{"axis", axis}, {"wrap", wrap}};
    const Tensor values = filled(with(shape, axis, count));
    const Tensor few = indices({count}, shape[axis], wrap), many = indices(values.shape(), shape[axis], wrap);
    check("Gather", {x, few}, arguments);
    check("Gather", {x, indices({}, shape[axis], wrap)}, arguments);
    check("GatherElements", {x, many}, arguments);
    check("ScatterAdd", {values, few, dims(shape)}, arguments);
    check("ScatterAddElements", {values, many, dims(shape)}, arguments);
    compare_kernels("GatherElements", {x, indices(with(shape, 0, 1), shape[axis], wrap)}, arguments);
  });
}

TEST_F(NativeKernels, FoldRows) {
  for_random_tensors([&](const Tensor& x, int) {
    const int64_t rows = x.shape()[0], width = x.size() / rows, cut = between(0, rows);
    const Tensor table = x.reshaped({rows, width}), places = indices({5}, rows, false);
    for (const char* keep : {"last", "max", "min"})
      check("Scatter", {table, filled({5, width}), places}, {{"keep", keep}});
    check("SumBags", {table, places.cast(DType::kInt32), ints({3, 0, 2})});
    check("ScatterBags", {filled({3, width}), places.cast(DType::kInt64), ints({3, 0, 2}), dims(table.shape())});
    check("MaxBags", {x, ints({cut, between(0, 9) == 0 ? 1 : 0, rows - cut})});
  });
}

TEST_F(NativeKernels, ScanAndRank) {
  for_random_tensors([&](const Tensor& x, int axis) {
    const int64_t k = between(1, between(0, 1) == 0 ? x.shape()[axis] : std::min<int64_t>(x.shape()[axis], 5));
    check("TopPlaces", {x, ints({k})}, {{"axis", axis}, {"smallest", between(0, 1)}});
    if (x.dtype() == DType::kBool) return;
    Arguments arguments{{"exclusive", between(0, 1)}, {"reverse", between(0, 1)}};
    check("CumSum", {x, ints({axis})}, arguments);
    arguments.emplace_back("start", between(-2, 2));
    check("Recurrence", {x, retyped(random_tensor(x.shape(), 1), x.dtype()), ints({axis})}, arguments);
  });
}

TEST_F(NativeKernels, RankTiesAndSpecialValuesAsTheReferenceDoes) {
  constexpr std::array kSpecial{0.0F, -0.0F, NAN, -NAN, INFINITY, -INFINITY, 1.0F, -1.0F};
  std::vector<float> values(200);
  for (float& value : values) value = kSpecial[between(0, kSpecial.size() - 1)];
  const Tensor extremes = ints({0, INT64_MAX, INT64_MIN, -1, INT64_MAX - 1, INT64_MIN});
  for (const int smallest : {0, 1}) {
    for (const int64_t k : {1, 7, 60, 130, 200}) {
      check("TopPlaces", {floats({200}, values), ints({k})}, {{"smallest", smallest}});
    }
    for (const Tensor& x : {extremes, extremes.cast(DType::kUint64)}) {
      check("TopPlaces", {x, ints({6})}, {{"smallest", smallest}});
    }
  }
  for (const char* keep : {"max", "min"}) {
    check("Scatter", {floats({1, 3}, {NAN, 1, 2}), floats({1, 3}, {1, NAN, 3}), ints({0})}, {{"keep", keep}});
  }
}

TEST_F(NativeKernels, Convolve) {
  for_random_windows([&](const Tensor& x, Arguments geometry, const Shape& kernel) {
    const int64_t groups = between(0, 1) == 0 ? 1 : x.shape()[1], filters = groups * between(1, 3);
    geometry.emplace_back("groups", groups);
    const Tensor w = small(Shape{filters, x.shape()[1] / groups} + kernel);
    const Tensor dy = small(result_of("Conv", {x, w}, geometry).shape());
    check("Conv", {x, w, small({filters})}, geometry);
    check("ConvInputGradient", {dy, w, dims(x.shape())}, geometry);
    check("ConvWeightGradient", {x, dy, dims(w.shape())}, geometry, 2);
  });
}

TEST_F(NativeKernels, Pool) {
  for_random_windows([&](const Tensor& smooth, Arguments geometry, const Shape&) {
    std::vector<double> with_ties = smooth.to_vector<double>();
    for (double& value : with_ties) value = between(0, 40) == 0 ? NAN : std::round(20 * value);
    const Tensor x = Tensor::from(smooth.shape(), with_ties).cast(smooth.dtype());
    const Tensor g = small(result_of("MaxPool", {x}, geometry).shape());
    check("MaxPool", {x}, geometry);
    check("MaxPoolGradient", {g, x}, geometry);
    check("MaxPoolSelect", {smooth, x}, geometry);
    geometry.emplace_back("count_padding", between(0, 1));
    check("AveragePool", {smooth}, geometry);
    check("AveragePoolGradient", {g, dims(x.shape())}, geometry);
  });
}

// Passes fuse these, so no net can name them.
TEST_F(NativeKernels, RectifyInsideAConvolutionAndAPoolsGradient) {
  Net net;
  net.add("Conv", {"x", "w", "b"}, {"y"});
  net.add("Relu", {"y"}, {"y"});
  net.add("MaxPool", {"y"}, {"y"}, {{"kernel", {2, 2, 2}}});
  for (Operator& op : net.operators) op.domain = "backflow";
  const auto [training, gradients] = differentiate(net, {{"y"}, {"x"}});
  const TensorMap inputs{
      {"x", small({2, 2, 6, 6, 6})}, {"w", small({3, 2, 2, 2, 2})}, {"b", floats({3}, {0, -0.02F, -1})}};
  EXPECT_TRUE(plan_agrees(training, inputs, {"y", gradients[0].name}));
}

TEST_F(NativeKernels, Normalise) {
  for_random_tensors([&](const Tensor& x, int axis) {
    if (!is_float(x.dtype())) return;
    const Shape& shape = x.shape();
    const Tensor matrix = x.reshaped({x.size() / shape[axis], shape[axis]});
    check("Standardize", {matrix}, {{"epsilon", 0.5}}, 4);
    check("StandardizeGradient", {small(matrix.shape()), matrix, small({shape[axis]})});
    if (x.dtype() == DType::kFloat32) return;
    const Shape row = sub_shape(shape, axis, shape.rank());
    Shape moments = shape;
    for (int i = axis; i < shape.rank(); ++i) moments[i] = 1;
    const Arguments arguments{{"axis", axis}, {"rms", between(0, 1)}};
    check("LayerNorm", {x, filled(row), filled(row)}, {arguments[0], arguments[1], {"epsilon", 0.5}}, 3);
    check("LayerNormGradient", {small(shape), x, small(row), small(moments), small(moments), dims(row)}, arguments, 3);
    if (x.rank() < 2) return;
    check("Standardize", {x}, {{"epsilon", 0.5}}, 4);
    check("StandardizeGradient", {small(shape), x, small({shape[1]})});
  });
}

TEST_F(NativeKernels, Fourier) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    for (const int64_t length : {1, 2, 3, 4, 8, 9, 25, 49, 60, 64, 77, 131, 400, 512}) {
      const Shape shape{between(1, 3), length, between(0, 1) == 0 ? 1 : between(2, 19), 2};
      check("Fourier", {small(shape).cast(dtype), ints({1})}, {{"inverse", between(0, 1)}});
    }
  }
}

// Added up in float32, 100,000 tenths come to 9998.56.
TEST_F(NativeKernels, LongSumsOfFloat32DoNotDrift) {
  const Tensor tenths = Tensor::full(DType::kFloat32, {100'000}, 0.1);
  const Tensor zeros = Tensor::zeros(DType::kInt64, tenths.shape());
  check("CumSum", {tenths, ints({0})});
  for (const char* primitive : {"ScatterAdd", "ScatterAddElements"}) check(primitive, {tenths, zeros, ints({2})});
  check("ScatterAdd",
        {Tensor::full(DType::kFloat32, {10'000, 8}, 0.1), Tensor::zeros(DType::kInt64, {10'000}), ints({50'000, 8})});
}

TEST_F(NativeKernels, RefuseTheMostExtremeIndices) {
  for (const int64_t index : {INT64_MIN, INT64_MIN + 2, INT64_MAX, int64_t{-4}, int64_t{3}}) {
    const std::vector<Tensor> inputs{filled({3}), ints({0, index})};
    check("Gather", inputs, {{"wrap", 1}});
    const Net net = lone_primitive("Gather", 2, {{"wrap", 1}}, 1);
    EXPECT_TRUE(fails_with([&] { compiled(net, {{"x0", inputs[0]}, {"x1", inputs[1]}}, {"y0"}); },
                           {std::to_string(index), "out of range for 3 entries"}));
  }
}

TEST(Strided, CopiesThatThreadsShareReachEveryElement) {
  const Tensor source = random_tensor({1, 301, 500}, 1);
  Strided odd_rows_backwards(source.shape());
  odd_rows_backwards.shape[1] = 150;
  odd_rows_backwards.strides[1] = -1000;
  odd_rows_backwards.offset = 299 * 500;
  const Tensor part = read_strided(source, odd_rows_backwards);
  Tensor written = Tensor::zeros(DType::kFloat32, source.shape());
  write_strided(written, odd_rows_backwards, part);
  for (int64_t i = 0; i < source.size(); ++i) {
    const int64_t row = i / 500;
    const float value = source.data<float>()[i];
    ASSERT_EQ(written.data<float>()[i], row % 2 == 1 ? value : 0);
    if (row % 2 == 0) continue;
    ASSERT_EQ(part.data<float>()[(299 - row) / 2 * 500 + i % 500], value);
  }
}

}  // namespace
}  // namespace backflow::test
