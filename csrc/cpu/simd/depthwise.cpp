#include "cpu/simd/depthwise.h"

#include "cpu/simd/vec.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

enum Result { kPixels, kWindow, kWeights };

// Pixels held in registers: enough to hide the latency of a multiply-add.
constexpr int kHeld = 8;

// N pixels, whose windows start at `origins`.
template <class T, Result result, int N>
inline void filter_pixels(const Stencil<T>& s, T* const* pixels, T* const* origins) {
  for (int64_t c = 0; c < s.width; c += kLanes<T>) {
    Vec<T> held[N];
    for (int i = 0; i < N; ++i) {
      held[i] = load(result == kPixels ? s.bias + c : pixels[i] + c);
    }
    T* weights = s.weights + c;
    for (int64_t tap = 0; tap < s.taps; ++tap, weights += s.tap_stride) {
      const int64_t offset = s.offsets[tap] + c;
      const Vec<T> weight = load(weights);
      Vec<T> sums[2] = {};
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) {
        const Vec<T> under = load(origins[i] + offset);
        if (result == kPixels) held[i] += weight * under;
        if (result == kWindow) store(origins[i] + offset, under + weight * held[i]);
        if (result == kWeights) sums[i % 2] += under * held[i];
      }
      if (result == kWeights) store(weights, weight + (sums[0] + sums[1]));
    }
    for (int i = 0; i < N * (result == kPixels); ++i) store(pixels[i] + c, held[i]);
  }
}

template <class T, Result result>
void filter(const Stencil<T>& stencil) {
  const Stencil<T> s = stencil;  // a copy, which the stores cannot alias
  T *origins[kHeld], *pixels[kHeld];
  int count = 0;
  for (int64_t row = 0; row < s.rows; ++row) {
    for (int64_t column = 0; column < s.columns; ++column) {
      pixels[count] = s.pixels + row * s.pixel_row_step + column * s.pixel_step;
      origins[count++] = s.window + row * s.row_step + column * s.column_step;
      if (count < kHeld) continue;
      filter_pixels<T, result, kHeld>(s, pixels, origins);
      count = 0;
    }
  }
  for (int i = 0; i < count; ++i) filter_pixels<T, result, 1>(s, pixels + i, origins + i);
}

}  // namespace

const DepthwiseTable& depthwise_table() {
  static constexpr DepthwiseTable table = {
      {filter<float, kPixels>, filter<float, kWindow>, filter<float, kWeights>},
      {filter<double, kPixels>, filter<double, kWindow>, filter<double, kWeights>}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
