#ifndef MINIGRAD_CORE_HALVES_H
#define MINIGRAD_CORE_HALVES_H

#include "core/any_device.h"

// The two 16-bit floats, as they lie in memory. Both round to the nearest, and ties to even. NVRTC
// gets this text too, so it uses the language alone.
namespace mg {

MINIGRAD_ANY_DEVICE inline unsigned float_bits(float x) { return __builtin_bit_cast(unsigned, x); }
MINIGRAD_ANY_DEVICE inline float bits_float(unsigned x) { return __builtin_bit_cast(float, x); }

// The upper half of a float.
struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  MINIGRAD_ANY_DEVICE explicit BFloat16(float x) {
    const unsigned wide = float_bits(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  MINIGRAD_ANY_DEVICE explicit operator float() const { return bits_float(unsigned{bits} << 16); }
};

// IEEE binary16: 5 bits of exponent with a bias of 15, and 10 of fraction.
struct Float16 {
  static constexpr unsigned kRebias = (127 - 15) << 23;
  unsigned short bits;

  Float16() = default;
  MINIGRAD_ANY_DEVICE explicit Float16(float x) {
    const unsigned wide = float_bits(x), size = wide & 0x7fffffff;
    const float magnitude = bits_float(size);
    if (magnitude < 0x1p-14f) {
      // Floats next to 0.5 are 2^-24 apart, as our subnormals are, so the sum does the rounding.
      bits = float_bits(magnitude + 0.5f) - float_bits(0.5f);
    } else if (magnitude < 65520) {
      bits = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    } else {
      bits = x != x ? 0x7e00 : 0x7c00;
    }
    bits |= wide >> 16 & 0x8000;
  }
  MINIGRAD_ANY_DEVICE explicit operator float() const {
    const unsigned size = bits & 0x7fff;
    const unsigned wide = size < 0x400 ? float_bits(size * 0x1p-24f)
                                       : (size << 13) + (size < 0x7c00 ? kRebias : 2 * kRebias);
    return bits_float(wide | unsigned(bits & 0x8000) << 16);
  }
};

}  // namespace mg

#endif
