#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// Element j of output i is at i * output_stride + j * stride, for i < outputs and j < count.
struct ReductionTile {
  int64_t outputs, output_stride, count, stride;
};

// Combines a tile into totals[0, outputs), which are double for floats and otherwise int64_t.
using ReduceTile = void (*)(void* totals, const void* x, const ReductionTile& tile);

// Float32, float64, then int64. One of the tile's two strides must be 1.
struct ReductionLoops {
  ReduceTile sum[3], max[2], min[2];
};

MINIGRAD_SIMD_TABLE(ReductionLoops, reduction_loops)

}  // namespace mg::cpu
