#pragma once

#include "core/fused.h"
#include "core/kernel.h"

namespace mg::cpu {

inline bool is_single(const Array& a) {
  for (int d = 0; d < a.rank(); ++d) {
    if (a.shape[d] != 1 && a.strides[d] != 0) return false;
  }
  return true;
}

// A fused program whose operands are single numbers, or else dense and laid out alike. So it can
// run on any of their elements, and on any thread, with no more scratch than some of the stack.
class FlatProgram {
 public:
  // The outputs come first. Unless `overwritten` is -1, that output is also the first input.
  FlatProgram(const FusedCode& code, std::span<const Array* const> operands, int overwritten);
  ~FlatProgram();

  // On `rows` runs of `count` elements, which lie `stride` apart.
  void run(void* const* data, int64_t first, int64_t count, int64_t rows, int64_t stride) const;

 private:
  struct Code;
  std::unique_ptr<const Code> code_;
};

}  // namespace mg::cpu
