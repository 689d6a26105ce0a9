#include "cpu/simd/random.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <emmintrin.h>
#endif

#include "cpu/simd/lanes.h"
#include "cpu/simd/math.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// A Philox block in each lane. The low half of a lane holds a word; its high half is ignored.
using Words = Vec<uint64_t>;
constexpr int kBlocks = kLanes<uint64_t>;

// Compilers do not find the widening multiplication by themselves.
Words multiply(Words words, uint32_t factor) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_mul_epu32(0xFF, __m512i(words), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
  return Words(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(factor)));
#elif defined(__SSE2__) && MINIGRAD_VECTOR_BYTES == 16
  return Words(_mm_mul_epu32(__m128i(words), _mm_set1_epi64x(factor)));
#elif defined(__aarch64__) && MINIGRAD_VECTOR_BYTES == 16
  return Words(vmull_n_u32(vmovn_u64(uint64x2_t(words)), factor));
#else
  return (words & 0xFFFFFFFF) * factor;
#endif
}

template <int... lane>
void draw(uint32_t* words, int64_t count, uint64_t seed, uint64_t tick, uint64_t block,
          std::integer_sequence<int, lane...>) {
  // Independent vectors in flight, to hide the latency of the multiplications.
  constexpr int kChains = kVectorRegisters / 8;
  for (int64_t first = 0; 4 * first < count; first += kChains * kBlocks) {
    Words w[kChains][4];
#pragma GCC unroll 4
    for (int c = 0; c < kChains; ++c) {
      w[c][0] = Words{lane...} + (block + first + c * kBlocks), w[c][1] = w[c][0] >> 32;
      w[c][2] = splat(tick), w[c][3] = splat(tick >> 32);
    }
#pragma GCC unroll 10
    for (uint64_t round = 0; round < 10; ++round) {
      const uint64_t key0 = seed + round * 0x9E3779B9, key1 = (seed >> 32) + round * 0xBB67AE85;
#pragma GCC unroll 4
      for (auto& v : w) {
        const Words a = multiply(v[0], 0xD2511F53), b = multiply(v[2], 0xCD9E8D57);
        v[0] = (b >> 32) ^ (v[1] ^ key0), v[1] = b;
        v[2] = (a >> 32) ^ (v[3] ^ key1), v[3] = a;
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < kChains; ++c) {
      const Words a = (w[c][0] & 0xFFFFFFFF) | w[c][1] << 32;
      const Words b = (w[c][2] & 0xFFFFFFFF) | w[c][3] << 32;
      const Words in_order[] = {
          __builtin_shufflevector(a, b, (lane % 2 * kBlocks + lane / 2)...),
          __builtin_shufflevector(a, b, (lane % 2 * kBlocks + (lane + kBlocks) / 2)...)};
      __builtin_memcpy(words + 4 * (first + c * kBlocks), in_order, sizeof in_order);
    }
  }
}

void draw(uint32_t* words, int64_t count, uint64_t seed, uint64_t tick, uint64_t block) {
  draw(words, count, seed, tick, block, EachLane<uint64_t>());
}

// The i-th fraction in [0, 1).
template <class T>
T fraction(const uint32_t* words, int64_t i) {
  if constexpr (sizeof(T) == 4) {
    return static_cast<int32_t>(words[i] >> 8) * 0x1p-24f;
  } else {
    return static_cast<int64_t>((uint64_t{words[2 * i + 1]} << 32 | words[2 * i]) >> 11) * 0x1p-53;
  }
}

template <class T>
void uniform(T* out, const uint32_t* words, int64_t count, double low, double range, T most) {
  for (int64_t i = 0; i < count; ++i) {
    // Fused even without the instruction, so that every processor rounds alike.
    const T value = static_cast<T>(__builtin_fma(fraction<T>(words, i), range, low));
    out[i] = value < most ? value : most;
  }
}

// Box-Muller. On [-pi, pi) the Taylor series reach the precision of T, in absolute terms.
template <class T>
void normal(T* out, const uint32_t* words, int64_t count, T mean, T deviation) {
  constexpr int kTerms = sizeof(T) == 4 ? 9 : 14;
  [&]<int... lane>(std::integer_sequence<int, lane...>) {
    constexpr int n = kLanes<T>;
    for (int64_t i = 0; i < count; i += 2 * n) {
      T fractions[2 * n];
      for (int l = 0; l < 2 * n; ++l) fractions[l] = fraction<T>(words, i + l);
      const Vec<T> first = load(fractions), second = load(fractions + n);
      const Vec<T> u = __builtin_shufflevector(first, second, (2 * lane)...);
      const Vec<T> v = __builtin_shufflevector(first, second, (2 * lane + 1)...);
      const Vec<T> radius = deviation * sqrt(-2 * log(1 - u));
      const Vec<T> angle = (v - T(0.5)) * T(6.283185307179586), square = angle * angle;
      Vec<T> cosine = splat<T>(1), sine = cosine;
      for (int k = 2 * kTerms; k > 0; k -= 2) {
        cosine = 1 - square * (T(1) / (k * (k - 1))) * cosine;
        sine = 1 - square * (T(1) / (k * (k + 1))) * sine;
      }
      const Vec<T> a = mean + radius * cosine, b = mean + radius * (angle * sine);
      store_up_to(out + i, __builtin_shufflevector(a, b, (lane % 2 * n + lane / 2)...), count - i);
      if (i + n >= count) break;
      store_up_to(out + i + n, __builtin_shufflevector(a, b, (lane % 2 * n + (lane + n) / 2)...),
                  count - i - n);
    }
  }(EachLane<T>());
}

template <class T>
void dropout(T* out, const T* x, const uint32_t* words, int64_t count, uint32_t least, T scale) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    typedef uint32_t Drawn __attribute__((vector_size(4 * kLanes<T>)));
    Drawn drawn;
    __builtin_memcpy(&drawn, words + i, sizeof drawn);
    const auto keep = __builtin_convertvector(drawn >= least, decltype(Vec<T>{} < 0));
    const Vec<T> factor = keep ? splat(scale) : Vec<T>{};
    store_up_to(out + i, load_up_to(x + i, count - i) * factor, count - i);
  }
}

}  // namespace

const RandomLoops& random_loops() {
  static constexpr RandomLoops loops = {
      draw, {uniform, normal, dropout}, {uniform, normal, dropout}};
  return loops;
}

}  // namespace mg::cpu::MINIGRAD_ISA
