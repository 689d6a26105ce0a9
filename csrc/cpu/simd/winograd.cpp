#include "cpu/simd/winograd.h"

#include "cpu/simd/lanes.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

using V = Vec<float>;

// The points are 0, a, -a, b, -b and infinity. These round less than the usual 1 and 2, and their
// powers are exact.
constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;

// The polynomial with N coefficients, at each point.
template <int N>
struct Evaluate {
  static constexpr int kFrom = N, kTo = 6;
  [[gnu::always_inline]] static void apply(const V* x, V* y) {
    const V even_a = x[0] + a2 * x[2], odd_a = N > 3 ? x[1] + a2 * x[N - 1] : x[1];
    const V even_b = x[0] + b2 * x[2], odd_b = N > 3 ? x[1] + b2 * x[N - 1] : x[1];
    y[0] = x[0], y[5] = x[N - 1];
    y[1] = even_a + a * odd_a, y[2] = even_a - a * odd_a;
    y[3] = even_b + b * odd_b, y[4] = even_b - b * odd_b;
  }
};

// The transpose of that: sums over the points, weighted by their powers.
template <int N>
struct SumPowers {
  static constexpr int kFrom = 6, kTo = N;
  [[gnu::always_inline]] static void apply(const V* x, V* y) {
    const V even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = x[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[N - 1] = N > 3 ? x[5] + a * a2 * odd_a + b * b2 * odd_b : x[5] + a2 * even_a + b2 * even_b;
    if (N > 3) y[2] = a2 * even_a + b2 * even_b;
  }
};

// Inner products with the coefficients of each point's Lagrange polynomial.
struct Lagrange {
  static constexpr int kFrom = 6, kTo = 6;
  [[gnu::always_inline]] static void apply(const V* x, V* y) {
    constexpr float by_a = 1 / (2 * a2 * (a2 - b2)), by_b = 1 / (2 * b2 * (b2 - a2));
    const V even_a = x[4] - b2 * x[2], odd_a = x[3] - b2 * x[1];
    const V even_b = x[4] - a2 * x[2], odd_b = x[3] - a2 * x[1];
    y[0] = x[0] + 1 / (a2 * b2) * (even_a - a2 * x[2]);
    y[1] = by_a * (even_a + a * odd_a), y[2] = by_a * (even_a - a * odd_a);
    y[3] = by_b * (even_b + b * odd_b), y[4] = by_b * (even_b - b * odd_b);
    y[5] = x[5] - a2 * x[3] - b2 * odd_b;
  }
};

template <class Matrix>
auto transform(const Transform& transform) {
  constexpr int kFrom = Matrix::kFrom, kTo = Matrix::kTo;
  const Transform t = transform;  // a copy, which the stores cannot alias
  V zeros[2] = {};                // until a result is not finite
  for (int64_t square = 0; square < t.count; ++square) {
    for (int64_t c = 0; c < t.width; c += kLanes<float>) {
      const float* from = t.from.data + square * t.from.next + c;
      V half[kFrom][kTo], line[kFrom], result[kTo];
#pragma GCC unroll 6
      for (int i = 0; i < kFrom; ++i, from += t.from.row) {
#pragma GCC unroll 6
        for (int j = 0; j < kFrom; ++j) line[j] = load(from + j * t.from.column);
        Matrix::apply(line, half[i]);
      }
      float* to = t.to.data + square * t.to.next + c;
      const V bias = kTo == 4 ? load(t.bias + c) : V{};
#pragma GCC unroll 6
      for (int j = 0; j < kTo; ++j, to += t.to.column) {
#pragma GCC unroll 6
        for (int i = 0; i < kFrom; ++i) line[i] = half[i][j];
        Matrix::apply(line, result);
#pragma GCC unroll 6
        for (int i = 0; i < kTo; ++i) {
          if (kTo < 6) zeros[i % 2] += 0.0f * result[i];
          if (kTo == 4) result[i] += bias;
          if (kTo == 4 && t.ceiling) result[i] = clamped(result[i], t.ceiling);
          store(to + i * t.to.row, result[i]);
        }
      }
    }
  }
  if constexpr (kTo < 6) return !any(zeros[0] != zeros[1]);
}

}  // namespace

const WinogradTable& winograd_table() {
  static constexpr WinogradTable table = {transform<Lagrange>, transform<Evaluate<4>>,
                                          transform<Evaluate<3>>, transform<SumPowers<4>>,
                                          transform<SumPowers<3>>};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
