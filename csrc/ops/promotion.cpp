#include "ops/formulas.h"
#include "ops/ops.h"

// The elementwise functions. They choose a dtype, and give the primitives tensors that have it.
namespace mg {
namespace {

// PyTorch's rule: a number yields to a 0-d tensor, and that to a tensor with dimensions, unless it
// is of a higher category.
DType promoted(const Operand& a, const Operand& b) {
  const auto weight = [](const Operand& x) {
    return !x.tensor || x.is_number ? 0 : (*x.tensor)->rank() ? 2 : 1;
  };
  const auto dtype = [&](const Operand& x) {
    const DType own = x.tensor ? (*x.tensor)->dtype : x.number.dtype();
    return weight(x) == 0 && is_floating(own) ? default_float() : own;
  };
  if (weight(a) < weight(b)) return promoted(b, a);
  const bool yields = weight(b) < weight(a) && category(dtype(b)) <= category(dtype(a));
  return yields ? dtype(a) : promote(dtype(a), dtype(b));
}

}  // namespace

DType common_dtype(const Op& op, const Operand& a, const Operand& b) {
  const auto is_bool = [](const Operand& x) {
    return (x.tensor ? (*x.tensor)->dtype : x.number.dtype()) == DType::Bool;
  };
  if (&op == &sub_op && (is_bool(a) || is_bool(b))) {
    fail("sub: not defined for bool operands; invert a mask with ~, or convert it first");
  }
  const DType dtype = promoted(a, b);
  if (op.is(kFloating) && !is_floating(dtype)) return default_float();
  // Arithmetic wraps a number that does not fit, but a comparison must see it whole.
  const auto fits = [&](const Operand& x) {
    return x.is_number ? is_floating(dtype) : x.number.fits(dtype);
  };
  if (op.is(kPredicate) && !(fits(a) && fits(b))) return DType::Int64;
  return dtype;
}

Tensor as_tensor(const Operand& operand, DType dtype, const Operand& other) {
  if (operand.tensor) return cast(*operand.tensor, dtype);
  return full({}, operand.number, dtype, other.tensor ? (*other.tensor)->device() : Device());
}

Tensor unary(const Op& op, const Tensor& x) {
  if (is_floating(x->dtype)) return apply_one(op, {x});
  if (&op == &sign_op && x->dtype == DType::Bool) return clone(x);
  return apply_one(op, {op.is(kFloating) ? cast(x, default_float()) : x});
}

Tensor binary(const Op& op, const Operand& a, const Operand& b) {
  if (a.tensor && b.tensor) {
    const DType dtype = (*a.tensor)->dtype;
    if (dtype == (*b.tensor)->dtype && is_floating(dtype))
      return apply_one(op, {*a.tensor, *b.tensor});
  }
  const DType dtype = common_dtype(op, a, b);
  if (op.is(kPredicate) || !is_half(dtype))
    return apply_one(op, {as_tensor(a, dtype, b), as_tensor(b, dtype, a)});
  // A 16-bit float might not hold an operand of another dtype.
  const auto is_held = [&](const Operand& x) {
    if (x.tensor) return (*x.tensor)->dtype == dtype;
    if (x.number.is_free()) return false;
    const float number = x.number.to<float>();
    return number == (dtype == DType::Float16 ? float(Float16(number)) : float(BFloat16(number)));
  };
  const auto operand = [&](const Operand& x, const Operand& other) {
    return as_tensor(x, is_held(x) ? dtype : widened(dtype), other);
  };
  return cast(apply_one(op, {operand(a, b), operand(b, a)}), dtype);
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const DType dtype = promoted(a, b);
  for (const Scalar& number : {a.number, b.number}) {
    if (!number.fits(dtype)) fail("where: ", number, " does not fit in a ", dtype, " tensor");
  }
  return apply_one(where_op,
                   {condition, as_tensor(a, dtype, condition), as_tensor(b, dtype, condition)});
}

void check_exponent(DType dtype, const Operand& exponent) {
  if (exponent.tensor || exponent.number.is_free() || is_floating(dtype)) return;
  if (exponent.number.to<double>() < 0 || !exponent.number.fits(dtype)) {
    fail("pow: a ", dtype, " tensor cannot be raised to the power ", exponent.number);
  }
}

Tensor pow(const Operand& base, const Operand& exponent) {
  if (base.tensor && !exponent.tensor && !exponent.number.is_free()) {
    const Tensor x = cast(*base.tensor, common_dtype(pow_op, base, exponent));
    const double power = exponent.number.to<double>();
    check_exponent(x->dtype, exponent);
    if (x->dtype == DType::Bool) return power ? clone(x) : full_like(x, true);
    if (power == 2) return is_floating(x->dtype) ? apply_one(square_op, {x}) : x * x;
    if (power == 3 && !is_half(x->dtype)) return x * x * x;
    if (power == 0.5) return unary(sqrt_op, x);
  }
  return binary(pow_op, base, exponent);
}

}  // namespace mg
