#pragma once

#include "cuda/axes.h"
#include "cuda/functions.h"

// What the kernels that visit each element of a result once have in common.
namespace mg::cuda {

// The dimensions of an array, fastest first.
inline SmallVector<int, 8> fastest_first(const Array& array) {
  SmallVector<int, 8> order;
  for (int d = array.rank() - 1; d >= 0; --d) {
    order.push_back(d);
    for (int i = order.size() - 1; i > 0 && array.strides[d] < array.strides[order[i - 1]]; --i) {
      std::swap(order[i], order[i - 1]);
    }
  }
  return order;
}

// Walks the first array in the order of its memory. The others broadcast to it.
template <int N>
Axes<N> broadcast_axes(std::span<const Array> arrays) {
  Axes<N> axes;
  for (int d : fastest_first(arrays[0])) {
    std::array<int64_t, N> steps = {};
    for (size_t i = 0; i < arrays.size(); ++i) {
      const int own = d - arrays[0].rank() + arrays[i].rank();
      if (own >= 0 && arrays[i].shape[own] != 1) steps[i] = arrays[i].strides[own];
    }
    axes.add(arrays[0].shape[d], steps);
  }
  return axes;
}

// How many of the first positions can go by aligned Packs of this width: none, or all but a tail.
template <class Walk>
int64_t packed_count(const Walk& axes, std::span<const Array> arrays, int width) {
  if (axes.rank == 0 || (axes.rank > 1 && axes.sizes[0] % width != 0)) return 0;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (axes.strides[0][i] == 0) continue;
    int64_t starts = reinterpret_cast<uintptr_t>(arrays[i].data) / item_size(arrays[i].dtype);
    for (int d = 1; d < axes.rank; ++d) starts |= axes.strides[d][i];
    if (axes.strides[0][i] != 1 || starts % width != 0) return 0;
  }
  return axes.count / width * width;
}

// A thread for each pack, or for each element that is left.
inline Grid packed_grid(int64_t count, int64_t packed, int width) {
  return thread_each(std::max(packed / width, count - packed));
}

}  // namespace mg::cuda
