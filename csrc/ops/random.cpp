#include <cmath>
#include <random>

#include "autograd/engine.h"
#include "core/context.h"
#include "ops/apply.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

void infer_key(Inference& c) { c.result({2}, DType::Int64); }

void infer_randint(Inference& c) {
  const Dim low = c.attrs[kRandint.low].dim(), high = c.attrs[kRandint.high].dim();
  if (known_less(high - 1, low)) c.fail("expected low < high, got ", low, " and ", high);
  if (!Scalar(low).fits(c.attrs.dtype) || !Scalar(high - 1).fits(c.attrs.dtype)) {
    c.fail("the range from ", low, " to ", high, " does not fit in ", c.attrs.dtype);
  }
  infer_created(c);
}

Primitive random_fork_op =
    Op{.name = "random_fork", .inputs = {{"key", Input::kKey}}, .infer = infer_key};

constexpr Created<set_of(DType::Int64)> kRandperm;

Op drawing(std::string_view name, const Schema& schema, void (*infer)(Inference&)) {
  return Op{.name = name,
            .tags = kCreates | kUploads | kStored,
            .inputs = {{"key", Input::kKey}},
            .schema = &schema,
            .infer = infer};
}
Primitive uniform_op = drawing("uniform", kUniform, infer_created);
Primitive normal_op = drawing("normal", kNormal, infer_created);
Primitive randint_op = drawing("randint", kRandint, infer_randint);
Primitive randperm_op = drawing("randperm", kRandperm, infer_created_vector);

// A draw that is refused takes no tick.
Tensor draw(const Op& op, Attrs attrs, const Tensor& state, Device device) {
  attrs.device = creation_device(device);
  declared_results(op, {}, attrs);
  return apply_one(op, {random_tick(state)}, attrs);
}

}  // namespace

Primitive random_tick_op = Op{.name = "random_tick",
                              .tags = kStored,
                              .inputs = {{"state", Input::kKey}},
                              .infer = infer_key,
                              .writes = [](size_t) { return true; }};

// The gradient draws the same mask again.
Primitive dropout_op =
    Op{.name = "dropout",
       .tags = kUploads | kStored,
       .inputs = {"input", {"key", Input::kKey}},
       .schema = &kDropout,
       .infer = [](Inference& c) { c.result(c.in[0]->shape, c.floats({0})); },
       .gradient = [](Backward& b,
                      size_t) { return apply_one(dropout_op, {b.grad(), b.input(1)}, b.attrs); },
       .reads = {kIn1}};

Tensor make_random_state(uint64_t seed, uint64_t tick) {
  Tensor state = allocate_tensor({2}, DType::Int64);
  state->data_as<uint64_t>()[0] = seed;
  state->data_as<uint64_t>()[1] = tick;
  state->silent = true;  // threads share it, and no gradient depends on it
  return state;
}

const Tensor& default_random_state() {
  static const Tensor* const state = [] {
    std::random_device entropy;
    return new Tensor(make_random_state(uint64_t{entropy()} << 31 ^ entropy()));
  }();
  return *state;
}

Tensor random_tick(const Tensor& state) {
  const Tensor* own = context().random_state;
  return apply_one(random_tick_op, {state ? state : own ? *own : default_random_state()});
}

Tensor random_fork(const Tensor& key) { return apply_one(random_fork_op, {key}); }

Tensor uniform(const Dims& shape, double low, double high, DType dtype, const MaybeTensor& state,
               Device device) {
  if (!is_floating(dtype))
    fail<ErrorKind::NotImplemented>("uniform: expected a floating-point dtype, got ", dtype);
  if (!(low <= high) || !std::isfinite(high - low)) {
    fail("uniform: expected finite bounds with low <= high, got ", low, " and ", high);
  }
  return draw(
      uniform_op,
      named(kUniform.shape(shape), kUniform.dtype(dtype), kUniform.low(low), kUniform.high(high)),
      state, device);
}

Tensor normal(const Dims& shape, double mean, double deviation, DType dtype,
              const MaybeTensor& state, Device device) {
  if (!is_floating(dtype))
    fail<ErrorKind::NotImplemented>("normal: expected a floating-point dtype, got ", dtype);
  if (!(deviation >= 0)) fail("normal: expected std >= 0, got ", deviation);
  return draw(normal_op,
              named(kNormal.shape(shape), kNormal.dtype(dtype), kNormal.mean(mean),
                    kNormal.deviation(deviation)),
              state, device);
}

Tensor randint(const Dims& shape, Dim low, Dim high, DType dtype, const MaybeTensor& state,
               Device device) {
  return draw(
      randint_op,
      named(kRandint.shape(shape), kRandint.dtype(dtype), kRandint.low(low), kRandint.high(high)),
      state, device);
}

Tensor randperm(Dim count, const MaybeTensor& state, Device device) {
  return draw(randperm_op, named(kRandperm.shape({&count, 1}), kRandperm.dtype(DType::Int64)),
              state, device);
}

Tensor dropout(const Tensor& x, double p, bool training) {
  if (!(p >= 0 && p <= 1)) {
    fail<ErrorKind::Value>("dropout: expected a probability between 0 and 1, got ", p);
  }
  if (!training || p == 0) return x;
  if (!is_floating(x->dtype)) fail("dropout: expected a floating-point tensor, got ", x);
  return arranged_like(apply_one(dropout_op, {x, random_tick()}, named(kDropout.p(p))), x);
}

}  // namespace mg
