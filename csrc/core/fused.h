#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/attrs.h"

namespace mg {

// The payload of the "fused" operation: elementwise operations as one register program.
//
// Values are numbered: first the call's inputs, broadcast to the common shape of its outputs, then
// the result of each step. Output i receives value outputs[i], which is the result of a step; one
// value may go to several outputs. An output may occupy the very elements of an input (same
// address and strides), so at each position every input is read before any output is written.
struct FusedCode : Payload {
  static constexpr size_t kMaxSteps = 48;
  static constexpr size_t kMaxOperands = 24;  // inputs and outputs together

  struct Step {
    std::string_view op;  // the name of an operation tagged kElementwise, which cannot fail here
    DType dtype;          // of the result
    SmallVector<int, 3> arguments;
  };

  std::vector<Step> steps;
  std::vector<int> outputs;

  std::string describe() const override {
    std::string text;
    for (const Step& step : steps) text.append(text.empty() ? "" : " ").append(step.op);
    return text;
  }
};

}  // namespace mg
