#include "cpu/simd/planar.h"

#include "cpu/simd/fetching.h"
#include "cpu/simd/lanes.h"
#include "cpu/simd/pack.h"

// A plane is one run of vectors, whatever its width. The rows above and below are loads, the
// columns to either side are shifts between registers, and the padding is masks.
namespace mg::cpu::MINIGRAD_ISA {
namespace {

using V = Vec<float>;
using Indices = Vec<int32_t>;
constexpr int N = kLanes<float>;
constexpr int64_t kFetchStep = 8 * N;

// Lane i gets what was before it, or after it.
V from_before(V before, V v) {
  return shuffle<N>(before, v, [](int i) { return i + N - 1; });
}
V from_after(V v, V after) {
  return shuffle<N>(v, after, [](int i) { return i + 1; });
}

// Goes through a plane, a vector at a time.
struct Walk {
  explicit Walk(const Planes& p)
      : size(p.size), width(p.width), step(N % width), first(lane_numbers<int32_t, N>() % width) {}

  Indices next(Indices columns) const {
    columns += step;
    return columns >= width ? columns - width : columns;
  }
  // Zero outside the plane.
  template <bool kIsEdge>
  V read(const float* plane, int32_t at) const {
    const auto places = Vec<uint32_t>(lane_numbers<int32_t, N>() + at);
    return !kIsEdge ? load(plane + at) : places < uint32_t(size) ? load(plane + at) : V{};
  }
  // Calls body.operator()<kIsEdge>(at) for each vector.
  void for_each(const Fetching& fetching, int64_t& walked, const auto& body) const {
    for (int32_t at = 0; at < size; at += N) {
      if ((walked += N) % kFetchStep == 0) fetching.step();
      const bool is_inside = at >= width && at + width + 2 * N <= size;
      is_inside ? body.template operator()<false>(at) : body.template operator()<true>(at);
    }
  }

  const int32_t size, width, step;
  const Indices first;
};

[[gnu::flatten]] void filter(const Planes& planes) {
  const Planes p = planes;  // a copy, which the stores cannot alias
  const Walk walk(p);
  const Fetching fetching(p.wanted, p.count * p.size / kFetchStep);
  for (int64_t plane = 0, walked = 0; plane < p.count; ++plane) {
    const float* const x = p.x + plane * p.size;
    float* const y = p.y + plane * p.size;
    V w[9];
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap) w[tap] = splat(p.weights[9 * plane + tap]);
    const V bias = splat(p.bias ? p.bias[plane] : 0);
    // What each column of the filter makes of a vector.
    struct Sums {
      V left, middle, right;
    };
    const auto sums_at = [&]<bool kIsEdge>(int32_t at) {
      const V a = walk.read<kIsEdge>(x, at - walk.width), b = walk.read<kIsEdge>(x, at);
      const V c = walk.read<kIsEdge>(x, at + walk.width);
      return Sums{w[0] * a + w[3] * b + w[6] * c, bias + w[1] * a + w[4] * b + w[7] * c,
                  w[2] * a + w[5] * b + w[8] * c};
    };
    V before = {};
    Sums now = sums_at.operator()<true>(0);
    Indices columns = walk.first;
    walk.for_each(fetching, walked, [&]<bool kIsEdge>(int32_t at) {
      const Sums after =
          kIsEdge && at + N >= walk.size ? Sums{} : sums_at.template operator()<kIsEdge>(at + N);
      V sum = now.middle;
      sum = columns != 0 ? sum + from_before(before, now.left) : sum;
      sum = columns != walk.width - 1 ? sum + from_after(now.right, after.right) : sum;
      store_up_to(y + at, sum, kIsEdge ? walk.size - at : N);
      before = now.left, now = after, columns = walk.next(columns);
    });
  }
}

[[gnu::flatten]] void correlate(const Planes& planes) {
  const Planes p = planes;
  const Walk walk(p);
  const Fetching fetching(p.wanted, p.count * p.size / kFetchStep);
  for (int64_t plane = 0, walked = 0; plane < p.count; ++plane) {
    const float *const x = p.x + plane * p.size, *const y = p.y + plane * p.size;
    float* const totals = p.weights + 9 * N * plane;
    V sums[9], before = {}, now = load_up_to(y, walk.size);
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap) sums[tap] = load(totals + tap * N);
    Indices columns = walk.first;
    walk.for_each(fetching, walked, [&]<bool kIsEdge>(int32_t at) {
      const int64_t left = kIsEdge ? walk.size - at - N : N;
      const V after = left > 0 ? load_up_to(y + at + N, left) : V{};
      const V grads[] = {from_after(now, after), now, from_before(before, now)};
#pragma GCC unroll 3
      for (int row = 0; row < 3; ++row) {
        V under = walk.read<kIsEdge>(x, at + (row - 1) * walk.width);
        if (kIsEdge) under = keep_first<float>(under, walk.size - at, V{});
        V* const own = sums + 3 * row;
        own[0] = columns != walk.width - 1 ? own[0] + under * grads[0] : own[0];
        own[1] += under * grads[1];
        own[2] = columns != 0 ? own[2] + under * grads[2] : own[2];
      }
      before = now, now = after, columns = walk.next(columns);
    });
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap) store(totals + tap * N, sums[tap]);
  }
}

void spread(float* to, const float* from, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, to += 2 * width, from += (width + 1) / 2) {
    for_vectors<float>(width, [&](int64_t i, int64_t lanes) {
      const V v = load_first(from + i / 2, (lanes + 1) / 2);
      store_up_to(to + i, shuffle<N>(v, V{}, [](int j) { return j % 2 ? N : j / 2; }), lanes);
    });
  }
}

}  // namespace

const PlanarTable& planar_table() {
  static constexpr PlanarTable table = {filter, correlate, spread};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
