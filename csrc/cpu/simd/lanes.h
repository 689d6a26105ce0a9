#pragma once

#include <utility>

#include "cpu/simd/vec.h"

// Operations that move values between the lanes of vectors.
namespace mg::cpu::MINIGRAD_ISA {

template <class T>
using EachLane = std::make_integer_sequence<int, kLanes<T>>;

// How many of `remaining` elements the next vector holds.
template <class T>
inline int64_t lanes_for(int64_t remaining) {
  return remaining < kLanes<T> ? remaining : kLanes<T>;
}

// Calls body(offset, lanes) for the vectors of [0, count), with a constant for the whole ones.
template <class T>
void for_vectors(int64_t count, auto body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, kLanes<T>);
  if (i < count) body(i, count & (kLanes<T> - 1));
}

// ReLU, or ReLU6. A NaN stays.
inline Vec<float> clamped(Vec<float> x, float ceiling) {
  // With a zero that it can see, GCC would compare and mask in place of one maximum.
  const Vec<float> zero = splat(ceiling < 0 ? ceiling : 0), most = splat(ceiling),
                   positive = zero > x ? zero : x;
  return most < positive ? most : positive;
}

template <Plain T>
inline Vec<T> load_up_to(const T* from, int64_t count) {
  return count >= kLanes<T> ? load(from) : load_first(from, count);
}

template <Plain T>
inline void store_up_to(T* to, Vec<T> v, int64_t count) {
  count >= kLanes<T> ? store(to, v) : store_first(to, v, count);
}

// The first `count` lanes of `v`, and `fill` in the others.
template <class T>
inline Vec<T> keep_first(Vec<T> v, int64_t count, Vec<T> fill) {
  if (count >= kLanes<T>) return v;
  constexpr auto index = []<int... i>(std::integer_sequence<int, i...>) { return Vec<T>{i...}; };
  return index(EachLane<T>()) < static_cast<T>(count) ? v : fill;
}

// Combines all lanes pairwise, and leaves the result in every lane.
template <class T, int distance = kLanes<T> / 2, class Combine>
inline Vec<T> combine_lanes(Vec<T> v, Combine combine) {
  v = [&]<int... i>(std::integer_sequence<int, i...>) {
    return combine(v, __builtin_shufflevector(v, v, (i ^ distance)...));
  }(EachLane<T>());
  if constexpr (distance > 1) v = combine_lanes<T, distance / 2>(v, combine);
  return v;
}

// Transposes a square of kLanes vectors, by exchanging ever smaller blocks across the diagonal.
template <class T, int block = kLanes<T> / 2>
[[gnu::always_inline]] inline void transpose_square(Vec<T>* rows) {
  constexpr auto exchange = []<int... i>(Vec<T>& a, Vec<T>& b, std::integer_sequence<int, i...>) {
    const Vec<T> upper = __builtin_shufflevector(a, b, (i & block ? kLanes<T> + i - block : i)...);
    b = __builtin_shufflevector(a, b, (i & block ? kLanes<T> + i : i + block)...);
    a = upper;
  };
#pragma GCC unroll 16
  for (int r = 0; r < kLanes<T>; ++r) {
    if (!(r & block)) exchange(rows[r], rows[r + block], EachLane<T>());
  }
  if constexpr (block > 1) transpose_square<T, block / 2>(rows);
}

}  // namespace mg::cpu::MINIGRAD_ISA
