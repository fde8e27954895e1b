#include "kernels/attention_decode.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/attention_queries.h"
#include "kernels/both_floats.h"
#include "kernels/gemm.h"
#include "kernels/softmax.h"

namespace backflow::kernels {
namespace {

using enum Attention::Part;

template <class T>
void decode_head(const Attention& form, const AttentionInputs<T>& in, const Attention::Offsets& at, T* y) {
  thread_local Scratch<T> scratch;
  const int64_t queries = form.queries, keys = form.keys;
  T* const scores = scratch.reserve(queries * keys);
  const auto& matrices = form.matrices;
  gemm<T>({.m = queries,
           .n = keys,
           .k = form.width,
           .transpose_b = true,
           .alpha = matrices[kQ].scale,
           .lda = matrices[kQ].row,
           .ldb = matrices[kK].row},
          {in.q + at[kQ], in.k + at[kK], scores});
  if (in.mask != nullptr) {
    const T* const mask = in.mask + at[kMask];
    const T *const marks = mask + form.mask.marks_at(), *const terms = mask + form.mask.terms_at();
    for (int64_t key = 0; key < keys; ++key) {
      for (int64_t query = 0; marks[key] != 0 && query < queries; ++query) {
        const int64_t place = key * form.mask.width() + query;
        T& score = scores[query * keys + key];
        score = terms[place] + (form.mask.hides && mask[form.mask.shown_at() + place] == 0 ? 0 : score);
      }
    }
  }
  softmax(queries, keys, 1, scores, scores);
  for (T* row = scores; form.guarded && row < scores + queries * keys; row += keys) {
    if (std::isnan(*row)) std::fill_n(row, keys, T{0});
  }
  gemm<T>({.m = queries,
           .n = form.value_width,
           .k = keys,
           .alpha = matrices[kY].scale,
           .ldb = matrices[kV].row,
           .ldc = matrices[kY].row},
          {scores, in.v + at[kV], y + at[kY]});
}

}  // namespace

bool is_decoding(const Attention& form) {
  const auto lies_in_rows = [&](int part) { return form.matrices[part].column == 1; };
  if (form.queries > 1 && form.matrices[kQ].row == 0) return false;  // To gemm(), 0 means that rows lie end to end.
  return form.queries <= 4 && std::ranges::all_of(std::array{kQ, kK, kV, kY}, lies_in_rows);
}

template <class T>
void decode(const Attention& form, const AttentionInputs<T>& inputs, T* y) {
  const QueryBlocks heads(form);
  for_ranges(heads.count(), heads.work(), 1, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      stop_if_cancelled();
      decode_head(form, inputs, heads[index].at, y);
    }
  });
}

BACKFLOW_INSTANTIATE(decode);

}  // namespace backflow::kernels
