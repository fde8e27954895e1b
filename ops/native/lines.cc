#include "ops/native/lines.h"

#include <bit>

#include "kernels/work.h"
#include "ops/native/sum_type.h"
#include "runtime/dispatch.h"

namespace backflow::native {
namespace {

// So many neighbouring lines are scanned together, so that memory is read in order.
constexpr int64_t kBand = 256;

struct Scan {
  Around dims;
  ScanSettings settings;
  bool has_factors;
};

// `Width` lines, of which the first starts at `first`.
template <class T, class Width>
void scan_band(const Scan& scan, const Operands& operands, int64_t first, Width width) {
  using Carry = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  const T* __restrict terms = operands.in<T>(0);
  const T* __restrict factors = scan.has_factors ? operands.in<T>(1) : nullptr;
  T* __restrict result = operands.out<T>();
  const int64_t step = scan.settings.reverse ? -scan.dims.inner : scan.dims.inner;
  int64_t at = first + (scan.settings.reverse ? (scan.dims.length - 1) * scan.dims.inner : 0);
  std::array<Carry, std::is_integral_v<Width> ? kBand : 1> carries;
  std::fill_n(carries.begin(), int64_t{width}, static_cast<Carry>(scan.settings.start));

  // An exclusive scan is the same, written one step later.
  const int64_t delay = scan.settings.exclusive ? step : 0;
  if (scan.settings.exclusive) std::fill_n(result + at, int64_t{width}, static_cast<T>(scan.settings.start));
  for (int64_t left = scan.dims.length - (scan.settings.exclusive ? 1 : 0); left > 0; --left, at += step) {
    for (int64_t j = 0; factors != nullptr && j < width; ++j) {
      carries[j] = kWrappingMul(carries[j], Carry{factors[at + j]});
    }
    for (int64_t j = 0; j < width; ++j) {
      carries[j] = kWrappingAdd(carries[j], Carry{terms[at + j]});
      result[at + delay + j] = static_cast<T>(carries[j]);
    }
  }
}

template <class T>
void scan_bands(const Scan& scan, const Operands& at, kernels::Range range) {
  const auto [outer, length, inner] = scan.dims;
  const int64_t bands = kernels::divide_up(inner, kBand);
  for (int64_t i = range.begin; i < range.end; ++i) {
    if (inner == 1) {
      scan_band<T>(scan, at, i * length, std::integral_constant<int64_t, 1>());
    } else {
      const int64_t column = i % bands * kBand;
      scan_band<T>(scan, at, i / bands * length * inner + column, std::min(kBand, inner - column));
    }
  }
}

// An element as a number that is less for a better one, so that one sort serves every type.
template <class T>
uint64_t rank_key(T x, bool smallest) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  const uint64_t flip = smallest ? 0 : ~uint64_t{0};
  if constexpr (std::is_floating_point_v<T>) {
    const auto bits = std::bit_cast<int64_t>(x + 0.0);  // The sum makes one of the two zeros.
    return std::isnan(x) ? 0 : static_cast<uint64_t>(bits) ^ (static_cast<uint64_t>(bits >> 63) | kSign) ^ flip;
  } else if constexpr (std::is_signed_v<T>) {
    return static_cast<uint64_t>(int64_t{x}) ^ kSign ^ flip;
  } else {
    return uint64_t{x} ^ flip;
  }
}

// Keeps the best k of what it is offered in the order of the places.
class Best {
 public:
  Best(int64_t k, int64_t length)
      : k_(k),
        room_(std::min(length, 2 * k + 8)),
        memory_(Tensor::uninitialized(DType::kUint64, {room_, 2})),
        entries_(static_cast<Entry*>(memory_.mutable_bytes())) {}

  template <class T>
  void offer(const void* line, int64_t length, int64_t stride, bool smallest) {
    const auto key = [=](int64_t i) { return rank_key(static_cast<const T*>(line)[i * stride], smallest); };
    for (size_ = 0; size_ < room_; ++size_) entries_[size_] = {key(size_), size_};
    uint64_t bar = thin_out();
    for (int64_t i = room_; i < length; ++i) {
      if (key(i) >= bar) continue;
      entries_[size_++] = {key(i), i};
      if (size_ == room_) bar = thin_out();
    }
  }

  void write(int64_t* places, int64_t stride) {
    thin_out();
    std::sort(entries_, entries_ + k_);
    for (int64_t i = 0; i < k_; ++i) places[i * stride] = entries_[i].place;
  }

 private:
  struct Entry {
    uint64_t key;
    int64_t place;
    bool operator<(const Entry& other) const { return key != other.key ? key < other.key : place < other.place; }
  };

  // Drops all but k, and gives the key that a later element must beat.
  uint64_t thin_out() {
    std::nth_element(entries_, entries_ + k_ - 1, entries_ + std::exchange(size_, k_));
    return entries_[k_ - 1].key;
  }

  int64_t k_, room_, size_ = 0;
  Tensor memory_;
  Entry* entries_;
};

}  // namespace

Kernel scan_kernel(DType dtype, const Around& dims, ScanSettings settings, bool has_factors) {
  const auto run = dispatch(
      dtype, []<class T>(T) { return &scan_bands<std::conditional_t<std::is_same_v<T, bool>, uint8_t, SumType<T>>>; });
  return [run, scan = Scan{dims, settings, has_factors}](const Operands& at) {
    const auto [outer, length, inner] = scan.dims;
    kernels::for_ranges(outer * kernels::divide_up(inner, kBand), 2 * outer * length * inner, 1,
                        [&](kernels::Range range) { run(scan, at, range); });
  };
}

Kernel top_kernel(DType dtype, const Around& dims, int64_t k, bool smallest) {
  const auto offer = dispatch(dtype, []<class T>(T) { return &Best::offer<T>; });
  return [=](const Operands& at) {
    const int64_t lines = dims.outer * dims.inner;
    kernels::for_ranges(lines, lines * (4 * dims.length + 64 * k), 1, [&](kernels::Range range) {
      Best best(k, dims.length);
      for (int64_t line = range.begin; line < range.end; ++line) {
        stop_if_cancelled();
        const int64_t outer = line / dims.inner, inner = line % dims.inner;
        const char* first = at.in<char>(0) + (outer * dims.length * dims.inner + inner) * size_of(dtype);
        (best.*offer)(first, dims.length, dims.inner, smallest);
        best.write(at.out<int64_t>() + outer * k * dims.inner + inner, dims.inner);
      }
    });
  };
}

}  // namespace backflow::native
