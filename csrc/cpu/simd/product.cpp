#include "cpu/product.h"

#include "cpu/simd/fetching.h"
#include "cpu/simd/strips.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

constexpr int kInnerRows = kVectorRegisters == 32 ? 6 : 3;
constexpr int kInnerColumns = 4;
// Up to this depth, a narrow B is held in registers. Each depth is a loop of its own.
constexpr int kHeldDepth = 4;
// How far ahead a transposed A is fetched. Tuned on Skylake, where its lines may share an L1 set.
constexpr int kStepsAhead = 6;

template <class T>
inline T* c_row(const Product<T>& p, int64_t row) {
  return p.c + (p.c_offsets ? p.c_offsets[row] : row * p.c_stride);
}

// R rows by V vectors of C, as a sum of outer products. If the columns end inside the last vector,
// it is moved back to overlap its neighbour, or masked if it has none.
template <class T, bool kPairs, int R, int V>
[[gnu::noinline]] void outer_tile(const Product<T>& __restrict p, int64_t row, int64_t column,
                                  const T* b) {
  constexpr int64_t kWidth = V * kLanes<T>;
  const int64_t width = p.columns - column < kWidth ? p.columns - column : kWidth;
  const bool masked = V == 1 && width < kWidth;
  const auto read = [&](const T* from) { return masked ? load_first(from, width) : load(from); };

  // A long sum hides the wait for a C that has left the cache.
  if (R == kOuterRows && V == kOuterVectors && p.depth >= 128 && !p.c_offsets) {
    for (int r = 0; r < R; ++r) {
      const T* c = p.c + (row + r) * p.c_stride + column;
      for (int i = 0; i < kWidth; i += 64 / sizeof(T)) __builtin_prefetch(c + i);
    }
  }

  Vec<T> sum[R][V] = {};
  const bool copied = p.strip && column > 0;
  const T* a = copied ? p.strip : p.a + row * p.a_stride;
  const int64_t a_stride = p.a_stride, a_step = copied ? R : p.a_step, b_stride = p.b_stride;
  const auto step = [&](const T* b_row, const T* last) __attribute__((always_inline)) {
    Vec<T> right[V];
#pragma GCC unroll 8
    for (int v = 0; v < V - 1; ++v) right[v] = load(b_row + v * kLanes<T>);
    right[V - 1] = read(last);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const Vec<T> left = splat(a[r * a_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < V; ++v) sum[r][v] = multiply_add<kPairs>(sum[r][v], left, right[v]);
    }
    a += a_step;
  };
  const auto place = [&](int v) { return V > 1 && v == V - 1 ? width - kLanes<T> : v * kLanes<T>; };
  const T* last = b + place(V - 1);
  asm("" : "+r"(last));  // or GCC derives it from `b` at every step
  if (p.b_offsets) {
    for (int64_t k = 0; k < p.depth; ++k) step(b + p.b_offsets[k], last + p.b_offsets[k]);
  } else if (V == kOuterVectors && p.strip && column == 0) {
    for (T *to = p.strip, *end = to + p.depth * R; to != end; to += R) {
      __builtin_prefetch(a + kStepsAhead * a_step + R - 1);
      __builtin_memcpy(to, a, R * sizeof(T));
      step(b, last);
      b += b_stride, last += b_stride;
    }
  } else if (kVectorRegisters == 16 && R * V >= 10 && b_stride == kWidth && width == kWidth) {
    // With few registers, a step is so short that counting it shows. GCC spills a sum if the
    // unrolling is written as an inner loop.
    const T* end = b + p.depth * kWidth;
#pragma GCC unroll 4
    for (; b != end; b += kWidth) step(b, b + kWidth - kLanes<T>);
  } else {
    for (int64_t k = 0, at = 0; k < p.depth; ++k, at += b_stride) step(b + at, last + at);
  }

  // Each choice is made once per tile, since a short product spends much of its time here.
  const auto each = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < R * V; ++i) body(i / V, i % V);
  };
  if (p.column_bias && !p.accumulate) {
    each([&](int r, int v) { sum[r][v] += read(p.column_bias + column + place(v)); });
  } else if (p.row_bias && !p.accumulate) {
    each([&](int r, int v) { sum[r][v] += p.row_bias[row + r]; });
  }
  T* to[R];
  if (p.c_offsets) {
    each([&](int r, int) { to[r] = p.c + column + p.c_offsets[row + r]; });
  } else {
    each([&](int r, int) { to[r] = p.c + column + (row + r) * p.c_stride; });
  }
  const auto write = [&](int r, int v) {
    masked ? store_first(to[r], sum[r][v], width) : store(to[r] + place(v), sum[r][v]);
  };
  if (!p.accumulate) return each(write);
  each([&](int r, int v) {
    // What the last two vectors share is read before either is written.
    if (v == 0) sum[r][V - 1] += read(to[r] + place(V - 1));
    if (v < V - 1) sum[r][v] += load(to[r] + place(v));
    write(r, v);
  });
}

template <class T, bool kPairs, int R, int V = kOuterVectors>
inline void outer_panel(const Product<T>& p, int64_t row, int64_t column, const T* b) {
  if constexpr (V > 1) {
    if (p.columns - column <= (V - 1) * kLanes<T>) {
      return outer_panel<T, kPairs, R, V - 1>(p, row, column, b);
    }
  }
  outer_tile<T, kPairs, R, V>(p, row, column, b);
}

// For a B that is K vectors at most, where setting up tiles would take most of the time.
template <class T, int K = kHeldDepth>
[[gnu::noinline]] void outer_by_rows(const Product<T>& whole) {
  if (K > 1 && whole.depth < K) return outer_by_rows<T, K - (K > 1)>(whole);
  const Product<T> p = whole;  // which the stores cannot alias
  Vec<T> right[K];
  for (int k = 0; k < K; ++k) right[k] = load_first(p.b + k * p.b_stride, p.columns);
  const Vec<T> bias = p.column_bias ? load_first(p.column_bias, p.columns) : splat(T{-0.0});
  for (int64_t row = 0; row < p.rows; ++row) {
    Vec<T> sum = {};
    for (int k = 0; k < K; ++k) sum += splat(p.a[row * p.a_stride + k * p.a_step]) * right[k];
    store_first(p.c + row * p.c_stride, sum + bias, p.columns);
  }
}

// A strip of A stays in L1 while B streams past it.
template <class T, bool kPairs>
void outer(const Product<T>& p) {
  const bool plain = !kPairs && !p.b_offsets && !p.c_offsets && !p.accumulate && !p.row_bias;
  if (plain && p.depth > 0 && p.depth <= kHeldDepth && p.columns <= kLanes<T>) {
    return outer_by_rows(p);
  }
  constexpr int64_t panel = kOuterVectors * kLanes<T>;
  const int64_t panel_stride = p.b_panel_stride ? p.b_panel_stride : panel;
  const Fetching fetching(
      p.wanted, (p.rows + kOuterRows - 1) / kOuterRows * ((p.columns + panel - 1) / panel));
  for_each_strip<kOuterRows>(p.rows, [&]<int R>(int64_t row) {
    const T* b = p.b;
    for (int64_t column = 0; column < p.columns; column += panel, b += panel_stride) {
      fetching.step();
      outer_panel<T, kPairs, R>(p, row, column, b);
    }
  });
}

// In each group of lanes: the sums of neighbouring lanes of `a`, then those of `b`.
template <class T>
inline Vec<T> add_neighbours(Vec<T> a, Vec<T> b) {
  constexpr auto even = [](int i) {
    constexpr int group = kGroup<T>;
    return i / group * group + 2 * i % group + (i % group >= group / 2 ? kLanes<T> : 0);
  };
  using Even = decltype(even);
  return shuffle<kLanes<T>>(a, b, even) +
         shuffle<kLanes<T>>(a, b, [](int i) { return Even{}(i) + 1; });
}

template <class T, int N = kLanes<T>>
inline Pack<T, kGroup<T>> add_groups(Pack<T, N> v) {
  if constexpr (N == kGroup<T>) {
    return v;
  } else {
    return add_groups<T, N / 2>(shuffle<N / 2>(v, v, [](int i) { return i; }) +
                                shuffle<N / 2>(v, v, [](int i) { return i + N / 2; }));
  }
}

// Lane i is the sum over v[i], for i < N <= kGroup. The order of additions is the same for any N.
template <class T, int N>
inline Pack<T, N> add_lanes(const Vec<T>* v) {
  Vec<T> sums = add_neighbours<T>(v[0], v[1 % N]);
  if constexpr (kGroup<T> == 4) {
    sums = add_neighbours<T>(sums, add_neighbours<T>(v[2 % N], v[3 % N]));
  }
  const Pack<T, kGroup<T>> group = add_groups<T>(sums);
  if constexpr (N == 1) {
    return Pack<T, 1>{group[0]};
  } else {
    return group;
  }
}

// R rows by C columns of C, as inner products.
template <class T, bool kPairs, int R, int C>
[[gnu::noinline]] void inner_tile(const Product<T>& __restrict p, int64_t row, int64_t column) {
  Vec<T> sum[R][C] = {};
  const T* a = p.a + row * p.a_stride;
  const T* b[C];
#pragma GCC unroll 8
  for (int c = 0; c < C; ++c) {
    b[c] = p.b + (p.b_offsets ? p.b_offsets[column + c] : (column + c) * p.b_stride);
  }
  const auto step = [&](auto read) __attribute__((always_inline)) {
    // The shorter side of the tile is the one held in registers.
    Vec<T> left[R], right[C];
#pragma GCC unroll 24
    for (int i = 0; i < R * C; ++i) {
      const int r = R < C ? i % R : i / C, c = R < C ? i / R : i % C;
      if (c == 0) left[r] = read(a + r * p.a_stride);
      if (r == 0) right[c] = read(b[c]);
      sum[r][c] = multiply_add<kPairs>(sum[r][c], left[r], right[c]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes<T> <= p.depth; k += kLanes<T>) {
    step([&](const T* from) { return load(from + k); });
  }
  if (k < p.depth) step([&](const T* from) { return load_first(from + k, p.depth - k); });

  constexpr int N = C < kGroup<T> ? C : kGroup<T>;
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
    T* to = c_row(p, row + r) + column;
#pragma GCC unroll 8
    for (int c = 0; c < C; c += N) {
      Pack<T, N> value = add_lanes<T, N>(sum[r] + c);
      if (p.accumulate) {
        value += load_pack<N>(to + c);
      } else if (p.column_bias) {
        value += load_pack<N>(p.column_bias + column + c);
      } else if (p.row_bias) {
        value += p.row_bias[row + r];
      }
      store_pack<N>(to + c, value);
    }
  }
}

template <class T, bool kPairs>
void inner(const Product<T>& p) {
  const Fetching fetching(p.wanted,
                          (p.rows + kInnerRows - 1) / kInnerRows * (p.columns / kInnerColumns));
  for_each_strip<kInnerRows>(p.rows, [&]<int R>(int64_t row) {
    int64_t column = 0;
    for (; column + kInnerColumns <= p.columns; column += kInnerColumns) {
      fetching.step();
      inner_tile<T, kPairs, R, kInnerColumns>(p, row, column);
    }
    for (; column < p.columns; ++column) inner_tile<T, kPairs, R, 1>(p, row, column);
  });
}

// Adds C columns of sums, of a vector of rows each, to what the product's C starts with.
template <class T, int C>
inline void store_columns(const Product<T>& p, int64_t row, int64_t rows, const Vec<T>* columns) {
  T sums[C][kLanes<T>];
  for (int c = 0; c < C; ++c) {
    const bool has_bias = p.column_bias && !p.accumulate;
    store(sums[c], has_bias ? columns[c] + p.column_bias[c] : columns[c]);
  }
  T* to = p.c + row * p.c_stride;
  for (int64_t r = 0; r < rows; ++r, to += p.c_stride) {
#pragma GCC unroll 4
    for (int c = 0; c < C; ++c) to[c] = p.accumulate ? to[c] + sums[c][r] : sums[c][r];
  }
}

// Lane i is the sum over make(first + i)[c], for each of C columns.
template <class T, int C, int N = kLanes<T>, class Make>
[[gnu::always_inline]] inline void sum_each(Vec<T>* sums, int first, const Make& make) {
  if constexpr (N == 1) {
    make(sums, first);
  } else {
    Vec<T> low[C], high[C];
    sum_each<T, C, N / 2>(low, first, make), sum_each<T, C, N / 2>(high, first + N / 2, make);
    constexpr auto own = [](int i) { return i & N / 2 ? kLanes<T> + i : i; };
    constexpr auto other = [](int i) { return (i & N / 2 ? kLanes<T> + i : i) ^ N / 2; };
#pragma GCC unroll 4
    for (int c = 0; c < C; ++c)
      sums[c] =
          shuffle<kLanes<T>>(low[c], high[c], own) + shuffle<kLanes<T>>(low[c], high[c], other);
  }
}

// Inner products, for a vector of rows at a time.
template <class T, int C>
[[gnu::flatten]] void columns_along_depth(const Product<T> p, int64_t b_column) {
  const int64_t whole = p.depth / kLanes<T> * kLanes<T>, rest = p.depth - whole;
  alignas(kVectorBytes) T b[C][256 + kLanes<T>];
  for (int c = 0; c < C; ++c) {
    store(b[c] + whole, Vec<T>{});
    for (int64_t k = 0; k < p.depth; ++k) b[c][k] = p.b[k * p.b_stride + c * b_column];
  }
  for (int64_t row = 0; row < p.rows; row += kLanes<T>) {
    const int64_t rows = p.rows - row < kLanes<T> ? p.rows - row : kLanes<T>;
    // A few rows at a time hide the latency.
    constexpr int R = kLanes<T> < 4 ? kLanes<T> : 4;
    Vec<T> partial[kLanes<T>][C], sums[C];
    for (int first = 0; first < kLanes<T>; first += R) {
      const T* a[R];
      Vec<T> held[R][C] = {};
      for (int r = 0; r < R; ++r)
        a[r] = p.a + (row + (first + r < rows ? first + r : 0)) * p.a_stride;
      const auto step = [&](int64_t k, auto read) {
#pragma GCC unroll 16
        for (int i = 0; i < R * C; ++i)
          held[i / C][i % C] += read(a[i / C] + k) * load(b[i % C] + k);
      };
      for (int64_t k = 0; k < whole; k += kLanes<T>) step(k, [](const T* x) { return load(x); });
      if (rest) step(whole, [&](const T* x) { return load_first(x, rest); });
#pragma GCC unroll 16
      for (int i = 0; i < R * C; ++i) partial[first + i / C][i % C] = held[i / C][i % C];
    }
    sum_each<T, C>(sums, 0, [&](Vec<T>* to, int r) {
      for (int c = 0; c < C; ++c) to[c] = partial[r][c];
    });
    store_columns<T, C>(p, row, rows, sums);
  }
}

// Outer products, with the rows in the lanes.
template <class T, int C>
[[gnu::flatten]] void columns_along_rows(const Product<T> p, int64_t b_column) {
  constexpr int V = kVectorRegisters == 32 || C < 3 ? 4 : 2;
  for (int64_t row = 0; row < p.rows; row += V * kLanes<T>) {
    int64_t counts[V];
    for (int v = 0; v < V; ++v) {
      const int64_t left = p.rows - row - v * kLanes<T>;
      counts[v] = left < 0 ? 0 : left < kLanes<T> ? left : kLanes<T>;
    }
    Vec<T> sums[V][C] = {};
    for (int64_t k = 0; k < p.depth; ++k) {
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) {
        const Vec<T> left = load_first(p.a + k * p.a_step + row + v * kLanes<T>, counts[v]);
#pragma GCC unroll 4
        for (int c = 0; c < C; ++c) sums[v][c] += left * p.b[k * p.b_stride + c * b_column];
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) store_columns<T, C>(p, row + v * kLanes<T>, counts[v], sums[v]);
  }
}

template <class T, int C = kFewColumns>
void few_columns(const Product<T>& p, int64_t b_column) {
  if (C > 1 && p.columns < C) return few_columns<T, C - (C > 1)>(p, b_column);
  p.a_step == 1 ? columns_along_depth<T, C>(p, b_column) : columns_along_rows<T, C>(p, b_column);
}

template <class T, bool kPairs = false>
constexpr ProductLoops<T> kLoops = {kLanes<T>, kOuterVectors * kLanes<T>, outer<T, kPairs>,
                                    inner<T, kPairs>, few_columns<T>};

}  // namespace

const ProductTable& product_table() {
  static constexpr ProductTable table = {kLoops<float>, kLoops<double>,
                                         kLoops<float, kVectorBytes == 64>};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
