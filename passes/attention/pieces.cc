#include "passes/attention/pieces.h"

#include <algorithm>
#include <vector>

#include "ops/primitives.h"
#include "ops/settings.h"
#include "ops/slice.h"
#include "ops/type_rules.h"

namespace backflow::attention {
namespace {

// Of a Split or a Concat.
Piece listed_piece(const Types& types, const Node& node, Value whole, const Values& pieces, Value own) {
  Piece piece{types[whole].shape};
  piece.axis = checked_axis(node.args().integer("axis"), piece.whole.rank());
  for (auto other = pieces.begin(); *other != own; ++other) piece.start += types[*other].shape[piece.axis];
  piece.count = types[own].shape[piece.axis];
  return piece;
}

// Of a Slice or an Unslice.
std::optional<Piece> bounded_piece(const Types& types, const Node& node, const Shape& whole, size_t first_bound) {
  SliceBounds bounds{};
  for (size_t i = first_bound; i < node.inputs.size(); ++i) {
    bounds[i - first_bound] = types.constant(node.inputs[i]);
    if (bounds[i - first_bound] == nullptr) return {};
  }
  const Strided part = slice_of(whole, bounds), all(whole);
  std::optional<Piece> piece;
  if (part.strides != all.strides || part.shape.size() == 0) return {};
  for (int axis = 0; axis < whole.rank(); ++axis) {
    if (part.shape[axis] == whole[axis]) continue;
    if (piece) return {};
    piece = {whole, axis, part.offset / all.strides[axis], part.shape[axis]};
  }
  return piece;
}

// Of a Gather or a ScatterAdd. An index that is out of range is left to fail.
std::optional<Piece> indexed_piece(const Types& types, const Node& node, const Shape& whole) {
  const Tensor* index = types.constant(node.inputs[1]);
  if (index == nullptr || index->size() != 1) return {};
  const IndexSettings settings = IndexSettings::of(node.args());
  Piece piece{whole, checked_axis(settings.axis, whole.rank()), index->item<int64_t>(), 1};
  if (settings.wrap && piece.start < 0) piece.start += whole[piece.axis];
  return piece.start >= 0 && piece.start < whole[piece.axis] ? std::optional(piece) : std::nullopt;
}

// The number of terms of a sum, if they are pieces that fill it exactly, and else 0.
size_t pieces_filling(const Types& types, const Readers& readers, Value sum) {
  std::vector<Piece> pieces;
  for (std::vector terms{sum}; !terms.empty();) {
    const Value term = terms.back();
    terms.pop_back();
    if (term->node == nullptr || (term != sum && readers.only(term) == nullptr)) return 0;
    if (term->node->is(kSum)) {
      terms.insert(terms.end(), term->node->inputs.begin(), term->node->inputs.end());
    } else if (const std::optional<Piece> piece = piece_spread(types, *term->node)) {
      pieces.push_back(*piece);
    } else {
      return 0;
    }
  }
  const int axis = pieces[0].axis;
  int64_t end = 0;
  for (size_t left = pieces.size(); left > 0; --left) {
    const auto next = std::ranges::find(pieces, end, &Piece::start);
    if (next == pieces.end() || next->axis != axis) return 0;
    end += next->count;
  }
  return end == pieces[0].whole[axis] ? pieces.size() : 0;
}

}  // namespace

std::optional<Piece> piece_spread(const Types& types, const Node& node) {
  if (!types.is_static(node) || !(node.is(kUnslice) || node.is(kScatterAdd))) return {};
  if (types.constant(node.inputs[node.primitive->shape_input]) == nullptr) return {};
  const Shape& whole = types[node.output()].shape;
  return node.is(kUnslice) ? bounded_piece(types, node, whole, 2) : indexed_piece(types, node, whole);
}

std::optional<Piece> piece_taken(const Types& types, Value value) {
  const Node& node = *value->node;
  if (node.is(kSplit)) return listed_piece(types, node, node.inputs[0], node.outputs, value);
  if (node.is(kSlice)) return bounded_piece(types, node, types[node.inputs[0]].shape, 1);
  return node.is(kGather) ? indexed_piece(types, node, types[node.inputs[0]].shape) : std::nullopt;
}

std::optional<Join> join_of(const Types& types, const Readers& readers, Value value) {
  constexpr int kMostSums = 2;  // For q, k and v.
  const Node* node = readers.only(value);
  if (node == nullptr || !types.is_static(*node)) return {};
  if (node->is(kConcat))
    return Join{node->output(), listed_piece(types, *node, node->output(), node->inputs, value), node->inputs.size()};
  const std::optional<Piece> piece = piece_spread(types, *node);
  for (int sums = 0; piece && sums < kMostSums; ++sums) {
    node = readers.only(node->output());
    if (node == nullptr || !node->is(kSum) || !types.is_static(*node)) break;
    if (const size_t pieces = pieces_filling(types, readers, node->output()))
      return Join{node->output(), *piece, pieces};
  }
  return {};
}

}  // namespace backflow::attention
