#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// Dense rows that are each normalized by themselves. The vectors with a value per column may be
// null.
template <class T>
struct LayerRows {
  T* out;
  const T *x, *weight, *bias, *grad;
  T* sums;  // the backward pass adds the weight's gradient here, and the bias's after it
  int64_t rows, length;
  T epsilon;
  bool centred;
};

// Each writes the normalized rows or, given `grad`, the gradient of x. `out` may be x. It returns
// how many rows it did: given `unusual`, it stops at one whose variance is not ordinary, and leaves
// that.
struct LayerNormTable {
  int64_t (*f32)(const LayerRows<float>&, float* unusual);
  int64_t (*f64)(const LayerRows<double>&, double* unusual);
};

MINIGRAD_SIMD_TABLE(LayerNormTable, layer_norm_table)

}  // namespace mg::cpu
