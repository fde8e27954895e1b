#include "passes/nhwc/primitives.h"

#include "kernels/nhwc/normalize.h"
#include "ops/type_rules.h"
#include "passes/fused.h"

namespace backflow {
namespace {

using kernels::FilterOrder;

std::vector<Value> those_given(std::initializer_list<Value> values) {
  std::vector<Value> given(values);
  std::erase(given, Value());
  return given;
}

/// Input `i`, or null if there are no more than that.
const float* input_if_any(const Operands& at, size_t i, size_t count) { return i < count ? at.in(i) : nullptr; }

kernels::FilterShape filter_shape(Args args) {
  const std::span<const int64_t> sizes = args.integers("filter");
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

FilterOrder filter_order(Args args) { return static_cast<FilterOrder>(args.integer("order")); }

kernels::Conv window_sizes(Args args) {
  const auto axis = [&](std::string_view name) {
    const std::span<const int64_t> a = args.integers(name);
    return kernels::WindowAxis{a[0], a[1], a[2], a[3], a[4], a[5], a[6]};
  };
  const std::span<const int64_t> counts = args.integers("counts");
  return {counts[0], counts[1], counts[2], counts[3], axis("height"), axis("width")};
}

kernels::NhwcPool pool_sizes(Args args) {
  const kernels::Conv sizes = window_sizes(args);
  return {sizes.batch, sizes.in_channels, sizes.height, sizes.width};
}

void infer_given_shape(Inference& node) { node.set(DType::kFloat32, Shape(node.args.integers("result"))); }

/// Where a FusedConv has its optional operands. 0 means that it has none.
struct EpiloguePlaces {
  explicit EpiloguePlaces(Args args) : relu(args.flag("relu")) {
    size_t next = 2;
    for (auto [place, name] : {std::pair{&bias, "bias"}, {&addend, "addend"}, {&gate, "gate"}}) {
      if (args.flag(name)) *place = next++;
    }
  }

  kernels::ConvEpilogue on(const Operands& at) const {
    const auto operand = [&](size_t place) { return place == 0 ? nullptr : at.in(place); };
    return {operand(bias), operand(addend), relu, operand(gate)};
  }

  size_t bias = 0, addend = 0, gate = 0;
  bool relu;
};

Kernel prepare_nhwc_conv(const Inference& node) {
  return [sizes = window_sizes(node.args), places = EpiloguePlaces(node.args)](const Operands& at) {
    kernels::nhwc_conv(sizes, at.in(0), at.in(1), places.on(at), at.out());
  };
}

Kernel prepare_nhwc_input_gradient(const Inference& node) {
  const kernels::Conv sizes = window_sizes(node.args);
  return [sizes, order = kernels::input_gradient_order(sizes), places = EpiloguePlaces(node.args)](const Operands& at) {
    kernels::nhwc_conv_input_gradient(sizes, at.in(0), at.in(1), order, places.on(at), at.out());
  };
}

double nhwc_conv_operations(const Inference& node) {
  const kernels::Conv c = window_sizes(node.args);
  return sums_of_products({c.batch, c.height.output, c.width.output, c.out_channels}, kernels::filter_of(c).taps());
}

template <auto kPool>
Kernel prepare_nhwc_average(const Inference& node) {
  return [pool = pool_sizes(node.args), count_padding = node.args.flag("count_padding")](const Operands& at) {
    kPool(pool, count_padding, at.in(0), at.out());
  };
}

kernels::ChannelColumns channel_columns(const Inference& node) {
  const int last = node.rank(0) - 1;
  return {product(node.shape(0), 0, last), node.shape(0)[last]};
}

void infer_channel_vectors(Inference& node) {
  for (size_t i = 0; i < node.output_count(); ++i) node.set(DType::kFloat32, {channel_columns(node).channels}, i);
}

/// The normalisation whose operands start at `first`, of `count` in all.
kernels::Normalization normalization_at(const Operands& at, size_t first, size_t count) {
  return {at.in(first), at.in(first + 1), input_if_any(at, first + 2, count), input_if_any(at, first + 3, count)};
}

}  // namespace

constinit const Primitive kPackFilter{
    .name = "PackFilter",
    .traits = kRearranges,
    .infer =
        [](Inference& node) {
          node.set(DType::kFloat32, {kernels::packed_filter_size(filter_shape(node.args), filter_order(node.args))});
        },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [shape = filter_shape(node.args), order = filter_order(node.args)](const Operands& at) {
        kernels::pack_filter(shape, order, at.in(0), at.out());
      };
    },
};

Value packed_filter(Value w, const kernels::FilterShape& shape, FilterOrder order) {
  return emit(
      kPackFilter, {w},
      {{"filter", {shape.outputs, shape.inputs, shape.window, shape.groups}}, {"order", static_cast<int64_t>(order)}});
}

Arguments window_arguments(const kernels::Conv& sizes, const Shape& result) {
  const auto listed = [](const kernels::WindowAxis& a) {
    return std::vector{a.input, a.output, a.kernel, a.stride, a.dilation, a.pad_begin, a.pad_end};
  };
  return {{"counts", {sizes.batch, sizes.in_channels, sizes.out_channels, sizes.groups}},
          {"height", listed(sizes.height)},
          {"width", listed(sizes.width)},
          {"result", std::vector(result.begin(), result.end())}};
}

FusedConv FusedConv::of(const Node& node) {
  const EpiloguePlaces places(node.args());
  const auto operand = [&](size_t place) { return place == 0 ? Value() : node.inputs[place]; };
  return {.primitive = node.primitive,
          .sizes = window_sizes(node.args()),
          .result = Shape(node.args().integers("result")),
          .input = node.inputs[0],
          .filter = node.inputs[1],
          .bias = operand(places.bias),
          .addend = operand(places.addend),
          .gate = operand(places.gate),
          .relu = places.relu};
}

Value FusedConv::emit() const {
  Arguments arguments = window_arguments(sizes, result);
  for (const auto& [is_set, name] :
       {std::pair{bool(bias), "bias"}, {bool(addend), "addend"}, {relu, "relu"}, {bool(gate), "gate"}}) {
    if (is_set) arguments.emplace_back(name, 1);
  }
  return backflow::emit(*primitive, those_given({input, filter, bias, addend, gate}), std::move(arguments));
}

constinit const Primitive kNhwcConv{
    .name = "NhwcConv",
    .inputs = {2, 5},
    .infer = infer_given_shape,
    .reference = never_called,
    .prepare = prepare_nhwc_conv,
    .operations = nhwc_conv_operations,
};

constinit const Primitive kNhwcConvInputGradient{
    .name = "NhwcConvInputGradient",
    .inputs = {2, 5},
    .infer = infer_given_shape,
    .reference = never_called,
    .prepare = prepare_nhwc_input_gradient,
    .operations = nhwc_conv_operations,
};

constinit const Primitive kNhwcConvWeightGradient{
    .name = "NhwcConvWeightGradient",
    .inputs = 2,
    .outputs = {1, 2},
    .infer =
        [](Inference& node) {
          infer_given_shape(node);
          if (node.output_count() == 2) node.set(DType::kFloat32, {node.output().shape[0]}, 1);
        },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [sizes = window_sizes(node.args), has_bias = node.output_count() == 2](const Operands& at) {
        kernels::nhwc_conv_weight_gradient(sizes, at.in(0), at.in(1), at.out(), has_bias ? at.out(1) : nullptr);
      };
    },
    .operations = nhwc_conv_operations,
};

constinit const Primitive kNhwcMaxPool{
    .name = "NhwcMaxPool",
    .outputs = {1, 2},
    .infer =
        [](Inference& node) {
          infer_given_shape(node);
          const int64_t channels = channel_columns(node).channels, pixels = node.output().shape.size() / channels;
          if (node.output_count() == 2) node.set(DType::kUint8, {pixels, kernels::winners_per_pixel(channels)}, 1);
        },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [pool = pool_sizes(node.args), has_winners = node.output_count() == 2](const Operands& at) {
        kernels::nhwc_max_pool(pool, at.in(0), at.out(), has_winners ? at.out<uint8_t>(1) : nullptr);
      };
    },
};

constinit const Primitive kNhwcMaxPoolGradient{
    .name = "NhwcMaxPoolGradient",
    .inputs = 2,
    .infer = infer_given_shape,
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [pool = pool_sizes(node.args)](const Operands& at) {
        kernels::nhwc_max_pool_gradient(pool, at.in(0), at.in<uint8_t>(1), at.out());
      };
    },
};

constinit const Primitive kNhwcAveragePool{
    .name = "NhwcAveragePool",
    .infer = infer_given_shape,
    .reference = never_called,
    .prepare = prepare_nhwc_average<kernels::nhwc_average_pool>,
};

constinit const Primitive kNhwcAveragePoolGradient{
    .name = "NhwcAveragePoolGradient",
    .infer = infer_given_shape,
    .reference = never_called,
    .prepare = prepare_nhwc_average<kernels::nhwc_average_pool_gradient>,
};

constinit const Primitive kChannelMoments{
    .name = "ChannelMoments",
    .outputs = 4,
    .infer =
        [](Inference& node) {
          infer_channel_vectors(node);
          node.set(DType::kFloat32, {kernels::kMomentRows, channel_columns(node).channels});
        },
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [size = channel_columns(node), epsilon = node.args.real("epsilon")](const Operands& at) {
        kernels::channel_moments(size, epsilon, at.in(0), at.out(), at.out(1), at.out(2), at.out(3));
      };
    },
};

constinit const Primitive kNormalize{
    .name = "Normalize",
    .inputs = {2, 5},
    .infer = infer_same,
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [size = channel_columns(node), count = node.input_count(),
              relu = node.args.flag("relu")](const Operands& at) {
        kernels::apply_normalization(size, normalization_at(at, 0, count), input_if_any(at, 4, count), relu, at.out());
      };
    },
    .reusable_input = [](const Node& node) { return node.inputs.size() == 5 ? 4 : -1; },
};

constinit const Primitive kNormalizeSums{
    .name = "NormalizeSums",
    .inputs = {3, 5},
    .outputs = 2,
    .infer = infer_channel_vectors,
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [size = channel_columns(node), count = node.input_count()](const Operands& at) {
        kernels::normalization_sums(size, normalization_at(at, 1, count), at.in(0), at.out(), at.out(1));
      };
    },
};

constinit const Primitive kNormalizeGradient{
    .name = "NormalizeGradient",
    .inputs = {5, 7},
    .infer = infer_same,
    .reference = never_called,
    .prepare = [](const Inference& node) -> Kernel {
      return [size = channel_columns(node), count = node.input_count()](const Operands& at) {
        kernels::normalization_gradient(size, normalization_at(at, 3, count), at.in(0), at.in(1), at.in(2), at.out());
      };
    },
    .reusable_input = [](const Node&) { return 0; },
};

const Node& normalize_sums(Value dy, const NormalizedSource& source) {
  const Value scale = source.bias ? source.scale : Value();
  return dy.graph().add(kNormalizeSums, those_given({dy, source.x, source.moments, scale, source.bias}), {}, 2);
}

Value normalize_gradient(Value dy, const NormalizedSource& source) {
  const Values& sums = normalize_sums(dy, source).outputs;
  return emit(kNormalizeGradient,
              those_given({dy, sums[0], sums[1], source.x, source.moments, source.scale, source.bias}));
}

}  // namespace backflow
