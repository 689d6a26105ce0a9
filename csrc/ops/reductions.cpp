#include "autograd/engine.h"
#include "ops/formulas.h"
#include "ops/ops.h"

namespace mg {
namespace {

Dims reduced_shape(const Dims& shape, const Attrs& attrs, bool keepdim) {
  Dims result;
  for (size_t d = 0; d < shape.size(); ++d) {
    const bool reduced = std::ranges::binary_search(attrs[kReduce.dims], d);
    if (!reduced || keepdim) result.push_back(reduced ? 1 : shape[d]);
  }
  return result;
}

Dim reduced_count(const Dims& shape, const Attrs& attrs) {
  Dim count = 1;
  for (int64_t d : attrs[kReduce.dims]) count = count * shape[d];
  return count;
}

void reduced_result(Inference& c, DType dtype) {
  if (c.attrs[kReduce.dims].empty() && c.in[0]->rank() > 0) c.fail("expected a dimension");
  c.result(reduced_shape(c.in[0]->shape, c.attrs, c.attrs[kReduce.keepdim]), dtype);
}

template <bool kPosition>
void infer_pick(Inference& c) {
  const Tensor& x = c.in[0];
  if (kPosition && c.attrs[kReduce.dims].size() != 1) c.fail("expected one dimension");
  for (int64_t d : c.attrs[kReduce.dims]) {
    if (known_equal(x->shape[d], 0)) {
      c.fail<ErrorKind::Index>("cannot pick from dimension ", d, " of ", x->shape, ": it is empty");
    }
  }
  reduced_result(c, kPosition ? DType::Int64 : x->dtype);
}

// A result or its gradient, with the reduced dimensions back as sizes of 1.
Tensor kept(const Backward& b, const Tensor& reduced) {
  return reshape(reduced, reduced_shape(b.shape(0), b.attrs, true));
}

Tensor spread_evenly(const Backward& b, const Tensor& grad) {
  return expand(kept(b, grad), b.shape(0));
}

// Ties share the gradient equally. A NaN is always picked.
Tensor shared_by_ties(const Backward& b, const Tensor& candidates) {
  const Tensor hits = binary(bitwise_or_op, equal(candidates, kept(b, b.output())),
                             binary(ne_op, candidates, candidates));
  const Tensor grad = cast(kept(b, b.grad()), widened(b.grad()->dtype));
  return hits * (grad / sum(hits, Ints(b.attrs[kReduce.dims]), true));
}

Tensor sum_gradient(Backward& b, size_t) {
  const Dim divisor = b.attrs[kSum.divisor];
  return spread_evenly(b, known_equal(divisor, 1) ? b.grad() : b.grad() / Scalar(divisor));
}

Cuts cut_by_kept_axes(const Call& c) {
  Cuts cuts;
  for (int d = 0, kept = 0; d < c.in[0].rank(); ++d) {
    const bool reduced = std::ranges::binary_search(c.attrs[kReduce.dims], d);
    if (!reduced) cuts.push_back({{d, kept}});
    kept += !reduced || c.attrs[kReduce.keepdim];
  }
  return cuts;
}

// Gives int64 for integers, and at least float32 for floats.
Primitive sum_op = Op{.name = "sum",
                      .tags = kStored,
                      .inputs = {"input"},
                      .schema = &kSum,
                      .infer =
                          [](Inference& c) {
                            const DType dtype = known_equal(c.attrs[kSum.divisor], 1)
                                                    ? c.in[0]->dtype
                                                    : c.floats({0});
                            reduced_result(c, is_floating(dtype) ? widened(dtype) : DType::Int64);
                          },
                      .gradient = sum_gradient,
                      .cuts = cut_by_kept_axes};
Primitive count_nonzero_op =
    Op{.name = "count_nonzero",
       .inputs = {"input"},
       .schema = &kReduce,
       .infer = [](Inference& c) { reduced_result(c, DType::Int64); },
       .decompose =
           [](const Inputs& in, const Attrs& attrs) {
             return apply_one(sum_op, {binary(ne_op, in[0], 0)}, attrs.with(kSum.divisor(1)));
           }};

template <bool kPosition>
Op picking(std::string_view name) {
  const auto gradient = [](Backward& b, size_t) { return shared_by_ties(b, b.input(0)); };
  return Op{.name = name,
            .tags = kStored,
            .inputs = {"input"},
            .schema = &kReduce,
            .infer = infer_pick<kPosition>,
            .gradient = kPosition ? nullptr : +gradient,
            .reads = {kIn0 | kOut0},
            .cuts = cut_by_kept_axes};
}

Tensor spread_gradient(const Backward& b, const Tensor& x, bool is_deviation) {
  const Tensor y = kept(b, b.output());
  // Large deviations are halved, or they might overflow. The second mean is what rounding took
  // from the first, and has its history.
  const Tensor unit = 1 - cast(less(1, y), y->dtype) / 2;
  const Tensor rough = x * unit - kept(b, b.output(1)) * unit;
  const Tensor deviations =
      rough - statistic("var", Statistic::Mean, rough, Ints(b.attrs[kReduce.dims]), true)[0];
  const Tensor count = full({}, reduced_count(x->shape, b.attrs), y->dtype, y->device());
  const Tensor each =
      kept(b, b.grad()) / maximum(count - b.attrs[kStatistic.parameter].to<double>(), 0);
  return is_deviation ? apply_one(rescale_op, {deviations, y * unit, each})
                      : deviations * (each * 2 / unit);
}

// It is zero where an element or the norm is, in place of an infinite one.
Tensor norm_gradient(const Backward& b, const Tensor& x, double order) {
  if (order == 0) return full_like(x, 0);
  if (std::abs(order) > statistics::kEndlessOrder)
    return shared_by_ties(b, unary(abs_op, x)) * unary(sign_op, x);
  const Tensor y = kept(b, b.output()), factor = kept(b, b.output(1));
  const Tensor grad = kept(b, b.grad()) * factor;
  if (order == 1) return grad * unary(sign_op, x);
  if (order == 2) return apply_one(rescale_op, {x, y, grad * factor});
  const Tensor ratio = apply_one(rescale_op, {x, y, factor}), size = unary(abs_op, ratio);
  return grad * unary(sign_op, ratio) * pow(size + equal(size, 0), order - 1);
}

Tensor statistic_gradient(Backward& b, size_t) {
  const auto kind = b.attrs[kStatistic.kind];
  if (kind == Statistic::Sum) return spread_evenly(b, b.grad());
  if (kind == Statistic::Mean)
    return spread_evenly(b, b.grad() / Scalar(reduced_count(b.shape(0), b.attrs)));
  const Tensor x = cast(b.input(0), b.grad()->dtype);
  if (kind == Statistic::NanSum) return where(equal(x, x), kept(b, b.grad()), 0);
  if (kind == Statistic::NanMean)
    return where(equal(x, x), kept(b, b.grad() / detach(b.output(1))), 0);
  return kind == Statistic::Norm ? norm_gradient(b, x, b.attrs[kStatistic.parameter].to<double>())
                                 : spread_gradient(b, x, kind == Statistic::Deviation);
}

// Gives the two results of core/statistics.h.
Primitive statistic_op = Op{.name = "statistic",
                            .tags = kStored,
                            .inputs = {"input"},
                            .schema = &kStatistic,
                            .infer =
                                [](Inference& c) {
                                  c.floats({0});
                                  reduced_result(c, c.attrs.dtype);
                                  reduced_result(c, c.attrs.dtype);
                                },
                            .gradient = statistic_gradient,
                            .reads = {kIn0 | kOut0 | kOut1}};

Attrs over(std::string_view op, const Tensor& x, const Ints& dims, bool keepdim) {
  const Ints wrapped = wrap_dims(op, dims, x->rank());
  Ints sorted;
  for (int d = 0; d < x->rank(); ++d) {
    if (dims.empty() || std::ranges::count(wrapped, d)) sorted.push_back(d);
  }
  return named(kReduce.keepdim(keepdim), kReduce.dims(sorted));
}

}  // namespace

Primitive amax_op = picking<false>("amax"), amin_op = picking<false>("amin");
Primitive argmax_op = picking<true>("argmax"), argmin_op = picking<true>("argmin");

Tensor sum(const Tensor& x, const Ints& dims, bool keepdim) {
  const Tensor total = apply_one(sum_op, {x}, over("sum", x, dims, keepdim).with(kSum.divisor(1)));
  return is_half(x->dtype) ? cast(total, x->dtype) : total;
}

Tensor mean(const Tensor& x, const Ints& dims, bool keepdim) {
  if (!is_floating(x->dtype)) fail("mean: expected a floating-point tensor, got ", x);
  Attrs attrs = over("mean", x, dims, keepdim);
  attrs.set(kSum.divisor(reduced_count(x->shape, attrs)));
  return cast(apply_one(sum_op, {x}, attrs), x->dtype);
}

Tensor reduce(const Op& op, const Tensor& x, const Ints& dims, bool keepdim) {
  if (op.schema != &kReduce)
    fail<ErrorKind::Value>(op.name, " has other attributes than a reduction");
  return apply_one(op, {x}, over(op.name, x, dims, keepdim));
}

Tensors statistic(std::string_view name, Statistic kind, const Tensor& x, const Ints& dims,
                  bool keepdim, double parameter, DType dtype) {
  if (!is_floating(x->dtype)) fail(name, ": expected a floating-point tensor, got ", x->dtype);
  const Attrs attrs = over(name, x, dims, keepdim)
                          .with(kStatistic.kind(kind), kStatistic.parameter(parameter),
                                kStatistic.dtype(promote(widened(x->dtype), dtype)));
  return apply(statistic_op, {x}, attrs);
}

Tensor extreme_position(const Op& op, const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  if (dim && x->rank() > 0) return reduce(op, x, {*dim}, keepdim);
  if (dim) wrap_dim(op.name, *dim, 0);
  const Tensor flat = extreme_position(op, reshape(x, {x->numel()}), 0, false);
  return keepdim ? view(flat, Dims(x->rank(), 1)) : flat;
}

Tensor extremum(const Op& op, const Tensor& x, const Ints& dims, bool keepdim) {
  if (dims.empty() && known_equal(x->numel(), 0)) {
    fail(op.name, ": a tensor of shape ", x->shape, " has no element to pick");
  }
  return reduce(op, x, dims, keepdim);
}

Tensor sum_to(const Tensor& x, const Dims& shape) {
  const int added = x->rank() - static_cast<int>(shape.size());
  Ints dims;
  for (int d = 0; d < x->rank(); ++d) {
    if (d < added || shape[d - added] != x->shape[d]) dims.push_back(d);
  }
  if (dims.empty()) return x;
  return dims.size() == added ? sum(x, dims) : view(sum(x, dims, true), shape);
}

}  // namespace mg
