// What a matrix product does between its multiplications, which leave the processor's loads and stores half idle: it
// fetches, gathers and packs what it needs next.
#if defined(BACKFLOW_KERNELS_GEMM_CHORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BACKFLOW_KERNELS_GEMM_CHORES_INL_H
#undef BACKFLOW_KERNELS_GEMM_CHORES_INL_H
#else
#define BACKFLOW_KERNELS_GEMM_CHORES_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/tile-inl.h"
#include "kernels/work.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {

/// Rows of memory that are needed next. Each turn fetches a few of their cache lines, so that they arrive while the
/// processor computes.
class Lookahead {
 public:
  Lookahead() = default;
  template <class T>
  Lookahead(const T* data, int64_t rows, int64_t width, int64_t stride, int64_t turns)
      : row_(reinterpret_cast<const char*>(data)),
        width_(width * int64_t{sizeof(T)}),
        stride_(stride * int64_t{sizeof(T)}) {
    if ((reinterpret_cast<uintptr_t>(data) | stride_) % kLine != 0) width_ += kLine - 1;
    left_ = rows * divide_up(width_, kLine);
    spread_over(turns);
  }

  [[nodiscard]] int64_t lines() const { return left_; }
  void spread_over(int64_t turns) { each_ = left_ <= turns ? 1 : divide_up(left_, turns); }

  HWY_INLINE void fetch_some() {
    if (left_ == 0) return;
    const int64_t count = std::min(each_, left_);
    const char* row = row_;
    int64_t at = at_;
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(row + at, 0, 2);
      at += kLine;
      if (at < width_) continue;
      at = 0;
      row += stride_;
    }
    row_ = row;
    at_ = at;
    left_ -= count;
  }

 private:
  static constexpr int64_t kLine = kLineOf<char>;

  const char* row_ = nullptr;
  int64_t width_ = 0, stride_ = 0, left_ = 0, each_ = 0, at_ = 0;
};

/// Brings kTileRows columns of a matrix together, a few rows in each turn. Where they lie, a row apart, they would
/// evict one another.
template <class T>
class Gathering {
 public:
  Gathering() = default;
  Gathering(const T* from, int64_t rows, int64_t stride, T* to, int64_t turns)
      : from_(from), to_(to), stride_(stride), left_(rows), each_(divide_up(rows, turns)) {}

  HWY_INLINE void copy_some() {
    if (left_ == 0) return;
    const int64_t count = std::min(each_, left_), stride = stride_;
    const T* from = from_;
    T* to = to_;
    for (int64_t i = 0; i < count; ++i, from += stride, to += kTileRows) {
      __builtin_prefetch(from + kRowsAhead * stride + kTileRows - 1);
      __builtin_prefetch(from + kLineOf<T> + kTileRows - 1, 0, 2);
      std::memcpy(to, from, kTileRows * sizeof(T));
    }
    from_ = from;
    to_ = to;
    left_ -= count;
  }

 private:
  static constexpr int64_t kRowsAhead = 6;

  const T* from_ = nullptr;
  T* to_ = nullptr;
  int64_t stride_ = 0, left_ = 0, each_ = 0;
};

/// Copies the rows of a block of B into whole panels that lie end to end, one row in every few turns.
template <class T>
class Packing {
 public:
  Packing() = default;
  Packing(const T* from, int64_t rows, int64_t panels, int64_t stride, T* to)
      : from_(from), to_(to), stride_(stride), panels_(panels), panel_size_(rows * kPanelWidthOf<T>), left_(rows) {}

  [[nodiscard]] int64_t rows() const { return left_; }
  void spread_over(int64_t turns) { period_ = std::max<int64_t>(1, turns / (left_ + 1)); }

  HWY_INLINE void copy_some() {
    if (left_ == 0 || --wait_ > 0) return;
    wait_ = period_;
    const T *from = from_, *const end = from + panels_ * kPanelWidthOf<T>;
    const int64_t ahead = kRowsAhead * stride_, panel_size = panel_size_;
    for (T* to = to_; from < end; from += kPanelWidthOf<T>, to += panel_size) {
      BACKFLOW_UNROLL
      for (int64_t j = 0; j < kPanelWidthOf<T>; j += kLanesOf<T>) {
        if (j % kLineOf<T> == 0) __builtin_prefetch(from + ahead + j);
        store(load(from + j), to + j);
      }
    }
    __builtin_prefetch(end + ahead - 1);
    from_ += stride_;
    to_ += kPanelWidthOf<T>;
    --left_;
  }

 private:
  static constexpr int64_t kRowsAhead = 2;

  const T* from_ = nullptr;
  T* to_ = nullptr;
  int64_t stride_ = 0, panels_ = 0, panel_size_ = 0, left_ = 0, period_ = 1, wait_ = 0;
};

/// A tile takes a turn at its chores after so many rows of B. Many fetches at once would stall it.
constexpr int64_t kTurnDepth = 32;

template <class T>
struct Chores {
  HWY_INLINE void take_turn() {
    next_strip.fetch_some();
    next_block.fetch_some();
    gathering.copy_some();
    packing.copy_some();
    for (size_t i = 0; i < epilogue_operands; ++i) for_epilogue[i].fetch_some();
  }
  HWY_NOINLINE void take_turns(int64_t count) {
    for (int64_t i = 0; i < count; ++i) take_turn();
  }

  bool fetches_c = false;  ///< Each tile starts by fetching what it will add and write.
  Lookahead next_strip, next_block;
  Gathering<T> gathering;
  Packing<T> packing;
  size_t epilogue_operands = 0;
  std::array<Lookahead, 4> for_epilogue;
};

}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
