#pragma once

#include "ops/ops.h"

// What convolution and pooling share, since both slide a window over images.
namespace mg {

// How many times a window fits along one side of the padded input. Raises if it does not fit.
Dim window_count(Inference& c, Dim size, Dim window, int64_t stride, int64_t padding,
                 int64_t dilation, bool ceil_mode = false);

// The primitives take batches, so a single image goes in as a batch of one, and comes out again.
Tensor batched(std::string_view op, const Tensor& x);
Tensor unbatched(const Tensor& y);

}  // namespace mg
