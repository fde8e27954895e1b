#include "kernels/attention.h"

#include <algorithm>

#include "kernels/attention_decode.h"
#include "kernels/attention_queries.h"
#include "kernels/both_floats.h"
#include "kernels/targets.h"
#include "kernels/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention.cc"
#include <hwy/foreach_target.h>

#include "kernels/attention_strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

using enum Attention::Part;

template <class T>
void attend_all(const Attention& form, const AttentionInputs<T>& in, T* y) {
  const QueryBlocks blocks(form);
  for_ranges(blocks.count(), blocks.work(), 1, [&](Range range) HWY_ATTR {
    Strip<T> strip(form, in, false);
    for (int64_t index = range.begin; index < range.end; ++index) {
      stop_if_cancelled();
      const auto [at, queries] = blocks[index];
      if (index == range.begin || index % blocks.per_group() == 0) strip.take_keys(at);
      strip.attend(at, queries, y);
    }
  });
}

/// The gradients of one group's keys and values, while its blocks add to them.
template <class T>
struct KeySums {
  static int64_t size(const Attention& form) {
    return form.keys * (round_up(form.width, kLineOf<T>) + round_up(form.value_width, kLineOf<T>));
  }
  KeySums(const Attention& form, T* room)
      : k{room, round_up(form.width, kLineOf<T>)}, v{k[form.keys], round_up(form.value_width, kLineOf<T>)} {}

  void give(const Attention& form, const Attention::Offsets& at, const AttentionGradients<T>& out) const {
    if (out.k != nullptr) give_rows<T>(form.keys, form.width, k, nullptr, out.k + at[kDk], form.matrices[kDk]);
    if (out.v != nullptr) give_rows<T>(form.keys, form.value_width, v, nullptr, out.v + at[kDv], form.matrices[kDv]);
  }

  HeldRows<T> k, v;
};

// A group may be cut between tasks. Each task has sums of its own for the group that it starts within, and for the
// others. Those of a cut group are added in the order of the tasks, once all are done.
template <class T>
void pull_back_all(const Attention& form, const AttentionInputs<T>& in, const T* dy, const AttentionGradients<T>& out) {
  const QueryBlocks blocks(form);
  const int64_t count = blocks.count(), per_group = blocks.per_group(), size = KeySums<T>::size(form);
  const int64_t tasks = task_count(2 * blocks.work(), count);
  thread_local Scratch<T> scratch;
  T* const rooms = scratch.reserve((2 * tasks - 1) * size);
  const auto room_of = [&](int64_t task, bool starts_within) { return rooms + (2 * task - starts_within) * size; };
  parallel_for(tasks, [&](int64_t task) HWY_ATTR {
    Strip<T> strip(form, in, true);
    const Range range = piece(count, tasks, task);
    for (int64_t first = range.begin, end = 0; first < range.end; first = end) {
      end = std::min(range.end, round_up(first + 1, per_group));
      const KeySums<T> sums(form, room_of(task, first % per_group != 0));
      fill_floats(size, 0, sums.k.data);
      for (int64_t index = first; index < end; ++index) {
        stop_if_cancelled();
        const auto [at, queries] = blocks[index];
        if (index == first) strip.take_keys(at);
        strip.pull_back(at, queries, dy, out, sums.k, sums.v);
        if (index + 1 - first == per_group) sums.give(form, at, out);
      }
    }
  });
  for (int64_t task = 1, owner = 0; task < tasks; ++task) {
    const Range range = piece(count, tasks, task);
    const int64_t group_end = round_up(range.begin, per_group);
    if (range.begin < group_end) {
      T* const total = room_of(owner, false);
      map(size, total, [](VectorOf<T> a, VectorOf<T> b) HWY_ATTR { return a + b; }, total, room_of(task, true));
      if (range.end >= group_end) KeySums<T>(form, total).give(form, blocks[range.begin].at, out);
    }
    if (range.end > group_end) owner = task;
  }
}

BACKFLOW_FOR_BOTH_FLOATS(attend_all);
BACKFLOW_FOR_BOTH_FLOATS(pull_back_all);

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

BACKFLOW_EXPORT_BOTH_FLOATS(attend_all);
BACKFLOW_EXPORT_BOTH_FLOATS(pull_back_all);

template <class T>
void attention(const Attention& form, const AttentionInputs<T>& inputs, T* y) {
  if (inputs.random_key == nullptr && is_decoding(form)) return decode(form, inputs, y);
  BACKFLOW_DISPATCH(T, attend_all)(form, inputs, y);
}

template <class T>
void attention_gradient(const Attention& form, const AttentionInputs<T>& inputs, const T* dy,
                        const AttentionGradients<T>& gradients) {
  BACKFLOW_DISPATCH(T, pull_back_all)(form, inputs, dy, gradients);
}

BACKFLOW_INSTANTIATE(attention);
BACKFLOW_INSTANTIATE(attention_gradient);

}  // namespace backflow::kernels
#endif
