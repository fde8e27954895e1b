// Takes the packing of a fixed matrix out of its products, for the prologue to do once:
//
//   Gemm(x, w)   =>   Gemm(x, PackMatrix(w))
//
// Where the packed matrix would lie beside the plain one, only products of few rows gain enough to pay for the memory.
// While it is made it always does, so a matrix that is much of the model, as a vocabulary's is, stays as it is.
#include <unordered_map>

#include "ops/primitives.h"
#include "passes/fused.h"
#include "passes/rewriter.h"
#include "passes/weights/fixed_values.h"

namespace backflow {
namespace {

// A narrower matrix is mostly padding, and a smaller one stays in the cache as it is.
constexpr int64_t kNarrowestPacked = 32, kSmallestPacked = 8192;
constexpr int64_t kFewRows = 128;
constexpr int64_t kNeverTooLarge = int64_t{4} << 20, kFewestParts = 8;

class WeightPacker {
 public:
  WeightPacker(const Graph& graph, const Types& types, const FixedInputs& inputs)
      : inputs_(inputs), types_(types), fixed_(graph, types, inputs), uses_(count_uses(graph)) {
    int64_t total = 0;
    for (const Value argument : graph.top().arguments)
      total += fixed_.comes_of_weights(argument) ? types[argument].shape.size() : 0;
    largest_packed_ = std::max(kNeverTooLarge, total / kFewestParts);
    for_each_node(graph.top(), [&](const Node& node) {
      if (can_read_packed(node)) ++readers_[node.inputs[1]->id][GemmSettings::of(node.args()).transpose_b ? 1 : 0];
    });
  }

  bool pack(Rewriter& edit, const Node& node) {
    if (!can_read_packed(node)) return false;
    GemmSettings settings = GemmSettings::of(node.args());
    const kernels::Gemm product = product_of(node);
    std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
    if (!takes_its_place(inputs[1], settings.transpose_b) && (product.m == 1 || product.m > kFewRows)) return false;
    inputs[1] = emit(kPackMatrix, {inputs[1]}, {{"transpose_b", settings.transpose_b}});
    settings.packed_columns = product.n;
    return edit.replace(node, emit(kGemm, inputs, settings.arguments()));
  }

 private:
  kernels::Gemm product_of(const Node& node) const {
    return GemmSettings::of(node.args()).product(types_[node.inputs[0]].shape, types_[node.inputs[1]].shape);
  }

  bool can_read_packed(const Node& node) const {
    if (!node.is(kGemm) || !fixed_.comes_of_weights(node.inputs[1]) || fixed_.is_fixed(node.inputs[0])) return false;
    if (GemmSettings::of(node.args()).packed_columns > 0) return false;
    const kernels::Gemm product = product_of(node);
    const int64_t size = product.n * product.k;
    return product.n >= kNarrowestPacked && size >= kSmallestPacked && size <= largest_packed_;
  }

  // Whether the plain matrix is freed once it is packed.
  bool takes_its_place(Value matrix, bool transposed) {
    if (readers_[matrix->id][transposed ? 1 : 0] != uses_[matrix->id]) return false;
    while (matrix->node != nullptr && matrix->node->primitive->has(kView)) {
      matrix = matrix->node->inputs[0];
      if (uses_[matrix->id] != 1) return false;
    }
    return matrix->node != nullptr || inputs_.holdings[matrix->index] == FixedInputs::Holding::kSole;
  }

  const FixedInputs& inputs_;
  const Types& types_;
  const FixedValues fixed_;
  const std::vector<int> uses_;
  int64_t largest_packed_ = 0;
  std::unordered_map<int, std::array<int, 2>> readers_;  // by matrix: its products, plain and transposed
};

}  // namespace

void pack_weights(Graph& graph, Types& types, const FixedInputs& inputs) {
  WeightPacker packer(graph, types, inputs);
  Rewriter::run(graph, types, [&](Rewriter& edit, Node& node) { return packer.pack(edit, node); });
}

}  // namespace backflow
