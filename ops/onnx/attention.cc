// ONNX's attention, and its rotary positions.
#include "ops/onnx/attention.h"

#include "ops/onnx/norms.h"
#include "ops/onnx/tables.h"

namespace backflow::onnx {
namespace {

// An input is [batch, heads, time, size] or [batch, time, heads * size]. Its rank is not known here, so both are seen
// as [batch, heads before, time, heads after, size], with one of the two counts being 1.
class Heads {
 public:
  Heads(Value x, Args args, std::string_view attribute) : x_(x) {
    const int64_t count = args.integer(attribute, 0);
    if (count < 0) fail("{} must not be negative", quote(attribute));
    const Value one = integers(x.graph(), {1});
    const Value rank = rank_of(x);
    const Value is_split = equal(rank, integers(x.graph(), {4}));
    before_ = product_of(dimensions(x, 1, -2));
    if (count == 0) {
      before_ = require(before_, is_split, "without a number of heads, it takes inputs of rank 4");
      after_ = one;
      return;
    }
    const Value heads = integers(x.graph(), {count});
    const Value is_packed = equal(rank, integers(x.graph(), {3}));
    const Value fits = emit(kOr, {is_packed, emit(kAnd, {is_split, equal(before_, heads)})});
    after_ = require(select(is_split, one, heads), fits, "an input must have rank 3, or rank 4 and that many heads");
    may_be_packed_ = true;
  }

  Value batch() const { return dimension(x_, 0); }
  Value time() const { return dimension(x_, -2); }
  Value size() const { return dimension(x_, -1) / after_; }
  Value five_axes() const { return reshape(x_, join({batch(), before_, time(), after_, size()})); }

  /// The input as [batch, heads, time, size].
  Value split() const {
    const Value heads_first = may_be_packed_ ? swapped(five_axes()) : x_;
    return reshape(heads_first, join({batch(), before_ * after_, time(), size()}));
  }
  /// y[batch, heads, time, any size], laid out like the input.
  Value merged(Value y) const {
    if (!may_be_packed_) return y;
    const Value size = dimension(y, -1);
    const Value time_first = swapped(reshape(y, join({batch(), before_, after_, time(), size})));
    return reshape(time_first, join({dimensions(x_, 0, -1), after_ * size}));
  }

 private:
  static Value swapped(Value x) { return transpose(x, {0, 1, 3, 2, 4}); }

  Value x_, before_, after_;
  bool may_be_packed_ = false;
};

// A bool mask says what may be seen, and any other is added to the scores.
Value mask_as_bias(const Lowering& op, Value keys) {
  const Value mask = op.input(3);
  const Value like = op.input(0);
  const Value two = cast(scalar_like(mask, 2), DType::kInt64);
  const Value is_bool = less(two, scalar_like(two, 2));
  const Value numbers = cast_like(mask, like);
  const Value bias = select(is_bool, barrier(cast(mask, DType::kBool), like), numbers);
  if (opset(op) < 24) return bias;
  const Value missing = keys - dimension(mask, -1);
  const Value shape = join({dimensions(mask, 0, -1), missing});
  return join({bias, broadcast(scalar_like(like, -kInfinity), shape)}, -1);
}

// What is added to the scores, or null. The parts are summed first, since they are smaller than the scores.
Value attention_bias(const Lowering& op, Value scores) {
  Value bias;
  const auto add = [&](Value part) { bias = bias ? bias + part : part; };
  const Value keys = dimension(scores, 3);
  if (op.has_input(3)) add(mask_as_bias(op, keys));
  if (op.args.flag("is_causal")) {
    Value latest = unsqueeze(count_to(as_scalar(dimension(scores, 2))), 1);
    if (op.has_input(4)) latest = latest + dimension(op.input(4), 2);
    add(barrier(less_equal(count_to(as_scalar(keys)), latest), scores));
  }
  if (op.has_input(6)) {
    const Value lengths = expect_shape(op.input(6), dimension(scores, 0), "nonpad_kv_seqlen");
    const Value column = emit(kUnsqueeze, {lengths, integers(op.graph, {1, 2, 3})});
    add(barrier(less(count_to(as_scalar(keys)), column), scores));
  }
  return bias;
}

// x[batch, heads, time, k] times the matrices of fewer heads. The heads that share one become one taller matrix.
Value grouped_product(Value x, Value shared, bool transpose) {
  const Value heads = dimension(x, 1);
  const Value groups = dimension(shared, 1);
  const Value per_group = heads / groups;
  const Value checked = require(per_group, equal(per_group * groups, heads),
                                "the query's heads must be a multiple of the key's and the value's");
  const Value tall = reshape(x, join({dimension(x, 0), groups, checked * dimension(x, 2), dimension(x, 3)}));
  const Value product = matmul(tall, shared, false, transpose);
  return reshape(product, join({dimensions(x, 0, 3), dimension(product, 3)}));
}

Value scaled_queries(Args args, Value queries) {
  if (args.has("scale")) return queries * args.real("scale");
  const Value root = emit(kSqrt, {cast_like(as_scalar(dimension(queries, -1)), queries)});
  return queries * (scalar_like(queries, 1) / root);
}

void attention(Lowering& op) {
  if (op.has_input(4) != op.has_input(5)) fail("it takes a past key and a past value together");
  const Heads query(op.input(0), op.args, "q_num_heads");
  std::array<Value, 2> present;
  for (size_t i = 0; i < 2; ++i) {
    present[i] = Heads(op.input(i + 1), op.args, "kv_num_heads").split();
    if (op.has_input(i + 4)) present[i] = join({op.input(i + 4), present[i]}, 2);
    op.set(present[i], i + 1);
  }

  // The fourth output is one of these stages.
  std::array<Value, 4> stages;
  stages[0] = grouped_product(scaled_queries(op.args, query.split()), present[0], true);
  const double cap = op.args.real("softcap", 0);
  stages[1] = cap == 0 ? stages[0] : emit(kTanh, {stages[0] * (1 / cap)}) * cap;
  const Value bias = attention_bias(op, stages[1]);
  stages[2] = bias ? stages[1] + bias : stages[1];
  // Left padding under a causal mask leaves queries without a key. Their NaN would spread to every weight's gradient.
  const Value zero = scalar_like(stages[1], 0);
  const Value is_blind = bias ? equal(reduce(kReduceMax, bias, {-1}, true), scalar_like(bias, -kInfinity)) : Value();
  const Value scores =
      bias ? expect_shape(stages[1] + select(is_blind, zero, bias), shape_of(stages[1]), "the masked scores")
           : stages[1];
  const Value precise = in_precision(scores, op.args, "softmax_precision");
  stages[3] = emit(kSoftmax, {precise});
  if (precise != scores) stages[3] = cast_like(stages[3], scores);
  const auto cleared = [&](Value rows) { return bias ? rows * cast_like(emit(kNot, {is_blind}), rows) : rows; };
  const int64_t shown = op.args.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown > 3) fail("qk_matmul_output_mode must be 0 to 3, not {}", shown);
  op.set(shown == 3 ? cleared(stages[3]) : stages[shown], 3);

  const Value y = cleared(grouped_product(cast_like(stages[3], present[1]), present[1], false));
  op.set(query.merged(cast_like(y, op.input(0))));
}

void rotary_embedding(Lowering& op) {
  const Heads heads(op.input(0), op.args, "num_heads");
  const int64_t width = op.args.integer("rotary_embedding_dim", 0);
  if (width < 0 || width % 2 != 0) fail("rotary_embedding_dim must be even and not negative, not {}", width);
  const auto angles = [&](size_t i) { return op.has_input(3) ? gather(op.input(i), op.input(3)) : op.input(i); };
  const Value x = heads.five_axes();
  const Value cosines = angles(1);
  const Value sines = angles(2);
  const Value y =
      rotated(x, cosines, sines, width == 0 ? Value() : integers(op.graph, {width}), op.args.flag("interleaved"));
  op.set(reshape(y, shape_of(op.input(0))));
}

}  // namespace

Value barrier(Value allowed, Value like) {
  const Value open = scalar_like(like, 0);
  return select(allowed, open, scalar_like(like, -kInfinity));
}

Value rotated(Value x, Value cosines, Value sines, Value width, bool interleaved) {
  Graph& graph = x.graph();
  const Value two = integers(graph, {2});
  const Value half = (width ? width : dimension(x, 4)) / two;
  const Value last = integers(graph, {4});
  // The two numbers that turn together get an axis of their own.
  const int64_t pair_axis = interleaved ? 5 : 4;
  for (Value* table : {&cosines, &sines}) {
    const Value fitted = expect_shape(*table, join({integers(graph, {-1, -1}), half}), "the cosines and the sines");
    *table = emit(kUnsqueeze, {fitted, integers(graph, {1, 3, pair_axis})});
  }
  const Value head = width ? emit(kSlice, {x, integers(graph, {0}), width, last}) : x;
  const Value outer = dimensions(x, 0, 4);
  const Value pairs = reshape(head, interleaved ? join({outer, half, two}) : join({outer, two, half}));
  const Values& parts = graph.add(kSplit, {pairs}, {{"axis", pair_axis}}, 2).outputs;
  const std::array terms{parts[0] * cosines, parts[1] * sines, parts[0] * sines, parts[1] * cosines};
  const Value y = reshape(join({terms[0] - terms[1], terms[2] + terms[3]}, pair_axis), shape_of(head));
  return width ? join({y, emit(kSlice, {x, width, integers(graph, {kToEnd}), last})}, 4) : y;
}

OperatorTable attention_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Attention",
       .doc = "(query, key, value, [mask, past key, past value, key lengths]) -> (y, [keys, values, scores]): scaled "
              "dot-product attention, whose heads may share keys and values.",
       .inputs = {3, 7},
       .outputs = {1, 4},
       .arguments = "q_num_heads kv_num_heads scale is_causal softcap softmax_precision qk_matmul_output_mode",
       .lower = attention},
      {.name = "RotaryEmbedding",
       .doc = "(x, cosines, sines, [positions]): turns pairs of each head's numbers by the angles of their position.",
       .inputs = {3, 4},
       .arguments = "num_heads interleaved rotary_embedding_dim",
       .lower = rotary_embedding},
  };
  return kTable;
}

}  // namespace backflow::onnx
