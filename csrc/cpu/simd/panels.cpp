#include "cpu/simd/panels.h"

#include "cpu/simd/halves.h"
#include "cpu/simd/strips.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

using V = Vec<float>;
constexpr int N = kLanes<float>;

// R rows by W vectors of C. Each step fetches `pace` bytes from `ahead` on. Spread out so, the
// requests never fill the queue of misses, which would stall the arithmetic.
template <bool kPairs, int R, int W>
[[gnu::noinline]] void tile(const PanelProduct& __restrict p, int64_t row, const char* ahead,
                            int64_t pace) {
  V sum[R][W] = {};
  const auto each = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < R * W; ++i) body(i / W, i % W);
  };
  char* const c = p.c + row * p.c_stride;
  const int64_t c_stride = p.c_stride, b_stride = p.b_stride, bytes = p.length * 4;
  if (!p.is_cached && p.c != reinterpret_cast<const char*>(p.addend))
    each([&](int r, int v) {
      __builtin_prefetch(c + r * c_stride + (v * kVectorBytes >> p.rounds));
    });

  const char* a[R];
  for (int r = 0; r < R; ++r)
    a[r] = p.a + (p.a_offsets ? p.a_offsets[row + r] : (row + r) * p.a_stride);
  const float* b = p.b;
  const auto step = [&](int64_t at) __attribute__((always_inline)) {
    V right[W];
#pragma GCC unroll 8
    for (int v = 0; v < W; ++v) right[v] = load(b + v * N);
#pragma GCC unroll 12
    for (int r = 0; r < R; ++r) {
      float left;
      __builtin_memcpy(&left, a[r] + at, 4);
#pragma GCC unroll 8
      for (int v = 0; v < W; ++v)
        sum[r][v] = multiply_add<kPairs>(sum[r][v], splat(left), right[v]);
    }
    b += b_stride;
  };
  for (int64_t run = 0; run < p.runs; ++run) {
    int64_t at = p.run_offsets ? p.run_offsets[run] : 0;
    const int64_t end = at + bytes;
    if (pace == 0) {
      for (; at != end; at += 4) step(at);
    } else {
      for (; at != end; at += 4, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        if (W * kVectorBytes > 64) __builtin_prefetch(ahead + 64, 0, 2);
        step(at);
      }
    }
  }

  const int64_t rest = p.columns - (W - 1) * N;
  const bool is_whole = N < 16 && rest == N;  // AVX-512 masks for free
  if (const float* const addend = p.addend ? p.addend + row * p.addend_stride : nullptr) {
    const int64_t stride = p.addend_stride;
    each([&](int r, int v) {
      const float* const from = addend + r * stride + v * N;
      sum[r][v] += v < W - 1 || is_whole ? load(from) : load_first(from, rest);
    });
  }
  if (const float ceiling = p.ceiling)
    each([&](int r, int v) { sum[r][v] = clamped(sum[r][v], ceiling); });
  if (kPairs && p.rounds) {
    return each([&](int r, int v) {
      char* const to = c + r * c_stride + 2 * N * v;
      if (v % 2) return;
      if (v == W - 1) return store_rounded(to, sum[r][v], rest);
      store_rounded(to, sum[r][v], sum[r][(v + 1) % W], N + (v < W - 2 ? N : rest));
    });
  }
  each([&](int r, int v) {
    float* const to = reinterpret_cast<float*>(c + r * c_stride) + v * N;
    v < W - 1 || is_whole ? store(to, sum[r][v]) : store_first(to, sum[r][v], rest);
  });
}

template <bool kPairs, int W = kOuterVectors>
void multiply(const PanelProduct& p) {
  if (W > 1 && p.columns <= (W - 1) * N) return multiply<kPairs, W - (W > 1)>(p);
  // A single strip reads the weights as fast as they come, and the processor sees that pattern.
  const int64_t strips = (p.rows + kOuterRows - 1) / kOuterRows, depth = p.runs * p.length;
  const bool fetches = strips > 1 && p.ahead_count > 0;
  const int64_t pace = fetches ? (4 * p.ahead_count - 1) / (strips * depth) + 1 : 0;
  const char* ahead = reinterpret_cast<const char*>(p.ahead);
  // One vector of columns needs more rows to hide the latency of its sums.
  constexpr int kTall = 10;
  int64_t done = 0;
  if constexpr (W == 1) {
    for (; !fetches && p.rows - done >= kTall + kOuterRows; done += kTall)
      tile<kPairs, kTall, 1>(p, done, nullptr, 0);
  }
  for_each_strip<kOuterRows>(p.rows - done, [&]<int R>(int64_t row) {
    tile<kPairs, R, W>(p, done + row, ahead, pace);
    ahead += pace * depth;
  });
}

}  // namespace

const PanelTable& panel_table() {
  static constexpr PanelTable table = {{multiply<false>, multiply<kVectorBytes == 64>}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
