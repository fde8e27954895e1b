// Caffe2's operators that pick elements by index, mask or rank.
#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

// The axes before `axis` are shared: each of their entries has indices of its own.
Value gather_matching_outer(Value table, Value indices, int64_t axis, const Arguments& along_axis_one) {
  if (axis < 1 || axis >= Shape::kMaxRank) fail(R"("match_outer" needs an axis from 1 on, not {})", axis);
  const Value outer = dimensions(table, 0, axis);
  const Value shared = expect_shape(indices, join({outer, dimensions(indices, axis)}), "the indices");
  const Value places = unsqueeze(flatten(shared, axis), 2);
  const Value rest = dimensions(table, axis + 1);
  const auto size = [](Value dims) { return emit(kReduceProd, {dims}, {{"keep_dims", 1}}); };
  const Value width = size(rest);
  const Value blocks = reshape(table, join({size(outer), dimension(table, axis), width}));
  const Value picked = emit(kGatherElements, {blocks, broadcast(places, width)}, along_axis_one);
  return reshape(picked, join({shape_of(indices), rest}));
}

void gather_along(Lowering& op, int64_t axis, bool wrap) {
  const bool match_outer = op.args.flag("match_outer") && axis != 0;
  Arguments arguments;
  if (axis != 0) arguments.emplace_back("axis", match_outer ? 1 : axis);
  if (wrap) arguments.emplace_back("wrap", 1);
  op.set(match_outer ? gather_matching_outer(op.input(0), op.input(1), axis, arguments)
                     : emit(kGather, op.inputs(), arguments));
}

void gather(Lowering& op) {
  const int64_t axis = op.args.integer("axis", 0);
  gather_along(op, axis, op.args.flag("wrap_indices", axis == 0));
}

}  // namespace

OperatorTable indexing_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Gather",
       .doc = "(table, indices): the slices along `axis` at those places. With `match_outer`, the indices share the "
              "table's axes before it.",
       .inputs = 2,
       .arguments = "axis match_outer wrap_indices dense_gradient",
       .lower = gather},
      {.name = "BatchGather",
       .doc = "(table, indices): Gather along axis 1.",
       .inputs = 2,
       .arguments = "match_outer",
       .lower = [](Lowering& op) { gather_along(op, 1, false); }},
  };
  return kTable;
}

}  // namespace backflow::caffe2
