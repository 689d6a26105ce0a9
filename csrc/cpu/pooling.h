#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

struct PoolAxis {
  int64_t input, output, kernel, stride, padding, dilation;
  int64_t input_stride, output_stride;  // in memory
};

// Max pooling of some channels of one image. The indices are laid out like the values. A window
// that lies wholly in the padding gives -inf and the index -1.
template <class T>
struct MaxPool {
  const T* x;
  T* values;
  int32_t* indices;
  int64_t channels, input_channel_stride, output_channel_stride;
  PoolAxis height, width;
};

// The gradient of pooling dense planes in 2 x 2 windows that cover them side by side.
template <class T>
struct Unpooling {
  T* dx;
  const T* grad;
  const int32_t* indices;
  int64_t planes, rows, columns;  // of the gradient
};

// The inputs that one output is a weighted sum of. Any beyond the fourth share its weight.
template <class T>
struct Neighbours {
  int64_t first, count;
  T weights[4];
};

// Takes a dense [lines, inputs, inner] array to [lines, outputs, inner], or a gradient back.
template <class T>
struct Resampling {
  T* to;
  const T* from;
  const Neighbours<T>* neighbours;  // of each output
  const T* weights;                 // if not null, those of all neighbours, which then count
  int64_t lines, inputs, outputs, inner;
  bool backward;  // then it leaves alone the inputs that no output has
};

template <class T>
struct PoolingLoops {
  void (*max_pool)(const MaxPool<T>&);
  void (*unpool)(const Unpooling<T>&);
  void (*resample)(const Resampling<T>&);
};

// One output row of maxima without their positions, on dense channels-last images.
struct RowMaxima {
  const void* x;  // the image
  void* y;
  int64_t channels, row;
  PoolAxis height, width;
};

struct PoolingTable {
  PoolingLoops<float> f32;
  PoolingLoops<double> f64;
  void (*row_maxima[3])(const RowMaxima&);  // for float32, float16 and bfloat16
};

MINIGRAD_SIMD_TABLE(PoolingTable, pooling_table)

}  // namespace mg::cpu
