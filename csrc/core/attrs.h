#pragma once

#include <memory>
#include <string>

#include "core/device.h"
#include "core/dim.h"
#include "core/dtype.h"

namespace mg {

// A Python number, or a size that a program learns from its feeds.
class Scalar {
 public:
  Scalar() {}
  Scalar(bool value) : dtype_(DType::Bool), integer_(value) {}
  Scalar(int value) : integer_(value) {}
  Scalar(int64_t value) : integer_(value) {}
  Scalar(double value) : dtype_(DType::Float64), real_(value) {}
  Scalar(Dim value) : free_(value.is_free()), dim_(value) {
    if (!free_) integer_ = value.bits();
  }

  DType dtype() const { return dtype_; }  // Bool, Int64 or Float64
  bool is_free() const { return free_; }
  Dim dim() const { return free_ ? dim_ : Dim(to<int64_t>()); }

  // A float must be within the range of an integer T; fits() tells.
  template <class T>
  T to() const {
    if (dtype_ == DType::Float64) return static_cast<T>(real_);
    return static_cast<T>(free_ ? dim_.value() : integer_);
  }
  bool fits(DType dtype) const;

  // Equal for scalars of one dtype only if they are the same number, NaN and -0.0 included.
  int64_t bits() const;

 private:
  DType dtype_ = DType::Int64;
  bool free_ = false;
  union {
    int64_t integer_ = 0;
    double real_;
    Dim dim_;
  };
};

std::string to_text(const Scalar& scalar);

// An attribute with structure: the sub-programs of control flow, or fused bytecode. Immutable.
struct Payload {
  virtual ~Payload() = default;
  virtual std::string describe() const = 0;
};

// Everything that an operation takes besides tensors. Each operation documents its use of them.
struct Attrs {
  Dims ints = {};
  SmallVector<Scalar, 2> scalars = {};
  DType dtype = DType::Float32;  // of the result, where the inputs do not decide it
  std::shared_ptr<const Payload> payload = {};
  Device device = {};  // of the result, for kCreates and transfers

  int64_t integer(size_t i) const { return ints[i].value(); }
  double real(size_t i) const { return scalars[i].to<double>(); }
  template <class T>
  const T& payload_as() const {
    return static_cast<const T&>(*payload);
  }

  bool any_free() const;
  Attrs bind(const Bindings& bindings) const;
};

}  // namespace mg
