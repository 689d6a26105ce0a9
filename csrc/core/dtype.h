#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "core/halves.h"

namespace mg {

// Ordered so that promotion is the maximum, but for uint8 with int8, and float16 with bfloat16.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64
};
inline constexpr int kDTypeCount = 10;

// A set of them.
using DTypes = uint32_t;
constexpr DTypes set_of(auto... dtypes) { return ((DTypes{1} << static_cast<int>(dtypes)) | ...); }
inline constexpr DTypes kAllDTypes = (DTypes{1} << kDTypeCount) - 1;
inline constexpr DTypes kHalfDTypes = set_of(DType::Float16, DType::BFloat16);
inline constexpr DTypes kFloatDTypes = kHalfDTypes | set_of(DType::Float32, DType::Float64);

inline DType& default_float() {
  static constinit DType dtype = DType::Float32;
  return dtype;
}

constexpr int64_t item_size(DType dtype) {
  constexpr int8_t sizes[kDTypeCount] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16; }

// Where a kernel does not take a 16-bit float, apply() computes in float32 and rounds the results.
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

// 0 for bool, 1 for integers, 2 for floats. An in-place result may not rise in category.
constexpr int category(DType dtype) { return is_floating(dtype) ? 2 : dtype != DType::Bool; }

constexpr DType promote(DType a, DType b) {
  if (a > b) return promote(b, a);
  if (a == DType::Float16 && b == DType::BFloat16) return DType::Float32;
  return a == DType::UInt8 && b == DType::Int8 ? DType::Int16 : b;
}

inline std::string to_text(DType dtype) {
  constexpr const char* names[kDTypeCount] = {"bool",  "uint8",   "int8",     "int16",   "int32",
                                              "int64", "float16", "bfloat16", "float32", "float64"};
  return names[static_cast<int>(dtype)];
}

[[noreturn]] void fail_dispatch(DType dtype);

// dispatch(dtype, [&]<class T>() { ... }) runs the body with the element type. It raises for 16-bit
// floats, which have no arithmetic.
template <class Body>
decltype(auto) dispatch(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::Bool:
      return body.template operator()<bool>();
    case DType::UInt8:
      return body.template operator()<uint8_t>();
    case DType::Int8:
      return body.template operator()<int8_t>();
    case DType::Int16:
      return body.template operator()<int16_t>();
    case DType::Int32:
      return body.template operator()<int32_t>();
    case DType::Int64:
      return body.template operator()<int64_t>();
    case DType::Float32:
      return body.template operator()<float>();
    case DType::Float64:
      return body.template operator()<double>();
    case DType::Float16:
    case DType::BFloat16:
      break;
  }
  fail_dispatch(dtype);
}

template <class Body>
decltype(auto) dispatch_with_halves(DType dtype, const Body& body) {
  if (dtype == DType::Float16) return body.template operator()<Float16>();
  if (dtype == DType::BFloat16) return body.template operator()<BFloat16>();
  return dispatch(dtype, body);
}

// The type that computes for T.
template <class T>
using Widened = std::conditional_t<std::is_class_v<T>, float, T>;

// For kernels whose shape rule admits only floats.
template <class Body>
decltype(auto) dispatch_floating(DType dtype, Body&& body) {
  if (dtype == DType::Float32) return body.template operator()<float>();
  if (dtype != DType::Float64) fail_dispatch(dtype);
  return body.template operator()<double>();
}

}  // namespace mg
