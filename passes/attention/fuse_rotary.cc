// Puts one step in the place of a rotary position embedding, and one in the place of its gradient. With lo and hi for
// the halves of the last axis:
//
//   x * c + Concat(-hi(x), lo(x)) * s                           =>   Rotate(x, c, s)
//   Sum(g * c, hi(g * s) put low, -lo(g * s) put high)          =>   Rotate(g, c, s) reversed
//
// It also reads and writes through the transposes that bring the heads forward and back.

#include "kernels/rotary.h"
#include "ops/float_kernels.h"
#include "ops/primitives.h"
#include "ops/reference.h"
#include "passes/attention/fuse_attention.h"
#include "passes/attention/pieces.h"
#include "passes/fused.h"
#include "passes/strided_products.h"

namespace backflow {
namespace {

// The axes of the input that the rotated tensor has, and those of that which the output has. Both keep the last.
struct RotationOrders {
  explicit RotationOrders(Args args) : before(args.integers("before")), after(args.integers("after")) {}

  static Shape in_order(const Shape& shape, const Shape& order) {
    Shape result;
    for (const int64_t axis : order) result.push_back(shape[static_cast<int>(axis)]);
    return result;
  }

  Shape before, after;
};

Kernel prepare_rotation(const Inference& node) {
  const RotationOrders orders(node.args);
  const Shape shape = RotationOrders::in_order(node.shape(0), orders.before);
  const Strided x(node.shape(0)), y(node.output().shape);
  const Strided cosines = Strided::broadcast(node.shape(1), shape), sines = Strided::broadcast(node.shape(2), shape);
  kernels::Rotation rotation{.width = shape[shape.rank() - 1], .is_reversed = node.args.flag("reversed")};
  for (int i = 0; i + 1 < shape.rank(); ++i) {
    const auto axis = static_cast<int>(orders.after[i]);
    if (shape[axis] > 1)
      rotation.axes.push_back(
          {shape[axis], x.strides[orders.before[axis]], cosines.strides[axis], sines.strides[axis], y.strides[i]});
  }
  return float_kernel(node.dtype(0), [&]<class T>(T) {
    return [rotation](const Operands& at) {
      kernels::rotate(rotation, at.in<T>(0), at.in<T>(1), at.in<T>(2), at.out<T>());
    };
  });
}

constinit const Primitive kRotate{
    .name = "Rotate",
    .inputs = 3,
    .infer =
        [](Inference& node) {
          const RotationOrders orders(node.args);
          node.set(node.dtype(0),
                   RotationOrders::in_order(RotationOrders::in_order(node.shape(0), orders.before), orders.after));
        },
    .reference = never_called,
    .prepare = prepare_rotation,
};

Argument order_argument(const char* name, const Shape& order) {
  return {name, std::vector(order.begin(), order.end())};
}

class RotaryMatcher {
 public:
  RotaryMatcher(Rewriter& edit, const Node& node)
      : edit_(edit), types_(edit.types), node_(node), shape_(types_[node.output()].shape), last_(shape_.rank() - 1) {}

  bool fuse_forward() {
    for (size_t side = 0; side < 2; ++side) {
      const Node *straight = maker(node_.inputs[side], kMul), *crossed = maker(node_.inputs[1 - side], kMul);
      for (size_t i = 0; straight != nullptr && crossed != nullptr && i < 2; ++i) {
        const Value x = turned(crossed->inputs[i]);
        if (x && rotate(x, cofactor(*straight, x), crossed->inputs[1 - i], false)) return true;
      }
    }
    return false;
  }

  bool fuse_backward() {
    const size_t side = maker(node_.inputs[0], kSum) != nullptr ? 0 : 1;
    const Node* inner = maker(node_.inputs[side], kSum);
    if (inner == nullptr || inner->inputs.size() != 2) return false;
    const Node* straight = nullptr;
    Value low, high;
    for (const Value term : {inner->inputs[0], inner->inputs[1], node_.inputs[1 - side]}) {
      const Node* spread = maker(term, kUnslice);
      if (spread == nullptr) straight = maker(term, kMul);
      if (spread != nullptr && is_half(attention::piece_spread(types_, *spread), 0))
        low = half_of(spread->inputs[0], 1);
      if (spread != nullptr && is_half(attention::piece_spread(types_, *spread), 1))
        high = half_of(negated(spread->inputs[0]), 0);
    }
    const Node* crossed = low && low == high ? maker(low, kMul) : nullptr;
    if (straight == nullptr || crossed == nullptr) return false;
    const auto rotates = [&](Value g) { return rotate(g, cofactor(*straight, g), cofactor(*crossed, g), true); };
    return rotates(straight->inputs[0]) || rotates(straight->inputs[1]);
  }

  bool fuse_transpose() {
    const Node* rotation = edit_.sole_use_of(node_.inputs[0], kRotate);
    const Shape order = order_of(node_, shape_.rank());
    if (rotation == nullptr || order[last_] != last_) return false;
    const RotationOrders orders(rotation->args());
    const Arguments arguments{order_argument("before", orders.before),
                              order_argument("after", RotationOrders::in_order(orders.after, order)),
                              {"reversed", rotation->args().flag("reversed")}};
    return edit_.replace(node_, emit(kRotate, ValueList(rotation->inputs), arguments));
  }

 private:
  const Node* maker(Value value, const Primitive& primitive) const {
    const Node* node = value.made_by(primitive);
    return node != nullptr && types_.is_static(*node) && !types_[value].partial ? node : nullptr;
  }

  static Value cofactor(const Node& product, Value x) {
    return product.inputs[0] == x ? product.inputs[1] : product.inputs[1] == x ? product.inputs[0] : Value();
  }

  Value negated(Value value) const {
    const Node* negation = maker(value, kNeg);
    return negation == nullptr ? Value() : negation->inputs[0];
  }

  bool is_half(const std::optional<attention::Piece>& piece, int64_t which) const {
    return piece && piece->whole == shape_ && piece->axis == last_ && 2 * piece->count == shape_[last_] &&
           piece->start == which * piece->count;
  }

  // The tensor that the value is that half of, if any.
  Value half_of(Value value, int64_t which) const {
    const bool is_cut = value && (maker(value, kSlice) != nullptr || maker(value, kSplit) != nullptr);
    return is_cut && is_half(attention::piece_taken(types_, value), which) ? value->node->inputs[0] : Value();
  }

  // The x of Concat(-hi(x), lo(x)).
  Value turned(Value value) const {
    const Node* join = maker(value, kConcat);
    if (join == nullptr || join->inputs.size() != 2 || types_[value].shape != shape_) return {};
    const Value x = half_of(join->inputs[1], 0);
    return x == half_of(negated(join->inputs[0]), 1) ? x : Value();
  }

  bool rotate(Value x, Value cosines, Value sines, bool is_reversed) {
    const auto has_whole_rows = [&](Value table) {
      return table && types_[table].shape.rank() > 0 && types_[table].shape.end()[-1] == shape_[last_];
    };
    if (types_[x].shape != shape_ || !has_whole_rows(cosines) || !has_whole_rows(sines)) return false;
    Shape plain;
    for (int axis = 0; axis <= last_; ++axis) plain.push_back(axis);
    const Node* transpose = maker(x, kTranspose);
    const bool reads_through = transpose != nullptr && order_of(*transpose, shape_.rank())[last_] == last_;
    const Arguments arguments{order_argument("before", reads_through ? order_of(*transpose, shape_.rank()) : plain),
                              order_argument("after", plain),
                              {"reversed", is_reversed}};
    return edit_.replace(node_, emit(kRotate, {reads_through ? transpose->inputs[0] : x, cosines, sines}, arguments));
  }

  Rewriter& edit_;
  const Types& types_;
  const Node& node_;
  const Shape shape_;
  const int last_;
};

bool fuse_rotation(Rewriter& edit, Node& node) {
  if (!(node.is(kAdd) || node.is(kSum) || node.is(kTranspose)) || !edit.types.is_static(node)) return false;
  const Type& result = edit.type(node.output());
  if (!is_float(result.dtype) || result.shape.size() <= kMostUnrolled) return false;
  RotaryMatcher matcher(edit, node);
  if (node.is(kTranspose)) return matcher.fuse_transpose();
  return node.is(kAdd) ? matcher.fuse_forward() : node.inputs.size() == 2 && matcher.fuse_backward();
}

}  // namespace

void fuse_rotary(Graph& graph, Types& types) { Rewriter::run(graph, types, fuse_rotation); }

}  // namespace backflow
