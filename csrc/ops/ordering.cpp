#include "autograd/engine.h"
#include "core/context.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

// The first of the ints is a dimension of x, counted from the front.
int64_t checked_dim(Inference& c, const Tensor& x) {
  const int64_t dim = c.attrs.integer(0);
  if (dim < 0 || dim >= x->rank()) c.fail<ErrorKind::Index>(x, " has no dimension ", dim);
  return dim;
}

void infer_scan(Inference& c) {
  const Tensor& x = c.in[0] ? c.in[0] : c.in[1];
  checked_dim(c, x);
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
  const int64_t dim = b.attrs.integer(0);
  const bool reverse = b.attrs.integer(1);
  if (b.shared.empty()) {
    const Tensor factors = b.input(0) ? previous(b.input(0), dim, !reverse, 0) : Tensor();
    b.shared = apply(b.node->op, {factors, b.grad()}, {.ints = {dim, !reverse, 0}});
  }
  if (input == 1) return b.shared[0];
  return b.shared[0] * previous(b.output(), dim, reverse, b.attrs.integer(2));
}

// y[i] = factors[i] * y[i - 1] + terms[i], where one of the two inputs may be absent.
// ints: the dimension, whether to go backwards, and y[-1].
Op scan_op = {
    .name = "scan", .infer = infer_scan, .gradient = scan_gradient, .reads = {kIn0 | kOut0, kIn0}};

// Takes x and the gradient of its product. ints: the dimension.
Op prod_backward_op = {.name = "prod_backward", .infer = infer_like_input};

// The product of what comes before each element and of what comes after, so zeros need no care.
Tensor product_gradient(const Tensor& x, const Tensor& grad, int64_t dim) {
  if (!context().grad_enabled) return apply_one(prod_backward_op, {x, grad}, {.ints = {dim}});
  const auto beside = [&](bool reverse) {
    return previous(apply_one(scan_op, {x, Tensor()}, {.ints = {dim, reverse, 1}}), dim, reverse,
                    1);
  };
  return grad * beside(false) * beside(true);
}

Tensor prod_gradient(Backward& b, size_t) {
  const DType dtype = widened(b.grad()->dtype);
  const Tensor x = cast(b.input(0), dtype), grad = cast(b.grad(), dtype);
  if (b.attrs.ints.size() == 2) return product_gradient(x, grad, b.attrs.integer(1));
  return reshape(product_gradient(reshape(x, {x->numel()}), reshape(grad, {1}), 0), x->shape);
}

// Gives int64 for integers. ints: as a reduction's that keeps its dimensions, one or all.
Op prod_op = {.name = "prod",
              .tags = kStoresHalves,
              .infer =
                  [](Inference& c) {
                    Dims shape = c.in[0]->shape;
                    for (size_t i = 1; i < c.attrs.ints.size(); ++i) shape[c.attrs.integer(i)] = 1;
                    c.result(shape, is_floating(c.in[0]->dtype) ? c.in[0]->dtype : DType::Int64);
                  },
              .gradient = prod_gradient,
              .reads = {kIn0}};

// ints: for each dimension, whether to reverse it.
Op flip_op = {
    .name = "flip",
    .tags = kStoresHalves,
    .infer = infer_like_input,
    .gradient = [](Backward& b, size_t) { return apply_one(b.node->op, {b.grad()}, b.attrs); }};

void infer_argsort(Inference& c) {
  Dims shape = c.in[0]->shape;
  const int64_t dim = checked_dim(c, c.in[0]);
  const Dim first = c.attrs.ints[2], count = c.attrs.ints[3];
  if (known_less(first, 0) || known_less(count, 0) || known_less(shape[dim], first + count)) {
    c.fail("cannot select ", first + count, " of ", shape[dim], " elements");
  }
  shape[dim] = count;
  c.result(shape, DType::Int64);
}

// Part of the stable order, in which NaN is largest.
// ints: the dimension, whether to descend, the first rank, and how many positions to give.
Op argsort_op = {.name = "argsort", .infer = infer_argsort};

void infer_search(Inference& c) {
  const Tensor &sorted = c.in[0], &values = c.in[1];
  bool fits = sorted->dtype == values->dtype && sorted->rank() == values->rank() && sorted->rank();
  for (int d = 0; fits && d + 1 < sorted->rank(); ++d) {
    fits = !known_different(sorted->shape[d], values->shape[d]);
  }
  if (!fits) c.fail("expected ", sorted, " and ", values, " to differ only in their last size");
  c.result(values->shape, DType::Int64);
}

// Takes sorted rows, and a row of values for each. ints: whether a value goes after its equals.
Op searchsorted_op = {.name = "searchsorted", .infer = infer_search};

}  // namespace

void register_ordering_ops() {
  register_ops({&scan_op, &prod_op, &prod_backward_op, &flip_op, &argsort_op, &searchsorted_op});
}

}  // namespace mg
