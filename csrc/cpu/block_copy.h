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

// The same between float32 and a 16-bit float. Widening into every second element may also rewrite
// those in between unchanged.
struct Conversion {
  void* to;
  const void* from;
  CopyAxis planes, rows, columns;
  int64_t partner = 0;
};

struct BlockCopyTable {
  void (*f32)(const BlockCopy<float>&);
  void (*f64)(const BlockCopy<double>&);
  void (*widen[2])(const Conversion&);  // from float16, and from bfloat16
  void (*narrow[2])(const Conversion&);
  // Each 4 bytes get a bfloat16, and above it the one that lies `partner` further on.
  void (*pair)(const Conversion&);
};

MINIGRAD_SIMD_TABLE(BlockCopyTable, block_copy_table)

}  // namespace mg::cpu
