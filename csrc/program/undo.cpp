#include "program/undo.h"

#include <map>

#include "core/gpu.h"
#include "ops/host_call.h"
#include "ops/ops.h"

namespace mg {
namespace {

const Ref<Hooks>& hooks_at(const Tensor& tensor) {
  return tensor->node ? tensor->node->hooks : tensor->hooks;
}

}  // namespace

std::optional<Undo> Undo::up_to(const Program& program, size_t end) {
  const Program before = {
      program.values, program.inputs, {program.code.begin(), program.code.begin() + end}};
  if (std::ranges::count(before.code, &host_call_op, &Instruction::op)) return {};
  Undo undo;
  const std::vector<bool> written = written_inputs(before);
  for (int i = 0; i < written.size(); ++i) {
    if (written[i]) undo.written_.push_back(i);
  }
  return undo;
}

Undo::Snapshot::Snapshot(const Undo& undo, const Tensors& inputs, bool with_histories) {
  std::map<int8_t, std::vector<Copy>> copies;  // by GPU, so that each has one launch
  for (int input : undo.written_) {
    const Tensor tensor = alias(inputs[input]);
    const Device device = tensor->device();
    const bool waits = !device.is_host() && tensor->is_dense() && tensor->extent() > 0;
    const size_t bytes = byte_size(tensor->shape, tensor->dtype);
    const Tensor copy = waits ? Tensor::make(Layout{tensor->shape, tensor->strides}, tensor->dtype,
                                             Storage::allocate(device, bytes))
                              : clone(tensor);
    if (waits) copies[device.index].push_back({copy->data(), tensor->data(), bytes});
    values_.push_back({tensor, copy, tensor->storage->version});
  }
  for (const auto& [index, all] : copies) gpu_of({DeviceType::CUDA, index}).copy(all);
  for (size_t i = 0; with_histories && i < inputs.size(); ++i) {
    for (const Tensor& tensor : {inputs[i]->base, inputs[i]}) {
      if (!tensor) continue;
      const Edge edge = edge_of(tensor);
      const Ref<Hooks>& hooks = hooks_at(tensor);
      histories_.push_back({tensor, tensor->base, edge, hooks ? hooks->entries.size() : 0});
    }
  }
}

void Undo::Snapshot::restore() const {
  for (const auto& [tensor, copy, version] : values_) {
    copy_(tensor, copy);
    tensor->storage->version = version;
  }
  for (const auto& [tensor, base, edge, hook_count] : histories_) {
    if (tensor->node != edge.node || tensor->wants_grad != bool(edge.leaf)) {
      set_history(tensor, edge.node, edge.index);
      tensor->wants_grad = bool(edge.leaf);
      tensor->base = base;
      tensor->rebases = base ? base->rebases : tensor->rebases + 1;
    }
    const Ref<Hooks>& hooks = hooks_at(tensor);
    if (hooks && hooks->entries.size() > hook_count) hooks->entries.resize(hook_count);
  }
}

}  // namespace mg
