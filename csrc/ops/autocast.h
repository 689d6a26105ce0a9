#pragma once

#include <array>

#include "core/context.h"

// Autocast acts on public functions, in the binding, and apply() never looks at it. So its casts
// are recorded like any others, and gradient rules and replays are the same under any setting.
namespace mg {

// By device type. They count while autocast is off too, since an inner block inherits them.
inline constinit thread_local std::array autocast_dtypes = {DType::BFloat16, DType::Float16};

inline bool is_autocasting() { return context().autocast[0] || context().autocast[1]; }

// All that a trace has to be guarded on.
inline auto autocast_state() {
  return std::pair(std::to_array(context().autocast), autocast_dtypes);
}

// The cast of an argument. Until autocast ends, that of a weight is made once for all its uses,
// unless the weight changes. Each use has a history of its own, so their gradients add up in 32
// bits.
Tensor cast_argument(const Tensor& x, DType dtype);
void forget_casts();

// Turns autocast off until the end of the scope.
class WithoutAutocast {
  const Scoped<std::optional<DType>> cpu_{context().autocast[0], {}},
      cuda_{context().autocast[1], {}};
};

}  // namespace mg
