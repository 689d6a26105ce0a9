#include "cpu/block_copy.h"

#include "cpu/simd/pack.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

template <class T, class Body>
inline void for_each_row(const BlockCopy<T>& copy, const Body& body) {
  const CopyAxis planes = copy.planes, rows = copy.rows;
  for (int64_t plane = 0; plane < planes.size; ++plane) {
    T* to = copy.to + plane * planes.to;
    const T* from = copy.from + plane * planes.from;
    for (int64_t row = 0; row < rows.size; ++row) body(to + row * rows.to, from + row * rows.from);
  }
}

template <class T, bool kAdd>
[[gnu::noinline]] void copy_elements(const BlockCopy<T>& copy) {
  const CopyAxis columns = copy.columns;
  for_each_row(copy, [&](T* to, const T* from) {
    for (int64_t left = columns.size; left > 0; --left, to += columns.to, from += columns.from) {
      *to = kAdd ? *to + *from : *from;
    }
  });
}

// Rows whose elements lie one or two apart. The last pack of a row is moved back to end with it;
// it is computed first, so that the overlap is not added twice.
template <class T, bool kAdd, int ToStep, int FromStep>
[[gnu::noinline]] void copy_rows(const BlockCopy<T>& copy) {
  with_longest_pack<T>(copy.columns.size, [&]<int N>() {
    const int64_t last = copy.columns.size - N;
    const auto value = [](const T* to, const T* from, int64_t i) {
      const Pack<T, N> v = load_pack<N, FromStep>(from + i * FromStep);
      return kAdd ? v + load_pack<N, ToStep>(to + i * ToStep) : v;
    };
    if (last == 0) {
      return for_each_row(
          copy, [&](T* to, const T* from) { store_pack<N, ToStep>(to, value(to, from, 0)); });
    }
    for_each_row(copy, [&](T* to, const T* from) {
      const Pack<T, N> tail = value(to, from, last);
      int64_t i = 0;
      do {
        store_pack<N, ToStep>(to + i * ToStep, value(to, from, i));
        i += N;
      } while (N == kLanes<T> && i < last);
      store_pack<N, ToStep>(to + last * ToStep, tail);
    });
  });
}

// N lanes from groups that lie `stride` apart. The intrinsics merge as they load, where GCC would
// queue for the one shuffle port.
template <int N, class T>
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

// Turns N source rows of one group each into kGroup rows of N lanes. The loads put each group in
// its place, which leaves only shuffles within groups.
template <class T, bool kAdd, int N>
inline void transpose_tile(T* to, int64_t to_stride, const T* from, int64_t from_stride) {
  constexpr int G = kGroup<T>;
  constexpr auto low = [](int i) { return i / G * G + i % G / 2 + i % 2 * N; };
  using Low = decltype(low);
  Pack<T, N> v[G];
  for (int i = 0; i < G; ++i) v[i] = load_groups<N>(from + i * from_stride, G * from_stride);
  for (int round = 1; round < G; round *= 2) {
    Pack<T, N> zipped[G];
    for (int i = 0; i < G / 2; ++i) {
      zipped[2 * i] = shuffle<N>(v[i], v[i + G / 2], low);
      zipped[2 * i + 1] = shuffle<N>(v[i], v[i + G / 2], [](int j) { return Low{}(j) + G / 2; });
    }
    for (int i = 0; i < G; ++i) v[i] = zipped[i];
  }
  for (int i = 0; i < G; ++i, to += to_stride) {
    store_pack<N>(to, kAdd ? v[i] + load_pack<N>(to) : v[i]);
  }
}

// The source is dense along `rows`, and the destination along `columns`.
template <class T, bool kAdd>
void transpose(T* to, const T* from, CopyAxis planes, CopyAxis rows, CopyAxis columns) {
  const int64_t tiled_rows = rows.size - rows.size % kGroup<T>;
  int64_t column = 0;
  while (columns.size - column >= kGroup<T>) {
    with_longest_pack<T>(columns.size - column, [&]<int N>() {
      if constexpr (N >= kGroup<T>) {
        for (int64_t plane = 0; plane < planes.size; ++plane) {
          T* to_plane = to + plane * planes.to + column;
          const T* from_plane = from + plane * planes.from + column * columns.from;
          for (int64_t row = 0; row < tiled_rows; row += kGroup<T>) {
            transpose_tile<T, kAdd, N>(to_plane + row * rows.to, rows.to, from_plane + row,
                                       columns.from);
          }
        }
        column += N;
      }
    });
  }
  if (column < columns.size) {
    copy_elements<T, kAdd>({to + column,
                            from + column * columns.from,
                            planes,
                            {columns.size - column, 1, columns.from},
                            {tiled_rows, rows.to, 1}});
  }
  if (tiled_rows < rows.size) {
    copy_elements<T, kAdd>({to + tiled_rows * rows.to,
                            from + tiled_rows,
                            planes,
                            {rows.size - tiled_rows, rows.to, 1},
                            columns});
  }
}

template <class T, bool kAdd>
void choose_loop(const BlockCopy<T>& copy) {
  const auto& [to, from, planes, rows, columns, accumulate] = copy;
  if (columns.to == 1) {
    if (columns.from == 1) return copy_rows<T, kAdd, 1, 1>(copy);
    if (columns.from == 2 && !kAdd) return copy_rows<T, false, 1, 2>(copy);
    if (rows.from == 1) return transpose<T, kAdd>(to, from, planes, rows, columns);
    if (planes.from == 1) return transpose<T, kAdd>(to, from, rows, planes, columns);
  } else if (columns.from == 1 && planes.to == 1) {
    return transpose<T, kAdd>(to, from, rows, columns, planes);
  } else if (columns.from == 1 && columns.to == 2 && kAdd) {
    return copy_rows<T, true, 2, 1>(copy);
  }
  copy_elements<T, kAdd>(copy);
}

template <class T>
void block_copy(const BlockCopy<T>& copy) {
  const auto& [to, from, planes, rows, columns, accumulate] = copy;
  if (planes.size <= 0 || rows.size <= 0 || columns.size <= 0) return;
  const auto loop = accumulate ? choose_loop<T, true> : choose_loop<T, false>;
  if (rows.to == columns.size * columns.to && rows.from == columns.size * columns.from) {
    return loop({to, from, planes, {}, {rows.size * columns.size, columns.to, columns.from}});
  }
  loop(copy);
}

}  // namespace

const BlockCopyTable& block_copy_table() {
  static constexpr BlockCopyTable table = {block_copy<float>, block_copy<double>};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
