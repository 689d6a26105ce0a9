#pragma once

#include <vector>

#include "core/kernel.h"
#include "core/small_vector.h"

namespace mg {

// A way to make one call as several, on blocks that do not depend on each other.
struct Cut {
  static constexpr int kWhole = -1;  // every block takes all of this input
  static constexpr int kSummed =
      -2;  // this output is the sum of those of the blocks, which have 32 bits or more

  SmallVector<int, 8> axes;  // of each input, then of each output. Those axes have one size.
  int64_t multiple = 1;      // shorter blocks would be slow
  bool is_cheap = true;      // or else many blocks would be, as each reads a large input whole
};
using Cuts = std::vector<Cut>;

// Along an axis of the first output, and of each operand that is not broadcast over it.
inline Cut cut_along(const Call& call, int axis) {
  Cut cut;
  for (std::span<const Array> arrays : {call.in, call.out}) {
    for (const Array& a : arrays) {
      const int own = axis + a.rank() - call.out[0].rank();
      cut.axes.push_back(own >= 0 && a.shape[own] > 1 ? own : Cut::kWhole);
    }
  }
  return cut;
}

// Along each axis from `begin` to `end`, but for one.
inline Cuts cuts_along(const Call& call, int begin, int end, int except = -1) {
  Cuts cuts;
  for (int axis = begin; axis < end; ++axis) {
    if (axis != except && call.out[0].shape[axis] > 1) cuts.push_back(cut_along(call, axis));
  }
  return cuts;
}

// For an operation that works along its attribute `dim`.
inline Cuts cuts_across_dim(const Call& call) {
  return cuts_along(call, 0, call.out[0].rank(), call.attrs[kAlong.dim]);
}

}  // namespace mg
