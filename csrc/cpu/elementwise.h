#pragma once

#include <string_view>

#include "cpu/loops.h"

namespace mg::cpu {

// The best loop for an operation, "cast" included, whose last input has the dtype `input`.
// A cast to the same dtype takes blocks of any steps. Raises if there is no such loop.
Loop find_loop(std::string_view op, DType input, DType result);

}  // namespace mg::cpu
