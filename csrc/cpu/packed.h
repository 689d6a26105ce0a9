#pragma once

#include "core/op.h"

namespace mg::cpu {

// See Backend::packing().
Packing packing_for(const Op& op, const Call& call);

}  // namespace mg::cpu
