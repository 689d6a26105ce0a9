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

// For one dense line, whose log-probabilities are x - norms[0] - norms[1]. If the former is
// infinite, the scores that are so share all the probability.
template <class T>
struct EntropyLoops {
  // It fetches the line at `next` meanwhile.
  void (*measure)(const T* x, int64_t length, T* norms, const void* next);
  // Gives -probability * scale. `out` may be x.
  void (*spread)(T* out, const T* x, int64_t length, const T* norms, T scale, const void* next);
};

// Float32, then float64.
struct SoftmaxLoops {
  SoftmaxLoop softmax[2], log_softmax[2], softmax_backward[2], log_softmax_backward[2];
  EntropyLoops<float> f32;
  EntropyLoops<double> f64;
};

MINIGRAD_SIMD_TABLE(SoftmaxLoops, softmax_loops)

}  // namespace mg::cpu
