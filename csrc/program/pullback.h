#pragma once

#include "autograd/engine.h"
#include "program/program.h"

// The gradient of control flow in a plan. Which operations ran is known only after the run, so the
// backward node runs the loop or branch again on the tape, with the same random key, and goes back
// through that.
namespace mg {

extern Primitive pullback_op;

// The gradient rule of any operation that has kManyGradients and expands on real tensors.
Tensor gradient_by_running_again(Backward& b, size_t input);

// For a kernel that works on tensors: wraps its arrays, and copies what `body` returns to the
// outputs.
void run_on_tensors(const Call& call,
                    const std::function<Tensors(const Tensors& in, const Tensors& out)>& body);

}  // namespace mg
