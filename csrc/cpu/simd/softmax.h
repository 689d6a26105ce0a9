#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// Element j of line i is at i * stride + j * step.
struct Lines {
  void* data;
  int64_t stride, step;
};

// Normalizes `count` lines of x. Only backward loops read `grad`; their x is the forward result.
using SoftmaxLoop = void (*)(const Lines& out, const Lines& x, const Lines& grad, int64_t count,
                             int64_t length);

// Float32, then float64.
struct SoftmaxLoops {
  SoftmaxLoop softmax[2], log_softmax[2], softmax_backward[2], log_softmax_backward[2];
};

MINIGRAD_SIMD_TABLE(SoftmaxLoops, softmax_loops)

}  // namespace mg::cpu
