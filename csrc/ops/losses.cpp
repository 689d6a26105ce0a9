#include "autograd/engine.h"
#include "core/context.h"
#include "ops/formulas.h"
#include "ops/ops.h"

namespace mg {
namespace {

void infer_softmax(Inference& c) { c.result(c.in[0]->shape, c.floats({0})); }

// It is fastest when its inputs have one layout.
template <bool kLog>
Primitive softmax_backward_op = Op{.name = kLog ? "log_softmax_backward" : "softmax_backward",
                                   .tags = kOverwrites,
                                   .inputs = {"grad", "result"},
                                   .schema = &kAlong,
                                   .infer = infer_softmax,
                                   .cuts = cuts_across_dim};

template <bool kLog>
Tensor softmax_gradient(Backward& b, size_t) {
  if (!context().grad_enabled)
    return apply_one(softmax_backward_op<kLog>, {contiguous(b.grad()), b.output()}, b.attrs);
  const Tensor g = widened(b.grad()), y = widened(b.output());
  const Tensor total = sum(kLog ? g : g * y, {b.attrs[kAlong.dim]}, true);
  return kLog ? g - binary(weigh_op, total, unary(exp_op, y)) : y * (g - total);
}

template <bool kLog>
Primitive softmax_op = Op{.name = kLog ? "log_softmax" : "softmax",
                          .tags = kStored | kOverwrites,
                          .inputs = {"input"},
                          .schema = &kAlong,
                          .infer = infer_softmax,
                          .gradient = softmax_gradient<kLog>,
                          .reads = {kOut0},
                          .cuts = cuts_across_dim};

Tensor along(const Op& op, const Tensor& x, int64_t dim) {
  const Attrs attrs = named(kAlong.dim(wrap_dim(op.name, dim, x->rank())));
  return x->rank() ? apply_one(op, {x}, attrs)
                   : as_new(view(apply_one(op, {view(x, {1})}, attrs), {}));
}

void infer_nll_loss(Inference& c) {
  const Tensor &x = c.in[0], &target = c.in[1], &weight = c.in[2];
  const DType dtype = c.floats({0, 2});
  if (target->rank() > 1) c.fail("expected a vector of class indices, got shape ", target->shape);
  if (known_different(target->shape, {x->shape[0]})) {
    c.fail<ErrorKind::Value>("scores of shape ", x->shape, " need ", x->shape[0],
                             " targets, got shape ", target->shape);
  }
  if (weight && known_different(weight->shape, {x->shape[1]})) {
    c.fail("expected a weight for each of ", x->shape[1], " classes, got shape ", weight->shape);
  }
  c.result(c.attrs[kNllLoss.reduction] == Reduction::None ? Dims{x->shape[0]} : Dims(), dtype);
  c.result({}, dtype);
}

extern Primitive nll_loss_op;
constexpr auto kScoresShape = kWithShape<NllLoss>.shape;

Primitive nll_loss_backward_op = Op{
    .name = "nll_loss_backward",
    .inputs = {"grad", "target", {"weight", Input::kOptional}, "total_weight"},
    .schema = &kWithShape<NllLoss>,
    .infer = [](Inference& c) { c.result(Dims(c.attrs[kScoresShape]), c.in[0]->dtype); },
    .gradient =
        [](Backward& b, size_t) {
          return apply_one(nll_loss_op, {b.grad(), b.input(1), b.input(2)},
                           b.attrs.with(kScoresShape({})));
        },
    .reads = {kIn1 | kIn2},
    .cuts =
        [](const Call& c) { return Cuts{{{c.in[0].rank() - 1, 0, Cut::kWhole, Cut::kWhole, 0}}}; }};

Tensor nll_loss_gradient(Backward& b, size_t) {
  const Attrs attrs = b.attrs.with(kScoresShape(b.shape(0)));
  return apply_one(nll_loss_backward_op, {b.grad(), b.input(1), b.input(2), b.output(1)}, attrs);
}

// Takes (N, C) scores, N targets and C optional weights; gives the loss and the total weight.
Primitive nll_loss_op =
    Op{.name = "nll_loss",
       .tags = kCanFail | kStored,
       .inputs = {{"input", Input::kRows}, {"target", Input::kIndex}, {"weight", Input::kOptional}},
       .schema = &kNllLoss,
       .infer = infer_nll_loss,
       .gradient = nll_loss_gradient,
       .reads = {kIn1 | kIn2 | kOut1}};

}  // namespace

Tensor softmax(const Tensor& x, int64_t dim) { return along(softmax_op<false>, x, dim); }
Tensor log_softmax(const Tensor& x, int64_t dim) { return along(softmax_op<true>, x, dim); }

Tensor nll_loss(const Tensor& x, const Tensor& target, const Tensor& weight, Reduction reduction,
                int64_t ignore_index) {
  if (target->dtype != DType::Int64 && target->dtype != DType::UInt8) {
    fail("nll_loss: expected int64 class indices, got ", target, "; convert them with .long()");
  }
  if (x->rank() == 0) fail<ErrorKind::Value>("nll_loss: the scores need a dimension of classes");
  if (context().grad_enabled && requires_grad(weight)) {
    fail("nll_loss: there is no gradient for the class weights; detach() them");
  }
  if (x->rank() == 2) {
    const Attrs attrs = named(kNllLoss.reduction(reduction), kNllLoss.ignore_index(ignore_index));
    return apply_one(nll_loss_op, {x, cast(target, DType::Int64), weight}, attrs);
  }
  // One sample, or a sample at every position of further dimensions.
  const int classes = x->rank() > 1;
  Dims samples = x->shape;
  samples.erase(classes);
  if (known_different(target->shape, samples) &&
      !(samples.empty() && known_equal(target->shape, {1}))) {
    fail("nll_loss: scores of shape ", x->shape, " need targets of shape ", samples, ", got ",
         target->shape);
  }
  Ints order;
  for (int d = 0; d < x->rank(); ++d) {
    if (d != classes) order.push_back(d);
  }
  order.push_back(classes);
  const Dim count = product(samples);
  const Tensor rows = reshape(permute(x, order), {count, x->shape[classes]});
  const Tensor checked = samples.empty() ? target : expand(target, samples);
  const Tensor loss =
      nll_loss(rows, reshape(checked, {target->numel()}), weight, reduction, ignore_index);
  return reduction == Reduction::None ? as_new(view(loss, samples)) : loss;
}

}  // namespace mg
