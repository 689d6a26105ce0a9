#pragma once

// The header for C++ programs. docs/building.md lists the names that they can rely on.
#include "autograd/engine.h"
#include "core/context.h"
#include "model/model.h"
#include "ops/ops.h"

namespace mg {

// Registers the operations and the back ends. Call it once, before anything else.
void initialize();

// Adds the gradient of a loss of one element to that of each leaf, where grad_of() finds it.
inline void backward(const Tensor& loss) { backward({loss}, {Tensor()}, {}); }

}  // namespace mg
