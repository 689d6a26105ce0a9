#pragma once

#include "core/kernel.h"

namespace mg::cpu {

// Dropout of the `count` elements that start at position `first` of a tensor. `out` may be `x`.
template <class T>
void drop(T* out, const T* x, int64_t first, int64_t count, const Array& key, double p);

}  // namespace mg::cpu
