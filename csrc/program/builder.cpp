#include "program/builder.h"

#include "autograd/tape.h"

namespace mg {

Tensor stand_in_for(const Tensor& outside, Ref<Storage> storage) {
  if (!storage) {
    storage = Storage::borrow(outside->device(), nullptr);
    storage->read_only = outside->storage->is_shared_read_only();
  }
  Tensor proxy = Tensor::make(*outside, outside->dtype, std::move(storage));
  proxy->silent = outside->silent;
  proxy->untracked = outside->untracked;
  proxy->wants_grad = requires_grad(outside);
  proxy->foreign = !outside->recorder && edge_of(outside).node;
  return proxy;
}

void Builder::number(const Tensor& proxy) {
  proxy->recorder = id;
  proxy->value = static_cast<int>(program.values.size());
  program.values.push_back({proxy->shape, proxy->dtype, proxy->device()});
  if (!has_strides) proxy->strides.clear();
}

Tensor Builder::add_input(const Dims& shape, DType dtype, bool wants_grad, Device device) {
  Tensor proxy = Tensor::make(Layout{shape, has_strides ? contiguous_strides(shape) : Ints()},
                              dtype, Storage::borrow(device, nullptr));
  proxy->wants_grad = wants_grad;
  number(proxy);
  program.inputs.push_back(proxy->value);
  sources.push_back({});
  return proxy;
}

Tensor Builder::capture(const Tensor& outside, const Dims* free_shape) {
  Ref<Storage>& storage = storages_[outside->storage.get()];
  const Tensor proxy = stand_in_for(outside, storage);
  storage = proxy->storage;
  if (free_shape) proxy->shape = *free_shape;
  if (!has_devices) storage->device = {};
  number(proxy);
  program.inputs.push_back(proxy->value);
  sources.push_back(outside);
  return proxies_.try_emplace(outside.get(), proxy).first->second;
}

Tensor Builder::lift(const Tensor& tensor) {
  if (tensor->recorder && owns(tensor)) return tensor;
  if (tensor->recorder && !parent_) fail_stray_proxy(tensor);
  const Tensor outside = parent_ ? parent_->lift(tensor) : tensor;
  const auto found = proxies_.find(outside.get());
  return found == proxies_.end() ? capture(outside) : found->second;
}

void Builder::record(const Op& op, const Inputs& inputs, const Attrs& attrs,
                     const Tensors& outputs) {
  Instruction instruction{.op = &op,
                          .inputs = {},
                          .attrs = attrs,
                          .grad_enabled = context().grad_enabled,
                          .update = context().updating,
                          .line = user_line()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) check_false_view(inputs[i], op.writes_input(i));
    instruction.inputs.push_back(inputs[i] ? inputs[i]->value : -1);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!op.writes_input(i)) continue;
    const auto source = false_views_.writes.find(inputs[i]->storage.get());
    if (source != false_views_.writes.end()) ++source->second;
  }
  for (const Tensor& output : outputs) {
    number(output);
    instruction.outputs.push_back(output->value);
  }
  program.code.push_back(std::move(instruction));
}

void Builder::copied_instead_of_viewed(const Tensor& copy, const Tensor& source) {
  auto& [copies, writes] = false_views_;
  Ref<Storage> memory = lift(source)->storage;
  if (const auto found = copies.find(memory.get()); found != copies.end()) {
    memory = found->second.source;
  }
  copies[copy->storage.get()] = {copy->storage, memory, writes[memory.get()]};
}

void Builder::check_false_view(const Tensor& proxy, bool written) const {
  const auto& [copies, writes] = false_views_;
  const auto found = copies.find(proxy->storage.get());
  if (found == copies.end()) return;
  if (!written && writes.at(found->second.source.get()) == found->second.writes) return;
  fail<ErrorKind::Trace>(
      "x[i] with a 0-d tensor i is a view in eager mode but a copy in a program, "
      "and an in-place change would show it. Take x[i].clone(), or assign with "
      "x[i] = x[i] + ...");
}

bool Builder::is_detached(const Tensor& proxy, const Tensor& source) const {
  return std::ranges::any_of(program.code, [&](const Instruction& at) {
    return at.op->name == "detach" && at.outputs[0] == proxy->value &&
           at.inputs[0] == source->value;
  });
}

void Builder::emit(int64_t id, const Tensors& tensors) {
  Tensors proxies;
  for (const Tensor& tensor : tensors) proxies.push_back(tensor ? lift(tensor) : tensor);
  record(emit_op, proxies, named(kEmit.event(id)), {});
}

}  // namespace mg
