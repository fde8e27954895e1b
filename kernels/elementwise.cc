#include "kernels/elementwise.h"

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/elementwise.cc"
#include <hwy/foreach_target.h>

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

using Code = ElementwiseProgram::Code;

constexpr int64_t kTile = 512;
constexpr int64_t kDistantElements = 32 * 1024;

// The slack takes stores that overshoot, and keeps the buffers out of one another's cache sets.
constexpr int64_t kBufferStride = kTile + kLineFloats;

/// Runs one step over whole vectors, which may reach beyond `count`.
HWY_INLINE void run_step(const Instruction& step, float* const* slots, int64_t count) {
  float* out = slots[step.destination];
  const float *xs = slots[step.sources[0]], *ys = slots[step.sources[1]];
  const auto unary = [&](const auto& f) HWY_ATTR {
    for (int64_t i = 0; i < count; i += kLanes) store(f(load(xs + i)), out + i);
  };
  const auto binary = [&](const auto& f) HWY_ATTR {
    for (int64_t i = 0; i < count; i += kLanes) store(f(load(xs + i), load(ys + i)), out + i);
  };
  switch (step.opcode) {
    case Opcode::kCopy:
      return unary([](Vector x) HWY_ATTR { return x; });
    case Opcode::kNeg:
      return unary([](Vector x) HWY_ATTR { return hn::Neg(x); });
    case Opcode::kAbs:
      return unary([](Vector x) HWY_ATTR { return hn::AndNot(splat(-0.0f), x); });
    case Opcode::kAffine:
      return unary([a = step.a, b = step.b](Vector x) HWY_ATTR { return hn::MulAdd(x, splat(a), splat(b)); });
    case Opcode::kSqrt:
      return unary([](Vector x) HWY_ATTR { return hn::Sqrt(x); });
    case Opcode::kExp:
      return map_bundles<exp>(round_up(count, kLanes), xs, out);
    case Opcode::kLog:
      return unary([](Vector x) HWY_ATTR { return log(x); });
    case Opcode::kSin:
    case Opcode::kCos:
      return unary([turns = step.opcode == Opcode::kCos ? 1 : 0](Vector x) HWY_ATTR { return sine(x, turns); });
    case Opcode::kTanh:
      return map_bundles<tanh>(round_up(count, kLanes), xs, out);
    case Opcode::kSigmoid:
      return map_bundles<sigmoid>(round_up(count, kLanes), xs, out);
    case Opcode::kExpm1:
      return map_bundles<expm1>(round_up(count, kLanes), xs, out);
    case Opcode::kNormalCdf:
      return map_bundles<normal_cdf>(round_up(count, kLanes), xs, out);
    case Opcode::kSoftsign:
      return unary([](Vector x) HWY_ATTR { return softsign(x); });
    case Opcode::kErf:
      return map_bundles<erf>(round_up(count, kLanes), xs, out);
    case Opcode::kRelu:
      return unary([](Vector x) HWY_ATTR { return relu(x); });
    case Opcode::kAdd:
      return binary([](Vector x, Vector y) HWY_ATTR { return x + y; });
    case Opcode::kSub:
      return binary([](Vector x, Vector y) HWY_ATTR { return x - y; });
    case Opcode::kMul:
      return binary([](Vector x, Vector y) HWY_ATTR { return x * y; });
    case Opcode::kDiv:
      return binary([](Vector x, Vector y) HWY_ATTR { return x / y; });
    case Opcode::kMax:
      return binary([](Vector x, Vector y) HWY_ATTR { return maximum(x, y); });
    case Opcode::kMin:
      return binary([](Vector x, Vector y) HWY_ATTR { return minimum(x, y); });
    case Opcode::kSaturate:
      return binary([](Vector x, Vector y) HWY_ATTR { return saturate(x, y); });
    case Opcode::kReluGrad:
      return binary([](Vector x, Vector y) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(y, zero()), x); });
    case Opcode::kTanhGrad:
      return binary([](Vector x, Vector y) HWY_ATTR { return x * hn::NegMulAdd(y, y, splat(1)); });
    case Opcode::kSigmoidGrad:
      return binary([](Vector x, Vector y) HWY_ATTR { return x * y * (splat(1) - y); });
    case Opcode::kMulAdd: {
      const float* zs = slots[step.sources[2]];
      for (int64_t i = 0; i < count; i += kLanes) store(hn::MulAdd(load(xs + i), load(ys + i), load(zs + i)), out + i);
    }
  }
}

HWY_INLINE void fill_vectors(int64_t count, float value, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) store(splat(value), out + i);
}

/// Writes elements `begin` to `begin + count` of the broadcast input, and up to a vector more.
HWY_NOINLINE void expand(const Broadcast& shape, const float* x, int64_t begin, int64_t count, float* out) {
  int64_t position[Broadcast::kMaxRank] = {}, stride[Broadcast::kMaxRank] = {};
  int64_t size = 1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    position[axis] = begin % shape.extents[axis];
    begin /= shape.extents[axis];
    if ((axis % 2 == 0) == shape.innermost_repeats) continue;
    stride[axis] = size;
    size *= shape.extents[axis];
    if (axis > 0) x += position[axis] * stride[axis];
  }
  for (int64_t start = position[0]; count > 0; start = 0) {
    const int64_t run = std::min(count, shape.extents[0] - start);
    if (shape.innermost_repeats) {
      fill_vectors(run, *x, out);
    } else {
      for (int64_t i = 0; i < run; i += kLanes) store(load_up_to(x + start + i, run - i), out + i);
    }
    out += run;
    count -= run;
    for (int axis = 1; axis < shape.rank; ++axis) {
      x += stride[axis];
      if (++position[axis] < shape.extents[axis]) break;
      x -= stride[axis] * shape.extents[axis];
      position[axis] = 0;
    }
  }
}

HWY_INLINE bool repeats_each_tile(const Broadcast& shape) {
  return shape.is_scalar() || (shape.rank == 2 && !shape.innermost_repeats && kTile % shape.extents[0] == 0);
}

/// Whether writing an output straight to its place would destroy an input that a later step reads.
HWY_INLINE bool overwrites_live_input(const Code& code, const float* const* inputs, const float* output,
                                      int written_at) {
  for (int i = 0; i < code.inputs; ++i) {
    if (inputs[i] == output && code.last_step[i] > written_at) return true;
  }
  return false;
}

BACKFLOW_KERNEL void run_range(const Code& code, Range range, const float* const* inputs, const Broadcast* broadcasts,
                               float* const* outputs) {
  thread_local struct {
    Scratch<float> buffers;
    Scratch<float*> slots;
  } scratch;
  float* const buffers = scratch.buffers.reserve(code.slots * kBufferStride);
  float** const slots = scratch.slots.reserve(code.slots);
  for (int slot = code.inputs + code.outputs; slot < code.slots; ++slot) slots[slot] = buffers + slot * kBufferStride;

  for (int64_t begin = range.begin, count = 0; begin < range.end; begin += count) {
    // What is left after the whole vectors is a tile of its own, and goes through the buffers.
    const bool partial = range.end - begin < kLanes;
    count = partial ? range.end - begin : std::min(kTile, (range.end - begin) & -kLanes);
    for (int i = 0; i < code.inputs; ++i) {
      if (code.last_step[i] < 0) continue;
      float* buffer = slots[i] = buffers + i * kBufferStride;
      if (broadcasts == nullptr || broadcasts[i].is_full()) {
        if (partial) {
          store(load_first(kFloats, inputs[i] + begin, count), buffer);
        } else {
          slots[i] = const_cast<float*>(inputs[i] + begin);  // No step writes the slot of an input.
        }
      } else if (begin != range.begin && count == kTile && repeats_each_tile(broadcasts[i])) {
        continue;  // The buffer is as the last tile left it.
      } else if (broadcasts[i].is_scalar()) {
        fill_vectors(count, *inputs[i], buffer);
      } else {
        expand(broadcasts[i], inputs[i], begin, count, buffer);
      }
    }
    bool any_buffered = false;
    for (int o = 0, slot = code.inputs; o < code.outputs; ++o, ++slot) {
      const bool buffered = partial || overwrites_live_input(code, inputs, outputs[o], code.last_step[slot]);
      slots[slot] = buffered ? buffers + slot * kBufferStride : outputs[o] + begin;
      any_buffered |= buffered;
    }
    // Each step streams one tile of an array, too little for the processor to run ahead by itself.
    int fetched = range.size() >= kDistantElements && begin + 2 * kTile <= range.end ? 0 : code.inputs + code.outputs;
    const auto fetch_next_tile = [&] {
      while (fetched < code.inputs &&
             (code.last_step[fetched] < 0 || (broadcasts != nullptr && !broadcasts[fetched].is_full())))
        ++fetched;
      if (fetched == code.inputs + code.outputs) return;
      const float* tile = (fetched < code.inputs ? inputs[fetched] : outputs[fetched - code.inputs]) + begin + kTile;
      for (int64_t i = 0; i < kTile; i += kLineFloats) __builtin_prefetch(tile + i);
      ++fetched;
    };
    for (const Instruction& step : code.steps) {
      fetch_next_tile();
      run_step(step, slots, count);
    }
    for (int o = 0; any_buffered && o < code.outputs; ++o) {
      const float* result = slots[code.inputs + o];
      if (result == outputs[o] + begin) continue;
      for (int64_t i = 0; i < count; i += kLanes) store_up_to(load(result + i), outputs[o] + begin + i, count - i);
    }
  }
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(run_range);

void ElementwiseProgram::run(int64_t count, const float* const* inputs, const Broadcast* broadcasts,
                             float* const* outputs) const {
  for_ranges(count, count * (code_.cost + code_.inputs) / 2, kLineFloats,
             [&](Range range) { HWY_DYNAMIC_DISPATCH(run_range)(code_, range, inputs, broadcasts, outputs); });
}

}  // namespace backflow::kernels
#endif
