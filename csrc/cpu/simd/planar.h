#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "cpu/wanted.h"

namespace mg::cpu {

// Dense planes of one size, each with a 3 x 3 filter of its own and a padding of 1.
struct Planes {
  const float* x;  // a row and two vectors before and after the planes can be read too
  float* y;
  float* weights;     // [plane][tap]; for their gradient, each is a vector of sums
  const float* bias;  // or null
  int64_t count, size, width;
  Wanted* wanted;
};

struct PlanarTable {
  void (*filter)(const Planes&);
  void (*correlate)(const Planes&);  // reads y, and adds to the weights
  // Writes every second row of planes of this width: the elements of dense rows, with zeros
  // between.
  void (*spread)(float* to, const float* from, int64_t rows, int64_t width);
};

MINIGRAD_SIMD_TABLE(PlanarTable, planar_table)

}  // namespace mg::cpu
