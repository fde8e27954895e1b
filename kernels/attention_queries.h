#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention.h"

namespace backflow::kernels {

/// The blocks of queries of all heads, in a row that threads cut into even pieces.
class QueryBlocks {
 public:
  using enum Attention::Part;

  struct Block {
    Attention::Offsets at;
    int64_t queries;
  };

  explicit QueryBlocks(const Attention& form) : form_(form), per_head_(divide_up(form.queries, kQueryBlock)) {}

  int64_t count() const { return form_.heads() * per_head_; }
  /// So many in a row have the same keys.
  int64_t per_group() const { return form_.group * per_head_; }
  int64_t work() const {
    const int64_t lanes = std::max<int64_t>(form_.queries, 4);  // Few queries wait for memory.
    return form_.heads() * lanes * form_.keys * (form_.width + form_.value_width + 32) / 4;
  }

  [[gnu::noinline]] Block operator[](int64_t index) const {
    Attention::Offsets at = form_.origin;
    int64_t head = index / per_head_;
    for (const Attention::Axis& axis : form_.axes) {
      for (int part = 0; part < kParts; ++part) at[part] += head % axis.count * axis.strides[part];
      head /= axis.count;
    }
    // Early and late queries take turns, so that a causal mask leaves all pieces about the same work.
    const int64_t turn = index % per_head_, block = turn % 2 == 0 ? turn / 2 : per_head_ - 1 - turn / 2;
    for (const int part : {kQ, kY, kDq, kScores}) at[part] += block * kQueryBlock * form_.matrices[part].row;
    if (form_.mask.rows > 1) at[kMask] += block * form_.mask.block_size();
    return {at, std::min(kQueryBlock, form_.queries - block * kQueryBlock)};
  }

 private:
  const Attention& form_;
  int64_t per_head_;
};

}  // namespace backflow::kernels
