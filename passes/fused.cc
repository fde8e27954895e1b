#include "passes/fused.h"

#include <algorithm>

#include "kernels/optimizers.h"
#include "kernels/rows.h"
#include "kernels/small_gemm.h"
#include "ops/bags.h"
#include "ops/float_kernels.h"
#include "ops/primitives.h"
#include "ops/reduction_kernels.h"
#include "runtime/fail.h"
#include "runtime/tape.h"

namespace backflow {
namespace {

kernels::Gemm product_of(const Inference& node, size_t first) {
  return GemmSettings::of(node.args).product(node.shape(first), node.shape(first + 1));
}

Kernel prepare_gemm(const Inference& node) {
  const kernels::Gemm product = product_of(node, 0);
  const GemmSettings settings = GemmSettings::of(node.args);
  return float_kernel(node.dtype(0), [&]<class T>(T) -> Kernel {
    if (settings.fits_small_kernel(node.shape(0), node.shape(1))) {
      return [multiply = kernels::SmallGemm<T>(product), has_addend = settings.has_addend](const Operands& at) {
        multiply({.a = at.in<T>(0), .b = at.in<T>(1), .c = at.out<T>(), .addend = has_addend ? at.in<T>(2) : nullptr});
      };
    }
    return [product, settings](const Operands& at) {
      settings.multiply(product, [&](size_t i) { return at.in<T>(i); }, at.out<T>());
    };
  });
}

kernels::Gemm packing_of(const Inference& node) {
  const bool transposed = GemmSettings::of(node.args).transpose_b;
  return {.n = node.shape(0)[transposed ? 0 : 1], .k = node.shape(0)[transposed ? 1 : 0], .transpose_b = transposed};
}

void infer_packing(Inference& node) {
  const auto size = node.dtype(0) == DType::kFloat32 ? kernels::packed_b_size<float> : kernels::packed_b_size<double>;
  node.set(node.dtype(0), {size(packing_of(node))});
}

Kernel prepare_packing(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [packing = packing_of(node)](const Operands& at) { kernels::pack_b(packing, at.in<T>(0), at.out<T>()); };
  });
}

Kernel prepare_dense_step(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [count = node.shape(0).size(), rate = RealInput(node, 1)](const Operands& at) {
      kernels::sgd_update(count, rate(at), at.in<T>(2), at.out<T>());
    };
  });
}

Kernel prepare_product_step(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [product = product_of(node, 2), rate = RealInput(node, 1)](const Operands& at) {
      kernels::Gemm step = product;
      step.alpha = -rate(at);
      kernels::gemm<T>(step, {.a = at.in<T>(2), .b = at.in<T>(3), .c = at.out<T>(), .addend = at.out<T>()});
    };
  });
}

void infer_step(Inference& node) {
  if (node.input(0).is_tensor()) node.set(node.input(0));
}

void skip_step(Args /*args*/, std::span<Blob> in, std::span<Blob> out) { out[0] = std::move(in[0]); }

void check_rows(Evaluation& node) {
  const auto [rows, wrap] = CheckRowsSettings::of(node.args);
  Tensor indices = node.input(0).cast(DType::kInt64);
  const std::span<const int64_t> given = indices.values<int64_t>();
  if (wrap && std::any_of(given.begin(), given.end(), [](int64_t index) { return index < 0; })) {
    for (int64_t& index : std::span(indices.mutable_data<int64_t>(), given.size()))
      index += index < 0 && index >= -rows ? rows : 0;
  }
  const Tensor lengths = node.input_count() > 1 ? node.input(1).cast(DType::kInt64)
                                                : Tensor::full(DType::kInt64, {1}, double(indices.size()));
  check_bags(rows, {indices.data<int64_t>(), indices.size()}, {lengths.data<int64_t>(), lengths.size()});
  node.set(indices);
  if (node.output_count() > 1) node.set(lengths, 1);
}

int64_t row_width(const Inference& node) { return product(node.shape(0), 1, node.rank(0)); }

Kernel prepare_rows_step(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [width = row_width(node), rate = RealInput(node, 1), count = node.shape(3).size()](const Operands& at) {
      kernels::scatter_add_rows(width, -rate(at), at.in<T>(2), {at.in<int64_t>(3), count}, at.out<T>());
    };
  });
}

Kernel prepare_bags_step(const Inference& node) {
  const int64_t width = row_width(node), count = node.shape(3).size(), bags = node.shape(4).size();
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [width, count, bags, rate = RealInput(node, 1)](const Operands& at) {
      kernels::scatter_add_bags(width, -rate(at), at.in<T>(2), {at.in<int64_t>(3), count}, {at.in<int64_t>(4), bags},
                                at.out<T>());
    };
  });
}

void infer_stack(Inference& node) {
  const Type& tape = node.input(0);
  for (size_t i = 0; tape.fields != nullptr && i < node.output_count(); ++i) {
    const Type& field = (*tape.fields)[i];
    if (!field.is_tensor()) continue;
    Type type = Type::tensor(field.dtype, field.shape);
    type.shape[0] = kUnknownDim;
    type.partial = true;
    node.set(type, i);
  }
}

void stack_records(Args /*args*/, std::span<Blob> in, std::span<Blob> out) {
  // The list is walked once, since each link may miss the cache.
  thread_local std::vector<const Blob*> records;
  records.clear();
  for (std::span<const Blob> record = newest_record(in[0]); !record.empty(); record = newest_record(record[0])) {
    if (std::none_of(record.begin() + 1, record.end(), is_absent)) records.push_back(&record[1]);
  }
  if (records.empty()) return std::fill(out.begin(), out.end(), absent_blob());
  for (size_t field = 0; field < out.size(); ++field) {
    const Tensor& example = records.back()[field].tensor();
    Shape shape = example.shape();
    shape[0] = 0;
    for (const Blob* fields : records) shape[0] += fields[field].tensor().shape()[0];
    Tensor stacked = Tensor::uninitialized(example.dtype(), shape);
    auto* to = static_cast<char*>(stacked.mutable_bytes());
    for (const Blob* fields : records) {
      const Tensor& part = fields[field].tensor();
      to = std::copy_n(static_cast<const char*>(part.bytes()), part.byte_size(), to);
    }
    out[field] = std::move(stacked);
  }
}

}  // namespace

void never_called(Evaluation& /*node*/) { fail("a fused node has no kernel for its inputs"); }

GemmSettings GemmSettings::of(Args args) {
  return {args.flag("transpose_a"),
          args.flag("transpose_b"),
          args.flag("bias"),
          args.flag("addend"),
          args.integer("packed_columns", 0),
          static_cast<kernels::Activation>(args.integer("activation", 0)),
          args.flag("column")};
}

Arguments GemmSettings::arguments() const {
  Arguments list{
      {"transpose_a", transpose_a}, {"transpose_b", transpose_b},       {"bias", has_bias},
      {"addend", has_addend},       {"packed_columns", packed_columns}, {"activation", static_cast<int>(activation)},
      {"column", addend_is_column}};
  std::erase_if(list, [](const Argument& argument) { return std::get<int64_t>(argument.value) == 0; });
  return list;
}

kernels::Gemm GemmSettings::product(const Shape& a, const Shape& b) const {
  return {.m = a[transpose_a ? 1 : 0],
          .n = packed_columns > 0 ? packed_columns : b[transpose_b ? 0 : 1],
          .k = a[transpose_a ? 0 : 1],
          .transpose_a = transpose_a,
          .transpose_b = transpose_b,
          .activation = activation,
          .addend_is_column = addend_is_column};
}

bool GemmSettings::fits_small_kernel(const Shape& a, const Shape& b) const {
  return !has_bias && packed_columns == 0 && kernels::is_small(product(a, b));
}

constinit const Primitive kGemm{
    .name = "Gemm",
    .inputs = {2, 4},
    .infer =
        [](Inference& node) {
          const kernels::Gemm product = product_of(node, 0);
          node.set(node.dtype(0), {product.m, product.n});
        },
    .reference = never_called,
    .prepare = prepare_gemm,
    .operations = [](const Inference& node) { return sums_of_products(node.output().shape, product_of(node, 0).k); },
    .reusable_input =
        [](const Node& node) {
          const GemmSettings settings = GemmSettings::of(node.args());
          return settings.has_addend && !settings.addend_is_column ? int(node.inputs.size()) - 1 : -1;
        },
};

constinit const Primitive kPackMatrix{
    .name = "PackMatrix",
    .traits = kRearranges,
    .infer = infer_packing,
    .reference = never_called,
    .prepare = prepare_packing,
};

constinit const Primitive kSumOfProducts{
    .name = "SumOfProducts",
    .inputs = 2,
    .infer = [](Inference& node) { node.set(node.dtype(0), Shape(node.args.integers("kept"))); },
    .reference = never_called,
    .prepare =
        [](const Inference& node) { return product_sum_kernel(node, node.args.flag("mean"), node.output().shape); },
};

constinit const Primitive kDenseStep{
    .name = "DenseStep",
    .inputs = 3,
    .traits = kUpdate,
    .infer = infer_step,
    .reference = never_called,
    .apply = skip_step,
    .prepare = prepare_dense_step,
};

constinit const Primitive kProductStep{
    .name = "ProductStep",
    .inputs = 4,
    .traits = kUpdate,
    .infer = infer_step,
    .reference = never_called,
    .apply = skip_step,
    .prepare = prepare_product_step,
    .operations = [](const Inference& node) { return sums_of_products(node.shape(0), product_of(node, 2).k); },
};

constinit const Primitive kCheckRows{
    .name = "CheckRows",
    .inputs = {1, 2},
    .outputs = {1, 2},
    .traits = kFallible,
    .infer =
        [](Inference& node) {
          for (size_t i = 0; i < node.input_count(); ++i) node.set(DType::kInt64, node.shape(i), i);
        },
    .reference = check_rows,
};

constinit const Primitive kRowsStep{
    .name = "RowsStep",
    .inputs = 4,
    .traits = kUpdate,
    .infer = infer_step,
    .reference = never_called,
    .apply = skip_step,
    .prepare = prepare_rows_step,
};

constinit const Primitive kBagsStep{
    .name = "BagsStep",
    .inputs = 5,
    .traits = kUpdate,
    .infer = infer_step,
    .reference = never_called,
    .apply = skip_step,
    .prepare = prepare_bags_step,
};

constinit const Primitive kIsPresent{
    .name = "IsPresent",
    .infer = [](Inference& node) { node.set(DType::kBool, {}); },
    .apply = [](Args, std::span<Blob> in,
                std::span<Blob> out) { out[0] = Tensor::full(DType::kBool, {}, is_absent(in[0]) ? 0 : 1); },
};

constinit const Primitive kStackRecords{
    .name = "StackRecords",
    .outputs = {1, 2},
    .infer = infer_stack,
    .apply = stack_records,
};

constinit const Primitive kFusedChain{
    .name = "FusedChain",
    .inputs = {1, kMany},
    .outputs = {1, kMany},
    .fits_regions =
        [](const Node& node) {
          return node.regions.size() == 1 && node.regions[0]->results.size() == node.outputs.size();
        },
};

}  // namespace backflow
