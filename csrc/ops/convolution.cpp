#include "autograd/engine.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"
#include "ops/windows.h"

namespace mg {
namespace {

constexpr auto kConvolvedShape = kWithShape<Conv2d>.shape;

// The shape of the convolution of an input of shape `x` with the weight, which is input 1.
Dims convolved_shape(Inference& c, const Dims& x) {
  const Dims& weight = c.in[1]->shape;
  const int64_t groups = c.attrs[kConv2d.groups];
  if (known_different(x[1], weight[1] * groups)) {
    c.fail("a weight of shape ", weight, " with groups=", groups, " needs ", weight[1] * groups,
           " input channels, got shape ", x);
  }
  if (known_different(floor_divide(weight[0], groups) * groups, weight[0]) ||
      known_equal(product(weight), 0)) {
    c.fail("a weight of shape ", weight, " does not make ", groups, " groups of filters");
  }
  Dims shape = {x[0], weight[0]};
  for (int side = 0; side < 2; ++side) {
    shape.push_back(window_count(c, x[2 + side], weight[2 + side], c.attrs[kConv2d.stride][side],
                                 c.attrs[kConv2d.padding][side], c.attrs[kConv2d.dilation][side]));
  }
  return shape;
}

void infer_conv2d(Inference& c) {
  const Tensor &x = c.in[0], &weight = c.in[1], &bias = c.in[2];
  const Dims shape = convolved_shape(c, x->shape);
  if (bias && known_different(bias->shape, {shape[1]})) {
    c.fail("expected a bias of shape (", shape[1], ",), got ", bias->shape);
  }
  image_result(c, shape, c.floats({0, 1, 2}), looks_channels_last(c, *x) ? *x : *weight);
}

// This is also the transposed convolution, so it checks as much as the forward one.
void infer_conv2d_input_grad(Inference& c) {
  const Dims shape(c.attrs[kConvolvedShape]);
  if (shape.size() != 4) c.fail("expected a shape of 4 sizes, got ", shape);
  const Dims expected = convolved_shape(c, shape);
  if (known_different(c.in[0]->shape, expected))
    c.fail("expected an input of shape ", expected, ", got ", c.in[0]->shape);
  image_result(c, shape, c.floats({0, 1}), *c.in[0]);
}

// The three operations are the partial derivatives of one trilinear form, and so each other's.
extern Primitive conv2d_op, conv2d_input_grad_op, conv2d_weight_grad_op;

Tensor convolve(const Backward& b, const Tensor& x, const Tensor& weight) {
  return apply_one(conv2d_op, {x, weight, Tensor()}, b.attrs.with(kConvolvedShape({})));
}
Tensor input_grad(const Backward& b, const Tensor& grad, const Tensor& weight, const Dims& shape) {
  return apply_one(conv2d_input_grad_op, {grad, weight}, b.attrs.with(kConvolvedShape(shape)));
}
Tensor weight_grad(const Backward& b, const Tensor& grad, const Tensor& x, const Dims& shape) {
  return apply_one(conv2d_weight_grad_op, {grad, x}, b.attrs.with(kConvolvedShape(shape)));
}

double convolution_flops(const Array& result, const Array& weight) {
  return 2.0 * result.numel() * weight.shape[1] * weight.shape[2] * weight.shape[3];
}

Primitive conv2d_op =
    Op{.name = "conv2d",
       .tags = kStored | kTakesEpilogue,
       .inputs = {{"input", Input::kImage}, {"weight", Input::kImage}, {"bias", Input::kOptional}},
       .schema = &kConv2d,
       .infer = infer_conv2d,
       .gradient =
           [](Backward& b, size_t i) {
             if (i == 2) return sum(b.grad(), {0, 2, 3});
             return (i ? weight_grad : input_grad)(b, b.grad(), b.input(1 - i), b.shape(i));
           },
       .reads = {kIn1, kIn0},
       .flops = [](const Call& c) { return convolution_flops(c.out[0], c.in[1]); }};
Primitive conv2d_input_grad_op =
    Op{.name = "conv2d_input_grad",
       .tags = kStored | kTakesEpilogue,
       .inputs = {{"grad", Input::kImage}, {"weight", Input::kImage}},
       .schema = &kWithShape<Conv2d>,
       .infer = infer_conv2d_input_grad,
       .gradient =
           [](Backward& b, size_t i) {
             return i ? weight_grad(b, b.input(0), b.grad(), b.shape(1))
                      : convolve(b, b.grad(), b.input(1));
           },
       .reads = {kIn1, kIn0},
       .flops = [](const Call& c) { return convolution_flops(c.in[0], c.in[1]); }};
Primitive conv2d_weight_grad_op =
    Op{.name = "conv2d_weight_grad",
       .inputs = {"grad", "input"},
       .schema = &kWithShape<Conv2d>,
       .infer = [](Inference& c) { c.result(Dims(c.attrs[kConvolvedShape]), c.in[0]->dtype); },
       .gradient =
           [](Backward& b, size_t i) {
             return i ? input_grad(b, b.input(0), b.grad(), b.shape(1))
                      : convolve(b, b.input(1), b.grad());
           },
       .reads = {kIn1, kIn0},
       .flops = [](const Call& c) { return convolution_flops(c.in[0], c.out[0]); }};

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const MaybeTensor& bias, Pair stride,
              Pair padding, Pair dilation, int64_t groups) {
  const Attrs attrs = named(kConv2d.stride(stride), kConv2d.padding(padding),
                            kConv2d.dilation(dilation), kConv2d.groups(groups));
  const Tensor y = apply_one(conv2d_op, {batched("conv2d", x), weight, bias}, attrs);
  return x->rank() == 3 ? unbatched(y) : y;
}

}  // namespace mg
