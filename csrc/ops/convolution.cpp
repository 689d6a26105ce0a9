#include "autograd/engine.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

// Beyond this, sums of sizes and offsets could overflow the kernels' tables.
constexpr int64_t kMaxSetting = INT32_MAX / 4;

void check_settings(std::string_view op, const char* name, Pair values, int64_t least) {
  for (int64_t value : values) {
    if (value < least || value > kMaxSetting) {
      fail(op, ": expected a ", name, " between ", least, " and ", kMaxSetting, ", got ", values);
    }
  }
}

// How many times a window fits along one side of the padded input.
Dim window_count(Inference& c, Dim size, Dim window, int64_t stride, int64_t padding,
                 int64_t dilation, bool ceil_mode = false) {
  const Dim room = size + 2 * padding - (dilation * (window - 1) + 1);
  Dim count = floor_divide(ceil_mode ? room + (stride - 1) : room, stride) + 1;
  // The last window has to start within the input.
  if (ceil_mode) count = 0 - max(0 - count, floor_divide(0 - size - padding, stride));
  if (known_less(count, 1) || known_equal(size, 0)) {
    c.fail("a window of size ", window, " with dilation ", dilation, " and padding ", padding,
           " does not fit in an input of shape ", c.in[0]->shape);
  }
  return count;
}

// The attributes of a backward operation: the forward ones, then the shape of the result.
Attrs with_shape(const Attrs& forward, size_t count, const Dims& shape) {
  Attrs attrs{.ints = Dims(std::span<const Dim>(forward.ints).first(count))};
  attrs.ints.append(shape);
  return attrs;
}

Dims shape_in(const Attrs& attrs) { return Dims(std::span<const Dim>(attrs.ints).last(4)); }

void infer_image_gradient(Inference& c) {
  image_result(c, shape_in(c.attrs), c.in[0]->dtype, *c.in[0]);
}

// ---- Convolution. ints: stride, padding and dilation for height and width, then groups. ----

constexpr size_t kConvolutionInts = 7;

void infer_conv2d(Inference& c) {
  const Tensor &x = c.in[0], &weight = c.in[1], &bias = c.in[2];
  const DType dtype = c.floats({0, 1, 2});
  const int64_t groups = c.attrs.integer(6);
  const Dim filters = weight->shape[0];
  if (known_different(x->shape[1], weight->shape[1] * groups)) {
    c.fail("a weight of shape ", weight->shape, " with groups=", groups, " needs ",
           weight->shape[1] * groups, " input channels, got shape ", x->shape);
  }
  if (known_different(floor_divide(filters, groups) * groups, filters) ||
      known_equal(weight->numel(), 0)) {
    c.fail("a weight of shape ", weight->shape, " does not make ", groups, " groups of filters");
  }
  if (bias && known_different(bias->shape, {filters})) {
    c.fail("expected a bias of shape (", filters, ",), got ", bias->shape);
  }
  Dims shape = {x->shape[0], filters};
  for (int side = 0; side < 2; ++side) {
    shape.push_back(window_count(c, x->shape[2 + side], weight->shape[2 + side],
                                 c.attrs.integer(side), c.attrs.integer(2 + side),
                                 c.attrs.integer(4 + side)));
  }
  image_result(c, shape, dtype, looks_channels_last(c, *x) ? *x : *weight);
}

// The three operations are the partial derivatives of one trilinear form, and so each other's.
extern Op conv2d_op, conv2d_input_grad_op, conv2d_weight_grad_op;

Tensor convolve(const Backward& b, const Tensor& x, const Tensor& weight) {
  return apply_one(conv2d_op, {x, weight, Tensor()}, with_shape(b.attrs, kConvolutionInts, {}));
}
Tensor input_grad(const Backward& b, const Tensor& grad, const Tensor& weight, const Dims& shape) {
  return apply_one(conv2d_input_grad_op, {grad, weight},
                   with_shape(b.attrs, kConvolutionInts, shape));
}
Tensor weight_grad(const Backward& b, const Tensor& grad, const Tensor& x, const Dims& shape) {
  return apply_one(conv2d_weight_grad_op, {grad, x}, with_shape(b.attrs, kConvolutionInts, shape));
}

Op conv2d_op = {.name = "conv2d",
                .infer = infer_conv2d,
                .gradient =
                    [](Backward& b, size_t i) {
                      if (i == 2) return sum(b.grad(), {0, 2, 3});
                      return (i ? weight_grad : input_grad)(b, b.grad(), b.input(1 - i),
                                                            b.shape(i));
                    },
                .reads = {kIn1, kIn0}};
Op conv2d_input_grad_op = {.name = "conv2d_input_grad",
                           .infer = infer_image_gradient,
                           .gradient =
                               [](Backward& b, size_t i) {
                                 return i ? weight_grad(b, b.input(0), b.grad(), b.shape(1))
                                          : convolve(b, b.grad(), b.input(1));
                               },
                           .reads = {kIn1, kIn0}};
Op conv2d_weight_grad_op = {
    .name = "conv2d_weight_grad",
    .infer = [](Inference& c) { c.result(shape_in(c.attrs), c.in[0]->dtype); },
    .gradient =
        [](Backward& b, size_t i) {
          return i ? input_grad(b, b.input(0), b.grad(), b.shape(1))
                   : convolve(b, b.input(1), b.grad());
        },
    .reads = {kIn1, kIn0}};

// ---- Pooling. ints: pairs for window, stride, padding and dilation, then ceil_mode. ----

constexpr size_t kPoolingInts = 9;

void infer_max_pool2d(Inference& c) {
  const Tensor& x = c.in[0];
  if (known_less(INT32_MAX, x->shape[2] * x->shape[3]))
    c.fail("the planes of ", x->shape, " are too large");
  Dims shape = {x->shape[0], x->shape[1]};
  for (int side = 0; side < 2; ++side) {
    shape.push_back(window_count(c, x->shape[2 + side], c.attrs.ints[side],
                                 c.attrs.integer(2 + side), c.attrs.integer(4 + side),
                                 c.attrs.integer(6 + side), c.attrs.integer(8)));
  }
  image_result(c, shape, c.floats({0}), *x);
  image_result(c, shape, DType::Int32, *x);
}

Op max_pool2d_backward_op = {
    .name = "max_pool2d_backward",
    .infer = [](Inference& c) { image_result(c, shape_in(c.attrs), c.in[0]->dtype, *c.in[1]); },
    .gradient =
        [](Backward& b, size_t) {
          const Tensor positions = cast(flatten(b.input(1), 2, 3), DType::Int64);
          const Tensor picked = gather(flatten(b.grad(), 2, 3), 2, maximum(positions, 0));
          return view(where(less(positions, 0), 0, picked), b.shape(0));  // -1: all padding
        },
    .reads = {kIn1}};
Op max_pool2d_op = {.name = "max_pool2d",
                    .infer = infer_max_pool2d,
                    .gradient =
                        [](Backward& b, size_t) {
                          return apply_one(max_pool2d_backward_op, {b.grad(), b.output(1)},
                                           with_shape(b.attrs, kPoolingInts, b.shape(0)));
                        },
                    .reads = {kOut1}};

Tensor batched(std::string_view op, const Tensor& x) {
  if (x->rank() == 3) return unsqueeze(x, 0);
  if (x->rank() != 4)
    fail(op, ": expected an input of shape (N, C, H, W) or (C, H, W), got ", x->shape);
  return x;
}

Tensor unbatched(const Tensor& y) { return as_new(select(y, 0, 0)); }

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, Pair stride, Pair padding,
              Pair dilation, int64_t groups) {
  if (weight->rank() != 4)
    fail("conv2d: expected a weight of 4 dimensions, got shape ", weight->shape);
  if (groups < 1) fail("conv2d: expected groups >= 1, got ", groups);
  check_settings("conv2d", "stride", stride, 1);
  check_settings("conv2d", "padding", padding, 0);
  check_settings("conv2d", "dilation", dilation, 1);
  const Attrs attrs{
      .ints = {stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1], groups}};
  const Tensor y = apply_one(conv2d_op, {batched("conv2d", x), weight, bias}, attrs);
  return x->rank() == 3 ? unbatched(y) : y;
}

Tensors max_pool2d(const Tensor& x, Pair kernel, Pair stride, Pair padding, Pair dilation,
                   bool ceil_mode) {
  check_settings("max_pool2d", "kernel_size", kernel, 1);
  check_settings("max_pool2d", "stride", stride, 1);
  check_settings("max_pool2d", "padding", padding, 0);
  check_settings("max_pool2d", "dilation", dilation, 1);
  if (padding[0] > kernel[0] / 2 || padding[1] > kernel[1] / 2) {
    fail("max_pool2d: the padding ", padding, " exceeds half of the kernel_size ", kernel);
  }
  const Attrs attrs{.ints = {kernel[0], kernel[1], stride[0], stride[1], padding[0], padding[1],
                             dilation[0], dilation[1], ceil_mode}};
  Tensors results = apply(max_pool2d_op, {batched("max_pool2d", x)}, attrs);
  if (x->rank() == 3) results = {unbatched(results[0]), unbatched(results[1])};
  return results;
}

void register_convolution_ops() {
  register_ops({&conv2d_op, &conv2d_input_grad_op, &conv2d_weight_grad_op});
  register_ops({&max_pool2d_op, &max_pool2d_backward_op});
}

}  // namespace mg
