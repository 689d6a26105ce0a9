#include <cmath>

#include "autograd/engine.h"
#include "core/context.h"
#include "ops/formulas.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

Dim values_per_channel(const Tensor& x) {
  Dims others = x->shape;
  others.erase(1);
  return product(others);
}

// Parameters and statistics have the dtype of the input, or float32 beside a 16-bit one.
void check_dtypes(Inference& c) {
  const DType dtype = c.floats({0});
  for (size_t i = 1; i < c.in.size(); ++i) {
    if (c.in[i] && c.in[i]->dtype != widened(dtype)) c.floats({0, i});
  }
}

// Declares a result like `x`, and two with a value per channel, which might overflow in 16 bits.
void normalized_results(Inference& c, const Tensor& x) {
  image_result(c, x->shape, x->dtype, *x);
  c.result({x->shape[1]}, widened(x->dtype));
  c.result({x->shape[1]}, widened(x->dtype));
}

void infer_batch_norm(Inference& c) {
  const Tensor& x = c.in[0];
  const bool training = c.attrs[kBatchNorm.training];
  if (!training && !c.in[3]) c.fail("evaluation needs the running statistics");
  if (bool(c.in[3]) != bool(c.in[4]))
    c.fail<ErrorKind::Value>("expected both running_mean and running_var");
  check_dtypes(c);
  for (size_t i = 1; i < c.in.size(); ++i) {
    if (c.in[i] && known_different(c.in[i]->shape, {x->shape[1]})) {
      c.fail("an input of shape ", x->shape, " needs parameters and statistics of shape (",
             x->shape[1], ",), got ", c.in[i]->shape);
    }
  }
  if (training && known_equal(values_per_channel(x), 1)) {
    c.fail<ErrorKind::Value>("training needs more than 1 value per channel, got shape ", x->shape);
  }
  normalized_results(c, x);
}

// Gives the gradients of x, weight and bias.
Primitive batch_norm_backward_op =
    Op{.name = "batch_norm_backward",
       .tags = kOverwrites,
       .inputs = {"grad", "input", {"weight", Input::kOptional}, "mean", "spread"},
       .schema = &kBatchNorm,
       .infer = [](Inference& c) { normalized_results(c, c.in[1]); }};

// Normalization from differentiable parts. Its divisor is kept as two factors, of which the one
// without a history brings the deviations to where their squares fit.
struct Normalized {
  Normalized(const Tensor& x, const Ints& dims, bool centred, double eps) {
    const auto measured = [&](Statistic kind, const Tensor& t) {
      return statistic("normalization", kind, t, dims, true, INFINITY)[0];
    };
    const double floor = std::sqrt(eps) / 2;
    const Tensor half = x / 2, deviations = centred ? half - measured(Statistic::Mean, half) : half;
    size = maximum(measured(Statistic::Norm, detach(deviations)), floor);
    const Tensor scaled = deviations / size;
    spread = unary(sqrt_op, mean(pow(scaled, 2), dims, true) + pow(floor / size, 2));
    values = scaled / spread;
  }
  Tensor divided(const Tensor& t) const { return t / (spread * 2) / size; }

  Tensor values, spread, size;
};

// The same as batch_norm_backward_op, from differentiable parts.
Tensors composed_backward(const Backward& b) {
  const Tensor grad = widened(b.grad()), x = widened(b.input(0)), weight = widened(b.input(1));
  Dims channel(x->rank(), 1);
  channel[1] = x->shape[1];
  Ints others = {0};
  for (int d = 2; d < x->rank(); ++d) others.push_back(d);
  const auto weighted = [&](const Tensor& t) { return weight ? t * reshape(weight, channel) : t; };
  if (!b.attrs[kBatchNorm.training]) {
    const Tensor deviation = unary(sqrt_op, view(b.output(2), channel) + b.attrs[kBatchNorm.eps]);
    const Tensor normalized = (x / 2 - view(b.output(1), channel) / 2) / (deviation / 2);
    return {weighted(grad) / deviation, sum(grad * normalized, others), sum(grad, others)};
  }
  const Normalized y(x, others, true, b.attrs[kBatchNorm.eps]);
  const Tensor through =
      grad - mean(grad, others, true) - y.values * mean(grad * y.values, others, true);
  return {y.divided(weighted(through)), sum(grad * y.values, others), sum(grad, others)};
}

Tensor batch_norm_gradient(Backward& b, size_t input) {
  if (input > 2) fail("batch_norm: there is no gradient for the running statistics");
  if (b.shared.empty()) {
    b.shared = context().grad_enabled
                   ? composed_backward(b)
                   : apply(batch_norm_backward_op,
                           {b.grad(), b.input(0), b.input(1), b.output(1), b.output(2)}, b.attrs);
  }
  return std::move(b.shared[input]);
}

constexpr uint16_t kSaved = kIn0 | kIn1 | kOut1 | kOut2;

// ---- Layer normalization. The statistics are cheap, and not saved. ----

constexpr struct LayerNormBackward : LayerNormalization {
  Field<bool> affine = flag("affine");  // it also gives the gradients of the weight and the bias
} kLayerNormBackward;

Dims normalized_shape(const Attrs& attrs) { return Dims(attrs[kLayerNorm.shape]); }

void infer_layer_norm(Inference& c) {
  const Dims &whole = c.in[0]->shape, shape = normalized_shape(c.attrs);
  if (shape.empty() || shape.size() > whole.size() ||
      known_different(Dims(std::span<const Dim>(whole).last(shape.size())), shape)) {
    c.fail("normalized_shape ", shape, " must be the last sizes of the input's shape ", whole);
  }
  for (size_t i : {1, 2}) {
    if (c.in[i] && known_different(c.in[i]->shape, shape))
      c.fail("expected a weight and a bias of shape ", shape, ", got ", c.in[i]->shape);
  }
  check_dtypes(c);
  c.result(whole, c.in[0]->dtype);
}

Cuts cut_by_row(const Call& c) {
  Cuts cuts = cuts_along(c, 0, c.out[0].rank() - c.attrs[kLayerNorm.shape].size());
  for (Cut& cut : cuts) std::fill(cut.axes.begin() + 4, cut.axes.end(), Cut::kSummed);
  return cuts;
}

void infer_layer_norm_backward(Inference& c) {
  const DType dtype = c.floats({0, 2});
  c.result(c.in[0]->shape, dtype);
  if (!c.attrs[kLayerNormBackward.affine]) return;
  c.result(normalized_shape(c.attrs), widened(dtype));
  c.result(normalized_shape(c.attrs), widened(dtype));
}

Primitive layer_norm_backward_op = Op{.name = "layer_norm_backward",
                                      .inputs = {"input", {"weight", Input::kOptional}, "grad"},
                                      .schema = &kLayerNormBackward,
                                      .infer = infer_layer_norm_backward,
                                      .cuts = cut_by_row};

Tensors layer_norm_gradients(const Backward& b) {
  if (!context().grad_enabled) {
    const Attrs attrs = b.attrs.with(kLayerNormBackward.affine(b.needed[1] || b.needed[2]));
    return apply(layer_norm_backward_op, {b.input(0), b.input(1), b.grad()}, attrs);
  }
  const Tensor grad = widened(b.grad()), x = widened(b.input(0)), weight = widened(b.input(1));
  Ints last;
  for (int64_t back = 1; back <= std::ssize(b.attrs[kLayerNorm.shape]); ++back)
    last.push_back(-back);
  const bool centred = b.attrs[kLayerNorm.centred];
  const Normalized y(x, last, centred, b.attrs[kLayerNorm.eps]);
  const Tensor scaled = weight ? grad * weight : grad;
  const Tensor through = (centred ? scaled - mean(scaled, last, true) : scaled) -
                         y.values * mean(scaled * y.values, last, true);
  return {y.divided(through), grad * y.values, grad};
}

Primitive layer_norm_op =
    Op{.name = "layer_norm",
       .tags = kStored,
       .inputs = {"input", {"weight", Input::kOptional}, {"bias", Input::kOptional}},
       .schema = &kLayerNorm,
       .infer = infer_layer_norm,
       .gradient =
           [](Backward& b, size_t input) {
             if (b.shared.empty()) b.shared = layer_norm_gradients(b);
             return std::move(b.shared[input]);
           },
       .reads = {kIn0 | kIn1, kIn0 | kIn1, kIn0 | kIn1},
       .cuts = cut_by_row};

}  // namespace

// Gives the result, and the mean and the spread that it used: the running variance, or in training
// the biased standard deviation, which fits where its square may not. It writes nothing.
Primitive batch_norm_op = Op{.name = "batch_norm",
                             .tags = kStored | kTakesEpilogue,
                             .inputs = {{"input", Input::kMatrix},
                                        {"weight", Input::kOptional},
                                        {"bias", Input::kOptional},
                                        {"running_mean", Input::kOptional},
                                        {"running_var", Input::kOptional}},
                             .schema = &kBatchNorm,
                             .infer = infer_batch_norm,
                             .gradient = batch_norm_gradient,
                             .reads = {kSaved, kSaved, kSaved}};

void update_running_statistics(const Tensor& running_mean, const Tensor& running_var,
                               const Tensor& mean, const Tensor& deviation, Dim count,
                               const Operand& momentum) {
  const Scoped no_grad(context().grad_enabled, false);
  const Scoped update(context().updating, true);
  const auto number = [&](const Operand& x) { return as_tensor(x, mean->dtype, mean); };
  const auto weights = [&](const auto& share, const auto& values, const auto& freedom) {
    return std::array{number(share), number(1 - share), number(share * values / freedom)};
  };
  // An empty batch moves nothing.
  const Dim any = count - max(count - 1, 0), freedom = max(count - 1, 1);
  const bool is_known = !momentum.tensor && !momentum.number.is_free() && !count.is_free();
  const auto [share, keep, unbiased] =
      is_known ? weights(momentum.number.to<double>() * any.value(), count.value(), freedom.value())
               : weights(number(momentum) * Scalar(any), Scalar(count), Scalar(freedom));
  const auto move = [&mean, &keep = keep](const Tensor& running, const Tensor& news) {
    copy_(running, binary(weigh_op, keep, cast(running, mean->dtype)) + news);
  };
  move(running_mean, mean * share);
  move(running_var, deviation * unbiased * deviation);
}

Tensor batch_norm(const Tensor& x, const MaybeTensor& running_mean, const MaybeTensor& running_var,
                  const MaybeTensor& weight, const MaybeTensor& bias, bool training,
                  const Operand& momentum, double eps) {
  if (x->rank() < 2)
    fail<ErrorKind::Index>("batch_norm: expected shape (N, C, ...), got ", x->shape);
  if (!(eps >= 0)) fail<ErrorKind::Value>("batch_norm: expected eps >= 0, got ", eps);
  const Tensors results = apply(batch_norm_op, {x, weight, bias, running_mean, running_var},
                                named(kBatchNorm.training(training), kBatchNorm.eps(eps)));
  if (training && running_mean) {
    update_running_statistics(running_mean, running_var, results[1], results[2],
                              values_per_channel(x), momentum);
  }
  return results[0];
}

}  // namespace mg
