#include "passes/attention/primitives.h"

#include <bit>

#include "ops/float_kernels.h"
#include "passes/fused.h"

namespace backflow::attention {
namespace {

using enum kernels::Attention::Part;

// Settings are kept as one list of integers. One walk over their fields both writes and reads it.
class NumberList {
 public:
  NumberList() = default;
  explicit NumberList(Args args) : unread_(args.integers("form")) {}

  Arguments arguments() const { return {{"form", written_}}; }

  template <class... Fields>
  void operator()(Fields&... fields) {
    (visit(fields), ...);
  }
  template <class Item>
  void length(std::vector<Item>& items) {
    items.resize(exchange(std::ssize(items)));
  }

 private:
  int64_t exchange(int64_t number) {
    if (unread_.empty()) return written_.emplace_back(number);
    return std::exchange(unread_, unread_.subspan(1)).front();
  }

  void visit(int64_t& field) { field = exchange(field); }
  void visit(bool& field) { field = exchange(field ? 1 : 0) != 0; }
  void visit(double& field) { field = std::bit_cast<double>(exchange(std::bit_cast<int64_t>(field))); }
  void visit(kernels::Attention::Offsets& fields) {
    for (int64_t& field : fields) visit(field);
  }
  void visit(Shape& shape) {
    std::vector<int64_t> dims(shape.begin(), shape.end());
    length(dims);
    for (int64_t& dim : dims) visit(dim);
    shape = Shape(std::span<const int64_t>(dims));
  }

  std::span<const int64_t> unread_;
  std::vector<int64_t> written_;
};

void walk_fields(NumberList& list, kernels::AttentionMask& mask) {
  list(mask.planes, mask.rows, mask.columns, mask.queries, mask.keys, mask.hides, mask.guarded);
}

void walk_fields(NumberList& list, Settings& settings) {
  kernels::Attention& form = settings.form;
  list(form.queries, form.keys, form.width, form.value_width, form.origin, form.group, form.guarded);
  for (kernels::Attention::Matrix& matrix : form.matrices) list(matrix.row, matrix.column, matrix.scale);
  list.length(form.axes);
  for (kernels::Attention::Axis& axis : form.axes) list(axis.count, axis.strides);
  walk_fields(list, form.mask);
  list(settings.drops, settings.outputs);
  list.length(settings.shapes);
  for (Shape& shape : settings.shapes) list(shape);
}

template <class Fields>
Fields fields_from(Args args) {
  Fields fields;
  NumberList list(args);
  walk_fields(list, fields);
  return fields;
}

template <class Fields>
Arguments arguments_from(Fields fields) {
  NumberList list;
  walk_fields(list, fields);
  return list.arguments();
}

void infer_results(Inference& node) {
  const Settings settings = Settings::of(node.args);
  for (size_t i = 0; i < node.output_count(); ++i) node.set(node.dtype(0), settings.shapes[i], i);
}

template <class T>
kernels::AttentionInputs<T> inputs_at(const Settings& settings, const Operands& at) {
  kernels::AttentionInputs<T> inputs{at.in<T>(0), at.in<T>(1), at.in<T>(2)};
  size_t next = 3;
  if (settings.form.mask.planes > 0) inputs.mask = at.in<T>(next++);
  if (settings.drops) {
    inputs.random_key = at.in<int64_t>(next);
    inputs.dropout = *at.in<T>(next + 1);
  }
  return inputs;
}

Kernel prepare_attention_gradient(const Inference& node) {
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [settings = Settings::of(node.args), seed = node.input_count() - 1](const Operands& at) {
      const auto out = [&](int part) {
        return settings.outputs[part] < 0 ? nullptr : at.out<T>(settings.outputs[part]);
      };
      kernels::attention_gradient<T>(settings.form, inputs_at<T>(settings, at), at.in<T>(seed),
                                     {out(kDq), out(kDk), out(kDv), out(kScores)});
    };
  });
}

// Those of the products that it replaces: nothing is taken off for a mask, or added for computing scores again.
double plain_operations(const Inference& node) {
  const Settings settings = Settings::of(node.args);
  const kernels::Attention& form = settings.form;
  const auto count = [&](int part) -> int64_t { return settings.outputs[part] < 0 ? 0 : 1; };
  const int64_t of_values = count(kY) + count(kDv) + std::max({count(kDq), count(kDk), count(kScores)});
  const int64_t terms = (count(kY) + count(kDq) + count(kDk)) * form.width + of_values * form.value_width;
  return sums_of_products({form.heads(), form.queries, form.keys}, terms);
}

}  // namespace

Arguments mask_arguments(const kernels::AttentionMask& mask) { return arguments_from(mask); }

Settings Settings::of(Args args) { return fields_from<Settings>(args); }

Arguments Settings::arguments() const { return arguments_from(*this); }

constinit const Primitive kPackMask{
    .name = "PackAttentionMask",
    .inputs = {1, 2},
    .infer =
        [](Inference& node) {
          const auto mask = fields_from<kernels::AttentionMask>(node.args);
          node.set(node.dtype(0), {mask.planes, mask.plane_size()});
        },
    .reference = never_called,
    .prepare =
        [](const Inference& node) {
          return float_kernel(node.dtype(0), [&]<class T>(T) {
            return [mask = fields_from<kernels::AttentionMask>(node.args)](const Operands& at) {
              kernels::pack_attention_mask(mask, at.in<T>(0), mask.hides ? at.in<T>(1) : nullptr, at.out<T>());
            };
          });
        },
};

constinit const Primitive kAttention{
    .name = "Attention",
    .inputs = {3, 6},
    .infer = infer_results,
    .reference = never_called,
    .prepare =
        [](const Inference& node) {
          return float_kernel(node.dtype(0), [&]<class T>(T) {
            return [settings = Settings::of(node.args)](const Operands& at) {
              kernels::attention(settings.form, inputs_at<T>(settings, at), at.out<T>());
            };
          });
        },
    .operations = plain_operations,
};

constinit const Primitive kAttentionGradient{
    .name = "AttentionGradient",
    .inputs = {4, 7},
    .outputs = {1, 4},
    .infer = infer_results,
    .reference = never_called,
    .prepare = prepare_attention_gradient,
    .operations = plain_operations,
};

}  // namespace backflow::attention
