#pragma once

#include "cpu/product.h"
#include "cpu/simd/pack.h"

// What the loops of all matrix products share.
namespace mg::cpu::MINIGRAD_ISA {

// Register tiles: 24 accumulators out of 32 registers, or 12 out of 16.
inline constexpr int kOuterVectors = kVectorRegisters / 8;

template <bool kPairs, class V>
[[gnu::always_inline]] inline V multiply_add(V sum, V a, V b) {
#if defined(__AVX512BF16__)
  if constexpr (kPairs) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return sum + a * b;
}

// Calls body.operator()<R>(row) on strips of R <= kMost rows. Short strips are slow, so the last
// ones share what is left evenly.
template <int kMost, class Body>
inline void for_each_strip(int64_t rows, const Body& body) {
  int64_t row = 0;
  const auto strips = [&]<int R>() {
    // Strips of R while the rest cannot be covered by as many strips of R - 1.
    int64_t left = (rows - row + R - 1) / R;
    for (; rows - row > left * (R - 1); row += R, --left) body.template operator()<R>(row);
  };
  [&]<int... I>(std::integer_sequence<int, I...>) {
    ((row < rows ? strips.template operator()<kMost - I>() : void()), ...);
  }(std::make_integer_sequence<int, kMost>{});
}

}  // namespace mg::cpu::MINIGRAD_ISA
