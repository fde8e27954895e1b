// Attention with its projections, masks and caches, all by way of ONNX's Attention, and rotary positions.
#include "ops/onnx/attention.h"

#include "ops/microsoft/shorthand.h"
#include "ops/microsoft/tables.h"

namespace backflow::microsoft {
namespace {

using onnx::less_equal;
using onnx::product_of;
using onnx::rank_of;

void refuse_flags(const Lowering& op, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (op.args.integer(name, 0) > 0) fail("{} is not supported", quote(name));
  }
}

void refuse_inputs(const Lowering& op, size_t first, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (op.has_input(first++)) fail("the input {} is not supported", quote(name));
  }
}

int64_t head_count(const Lowering& op, const char* name = "num_heads") {
  const int64_t count = op.args.integer(name);
  if (count < 1 || count > INT32_MAX) fail("{} is out of range for {}", count, quote(name));
  return count;
}

Value single(Value like, int64_t number) { return integers(like.graph(), {number}); }
Value has_rank(Value x, int64_t rank) { return as_scalar(equal(rank_of(x), single(x, rank))); }
Value along_first(Value x, int64_t start, int64_t end) { return emit(kSlice, {x, single(x, start), single(x, end)}); }
Value places_below(Value count) { return count_to(as_scalar(count)); }

// Along the last axis. Without sizes, into equal parts.
std::array<Value, 3> in_three(Value x, Value sizes) {
  const Values& parts =
      x.graph().add(kSplit, sizes ? std::vector{x, sizes} : std::vector{x}, {{"axis", -1}}, 3).outputs;
  return {parts[0], parts[1], parts[2]};
}

// Which keys a mask lets through, as bool[batch, 1, queries or 1, keys]. Its rank is not known here, so it is seen as
// [ends and perhaps starts, batch, 1, 1] if it is a vector, and else as [1, batch, queries or 1, keys].
Value unmasked_keys(Value given, Value batch, Value keys) {
  const Value one = single(given, 1), two = single(given, 2);
  const Value is_bounds = has_rank(given, 1);
  const Value rows = dimension(given, 0);
  const Value has_starts = emit(kAnd, {is_bounds, less(batch, rows)});
  const Value bounds_fit = equal(rows, select(has_starts, batch * two, batch));
  const Value mask =
      require(cast(given, DType::kInt64), select(is_bounds, bounds_fit, less_equal(rank_of(given), single(given, 3))),
              "only masks of the shapes [batch], [2 * batch], [batch, keys] and [batch, queries, keys] are supported");
  const Value shape = select(is_bounds, join({select(has_starts, two, one), batch, one, one}),
                             join({one, rows, product_of(dimensions(given, 1, -1)), dimension(given, -1)}));
  const Value stacked = reshape(mask, shape);
  const Value first = along_first(stacked, 0, 1), zero = scalar_like(mask, 0);
  const Value places = places_below(keys);
  const Value from_start = less_equal(select(has_starts, along_first(stacked, -1, kToEnd), zero), places);
  const Value allowed = select(is_bounds, emit(kAnd, {less(places, first), from_start}), less(zero, first));
  return onnx::transpose(allowed, {1, 0, 2, 3});
}

// Each is [batch, time, heads * size] or [batch, heads, time, size], or null.
struct Attending {
  /// The result, and all keys and values.
  std::vector<Value> outputs(const Lowering& op, int64_t shared_heads) const {
    Arguments arguments{{"q_num_heads", head_count(op)}, {"kv_num_heads", shared_heads}};
    for (const char* name : {"scale", "softcap"}) {
      if (op.args.real(name, 0) != 0) arguments.push_back(*op.args.find(name));
    }
    return onnx::lowered_outputs("Attention", {query, key, value, bias, past_key, past_value}, std::move(arguments), 3);
  }

  /// Adds the mask and `unidirectional` to the bias. A lone query sees all keys.
  void apply_masks(const Lowering& op, Value mask) {
    const Value queries = dimension(query, 1);
    const Value earlier = past_key ? dimension(past_key, 2) : single(query, 0);
    const Value keys = earlier + dimension(key, -2);
    if (mask) {
      const Value filter = scalar_like(query, op.args.real("mask_filter_value", -10000));
      bias = plus_any(select(unmasked_keys(mask, dimension(query, 0), keys), scalar_like(query, 0), filter), bias);
    }
    if (!op.args.flag("unidirectional")) return;
    const Value latest = unsqueeze(places_below(queries), 1) + select(equal(queries, single(query, 1)), keys, earlier);
    bias = plus_any(onnx::barrier(less_equal(places_below(keys), latest), query), bias);
  }

  Value query, key, value, bias, past_key, past_value;
};

// `projected` holds the queries, the keys and the values side by side, and `past` the latter two stacked.
void attend_to_itself(Lowering& op, Value projected, Value mask, Value past, Value bias) {
  refuse_flags(op, {"do_rotary", "past_present_share_buffer"});
  const std::span<const int64_t> sizes = op.args.integers("qkv_hidden_sizes");
  const auto [query, key, value] =
      in_three(expect_rank(projected, 3, "the projected input"), sizes.empty() ? Value() : integers(op.graph, sizes));
  Attending attending{query, key, value, bias};
  if (past) {
    past = expect_shape(past, integers(op.graph, {2, -1, -1, -1, -1}), "the past");
    attending.past_key = gather(past, onnx::number(op.graph, 0));
    attending.past_value = gather(past, onnx::number(op.graph, 1));
  }
  attending.apply_masks(op, mask);
  const std::vector<Value> results = attending.outputs(op, head_count(op));
  op.set(results[0]);
  if (op.has_output(1)) op.set(join({unsqueeze(results[1], 0), unsqueeze(results[2], 0)}), 1);
}

void attention(Lowering& op) {
  refuse_inputs(op, 6, {"past_sequence_length"});
  const Value projected = plus_any(matmul(op.input(0), op.input(1)), optional_input(op, 2));
  attend_to_itself(op, projected, optional_input(op, 3), optional_input(op, 4), optional_input(op, 5));
}

void quantized_attention(Lowering& op) {
  const Value product = dequantized_product(op.input(0), op.input(3), optional_input(op, 6), op.input(1), op.input(4),
                                            optional_input(op, 7));
  attend_to_itself(op, product + op.input(2), optional_input(op, 5), optional_input(op, 8), {});
}

void multi_head_attention(Lowering& op) {
  if (!op.has_input(1) || !op.has_input(2)) fail("keys or values that are packed into another input are not supported");
  refuse_inputs(op, 8, {"past_sequence_length", "cache_indirection"});
  if (op.has_output(3)) fail("the output \"qk\" is not supported");
  Attending attending{expect_rank(op.input(0), 3, "the query"),
                      op.input(1),
                      op.input(2),
                      optional_input(op, 5),
                      optional_input(op, 6),
                      optional_input(op, 7)};
  if (op.has_input(3)) {
    const Value width = dimension(attending.query, 2);
    const auto biases = in_three(op.input(3), join({width, width, dimension(op.input(3), 0) - width - width}));
    // Keys and values that are split into heads come from a cache, and have their bias already.
    const auto biased = [&](Value x, Value bias) {
      const Value is_packed = has_rank(x, 3);
      const Value fitted = emit(kSlice, {bias, single(x, 0), select(is_packed, shape_of(bias), single(x, 1))});
      return x + select(is_packed, fitted, scalar_like(x, 0));
    };
    attending.query = attending.query + biases[0];
    attending.key = biased(attending.key, biases[1]);
    attending.value = biased(attending.value, biases[2]);
  }
  attending.apply_masks(op, optional_input(op, 4));
  const std::vector<Value> results = attending.outputs(op, head_count(op));
  for (size_t i = 0; i < results.size(); ++i) op.set(results[i], i);
}

// x is [batch, time, heads * size] or [batch, heads, time, size], and `positions` is [batch or 1, time].
Value rotated_at(Value x, Value size, Value positions, Value cosines, Value sines, bool interleaved, bool is_partial) {
  const Value shape =
      join({dimension(x, 0), product_of(dimensions(x, 1, -2)), dimension(x, -2), dimension(x, -1) / size, size});
  const Value width = is_partial ? onnx::times(dimension(cosines, 1), 2) : Value();
  return reshape(
      onnx::rotated(reshape(x, shape), gather(cosines, positions), gather(sines, positions), width, interleaved),
      shape_of(x));
}

void rotary_embedding(Lowering& op) {
  refuse_flags(op, {"is_packed_batching"});
  if (op.args.real("scale", 1) != 1) fail("a \"scale\" other than 1 is not supported");
  const Value x = op.input(0), given = cast(op.input(1), DType::kInt64);
  // One number is the position of the first token.
  const Value is_start = less(rank_of(given), single(x, 2));
  const Value table =
      reshape(given, select(is_start, integers(op.graph, {1, 1}),
                            join({product_of(dimensions(given, 0, -1)), product_of(dimensions(given, -1))})));
  const Value positions = table + select(is_start, places_below(dimension(x, -2)), scalar_like(given, 0));

  const int64_t width = op.args.integer("rotary_embedding_dim", 0);
  if (width < 0 || width % 2 != 0) fail("rotary_embedding_dim must be even and not negative, not {}", width);
  const Value cosines = expect_shape(op.input(2), integers(op.graph, {-1, width == 0 ? -1 : width / 2}), "cos_cache");
  const Value of_packed =
      width == 0 ? onnx::times(dimension(cosines, 1), 2) : dimension(x, -1) / single(x, head_count(op));
  const Value size = select(has_rank(x, 4), dimension(x, -1), of_packed);
  op.set(rotated_at(x, size, positions, cosines, op.input(3), op.args.flag("interleaved"), width != 0));
}

// A cache of [batch, heads, length, size]. Each row has its `kept` first entries of the past, then its new ones, and
// then zeros.
Value updated_cache(Value past, Value packed, int64_t heads, Value kept, Value length) {
  const Value batch = dimension(packed, 0), time = dimension(packed, 1), count = single(packed, heads);
  const Value size = dimension(packed, 2) / count;
  const Value fresh = onnx::transpose(reshape(packed, join({batch, time, count, size})), {0, 2, 1, 3});
  const Value zeros = broadcast(scalar_like(packed, 0), join({batch, count, single(packed, 1), size}));
  const Value all = past ? join({past, fresh, zeros}, 2) : join({fresh, zeros}, 2);
  const Value stored = past ? dimension(past, 2) : single(packed, 0);
  const Value places = places_below(length);
  const Value checked = require(kept, emit(kAnd, {less_equal(scalar_like(kept, 0), kept), less_equal(kept, stored)}),
                                "seqlens_k does not fit the past and the new tokens");
  const Value sources = select(less(places, checked), places, stored + emit(kMin, {places - checked, time}));
  const Value starts =
      reshape(places_below(batch * count) * dimension(all, 2), join({batch, count, single(packed, 1)}));
  return gather(flatten(all, 3), starts + unsqueeze(sources, 1));
}

void group_query_attention(Lowering& op) {
  refuse_flags(op, {"smooth_softmax", "qk_output", "kv_cache_bit_width"});
  refuse_inputs(op, 11, {"head_sink", "k_scale", "v_scale"});
  for (const char* name : {"k_quant_type", "v_quant_type"}) choice(op.args, name, {"NONE"});
  if (op.has_output(3)) fail("the output \"output_qk\" is not supported");
  if (op.has_input(1) != op.has_input(2) || op.has_input(3) != op.has_input(4))
    fail("it takes keys and values together");
  const int64_t heads = head_count(op), shared = head_count(op, "kv_num_heads");
  const Value x = expect_rank(op.input(0), 3, "the query");
  const Value size = dimension(x, 2) / single(x, op.has_input(1) ? heads : heads + 2 * shared);
  auto [query, key, value] = op.has_input(1) ? std::array{x, op.input(1), op.input(2)}
                                             : in_three(x, integers(op.graph, {heads, shared, shared}) * size);

  // A first prompt may be padded at its end. Later, each row's new tokens end its sequence.
  const Value time = dimension(x, 1);
  const Value total = as_count(needed_input(op, 6, "total_sequence_length"));
  const Value last =
      reshape(cast(needed_input(op, 5, "seqlens_k"), DType::kInt64), join({dimension(x, 0), single(x, 1)}));
  const Value checked = require(last, less(last, total), "seqlens_k must be less than total_sequence_length");
  const Value kept = select(equal(time, total), scalar_like(last, 0), onnx::plus(checked, 1) - time);
  const Value own_places = kept + places_below(time);
  if (op.args.flag("do_rotary")) {
    Value positions = own_places;
    if (op.has_input(9)) {
      // Of a first prompt's positions only the very first counts.
      const Value given = cast(op.input(9), DType::kInt64);
      positions = select(equal(time, total), own_places + along_first(as_vector(given), 0, 1), given);
    }
    for (Value* turned : {&query, &key}) {
      *turned = rotated_at(*turned, size, positions, needed_input(op, 7, "cos_cache"), needed_input(op, 8, "sin_cache"),
                           op.args.flag("rotary_interleaved"), true);
    }
  }
  const Value length = op.has_input(3) ? emit(kMax, {total, dimension(op.input(3), 2)}) : total;
  Attending attending{query, updated_cache(optional_input(op, 3), key, shared, kept, length),
                      updated_cache(optional_input(op, 4), value, shared, kept, length)};

  const Value places = places_below(length);
  const Value latest = emit(kUnsqueeze, {emit(kMin, {own_places, checked}), integers(op.graph, {1, 3})});
  Value allowed = less_equal(places, latest);
  if (const int64_t window = op.args.integer("local_window_size", -1); window >= 0) {
    allowed = emit(kAnd, {allowed, less(latest - places, onnx::number(op.graph, window))});
  }
  attending.bias = onnx::barrier(allowed, x);
  if (op.has_input(10)) {
    const Value bias = expect_shape(op.input(10), join({integers(op.graph, {-1, -1}), time, total}), "attention_bias");
    const Value padding = broadcast(scalar_like(x, 0), join({dimensions(bias, 0, 3), length - total}));
    attending.bias = attending.bias + join({bias, padding}, 3);
  }
  op.set(attending.outputs(op, shared)[0]);
  op.set(attending.key, 1);
  op.set(attending.value, 2);
}

}  // namespace

OperatorTable attention_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Attention",
       .doc = "(x, weights, [bias, mask, past, attention bias]) -> (y, [present]): projects x to queries, keys and "
              "values, and attends.",
       .inputs = {2, 7},
       .outputs = {1, 2},
       .arguments = "num_heads unidirectional scale mask_filter_value qkv_hidden_sizes do_rotary rotary_embedding_dim "
                    "past_present_share_buffer",
       .lower = attention},
      {.name = "QAttention",
       .doc = "(x, weights, bias, scale of x, of the weights, [mask, zero point of x, of the weights, past]) -> (y, "
              "[present]): Attention with a quantised projection.",
       .inputs = {5, 9},
       .outputs = {1, 2},
       .arguments = "num_heads unidirectional scale mask_filter_value do_rotary past_present_share_buffer",
       .lower = quantized_attention},
      {.name = "MultiHeadAttention",
       .doc = "(query, key, value, [bias, mask, attention bias, past key, past value]) -> (y, [keys, values]): scaled "
              "dot-product attention.",
       .inputs = {1, 10},
       .outputs = {1, 4},
       .arguments = "num_heads unidirectional scale mask_filter_value",
       .lower = multi_head_attention},
      {.name = "GroupQueryAttention",
       .doc = "(query, [key, value, past key, past value], last places, total length, [cosines, sines, positions, "
              "attention bias]) -> (y, [keys, values]): causal attention whose heads share a cache.",
       .inputs = {1, 14},
       .outputs = {1, 4},
       .arguments = "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved "
                    "smooth_softmax qk_output k_quant_type v_quant_type kv_cache_bit_width",
       .lower = group_query_attention},
      {.name = "RotaryEmbedding",
       .doc = "(x, positions or the first one, cosines, sines): turns pairs of each head's numbers by the angles of "
              "their position.",
       .inputs = 4,
       .arguments = "num_heads interleaved rotary_embedding_dim scale is_packed_batching",
       .lower = rotary_embedding},
  };
  return kTable;
}

}  // namespace backflow::microsoft
