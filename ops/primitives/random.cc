// Random tensors, each a pure function of a key.
#include "kernels/random_stream.h"
#include "kernels/work.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

void require_key(const Type& key) {
  if (key.dtype != DType::kInt64 || !shapes_agree(key.shape, {2}))
    fail("a random key is int64[2], not {}", to_string(key));
}

void infer_draw(Inference& node) {
  require_key(node.input(0));
  require_float(node, 2);
  if (const auto shape = shape_operand(node, 1)) node.set(node.dtype(2), *shape);
}

template <class T>
void draw_uniform(Evaluation& node) {
  const kernels::RandomStream stream(node.input(0).data<int64_t>());
  Result<T> result(node.shape());
  for (int64_t i = 0; i < result.size(); ++i) result[i] = stream.uniform<T>(i);
  node.set(result);
}

void draw_normal(Evaluation& node) {
  const kernels::RandomStream stream(node.input(0).data<int64_t>());
  Result<double> result(node.shape());
  for (int64_t i = 0; i < result.size(); ++i) result[i] = stream.normal<double>(i);
  node.set(result);
}

template <bool Normal>
Kernel prepare_draw(const Inference& node) {
  const auto kernel = [count = node.output().shape.size()]<class T>(T) -> Kernel {
    return [count](const Operands& at) {
      kernels::for_ranges(count, count * (Normal ? 64 : 4), 1, [&](kernels::Range range) {
        const kernels::RandomStream stream(at.in<int64_t>(0));
        const CancellationPoll poll;
        for (int64_t i = range.begin; i < range.end; ++i) {
          poll();
          at.out<T>()[i] = Normal ? stream.normal<T>(i) : stream.uniform<T>(i);
        }
      });
    };
  };
  return node.dtype(2) == DType::kFloat32 ? kernel(float{}) : kernel(double{});
}

void infer_dropout_mask(Inference& node) {
  if (const Tensor* ratio = single_value(node, 2, "the ratio");
      ratio && !(ratio->item<double>() >= 0 && ratio->item<double>() < 1)) {
    fail("the ratio must be at least 0 and below 1, not {}", ratio->item<double>());
  }
  infer_draw(node);
}

template <class T>
void draw_mask(const int64_t* key, double ratio, int64_t count, T* mask) {
  kernels::RandomStream(key).dropout(ratio, 0, count, mask);
}

void dropout_mask_elements(Evaluation& node) {
  Tensor mask = Tensor::uninitialized(DType::kFloat64, node.shape());
  draw_mask(node.input(0).data<int64_t>(), node.input(2).item<double>(), mask.size(), mask.mutable_data<double>());
  node.set(mask);
}

Kernel prepare_dropout_mask(const Inference& node) {
  return [count = node.output().shape.size(), is_wide = node.dtype(2) == DType::kFloat64](const Operands& data) {
    if (is_wide) return draw_mask(data.in<int64_t>(0), *data.in<double>(2), count, data.out<double>());
    draw_mask(data.in<int64_t>(0), *data.in(2), count, data.out());
  };
}

}  // namespace

constinit const Primitive kNextRandom{
    .name = "NextRandom",
    .doc = "The key after this one. An unset key stands for the seed 0.",
    .traits = kTakesUnset,
    .infer = [](Inference& node) { node.set(DType::kInt64, {2}); },
    .apply =
        [](Args, std::span<Blob> in, std::span<Blob> out) {
          Tensor key = in[0].is_set() ? in[0].tensor() : Tensor::zeros(DType::kInt64, {2});
          require_key(Type::of(key));
          int64_t& draws = key.mutable_data<int64_t>()[1];
          draws = kWrappingAdd(draws, int64_t{1});
          out[0] = std::move(key);
        },
};

constinit const Primitive kRandomUniform{
    .name = "RandomUniform",
    .doc = "(key, shape, like): uniform in [0, 1), in the element type of `like`.",
    .inputs = 3,
    .infer = infer_draw,
    .reference =
        [](Evaluation& node) {
          node.dtype() == DType::kFloat32 ? draw_uniform<float>(node) : draw_uniform<double>(node);
        },
    .prepare = prepare_draw<false>,
};

constinit const Primitive kRandomNormal{
    .name = "RandomNormal",
    .doc = "(key, shape, like): standard normal, in the element type of `like`.",
    .inputs = 3,
    .infer = infer_draw,
    .reference = draw_normal,
    .prepare = prepare_draw<true>,
};

constinit const Primitive kDropoutMask{
    .name = "DropoutMask",
    .doc =
        "(key, shape, ratio): 0 with the probability `ratio`, and else 1 / (1 - ratio), in the ratio's element type.",
    .inputs = 3,
    .infer = infer_dropout_mask,
    .reference = dropout_mask_elements,
    .prepare = prepare_dropout_mask,
    .gradient =
        [](Backward& back) {
          const Value ratio = back.input(2);
          if (back.wants(2)) back.give(2, emit(kReduceSum, {back.grad() * back.output()}) / affine(ratio, -1, 1));
        },
};

PrimitiveTable random_primitives() {
  static constexpr std::array kTable{&kNextRandom, &kRandomUniform, &kRandomNormal, &kDropoutMask};
  return kTable;
}

}  // namespace backflow
