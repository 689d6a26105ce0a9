#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

struct CopyAxis {
  int64_t size = 1, to = 0, from = 0;  // the extent, and its stride on each side
};

// A copy of up to three dimensions on one thread, which packs the operands of a Product. Any
// strides work. It is vectorized if each side has an axis of stride 1, and for every second column.
// When it accumulates into every second column, it may rewrite the elements in between unchanged,
// unless they belong to other planes.
template <class T>
struct BlockCopy {
  T* to;
  const T* from;
  CopyAxis planes = {}, rows = {}, columns = {};
  bool accumulate = false;
};

struct BlockCopyTable {
  void (*f32)(const BlockCopy<float>&);
  void (*f64)(const BlockCopy<double>&);
};

MINIGRAD_SIMD_TABLE(BlockCopyTable, block_copy_table)

}  // namespace mg::cpu
