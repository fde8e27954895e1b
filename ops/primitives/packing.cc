// Sequences without their padding: all first steps, then all second steps, and so on. The longest sequence comes first.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "ops/recurrent.h"
#include "ops/reference.h"
#include "ops/searching.h"
#include "ops/shorthand.h"
#include "ops/type_rules.h"

namespace backflow {
namespace {

void require_vector(const Inference& node, size_t input, std::string_view role) {
  require_integer(node, input, role);
  if (node.rank(input) != 1) fail("the {} must be a vector, not {}", role, to_string(node.input(input)));
}

void infer_pack(Inference& node) {
  const Shape& x = node.shape(0);
  if (x.rank() < 2) fail("padded data needs axes for time and batch, but is {}", to_string(node.input(0)));
  require_vector(node, 1, "lengths");
  if (!dims_agree(x[1], node.shape(1)[0])) fail("there are {} sequences, but {} lengths", x[1], node.shape(1)[0]);
  int64_t rows = kUnknownDim, longest = kUnknownDim;
  if (const Tensor* given = node.value(1); given != nullptr && x[0] != kUnknownDim) {
    const std::vector<int64_t> lengths = given->to_vector<int64_t>();
    if (lengths.empty()) fail("there must be at least one sequence to pack");
    kernels::check_lengths(lengths, 1, x[0]);
    if (!std::ranges::is_sorted(lengths, std::greater())) {
      fail("the lengths must never rise. To have them sorted, give PackPadded a third output, the order");
    }
    longest = lengths[0];
    rows = std::accumulate(lengths.begin(), lengths.end(), int64_t{0}, kWrappingAdd);
  }
  node.set(node.dtype(0), Shape{rows} + sub_shape(x, 2, x.rank()));
  node.set(DType::kInt64, {longest}, 1);
}

void infer_unpack(Inference& node) {
  const Shape& data = node.shape(0);
  if (data.rank() < 1) fail("packed data needs an axis for its rows, but is {}", to_string(node.input(0)));
  require_vector(node, 1, "batch sizes");
  int64_t steps = node.shape(1)[0], batch = kUnknownDim;
  if (const Tensor* given = node.value(1)) {
    const std::vector<int64_t> sizes = given->to_vector<int64_t>();
    kernels::check_batch_sizes(sizes, data[0]);
    batch = sizes[0];
  }
  if (node.input_count() == 3) {
    if (list_length(node, 2, "total length").value_or(1) != 1) fail("the total length must be one number");
    const Tensor* total = node.value(2);
    if (total != nullptr && total->item<int64_t>() < std::max<int64_t>(steps, 1)) {
      fail("the total length is {}, which is less than the longest sequence", total->item<int64_t>());
    }
    steps = total == nullptr ? kUnknownDim : total->item<int64_t>();
  }
  node.set(node.dtype(0), Shape{steps, batch} + sub_shape(data, 1, data.rank()));
  node.set(DType::kInt64, {batch}, 1);
}

// The rows of one step lie together in both forms.
void copy_steps(const kernels::Schedule& schedule, const Tensor& from, Tensor& to, bool packs) {
  const size_t row_bytes = (packs ? to : from).byte_size() / schedule.rows();
  for (int64_t step = 0; step < schedule.steps() && row_bytes > 0; ++step) {
    const size_t packed = schedule.row(step, 0) * row_bytes, padded = step * schedule.batch() * row_bytes;
    std::memcpy(static_cast<char*>(to.mutable_bytes()) + (packs ? packed : padded),
                static_cast<const char*>(from.bytes()) + (packs ? padded : packed), schedule.running(step) * row_bytes);
  }
}

void pack(Evaluation& node) {
  Tensor data = Tensor::uninitialized(node.dtype(), node.shape());
  Result<int64_t> batch_sizes(node.shape(1));
  kernels::Schedule schedule;
  schedule.plan_padded(node.input(0).shape()[0], node.input(1).to_vector<int64_t>(), false);
  copy_steps(schedule, node.input(0).cast(node.dtype()), data, true);
  for (int64_t step = 0; step < schedule.steps(); ++step) batch_sizes[step] = schedule.running(step);
  node.set(data);
  node.set(batch_sizes, 1);
}

void unpack(Evaluation& node) {
  Tensor padded = Tensor::zeros(node.dtype(), node.shape());
  Result<int64_t> lengths(node.shape(1));
  kernels::Schedule schedule;
  schedule.plan_packed(node.input(0).shape()[0], node.input(1).to_vector<int64_t>(), false);
  copy_steps(schedule, node.input(0).cast(node.dtype()), padded, false);
  for (int64_t rank = 0; rank < schedule.batch(); ++rank) lengths[rank] = schedule.length(rank);
  node.set(padded);
  node.set(lengths, 1);
}

Value largest(Value counts) { return reduce(kReduceMax, counts, {0}, true); }

// Lengths and batch sizes count the same cells of a staircase, by columns and by rows, so each gives the other.
Value staircase(Value counts) { return recurrent::within(counts, largest(counts)); }
Value count_true(Value stairs) { return reduce(kReduceSum, cast(stairs, DType::kInt64), {1}); }

std::vector<Value> decompose_pack(const Node& node, const Inference& /*types*/) {
  const Value x = node.inputs[0];
  const Value stairs = staircase(cast(node.inputs[1], DType::kInt64));
  const Value rows = reshape(x, join({dimension(x, 0) * dimension(x, 1), dimensions(x, 2)}));
  return {emit(kGather, {rows, emit(kTruePlaces, {stairs})}), count_true(stairs)};
}

std::vector<Value> decompose_unpack(const Node& node, const Inference& /*types*/) {
  const Value data = node.inputs[0], batch_sizes = cast(node.inputs[1], DType::kInt64);
  const Value stairs = staircase(batch_sizes), batch = largest(batch_sizes), rest = dimensions(data, 1);
  const Value steps = node.inputs.size() == 3 ? as_count(node.inputs[2]) : shape_of(batch_sizes);
  const Value places = emit(kTruePlaces, {emit(kTranspose, {stairs})});
  const Value rows = emit(kScatterAdd, {data, places, join({steps * batch, rest})});
  return {reshape(rows, join({steps, batch, rest})), count_true(stairs)};
}

}  // namespace

Value recurrent::within(Value lengths, Value steps) {
  return less(unsqueeze(count_to(as_scalar(steps)), 1), cast(lengths, DType::kInt64));
}

Value recurrent::fill_padding(Value x, Value lengths, double filler) {
  const Value ones = broadcast(constant(x.graph(), Tensor::scalar<int64_t>(1)), shape_of(dimensions(x, 2)));
  const Value mask = reshape(within(lengths, dimension(x, 0)), join({dimensions(x, 0, 2), ones}));
  return select(mask, x, scalar_like(x, filler));
}

constinit const Primitive kPack{
    .name = "Pack",
    .doc = "(x [steps, batch, ...], lengths) -> (data, batch_sizes). The lengths are positive, and never rise.",
    .inputs = 2,
    .outputs = 2,
    .infer = infer_pack,
    .reference = pack,
    .differentiable = 1,
    .gradient =
        [](Backward& back) {
          if (!back.grad()) return;
          const Value steps = dimension(back.input(0), 0);
          back.give(0, steps.graph().add(kUnpack, {back.grad(), back.output(1), steps}, {}, 2).output());
        },
    .decompose = decompose_pack,
};

constinit const Primitive kUnpack{
    .name = "Unpack",
    .doc = "(data, batch_sizes, [steps]) -> (x, lengths): undoes Pack, with zeros for padding.",
    .inputs = {2, 3},
    .outputs = 2,
    .infer = infer_unpack,
    .reference = unpack,
    .differentiable = 1,
    .gradient =
        [](Backward& back) {
          if (back.grad()) back.give(0, back.grad().graph().add(kPack, {back.grad(), back.output(1)}, {}, 2).output());
        },
    .decompose = decompose_unpack,
};

PrimitiveTable packing_primitives() {
  static constexpr std::array kTable{&kPack, &kUnpack};
  return kTable;
}

}  // namespace backflow
