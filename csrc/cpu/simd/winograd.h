#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// Squares of values, each of which is a run of channels.
struct Squares {
  float* data;
  int64_t next, row, column;  // strides
};

// Applies a matrix to the rows and the columns of each of `count` squares.
struct Transform {
  Squares from, to;
  int64_t count;
  int64_t width;                // channels, a whole number of vectors
  const float* bias = nullptr;  // for each channel, in `to_pixels`
  float ceiling = 0;            // unless it is 0, that clamps from 0 to this
};

// Winograd's F(4 x 4, 3 x 3). A filter, a window and a tile of output each become 6 x 6 values, one
// for each pair of points. There the three passes are products, point by point.
struct WinogradTable {
  void (*from_windows)(const Transform&);  // 6 x 6
  void (*from_pixels)(const Transform&);   // 4 x 4
  void (*from_filters)(const Transform&);  // 3 x 3
  // These tell whether all their results are finite.
  bool (*to_pixels)(const Transform&);
  bool (*to_filters)(const Transform&);
};

MINIGRAD_SIMD_TABLE(WinogradTable, winograd_table)

}  // namespace mg::cpu
