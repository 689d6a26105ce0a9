#pragma once

#include "core/kernel.h"

namespace mg::cuda {

// Batches of C = A B + bias in cuBLASLt, on tensor cores for the 16-bit floats. Sums have at least
// 32 bits. Its activations are not used: nothing promises that ReLU keeps NaN, and GELU is the
// approximation.
class LibraryProduct {
 public:
  // A matrix as it lies in memory: column-major, perhaps to be transposed.
  struct Operand {
    bool is_transposed;
    int64_t leading, batch_stride;
  };
  struct Problem {
    DType dtype;
    int64_t batches, rows, columns, depth;
    Operand a, b, c;
    bool has_bias;  // a dense one, with an element for each row
  };

  // Null without the library.
  static std::unique_ptr<const LibraryProduct> make(const Problem& problem);
  virtual ~LibraryProduct() = default;

  // Queues the product, unless the library has no algorithm for it at these addresses.
  virtual bool run(Device device, const void* a, const void* b, const void* bias,
                   void* c) const = 0;
};

}  // namespace mg::cuda
