#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// Row to[i] of `out` gains row from[i] of `table`, times factors[i] if there are any, in order.
// The places are offsets in elements.
template <class T>
struct RowSums {
  T* out;
  const T* table;
  const int64_t *to, *from;
  const T* factors;
  int64_t count, width;
};

struct RowsTable {
  void (*f32)(const RowSums<float>&);
  void (*f64)(const RowSums<double>&);
};

MINIGRAD_SIMD_TABLE(RowsTable, rows_table)

}  // namespace mg::cpu
