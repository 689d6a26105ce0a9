// A block owns a tile of one result, and goes through the other side's rows a tile at a time, so
// scores exist only in registers. With P the weights, a row per query, and G the result's gradient:
//   P = softmax(Q K')    result = P V    dP = G V'    dQ = dS K    dK = dS' Q    dV = P' G
// where dS is dP taken back through the softmax. The backward pass first goes over the scores for
// each query's Summary, and then computes them again for each gradient.

#include <cmath>
#include <limits>

#include "cuda/tile.h"

namespace mg::cuda {
namespace {

// Its lines are rows, and its batches are the heads of the whole batch.
template <class T>
struct Heads : Matrix<T> {
  __device__ int64_t line(int64_t head, int64_t i) const {
    const int64_t within = take(head, per_sample);
    return head * sample_stride + within * head_stride + i * this->line_stride;
  }
  __host__ __device__ int64_t tiles() const {
    return ceil_div(rows, kTile) * ceil_div(width, kTile);
  }

  int64_t sample_stride, head_stride, per_sample = 1, rows, width;
};

// A query's weights are exp(score - top) * share, and `mean` is the average of dP under them.
template <class T>
struct Summary {
  T top, share, mean;
};

// A block's tile of a result, and the first of the other side's rows that it is looking at.
struct Task {
  // The last rows come first, since with causality those queries have most work.
  __device__ Task(int64_t index, int64_t heads, int64_t rows, bool by_key) : by_key(by_key) {
    head = take(index, heads);
    row = (ceil_div(rows, kTile) - 1 - take(index, ceil_div(rows, kTile))) * kTile;
    column = index * kTile, rows_left = rows - row;
  }

  bool by_key;  // whether its own rows are keys
  int64_t head, row, column, rows_left, other = 0;
};

// Calls body(i, j) for a thread's elements of a tile, unrolled so that they stay in registers.
template <class Body>
__device__ void for_each(const Body& body) {
#pragma unroll
  for (int n = 0; n < 16; ++n) body(n / 4, n % 4);
}

template <class T>
struct Attention {
  // How many keys the queries below `end` see.
  __device__ int64_t keys_before(int64_t end) const {
    return causal ? std::min(k.rows, end) : k.rows;
  }

  // Q K' or G V', with the task's own rows as rows.
  __device__ Tile<T> compare(Heads<T> of_queries, Heads<T> of_keys, const Task& t) const {
    const Heads<T> own = t.by_key ? of_keys : of_queries, other = t.by_key ? of_queries : of_keys;
    Tile<T> tile;
    tile.add(Panel(own, t.head, t.row, own.rows), Panel(other, t.head, t.other, other.rows),
             t.rows_left, 0, own.width);
    return tile;
  }

  __device__ Tile<T> scores(const Task& t) const {
    Tile<T> tile = compare(q, k, t);
    const int64_t start = bias.line(t.head, 0);
    for_each([&](int i, int j) {
      const int64_t own = t.row + tile.row(i), other = t.other + tile.column(j);
      const int64_t query = t.by_key ? other : own, key = t.by_key ? own : other;
      if (query >= q.rows || key >= keys_before(query + 1)) return void(tile.at[j][i] = -INFINITY);
      // Every pass must round alike, or a large bias would put a score far from its own top.
      const T offset = bias.data ? bias(start + query * bias.line_stride, bias.step(key)) : 0;
      tile.at[j][i] = std::fma(tile.at[j][i], scale, offset);
    });
    return tile;
  }

  Heads<T> q, k, v, bias, grad;
  int64_t heads;
  T scale;
  bool causal;
  Summary<T>* summaries;
};

// Adds weights times the rows of x that they belong to.
template <class T>
__device__ void mix(Tile<T>& sums, const Tile<T>& weights, const Heads<T>& x, const Task& t) {
  const Matrix<T> columns = {x.data + x.line(t.head, 0), x.step_stride, x.line_stride};
  sums.add(weights, Panel(columns, 0, t.column, x.width), t.rows_left, t.other,
           std::min(x.rows, t.other + kTile));
}

template <class T>
__device__ void store(const Tile<T>& tile, const Heads<T>& to, const Task& t) {
  const int64_t start = to.line(t.head, 0);
  for_each([&](int i, int j) {
    const int64_t row = t.row + tile.row(i), column = t.column + tile.column(j);
    if (row < to.rows && column < to.width)
      to.data.set(start + row * to.line_stride + to.step(column), tile.at[j][i]);
  });
}

// Gives each thread of a tile's row, which is half a warp, the total of that row.
template <class T, class Combine>
__device__ T row_reduce(const Tile<T>& tile, int i, Combine combine) {
  T value = combine(combine(tile.at[0][i], tile.at[1][i]), combine(tile.at[2][i], tile.at[3][i]));
  for (int distance = kSide / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Sums V, or dP for the summaries, under weights relative to the largest score so far. The maximum
// skips a NaN, which reaches the whole row through the total.
template <class T, bool summarizes>
__global__ void attend(Attention<T> a, Heads<T> result, int64_t tasks) {
  // Finite, so that a score of minus infinity weighs nothing even before there is another.
  constexpr T kLowest = std::numeric_limits<T>::lowest();
  for (int64_t index = blockIdx.x; index < tasks; index += gridDim.x) {
    Task t(index, a.heads, a.q.rows, false);
    Quad<T> top = {{kLowest, kLowest, kLowest, kLowest}}, total = {};
    Tile<T> sums;
    for (; t.other < a.keys_before(t.row + kTile); t.other += kTile) {
      Tile<T> tile = a.scores(t);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto larger = [](T x, T y) { return std::fmax(x, y); };
        const T highest = larger(top[i], row_reduce(tile, i, larger)),
                decay = std::exp(top[i] - highest);
        for (int j = 0; j < 4; ++j)
          tile.at[j][i] = std::exp(tile.at[j][i] - highest), sums.at[j][i] *= decay;
        top[i] = highest, total[i] = total[i] * decay + row_reduce(tile, i, Plus{});
      }
      if constexpr (summarizes) {
        const Tile<T> slopes = a.compare(a.grad, a.v, t);
        for_each([&](int i, int j) { sums.at[j][i] += tile.at[j][i] * slopes.at[j][i]; });
      } else {
        mix(sums, tile, a.v, t);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const T share = total[i] == 0 ? 0 : 1 / total[i];  // a query may see no key
      for (int j = 0; j < 4; ++j) sums.at[j][i] *= share;
      if constexpr (summarizes) {
        const Summary<T> summary = {top[i], share, row_reduce(sums, i, Plus{})};
        if (const int64_t query = t.row + sums.row(i); query < a.q.rows && sums.column(0) == 0)
          a.summaries[t.head * a.q.rows + query] = summary;
      }
    }
    if constexpr (!summarizes) store(sums, result, t);
  }
}

// The tasks of dQ come first, then those of dK and of dV.
template <class T>
__global__ void differentiate(Attention<T> a, Heads<T> dq, Heads<T> dk, Heads<T> dv) {
  const int64_t first_k = a.heads * dq.tiles(), first_v = first_k + a.heads * dk.tiles();
  for (int64_t index = blockIdx.x; index < first_v + a.heads * dv.tiles(); index += gridDim.x) {
    const bool by_key = index >= first_k, for_values = index >= first_v;
    Task t(index - (for_values ? first_v
                    : by_key   ? first_k
                               : 0),
           a.heads, by_key ? a.k.rows : a.q.rows, by_key);
    if (by_key && a.causal) t.other = t.row;
    Tile<T> sums;
    for (; t.other < (by_key ? a.q.rows : a.keys_before(t.row + kTile)); t.other += kTile) {
      Tile<T> tile = a.scores(t);
      const Tile<T> slopes = for_values ? Tile<T>() : a.compare(a.grad, a.v, t);
      for_each([&](int i, int j) {
        const int64_t query = by_key ? t.other + tile.column(j) : t.row + tile.row(i);
        const Summary<T> s = a.summaries[t.head * a.q.rows + std::min(query, a.q.rows - 1)];
        const T weight = std::exp(tile.at[j][i] - s.top) * s.share;
        tile.at[j][i] = for_values ? weight : weight * (slopes.at[j][i] - s.mean) * a.scale;
      });
      mix(sums, tile, Heads<T>(for_values ? a.grad : by_key ? a.q : a.k), t);
    }
    store(sums, Heads<T>(for_values ? dv : by_key ? dk : dq), t);
  }
}

template <class T>
void run_attention(const Call& call) {
  const auto of = [](const Array& x) -> Heads<T> {
    if (!x.defined) return {};
    const auto strides = x.strides, shape = x.shape;
    return {{x, strides[2], strides[3]}, strides[0], strides[1], shape[1], shape[2], shape[3]};
  };
  const auto in = call.in;
  const bool forward = call.out.size() == 1;
  const Attention<T> a = {of(in[0]),
                          of(in[1]),
                          of(in[2]),
                          of(in[3]),
                          of(forward ? Array() : in[4]),
                          in[0].shape[0] * in[0].shape[1],
                          call.attrs[kAttention.scale].to<T>(),
                          call.attrs[kAttention.is_causal],
                          reinterpret_cast<Summary<T>*>(call.scratch)};
  const Heads<T> first = of(call.out[0]);
  Grid grid = {a.heads * (forward ? first.tiles() : ceil_div(a.q.rows, kTile)), kBlock,
               Tile<T>::kSharedBytes};
  launch(forward ? attend<T, false> : attend<T, true>, grid, a, first, grid.blocks);
  if (forward) return;
  const Heads<T> dk = of(call.out[1]), dv = of(call.out[2]);
  grid.blocks = a.heads * (first.tiles() + dk.tiles() + dv.tiles());
  launch(differentiate<T>, grid, a, first, dk, dv);
}

}  // namespace

static const Registration kernels([] {
  const auto run = [](const Call& call) {
    dispatch_floating(widened(call.in[0].dtype), [&]<class T>() { run_attention<T>(call); });
  };
  const auto prepare = [](const Call& call) -> std::shared_ptr<const Prepared> {
    const auto shape = call.in[0].shape;
    return with_scratch(shape[0] * shape[1] * shape[2] * sizeof(Summary<double>));
  };
  register_kernel("attention", DeviceType::CUDA, {run, nullptr, kFloatDTypes});
  register_kernel("attention_backward", DeviceType::CUDA, {run, prepare, kFloatDTypes});
});

}  // namespace mg::cuda
