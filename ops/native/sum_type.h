#pragma once

#include <type_traits>

namespace backflow::native {

/// Sums and products that wrap around have the same bits with and without a sign, so one loop serves both types.
template <class T>
using SumType = typename std::conditional_t<std::is_integral_v<T> && std::is_signed_v<T>, std::make_unsigned<T>,
                                            std::type_identity<T>>::type;

}  // namespace backflow::native
