#include "core/tensor.h"

#include "core/context.h"
#include "core/error.h"

namespace mg {

Storage::~Storage() {
  if (owned_bytes) release(device, data, owned_bytes);
}

Ref<Storage> Storage::allocate(Device device, size_t bytes) {
  auto storage = Ref<Storage>::make();
  storage->device = device;
  storage->body = context().body;
  storage->checkpoint = context().checkpoint_id;
  if (bytes) storage->data = static_cast<std::byte*>(mg::allocate(device, bytes));
  storage->owned_bytes = bytes;
  return storage;
}

Ref<Storage> Storage::borrow(Device device, void* data, std::shared_ptr<void> owner) {
  auto storage = Ref<Storage>::make();
  storage->device = device;
  storage->data = static_cast<std::byte*>(data);
  storage->owner = std::move(owner);
  return storage;
}

size_t byte_size(const Dims& shape, DType dtype) {
  int64_t bytes = item_size(dtype);
  bool empty = false;
  for (Dim size : shape) {
    empty |= size.value() == 0;
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size.bits(), 1), &bytes)) {
      fail("a ", dtype, " tensor of shape ", shape, " is too large: its size overflows 64 bits");
    }
  }
  return empty ? 0 : bytes;
}

Tensor allocate_tensor(const Dims& shape, DType dtype, Device device) {
  Tensor tensor = Tensor::make(shape, dtype);
  tensor->storage = Storage::allocate(device, byte_size(shape, dtype));
  tensor->strides = contiguous_strides(shape);
  return tensor;
}

Tensor alias(const Tensor& tensor) {
  Tensor other = Tensor::make(*tensor, tensor->dtype, tensor->storage);
  other->silent = tensor->silent;
  other->recorder = tensor->recorder;
  other->value = tensor->value;
  return other;
}

bool may_overlap(const TensorImpl& a, const TensorImpl& b) {
  if (a.recorder && a.storage != b.storage) return false;
  const auto range = [](const TensorImpl& t) {
    const uintptr_t begin =
        reinterpret_cast<uintptr_t>(t.storage->memory()) + t.offset * item_size(t.dtype);
    return std::pair(begin, begin + t.extent() * item_size(t.dtype));
  };
  const auto [a_begin, a_end] = range(a);
  const auto [b_begin, b_end] = range(b);
  return std::max(a_begin, b_begin) < std::min(a_end, b_end);
}

std::string to_text(const Tensor& tensor) {
  return tensor ? concat(tensor->dtype, " ", tensor->shape) : "None";
}

}  // namespace mg
