#pragma once

#include "core/host_call.h"
#include "core/op.h"

namespace mg {

// Takes a contiguous tensor. ints: the sizes that the result has before those of that tensor.
// scalars: whether an Executor makes the call even if nothing needs its result. payload: a
// HostCall.
extern Primitive host_call_op;

}  // namespace mg
