#pragma once

#include "core/op.h"

// The operations of core/formulas.h: silu_op, silu_backward_op, and so on.
namespace mg {

#define FORMULA(name, ...) extern Primitive name##_op;
#include "core/formulas.h"

}  // namespace mg
