#include "cpu/simd/layer_norm.h"

#include "core/rescaling.h"
#include "cpu/simd/lanes.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Vectors that are summed in a row, which bounds the rounding error.
constexpr int64_t kDepth = 64;

// The means of the N vectors that terms(offset, lanes, sums) adds up along a row.
template <class T, int N>
void row_means(T (&means)[N], int64_t length, auto terms) {
  constexpr int64_t kPiece = kDepth * kLanes<T>;
  Vec<T> totals[N] = {};
  for (int64_t begin = 0; begin < length; begin += kPiece) {
    Vec<T> sums[N] = {};
    for_vectors<T>(length - begin < kPiece ? length - begin : kPiece,
                   [&](int64_t i, int64_t lanes) { terms(begin + i, lanes, sums); });
#pragma GCC unroll 3
    for (int k = 0; k < N; ++k) totals[k] += sums[k];
  }
#pragma GCC unroll 3
  for (int k = 0; k < N; ++k) {
    means[k] = combine_lanes<T>(totals[k], [](Vec<T> a, Vec<T> b) { return a + b; })[0] / length;
  }
}

template <class T, bool backward>
[[gnu::flatten]] int64_t normalize_rows(const LayerRows<T> p, T* unusual) {
  for (int64_t at = 0; at < p.rows * p.length; at += p.length) {
    // Measuring from the first element keeps the mean of a constant row exact.
    T center = p.centred ? p.x[at] : 0, offset[1] = {};
    const auto centred = [&](int64_t i, int64_t lanes) {
      return keep_first<T>(load_up_to(p.x + at + i, lanes) - center, lanes, Vec<T>{});
    };
    const auto weighted = [&](Vec<T> v, int64_t i, int64_t lanes) {
      return p.weight ? v * load_up_to(p.weight + i, lanes) : v;
    };
    if (p.centred) {
      row_means(offset, p.length,
                [&](int64_t i, int64_t lanes, Vec<T>* sums) { sums[0] += centred(i, lanes); });
    }
    center += offset[0];

    T means[backward ? 3 : 1];
    row_means(means, p.length, [&](int64_t i, int64_t lanes, Vec<T>* sums) {
      const Vec<T> d = centred(i, lanes);
      sums[0] += d * d;
      if constexpr (backward) {
        const Vec<T> g = weighted(load_up_to(p.grad + at + i, lanes), i, lanes);
        sums[1] += g, sums[2] += g * d;
      }
    });
    const T variance = means[0] + p.epsilon;
    constexpr T kMost = kMostVariance<T>;
    if (!(variance >= 1 / kMost && variance <= kMost) && unusual) [[unlikely]] {
      *unusual = variance;
      return at / p.length;
    }
    const T scale = 1 / static_cast<T>(__builtin_sqrt(variance));

    for_vectors<T>(p.length, [&](int64_t i, int64_t lanes) {
      const Vec<T> normalized = centred(i, lanes) * scale;
      if constexpr (backward) {
        const Vec<T> g = load_up_to(p.grad + at + i, lanes);
        const Vec<T> through = weighted(g, i, lanes) - (p.centred ? means[1] : 0);
        store_up_to(p.out + at + i, (through - normalized * (means[2] * scale)) * scale, lanes);
        if (!p.sums) return;
        T *of_weight = p.sums + i, *of_bias = of_weight + p.length;
        store_up_to(of_weight, load_up_to(of_weight, lanes) + g * normalized, lanes);
        store_up_to(of_bias, load_up_to(of_bias, lanes) + g, lanes);
      } else {
        const Vec<T> y = weighted(normalized, i, lanes);
        store_up_to(p.out + at + i, p.bias ? y + load_up_to(p.bias + i, lanes) : y, lanes);
      }
    });
  }
  return p.rows;
}

template <class T>
int64_t layer_norm(const LayerRows<T>& p, T* unusual) {
  return p.grad ? normalize_rows<T, true>(p, unusual) : normalize_rows<T, false>(p, unusual);
}

}  // namespace

const LayerNormTable& layer_norm_table() {
  static constexpr LayerNormTable table = {layer_norm<float>, layer_norm<double>};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
