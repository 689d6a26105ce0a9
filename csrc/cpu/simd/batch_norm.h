#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// A piece of dense [rows, channels, inner] arrays, whose rows lie `row_stride` apart. The vectors
// with a value per channel start at the piece's first channel. Below, d is x * unit - center.
template <class T>
struct ChannelBlock {
  int64_t rows, row_stride, channels, inner;
  const void *x, *grad;  // the latter may be null
  const T *unit, *center;
  int64_t ahead;  // how far on the next block lies, which is fetched meanwhile; or 0
};

// For arrays of one dtype, which T computes for. Of two loops, the first takes each unit to be 1.
template <class T>
struct ChannelLoops {
  // Adds grad to `first` and grad * d to `second`; without `grad`, d and d * d.
  void (*moments[2])(const ChannelBlock<T>&, double* first, double* second);
  // out = d * scale + shift + grad * grad_scale. `out` may be x or grad.
  void (*affine[2])(const ChannelBlock<T>&, void* out, const T* scale, const T* shift,
                    const T* grad_scale);
};

struct BatchNormTable {
  ChannelLoops<float> f32[3];  // for float32, float16 and bfloat16
  ChannelLoops<double> f64[1];
};

MINIGRAD_SIMD_TABLE(BatchNormTable, batch_norm_table)

}  // namespace mg::cpu
