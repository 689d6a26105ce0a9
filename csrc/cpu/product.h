#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "cpu/wanted.h"

namespace mg::cpu {

// C = A B on one thread, for blocks that fit the cache. Matrix products and convolutions are both
// made of these. The rows of B and C are contiguous, and a table of offsets may place them.
template <class T>
struct Product {
  int64_t rows, columns, depth;

  const T* a;
  int64_t a_stride;    // between rows
  int64_t a_step = 1;  // along the depth

  const T* b;
  int64_t b_stride = 0;
  const int64_t* b_offsets = nullptr;  // if given, replaces b_stride
  int64_t b_panel_stride = 0;          // between panels if B is packed, else 0

  T* c;
  int64_t c_stride = 0;
  const int64_t* c_offsets = nullptr;  // if given, replaces c_stride; such rows may overlap

  // What is added to the product as it is stored: C itself, or else at most one dense bias.
  bool accumulate = false;
  const T* row_bias = nullptr;
  const T* column_bias = nullptr;

  // For `outer`, with a_stride 1 and no b_offsets: room for kOuterRows x depth. The first tile of
  // a strip then copies its A here as it multiplies, and the other tiles read the copy.
  T* strip = nullptr;

  Wanted* wanted = nullptr;
};

// Rows of the tallest register tile of `outer`: a strip of A.
inline constexpr int kOuterRows = 6;
inline constexpr int kFewColumns = 4;

template <class T>
struct ProductLoops {
  int64_t lanes;
  int64_t panel;  // columns of the widest register tile, a multiple of `lanes`

  // Lanes run along the columns. B is depth x columns.
  void (*outer)(const Product<T>&);
  // Lanes run along the depth. B is columns x depth and not packed, and a_step is 1.
  void (*inner)(const Product<T>&);
  // For up to kFewColumns columns, which would leave most lanes of `outer` idle. B is depth x
  // columns, with `b_column` between those. The depth is at most 256, and A is dense along it or
  // along its rows.
  void (*few_columns)(const Product<T>&, int64_t b_column);
};

struct ProductTable {
  ProductLoops<float> f32;
  ProductLoops<double> f64;
  // Each element of A and B is a pair of bfloat16 along the depth. See has_pair_products().
  ProductLoops<float> pairs;
};

MINIGRAD_SIMD_TABLE(ProductTable, product_table)

}  // namespace mg::cpu
