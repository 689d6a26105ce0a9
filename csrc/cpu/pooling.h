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

struct PoolingTable {
  void (*f32)(const MaxPool<float>&);
  void (*f64)(const MaxPool<double>&);
};

MINIGRAD_SIMD_TABLE(PoolingTable, pooling_table)

}  // namespace mg::cpu
