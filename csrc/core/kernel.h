#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/device.h"
#include "core/schemas.h"

namespace mg {

// A kernel's view of one operand. Strides count elements and are never negative. An input may have
// any strides, zero included; the stride of a dimension of size 1 means nothing.
struct Array {
  void* data = nullptr;  // aligned to the element, no more
  DType dtype = DType::Float32;
  bool defined = false;  // false for an optional input that was left out
  std::span<const int64_t> shape = {};
  std::span<const int64_t> strides = {};
  Device device = {};

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : shape) count *= size;
    return count;
  }
  bool is_contiguous() const {
    int64_t expected = 1;
    for (int d = rank() - 1; d >= 0; --d) {
      if (shape[d] != 1 && strides[d] != expected) return numel() == 0;
      expected *= shape[d];
    }
    return true;
  }
};

// What a kernel works out from layouts and attributes alone: blocking, offset tables, scratch size.
// A plan prepares once and eager mode caches. Several threads may run with one Prepared at a time.
struct Prepared {
  virtual ~Prepared() = default;
  size_t scratch_bytes = 0;
};

struct Epilogue;

// One launch. The shape rule has validated everything but the values. Outputs and scratch start
// with arbitrary contents. Inputs may be empty; a kernel is skipped when it has outputs and all of
// them are empty, unless its operation can fail. In a plan, an elementwise output may occupy the
// very elements of an input, and a part of a `cat` on the host may already lie in its place.
struct Call {
  std::span<const Array> in;
  std::span<const Array> out;
  const Attrs& attrs;
  const Prepared* prepared = nullptr;
  std::byte* scratch = nullptr;  // prepared->scratch_bytes of them, aligned to kAlignment
  Device device = {};
  const void* row = nullptr;  // the Kernel's
  Epilogue* epilogue = nullptr;

  template <class T>
  const T& prepared_as() const {
    return static_cast<const T&>(*prepared);
  }
};

// `run` never allocates. It throws only if the operation is tagged kCanFail, and then before it
// writes any input; on a GPU it leaves a fault instead (see gpu.h). `prepare` is optional, and sees
// no data pointers.
struct Kernel {
  void (*run)(const Call&) = nullptr;
  std::shared_ptr<const Prepared> (*prepare)(const Call&) = nullptr;
  DTypes dtypes = kAllDTypes & ~kHalfDTypes;  // of its operands; apply() widens the others
  const void* row = nullptr;  // tells apart the operations of a table, which share `run`
};

// Gives the operation of that name its kernel for one kind of device.
void register_kernel(std::string_view op, DeviceType device, Kernel kernel, Kernel for_halves = {});

// A file of kernels holds one of these. initialize() runs its function, which registers them.
struct Registration {
  explicit Registration(void (*function)());
  static void run_all();
};

}  // namespace mg
