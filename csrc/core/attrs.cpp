#include "core/attrs.h"

#include <bit>
#include <limits>

#include "core/error.h"

namespace mg {

void fail_dispatch(DType dtype) {
  fail<ErrorKind::NotImplemented>("this kernel has no code for ", dtype);
}

bool Scalar::fits(DType dtype) const {
  if (free_ || category(dtype) != 1) return true;
  return dispatch(dtype, [&]<class T>() {
    using Limits = std::numeric_limits<T>;
    if (dtype_ != DType::Float64) return integer_ >= Limits::lowest() && integer_ <= Limits::max();
    return real_ >= static_cast<double>(Limits::lowest()) &&
           real_ < static_cast<double>(Limits::max()) + 1;
  });
}

int64_t Scalar::bits() const {
  if (dtype_ == DType::Float64) return std::bit_cast<int64_t>(real_);
  return free_ ? dim_.bits() : integer_;
}

std::string to_text(const Scalar& scalar) {
  if (scalar.is_free()) return to_text(scalar.dim());
  if (scalar.dtype() == DType::Bool) return scalar.to<bool>() ? "True" : "False";
  return is_floating(scalar.dtype()) ? to_text(scalar.to<double>()) : to_text(scalar.to<int64_t>());
}

bool Attrs::any_free() const {
  return mg::any_free(ints) || std::ranges::any_of(scalars, &Scalar::is_free);
}

Attrs Attrs::bind(const Bindings& bindings) const {
  Attrs bound = *this;
  for (Dim& dim : bound.ints) dim = dim.bind(bindings);
  for (Scalar& scalar : bound.scalars) {
    if (scalar.is_free()) scalar = scalar.dim().bind(bindings);
  }
  return bound;
}

}  // namespace mg
