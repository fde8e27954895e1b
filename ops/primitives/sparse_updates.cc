// Optimiser steps on chosen rows. The inputs are the table and its state, the rows of the gradient, their indices, and
// then single numbers. One body serves the reference and the fast kernel, which works in place.
#include "ops/sparse_updates.h"

#include <cmath>

#include "ops/float_kernels.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

constexpr size_t kMostInputs = 6;

// One row of the table, of each part of its state, and of the gradient.
template <class T>
struct Row {
  int64_t width;
  T* w;
  std::array<T*, 2> state;
  const T* g;
  T rate;
};

template <class T>
T mean_square(int64_t width, auto element) {
  T total = 0;
  for (int64_t i = 0; i < width; ++i) total += element(i) * element(i);
  return total / static_cast<T>(width);
}

struct Add {
  static constexpr size_t kTables = 1;
  explicit Add(Args /*args*/) {}

  template <class T>
  void step(const Row<T>& row) const {
    for (int64_t i = 0; i < row.width; ++i) row.w[i] += row.rate * row.g[i];
  }
};

struct Momentum {
  static constexpr size_t kTables = 2;
  explicit Momentum(Args args) : momentum(args.real("momentum", 0)), nesterov(args.flag("nesterov")) {}

  // `taken` may be the gradient's own memory.
  template <class T>
  void step(const Row<T>& row, T* taken) const {
    T* velocity = row.state[0];
    for (int64_t i = 0; i < row.width; ++i) {
      const T push = row.rate * row.g[i];
      velocity[i] = T(momentum) * velocity[i] + push;
      taken[i] = nesterov ? T(momentum) * velocity[i] + push : velocity[i];
      row.w[i] -= taken[i];
    }
  }

  double momentum;
  bool nesterov;
};

struct Adagrad {
  static constexpr size_t kTables = 2;
  explicit Adagrad(Args args)
      : epsilon(args.real("epsilon")), weight_decay(args.real("weight_decay", 0)), row_wise(args.flag("row_wise")) {}

  template <class T>
  void step(const Row<T>& row) const {
    T* squares = row.state[0];
    const auto gradient = [&](int64_t i) { return row.g[i] + T(weight_decay) * row.w[i]; };
    if (row_wise) squares[0] += mean_square<T>(row.width, gradient);
    for (int64_t i = 0; i < row.width; ++i) {
      const T g = gradient(i);
      if (!row_wise) squares[i] += g * g;
      row.w[i] += row.rate * g / (std::sqrt(squares[row_wise ? 0 : i]) + T(epsilon));
    }
  }

  double epsilon, weight_decay;
  bool row_wise;
};

struct Adam {
  static constexpr size_t kTables = 3;
  explicit Adam(Args args)
      : beta1(args.real("beta1")),
        beta2(args.real("beta2")),
        epsilon(args.real("epsilon")),
        row_wise(args.flag("row_wise")) {}

  template <class T>
  void step(const Row<T>& row) const {
    const auto [means, squares] = row.state;
    const auto follow = [](T& average, double beta, T latest) { average = T(beta) * average + T(1 - beta) * latest; };
    if (row_wise) follow(squares[0], beta2, mean_square<T>(row.width, [g = row.g](int64_t i) { return g[i]; }));
    for (int64_t i = 0; i < row.width; ++i) {
      follow(means[i], beta1, row.g[i]);
      if (!row_wise) follow(squares[i], beta2, row.g[i] * row.g[i]);
      row.w[i] += row.rate * means[i] / (std::sqrt(squares[row_wise ? 0 : i]) + T(epsilon));
    }
  }

  double beta1, beta2, epsilon;
  bool row_wise;
};

bool is_row_wise(const auto& rule) {
  if constexpr (requires { rule.row_wise; }) {
    return rule.row_wise;
  } else {
    return false;
  }
}

template <class Rule>
void infer_step(Inference& node) {
  constexpr size_t kGradient = Rule::kTables;
  const Rule rule(node.args);
  require_float(node, 0);
  require_same_dtype(node, kGradient + 1);
  const Shape& table = node.shape(0);
  if (table.rank() == 0) fail("the table must have rows, but is a scalar");
  const auto size = [&](size_t i) { return product(node.shape(i), 0, node.rank(i)); };
  for (size_t i = 1; i < kGradient; ++i) {
    const bool by_row = i + 1 == kGradient && is_row_wise(rule);
    if (by_row ? !dims_agree(size(i), table[0]) : !shapes_agree(node.shape(i), table)) {
      fail("the state {} does not fit the table {}", to_string(node.input(i)), to_string(node.input(0)));
    }
  }
  const Type& indices = node.input(kGradient + 1);
  if (indices.dtype != DType::kInt32 && indices.dtype != DType::kInt64) {
    fail("the indices must be int32 or int64, not {}", to_string(indices));
  }
  const Shape& rows = node.shape(kGradient);
  const int lead = indices.shape.rank();
  if (rows.rank() < lead || !shapes_agree(sub_shape(rows, 0, lead), indices.shape) ||
      !dims_agree(product(rows, lead, rows.rank()), product(table, 1, table.rank()))) {
    fail("the gradient {} must hold a row of the table {} for each of the indices {}", to_string(rows),
         to_string(table), to_string(indices.shape));
  }
  for (size_t i = kGradient + 2; i < node.input_count(); ++i) {
    if (node.dtype(i) != node.dtype(0) || !dims_agree(size(i), 1)) {
      fail("input {} must be one {}, not {}", i, to_string(node.dtype(0)), to_string(node.input(i)));
    }
  }
  for (size_t i = 0; i < node.output_count(); ++i) node.set(node.dtype(i), node.shape(i), i);
}

// Changes the outputs, which start as the inputs.
template <class Rule, class T>
class Step {
 public:
  Step(Args args, const Shape& table, DType index_type, int64_t count)
      : rule_(args),
        rows_(table[0]),
        width_(product(table, 1, table.rank())),
        last_width_(is_row_wise(rule_) ? 1 : width_),
        count_(count),
        wide_(index_type == DType::kInt64) {}

  void operator()(const Operands& data) const {
    const auto index = [&](int64_t i) -> int64_t {
      return wide_ ? data.in<int64_t>(kGradient + 1)[i] : data.in<int32_t>(kGradient + 1)[i];
    };
    for (int64_t i = 0; i < count_; ++i) {
      if (index(i) < 0 || index(i) >= rows_) fail("the index {} is out of range for {} entries", index(i), rows_);
    }
    if constexpr (std::is_same_v<Rule, Add>) {
      const T keep = *data.in<T>(kGradient + 3);
      for (int64_t i = 0; i < count_ && keep != 1; ++i) {
        for (T& w : std::span(data.out<T>() + index(i) * width_, width_)) w *= keep;
      }
    }
    for (int64_t i = 0; i < count_ && width_ > 0; ++i) step(data, i, index(i));
  }

 private:
  static constexpr size_t kGradient = Rule::kTables;

  void step(const Operands& data, int64_t i, int64_t index) const {
    Row<T> row{
        width_, data.out<T>() + index * width_, {}, data.in<T>(kGradient) + i * width_, *data.in<T>(kGradient + 2)};
    for (size_t k = 1; k < kGradient; ++k) {
      row.state[k - 1] = data.out<T>(k) + index * (k + 1 == kGradient ? last_width_ : width_);
    }
    if constexpr (std::is_same_v<Rule, Momentum>) {
      rule_.step(row, data.out<T>(kGradient) + i * width_);
    } else {
      rule_.step(row);
    }
  }

  Rule rule_;
  int64_t rows_, width_, last_width_, count_;
  bool wide_;
};

template <class Rule>
void step_copies(Evaluation& node) {
  std::array<const void*, kMostInputs> inputs{};
  std::array<Tensor, 3> copies;
  std::array<void*, 3> outputs{};
  for (size_t i = 0; i < node.input_count(); ++i) inputs[i] = node.input(i).bytes();
  for (size_t i = 0; i < node.output_count(); ++i) outputs[i] = (copies[i] = node.input(i)).mutable_bytes();
  const Tensor& indices = node.input(Rule::kTables + 1);
  const auto run = [&]<class T>(T) {
    Step<Rule, T>(node.args, node.shape(), indices.dtype(), indices.size())({inputs.data(), outputs.data()});
  };
  node.dtype() == DType::kFloat32 ? run(float{}) : run(double{});
  for (size_t i = 0; i < node.output_count(); ++i) node.set(copies[i], i);
}

template <class Rule>
Kernel prepare_step(const Inference& node) {
  const Type& indices = node.input(Rule::kTables + 1);
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return Step<Rule, T>(node.args, node.shape(0), indices.dtype, indices.shape.size());
  });
}

template <class Rule>
constexpr Primitive sparse_step(std::string_view name, std::string_view doc, int inputs, int outputs,
                                std::string_view arguments) {
  return {.name = name,
          .doc = doc,
          .inputs = inputs,
          .outputs = outputs,
          .arguments = arguments,
          .traits = kUpdate | kFallible,
          .infer = infer_step<Rule>,
          .reference = step_copies<Rule>,
          .prepare = prepare_step<Rule>,
          // Differentiating through a step would otherwise give zeros without a word.
          .gradient = [](Backward& back) { fail("{} has no gradient", back.node.primitive->name); }};
}

}  // namespace

constinit const Primitive kSparseAddUpdate =
    sparse_step<Add>("SparseAddUpdate",
                     "(w, g, indices, rate, keep): w *= keep at each index, and then w += rate * g at each.", 5, 1, "");

constinit const Primitive kSparseMomentumUpdate = sparse_step<Momentum>(
    "SparseMomentumUpdate",
    "(w, velocity, g, indices, rate) -> (w, velocity, step): velocity = momentum * velocity + rate * g; w -= step. The "
    "step is the velocity or, with `nesterov`, the next one.",
    5, 3, "momentum nesterov");

constinit const Primitive kSparseAdagradUpdate = sparse_step<Adagrad>(
    "SparseAdagradUpdate",
    "(w, squares, g, indices, rate) -> (w, squares): squares += g * g; w += rate * g / (sqrt(squares) + epsilon). With "
    "`row_wise` there is one mean square for each row.",
    5, 2, "epsilon weight_decay row_wise");

constinit const Primitive kSparseAdamUpdate =
    sparse_step<Adam>("SparseAdamUpdate",
                      "(w, mean, squares, g, indices, rate) -> (w, mean, squares): moves both averages; w += rate * "
                      "mean / (sqrt(squares) "
                      "+ epsilon). With `row_wise` there is one mean square for each row.",
                      6, 3, "beta1 beta2 epsilon row_wise");

PrimitiveTable sparse_update_primitives() {
  static constexpr std::array kTable{&kSparseAddUpdate, &kSparseMomentumUpdate, &kSparseAdagradUpdate,
                                     &kSparseAdamUpdate};
  return kTable;
}

}  // namespace backflow
