#include "autograd/tape.h"
#include "core/context.h"
#include "core/growth.h"
#include "core/launch.h"
#include "ops/ops.h"

namespace mg {
namespace {

// Less is copied as quickly, and shorter rows would be slow to read with gaps between them.
constexpr size_t kLeastGrownBytes = 128 << 10, kLeastGrownRow = 4 << 10;
// What is added is at most this part, so that room for half as much again lasts a few steps.
constexpr int64_t kLeastGrowthRatio = 8;

}  // namespace

bool grow_in_place(const Inputs& parts, const Attrs& attrs, Tensors& results) {
  const Context& now = context();
  if (parts.size() != 2 || now.recorder || now.checkpoint) return false;
  const Tensor &old = parts[0], &added = parts[1];
  const int64_t count = old->numel().value(), item = item_size(old->dtype);
  if (count * item < kLeastGrownBytes || added->numel() == 0 ||
      added->numel().value() > count / kLeastGrowthRatio || !old->device().is_host() ||
      !old->is_contiguous() || (now.grad_enabled && any_requires_grad(parts))) {
    return false;
  }
  Tensors declared;
  Inference inference{cat_op, parts, attrs, declared, true};
  cat_op.infer(inference);
  const Tensor& result = declared[0];
  const int64_t dim = attrs[kAlong.dim];
  const int64_t rows = product(std::span(old->shape).first(dim)).value();
  const int64_t before = count / rows, after = result->numel().value() / rows;
  if (!result->strides.empty() || before * item < kLeastGrownRow) return false;

  Deferred* const earlier = old->storage->deferred.get();
  std::shared_ptr<Room> room = earlier ? earlier->get() : nullptr;
  if (earlier && !room) return false;  // what needed its memory would need the next one's too
  int64_t expected = before;
  const bool continues = room && room->rows == rows && earlier->length == before &&
                         earlier->item_size == item && after <= room->pitch &&
                         room->filled.compare_exchange_strong(expected, after);
  if (!continues) {
    const int64_t pitch = (after + after / 2 + 63) / 64 * 64;
    room = std::make_shared<Room>();
    room->memory = Storage::allocate({}, rows * pitch * item);
    room->rows = rows, room->pitch = pitch, room->filled = after;
  }
  result->strides = contiguous_strides(result->shape);
  result->storage = Storage::allocate(old->device(), 0);
  result->storage->deferred.reset(new Deferred{{}, room, after, item});
  const Tensor whole = in_room(result);
  for (size_t i = continues; i < 2; ++i) {
    Layout place = {parts[i]->shape, whole->strides};
    place.offset = i * before;
    launch(copy_op, {Tensor::make(place, old->dtype, room->memory), in_room(parts[i])}, {}, {}, {});
  }
  results = std::move(declared);
  return true;
}

}  // namespace mg
