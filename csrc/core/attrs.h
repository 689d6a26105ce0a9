#pragma once

#include <array>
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

using Pair = std::array<int64_t, 2>;  // for height and width

// Where one attribute lies in an Attrs. A Schema makes these; see core/schema.h.
template <class T>
struct Field {
  struct Setting {
    Field field;
    T value;
  };
  Setting operator()(const T& value) const { return {*this, value}; }

  int position;
  bool is_scalar;
};

// Everything that an operation takes besides tensors. Code that knows the operation goes through
// its fields, as in attrs[kConv2d.stride]. The two lists are for code that serves all operations.
struct Attrs {
  Dims ints = {};
  SmallVector<Scalar, 2> scalars = {};
  DType dtype = DType::Float32;  // of the result, where the inputs do not decide it
  std::shared_ptr<const Payload> payload = {};
  Device device = {};  // of the result, for kCreates and transfers

  template <class T>
  [[gnu::always_inline]] T operator[](Field<T> field) const {
    const size_t at = field.position;
    if constexpr (std::is_same_v<T, DType>) {
      return dtype;
    } else if constexpr (std::is_same_v<T, Scalar>) {
      return scalars[at];
    } else if constexpr (std::is_same_v<T, Dim>) {
      return field.is_scalar ? scalars[at].dim() : ints[at];
    } else if constexpr (std::is_same_v<T, Pair>) {
      return {ints[at].bits(), ints[at + 1].bits()};
    } else if constexpr (std::is_same_v<T, std::span<const Dim>>) {
      return T(ints).subspan(at);
    } else if constexpr (std::is_same_v<T, std::span<const int64_t>>) {
      return as_ints(ints).subspan(at);
    } else {
      if (std::is_same_v<T, bool> && at >= (field.is_scalar ? scalars.size() : ints.size()))
        return T{};
      return field.is_scalar ? scalars[at].to<T>() : static_cast<T>(ints[at].bits());
    }
  }

  template <class Setting>
  [[gnu::always_inline]] void set(const Setting& setting) {
    using T = decltype(Setting::value);
    const auto& field = setting.field;
    const T& value = setting.value;
    const auto place = [at = size_t(field.position)](auto& items, size_t count = 1) {
      while (items.size() < at + count) items.emplace_back();
      return &items[at];
    };
    if constexpr (std::is_same_v<T, DType>) {
      dtype = value;
    } else if constexpr (std::is_same_v<T, Scalar> || std::is_same_v<T, double>) {
      *place(scalars) = value;
    } else if constexpr (std::is_same_v<T, Pair>) {
      std::ranges::copy(value, place(ints, 2));
    } else if constexpr (requires { value.size(); }) {
      ints.resize(field.position);
      for (const auto& item : value) ints.emplace_back(item);
    } else {
      const Dim item = static_cast<std::conditional_t<std::is_class_v<T>, Dim, int64_t>>(value);
      field.is_scalar ? void(*place(scalars) = item) : void(*place(ints) = item);
    }
  }
  Attrs with(const auto&... settings) const {
    Attrs changed = *this;
    (changed.set(settings), ...);
    return changed;
  }

  template <class T>
  const T& payload_as() const {
    return static_cast<const T&>(*payload);
  }

  bool any_free() const;
  Attrs bind(const Bindings& bindings) const;
};

// named(kSelect.dim(0), kSelect.index(i)). It takes every field of the schema but for false flags.
Attrs named(const auto&... settings) {
  Attrs attrs;
  (attrs.set(settings), ...);
  return attrs;
}

}  // namespace mg
