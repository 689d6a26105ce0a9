#include "cpu/block_copy.h"

#include "cpu/simd/halves.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

using MINIGRAD_ISA::load_pack;

// A source whose elements are two bfloat16 each.
struct Pairs {
  const BFloat16* low;
  int64_t partner;

  Pairs operator+(int64_t offset) const { return {low + offset, partner}; }
};

template <int N>
inline Pack<float, N> paired(Pack<float, N> low, Pack<float, N> high) {
  return Pack<float, N>(Pack<uint32_t, N>(low) >> 16 | Pack<uint32_t, N>(high));
}

template <int N, int Step = 1>
inline Pack<float, N> load_pack(Pairs from) {
  return paired<N>(load_pack<N, Step>(from.low), load_pack<N, Step>(from.low + from.partner));
}

// N lanes from groups that lie `stride` apart. The intrinsics merge as they load, where GCC would
// queue for the one shuffle port.
template <int N, Plain T>
inline Pack<T, N> load_groups(const T* from, int64_t stride) {
  const auto group = [&](int i) { return load_pack<kGroup<T>>(from + i * stride); };
  if constexpr (N == kGroup<T>) {
    return group(0);
#if defined(__AVX2__)
  } else if constexpr (N == 2 * kGroup<T>) {
    return Pack<T, N>(_mm256_set_m128(__m128(group(1)), __m128(group(0))));
#endif
#if defined(__AVX512F__)
  } else if constexpr (N == 4 * kGroup<T>) {
    __m512 v = _mm512_castps256_ps512(__m256(load_groups<N / 2>(from, stride)));
    v = _mm512_mask_broadcast_f32x4(v, 0x0f00, __m128(group(2)));
    return Pack<T, N>(_mm512_mask_broadcast_f32x4(v, 0xf000, __m128(group(3))));
#endif
  } else {
    const auto low = load_groups<N / 2>(from, stride);
    const auto high = load_groups<N / 2>(from + N / 2 / kGroup<T> * stride, stride);
    return shuffle<N>(low, high, [](int i) { return i; });
  }
}

template <int N, Half H>
inline Pack<float, N> load_groups(const H* from, int64_t stride) {
  Pack<uint64_t, N / 4> groups = {};
#pragma GCC unroll 4
  for (int i = 0; i < N / 4; ++i) {
    uint64_t group;
    __builtin_memcpy(&group, from + i * stride, sizeof group);
    groups[i] = group;
  }
  return widen<H, N>(HalfBits<N>(groups));
}

template <int N>
inline Pack<float, N> load_groups(Pairs from, int64_t stride) {
  return paired<N>(load_groups<N>(from.low, stride),
                   load_groups<N>(from.low + from.partner, stride));
}

// One vector, from kFirst on, of a[0], b[0], c[0], a[1] and so on.
template <int kFirst>
inline Vec<float> interleaved(Vec<float> a, Vec<float> b, Vec<float> c) {
  const Vec<float> two = shuffle<kLanes<float>>(
      a, b, [](int i) { return (kFirst + i) / 3 + ((kFirst + i) % 3 == 1) * kLanes<float>; });
  return shuffle<kLanes<float>>(
      two, c, [](int i) { return (kFirst + i) % 3 == 2 ? kLanes<float> + (kFirst + i) / 3 : i; });
}

// The values pass through registers as T.
template <class T, bool kAdd, class To, class From>
struct Copy {
  To* to;
  From from;
  CopyAxis planes, rows, columns;

  // That is only ever into a thread's own scratch.
  static constexpr bool kWidens = !__is_same(From, const T*);

  void run() const {
    if (planes.size <= 0 || rows.size <= 0 || columns.size <= 0) return;
    if constexpr (kWidens) {
      if (columns.size == 1 && rows.from == 1 && rows.to == 2)
        return Copy{to, from, planes, {}, rows}.template copy_rows<2, 1>();
    }
    if (rows.to == columns.size * columns.to && rows.from == columns.size * columns.from) {
      const CopyAxis all = {rows.size * columns.size, columns.to, columns.from};
      return Copy{to, from, planes, {}, all}.choose_loop();
    }
    choose_loop();
  }

  void choose_loop() const {
    if (columns.to == 1) {
      if (columns.from == 1) return copy_rows<1, 1>();
      if constexpr (!kAdd) {
        if (columns.from == 2) return copy_rows<1, 2>();
      }
      if constexpr (!kAdd && __is_same(To, float)) {
        if (rows.from == 1 && rows.size >= kLanes<T> && rows.to == 3 && columns.size == 3)
          return interleave_three();
      }
      if (rows.from == 1) return transpose();
      if (planes.from == 1) return Copy{to, from, rows, planes, columns}.transpose();
    } else if (columns.from == 1 && planes.to == 1) {
      return Copy{to, from, rows, columns, planes}.transpose();
    } else if constexpr (kAdd) {
      if (columns.from == 1 && columns.to == 2) return copy_rows<2, 1>();
    }
    copy_elements();
  }

  template <class Body>
  void for_each_row(const Body& body) const {
    const Copy c = *this;  // which the stores cannot alias
    for (int64_t plane = 0; plane < c.planes.size; ++plane) {
      To* const to_plane = c.to + plane * c.planes.to;
      const From from_plane = c.from + plane * c.planes.from;
      for (int64_t row = 0; row < c.rows.size; ++row)
        body(to_plane + row * c.rows.to, from_plane + row * c.rows.from);
    }
  }

  template <int N, int Step = 1>
  static Pack<T, N> result(const To* at, Pack<T, N> v) {
    if constexpr (kAdd) v += load_pack<N, Step>(at);
    return v;
  }

  [[gnu::noinline]] void copy_elements() const {
    for_each_row([axis = columns](To* out, From in) {
      for (int64_t left = axis.size; left > 0; --left, out += axis.to, in = in + axis.from)
        store_pack<1>(out, result<1>(out, load_pack<1>(in)));
    });
  }

  // Rows whose elements lie one or two apart. The last pack of a row is moved back to end with it;
  // it is computed first, so that the overlap is not added twice.
  template <int ToStep, int FromStep>
  [[gnu::noinline]] void copy_rows() const {
    with_longest_pack<T>(columns.size, [&]<int N>() {
      const int64_t last = columns.size - N;
      const auto value = [](const To* out, From in, int64_t i) {
        return result<N, ToStep>(out + i * ToStep, load_pack<N, FromStep>(in + i * FromStep));
      };
      if (last == 0) {
        return for_each_row(
            [&](To* out, From in) { store_pack<N, ToStep>(out, value(out, in, 0)); });
      }
      for_each_row([&](To* out, From in) {
        const Pack<T, N> tail = value(out, in, last);
        int64_t i = 0;
        do {
          store_pack<N, ToStep>(out + i * ToStep, value(out, in, i));
          i += N;
        } while (N == kLanes<T> && i < last);
        store_pack<N, ToStep>(out + last * ToStep, tail);
      });
    });
  }

  // The colours of an image are too few for a transposition.
  [[gnu::noinline]] void interleave_three() const {
    constexpr int N = kLanes<T>;
    const Copy c = *this;
    for (int64_t plane = 0; plane < c.planes.size; ++plane) {
      for (int64_t next = 0; next < c.rows.size; next += N) {
        const int64_t row = next + N < c.rows.size ? next : c.rows.size - N;
        const From in = c.from + (plane * c.planes.from + row);
        const Vec<T> red = load_pack<N>(in), green = load_pack<N>(in + c.columns.from),
                     blue = load_pack<N>(in + 2 * c.columns.from);
        To* const out = c.to + plane * c.planes.to + 3 * row;
        store(out, interleaved<0>(red, green, blue));
        store(out + N, interleaved<N>(red, green, blue));
        store(out + 2 * N, interleaved<2 * N>(red, green, blue));
      }
    }
  }

  // Turns N source rows of one group each into kGroup rows of N lanes. The loads put each group in
  // its place, which leaves only shuffles within groups.
  template <int N>
  static void transpose_groups(To* out, int64_t out_stride, From in, int64_t in_stride) {
    constexpr int G = kGroup<T>;
    constexpr auto low = [](int i) { return i / G * G + i % G / 2 + i % 2 * N; };
    using Low = decltype(low);
    Pack<T, N> v[G];
    for (int i = 0; i < G; ++i) v[i] = load_groups<N>(in + i * in_stride, G * in_stride);
    for (int round = 1; round < G; round *= 2) {
      Pack<T, N> zipped[G];
      for (int i = 0; i < G / 2; ++i) {
        zipped[2 * i] = shuffle<N>(v[i], v[i + G / 2], low);
        zipped[2 * i + 1] = shuffle<N>(v[i], v[i + G / 2], [](int j) { return Low{}(j) + G / 2; });
      }
      for (int i = 0; i < G; ++i) v[i] = zipped[i];
    }
    for (int i = 0; i < G; ++i, out += out_stride) store_pack<N>(out, result<N>(out, v[i]));
  }

  // It reads each cache line once, so it does not mind if they all fall in one set.
  static void transpose_vectors(To* out, int64_t out_stride, From in, int64_t in_stride) {
    constexpr int N = kLanes<T>;
    Vec<T> v[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i, in = in + in_stride) v[i] = load_pack<N>(in);
    transpose_square<T>(v);
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i, out += out_stride) store_pack<N>(out, result<N>(out, v[i]));
  }

  // The source is dense along `rows`, and the destination along `columns`. Unless it adds, a last
  // tile that is not whole moves back to overlap the one before.
  [[gnu::noinline]] void transpose() const {
    constexpr int G = kGroup<T>;
    const Copy c = *this;
    const int64_t last = rows.size - G;
    const int64_t tiled_rows = !kAdd && last >= 0 ? rows.size : rows.size - rows.size % G;
    int64_t column = 0;
    while (columns.size - column >= G) {
      with_longest_pack<T>(columns.size - column, [&]<int N>() {
        if constexpr (N >= G) {
          for (int64_t plane = 0; plane < c.planes.size; ++plane) {
            To* const out = c.to + plane * c.planes.to + column;
            const From in = c.from + (plane * c.planes.from + column * c.columns.from);
            int64_t next = 0;
            if constexpr (N == kLanes<T> && N > 2 * G) {
              for (; next + N <= tiled_rows; next += N)
                transpose_vectors(out + next * c.rows.to, c.rows.to, in + next, c.columns.from);
            }
            for (; next < tiled_rows; next += G) {
              const int64_t row = next < last ? next : last;
              transpose_groups<N>(out + row * c.rows.to, c.rows.to, in + row, c.columns.from);
            }
          }
          column += N;
        }
      });
      if (!kAdd && column < columns.size && columns.size - column < G) column = columns.size - G;
    }
    if (column < columns.size) {
      Copy{to + column,
           from + column * columns.from,
           planes,
           {columns.size - column, 1, columns.from},
           {tiled_rows, rows.to, 1}}
          .copy_elements();
    }
    if (tiled_rows < rows.size) {
      Copy{to + tiled_rows * rows.to,
           from + tiled_rows,
           planes,
           {rows.size - tiled_rows, rows.to, 1},
           columns}
          .copy_elements();
    }
  }
};

template <class T>
void block_copy(const BlockCopy<T>& c) {
  c.accumulate ? Copy<T, true, T, const T*>{c.to, c.from, c.planes, c.rows, c.columns}.run()
               : Copy<T, false, T, const T*>{c.to, c.from, c.planes, c.rows, c.columns}.run();
}

template <class To, class From>
void convert_block(const Conversion& c) {
  Copy<float, false, To, const From*>{static_cast<To*>(c.to), static_cast<const From*>(c.from),
                                      c.planes, c.rows, c.columns}
      .run();
}

void pair_block(const Conversion& c) {
  const Pairs from = {static_cast<const BFloat16*>(c.from), c.partner};
  Copy<float, false, float, Pairs>{static_cast<float*>(c.to), from, c.planes, c.rows, c.columns}
      .run();
}

}  // namespace

const BlockCopyTable& block_copy_table() {
  static constexpr BlockCopyTable table = {
      block_copy<float>,
      block_copy<double>,
      {convert_block<float, Float16>, convert_block<float, BFloat16>},
      {convert_block<Float16, float>, convert_block<BFloat16, float>},
      kVectorBytes == 64 ? pair_block : nullptr};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
