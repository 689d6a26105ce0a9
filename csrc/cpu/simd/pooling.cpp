#include "cpu/pooling.h"

#include "cpu/simd/halves.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// The input positions of a window along one axis, a dilation apart, without the padding.
struct Taps {
  int64_t begin, end;
};

inline Taps taps_of(const PoolAxis& axis, int64_t output) {
  int64_t begin = output * axis.stride - axis.padding;
  const int64_t end = begin + (axis.kernel - 1) * axis.dilation + 1;
  while (begin < 0) begin += axis.dilation;
  return {begin, end < axis.input ? end : axis.input};
}

// The running maxima of N windows, and where each would be if it were in the first window.
template <class T, int N>
struct Maxima {
  using Indices = decltype(Pack<T, N>{} < Pack<T, N>{});

  Pack<T, N> values;
  Indices indices;

  Maxima(Pack<T, N> first, int32_t index) : values(first), indices(Indices{} + index) {}

  void update(Pack<T, N> v, int32_t index) {
    const auto wins = (v > values) | (v != v);
    values = wins ? v : values;
    indices = wins ? Indices{} + index : indices;
  }

  // The indices of neighbouring windows differ by `index_step`.
  void store(const MaxPool<T>& p, int64_t output, int index_step) const {
    store_pack<N>(p.values + output, values);
    store_pack<N>(p.indices + output, __builtin_convertvector(indices, Pack<int32_t, N>) +
                                          lane_numbers<int32_t, N>() * index_step);
  }
};

// The maxima of N windows. read(from) gives the element of each that `from` is of the first.
template <class T, int N, class Read>
[[gnu::always_inline]] inline Maxima<T, N> maxima_of(const MaxPool<T>& p, const T* x, Taps rows,
                                                     Taps columns, Read read) {
  const Pack<T, N> lowest = Pack<T, N>{} - static_cast<T>(__builtin_inf());
  if (rows.begin >= rows.end || columns.begin >= columns.end) return {lowest, -1};
  Maxima<T, N> maxima(lowest, rows.begin * p.width.input + columns.begin);
  for (int64_t h = rows.begin; h < rows.end; h += p.height.dilation) {
    const T* row = x + h * p.height.input_stride;
    for (int64_t w = columns.begin; w < columns.end; w += p.width.dilation) {
      maxima.update(read(row + w * p.width.input_stride), h * p.width.input + w);
    }
  }
  return maxima;
}

// N windows that lie Step elements apart.
template <class T, int N, int Step>
[[gnu::always_inline]] inline void pool_windows(const MaxPool<T>& p, const T* x, Taps rows,
                                                Taps columns, int index_step, int64_t output) {
  maxima_of<T, N>(p, x, rows, columns, load_pack<N, Step, T>)
      .store(p, output, rows.begin < rows.end ? index_step : 0);
}

// Calls body(i) for packs that cover [begin, end), which holds at least one. The last may overlap.
template <int N, class Body>
inline void for_each_pack(int64_t begin, int64_t end, const Body& body) {
  for (int64_t i = begin; i < end; i += N) body(i < end - N ? i : end - N);
}

// With lanes along dense channels.
template <class T, int N>
[[gnu::noinline]] void pool_across_channels(const MaxPool<T> p) {
  for (int64_t h = 0; h < p.height.output; ++h) {
    const Taps rows = taps_of(p.height, h);
    for (int64_t w = 0; w < p.width.output; ++w) {
      const Taps columns = taps_of(p.width, w);
      const int64_t pixel = h * p.height.output_stride + w * p.width.output_stride;
      for_each_pack<N>(0, p.channels, [&](int64_t c) {
        pool_windows<T, N, 1>(p, p.x + c, rows, columns, 0, pixel + c);
      });
    }
  }
}

// Output columns [begin, end) with any strides. Gathering a few channels into lanes spares the
// branches that one window alone would mispredict. Lanes without a channel repeat the first.
template <class T>
[[gnu::noinline]] void pool_gathering(const MaxPool<T> p, int64_t begin, int64_t end) {
  constexpr int N = kGroup<T>;
  for (int64_t c = 0; c < p.channels; c += N) {
    int64_t lanes[N];
    for (int i = 0; i < N; ++i) lanes[i] = c + i < p.channels ? c + i : c;
    const auto read = [&](const T* from) {
      Pack<T, N> v = {};
      for (int i = 0; i < N; ++i) v[i] = from[lanes[i] * p.input_channel_stride];
      return v;
    };
    for (int64_t h = 0; h < p.height.output; ++h) {
      for (int64_t w = begin; w < end; ++w) {
        const auto maxima =
            maxima_of<T, N>(p, p.x, taps_of(p.height, h), taps_of(p.width, w), read);
        const int64_t pixel = h * p.height.output_stride + w * p.width.output_stride;
        for (int i = 0; i < N; ++i) {
          p.values[pixel + lanes[i] * p.output_channel_stride] = maxima.values[i];
          p.indices[pixel + lanes[i] * p.output_channel_stride] = maxima.indices[i];
        }
      }
    }
  }
}

// Output columns [begin, end), whose windows have no padding at the sides, with lanes along them.
template <class T, int N, int Step>
[[gnu::noinline]] void pool_along_rows(const MaxPool<T> p, int64_t begin, int64_t end) {
  const int64_t span = (p.width.kernel - 1) * p.width.dilation + 1;
  for (int64_t c = 0; c < p.channels; ++c) {
    for (int64_t h = 0; h < p.height.output; ++h) {
      const Taps rows = taps_of(p.height, h);
      const int64_t row = c * p.output_channel_stride + h * p.height.output_stride;
      for_each_pack<N>(begin, end, [&](int64_t w) {
        const int64_t left = w * Step - p.width.padding;
        pool_windows<T, N, Step>(p, p.x + c * p.input_channel_stride, rows, {left, left + span},
                                 Step, row + w);
      });
    }
  }
}

// Windows of 2 x 2 side by side, the usual kind, are too small to repay loops over their taps.
inline bool halves(const PoolAxis& axis) {
  return axis.kernel == 2 && axis.stride == 2 && axis.padding == 0 && axis.dilation == 1 &&
         2 * axis.output <= axis.input;
}

template <class T, int N>
[[gnu::noinline]] void pool_two_by_two(const MaxPool<T> p) {
  for (int64_t c = 0; c < p.channels; ++c) {
    for (int64_t h = 0; h < p.height.output; ++h) {
      const T* upper = p.x + c * p.input_channel_stride + 2 * h * p.height.input_stride;
      const T* lower = upper + p.height.input_stride;
      const int64_t row = c * p.output_channel_stride + h * p.height.output_stride;
      for_each_pack<N>(0, p.width.output, [&](int64_t w) {
        const auto column = [&]<int kRight>(const T* from) {
          return shuffle<N>(load_pack<N>(from + 2 * w), load_pack<N>(from + 2 * w + N),
                            [](int i) { return 2 * i + kRight; });
        };
        Maxima<T, N> maxima(column.template operator()<0>(upper), 0);
        maxima.update(column.template operator()<1>(upper), 1);
        maxima.update(column.template operator()<0>(lower), p.width.input);
        maxima.update(column.template operator()<1>(lower), p.width.input + 1);
        maxima.indices += static_cast<int32_t>(2 * (h * p.width.input + w));
        maxima.store(p, row + w, 2);
      });
    }
  }
}

template <class T>
void max_pool(const MaxPool<T>& p) {
  const PoolAxis& width = p.width;
  if (p.channels > 1 && p.input_channel_stride == 1 && p.output_channel_stride == 1) {
    return with_longest_pack<T>(p.channels, [&]<int N>() { pool_across_channels<T, N>(p); });
  }
  int64_t begin = 0, end = 0;
  if (width.input_stride == 1 && width.output_stride == 1 && width.stride <= 2) {
    if (halves(p.height) && halves(width)) {
      return with_longest_pack<T>(width.output, [&]<int N>() { pool_two_by_two<T, N>(p); });
    }
    const int64_t reach = (width.kernel - 1) * width.dilation - width.padding;
    end = width.output;
    while (end > 0 && (end - 1) * width.stride + reach >= width.input) --end;
    while (begin < end && begin * width.stride < width.padding) ++begin;
    with_longest_pack<T>(end - begin, [&]<int N>() {
      width.stride == 1 ? pool_along_rows<T, N, 1>(p, begin, end)
                        : pool_along_rows<T, N, 2>(p, begin, end);
    });
  }
  if (begin > 0) pool_gathering(p, 0, begin);
  if (end < width.output) pool_gathering(p, end, width.output);
}

// Several vectors of channels at a time repay the loops over the window.
template <class S>
[[gnu::flatten]] void row_maxima(const RowMaxima& given) {
  constexpr int N = kLanes<float>, kHeld = 4;
  const RowMaxima p = given;
  const Taps rows = taps_of(p.height, p.row);
  for (int64_t w = 0; w < p.width.output; ++w) {
    const Taps columns = taps_of(p.width, w);
    const auto pool = [&]<int kCount>(int64_t c, int64_t lanes) {
      Vec<float> most[kCount];
      for (Vec<float>& v : most) v = splat(-__builtin_inff());
      for (int64_t i = rows.begin; i < rows.end; i += p.height.dilation) {
        for (int64_t j = columns.begin; j < columns.end; j += p.width.dilation) {
          const S* const from =
              static_cast<const S*>(p.x) + (i * p.width.input + j) * p.channels + c;
#pragma GCC unroll 4
          for (int k = 0; k < kCount; ++k) {
            const Vec<float> v = lanes == N ? load_pack<N>(from + k * N) : load_first(from, lanes);
            const Vec<float> larger = v > most[k] ? v : most[k];
            most[k] = v != v ? v : larger;
          }
        }
      }
      S* const to = static_cast<S*>(p.y) + w * p.channels + c;
#pragma GCC unroll 4
      for (int k = 0; k < kCount; ++k)
        lanes == N ? store_pack<N>(to + k * N, most[k]) : store_first(to, most[k], lanes);
    };
    int64_t c = 0;
    for (; c + kHeld * N <= p.channels; c += kHeld * N) pool.template operator()<kHeld>(c, N);
    for_vectors<float>(p.channels - c, [&](int64_t i, int64_t lanes) {
      pool.template operator()<1>(c + i, lanes);
    });
  }
}

template <class T>
void unpool(const Unpooling<T>& slab) {
  with_longest_pack<T, kLanes<T> / 2>(slab.columns, [p = slab]<int N>() {
    using Mask = typename Maxima<T, 2 * N>::Indices;
    const auto doubled = [](auto v) { return shuffle<2 * N>(v, v, [](int i) { return i / 2; }); };
    for (int64_t row = 0, h = 0; row < p.planes * p.rows; ++row, h = h + 1 < p.rows ? h + 1 : 0) {
      for_each_pack<N>(0, p.columns, [&](int64_t w) {
        const auto values = doubled(load_pack<N>(p.grad + row * p.columns + w));
        const auto at =
            doubled(load_pack<N>(p.indices + row * p.columns + w)) - lane_numbers<int32_t, 2 * N>();
        for (int lower = 0; lower < 2; ++lower) {
          const int64_t offset = 2 * (lower * p.columns + w);
          const auto chosen = at == static_cast<int32_t>(4 * h * p.columns + offset);
          store_pack<2 * N>(p.dx + 4 * row * p.columns + offset,
                            __builtin_convertvector(chosen, Mask) ? values : Pack<T, 2 * N>{});
        }
      });
    }
  });
}

// Lines [line, line + Lines) together, which repays reading the table, in packs of N along `inner`.
template <class T, int N, int Lines, bool backward, bool wide>
[[gnu::noinline]] void resample_lines(const Resampling<T> p, int64_t line, int64_t begin,
                                      int64_t end) {
  constexpr int64_t kAhead = 512 / sizeof(T);  // tuned on channels-last images that exceed L2
  const int64_t input_line = p.inputs * p.inner, output_line = p.outputs * p.inner;
  for (int64_t o = 0, reached = 0, done = 0; o < p.outputs; done += p.neighbours[o++].count) {
    const Neighbours<T>& around = p.neighbours[o];
    const int64_t shared = reached - around.first;  // inputs that earlier outputs have too
    reached = around.first + around.count;
    for (int64_t i = begin; i < end; i += N) {
      const int64_t output = line * output_line + o * p.inner + i;
      int64_t input = line * input_line + around.first * p.inner + i;
      Pack<T, N> values[Lines] = {};
#pragma GCC unroll 4
      for (int l = 0; l < Lines * backward; ++l) {
        values[l] = load_pack<N>(p.from + output + l * output_line);
      }
      for (int64_t k = 0; k < around.count; ++k, input += p.inner) {
        const T weight = wide ? p.weights[done + k] : around.weights[k < 3 ? k : 3];
#pragma GCC unroll 4
        for (int l = 0; l < Lines; ++l) {
          const int64_t at = input + l * input_line;
          if (N == kLanes<T>) __builtin_prefetch((backward ? p.to : p.from) + at + kAhead);
          if (backward) {
            const Pack<T, N> sum = k < shared ? load_pack<N>(p.to + at) : Pack<T, N>{};
            store_pack<N>(p.to + at, sum + values[l] * weight);
          } else {
            values[l] += load_pack<N>(p.from + at) * weight;
          }
        }
      }
#pragma GCC unroll 4
      for (int l = 0; l < Lines * !backward; ++l) {
        store_pack<N>(p.to + output + l * output_line, values[l]);
      }
    }
  }
}

// Covers `inner` from `begin` on with ever shorter packs.
template <class T, int Lines, int N = kLanes<T>>
void resample_from(const Resampling<T>& p, int64_t line, int64_t begin) {
  const int64_t end = p.inner / N * N;
  if (begin < end) {
    const auto run = [&]<bool wide>() {
      p.backward ? resample_lines<T, N, Lines, true, wide>(p, line, begin, end)
                 : resample_lines<T, N, Lines, false, wide>(p, line, begin, end);
    };
    p.weights ? run.template operator()<true>() : run.template operator()<false>();
  }
  if constexpr (N > 1) resample_from<T, Lines, (N > 4 ? 4 : 1)>(p, line, end);
}

template <class T>
void resample(const Resampling<T>& p) {
  int64_t line = 0;
  for (; line + 4 <= p.lines; line += 4) resample_from<T, 4>(p, line, 0);
  for (; line < p.lines; ++line) resample_from<T, 1>(p, line, 0);
}

}  // namespace

const PoolingTable& pooling_table() {
  static constexpr PoolingTable table = {
      {max_pool<float>, unpool<float>, resample<float>},
      {max_pool<double>, unpool<double>, resample<double>},
      {row_maxima<float>, row_maxima<Float16>, row_maxima<BFloat16>}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
