#include <cmath>

#include "autograd/engine.h"
#include "core/context.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

// Queries, keys and values are (batch, heads, length, width), and the optional bias is
// (batch, heads, queries, keys).
namespace mg {
namespace {

// Heads usually lie side by side in memory. Results that keep them so can be merged by a view.
// As in PyTorch, a model without dense rows gives a contiguous result.
void result_ordered_like(Inference& c, const Dims& shape, const Tensor& model) {
  TensorImpl& result = c.result(shape, model->dtype);
  if (!c.has_strides || model->strides[3] != 1) return;
  Ints order = {3, 2, 1, 0};
  for (const auto& [i, j] : {std::pair(1, 2), {1, 3}, {2, 3}}) {
    const int64_t inner = model->strides[order[i]], outer = model->strides[order[j]];
    if (0 < outer && outer < inner) std::swap(order[i], order[j]);
  }
  result.strides = dense_strides(shape, order);
}

void infer_attention(Inference& c) {
  c.floats({0, 1, 2, 3});
  const Dims &q = c.in[0]->shape, &k = c.in[1]->shape, &v = c.in[2]->shape;
  if (known_different(k, {q[0], q[1], k[2], q[3]}) ||
      known_different(v, {q[0], q[1], k[2], v[3]})) {
    c.fail("queries, keys and values of the shapes ", q, ", ", k, " and ", v,
           " do not fit together");
  }
  if (c.in[3] && known_different(c.in[3]->shape, {q[0], q[1], q[2], k[2]})) {
    c.fail("queries ", q, " and keys ", k, " cannot have a mask of shape ", c.in[3]->shape);
  }
  result_ordered_like(c, {q[0], q[1], q[2], v[3]}, c.in[0]);
}

// Gives the gradients of the queries, keys and values.
Primitive attention_backward_op =
    Op{.name = "attention_backward",
       .inputs = {"query", "key", "value", {"bias", Input::kOptional}, "grad"},
       .schema = &kAttention,
       .infer =
           [](Inference& c) {
             for (size_t i = 0; i < 3; ++i) result_ordered_like(c, c.in[i]->shape, c.in[i]);
           },
       .flops =
           [](const Call& c) {
             return 2.0 * c.in[1].shape[2] * (3 * c.in[0].numel() + 2 * c.in[4].numel());
           }};

// The same from differentiable parts, with the gradient of the bias.
Tensors composed_attention_backward(const Backward& b) {
  const Tensor q = b.input(0), k = b.input(1), v = b.input(2), bias = b.input(3);
  const double scale = b.attrs[kAttention.scale].to<double>();
  Tensor scores = matmul(q, transpose(k, 2, 3)) * scale;
  if (bias) scores = scores + bias;
  if (b.attrs[kAttention.is_causal]) {
    const auto places = [](const Tensor& x) {
      return arange(0, x->shape[2], 1, DType::Int64, x->device());
    };
    scores = where(less(unsqueeze(places(q), 1), places(k)), -INFINITY, scores);
  }
  const Tensor blind = equal(sum(binary(ne_op, scores, -INFINITY), {3}, true), 0);
  const Tensor weights = where(blind, 0, softmax(where(blind, 0, scores), 3));
  const Tensor weighted = weights * matmul(b.grad(), transpose(v, 2, 3));
  const Tensor of_scores = weighted - weights * sum(weighted, {3}, true);
  return {matmul(of_scores, k) * scale, matmul(transpose(of_scores, 2, 3), q) * scale,
          matmul(transpose(weights, 2, 3), b.grad()), of_scores};
}

Tensor attention_gradient(Backward& b, size_t input) {
  if (b.shared.empty()) {
    b.shared = context().grad_enabled || b.needed[3]
                   ? composed_attention_backward(b)
                   : apply(attention_backward_op,
                           {b.input(0), b.input(1), b.input(2), b.input(3), b.grad()}, b.attrs);
  }
  return std::move(b.shared[input]);
}

constexpr uint16_t kEveryInput = kIn0 | kIn1 | kIn2 | kIn3;

// A query that sees no key gives zeros.
Primitive attention_op = Op{.name = "attention",
                            .tags = kStored,
                            .inputs = {{"query", Input::kImage},
                                       {"key", Input::kImage},
                                       {"value", Input::kImage},
                                       {"bias", Input::kImage | Input::kOptional}},
                            .schema = &kAttention,
                            .infer = infer_attention,
                            .gradient = attention_gradient,
                            .reads = {kEveryInput, kEveryInput, kEveryInput, kEveryInput},
                            .flops = [](const Call& c) {
                              return 2.0 * c.in[1].shape[2] * (c.in[0].numel() + c.out[0].numel());
                            }};

}  // namespace

}  // namespace mg
