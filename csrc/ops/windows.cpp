#include "ops/windows.h"

namespace mg {

Dim window_count(Inference& c, Dim size, Dim window, int64_t stride, int64_t padding,
                 int64_t dilation, bool ceil_mode) {
  const Dim room = size + 2 * padding - (dilation * (window - 1) + 1);
  Dim count = floor_divide(ceil_mode ? room + (stride - 1) : room, stride) + 1;
  // The last window has to start within the input.
  if (ceil_mode) count = 0 - max(0 - count, floor_divide(0 - size - padding, stride));
  if (known_less(count, 1) || known_less(size, 1)) {
    c.fail("a window of size ", window, " with dilation ", dilation, " and padding ", padding,
           " does not fit in an input of shape ", c.in[0]->shape);
  }
  return count;
}

Tensor batched(std::string_view op, const Tensor& x) {
  if (x->rank() == 3) return unsqueeze(x, 0);
  if (x->rank() != 4)
    fail(op, ": expected an input of shape (N, C, H, W) or (C, H, W), got ", x->shape);
  return x;
}

Tensor unbatched(const Tensor& y) { return as_new(select(y, 0, 0)); }

}  // namespace mg
