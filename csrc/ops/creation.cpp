#include <cmath>

#include "autograd/engine.h"
#include "core/recorder.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

constexpr size_t kMaxRank = 64;

Primitive full_op =
    Op{.name = "full", .tags = kCreates | kStored, .schema = &kFull, .infer = infer_created};

Primitive arange_op = Op{.name = "arange",
                         .tags = kCreates | kStored,
                         .schema = &kArange,
                         .infer = infer_created_vector};

void infer_cat(Inference& c) {
  const int64_t dim = c.attrs[kAlong.dim];
  const Tensor& first = c.in[0];
  Dims shape = first->shape;
  Dim total = 0;
  bool channels_last = true;
  for (const Tensor& part : c.in) {
    if (part->rank() == first->rank()) shape[dim] = part->shape[dim];
    if (known_different(shape, part->shape) || part->dtype != first->dtype) {
      c.fail("cannot join ", first, " and ", part, " along dimension ", dim);
    }
    total = total + shape[dim];
    channels_last = channels_last && looks_channels_last(c, *part);
  }
  shape[dim] = total;
  TensorImpl& result = c.result(shape, first->dtype);
  if (channels_last) result.strides = channels_last_strides(shape);
}

Tensor cat_gradient(Backward& b, size_t input) {
  const int64_t dim = b.attrs[kAlong.dim];
  if (b.shared.empty()) {
    Dim start = 0;
    for (size_t i = 0; i < b.needed.size(); start = start + b.shape(i++)[dim]) {
      b.shared.push_back(b.needed[i] ? narrow(b.grad(), dim, start, b.shape(i)[dim]) : Tensor());
    }
  }
  return std::move(b.shared[input]);
}

}  // namespace

Primitive cat_op = Op{.name = "cat",
                      .tags = kStored,
                      .inputs = {{"tensors", Input::kRepeats}},
                      .schema = &kAlong,
                      .infer = infer_cat,
                      .gradient = cat_gradient,
                      .expand = grow_in_place,
                      .cuts = cuts_across_dim};

void check_shape(std::string_view op, const Dims& shape) {
  if (shape.size() > kMaxRank) fail(op, ": a tensor has at most ", kMaxRank, " dimensions");
  for (Dim size : shape) {
    if (known_less(size, 0)) fail(op, ": the shape ", shape, " has a negative size");
  }
}

Device creation_device(Device device) {
  if (device.is_host()) return device;
  device = resolved(device);
  return devices_known() ? device : Device();
}

Tensor full(const Dims& shape, Scalar value, DType dtype, Device device) {
  Attrs attrs = named(kFull.shape(shape), kFull.dtype(dtype), kFull.value(value));
  attrs.device = creation_device(device);
  return apply_one(full_op, {}, attrs);
}

Tensor full_like(const Tensor& x, Scalar value) {
  return full(x->shape, value, x->dtype, x->device());
}

Tensor arange(Scalar start, Scalar stop, Scalar step, DType dtype, Device device) {
  const double stride = step.to<double>();
  if (stride == 0) fail("arange: the step must not be zero");
  if (dtype == DType::Bool) fail("arange: not defined for bool tensors");
  Dim count;
  bool backwards;
  if (is_floating(start.dtype()) || is_floating(stop.dtype()) || is_floating(step.dtype())) {
    const double steps = (stop.to<double>() - start.to<double>()) / stride;
    if (!(std::abs(steps) < -double(Dim::kLowest)) || !start.fits(dtype) || !stop.fits(dtype)) {
      fail("arange: cannot count from ", start, " to ", stop, " by ", step, " in ", dtype);
    }
    if (!is_floating(dtype) && (std::abs(stride) < 1 || !step.fits(DType::Int64))) {
      fail<ErrorKind::Value>("arange: cannot count by ", step, " in ", dtype);
    }
    count = static_cast<int64_t>(std::ceil(steps));
    backwards = steps < 0;
  } else {
    count = 0 - floor_divide(start.dim() - stop.dim(), step.dim());
    backwards =
        stride > 0 ? known_less(stop.dim(), start.dim()) : known_less(start.dim(), stop.dim());
  }
  if (backwards) fail("arange: a step of ", step, " does not lead from ", start, " to ", stop);
  Attrs attrs = named(kArange.shape({&count, 1}), kArange.dtype(dtype), kArange.start(start),
                      kArange.step(step));
  attrs.device = creation_device(device);
  return apply_one(arange_op, {}, attrs);
}

Tensor cat(const Tensors& parts, int64_t dim) {
  if (parts.empty()) fail<ErrorKind::Value>("cat: expected at least one tensor");
  DType dtype = parts[0]->dtype;
  int rank = 0;
  for (const Tensor& part : parts) {
    if (part->rank() == 0) fail("cat: cannot join 0-d tensors; use stack()");
    dtype = promote(dtype, part->dtype);
    rank = std::max(rank, part->rank());
  }
  Tensors inputs;
  for (const Tensor& part : parts) {
    // As in PyTorch, tensor([]) can start an accumulation of any shape.
    if (rank == 1 || !known_equal(part->shape, {0})) inputs.push_back(cast(part, dtype));
  }
  return apply_one(cat_op, inputs, named(kAlong.dim(wrap_dim("cat", dim, inputs[0]->rank()))));
}

Tensor stack(const Tensors& parts, int64_t dim) {
  if (parts.empty()) fail("stack: expected at least one tensor");
  dim = wrap_dim("stack", dim, parts[0]->rank() + 1);
  Tensors inputs;
  for (const Tensor& part : parts) {
    if (known_different(part->shape, parts[0]->shape)) {
      fail("stack: expected one shape, got ", parts[0]->shape, " and ", part->shape);
    }
    inputs.push_back(unsqueeze(part, dim));
  }
  return cat(inputs, dim);
}

}  // namespace mg
