#pragma once

#include "cpu/simd/lanes.h"
#include "cpu/simd/reduction.h"

// The loops that reductions and statistics share. Each combines one term for each element.
namespace mg::cpu::MINIGRAD_ISA {

// Vectors combined in the type of the terms before their result joins the totals. These bound the
// rounding error of a float32 sum; kColumnDepth is also what a prefetcher follows at once.
inline constexpr int64_t kRowDepth = 128;
inline constexpr int64_t kColumnDepth = 32;

struct Sum {
  static constexpr double kIdentity = 0;
  auto operator()(auto a, auto b) const { return a + b; }
};

struct Max {
  static constexpr double kIdentity = -__builtin_inf();
  auto operator()(auto a, auto b) const { return b == b ? (b > a ? b : a) : b; }
};

struct Min {
  static constexpr double kIdentity = __builtin_inf();
  auto operator()(auto a, auto b) const { return b == b ? (b < a ? b : a) : b; }
};

// Combines the terms of `count` vectors that lie `step` apart, in four chains to hide the latency.
template <class Op, class Lane, class T>
Vec<Lane> combine_vectors(const auto& terms, const T* x, int64_t count, int64_t step,
                          int64_t lanes) {
  constexpr Op op;
  Vec<Lane> a = splat<Lane>(Op::kIdentity), b = a, c = a, d = a;
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) {
    a = op(a, terms(x + j * step, lanes));
    b = op(b, terms(x + (j + 1) * step, lanes));
    c = op(c, terms(x + (j + 2) * step, lanes));
    d = op(d, terms(x + (j + 3) * step, lanes));
  }
  if (j > 0) a = op(op(a, b), op(c, d));
  for (; j < count; ++j) a = op(a, terms(x + j * step, lanes));
  return a;
}

template <class Op, class Lane, class Total, class T>
[[gnu::flatten, gnu::noinline]] void reduce_rows(Total* totals, const T* x, ReductionTile tile,
                                                 auto terms_for) {
  constexpr Op op;
  constexpr int64_t N = kLanes<Lane>, kBlock = kRowDepth * N;
  for (int64_t i = 0; i < tile.outputs; ++i) {
    const auto terms = terms_for([&](const double* each) { return splat(each[i]); });
    for (int64_t j = 0; j < tile.count; j += kBlock) {
      const T* block = x + i * tile.output_stride + j;
      const int64_t count = tile.count - j < kBlock ? tile.count - j : kBlock;
      Vec<Lane> v = combine_vectors<Op, Lane>(terms, block, count / N, N, N);
      if (const int64_t rest = count % N) {
        const Vec<Lane> last = terms(block + count - rest, rest);
        v = op(v, keep_first<Lane>(last, rest, splat<Lane>(Op::kIdentity)));
      }
      totals[i] = op(totals[i], Total{combine_lanes<Lane>(v, op)[0]});
    }
  }
}

template <class Op, class Lane, class Total, class T>
[[gnu::flatten, gnu::noinline]] void reduce_columns(Total* totals, const T* x, ReductionTile tile,
                                                    auto terms_for) {
  constexpr int64_t N = kLanes<Lane>;
  for (int64_t j = 0; j < tile.count; j += kColumnDepth) {
    const int64_t count = tile.count - j < kColumnDepth ? tile.count - j : kColumnDepth;
    const auto add = [&](int64_t i, int64_t lanes) {
      const auto terms = terms_for([&](const double* each) { return load_up_to(each + i, lanes); });
      const T* const top = x + j * tile.stride + i;
      Lane block[N];
      store(block, combine_vectors<Op, Lane>(terms, top, count, tile.stride, lanes));
#pragma GCC unroll 1  // so that it is vectorized instead
      for (int64_t l = 0; l < lanes; ++l) totals[i + l] = Op()(totals[i + l], Total{block[l]});
    };
    int64_t i = 0;
    for (; i + N <= tile.outputs; i += N) add(i, N);
    if (i < tile.outputs) add(i, tile.outputs % N);
  }
}

// terms_for(fetch) gives a function from (elements, how many) to a Vec<Lane> of their terms. Of an
// array with a double for each output, fetch() makes the vector that belongs to those terms.
template <class Op, class Lane, class Total, class T>
void reduce_tile(Total* totals, const T* x, const ReductionTile& tile, auto terms_for) {
  tile.stride == 1 ? reduce_rows<Op, Lane>(totals, x, tile, terms_for)
                   : reduce_columns<Op, Lane>(totals, x, tile, terms_for);
}

}  // namespace mg::cpu::MINIGRAD_ISA
