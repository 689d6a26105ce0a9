#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/any_device.h"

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

// Positions break ties, which makes any sort stable.
struct alignas(16) Entry {
  int64_t key, position;

  MINIGRAD_ANY_DEVICE bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

// The first i below `count` for which holds(i) is false, given that it stays false from there.
template <class Predicate>
MINIGRAD_ANY_DEVICE int64_t partition_point(int64_t count, Predicate holds) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    holds(middle) ? low = middle + 1 : count = middle;
  }
  return low;
}

}  // namespace mg
