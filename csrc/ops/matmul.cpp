#include "autograd/engine.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

void infer_matmul(Inference& c) {
  const Tensor &a = c.in[0], &b = c.in[1], &bias = c.in[2];
  Dims left = a->shape, right = b->shape;
  if (c.attrs[kMatmul.transpose_a]) std::swap(left[left.size() - 2], left.back());
  if (c.attrs[kMatmul.transpose_b]) std::swap(right[right.size() - 2], right.back());
  const Dim rows = left[left.size() - 2], inner = right[right.size() - 2], columns = right.back();
  if (known_different(left.back(), inner)) {
    c.fail("cannot multiply ", left, " by ", right, ": inner sizes ", left.back(), " and ", inner,
           " differ");
  }
  for (const Tensor& other : {b, bias}) {
    if (other && other->dtype != a->dtype) {
      c.fail("expected one dtype, got ", a, " and ", other, "; convert one of them with .to()");
    }
  }
  if (a->dtype == DType::Bool) c.fail<ErrorKind::NotImplemented>("not defined for bool tensors");
  if (bias && known_different(bias->shape, {columns})) {
    c.fail("expected a bias of shape (", columns, ",), got ", bias->shape);
  }
  left.resize(left.size() - 2);
  right.resize(right.size() - 2);
  Dims shape = broadcast_shapes("matmul, over the batch dimensions", left, right);
  shape.push_back(rows);
  shape.push_back(columns);
  c.result(shape, a->dtype);
}

Cuts matmul_cuts(const Call& c) {
  constexpr int64_t kSmall = 16 << 10;  // elements
  const Array &a = c.in[0], &b = c.in[1], &out = c.out[0];
  const int last = out.rank() - 1, transpose_a = c.attrs[kMatmul.transpose_a];
  const int a_depth = a.rank() - 1 - transpose_a, a_rows = a.rank() - 2 + transpose_a;
  const int b_depth = b.rank() - 2 + c.attrs[kMatmul.transpose_b];
  Cuts cuts = cuts_along(c, 0, last - 1);
  constexpr int kWhole = Cut::kWhole;
  cuts.push_back({{a_rows, kWhole, kWhole, last - 1}, 48});
  for (Cut& cut : cuts)
    cut.is_cheap =
        (cut.axes[0] >= 0 || a.numel() <= kSmall) && (cut.axes[1] >= 0 || b.numel() <= kSmall);
  if (out.numel() <= kSmall && is_floating(out.dtype) && !c.in[2].defined)
    cuts.push_back({{a_depth, b_depth, kWhole, Cut::kSummed}, 48});
  return cuts;
}

Tensor matmul_gradient(Backward& b, size_t input);

Primitive matmul_op =
    Op{.name = "matmul",
       .tags = kStored | kTakesEpilogue,
       .inputs = {{"a", Input::kMatrix}, {"b", Input::kMatrix}, {"bias", Input::kOptional}},
       .schema = &kMatmul,
       .infer = infer_matmul,
       .gradient = matmul_gradient,
       .reads = {kIn1, kIn0},
       .flops =
           [](const Call& c) {
             const Array& a = c.in[0];
             return 2.0 * c.out[0].numel() * a.shape[a.rank() - 1 - c.attrs[kMatmul.transpose_a]];
           },
       .cuts = matmul_cuts};

Tensor multiply(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                const Tensor& bias = {}) {
  return apply_one(matmul_op, {a, b, bias},
                   named(kMatmul.transpose_a(transpose_a), kMatmul.transpose_b(transpose_b)));
}

Tensor matmul_gradient(Backward& b, size_t input) {
  const bool transpose_a = b.attrs[kMatmul.transpose_a], transpose_b = b.attrs[kMatmul.transpose_b];
  Tensor grad = b.grad();
  if (input == 2) return grad;
  Tensor other = b.input(1 - input);
  if (input == 0) {
    return transpose_a ? multiply(other, transpose_b, grad, true)
                       : multiply(grad, false, other, !transpose_b);
  }
  // A matrix that the whole batch shares gets one product over all rows, rather than a sum of many.
  if (b.shape(1).size() == 2 && other->rank() > 2 && !transpose_a) {
    grad = flatten(grad, 0, -2);
    other = flatten(other, 0, -2);
  }
  return transpose_b ? multiply(grad, true, other, transpose_a)
                     : multiply(other, !transpose_a, grad, false);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a->rank() == 0 || b->rank() == 0) {
    fail("matmul: cannot multiply ", a->shape, " by ", b->shape, ": both need a dimension");
  }
  if (b->rank() == 1) return as_new(select(matmul(a, unsqueeze(b, 1)), -1, 0));
  if (a->rank() == 1) return as_new(select(matmul(unsqueeze(a, 0), b), -2, 0));
  return multiply(a, false, b, false);
}

Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  if (x->rank() == 0 || weight->rank() == 0 || weight->rank() > 2) {
    fail("linear: cannot apply a weight of shape ", weight->shape, " to ", x->shape);
  }
  if (weight->rank() == 1) return bias ? matmul(x, weight) + bias : matmul(x, weight);
  if (bias && !known_equal(bias->shape, {weight->shape[0]})) return linear(x, weight, {}) + bias;
  if (x->rank() == 1) return as_new(select(linear(unsqueeze(x, 0), weight, bias), 0, 0));
  return multiply(x, false, weight, true, bias);
}

}  // namespace mg
