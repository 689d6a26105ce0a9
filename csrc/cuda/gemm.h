#pragma once

#include <utility>

#include "cuda/tile.h"

// Batches of matrix products, over operands that say themselves where their elements are.
namespace mg::cuda {

struct ProductShape {
  int64_t batches, rows, columns, depth;

  __host__ __device__ int64_t results() const { return batches * rows * columns; }
  __host__ __device__ int64_t tiles() const {
    return batches * ceil_div(rows, kTile) * ceil_div(columns, kTile);
  }
};

// Operands are as in tile.h. The steps of c are its columns.
template <class T, class Dense, class Right>
struct Product : ProductShape {
  // Integers are unsigned, so that they wrap, and at least as wide as a shuffle.
  using Sum = decltype(T{} * 1u);

  // To the result, or to one part of the partial sums if there are any.
  __device__ void put(int64_t batch, int64_t row, int64_t column, Sum sum, int64_t part) const {
    if (partial)
      return void(partial[((part * batches + batch) * rows + row) * columns + column] = sum);
    if (bias.data) sum += bias(bias.line(0, batch * rows + row), bias.step(column));
    c.data.set(c.line(batch, row) + c.step(column), static_cast<T>(sum));
  }

  Dense a;
  Right b;
  Dense c;
  Matrix<T> bias = {};            // if it has data. Its lines are the rows of all batches
  bool batches_adjacent = false;  // in memory, as the groups of a channels-last image are
  Sum* partial = nullptr;
};

// How a product is shared out. It follows from layouts alone, so every GPU gives the same bits.
struct Schedule {
  // About half of what an H100 holds at a time.
  static constexpr int64_t kEnoughThreads = 1 << 17;
  // One thread adds up the parts of an element, and a part must be worth that second launch.
  static constexpr int64_t kMostParts = 128, kLeastPartDepth = 128;
  // A tile that is filled less than this is slower than a thread or a warp for each element.
  static constexpr int64_t kLeastFill = kTile * kTile / 16;

  template <class P>
  explicit Schedule(const P& p) {
    tiled = std::is_floating_point_v<typename P::Sum> &&
            std::min<int64_t>(p.rows, kTile) * std::min<int64_t>(p.columns, kTile) >= kLeastFill;
    const bool along_depth = p.rows > p.columns ? p.a.along_depth() : p.b.along_depth();
    lanes = !tiled && along_depth && p.depth >= 2 * kWarp ? kWarp : 1;
    const int64_t threads = tiled ? p.tiles() * kBlock : p.results() * lanes;
    parts = std::min(kEnoughThreads / std::max<int64_t>(threads, 1), p.depth / kLeastPartDepth);
    parts = std::clamp<int64_t>(parts, 1, kMostParts);
    part_depth = ceil_div(p.depth, parts * kSide) * kSide;
    if (parts == 1) return;
    parts = ceil_div(p.depth, part_depth);
    scratch_bytes = parts * p.results() * sizeof(typename P::Sum);
  }

  bool tiled;
  int lanes;  // that share an element, without tiles
  int64_t parts, part_depth;
  size_t scratch_bytes = 0;
};

// The bounds leave registers for two blocks of floats on a multiprocessor.
template <class P, class T = typename P::Sum>
__global__ void __launch_bounds__(kBlock, 8 / sizeof(T)) multiply_tiles(P p, Schedule s) {
  for (int64_t task = blockIdx.x; task < p.tiles() * s.parts; task += gridDim.x) {
    int64_t part = task;
    const int64_t column = take(part, ceil_div(p.columns, kTile)) * kTile;
    const int64_t row = take(part, ceil_div(p.rows, kTile)) * kTile, batch = take(part, p.batches);
    Tile<T> tile = {Seat(p.c.along_depth())};
    tile.add(Panel(p.a, batch, row, p.rows), Panel(p.b, batch, column, p.columns), p.rows - row,
             part * s.part_depth, std::min(p.depth, (part + 1) * s.part_depth));
    // A loop that is not unrolled keeps the code that locates the results small.
#pragma unroll 1
    for (int j = 0; j < 4 && column + tile.column(j) < p.columns; ++j) {
      const Quad<T> sums = tile.fetch(j * kSide, kTile);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (row + tile.row(i) < p.rows)
          p.put(batch, row + tile.row(i), column + tile.column(j), sums[i], part);
      }
    }
  }
}

template <class P, class T = typename P::Sum>
__global__ void multiply_lines(P p, Schedule s) {
  for (int64_t i = first_thread(); i < p.results() * s.parts * s.lanes; i += all_threads()) {
    int64_t part = i;
    const int64_t lane = take(part, s.lanes);
    int64_t column = p.batches_adjacent ? 0 : take(part, p.columns);
    const int64_t row = take(part, p.rows), batch = take(part, p.batches);
    if (p.batches_adjacent) column = take(part, p.columns);
    const auto left = p.a.line(batch, row);
    const auto right = p.b.line(batch, column);
    const int64_t end = std::min(p.depth, (part + 1) * s.part_depth);
    T sum = 0;
    for (int64_t k = part * s.part_depth + lane; k < end; k += s.lanes)
      sum += T(p.a(left, p.a.step(k))) * T(p.b(right, p.b.step(k)));
    if (s.lanes > 1) sum = warp_reduce(sum, Plus{});
    if (lane == 0) p.put(batch, row, column, sum, part);
  }
}

template <class P, class T = typename P::Sum>
__global__ void add_parts(P p, int parts, const T* partial) {
  for (int64_t i = first_thread(); i < p.results(); i += all_threads()) {
    T sum = 0;
    for (int part = 0; part < parts; ++part) sum += partial[part * p.results() + i];
    int64_t batch = i;
    const int64_t column = take(batch, p.columns), row = take(batch, p.rows);
    p.put(batch, row, column, sum, 0);
  }
}

// `scratch` has Schedule(p).scratch_bytes.
template <class P>
void multiply(P p, std::byte* scratch) {
  using T = typename P::Sum;
  const Schedule s(p);
  if (s.parts > 1) p.partial = reinterpret_cast<T*>(scratch);
  if (!s.tiled) {
    launch(multiply_lines<P>, thread_each(p.results() * s.parts * s.lanes), p, s);
  } else if constexpr (std::is_floating_point_v<T>) {
    launch(multiply_tiles<P>, {p.tiles() * s.parts, kBlock, Tile<T>::kSharedBytes}, p, s);
  }
  if (T* const partial = std::exchange(p.partial, nullptr))
    launch(add_parts<P>, thread_each(p.results()), p, s.parts, partial);
}

}  // namespace mg::cuda
