#include "autograd/engine.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"
#include "ops/windows.h"

namespace mg {
namespace {

// ---- Max pooling ----

constexpr auto kPooledShape = kWithShape<MaxPool2d>.shape;

void infer_max_pool2d(Inference& c) {
  const Tensor& x = c.in[0];
  if (known_equal(x->shape[1], 0)) c.fail("expected at least one channel, got shape ", x->shape);
  if (known_less(INT32_MAX, x->shape[2] * x->shape[3]))
    c.fail("the planes of ", x->shape, " are too large");
  Dims shape = {x->shape[0], x->shape[1]};
  const Pair kernel = c.attrs[kMaxPool2d.kernel_size], padding = c.attrs[kMaxPool2d.padding];
  for (int side = 0; side < 2; ++side) {
    if (padding[side] > kernel[side] / 2)
      c.fail("the padding ", padding, " exceeds half of the kernel_size ", kernel);
    shape.push_back(window_count(
        c, x->shape[2 + side], kernel[side], c.attrs[kMaxPool2d.stride][side], padding[side],
        c.attrs[kMaxPool2d.dilation][side], c.attrs[kMaxPool2d.ceil_mode]));
  }
  image_result(c, shape, c.floats({0}), *x);
  image_result(c, shape, DType::Int32, *x);
}

Cuts cut_by_plane(const Call& c) { return cuts_along(c, 0, 2); }

Primitive max_pool2d_backward_op =
    Op{.name = "max_pool2d_backward",
       .inputs = {"grad", "positions"},
       .schema = &kWithShape<MaxPool2d>,
       .infer =
           [](Inference& c) {
             image_result(c, Dims(c.attrs[kPooledShape]), c.in[0]->dtype, *c.in[1]);
           },
       .gradient =
           [](Backward& b, size_t) {
             const Tensor positions = cast(flatten(b.input(1), 2, 3), DType::Int64);
             const Tensor picked = gather(flatten(b.grad(), 2, 3), 2, maximum(positions, 0));
             return view(where(less(positions, 0), 0, picked), b.shape(0));  // -1: all padding
           },
       .reads = {kIn1},
       .cuts = cut_by_plane};
Primitive max_pool2d_op = Op{.name = "max_pool2d",
                             .tags = kStored,
                             .inputs = {{"input", Input::kImage}},
                             .schema = &kMaxPool2d,
                             .infer = infer_max_pool2d,
                             .gradient =
                                 [](Backward& b, size_t) {
                                   return apply_one(max_pool2d_backward_op, {b.grad(), b.output(1)},
                                                    b.attrs.with(kPooledShape(b.shape(0))));
                                 },
                             .reads = {kOut1},
                             .cuts = cut_by_plane};

// ---- Weighted sums of neighbours along one dimension; see core/resampling.h. Average pooling and
// interpolation are separable, so they take one of these per spatial dimension. ----

void resampled_result(Inference& c, Dim size) {
  Dims shape = c.in[0]->shape;
  shape[c.attrs[kAlong.dim]] = size;
  image_result(c, shape, c.floats({0}), *c.in[0]);
}

void infer_avg_pool(Inference& c) {
  const int64_t window = c.attrs[kAvgPool.kernel_size], padding = c.attrs[kAvgPool.padding];
  if (padding > window / 2)
    c.fail("the padding ", padding, " exceeds half of the kernel_size ", window);
  resampled_result(
      c, window_count(c, c.in[0]->shape[c.attrs[kAvgPool.dim]], window, c.attrs[kAvgPool.stride],
                      padding, 1, c.attrs[kAvgPool.ceil_mode]));
}

void infer_resize(Inference& c) {
  const Dim size = c.attrs[kResize.outputs];
  const double scale = c.attrs[kResize.scale_factor];
  const bool overflows = scale > 0 && scale < 0x1p-24 && !known_equal(size, 0);  // a position would
  if (known_less(size, 0) || known_equal(c.in[0]->shape[c.attrs[kResize.dim]], 0) || overflows)
    c.fail("cannot resize a dimension of ", c.in[0]->shape, " to ", size);
  resampled_result(c, size);
}

// Each is linear, so it and its backward operation are each other's gradient.
template <class Forward, Primitive& backward>
Op resampling_op(std::string_view name, const Forward& schema, void (*infer)(Inference&)) {
  return Op{.name = name,
            .tags = kStored,
            .inputs = {{"input", Input::kMatrix}},
            .schema = &schema,
            .infer = infer,
            .gradient =
                [](Backward& b, size_t) {
                  return apply_one(backward, {b.grad()},
                                   b.attrs.with(kWithShape<Forward>.shape(b.shape(0))));
                },
            .cuts = cuts_across_dim};
}

template <class Forward, Primitive& forward>
Op resampling_backward_op(std::string_view name) {
  return Op{.name = name,
            .inputs = {"grad"},
            .schema = &kWithShape<Forward>,
            .infer =
                [](Inference& c) {
                  resampled_result(c, c.attrs[kWithShape<Forward>.shape][c.attrs[kAlong.dim]]);
                },
            .gradient =
                [](Backward& b, size_t) {
                  return apply_one(forward, {b.grad()},
                                   b.attrs.with(kWithShape<Forward>.shape({})));
                },
            .cuts = cuts_across_dim};
}

extern Primitive avg_pool_op, resize_op;
Primitive avg_pool_backward_op = resampling_backward_op<AvgPool, avg_pool_op>("avg_pool_backward");
Primitive resize_backward_op = resampling_backward_op<Resize, resize_op>("resize_backward");
Primitive avg_pool_op =
    resampling_op<AvgPool, avg_pool_backward_op>("avg_pool", kAvgPool, infer_avg_pool);
Primitive resize_op = resampling_op<Resize, resize_backward_op>("resize", kResize, infer_resize);

}  // namespace

Tensors max_pool2d(const Tensor& x, Pair kernel, Pair stride, Pair padding, Pair dilation,
                   bool ceil_mode) {
  const Attrs attrs =
      named(kMaxPool2d.kernel_size(kernel), kMaxPool2d.stride(stride), kMaxPool2d.padding(padding),
            kMaxPool2d.dilation(dilation), kMaxPool2d.ceil_mode(ceil_mode));
  Tensors results = apply(max_pool2d_op, {batched("max_pool2d", x)}, attrs);
  if (x->rank() == 3) results = {unbatched(results[0]), unbatched(results[1])};
  return results;
}

}  // namespace mg
