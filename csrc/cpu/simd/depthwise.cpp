#include "cpu/simd/depthwise.h"

#include "cpu/simd/halves.h"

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

// A vector of channels slides along the row, so each input is loaded once.
template <class S, int kStride, bool kHasPairs = false>
[[gnu::flatten]] void filter_row(const PixelRow& given) {
  using V = Vec<float>;
  constexpr int N = kLanes<float>;
  const PixelRow p = given;
  const bool clamps = __builtin_bit_cast(int32_t, p.ceiling);  // which spares the vector units
  for_vectors<float>(p.last - p.first, [&](int64_t c, int64_t lanes) {
    c += p.first;
    V w[9];
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap) w[tap] = load_up_to(p.weights + tap * p.channels + c, lanes);
    const V bias = p.bias ? load_up_to(p.bias + c, lanes) : V{};
    struct Column {
      V rows[3];
    };
    const auto read = [&](int64_t column) {
      Column found = {};
#pragma GCC unroll 3
      for (int i = 0; i < 3; ++i) {
        if (!p.x[i] || column >= p.inputs) continue;
        const S* const from = static_cast<const S*>(p.x[i]) + column * p.channels + c;
        found.rows[i] = lanes == N ? load_pack<N>(from) : load_first(from, lanes);
      }
      return found;
    };
    const auto add = [&](V sum, const Column& x, int j) {
      return sum + w[j] * x.rows[0] + w[3 + j] * x.rows[1] + w[6 + j] * x.rows[2];
    };
    // The sums of this output and of the next, as far as the columns so far reach them.
    V now = bias, next = bias;
    if (kStride == 1) {
      const Column first = read(0);
      now = add(bias, first, 1), next = add(bias, first, 0);
    }
    S* to = static_cast<S*>(p.y) + c;
    for (int64_t i = 0; i < p.outputs; ++i, to += p.channels) {
      const Column right = read(kStride * i + 1);
      V sum = add(kStride == 1 ? now : add(now, read(2 * i), 1), right, 2);
      if (clamps) sum = clamped(sum, p.ceiling);
      if constexpr (kHasPairs) {
        store_rounded(to, sum, lanes);
      } else {
        lanes == N ? store_pack<N>(to, sum) : store_first(to, sum, lanes);
      }
      now = kStride == 1 ? add(next, right, 1) : add(bias, right, 0);
      next = add(bias, right, 0);
    }
  });
}

}  // namespace

const DepthwiseTable& depthwise_table() {
  static constexpr DepthwiseTable table = {
      {filter<float, kPixels>, filter<float, kWindow>, filter<float, kWeights>},
      {filter<double, kPixels>, filter<double, kWindow>, filter<double, kWeights>},
      {{filter_row<float, 1>, filter_row<float, 2>},
       {filter_row<Float16, 1>, filter_row<Float16, 2>},
       {filter_row<BFloat16, 1>, filter_row<BFloat16, 2>},
       {filter_row<BFloat16, 1, kVectorBytes == 64>, filter_row<BFloat16, 2, kVectorBytes == 64>}}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
