#include <cmath>

#include "autograd/engine.h"
#include "core/context.h"
#include "core/recorder.h"
#include "ops/apply.h"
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
  if (const DType dtype = c.floats({0, 1, 2}); c.in[3] && c.in[3]->dtype != widened(dtype))
    c.floats({0, 3});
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
       .inputs = {"query",
                  "key",
                  "value",
                  {"bias", Input::kOptional},
                  "grad",
                  {"random_key", Input::kOptional}},
       .schema = &kDropoutAttention,
       .infer =
           [](Inference& c) {
             for (size_t i = 0; i < 3; ++i) result_ordered_like(c, c.in[i]->shape, c.in[i]);
           },
       .flops =
           [](const Call& c) {
             return 2.0 * c.in[1].shape[2] * (3 * c.in[0].numel() + 2 * c.in[4].numel());
           }};

Tensor weights_of(const Tensor& q, const Tensor& k, const Tensor& bias, const Attrs& attrs) {
  Tensor scores = matmul(q, transpose(k, 2, 3)) * attrs[kAttention.scale].to<double>();
  if (bias) scores = scores + widened(bias);
  if (attrs[kAttention.is_causal]) {
    const auto places = [](const Tensor& x) {
      return arange(0, x->shape[2], 1, DType::Int64, x->device());
    };
    scores = where(less(unsqueeze(places(q), 1), places(k)), -INFINITY, scores);
  }
  const Tensor blind = equal(sum(binary(ne_op, scores, -INFINITY), {3}, true), 0);
  return where(blind, 0, softmax(where(blind, 0, scores), 3));
}

Tensor dropped(const Tensor& weights, const Tensor& key, const Attrs& attrs) {
  return apply_one(dropout_op, {weights, key}, named(kDropout.p(attrs[kDropoutAttention.p])));
}

// The same from differentiable parts, with the gradient of the bias.
Tensors composed_attention_backward(const Backward& b, const Tensor& key) {
  const Tensor q = widened(b.input(0)), k = widened(b.input(1)), v = widened(b.input(2));
  const Tensor grad = widened(b.grad()), weights = weights_of(q, k, b.input(3), b.attrs);
  const Tensor kept = key ? dropped(weights, key, b.attrs) : weights;
  const double scale = b.attrs[kAttention.scale].to<double>();
  const Tensor weighted = kept * matmul(grad, transpose(v, 2, 3));
  const Tensor of_scores = weighted - weights * sum(weighted, {3}, true);
  return {matmul(of_scores, k) * scale, matmul(transpose(of_scores, 2, 3), q) * scale,
          matmul(transpose(kept, 2, 3), grad), of_scores};
}

template <bool kDrops>
Tensor attention_gradient(Backward& b, size_t input) {
  if (b.shared.empty()) {
    const Tensor key = kDrops ? b.input(4) : Tensor();
    const Attrs attrs = kDrops ? b.attrs : b.attrs.with(kDropoutAttention.p(0));
    b.shared = context().grad_enabled || b.needed[3]
                   ? composed_attention_backward(b, key)
                   : apply(attention_backward_op,
                           {b.input(0), b.input(1), b.input(2), b.input(3), b.grad(), key}, attrs);
  }
  return std::move(b.shared[input]);
}

constexpr uint16_t kEveryInput = kIn0 | kIn1 | kIn2 | kIn3, kWithKey = kEveryInput | kIn4;

double attention_flops(const Call& c) {
  return 2.0 * c.in[1].shape[2] * (c.in[0].numel() + c.out[0].numel());
}

// A query that sees no key gives zeros.
Primitive attention_op = Op{.name = "attention",
                            .tags = kStored,
                            .inputs = {{"query", Input::kImage},
                                       {"key", Input::kImage},
                                       {"value", Input::kImage},
                                       {"bias", Input::kImage | Input::kOptional}},
                            .schema = &kAttention,
                            .infer = infer_attention,
                            .gradient = attention_gradient<false>,
                            .reads = {kEveryInput, kEveryInput, kEveryInput, kEveryInput},
                            .flops = attention_flops};

Tensor composed_dropout_attention(const Inputs& in, const Attrs& attrs) {
  const Tensor weights = weights_of(widened(in[0]), widened(in[1]), in[3], attrs);
  return cast(matmul(dropped(weights, in[4], attrs), widened(in[2])), in[0]->dtype);
}

// A GPU has no such kernel, and a test program switches off only dropout itself.
bool expand_dropout_attention(const Inputs& in, const Attrs& attrs, Tensors& results) {
  const auto is_on_host = [](const Tensor& x) { return !x || x->device().is_host(); };
  if (devices_known() && std::ranges::all_of(in, is_on_host)) return false;
  declared_results(find_op("dropout_attention"), in, attrs);
  results.push_back(composed_dropout_attention(in, attrs));
  return true;
}

// The same, with the mask that dropout would draw for the weights.
Primitive dropout_attention_op = Op{.name = "dropout_attention",
                                    .tags = kAnyDevices,
                                    .inputs = {{"query", Input::kImage},
                                               {"key", Input::kImage},
                                               {"value", Input::kImage},
                                               {"bias", Input::kImage | Input::kOptional},
                                               {"random_key", Input::kKey}},
                                    .schema = &kDropoutAttention,
                                    .infer = infer_attention,
                                    .gradient = attention_gradient<true>,
                                    .reads = {kWithKey, kWithKey, kWithKey, kWithKey},
                                    .expand = expand_dropout_attention,
                                    .decompose = composed_dropout_attention,
                                    .flops = attention_flops};

}  // namespace

}  // namespace mg
