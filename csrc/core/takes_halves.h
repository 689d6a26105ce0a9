#pragma once

namespace mg {

// Whether the back ends have loops of this elementwise operation for the 16-bit floats; apply()
// casts around the others. These are the common ones whose gradient is one step, so that it too is
// rounded once.
static constexpr bool takes_halves(const char* name) {
  // clang-format off
  constexpr const char* kNames[] = {
      "add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "where", "square", "square_backward",
      "relu", "relu_backward", "relu6", "relu6_in_place", "relu6_backward",
      "tanh", "tanh_backward", "tanh_bend", "sigmoid", "sigmoid_backward", "silu", "silu_backward",
      "gelu", "gelu_backward", "gelu_tanh", "gelu_tanh_backward"};
  // clang-format on
  for (const char* known : kNames) {
    int i = 0;
    while (name[i] && name[i] == known[i]) ++i;
    if (name[i] == known[i]) return true;
  }
  return false;
}

}  // namespace mg
