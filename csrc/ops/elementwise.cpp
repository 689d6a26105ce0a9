#include <cmath>

#include "autograd/engine.h"
#include "ops/formulas.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

// The basic elementwise operations, for which each device has code of its own. core/formulas.h
// derives the others from them.
namespace mg {
namespace {

void infer_where(Inference& c) {
  if (c.in[0]->dtype != DType::Bool) c.fail("expected a bool condition, got ", c.in[0]);
  if (c.in[1]->dtype != c.in[2]->dtype)
    c.fail("expected one dtype, got ", c.in[1], " and ", c.in[2]);
  broadcast_result(c, c.in[1]->dtype);
}

using Rule = Tensor (*)(Backward&, size_t);

Op basic(std::string_view name, const char* second, uint32_t tags, Rule gradient, Reads reads) {
  return Op{.name = name,
            .tags = kElementwise | kStored | tags,
            .inputs = {"input", second},
            .infer = infer_elementwise,
            .gradient = gradient,
            .reads = reads};
}
Op of_one(std::string_view name, uint32_t tags, Rule gradient, Reads reads = {}) {
  return basic(name, "", tags, gradient, reads);
}
Op of_two(std::string_view name, uint32_t tags, Rule gradient = nullptr, Reads reads = {}) {
  return basic(name, "other", tags, gradient, reads);
}

constexpr uint16_t kBoth = kIn0 | kIn1;

Tensor zero_gradient(Backward& b, size_t) { return full_like(b.grad(), 0); }

// An integer is its own result.
Op rounding(std::string_view name, uint32_t tags = kUnary) {
  Op op = of_one(name, tags | kNumeric, zero_gradient);
  op.expand = [](const Inputs& in, const Attrs&, Tensors& results) {
    if (!is_floating(in[0]->dtype) && in[0]->dtype != DType::Bool) results.push_back(clone(in[0]));
    return !results.empty();
  };
  return op;
}

// A tie gives half to each side.
template <bool kMaximum>
Tensor extremum_gradient(Backward& b, size_t i) {
  const Tensor mine = b.input(i), other = b.input(1 - i);
  const Tensor loses = kMaximum ? less(mine, other) : less(other, mine);
  return where(loses, 0, where(equal(mine, other), b.grad() / 2, b.grad()));
}

Tensor pow_gradient(Backward& b, size_t i) {
  const Tensor base = b.input(0), exponent = b.input(1);
  if (i == 0) return apply_one(pow_backward_op, {b.grad(), base, exponent});
  const Tensor flat = equal(base, 0) * binary(le_op, 0, exponent);
  return b.grad() * where(flat, 0, b.output() * unary(log_op, base));
}

// For a derivative that takes the gradient and the forward result.
template <Primitive& derivative>
Tensor fused_gradient(Backward& b, size_t) {
  return binary(derivative, b.grad(), b.output());
}

Tensor apply_named(std::string_view name, const Tensor& x) { return unary(find_op(name), x); }

// A function of floats, defined by its derivative.
template <class Slope>
Op smooth(std::string_view name, Slope) {
  return of_one(name, kUnary | kFloating,
                [](Backward& b, size_t) { return b.grad() * Slope{}(b.input(0)); }, {kIn0});
}

// The same, where a division by the derivative's reciprocal takes fewer steps.
template <class Run>
Op smooth_over(std::string_view name, Run) {
  return of_one(name, kUnary | kFloating,
                [](Backward& b, size_t) { return b.grad() / Run{}(b.input(0)); }, {kIn0});
}

Tensor bell(const Tensor& x) { return unary(exp_op, -(x * x)); }
Tensor one_minus_square(const Tensor& x) { return (1 - x) * (1 + x); }

// At a negative number, elu's derivative is a scaled exponential times the gradient, in one pass.
template <int kSign>
Tensor erf_gradient(Backward& b, size_t) {
  const Tensor x = b.input(0), scale = full({}, kSign * M_2_SQRTPI, x->dtype, x->device());
  return apply_one(elu_backward_op, {b.grad(), -(x * x), scale});
}

// Takes the order and x.
Primitive polygamma_op =
    of_two("polygamma", kFloating,
           [](Backward& b, size_t i) {
             return i ? b.grad() * binary(b.node->op, b.input(0) + 1, b.input(1)) : Tensor();
           },
           {0, kBoth});

using Point = const Tensor&;
Primitive smooth_ops[] = {
    smooth("log2", [](Point x) { return M_LOG2E / x; }),
    smooth("log10", [](Point x) { return M_LOG10E / x; }),
    smooth("tan", [](Point x) { return pow(unary(cos_op, x), -2); }),
    smooth("asin", [](Point x) { return pow(one_minus_square(x), -0.5); }),
    smooth("acos", [](Point x) { return -pow(one_minus_square(x), -0.5); }),
    smooth_over("atan", [](Point x) { return x * x + 1; }),
    smooth("sinh", [](Point x) { return apply_named("cosh", x); }),
    smooth("cosh", [](Point x) { return apply_named("sinh", x); }),
    smooth("asinh", [](Point x) { return pow(x * x + 1, -0.5); }),
    smooth("acosh", [](Point x) { return pow((x - 1) * (x + 1), -0.5); }),
    smooth_over("atanh", [](Point x) { return one_minus_square(x); }),
    smooth_over("erfinv", [](Point x) { return bell(apply_named("erfinv", x)) * M_2_SQRTPI; }),
    smooth("lgamma", [](Point x) { return binary(polygamma_op, 0, x); })};

Primitive relu_op = of_one("relu", kUnary | kNumeric, fused_gradient<relu_backward_op>, {kOut0});
Primitive exp2_op =
    of_one("exp2", kUnary | kFloating,
           [](Backward& b, size_t) { return b.grad() * b.output() * M_LN2; }, {kOut0});
Primitive round_op = rounding("round", 0);
Primitive ceil_op = rounding("ceil");
Primitive fmod_op =
    of_two("fmod", kBinary | kNumeric | kCanFail,
           [](Backward& b, size_t i) {
             if (i == 0) return b.grad();
             const Tensor ratio = b.input(0) / b.input(1);
             return -b.grad() * unary(sign_op, ratio) * unary(floor_op, unary(abs_op, ratio));
           },
           {0, kBoth});
Primitive atan2_op =
    of_two("atan2", kBinary | kFloating,
           [](Backward& b, size_t i) {
             const Tensor y = b.input(0), x = b.input(1), square = x * x + y * y;
             return b.grad() * (i ? -y : x) / where(equal(square, 0), INFINITY, square);
           },
           {kBoth, kBoth});

}  // namespace

Primitive add_op = of_two("add", kBinary, [](Backward& b, size_t) { return b.grad(); });
Primitive sub_op = of_two("sub", kBinary | kNumeric, [](Backward& b, size_t i) {
  return i ? -sum_to(b.grad(), b.shape(1)) : b.grad();
});
Primitive mul_op = of_two(
    "mul", kBinary, [](Backward& b, size_t i) { return b.grad() * b.input(1 - i); }, {kIn1, kIn0});
Primitive div_op =
    of_two("div", kBinary | kFloating,
           [](Backward& b, size_t i) {
             const Tensor divisor = b.input(1);
             return i ? -b.grad() * (b.input(0) / divisor / divisor) : b.grad() / divisor;
           },
           {kIn1, kBoth});
Primitive pow_op = of_two("pow", kBinary | kNumeric, pow_gradient, {kBoth, kBoth | kOut0});
Primitive floor_divide_op = of_two("floor_divide", kBinary | kNumeric | kCanFail, zero_gradient);
Primitive remainder_op =
    of_two("remainder", kBinary | kNumeric | kCanFail,
           [](Backward& b, size_t i) {
             return i ? -b.grad() * binary(floor_divide_op, b.input(0), b.input(1)) : b.grad();
           },
           {0, kBoth});
Primitive maximum_op = of_two("maximum", kBinary, extremum_gradient<true>, {kBoth, kBoth});
Primitive minimum_op = of_two("minimum", kBinary, extremum_gradient<false>, {kBoth, kBoth});
Primitive eq_op = of_two("eq", kBinary | kPredicate);
Primitive ne_op = of_two("ne", kBinary | kPredicate);
Primitive lt_op = of_two("lt", kBinary | kPredicate);
Primitive le_op = of_two("le", kBinary | kPredicate);
Primitive bitwise_and_op = of_two("bitwise_and", kBinary | kIntegral);
Primitive bitwise_or_op = of_two("bitwise_or", kBinary | kIntegral);
Primitive bitwise_xor_op = of_two("bitwise_xor", kBinary | kIntegral);

Primitive sign_op = of_one("sign", kUnary | kNumeric, zero_gradient);
Primitive where_op =
    Op{.name = "where",
       .tags = kElementwise | kStored,
       .inputs = {"condition", "input", "other"},
       .infer = infer_where,
       .gradient =
           [](Backward& b, size_t i) {
             return i == 1 ? where(b.input(0), b.grad(), 0) : where(b.input(0), 0, b.grad());
           },
       .reads = {0, kIn0, kIn0}};
Primitive neg_op = of_one("neg", kUnary | kNumeric, [](Backward& b, size_t) { return -b.grad(); });
Primitive abs_op =
    of_one("abs", kUnary | kNumeric,
           [](Backward& b, size_t) { return b.grad() * unary(sign_op, b.input(0)); }, {kIn0});
Primitive floor_op = rounding("floor");
Primitive exp_op = of_one("exp", kUnary | kFloating,
                          [](Backward& b, size_t) { return b.grad() * b.output(); }, {kOut0});
Primitive log_op = of_one("log", kUnary | kFloating,
                          [](Backward& b, size_t) { return b.grad() / b.input(0); }, {kIn0});
Primitive sqrt_op =
    of_one("sqrt", kUnary | kFloating,
           [](Backward& b, size_t) { return b.grad() / (b.output() * 2); }, {kOut0});
Primitive trunc_op = rounding("trunc");
Primitive tanh_op = of_one("tanh", kUnary | kFloating, fused_gradient<tanh_backward_op>, {kOut0});
Primitive sigmoid_op =
    of_one("sigmoid", kUnary | kFloating, fused_gradient<sigmoid_backward_op>, {kOut0});
Primitive erf_op = of_one("erf", kUnary | kFloating, erf_gradient<1>, {kIn0});
Primitive erfc_op = of_one("erfc", kUnary | kFloating, erf_gradient<-1>, {kIn0});
Primitive expm1_op = smooth("expm1", [](Point x) { return unary(exp_op, x); });
Primitive log1p_op = smooth_over("log1p", [](Point x) { return x + 1; });
Primitive sin_op = smooth("sin", [](Point x) { return unary(cos_op, x); });
Primitive cos_op = smooth("cos", [](Point x) { return -unary(sin_op, x); });

}  // namespace mg
