#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// A tile of a depthwise convolution. Each pixel and each tap is `width` channels in a row, which
// are a whole number of vectors.
template <class T>
struct Stencil {
  T* window;  // the input under the tile, with its padding
  T* pixels;  // the output
  T* weights;
  const T* bias;
  const int64_t* offsets;  // of each tap in the window
  int64_t taps, tap_stride, width;
  int64_t row_step, column_step;  // through the window
  int64_t rows = 0, columns = 0;
  int64_t pixel_row_step = 0, pixel_step = 0;
};

// One output row of a 3 x 3 filter with a padding of 1, on dense channels-last images.
struct PixelRow {
  const void* x[3] = {};  // the rows under it, or null outside the image
  void* y = nullptr;
  const float *weights, *bias;  // the former as [tap][channel]; the latter may be null
  float ceiling;                // unless it is 0, the output is clamped from 0 to this
  int64_t channels, inputs, outputs;
  int64_t first = 0, last = channels;  // the channels to do
};

// The forward pass writes the pixels; the others add to the window, and to the weights.
struct DepthwiseTable {
  void (*f32[3])(const Stencil<float>&);
  void (*f64[3])(const Stencil<double>&);
  // For float32, float16, bfloat16, and that with has_pair_products(); by the stride.
  void (*rows[4][2])(const PixelRow&);
};

MINIGRAD_SIMD_TABLE(DepthwiseTable, depthwise_table)

}  // namespace mg::cpu
