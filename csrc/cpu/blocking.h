#pragma once

// What the matrix product and the convolutions share to cut their work into blocks.

#include <algorithm>
#include <utility>

#include "core/kernel.h"
#include "cpu/axes.h"
#include "cpu/block_copy.h"
#include "cpu/product.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {

// Multiply-adds that repay handing a task to another core: about 5 us of them.
inline constexpr int64_t kTaskWork = 1 << 18;

// Of the widest vector on any instruction set.
inline constexpr int64_t kMostLanes = 16;

inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// An extent cut into pieces of one size, but for a shorter last one. There is always a piece.
struct Split {
  int64_t total = 0, size = 1, count = 1;

  // Pieces as even as they can be, of about `limit` at most, and a multiple of `multiple`.
  static Split at_most(int64_t total, int64_t limit, int64_t multiple = 1) {
    return into(total, ceil_div(total, std::max<int64_t>(limit, 1)), multiple);
  }
  static Split into(int64_t total, int64_t pieces, int64_t multiple = 1) {
    if (total == 0) return {};
    const int64_t size = round_up(ceil_div(total, std::max<int64_t>(pieces, 1)), multiple);
    return {total, size, ceil_div(total, size)};
  }

  int64_t begin(int64_t piece) const { return piece * size; }
  int64_t length(int64_t piece) const { return std::min(size, total - piece * size); }
  int64_t end(int64_t piece) const { return begin(piece) + length(piece); }
};

// Removes and returns the last digit of a mixed-radix index.
inline int64_t take_digit(int64_t& index, int64_t radix) {
  if (radix == 1) return 0;  // spares small calls a division
  const int64_t digit = index % radix;
  index /= radix;
  return digit;
}

// Appends an aligned buffer to scratch of `size` elements, and returns its offset.
template <class T>
int64_t reserve(int64_t& size, int64_t count) {
  const int64_t offset = size;
  size += round_up(count, kAlignment / sizeof(T));
  return offset;
}

template <class T>
const ProductLoops<T>& product_loops(bool pairs = false) {
  if constexpr (sizeof(T) == 4) {
    if (pairs) return product_table().pairs;
  }
  return loops_for<T>(product_table());
}

inline void copy_block(const BlockCopy<float>& copy) { block_copy_table().f32(copy); }
inline void copy_block(const BlockCopy<double>& copy) { block_copy_table().f64(copy); }

// A place in an operand of any float dtype. With a partner, it is read as pairs of bfloat16.
struct Elements {
  Elements(void* data, DType dtype, int64_t partner = 0)
      : data(static_cast<char*>(data)), dtype(dtype), partner(partner) {}
  Elements(const Array& array, int64_t partner = 0) : Elements(array.data, array.dtype, partner) {}
  Elements(float* data) : Elements(data, DType::Float32) {}
  Elements(double* data) : Elements(data, DType::Float64) {}

  Elements operator+(int64_t n) const { return {data + n * item_size(dtype), dtype, partner}; }
  bool starts_word() const { return reinterpret_cast<uintptr_t>(data) % 4 == 0; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  char* data;
  DType dtype;
  int64_t partner;
};

inline void want(Wanted& wanted, Elements first, int64_t count, int64_t rows = 1,
                 int64_t stride = 0) {
  const int64_t item = item_size(first.dtype);
  if (count == stride) count *= std::exchange(rows, 1);
  if (wanted.count < Wanted::kMost && count > 0 && rows > 0)
    wanted.parts[wanted.count++] = {first.data, rows, count * item, stride * item};
}

// Copies from an operand to scratch, which holds the type that computes for it.
template <class T>
void read_block(T* to, Elements from, CopyAxis planes, CopyAxis rows, CopyAxis columns) {
  if (!is_half(from.dtype))
    return copy_block(BlockCopy<T>{to, from.as<T>(), planes, rows, columns});
  const auto is_even = [](CopyAxis axis) { return axis.size == 1 || axis.from % 2 == 0; };
  if (from.partner == 1 && from.starts_word() && is_even(planes) && is_even(rows) &&
      is_even(columns)) {  // the pairs are there already
    planes.from /= 2, rows.from /= 2, columns.from /= 2;
    return copy_block(BlockCopy<T>{to, from.as<T>(), planes, rows, columns});
  }
  const BlockCopyTable& table = block_copy_table();
  (from.partner ? table.pair : table.widen[from.dtype == DType::BFloat16])(
      {to, from.data, planes, rows, columns, from.partner});
}

template <class T>
void write_block(Elements to, const T* from, CopyAxis planes, CopyAxis rows, CopyAxis columns) {
  if (!is_half(to.dtype)) return copy_block(BlockCopy<T>{to.as<T>(), from, planes, rows, columns});
  block_copy_table().narrow[to.dtype == DType::BFloat16]({to.data, from, planes, rows, columns});
}

// Ends a kernel that has summed into `sums`, which may be the result itself, and into `count` more
// arrays of that size, which follow each other at `others`.
template <class T>
void add_shares(const Array& result, T* sums, const T* others, int64_t count) {
  constexpr int64_t grain = 4096;  // a piece of the result stays in L1 while the shares are added
  const int64_t size = count > 0 || sums != result.data ? result.numel() : 0;
  parallel_for(size, grain, [&](int64_t begin, int64_t end) {
    const CopyAxis piece = {end - begin, 1, 1};
    copy_block(BlockCopy<T>{sums + begin, others + begin, {}, {count, 0, size}, piece, true});
    if (sums != result.data) write_block(Elements(result) + begin, sums + begin, {}, {}, piece);
  });
}

// Rows of a transposed A that are packed at a time: whole strips, and whole cache lines.
inline constexpr int64_t kPackedRows = 48;

// `outer` for an A with a_stride 1 whose steps are so long that each would miss the cache.
// `packed` has room for kPackedRows x depth. There must be no row bias.
template <class T>
void outer_packing_a(const ProductLoops<T>& loops, const Product<T>& whole, T* packed) {
  Product<T> part = whole;
  if (whole.columns >= loops.panel) {
    part.strip = packed;
    return loops.outer(part);
  }
  // Narrow tiles have too little arithmetic to hide the copying behind.
  const CopyAxis depth = {whole.depth, kPackedRows, whole.a_step};
  part.a = packed;
  part.a_step = kPackedRows;
  for (int64_t row = 0; row < whole.rows; row += kPackedRows) {
    part.rows = std::min(kPackedRows, whole.rows - row);
    copy_block(BlockCopy<T>{packed, whole.a + row, {}, depth, {part.rows, 1, 1}});
    part.c = whole.c + row * whole.c_stride;
    if (whole.c_offsets) part.c_offsets = whole.c_offsets + row;
    loops.outer(part);
  }
}

// A bias as a Product takes it: null if absent, and copied to `spare` unless it is dense and of T.
template <class T>
const T* dense_bias(const Array& bias, T* spare) {
  if (!bias.defined) return nullptr;
  if (bias.is_contiguous() && !is_half(bias.dtype)) return bias.as<T>();
  read_block(spare, bias, {}, {}, {bias.shape[0], 1, bias.strides[0]});
  return spare;
}

}  // namespace mg::cpu
