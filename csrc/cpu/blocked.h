#pragma once

#include "core/kernel.h"

namespace mg::cpu {

// Registers a kernel that knows no 16-bit floats, and has them widened and rounded around it, a
// block at a time. So autograd saves them as they are, which apply()'s own casts would not allow.
void register_widening(std::string_view op, Kernel kernel);

}  // namespace mg::cpu
