#include "core/growth.h"

#include <cstring>

namespace mg {

void Storage::settle() {
  const std::lock_guard lock(deferred->mutex);
  const Room* const room = deferred->room.get();
  if (!room) return;
  const size_t row = deferred->length * deferred->item_size, bytes = room->rows * row;
  data = static_cast<std::byte*>(mg::allocate(device, bytes)), owned_bytes = bytes;
  for (int64_t i = 0; i < room->rows; ++i)
    std::memcpy(data + i * row, room->memory->data + i * room->pitch * deferred->item_size, row);
  deferred->room = nullptr;
}

Tensor in_room(const Tensor& x) {
  Deferred* const deferred = x ? x->storage->deferred.get() : nullptr;
  const std::shared_ptr<Room> room = deferred ? deferred->get() : nullptr;
  if (!room || item_size(x->dtype) != deferred->item_size || x->numel() == 0) return x;
  const int64_t length = deferred->length;
  Layout layout = *x;
  int64_t last = x->offset % length;
  layout.offset = x->offset / length * room->pitch + last;
  for (int d = 0; d < x->rank(); ++d) {
    int64_t& stride = layout.strides[d];
    stride % length ? last += (x->shape[d].value() - 1)* stride
                    : stride = stride / length * room->pitch;
  }
  return last < length ? Tensor::make(layout, x->dtype, room->memory) : x;
}

}  // namespace mg
