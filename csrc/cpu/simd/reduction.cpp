#include "cpu/simd/reduction.h"

#include "cpu/simd/lanes.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Vectors combined in the element type before their result joins the double totals. These bound
// the rounding error of a float32 sum; kColumnDepth is also what a prefetcher follows at once.
constexpr int64_t kRowDepth = 128;
constexpr int64_t kColumnDepth = 32;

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

// Combines `count` vectors that lie `step` apart, in four chains to hide the latency.
template <class Op, class T>
[[gnu::always_inline]] inline Vec<T> combine_vectors(const T* x, int64_t count, int64_t step,
                                                     int64_t lanes) {
  constexpr Op op;
  Vec<T> a = splat<T>(Op::kIdentity), b = a, c = a, d = a;
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) {
    a = op(a, load_up_to(x + j * step, lanes));
    b = op(b, load_up_to(x + (j + 1) * step, lanes));
    c = op(c, load_up_to(x + (j + 2) * step, lanes));
    d = op(d, load_up_to(x + (j + 3) * step, lanes));
  }
  if (j > 0) a = op(op(a, b), op(c, d));
  for (; j < count; ++j) a = op(a, load_up_to(x + j * step, lanes));
  return a;
}

template <class Op, class T, class Total>
void reduce_rows(Total* totals, const T* x, ReductionTile tile) {
  constexpr Op op;
  constexpr int64_t kBlock = kRowDepth * kLanes<T>;
  for (int64_t i = 0; i < tile.outputs; ++i) {
    for (int64_t j = 0; j < tile.count; j += kBlock) {
      const T* block = x + i * tile.output_stride + j;
      const int64_t count = tile.count - j < kBlock ? tile.count - j : kBlock;
      Vec<T> v = combine_vectors<Op>(block, count / kLanes<T>, kLanes<T>, kLanes<T>);
      if (const int64_t rest = count % kLanes<T>) {
        const Vec<T> last = load_first(block + count - rest, rest);
        v = op(v, keep_first<T>(last, rest, splat<T>(Op::kIdentity)));
      }
      totals[i] = op(totals[i], Total{combine_lanes<T>(v, op)[0]});
    }
  }
}

template <class Op, class T, class Total>
void reduce_columns(Total* totals, const T* x, ReductionTile tile) {
  for (int64_t j = 0; j < tile.count; j += kColumnDepth) {
    const int64_t count = tile.count - j < kColumnDepth ? tile.count - j : kColumnDepth;
    const auto add = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
      T block[kLanes<T>];
      store(block, combine_vectors<Op>(x + j * tile.stride + i, count, tile.stride, lanes));
#pragma GCC unroll 1  // so that it is vectorized instead
      for (int64_t l = 0; l < lanes; ++l) totals[i + l] = Op()(totals[i + l], Total{block[l]});
    };
    int64_t i = 0;
    for (; i + kLanes<T> <= tile.outputs; i += kLanes<T>) add(i, kLanes<T>);
    if (i < tile.outputs) add(i, tile.outputs % kLanes<T>);
  }
}

template <class Op, class T, class Total = double>
void reduce(void* totals, const void* x, const ReductionTile& tile) {
  const auto loop = tile.stride == 1 ? reduce_rows<Op, T, Total> : reduce_columns<Op, T, Total>;
  loop(static_cast<Total*>(totals), static_cast<const T*>(x), tile);
}

}  // namespace

const ReductionLoops& reduction_loops() {
  static constexpr ReductionLoops loops = {
      {reduce<Sum, float>, reduce<Sum, double>, reduce<Sum, uint64_t, uint64_t>},
      {reduce<Max, float>, reduce<Max, double>},
      {reduce<Min, float>, reduce<Min, double>}};
  return loops;
}

}  // namespace mg::cpu::MINIGRAD_ISA
