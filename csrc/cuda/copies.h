#pragma once

#include "core/kernel.h"

namespace mg::cuda {

// Queues a copy between arrays of one dtype that have any strides. `from` broadcasts.
void copy(const Array& to, const Array& from);

}  // namespace mg::cuda
