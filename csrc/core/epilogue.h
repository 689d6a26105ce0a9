#pragma once

#include "core/fused.h"
#include "core/op.h"

namespace mg {

// The payload of the "with_epilogue" operation: a call, and a fused program on its first result.
//
// The operands are the call's inputs, the program's others, the program's outputs, and then the
// call's. Each operand of the program is a single number, or is laid out like that result.
struct EpilogueCode : Payload {
  const Op* op;
  Attrs attrs;
  size_t inputs;
  FusedCode program;  // its first input is the result
  int overwritten;    // if not -1, the result is no operand, and is made in this output's place
  Layout result;

  Array result_at(const Array& place) const {
    return {place.data, place.dtype, true, result.sizes(), result.strides};
  }
  std::string describe() const override { return concat(op->name, ", ", program.describe()); }
};

}  // namespace mg
