// Run-time dispatch of a kernel that is a template over float and double. Highway's own takes only plain functions.
#pragma once

#include <type_traits>

// NOLINTBEGIN(bugprone-macro-parentheses): the name of a template cannot stand in parentheses.

/// Goes after the template, in the namespace of the instruction set.
#define BACKFLOW_FOR_BOTH_FLOATS(name)     \
  constexpr auto& name##_32 = name<float>; \
  constexpr auto& name##_64 = name<double>

/// In the place of HWY_EXPORT.
#define BACKFLOW_EXPORT_BOTH_FLOATS(name) \
  HWY_EXPORT(name##_32);                  \
  HWY_EXPORT(name##_64)

/// In the place of HWY_DYNAMIC_DISPATCH.
#define BACKFLOW_DISPATCH(T, name) pick_float<T>(HWY_DYNAMIC_DISPATCH(name##_32), HWY_DYNAMIC_DISPATCH(name##_64))

/// Compiles a template that a header only declares.
#define BACKFLOW_INSTANTIATE(name)            \
  template decltype(name<float>) name<float>; \
  template decltype(name<double>) name<double>

// NOLINTEND(bugprone-macro-parentheses)

namespace backflow::kernels {

template <class T, class Narrow, class Wide>
constexpr auto pick_float(Narrow narrow, Wide wide) {
  if constexpr (std::is_same_v<T, float>) {
    return narrow;
  } else {
    return wide;
  }
}

}  // namespace backflow::kernels
