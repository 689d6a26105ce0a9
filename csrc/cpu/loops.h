#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/isa.h"

// The innermost loops of the elementwise kernels, which eager and fused calls share.
namespace mg::cpu {

// A two-dimensional piece of one operand. Steps count bytes.
struct Block {
  char* data;
  int64_t row_step;
  int64_t step;
};

// Computes blocks[0] from the blocks after it; rows and columns are at least 1. Unless a loop says
// otherwise, the elements of a row are adjacent, or for an input may be all the same one (step 0).
using Loop = void (*)(const Block* blocks, int64_t rows, int64_t columns);

// Rows of one name add up, so that each category of dtypes can have its own function.
struct ElementwiseOp {
  const char* name;
  bool divides;             // an integer zero in the last input is an error
  Loop loops[kDTypeCount];  // by the dtype of the last input
};

// Only the baseline table is complete. The others leave null what gains little from wide vectors.
struct ElementwiseTable {
  const ElementwiseOp *begin, *end;
  Loop casts[kDTypeCount][kDTypeCount];  // [to][from], for the pairs worth vectorizing
};

MINIGRAD_SIMD_TABLE(ElementwiseTable, elementwise_table)

}  // namespace mg::cpu
