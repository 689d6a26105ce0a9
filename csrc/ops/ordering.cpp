#include "autograd/engine.h"
#include "core/context.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

void infer_scan(Inference& c) {
  const Tensor& x = c.in[0] ? c.in[0] : c.in[1];
  if (!is_floating(x->dtype) && x->dtype != DType::Int64) c.fail("not defined for ", x);
  if (c.in[1] && (c.in[1]->dtype != x->dtype || known_different(c.in[1]->shape, x->shape))) {
    c.fail("expected one shape and dtype, got ", x, " and ", c.in[1]);
  }
  c.result(x->shape, x->dtype);
}

// What each position has before it in a scan, with `start` for the first.
Tensor previous(const Tensor& x, int64_t dim, bool reverse, int start) {
  Dims shape = x->shape;
  shape[dim] = 1;
  const Tensor edge = full(shape, start, x->dtype, x->device());
  return narrow(reverse ? cat({x, edge}, dim) : cat({edge, x}, dim), dim, reverse, x->shape[dim]);
}

// The gradient is a scan in the other direction. It has no division, so zeros need no care.
Tensor scan_gradient(Backward& b, size_t input) {
  const int64_t dim = b.attrs[kScan.dim];
  const bool reverse = b.attrs[kScan.reverse];
  if (b.shared.empty()) {
    const Tensor factors = b.input(0) ? previous(b.input(0), dim, !reverse, 0) : Tensor();
    b.shared = apply(b.node->op, {factors, b.grad()},
                     b.attrs.with(kScan.reverse(!reverse), kScan.start(0)));
  }
  if (input == 1) return b.shared[0];
  return b.shared[0] * previous(b.output(), dim, reverse, b.attrs[kScan.start]);
}

// y[i] = factors[i] * y[i - 1] + terms[i], where one of the two inputs may be absent.
Primitive scan_op = Op{.name = "scan",
                       .tags = kStored,
                       .inputs = {{"factors", Input::kOptional}, {"terms", Input::kOptional}},
                       .schema = &kScan,
                       .infer = infer_scan,
                       .gradient = scan_gradient,
                       .reads = {kIn0 | kOut0, kIn0}};

Primitive prod_backward_op = Op{.name = "prod_backward",
                                .inputs = {"input", "grad"},
                                .schema = &kAlong,
                                .infer = infer_like_input};

// The product of what comes before each element and of what comes after, so zeros need no care.
Tensor product_gradient(const Tensor& x, const Tensor& grad, int64_t dim) {
  if (!context().grad_enabled)
    return apply_one(prod_backward_op, {x, grad}, named(kAlong.dim(dim)));
  const auto beside = [&](bool reverse) {
    const Attrs attrs = named(kScan.dim(dim), kScan.reverse(reverse), kScan.start(1));
    return previous(apply_one(scan_op, {x, Tensor()}, attrs), dim, reverse, 1);
  };
  return grad * beside(false) * beside(true);
}

Tensor prod_gradient(Backward& b, size_t) {
  const DType dtype = widened(b.grad()->dtype);
  const Tensor x = cast(b.input(0), dtype), grad = cast(b.grad(), dtype);
  const auto dims = b.attrs[kReduce.dims];
  if (dims.size() == 1) return product_gradient(x, grad, dims[0]);
  return reshape(product_gradient(reshape(x, {x->numel()}), reshape(grad, {1}), 0), x->shape);
}

void infer_prod(Inference& c) {
  const auto dims = c.attrs[kReduce.dims];
  Dims shape = c.in[0]->shape;
  if ((dims.size() != 1 && dims.size() != shape.size()) || !c.attrs[kReduce.keepdim])
    c.fail("expected one dimension or all, to be kept");
  for (int64_t dim : dims) shape[dim] = 1;
  c.result(shape, is_floating(c.in[0]->dtype) ? c.in[0]->dtype : DType::Int64);
}

Primitive prod_op = Op{.name = "prod",
                       .tags = kStored,
                       .inputs = {"input"},
                       .schema = &kReduce,
                       .infer = infer_prod,
                       .gradient = prod_gradient,
                       .reads = {kIn0}};

Primitive flip_op =
    Op{.name = "flip",
       .tags = kStored,
       .inputs = {"input"},
       .schema = &kFlip,
       .infer = infer_like_input,
       .gradient = [](Backward& b, size_t) { return apply_one(b.node->op, {b.grad()}, b.attrs); }};

void infer_argsort(Inference& c) {
  Dims shape = c.in[0]->shape;
  const int64_t dim = c.attrs[kArgsort.dim];
  const Dim first = c.attrs[kArgsort.first], count = c.attrs[kArgsort.count];
  if (known_less(first, 0) || known_less(count, 0) || known_less(shape[dim], first + count)) {
    c.fail("cannot select ", first + count, " of ", shape[dim], " elements");
  }
  shape[dim] = count;
  c.result(shape, DType::Int64);
}

// Part of the stable order, in which NaN is largest.
Primitive argsort_op = Op{.name = "argsort",
                          .tags = kStored,
                          .inputs = {"input"},
                          .schema = &kArgsort,
                          .infer = infer_argsort};

void infer_search(Inference& c) {
  const Tensor &sorted = c.in[0], &values = c.in[1];
  bool fits = sorted->dtype == values->dtype && sorted->rank() == values->rank() && sorted->rank();
  for (int d = 0; fits && d + 1 < sorted->rank(); ++d) {
    fits = !known_different(sorted->shape[d], values->shape[d]);
  }
  if (!fits) c.fail("expected ", sorted, " and ", values, " to differ only in their last size");
  c.result(values->shape, DType::Int64);
}

// Takes sorted rows, and a row of values for each.
Primitive searchsorted_op = Op{.name = "searchsorted",
                               .tags = kStored,
                               .inputs = {"sorted", "values"},
                               .schema = &kSearch,
                               .infer = infer_search};

}  // namespace

}  // namespace mg
