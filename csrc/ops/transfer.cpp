#include "autograd/engine.h"
#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

// The source, to which the gradient goes. Attrs::device is the target.
constexpr struct Transferring : Schema {
  Field<DeviceType> type = choice<DeviceType>("from", "cpu cuda");
  Field<int64_t> index = integer("index");
} kTransfer;

// The kernel copies one range of bytes.
bool expand_transfer(const Inputs& in, const Attrs& attrs, Tensors& results) {
  const bool arrived = same_memory(in[0]->device(), attrs.device);
  if (!arrived && (!strides_known() || in[0]->is_dense())) return false;
  results.push_back(arrived ? in[0] : transfer(clone(in[0]), attrs.device));
  return true;
}

void infer_transfer(Inference& c) {
  TensorImpl& result = c.result(c.in[0]->shape, c.in[0]->dtype, c.attrs.device);
  if (c.has_strides) result.strides = c.in[0]->strides;
}

}  // namespace

Primitive transfer_op = Op{
    .name = "transfer",
    .tags = kAnyDevices,
    .inputs = {"input"},
    .schema = &kTransfer,
    .infer = infer_transfer,
    .gradient =
        [](Backward& b, size_t) {
          return transfer(b.grad(),
                          {b.attrs[kTransfer.type], static_cast<int8_t>(b.attrs[kTransfer.index])});
        },
    .expand = expand_transfer};

Tensor transfer(const Tensor& x, Device device) {
  if (!devices_known()) return x;
  const Device from = x->device(), to = resolved(device);
  if (same_memory(from, to)) return x;
  Attrs attrs = named(kTransfer.type(from.type), kTransfer.index(from.index));
  attrs.device = to;
  return apply_one(transfer_op, {x}, attrs);
}

void move_storage(Storage& storage, Device device) {
  if (same_memory(storage.device, device)) return;
  if (storage.memory() && !storage.owned_bytes) {
    fail("a tensor that shares the memory of an array cannot move to ", device,
         " with its program; give the program a copy");
  }
  const Layout bytes = {{static_cast<int64_t>(storage.owned_bytes)}, {1}};
  const Tensor moved = transfer(
      Tensor::make(bytes, DType::UInt8, Storage::borrow(storage.device, storage.data)), device);
  const Ref<Storage> old = moved->storage;
  std::swap(storage.data, old->data);
  std::swap(storage.device, old->device);
  if (!std::exchange(storage.lent, false)) return;
  old->owner = std::move(storage.owner);
  storage.owner = std::make_shared<Ref<Storage>>(old);
}

}  // namespace mg
