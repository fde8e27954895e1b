// Layer and RMS normalisation, with the sums that come before them.
#include "ops/layer_norm.h"
#include "ops/microsoft/shorthand.h"
#include "ops/microsoft/tables.h"

namespace backflow::microsoft {
namespace {

constexpr float kFusedEpsilon = 1e-12F;

// The result, the mean and the inverse of the deviation.
const Values& normalized(const Lowering& op, std::vector<Value> operands, bool is_rms, float default_epsilon) {
  std::erase(operands, Value());
  Arguments arguments{{"axis", op.args.integer("axis", -1)},
                      exact_real("epsilon", op.args.real("epsilon", default_epsilon))};
  if (is_rms) arguments.emplace_back("rms", 1);
  return op.graph.add(kLayerNorm, operands, std::move(arguments), 3).outputs;
}

void simplified_norm(Lowering& op) {
  if (op.args.integer("stash_type", 1) != 1) fail("the stash_type must be 1, which is float32");
  const Values& results = normalized(op, {op.input(0), op.input(1)}, true, 1e-5F);
  op.set(results[0]);
  op.set(results[2], 1);
}

template <bool kIsRms>
void skip_norm(Lowering& op) {
  const Value x = op.input(0);
  const Value sum = expect_shape(plus_any(x, optional_input(op, kIsRms ? 3 : 4)) + op.input(1), shape_of(x), "the sum");
  const Values& results =
      normalized(op, {sum, op.input(2), kIsRms ? Value() : optional_input(op, 3)}, kIsRms, kFusedEpsilon);
  for (size_t i = 0; i < 3; ++i) op.set(results[i], i);
  op.set(sum, 3);
}

// The tokens of each row that the mask lets through.
Value mask_lengths(const Lowering& op, Value ids) {
  if (!op.has_input(7)) return broadcast(constant(op.graph, Tensor::scalar<int32_t>(0)), dimension(ids, 0));
  const Value mask = expect_shape(op.input(7), shape_of(ids), "the mask");
  return reduce(kReduceSum, cast(equal(mask, scalar_like(mask, 1)), DType::kInt32), {1});
}

// Quantised, it has no positions, but a scale and a zero point for each of its five weights.
template <bool kIsQuantized>
void embed_norm(Lowering& op) {
  if (op.has_input(1) != op.has_input(4)) fail("it takes segment_ids and segment_embedding together");
  if (const int64_t type = op.args.integer("mask_index_type", 1); type != 0 && type != 1) {
    fail("mask_index_type {} is not supported", type);
  }
  const auto weight = [&](size_t i, std::string_view name, Value rows = {}) {
    const Value stored = rows ? gather(needed_input(op, i, name), rows) : needed_input(op, i, name);
    if (!kIsQuantized) return stored;
    const Value scale = as_scalar(needed_input(op, i + 6, fmt::format("{}_scale", name)));
    const Value zero_point = as_scalar(needed_input(op, i + 11, fmt::format("{}_zero_point", name)));
    return onnx::lowered("DequantizeLinear", {stored, scale, zero_point});
  };
  const Value ids = expect_rank(op.input(0), 2, "input_ids");
  const Value places = !kIsQuantized && op.has_input(8) ? op.input(8) : count_to(as_scalar(dimension(ids, 1)));
  const Value words = weight(2, "word_embedding", ids);
  Value sum = words + weight(3, "position_embedding", places);
  if (op.has_input(1)) sum = sum + weight(4, "segment_embedding", op.input(1));
  sum = expect_shape(sum, shape_of(words), "the sum of the embeddings");
  op.set(normalized(op, {sum, weight(5, "gamma"), weight(6, "beta")}, false, kFusedEpsilon)[0]);
  if (op.has_output(1)) op.set(mask_lengths(op, ids), 1);
  op.set(sum, 2);
}

}  // namespace

OperatorTable norm_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "SimplifiedLayerNormalization",
       .doc = "(x, scale) -> (y, [1 / root mean square]): RMSNormalization. Files have it in the standard domain.",
       .inputs = 2,
       .outputs = {1, 2},
       .arguments = "axis epsilon stash_type",
       .lower = simplified_norm},
      {.name = "SkipLayerNormalization",
       .doc =
           "(x, skip, scale, [shift, bias]) -> (y, [mean, 1 / deviation, sum]): LayerNormalization of x + bias + skip.",
       .inputs = {3, 5},
       .outputs = {1, 4},
       .arguments = "epsilon",
       .lower = skip_norm<false>},
      {.name = "SkipSimplifiedLayerNormalization",
       .doc = "(x, skip, scale, [bias]) -> (y, [0, 1 / root mean square, sum]): RMSNormalization of x + bias + skip.",
       .inputs = {3, 4},
       .outputs = {1, 4},
       .arguments = "epsilon",
       .lower = skip_norm<true>},
      {.name = "EmbedLayerNormalization",
       .doc = "(ids, [segments], table of words, of positions, [of segments], scale, shift, [mask, positions]) -> (y, "
              "[lengths, sum]): LayerNormalization of the sum of the embeddings.",
       .inputs = {1, 9},
       .outputs = {1, 3},
       .arguments = "epsilon mask_index_type",
       .lower = embed_norm<false>},
      {.name = "QEmbedLayerNormalization",
       .doc =
           "The same on quantised weights. After the mask come the scale of each weight, and then their zero points.",
       .inputs = {1, 18},
       .outputs = {1, 2},
       .arguments = "epsilon mask_index_type",
       .lower = embed_norm<true>},
  };
  return kTable;
}

}  // namespace backflow::microsoft
