#include "kernels/elementwise.h"

#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/elementwise.cc"
#include <hwy/foreach_target.h>

#include "kernels/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

using Code = ElementwiseProgram::Code;

constexpr int64_t kTile = 512;
constexpr int64_t kDistantElements = 32 * 1024;

// The slack takes stores that overshoot, and keeps the buffers out of one another's cache sets.
constexpr int64_t kBufferStride = kTile + kLineFloats;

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
    for (const ElementwiseProgram::Step& step : code.steps) {
      fetch_next_tile();
      step.run(step, slots, count);
    }
    for (int o = 0; any_buffered && o < code.outputs; ++o) {
      const float* result = slots[code.inputs + o];
      if (result == outputs[o] + begin) continue;
      for (int64_t i = 0; i < count; i += kLanes) store_up_to(load(result + i), outputs[o] + begin + i, count - i);
    }
  }
}

ElementwiseProgram::Interpreter interpreter() { return run_range; }

VectorFunction copier() {
  return on_vectors([](auto x) HWY_ATTR { return x; });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(interpreter);
HWY_EXPORT(copier);

VectorFunction copy_function() { return HWY_DYNAMIC_DISPATCH(copier)(); }

ElementwiseProgram::Interpreter ElementwiseProgram::choose_interpreter() { return HWY_DYNAMIC_DISPATCH(interpreter)(); }

void ElementwiseProgram::run(int64_t count, const float* const* inputs, const Broadcast* broadcasts,
                             float* const* outputs) const {
  for_ranges(count, count * (code_.cost + code_.inputs) / 2, kLineFloats,
             [&](Range range) { interpreter_(code_, range, inputs, broadcasts, outputs); });
}

}  // namespace backflow::kernels
#endif
