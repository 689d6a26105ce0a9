#pragma once

#include "core/halves.h"
#include "core/kernel.h"
#include "cuda/platform.h"

namespace mg::cuda {

// The elements of an array, as the type that computes for them: a float stands for the 16-bit
// floats too. All threads take the same branch, which costs less than a kernel for each dtype
// would.
template <class T>
class Pointer {
 public:
  using Value = T;

  Pointer() = default;
  Pointer(const Array& array) : data_(array.data), dtype_(array.dtype) {}

  __host__ __device__ explicit operator bool() const { return data_; }

  __device__ Pointer operator+(int64_t count) const {
    const bool is_narrow = dtype_ == DType::BFloat16 || dtype_ == DType::Float16;
    Pointer moved = *this;
    moved.data_ = static_cast<char*>(data_) + count * int64_t(is_narrow ? 2 : sizeof(T));
    return moved;
  }

  __device__ T operator[](int64_t i) const {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype_ == DType::BFloat16) return float(static_cast<const BFloat16*>(data_)[i]);
      if (dtype_ == DType::Float16) return float(static_cast<const Float16*>(data_)[i]);
    }
    return static_cast<const T*>(data_)[i];
  }

  __device__ void set(int64_t i, T value) const {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype_ == DType::BFloat16)
        return void(static_cast<BFloat16*>(data_)[i] = BFloat16(value));
      if (dtype_ == DType::Float16) return void(static_cast<Float16*>(data_)[i] = Float16(value));
    }
    static_cast<T*>(data_)[i] = value;
  }

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::Float32;
};

}  // namespace mg::cuda
