#pragma once

#include "core/host_call.h"
#include "core/op.h"

namespace mg {

// Takes a contiguous tensor. Its payload is a HostCall.
extern Primitive host_call_op;

}  // namespace mg
