#include "ops/native/moves.h"

#include "kernels/work.h"

namespace backflow::native {
namespace {

template <class Bytes>
void copy_runs(int64_t count, Bytes run, const char* __restrict from, int64_t from_step, char* __restrict to,
               int64_t to_step) {
  if (from_step == 0 && to_step == run) {  // With these steps spelt out, the compiler fills by vectors.
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * run, from, run);
  } else {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, run);
  }
}

}  // namespace

void Moves::add(size_t input, const Strided& from, size_t output, const Strided& to) {
  const int64_t size = to.shape.size();
  if (size == 0) return;
  const auto element = static_cast<int64_t>(element_);
  Move move{input, output, from.offset * element, to.offset * element, element, 0};
  for (int i = to.shape.rank() - 1; i >= 0; --i) {
    if (to.shape[i] == 1) continue;
    const Axis axis{to.shape[i], from.strides[i] * element, to.strides[i] * element};
    Axis& inner = move.axes[std::max(move.rank - 1, 0)];
    if (move.rank == 0 && axis.from == move.run && axis.to == move.run) {
      move.run *= axis.count;
    } else if (move.rank > 0 && axis.from == inner.count * inner.from && axis.to == inner.count * inner.to) {
      inner.count *= axis.count;
    } else {
      move.axes[move.rank++] = axis;
    }
  }
  move.work = size * element / std::min<int64_t>(move.run, sizeof(float));
  moves_.push_back(move);
}

// Takes `count` steps along `axis`, and all steps along those inside it.
template <class Bytes>
void Moves::copy(const Axis* axes, int axis, int64_t count, Bytes run, const char* from, char* to) {
  const Axis outer = axes[axis];
  if (axis == 0) return copy_runs(count, run, from, outer.from, to, outer.to);
  const Axis inner = axes[axis - 1];
  for (int64_t i = 0; i < count; ++i) {
    if (axis == 1) {
      copy_runs(inner.count, run, from + i * outer.from, inner.from, to + i * outer.to, inner.to);
    } else {
      copy(axes, axis - 1, inner.count, run, from + i * outer.from, to + i * outer.to);
    }
  }
}

void Moves::operator()(const Operands& at) const {
  if (cleared_bytes_ > 0) std::memset(at.out<char>(), 0, cleared_bytes_);
  for (const Move& move : moves_) {
    const char* from = (move.input == kOwnOutput ? at.out<char>(move.output) : at.in<char>(move.input)) + move.from;
    char* to = at.out<char>(move.output) + move.to;
    if (move.rank == 0) {
      kernels::for_ranges(move.run, move.work, 64, [&](kernels::Range bytes) {
        std::memcpy(to + bytes.begin, from + bytes.begin, bytes.size());
      });
      continue;
    }
    const Axis& top = move.axes[move.rank - 1];
    kernels::for_ranges(top.count, move.work, 1, [&](kernels::Range steps) {
      dispatch_bytes(move.run, [&](auto run) {
        copy(move.axes.data(), move.rank - 1, steps.size(), run, from + steps.begin * top.from,
             to + steps.begin * top.to);
      });
    });
  }
}

Kernel read_kernel(DType dtype, const Strided& part) {
  Moves moves(dtype);
  moves.add(0, part, 0, Strided(part.shape));
  return moves;
}

}  // namespace backflow::native
