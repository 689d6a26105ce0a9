#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/any_device.h"

// Squares overflow and underflow long before the values do. So where a kernel has to, it first
// multiplies the values by a unit: a power of two, which rounds nothing.
namespace mg {

// No sum of finite elements overflows in this unit, for as many of them as can be added in a day.
inline constexpr double kSumUnit = 0x1p-50;

// The variances whose sums of squares, and of products with gradients, have room in T.
template <class T>
inline constexpr double kMostVariance = sizeof(T) == 4 ? 0x1p48 : 0x1p400;

template <class T>
MINIGRAD_ANY_DEVICE bool is_ordinary(double variance) {
  return variance >= 1 / kMostVariance<T> && variance <= kMostVariance<T>;
}

// Brings `size` to between 1 and 2, as far as a normal T can. 1 for zero, infinity and NaN.
template <class T>
MINIGRAD_ANY_DEVICE double unit_for(double size) {
  if (!(size > 0 && size <= DBL_MAX)) return 1;
  constexpr int64_t kBias = 1023, kMost = sizeof(T) == 4 ? 126 : 1022;
  const int64_t exponent = std::clamp(kBias - (std::bit_cast<int64_t>(size) >> 52), -kMost, +kMost);
  return std::bit_cast<double>((kBias + exponent) << 52);
}

// For values up to `largest` in size, whose variance with epsilon came out as `found`. A small one
// of large values means that they are equal, and then shrinking them would only lose epsilon.
template <class T>
MINIGRAD_ANY_DEVICE double unit_to_retry(double found, double largest, double epsilon) {
  const double unit = unit_for<T>(std::fmax(largest, std::sqrt(epsilon)));
  return found < 1 && unit < 1 ? 1 : unit;
}

// Batch normalization makes (x * unit - center) * inverse of x. Its spread is a standard deviation
// in training, and otherwise a variance.
template <class T>
struct Standardization {
  MINIGRAD_ANY_DEVICE Standardization(T mean, T spread, T epsilon, bool training) {
    constexpr double kFar = sizeof(T) == 4 ? 0x1p100 : 0x1p960;  // from here x - mean may overflow
    const T variance = (training ? spread * spread : spread) + epsilon;
    if (is_ordinary<T>(variance) && std::fabs(mean) <= kFar) {
      center = mean, inverse = 1 / std::sqrt(variance);
      return;
    }
    const double deviation = training ? spread : std::sqrt(double{spread});
    const double floor = std::sqrt(double{epsilon});
    unit = unit_for<T>(std::fmax(std::fmax(deviation, floor), std::fabs(mean) / kFar));
    center = mean * unit, inverse = 1 / std::hypot(deviation * unit, floor * unit);
  }

  T unit = 1, center;
  double inverse;
};

}  // namespace mg
