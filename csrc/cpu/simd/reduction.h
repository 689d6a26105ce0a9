#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/isa.h"

namespace mg::cpu {

// Element j of output i is at i * output_stride + j * stride, for i < outputs and j < count.
struct ReductionTile {
  int64_t outputs, output_stride, count, stride;
};

// Combines a tile into totals[0, outputs), which are double for floats and otherwise int64_t.
using ReduceTile = void (*)(void* totals, const void* x, const ReductionTile& tile);

// By the dtype of x, or null. One of the tile's two strides must be 1, except for `count`.
struct ReductionLoops {
  ReduceTile sum[kDTypeCount], max[kDTypeCount], min[kDTypeCount];
  ReduceTile shrunk_sum[kDTypeCount];  // of the elements times kSumUnit
  ReduceTile count[kDTypeCount];       // of the elements that are not zero
};

MINIGRAD_SIMD_TABLE(ReductionLoops, reduction_loops)

}  // namespace mg::cpu
