#include "cpu/simd/batch_norm.h"

#include "cpu/simd/halves.h"

// With inner == 1 each lane is a channel; otherwise a vector lies within one channel. The arrays
// hold S, and the arithmetic is in T.
namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Vectors summed in T before they join the double totals, which bounds the rounding error. It is
// also how many rows a prefetcher follows at once.
constexpr int64_t kDepth = 32;

template <class T, class S>
Vec<T> read(const S* from, int64_t lanes) {
  return lanes == kLanes<T> ? load_pack<kLanes<T>>(from) : load_first(from, lanes);
}

template <class T, class S, bool kRescales, bool kHasGrad>
[[gnu::flatten]] void sum_moments(const ChannelBlock<T> b, double* first, double* second) {
  const S *const x = static_cast<const S*>(b.x), *const grad = static_cast<const S*>(b.grad);
  Vec<T> sum, products, factor = splat(T(1));
  const auto add = [&](int64_t at, int64_t lanes, Vec<T> middle) {
    const Vec<T> d = keep_first<T>(read<T>(x + at, lanes) * factor - middle, lanes, Vec<T>{});
    const Vec<T> term = kHasGrad ? read<T>(grad + at, lanes) : d;
    if (b.ahead) __builtin_prefetch(x + at + b.ahead, 0, 2);
    if (b.ahead && kHasGrad) __builtin_prefetch(grad + at + b.ahead, 0, 2);
    sum += term;
    products += term * d;
  };
  // Short planes are summed over several rows at a time, long ones in several pieces.
  const int64_t piece = b.inner < kDepth * kLanes<T> ? b.inner : kDepth * kLanes<T>;
  const int64_t depth = kDepth / ((piece + kLanes<T> - 1) / kLanes<T>);
  for (int64_t row = 0; row < b.rows; row += depth) {
    const int64_t end = row + depth < b.rows ? row + depth : b.rows;
    if (b.inner == 1) {
      for_vectors<T>(b.channels, [&](int64_t c, int64_t lanes) {
        const Vec<T> middle = load_up_to(b.center + c, lanes);
        if (kRescales) factor = load_up_to(b.unit + c, lanes);
        sum = products = Vec<T>{};
        for (int64_t r = row; r < end; ++r) add(r * b.row_stride + c, lanes, middle);
        T sums[2][kLanes<T>];
        store(sums[0], sum), store(sums[1], products);
        for (int64_t l = 0; l < lanes; ++l) first[c + l] += sums[0][l];
        for (int64_t l = 0; l < lanes; ++l) second[c + l] += sums[1][l];
      });
      continue;
    }
    for (int64_t c = 0; c < b.channels; ++c) {
      const Vec<T> middle = splat(b.center[c]);
      if (kRescales) factor = splat(b.unit[c]);
      for (int64_t begin = 0; begin < b.inner; begin += piece) {
        const int64_t count = b.inner - begin < piece ? b.inner - begin : piece;
        sum = products = Vec<T>{};
        for (int64_t r = row; r < end; ++r) {
          const int64_t at = r * b.row_stride + c * b.inner + begin;
          for_vectors<T>(count, [&](int64_t i, int64_t lanes) { add(at + i, lanes, middle); });
        }
        constexpr auto plus = [](Vec<T> a, Vec<T> b) { return a + b; };
        first[c] += combine_lanes<T>(sum, plus)[0];
        second[c] += combine_lanes<T>(products, plus)[0];
      }
    }
  }
}

template <class T, class S, bool kRescales>
void moments(const ChannelBlock<T>& b, double* first, double* second) {
  b.grad ? sum_moments<T, S, kRescales, true>(b, first, second)
         : sum_moments<T, S, kRescales, false>(b, first, second);
}

template <class T, class S, bool kRescales>
[[gnu::flatten]] void affine(const ChannelBlock<T>& block, void* result, const T* scale,
                             const T* shift, const T* grad_scale) {
  const ChannelBlock<T> b = block;  // a copy, which the stores cannot alias
  const S *const x = static_cast<const S*>(b.x), *const grad = static_cast<const S*>(b.grad);
  S* const out = static_cast<S*>(result);
  struct Coefficients {
    Vec<T> unit, center, scale, shift, grad_scale;
  };
  const auto fetch = [&](auto get) {
    return Coefficients{kRescales ? get(b.unit) : splat(T(1)), get(b.center), get(scale),
                        get(shift), grad ? get(grad_scale) : Vec<T>{}};
  };
  const auto write = [&](int64_t at, int64_t lanes, const Coefficients& k) {
    Vec<T> v = (read<T>(x + at, lanes) * k.unit - k.center) * k.scale + k.shift;
    if (b.ahead) __builtin_prefetch(out + at + b.ahead, 1, 2);
    if (grad) v += read<T>(grad + at, lanes) * k.grad_scale;
    lanes == kLanes<T> ? store_pack<kLanes<T>>(out + at, v) : store_first(out + at, v, lanes);
  };
  for (int64_t row = 0; row < b.rows; ++row) {
    const int64_t at = row * b.row_stride;
    if (b.inner == 1) {
      for_vectors<T>(b.channels, [&](int64_t c, int64_t lanes) {
        write(at + c, lanes, fetch([&](const T* values) { return load_up_to(values + c, lanes); }));
      });
      continue;
    }
    for (int64_t c = 0; c < b.channels; ++c) {
      const Coefficients k = fetch([&](const T* values) { return splat(values[c]); });
      for_vectors<T>(b.inner,
                     [&](int64_t i, int64_t lanes) { write(at + c * b.inner + i, lanes, k); });
    }
  }
}

template <class T, class S>
constexpr ChannelLoops<T> kLoops = {{moments<T, S, false>, moments<T, S, true>},
                                    {affine<T, S, false>, affine<T, S, true>}};

}  // namespace

const BatchNormTable& batch_norm_table() {
  static constexpr BatchNormTable table = {
      {kLoops<float, float>, kLoops<float, Float16>, kLoops<float, BFloat16>},
      {kLoops<double, double>}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
