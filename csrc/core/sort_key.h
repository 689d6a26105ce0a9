#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace mg {

// An integer that orders as the value does, so that one sort serves all dtypes. The two zeros are
// equal, and NaN is largest. The low bytes stay 0 for a float32, so a radix sort skips them.
template <class T>
constexpr int64_t sort_key(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    const int64_t bits = std::bit_cast<int64_t>(static_cast<double>(value)), sign = bits >> 63;
    return value != value ? int64_t{0x7FF8} << 48 : ((bits & INT64_MAX) ^ sign) - sign;
  } else {
    return value;
  }
}

}  // namespace mg
