#pragma once

#include <array>

#include "cuda/launch.h"

namespace mg::cuda {

// Turns a position in chosen dimensions, in a chosen order, into an offset in each of N arrays.
// The host builds it, and a kernel takes it by value.
template <int N>
struct Axes {
  static constexpr int kMaxRank = 25;  // after joining; PyTorch's limit too

  struct Offsets {
    int64_t at[N];
    __device__ int64_t operator[](int i) const { return at[i]; }
  };

  // Adds a dimension outside those so far, joining it to the last if every array allows.
  void add(int64_t size, const std::array<int64_t, N>& steps) {
    count *= size;
    if (size == 1 || count == 0) return;
    bool adjacent = rank > 0;
    for (int i = 0; adjacent && i < N; ++i)
      adjacent = steps[i] == sizes[rank - 1] * strides[rank - 1][i];
    if (adjacent) return void(sizes[rank - 1] *= size);
    if (rank == kMaxRank) fail("a tensor on a GPU has at most ", kMaxRank, " separate dimensions");
    std::copy_n(steps.begin(), N, strides[rank]);
    sizes[rank++] = size;
  }

  __device__ Offsets operator()(int64_t position) const {
    Offsets offsets = {};
#pragma unroll 1  // which saves registers
    for (int d = 0; d < rank; ++d) {
      const int64_t outer = d + 1 < rank ? uint64_t(position) / uint64_t(sizes[d]) : 0;
      for (int i = 0; i < N; ++i) offsets.at[i] += (position - outer * sizes[d]) * strides[d][i];
      position = outer;
    }
    return offsets;
  }

  int64_t count = 1;
  int rank = 0;
  int64_t sizes[kMaxRank] = {}, strides[kMaxRank][N] = {};
};

// All dimensions of the first array but `skip`, in row-major order. The others have its rank.
template <class... Arrays>
Axes<1 + sizeof...(Arrays)> axes_without(int64_t skip, const Array& first,
                                         const Arrays&... others) {
  Axes<1 + sizeof...(Arrays)> axes;
  for (int d = first.rank() - 1; d >= 0; --d) {
    if (d != skip) axes.add(first.shape[d], {first.strides[d], others.strides[d]...});
  }
  return axes;
}

template <class... Arrays>
auto axes_of(const Array& first, const Arrays&... others) {
  return axes_without(-1, first, others...);
}

}  // namespace mg::cuda
