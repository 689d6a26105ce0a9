#pragma once

#include "core/kernel.h"
#include "cpu/block_copy.h"

namespace mg::cpu {

enum class Pass { Forward, InputGrad, WeightGrad };

inline CopyAxis reversed(CopyAxis axis) { return {axis.size, axis.from, axis.to}; }

// One spatial dimension of a convolution.
struct ConvAxis {
  int64_t input, output, kernel, stride, padding, dilation;

  int64_t span() const { return (kernel - 1) * dilation + 1; }
};

// The operands of any pass, under the names that they or their gradients have in the forward one.
struct Convolution {
  Convolution(Pass pass, const Call& call)
      : pass(pass),
        x(pass == Pass::InputGrad ? call.out[0] : call.in[pass == Pass::WeightGrad]),
        w(pass == Pass::WeightGrad ? call.out[0] : call.in[1]),
        y(pass == Pass::Forward ? call.out[0] : call.in[0]),
        attrs(call.attrs) {}

  int64_t groups() const { return attrs.integer(6); }
  ConvAxis axis(int d) const {
    return {x.shape[2 + d],   y.shape[2 + d],       w.shape[2 + d],
            attrs.integer(d), attrs.integer(2 + d), attrs.integer(4 + d)};
  }

  bool keeps_size() const {
    return attrs.integer(0) * attrs.integer(1) == 1 && x.shape[2] == y.shape[2] &&
           x.shape[3] == y.shape[3];
  }

  Pass pass;
  const Array &x, &w, &y;
  const Attrs& attrs;
};

struct ConvolutionPlan : Prepared {
  void (*run)(const Call&);
};

// Null unless each of many channels is filtered by itself.
std::shared_ptr<const Prepared> plan_depthwise(const Convolution& convolution);

}  // namespace mg::cpu
