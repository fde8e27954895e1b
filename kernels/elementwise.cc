#include "kernels/elementwise.h"

#include <cstring>

#include "kernels/elementwise_loops.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/elementwise.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

using Code = ElementwiseProgram::Code;

constexpr int64_t kLineBytes = kLineFloats * sizeof(float);
constexpr int64_t kDistantElements = 32 * 1024;

// The slack takes stores that overshoot, and keeps the buffers out of one another's cache sets.
constexpr int64_t kBufferStride = ElementwiseProgram::kTileBytes + kLineBytes;

/// Calls `f(T{})` with the unsigned type of that size. Moving elements needs no more.
template <class F>
HWY_INLINE void with_size(int size, const F& f) {
  if (size == 4) return f(uint32_t{});
  if (size == 8) return f(uint64_t{});
  if (size == 1) return f(uint8_t{});
  f(uint16_t{});
}

/// These two write up to a vector more than `count` elements.
template <class T>
HWY_INLINE void fill_vectors(int64_t count, T value, T* out) {
  for (int64_t i = 0; i < count; i += kLanesOf<T>) store(splat<T>(value), out + i);
}
template <class T>
HWY_INLINE void copy_vectors(int64_t count, const T* x, T* out) {
  if constexpr (sizeof(T) < sizeof(float)) {
    std::memcpy(out, x, count * sizeof(T));  // AVX2 has no masked load of these.
  } else {
    for (int64_t i = 0; i < count; i += kLanesOf<T>) store(load_up_to(x + i, count - i), out + i);
  }
}

template <class T>
HWY_INLINE void copy_exactly(int64_t count, const T* x, T* out) {
  if constexpr (sizeof(T) < sizeof(float)) {
    std::memmove(out, x, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; i += kLanesOf<T>) store_up_to(load(x + i), out + i, count - i);
  }
}

/// Writes `rows` runs of `length` elements: each of `rows` elements repeated, or else the same elements again.
template <class T>
HWY_INLINE void write_runs(bool repeats, int64_t rows, int64_t length, const T* x, T* out) {
  if (length <= kLanesOf<T> && repeats) {
    for (int64_t row = 0; row < rows; ++row) store(splat<T>(x[row]), out + row * length);
  } else if (repeats) {
    for (int64_t row = 0; row < rows; ++row) fill_vectors(length, x[row], out + row * length);
  } else if (length <= kLanesOf<T>) {
    copy_vectors(length, x, out);
    const VectorOf<T> run = load(out);
    for (int64_t row = 1; row < rows; ++row) store(run, out + row * length);
  } else {
    for (int64_t row = 0; row < rows; ++row) copy_vectors(length, x, out + row * length);
  }
}

/// Gives elements `begin` to `begin + count` of the broadcast input. They are written to `buffer`, with up to a vector
/// more, unless they lie side by side and `may_point` into the input.
template <class T>
HWY_NOINLINE const T* expand(const Broadcast& shape, const T* x, int64_t begin, int64_t count, bool may_point,
                             T* buffer) {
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
  const int64_t length = shape.extents[0];
  if (may_point && !shape.innermost_repeats && position[0] + count <= length) return x + position[0];
  T* out = buffer;
  for (int64_t start = position[0]; count > 0; start = 0) {
    const int64_t run = std::min(count, length - start);
    int64_t rows = run == length ? shape.extents[1] - position[1] : 1;
    if (rows * run > count) rows = count / run;
    write_runs(shape.innermost_repeats, rows, run, x + start * stride[0], out);
    out += rows * run;
    count -= rows * run;
    for (int axis = 1; axis < shape.rank; ++axis, rows = 1) {
      x += rows * stride[axis];
      position[axis] += rows;
      if (position[axis] < shape.extents[axis]) break;
      x -= stride[axis] * shape.extents[axis];
      position[axis] = 0;
    }
  }
  return buffer;
}

HWY_INLINE bool repeats_after(const Broadcast& shape, int64_t elements) {
  return shape.is_scalar() || (shape.rank == 2 && !shape.innermost_repeats && elements % shape.extents[0] == 0);
}

/// The length of an input's rows, if tiles had better end where those do and read them in place. Else 0.
HWY_INLINE int64_t long_row(const Code& code, const Broadcast* broadcasts) {
  for (int i = 0; broadcasts != nullptr && i < code.inputs; ++i) {
    const int64_t length = broadcasts[i].extents[0];
    if (!broadcasts[i].is_full() && !broadcasts[i].innermost_repeats && length >= code.tile &&
        length % code.granule == 0)
      return length;
  }
  return 0;
}

/// Whether writing an output straight to its place would destroy an input that a later step reads.
HWY_INLINE bool overwrites_live_input(const Code& code, const void* const* inputs, const void* output, int written_at) {
  for (int i = 0; i < code.inputs; ++i) {
    if (inputs[i] == output && code.ports[i].last_step > written_at) return true;
  }
  return false;
}

BACKFLOW_KERNEL void run_tiles(const Code& code, const ElementwiseProgram::Block& block, const void* const* inputs,
                               const Broadcast* broadcasts, void* const* outputs) {
  thread_local struct {
    Scratch<char> buffers;
    Scratch<void*> slots;
    Scratch<bool> overwrites;
  } scratch;
  char* const buffers = scratch.buffers.reserve(code.slots * kBufferStride);
  void** const slots = scratch.slots.reserve(code.slots);
  const int ports = code.inputs + code.outputs;
  const int64_t tile = code.tile, granule = code.granule, row = long_row(code, broadcasts);
  for (int slot = ports; slot < code.slots; ++slot) slots[slot] = buffers + slot * kBufferStride;
  const auto is_full = [&](int input) { return broadcasts == nullptr || broadcasts[input].is_full(); };
  // No step writes the slot of an input.
  const auto place = [&](int port, int64_t element) {
    void* array = port < code.inputs ? const_cast<void*>(inputs[port]) : outputs[port - code.inputs];
    return static_cast<char*>(array) + element * code.ports[port].size;
  };

  bool* const overwrites = scratch.overwrites.reserve(ports);
  for (int slot = code.inputs; slot < ports; ++slot)
    overwrites[slot] = overwrites_live_input(code, inputs, place(slot, 0), code.ports[slot].last_step);

  Range range = block.first_row;
  for (int64_t begin = range.begin, count = 0, rows_left = block.rows - 1;; begin += count) {
    const int64_t previous = count, previous_begin = begin - count;
    if (begin >= range.end) {
      if (rows_left-- <= 0) return;
      range = {range.begin + block.stride, range.end + block.stride};
      begin = range.begin;
    }
    // What is left after the whole granules is a tile of its own, and goes through the buffers.
    const bool partial = range.end - begin < granule;
    count = partial ? range.end - begin : std::min(tile, (range.end - begin) & -granule);
    if (const int64_t rest = row == 0 ? 0 : (row - begin % row) & -granule; rest > 0) count = std::min(count, rest);
    for (int i = 0; i < code.inputs; ++i) {
      if (code.ports[i].last_step < 0) continue;
      if (is_full(i) && !partial) {
        slots[i] = place(i, begin);
        continue;
      }
      // The slot may be right as the last tile left it.
      if (!is_full(i) && previous >= count && repeats_after(broadcasts[i], begin - previous_begin)) continue;
      slots[i] = buffers + i * kBufferStride;
      with_size(code.ports[i].size, [&]<class T>(T) HWY_ATTR {
        const auto* x = static_cast<const T*>(inputs[i]);
        auto* buffer = static_cast<T*>(slots[i]);
        if (is_full(i)) return copy_vectors(count, x + begin, buffer);
        if (broadcasts[i].is_scalar()) return fill_vectors(count, *x, buffer);
        slots[i] = const_cast<T*>(expand(broadcasts[i], x, begin, count, !partial, buffer));
      });
    }
    bool any_buffered = false;
    for (int slot = code.inputs; slot < ports; ++slot) {
      const bool buffered = partial || overwrites[slot];
      slots[slot] = buffered ? buffers + slot * kBufferStride : place(slot, begin);
      any_buffered |= buffered;
    }
    // Each step streams one tile of an array, too little for the processor to run ahead by itself.
    int fetched = range.size() >= kDistantElements && begin + 2 * tile <= range.end ? 0 : ports;
    const auto fetch_next_tile = [&] {
      while (fetched < code.inputs && (code.ports[fetched].last_step < 0 || !is_full(fetched))) ++fetched;
      if (fetched == ports) return;
      const char *line = place(fetched, begin + tile), *end = place(fetched, begin + 2 * tile);
      for (; line < end; line += kLineBytes) __builtin_prefetch(line);
      ++fetched;
    };
    for (const Instruction& step : code.steps) {
      fetch_next_tile();
      step.function.run(step, slots, count);
    }
    for (int slot = code.inputs; any_buffered && slot < ports; ++slot) {
      void* const home = place(slot, begin);
      if (slots[slot] == home) continue;
      with_size(code.ports[slot].size, [&]<class T>(T) HWY_ATTR {
        copy_exactly(count, static_cast<const T*>(slots[slot]), static_cast<T*>(home));
      });
    }
  }
}

ElementwiseProgram::Interpreter interpreter() { return run_tiles; }

template <class T>
void copy_tile(const Instruction& step, void* const* slots, int64_t count) {
  const auto* x = static_cast<const T*>(slots[step.sources[0]]);
  auto* out = static_cast<T*>(slots[step.destination]);
  if constexpr (sizeof(T) < sizeof(float)) return copy_exactly(count, x, out);
  for (int64_t i = 0; i < count; i += kLanesOf<T>) store(load(x + i), out + i);
}

VectorFunction copier(DType dtype) {
  VectorFunction function{.sources = 1};
  with_size(static_cast<int>(size_of(dtype)), [&]<class T>(T) {
    function.run = copy_tile<T>;
    if (sizeof(T) >= sizeof(float)) function.granule = kLanesOf<T>;
  });
  return function;
}

template <class To, class From>
BACKFLOW_KERNEL void cast_tile(const Instruction& step, void* const* slots, int64_t count) {
  loop_in_blocks<kConverted<To, From>, To, From>(step, slots, count);
}

/// The casts that chains of floats hold are compiled for each instruction set.
VectorFunction float_caster(DType from, DType to) {
  VectorFunction function{.sources = 1, .granule = kLoopBlock};
  if (from == DType::kFloat32 && to == DType::kFloat64) function.run = cast_tile<double, float>;
  if (from == DType::kFloat64 && to == DType::kFloat32) function.run = cast_tile<float, double>;
  if (from == DType::kBool && to == DType::kFloat32) function.run = cast_tile<float, bool>;
  if (from == DType::kBool && to == DType::kFloat64) function.run = cast_tile<double, bool>;
  return function;
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(interpreter);
HWY_EXPORT(copier);
HWY_EXPORT(float_caster);

VectorFunction copy_function(DType from, DType /*to*/) { return HWY_DYNAMIC_DISPATCH(copier)(from); }

VectorFunction cast_function(DType from, DType to) {
  if (from == to) return copy_function(from, to);
  if (const VectorFunction function = HWY_DYNAMIC_DISPATCH(float_caster)(from, to)) return function;
  return dispatch(from, [to]<class From>(From) {
    return dispatch(to, []<class To>(To) { return in_blocks<kConverted<To, From>, To, From>(); });
  });
}

ElementwiseProgram::Interpreter ElementwiseProgram::choose_interpreter() { return HWY_DYNAMIC_DISPATCH(interpreter)(); }

void ElementwiseProgram::run(int64_t count, const void* const* inputs, const Broadcast* broadcasts,
                             void* const* outputs) const {
  for_ranges(count, work(count), kLineFloats, [&](Range range) { run_block({range}, inputs, broadcasts, outputs); });
}

}  // namespace backflow::kernels
#endif
