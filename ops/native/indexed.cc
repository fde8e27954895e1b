#include "ops/native/indexed.h"

#include "kernels/rows.h"
#include "kernels/work.h"
#include "ops/native/moves.h"
#include "ops/native/sum_type.h"
#include "runtime/dispatch.h"

namespace backflow::native {
namespace {

// Whether all are in [0, length). A branch for each would keep the loop from running on vectors.
bool are_below(const int64_t* indices, int64_t count, int64_t length) {
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto index = static_cast<uint64_t>(indices[i]);
    signs |= index | (static_cast<uint64_t>(length - 1) - index);
  }
  return signs >> 63 == 0;
}

// Calls `visit(offset in the values, offset in the table)`, counted in elements, for one [count, inner] of values.
template <class Visit>
void for_each_element(int64_t count, int64_t inner, const int64_t* places, Visit visit) {
  if (inner == 1) {
    for (int64_t i = 0; i < count; ++i) visit(i, places[i]);
    return;
  }
  for (int64_t i = 0; i < count * inner; i += inner) {
    for (int64_t j = 0; j < inner; ++j) visit(i + j, places[i + j] * inner + j);
  }
}

// Copies the values of the rows [begin, end), of outer * count. An element or a whole slice has `bytes` bytes.
template <class Bytes>
void gather_rows(const Lookup& lookup, kernels::Range rows, Bytes bytes, const int64_t* places, const char* table,
                 char* values) {
  const int64_t inner = lookup.by_elements ? lookup.table.inner : 1;
  int64_t outer = rows.begin / lookup.count;
  for (int64_t row = rows.begin; row < rows.end; row = ++outer * lookup.count) {
    const char* from = table + outer * lookup.table.length * inner * bytes;
    char* to = values + row * inner * bytes;
    for_each_element(std::min(rows.end, (outer + 1) * lookup.count) - row, inner,
                     places + (lookup.by_elements ? row * inner : row - outer * lookup.count),
                     [=](int64_t at, int64_t source) { std::memcpy(to + at * bytes, from + source * bytes, bytes); });
  }
}

// For one of `outer`.
template <class T, class Total>
void add_values(const Lookup& lookup, const int64_t* places, const T* __restrict values, Total* __restrict totals) {
  const int64_t inner = lookup.table.inner;
  const auto add = [=](int64_t at, int64_t target) {
    totals[target] = kWrappingAdd(totals[target], Total(values[at]));
  };
  std::fill_n(totals, lookup.table.length * inner, Total{});
  if (lookup.by_elements || inner == 1) return for_each_element(lookup.count, inner, places, add);
  for (int64_t i = 0; i < lookup.count; ++i) {
    const int64_t first = places[i] * inner;
    for (int64_t j = 0; j < inner; ++j) add(i * inner + j, first + j);
  }
}

template <class T>
void scatter_add(const Lookup& lookup, const int64_t* places, const void* values, void* table) {
  add_values(lookup, places, static_cast<const T*>(values), static_cast<T*>(table));
}

void scatter_add_in_doubles(const Lookup& lookup, const int64_t* places, const void* values, void* table) {
  Tensor scratch = Tensor::uninitialized(DType::kFloat64, {lookup.table.length, lookup.table.inner});
  auto* totals = scratch.mutable_data<double>();
  add_values(lookup, places, static_cast<const float*>(values), totals);
  std::transform(totals, totals + scratch.size(), static_cast<float*>(table), [](double x) { return float(x); });
}

void scatter_add_by_groups(const Lookup& lookup, const int64_t* places, const void* values, void* table) {
  auto* totals = static_cast<float*>(table);
  std::fill_n(totals, lookup.table.length * lookup.table.inner, 0.0F);
  kernels::scatter_add_rows(lookup.table.inner, 1, static_cast<const float*>(values), {places, lookup.count}, totals);
}

auto choose_scatter_add(const Lookup& lookup) {
  const auto plain = dispatch(lookup.dtype, []<class T>(T) { return &scatter_add<SumType<T>>; });
  if (lookup.dtype != DType::kFloat32 || lookup.count <= 2) return plain;  // Two floats are rounded only once.
  // Finding the repeats of an index costs about as much as a second copy of so many elements of the table.
  constexpr int64_t kGroupingCost = 32;
  const int64_t totals = lookup.table.length * lookup.table.inner;
  const bool by_rows = !lookup.by_elements || lookup.table.inner == 1;
  if (by_rows && totals > kGroupingCost * lookup.count) return &scatter_add_by_groups;
  return totals > kLargeTable && lookup.table.length > lookup.count && !by_rows ? plain : &scatter_add_in_doubles;
}

template <class T, const auto& Function>
void fold_row(int64_t width, const void* __restrict row, void* __restrict target) {
  for (int64_t i = 0; i < width; ++i) {
    static_cast<T*>(target)[i] = Function(static_cast<T*>(target)[i], static_cast<const T*>(row)[i]);
  }
}

template <size_t Element>
void copy_row(int64_t width, const void* row, void* target) {
  width == 1 ? std::memcpy(target, row, Element) : std::memcpy(target, row, width * Element);
}

}  // namespace

const int64_t* Places::checked(const Operands& at) const {
  if (dtype == DType::kInt64 && are_below(at.in<int64_t>(input), size, length)) return at.in<int64_t>(input);
  thread_local kernels::Scratch<int64_t> scratch;
  int64_t* const places = scratch.reserve(size);
  dispatch(dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) std::copy_n(at.in<T>(input), size, places);
  });
  if (are_below(places, size, length)) return places;
  for (int64_t& place : std::span(places, size)) place = checked_index(place, length, wrap);
  return places;
}

Kernel gather_kernel(const Lookup& lookup) {
  return [lookup](const Operands& at) {
    const int64_t* places = lookup.places.checked(at);
    const int64_t rows = lookup.table.outer * lookup.count;
    const auto element = static_cast<int64_t>(size_of(lookup.dtype));
    kernels::for_ranges(rows, rows * (lookup.table.inner + 1), 1, [&](kernels::Range range) {
      dispatch_bytes(lookup.by_elements ? element : element * lookup.table.inner,
                     [&](auto bytes) { gather_rows(lookup, range, bytes, places, at.in<char>(0), at.out<char>()); });
    });
  };
}

Kernel scatter_add_kernel(const Lookup& lookup) {
  return [lookup, add = choose_scatter_add(lookup)](const Operands& at) {
    const int64_t* places = lookup.places.checked(at);
    const int64_t values = lookup.count * lookup.table.inner, totals = lookup.table.length * lookup.table.inner;
    const size_t element = size_of(lookup.dtype);
    kernels::for_ranges(lookup.table.outer, lookup.table.outer * (values + totals), 1, [&](kernels::Range range) {
      for (int64_t outer = range.begin; outer < range.end; ++outer) {
        add(lookup, places + (lookup.by_elements ? outer * values : 0), at.in<char>(0) + outer * values * element,
            at.out<char>() + outer * totals * element);
      }
    });
  };
}

RowFold row_fold(DType dtype, Fold fold) {
  return dispatch(dtype, [&]<class T>(T) {
    constexpr std::array<RowFold, 4> kFolds{copy_row<sizeof(T)>, fold_row<T, kLarger>, fold_row<T, kSmaller>,
                                            fold_row<SumType<T>, kWrappingAdd>};
    return kFolds[static_cast<size_t>(fold)];
  });
}

}  // namespace backflow::native
