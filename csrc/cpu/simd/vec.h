#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// The vector type that every hot loop is written over. Arithmetic, comparisons, `mask ? a : b` and
// subscripts come from the compiler's vector extensions; `a * b + c` becomes a fused multiply-add
// where the instruction set has one.
namespace mg::cpu::MINIGRAD_ISA {

inline constexpr int kVectorBytes = MINIGRAD_VECTOR_BYTES;
#if defined(__aarch64__)
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

// Any element but the 16-bit floats, which have loads and stores of their own in halves.h.
template <class T>
concept Plain = !__is_class(T);

template <Plain T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Vec = typename VectorOf<T>::type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
inline Vec<T> splat(T value) {
  return value - Vec<T>{};  // unlike an addition, this keeps the sign of -0.0
}

template <Plain T>
inline Vec<T> load(const T* from) {
  Vec<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <Plain T>
inline void store(T* to, Vec<T> v) {
  __builtin_memcpy(to, &v, sizeof v);
}

#if defined(__AVX2__) && !defined(__AVX512BW__)
// AVX2 masks whole words of 4 bytes.
inline __m256i first_bytes(int bytes) {
  return reinterpret_cast<__m256i>(Vec<int>{0, 4, 8, 12, 16, 20, 24, 28} < bytes);
}
#endif

// The first `count` lanes, 0 <= count <= kLanes; the others are zero, and their memory is not read.
template <Plain T>
inline Vec<T> load_first(const T* from, int64_t count) {
#if defined(__AVX512BW__)
  const __mmask64 bytes = _bzhi_u64(~uint64_t{0}, count * sizeof(T));
  return reinterpret_cast<Vec<T>>(_mm512_maskz_loadu_epi8(bytes, from));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    return reinterpret_cast<Vec<T>>(
        _mm256_maskload_ps(reinterpret_cast<const float*>(from), first_bytes(count * sizeof(T))));
  }
#endif
  Vec<T> v{};
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) v[i] = from[i];
  }
  return v;
#endif
}

template <Plain T>
inline void store_first(T* to, Vec<T> v, int64_t count) {
#if defined(__AVX512BW__)
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~uint64_t{0}, count * sizeof(T)),
                          reinterpret_cast<__m512i>(v));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    return _mm256_maskstore_ps(reinterpret_cast<float*>(to), first_bytes(count * sizeof(T)),
                               reinterpret_cast<__m256>(v));
  }
#endif
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) to[i] = v[i];
  }
#endif
}

// The same value, which the compiler will not fuse with a later addition.
template <class V>
inline V unfused(V v) {
#if defined(__aarch64__) && MINIGRAD_VECTOR_BYTES == 16
  asm("" : "+w"(v));
#elif defined(__FMA__)
  asm("" : "+x"(v));
#endif
  return v;
}

template <class T>
T by_value(T);

// The element type of a vector type.
template <class V>
using LaneOf = decltype(by_value(V{}[0]));

// Whether a comparison of two Vecs holds in any lane.
template <class Mask>
inline bool any(Mask mask) {
  const auto words = reinterpret_cast<Vec<long long>>(mask);
#if defined(__AVX512BW__)
  return _mm512_test_epi64_mask(words, words) != 0;
#elif defined(__AVX2__) && MINIGRAD_VECTOR_BYTES == 32
  return !_mm256_testz_si256(words, words);
#else
  long long all = 0;
  for (int i = 0; i < kLanes<long long>; ++i) all |= words[i];
  return all != 0;
#endif
}

}  // namespace mg::cpu::MINIGRAD_ISA
