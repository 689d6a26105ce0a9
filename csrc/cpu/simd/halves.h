#pragma once

#include "core/halves.h"
#include "cpu/simd/lanes.h"
#include "cpu/simd/pack.h"

// Loads that widen the 16-bit floats, and stores that round to them as core/halves.h does. They
// have the names of those for float, so a loop serves any stored type.
namespace mg::cpu::MINIGRAD_ISA {

template <class H>
concept Half = __is_same(H, BFloat16) || __is_same(H, Float16);

template <int N>
using HalfBits = Pack<uint16_t, N>;

template <Half H, int N>
[[gnu::always_inline]] inline Pack<float, N> widen(HalfBits<N> narrow) {
  using Floats = Pack<float, N>;
  using Words = Pack<int32_t, N>;
  constexpr bool kBrain = __is_same(H, BFloat16);
  Words bits;
  // GCC 12 would widen each half of a vector by itself.
  if constexpr (kVectorBytes == 64 && N == 16) {
#if defined(__AVX512BW__)
    if constexpr (!kBrain) return _mm512_maskz_cvtph_ps(0xffff, __m256i(narrow));
    bits = Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(narrow)));
#endif
#if defined(__F16C__)
  } else if constexpr (N == 8) {
    if constexpr (!kBrain) return _mm256_cvtph_ps(__m128i(narrow));
    bits = Words(_mm256_cvtepu16_epi32(__m128i(narrow)));
#endif
  } else {
    bits = __builtin_convertvector(narrow, Words);
  }
  if constexpr (kBrain) return Floats(Pack<uint32_t, N>(bits) << 16);
  constexpr int32_t kRebias = Float16::kRebias;
  const Words size = bits & 0x7fff, normal = (size << 13) + kRebias + ((size >= 0x7c00) & kRebias);
  const Words small = Words(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return Floats(Pack<uint32_t, N>(size < 0x400 ? small : normal) | Pack<uint32_t, N>(bits ^ size)
                                                                       << 16);
}

template <Half H, int N>
[[gnu::always_inline]] inline HalfBits<N> narrow(Pack<float, N> x) {
  using Words = Pack<uint32_t, N>;
  const Words wide = Words(x);
  Words bits;
  if constexpr (__is_same(H, BFloat16)) {
    bits = x != x ? Words{} + 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#if defined(__AVX512BW__)
  } else if constexpr (N == 16) {
    return HalfBits<N>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__F16C__)
  } else if constexpr (N == 8) {
    return HalfBits<N>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
  } else {
    const Words size = wide & 0x7fffffff;
    const auto magnitude = Pack<float, N>(size);
    const Words small = Words(magnitude + 0.5f) - 0x3f000000;
    const Words normal = (size - Float16::kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const Words large = x != x ? Words{} + 0x7e00 : Words{} + 0x7c00;
    bits = magnitude < 0x1p-14f ? small : magnitude < 65520 ? normal : large;
    bits |= wide >> 16 & 0x8000;
  }
#if defined(__AVX2__)
  if constexpr (N == 8) {
    const __m256i words = __m256i(bits);
    return HalfBits<N>(
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
#endif
  return __builtin_convertvector(bits, HalfBits<N>);
}

// A whole vector of bfloat16, as its even and its odd elements. That takes no shuffle, and both
// are rounded together.
struct Alternating {
  using Words = Pack<uint32_t, kLanes<float>>;
  using Halves = Pack<int16_t, 2 * kLanes<float>>;

  Vec<float> even, odd;

  static Alternating load(const BFloat16* from) {
    const Words both = Words(load_pack<2 * kLanes<float>>(&from->bits));
    return {Vec<float>(both << 16), Vec<float>(both & 0xffff0000)};
  }

  // The upper half of a NaN must be one too, as it is after arithmetic and after widening.
  void store(BFloat16* to) const {
    constexpr auto merge = [](Words a, Words b) {
      return shuffle<2 * kLanes<float>>(Halves(a), Halves(b),
                                        [](int i) { return i + i % 2 * 2 * kLanes<float>; });
    };
    const Halves upper = merge(Words(even) >> 16, Words(odd));
    const Halves lower = merge(Words(even), Words(odd) << 16);
    const Halves rounded = upper - (((lower | (upper & 1)) ^ INT16_MIN) > 0);
    const Halves bits = (upper & 0x7fff) > 0x7f80 ? Halves{} + 0x7fc0 : rounded;
    __builtin_memcpy(&to->bits, &bits, sizeof bits);
  }
};

template <int N, int Step = 1, Half H>
inline Pack<float, N> load_pack(const H* from) {
  return widen<H, N>(load_pack<N, Step>(&from->bits));
}

template <int N, int Step = 1, Half H>
inline void store_pack(H* to, Pack<float, N> v) {
  store_pack<N, Step>(&to->bits, narrow<H, N>(v));
}

template <Half H>
inline Vec<float> load_first(const H* from, int64_t count) {
  HalfBits<kLanes<float>> bits = {};
#if defined(__AVX512BW__)
  bits = HalfBits<16>(_mm256_maskz_loadu_epi16(_bzhi_u32(0xffff, count), from));
#else
  for (int i = 0; i < kLanes<float> && i < count; ++i) bits[i] = from[i].bits;
#endif
  return widen<H, kLanes<float>>(bits);
}

template <Half H>
inline void store_first(H* to, Vec<float> v, int64_t count) {
  const HalfBits<kLanes<float>> bits = narrow<H, kLanes<float>>(v);
#if defined(__AVX512BW__)
  _mm256_mask_storeu_epi16(to, _bzhi_u32(0xffff, count), __m256i(bits));
#else
  for (int i = 0; i < kLanes<float> && i < count; ++i) to[i].bits = bits[i];
#endif
}

// Only with has_pair_products(). Like those, it takes a subnormal number for zero.
inline void store_rounded([[maybe_unused]] void* to, [[maybe_unused]] Vec<float> v,
                          [[maybe_unused]] int64_t count) {
#if defined(__AVX512BF16__)
  const auto bits = __m256i(_mm512_cvtneps_pbh(v));
  count == 16 ? _mm256_storeu_si256(static_cast<__m256i*>(to), bits)
              : _mm256_mask_storeu_epi16(to, _bzhi_u32(0xffff, count), bits);
#endif
}

inline void store_rounded([[maybe_unused]] void* to, [[maybe_unused]] Vec<float> first,
                          [[maybe_unused]] Vec<float> second, [[maybe_unused]] int64_t count) {
#if defined(__AVX512BF16__)
  _mm512_mask_storeu_epi16(to, _bzhi_u32(-1, count), __m512i(_mm512_cvtne2ps_pbh(second, first)));
#endif
}

}  // namespace mg::cpu::MINIGRAD_ISA
