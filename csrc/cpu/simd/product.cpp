#include "cpu/product.h"

#include "cpu/simd/pack.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Register tiles: 24 accumulators out of 32 registers, or 12 out of 16.
constexpr int kOuterRows = 6;
constexpr int kOuterVectors = kVectorRegisters / 8;
constexpr int kInnerRows = kVectorRegisters == 32 ? 6 : 3;
constexpr int kInnerColumns = 4;

template <class T>
inline T* c_row(const Product<T>& p, int64_t row) {
  return p.c + (p.c_offsets ? p.c_offsets[row] : row * p.c_stride);
}

// The epilogue of `outer`, for V vectors of a row of C. `read` and `write` move one vector.
template <class T, int V, class Read, class Write>
[[gnu::always_inline]] inline void finish_row(const Product<T>& p, Vec<T>* sum, int64_t row,
                                              int64_t column, Read read, Write write) {
  T* to = c_row(p, row) + column;
  if (const T* addend = p.accumulate ? to : p.column_bias ? p.column_bias + column : nullptr) {
#pragma GCC unroll 8
    for (int v = 0; v < V; ++v) sum[v] += read(addend + v * kLanes<T>);
  } else if (p.row_bias) {
#pragma GCC unroll 8
    for (int v = 0; v < V; ++v) sum[v] += p.row_bias[row];
  }
#pragma GCC unroll 8
  for (int v = 0; v < V; ++v) write(to + v * kLanes<T>, sum[v]);
}

// The same for a tile that overhangs the last column. All tile shapes share this one copy.
template <class T>
[[gnu::noinline]] void finish_ragged(const Product<T>& p, Vec<T>* sum, int rows, int64_t row,
                                     int64_t column) {
  for (int64_t r = row; r < row + rows; ++r) {
    int64_t c = column;
    for (; c + kLanes<T> < p.columns; c += kLanes<T>) {
      finish_row<T, 1>(p, sum++, r, c, load<T>, store<T>);
    }
    finish_row<T, 1>(
        p, sum++, r, c, [&](const T* from) { return load_first(from, p.columns - c); },
        [&](T* to, Vec<T> v) { store_first(to, v, p.columns - c); });
  }
}

// R rows by V vectors of C, as a sum of outer products.
template <class T, int R, int V>
[[gnu::noinline]] void outer_tile(const Product<T>& __restrict p, int64_t row, int64_t column,
                                  const T* b) {
  Vec<T> sum[R][V] = {};
  const T* a = p.a + row * p.a_stride;
  const int64_t a_stride = p.a_stride, a_step = p.a_step, b_stride = p.b_stride;
  const auto step = [&](const T* b_row) __attribute__((always_inline)) {
    Vec<T> right[V];
#pragma GCC unroll 8
    for (int v = 0; v < V; ++v) right[v] = load(b_row + v * kLanes<T>);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const Vec<T> left = splat(a[r * a_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < V; ++v) sum[r][v] += left * right[v];
    }
    a += a_step;
  };
  if (p.b_offsets) {
    for (int64_t k = 0; k < p.depth; ++k) step(b + p.b_offsets[k]);
  } else {
    for (int64_t k = 0; k < p.depth; ++k, b += b_stride) step(b);
  }
  if (column + V * kLanes<T> <= p.columns) {
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) finish_row<T, V>(p, sum[r], row + r, column, load<T>, store<T>);
  } else {
    Vec<T> spilled[R * V];  // a copy, so that the sums can stay in registers
#pragma GCC unroll 24
    for (int i = 0; i < R * V; ++i) spilled[i] = sum[i / V][i % V];
    finish_ragged(p, spilled, R, row, column);
  }
}

template <class T, int R, int V = kOuterVectors>
inline void outer_panel(const Product<T>& p, int64_t row, int64_t column, const T* b) {
  if constexpr (V > 1) {
    if (p.columns - column <= (V - 1) * kLanes<T>) {
      return outer_panel<T, R, V - 1>(p, row, column, b);
    }
  }
  outer_tile<T, R, V>(p, row, column, b);
}

// Calls body.operator()<R>(row) on strips of R <= kMost rows. Short strips are slow, so the last
// ones share what is left evenly.
template <int kMost, class Body>
inline void for_each_strip(int64_t rows, const Body& body) {
  int64_t row = 0;
  const auto strips = [&]<int R>() {
    // Strips of R while the rest cannot be covered by as many strips of R - 1.
    int64_t left = (rows - row + R - 1) / R;
    for (; rows - row > left * (R - 1); row += R, --left) body.template operator()<R>(row);
  };
  [&]<int... I>(std::integer_sequence<int, I...>) {
    ((row < rows ? strips.template operator()<kMost - I>() : void()), ...);
  }(std::make_integer_sequence<int, kMost>{});
}

// A strip of A stays in L1 while B streams past it.
template <class T>
void outer(const Product<T>& p) {
  constexpr int64_t panel = kOuterVectors * kLanes<T>;
  const int64_t panel_stride = p.b_panel_stride ? p.b_panel_stride : panel;
  for_each_strip<kOuterRows>(p.rows, [&]<int R>(int64_t row) {
    const T* b = p.b;
    for (int64_t column = 0; column < p.columns; column += panel, b += panel_stride) {
      outer_panel<T, R>(p, row, column, b);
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
template <class T, int R, int C>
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
      sum[r][c] += left[r] * right[c];
    }
  };
  int64_t k = 0;
  for (; k + kLanes<T> <= p.depth; k += kLanes<T>) {
    step([&](const T* from) { return load(from + k); });
  }
  if (k < p.depth) {
    // The last vector is moved back to end with the row, and lanes that are not new are zeroed.
    const int64_t start = k == 0 ? 0 : p.depth - kLanes<T>;
    const Vec<T> lane = lane_numbers<T, kLanes<T>>();
    const auto fresh =
        (lane >= static_cast<T>(k - start)) & (lane < static_cast<T>(p.depth - start));
    step([&](const T* from) { return fresh ? load(from + start) : Vec<T>{}; });
  }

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

template <class T>
void inner(const Product<T>& p) {
  for_each_strip<kInnerRows>(p.rows, [&]<int R>(int64_t row) {
    int64_t column = 0;
    for (; column + kInnerColumns <= p.columns; column += kInnerColumns) {
      inner_tile<T, R, kInnerColumns>(p, row, column);
    }
    for (; column < p.columns; ++column) inner_tile<T, R, 1>(p, row, column);
  });
}

template <class T>
constexpr ProductLoops<T> kLoops = {kLanes<T>, kOuterVectors * kLanes<T>, outer<T>, inner<T>};

}  // namespace

const ProductTable& product_table() {
  static constexpr ProductTable table = {kLoops<float>, kLoops<double>};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
