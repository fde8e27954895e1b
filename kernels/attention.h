// softmax(q k^T) v and its gradient, in float or double, without the matrix of scores.
//
// A thread takes a block of queries, and holds only their scores: a strip. The gradient computes each strip again, so
// nothing is kept for it but q, k and v.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "kernels/work.h"

namespace backflow::kernels {

inline constexpr int64_t kQueryBlock = 64;

/// A mask as the kernels read it. For each plane and each block of queries it holds these, key by key:
///
///   gaps     how far the key's term lies below the largest term, for the query where that is least
///   marks    0 if the key's scores stay as they are, and else 1
///   terms    what is added to the score, for each query
///   shown    with `hides`: 0 where the term takes the place of the score, for each query
struct AttentionMask {
  /// How many queries lie side by side: whole vectors on any processor.
  int64_t width() const { return std::min(kQueryBlock, round_up(queries, kLineFloats)); }
  int64_t blocks() const { return divide_up(rows, kQueryBlock); }
  int64_t marks_at() const { return round_up(keys, kLineFloats); }
  int64_t terms_at() const { return 2 * marks_at(); }
  int64_t shown_at() const { return terms_at() + keys * width(); }
  int64_t block_size() const { return shown_at() + (hides ? keys * width() : 0); }
  int64_t plane_size() const { return blocks() * block_size(); }

  int64_t planes = 0, rows = 1, columns = 1;  ///< Of its source. Rows and columns are 1 where they repeat.
  int64_t queries = 0, keys = 0;
  bool hides = false;
  bool guarded = false;  ///< As in Attention.
};

/// Writes `planes * plane_size()` elements. `shown` is read only with `hides`, and has the shape of `terms`.
template <class T>
void pack_attention_mask(const AttentionMask& mask, const T* terms, const T* shown, T* packed);

struct Attention {
  /// The matrices of one head. kY is the result, or in the gradient its seed. kScores is where the head's scores would
  /// lie, which is where dropout draws and where their gradient goes.
  enum Part : uint8_t { kQ, kK, kV, kY, kDq, kDk, kDv, kScores, kMask, kParts };
  using Offsets = std::array<int64_t, kParts>;

  /// A row is a query or a key. One of the two strides is 1.
  struct Matrix {
    int64_t row = 0, column = 1;
    double scale = 1;  ///< Of what is written, and of q.
  };
  struct Axis {
    int64_t count = 1;
    Offsets strides{};
  };

  int64_t heads() const {
    int64_t count = 1;
    for (const Axis& axis : axes) count *= axis.count;
    return count;
  }

  int64_t queries = 0, keys = 0, width = 0, value_width = 0;  ///< None is 0.
  std::array<Matrix, kParts> matrices{};
  Offsets origin{};
  std::vector<Axis> axes;  ///< Of the heads, the innermost first.
  int64_t group = 1;       ///< So many heads in a row share their keys and values, whose gradients are summed.
  bool guarded = false;    ///< Weights that would be NaN are 0.
  AttentionMask mask;
};

template <class T>
struct AttentionInputs {
  const T *q = nullptr, *k = nullptr, *v = nullptr;
  const T* mask = nullptr;              ///< Optional, from pack_attention_mask().
  const int64_t* random_key = nullptr;  ///< Optional, for dropout on the weights.
  double dropout = 0;
};

/// Each is optional. `scores` is the gradient of what the softmax reads.
template <class T>
struct AttentionGradients {
  T *q = nullptr, *k = nullptr, *v = nullptr, *scores = nullptr;
};

template <class T>
void attention(const Attention& form, const AttentionInputs<T>& inputs, T* y);

template <class T>
void attention_gradient(const Attention& form, const AttentionInputs<T>& inputs, const T* dy,
                        const AttentionGradients<T>& gradients);

}  // namespace backflow::kernels
