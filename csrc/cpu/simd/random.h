#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// The loops write and read whole vectors of words, so a buffer must hold a multiple of this.
inline constexpr int64_t kWordGroup = 128;

// Each turns words into `count` elements. random.cpp says which words an element takes.
template <class T>
struct Distributions {
  void (*uniform)(T* out, const uint32_t* words, int64_t count, double low, double range, T most);
  void (*normal)(T* out, const uint32_t* words, int64_t count, T mean, T deviation);
  void (*dropout)(T* out, const T* x, const uint32_t* words, int64_t count, uint32_t least,
                  T scale);
};

struct RandomLoops {
  // The words of philox(seed, tick, block), philox(seed, tick, block + 1) and so on: `count` of
  // them, rounded up to what the loops below read.
  void (*draw)(uint32_t* words, int64_t count, uint64_t seed, uint64_t tick, uint64_t block);
  Distributions<float> f32;
  Distributions<double> f64;
};

MINIGRAD_SIMD_TABLE(RandomLoops, random_loops)

}  // namespace mg::cpu
