#pragma once

#include <utility>

#include "cpu/simd/vec.h"

// Vectors of any power-of-two length up to the native one, for the short rows of small images and
// for loops that also handle a wider type, and the shuffles between them.
namespace mg::cpu::MINIGRAD_ISA {

template <Plain T, int N>
struct PackOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N>
using Pack = typename PackOf<T, N>::type;

// Lanes in 16 bytes. Shuffles within such groups are one instruction on every instruction set.
template <class T>
inline constexpr int kGroup = 16 / sizeof(T);

// N lanes, of which lane i is lane source(i) of `a` followed by `b`.
template <int N, class V, class Source>
inline auto shuffle(V a, V b, Source) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(a, b, Source{}(I)...);
  }(std::make_integer_sequence<int, N>{});
}

template <class T, int N>
inline Pack<T, N> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Pack<T, N>{I...};
  }(std::make_integer_sequence<int, N>{});
}

// from[0], from[Step], ... for Step 1 or 2. Nothing past the last of them is read.
template <int N, int Step = 1, Plain T>
inline Pack<T, N> load_pack(const T* from) {
  if constexpr (Step == 2 && N > 1) {
    return shuffle<N>(load_pack<N>(from), load_pack<N>(from + N - 1),
                      [](int i) { return 2 * i + (2 * i >= N); });
  } else {
    Pack<T, N> v;
    __builtin_memcpy(&v, from, sizeof v);
    return v;
  }
}

// With Step 2, the elements in between are read and written back.
template <int N, int Step = 1, Plain T>
inline void store_pack(T* to, Pack<T, N> v) {
  if constexpr (Step == 2 && N > 1) {
    const Pack<T, N> low = load_pack<N>(to), high = load_pack<N>(to + N - 1);
    store_pack<N>(to, shuffle<N>(v, low, [](int i) { return i % 2 ? N + i : i / 2; }));
    store_pack<N>(to + N - 1,
                  shuffle<N>(v, high, [](int i) { return i % 2 ? (N + i) / 2 : N + i; }));
  } else {
    __builtin_memcpy(to, &v, sizeof v);
  }
}

// Calls body.operator()<N>() with the longest pack that `count` elements fill, or with 1.
template <class T, int N = kLanes<T>, class Body>
inline void with_longest_pack(int64_t count, const Body& body) {
  if constexpr (N > 1) {
    if (count < N) return with_longest_pack<T, N / 2>(count, body);
  }
  body.template operator()<N>();
}

}  // namespace mg::cpu::MINIGRAD_ISA
