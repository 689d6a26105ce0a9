#pragma once

#include <string_view>

#include "cpu/loops.h"

namespace mg::cpu {

// The best loop for an operation, "cast" included, whose last input has the dtype `input`.
// Raises if there is none.
Loop find_loop(std::string_view op, DType input, DType result);

}  // namespace mg::cpu
