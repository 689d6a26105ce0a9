#pragma once

#include "core/sort_key.h"
#include "cuda/axes.h"

// Work along one dimension, and the sort on which scatters and permutations are built too.
namespace mg::cuda {

// The lines that run along a dimension, numbered in row-major order.
struct Lines {
  int64_t count = 1, length;
  int64_t inner = 1;  // the product of the sizes after the dimension

  Lines(const Array& x, int64_t dim) : length(x.shape[dim]) {
    for (int d = 0; d < x.rank(); ++d) {
      if (d != dim) count *= x.shape[d];
      if (d > dim) inner *= x.shape[d];
    }
  }

  struct Place {
    int64_t line, step;
  };
  // Where element i lies in a contiguous array that has `steps` elements along the dimension.
  __device__ Place place(int64_t i, int64_t steps) const {
    const int64_t row = i / inner;
    return {row / steps * inner + i % inner, row % steps};
  }
};

// Queues a sort of each line of x, which is not empty. The entries that it returns lie line after
// line in the scratch, which must have sort_bytes(). An integer is its own key.
const Entry* sort_lines(const Array& x, int64_t dim, bool descending, std::byte* scratch);
size_t sort_bytes(const Lines& lines);

}  // namespace mg::cuda
