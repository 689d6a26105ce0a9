#include "ops/apply.h"

#include <bit>

#include "autograd/checkpoint.h"
#include "core/growth.h"
#include "core/launch.h"
#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

struct Placement {
  Device device;
  bool mixed = false;
  bool is_deferred = false;  // whether any input is
};

// The device of the call: the first GPU among the inputs and the target, if there is one.
Placement check_inputs(const Op& op, const Inputs& inputs, const Attrs& attrs, const Context& now) {
  Placement place = {attrs.device};
  bool placed = op.is(kCreates) || !attrs.device.is_host();
  for (const Tensor& input : inputs) {
    if (!input) continue;
    if (input->recorder && !now.recorder) fail_stray_proxy(input);
    if (now.not_yet_written) [[unlikely]]
      require_current(input);
    if (now.checkpoint && !now.recorder) [[unlikely]]
      now.checkpoint->note_read(input);
    const Device device = input->device();
    place.is_deferred |= bool(input->storage->deferred);
    if (!std::exchange(placed, true)) place.device = device;
    if (same_memory(device, place.device)) continue;
    place.mixed = true;
    if (place.device.is_host()) place.device = device;
  }
  return place;
}

// As in PyTorch, a 0-d tensor on the host serves an elementwise operation anywhere.
Tensors uploaded(const Op& op, const Inputs& inputs, Device device) {
  Tensors moved;
  for (const Tensor& input : inputs) {
    const bool may_move = input && input->device().is_host() && !op.writes_input(moved.size()) &&
                          (op.is(kUploads) || (op.is(kElementwise) && input->rank() == 0));
    if (input && !may_move && !same_memory(input->device(), device)) {
      fail(op.name, ": expected all tensors on one device, got ", device, " and ", input->device(),
           " (", input, "); move one with .to()");
    }
    moved.push_back(input ? transfer(input, device) : input);
  }
  return moved;
}

void check_write(std::string_view op, const Tensor& target, const Context& now) {
  const Storage& storage = *target->storage;
  if (storage.read_only && now.recorder) {
    fail<ErrorKind::Trace>(op,
                           ": a program cannot change a NumPy array that is read-only, or that "
                           "it wraps itself. Make a copy with minigrad.tensor()");
  }
  if (storage.read_only) fail(op, ": this tensor shares the memory of a read-only array");
  if (storage.on_write && now.recorder) {
    fail<ErrorKind::Trace>(op,
                           ": a program cannot change a weight that weight_norm or spectral_norm "
                           "computes. Do it outside, or through Module.apply()");
  }
  if (now.body && storage.body != now.body && !(now.random_state && target == *now.random_state)) {
    fail<ErrorKind::Trace>(op,
                           ": the body of cond() or while_loop() cannot change a tensor from "
                           "outside it. Return the new value instead");
  }
  if (strides_known() && !target->is_injective()) {
    fail(op, ": several elements of this ", target,
         " tensor share one address, as after expand(); clone() it before changing it");
  }
  if (now.checkpoint && !now.recorder) now.checkpoint->note_write(target);
}

void check_write_on_tape(const Tensor& target) {
  if (target->storage->on_write) {
    fail(
        "a weight that weight_norm or spectral_norm computes stands for parameters. Change it "
        "under no_grad(), or change a clone() of it");
  }
  try {
    check_differentiable_write(target);
  } catch (const Error& error) {
    if (strides_known()) throw;
    fail<ErrorKind::Trace>(error.what(),
                           ". In a Program, reshape() and contiguous() count as views; use clone() "
                           "for a copy");
  }
}

void mark_written(const Tensor& target) {
  target->storage->version += !target->silent;
  ++target->storage->writes;
  if (target->storage->on_write) [[unlikely]]
    (*target->storage->on_write)(*target);
}

void make_view(const Op& op, const Tensor& source, const Attrs& attrs, TensorImpl& view,
               const Context& now) {
  view.storage = source->storage;
  view.offset = source->offset;
  view.silent |= source->silent;
  if (strides_known()) op.restride(*source, view, attrs);
  if (!op.gradient) return;
  view.untracked = source->untracked || !now.grad_enabled;
  if (view.untracked) return;
  view.base = base_for_view_of(source);
  view.rebases = view.base->rebases;
}

// The dtypes of the call that its kernel does not take.
DTypes foreign_dtypes(const Op& op, Device device, const Inputs& inputs, const Tensors& outputs) {
  const Kernel& kernel = op.kernels[int(device.type)];
  DTypes used = 0;
  for (const Tensor& input : inputs) used |= input ? set_of(input->dtype) : 0;
  for (const Tensor& output : outputs) used |= set_of(output->dtype);
  // An elementwise loop has one float dtype.
  const bool mixes = (used & set_of(DType::Float32)) && op.is(kElementwise) && &op != &cast_op;
  return kernel.run ? used & (~kernel.dtypes | (mixes ? kHalfDTypes : 0)) : 0;
}

// The casts go on the tape, so gradients are computed wide too.
Tensors apply_in_float32(const Op& op, const Inputs& inputs, Attrs attrs, const Tensors& declared) {
  Tensors wide;
  for (const Tensor& input : inputs) wide.push_back(widened(input));
  attrs.dtype = widened(attrs.dtype);
  Tensors results = apply(op, wide, attrs);
  for (size_t i = 0; i < results.size(); ++i) results[i] = cast(results[i], declared[i]->dtype);
  const Scoped as_the_operation(context().grad_enabled, context().grad_enabled && op.gradient);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (op.writes_input(i) && wide[i] != inputs[i]) copy_(inputs[i], wide[i]);
  }
  return results;
}

Tensors apply_lifted(const Op& op, const Inputs& inputs, const Attrs& attrs, const Context& now) {
  const auto [device, mixed, is_deferred] = check_inputs(op, inputs, attrs, now);
  if (mixed && !op.is(kAnyDevices)) return apply(op, uploaded(op, inputs, device), attrs);
  Tensors outputs;
  if (op.expand && op.expand(inputs, attrs, outputs)) return outputs;

  const bool has_strides = strides_known();
  Inference inference{op, inputs, attrs, outputs, has_strides};
  op.infer(inference);
  const bool on_tape = now.grad_enabled && op.gradient && any_requires_grad(inputs);
  for (size_t i = 0; op.writes && i < inputs.size(); ++i) {
    if (!op.writes(i)) continue;
    check_write(op.name, inputs[i], now);
    if (on_tape) check_write_on_tape(inputs[i]);
  }
  if (const DTypes foreign = foreign_dtypes(op, device, inputs, outputs)) {
    if (!(foreign & ~kHalfDTypes)) return apply_in_float32(op, inputs, attrs, outputs);
    fail<ErrorKind::NotImplemented>(op.name, ": there is no kernel for ",
                                    DType(std::countr_zero(foreign & ~kHalfDTypes)), " on ",
                                    device);
  }
  if (op.decompose && !op.gradient && now.grad_enabled && any_requires_grad(inputs) &&
      is_floating(outputs[0]->dtype))
    return {op.decompose(inputs, attrs)};

  if (op.is(kView)) {
    make_view(op, inputs[0], attrs, *outputs[0], now);
  } else {
    for (const Tensor& output : outputs) {
      const size_t bytes = has_strides ? byte_size(output->shape, output->dtype) : 0;
      if (has_strides && output->strides.empty())
        output->strides = contiguous_strides(output->shape);
      output->storage =
          Storage::allocate(output->storage ? output->device() : device, now.recorder ? 0 : bytes);
    }
  }
  if (now.recorder) {
    now.recorder->record(op, inputs, attrs, outputs);
  } else if (is_deferred && !op.is(kView) && !op.writes) [[unlikely]] {
    Tensors found;
    for (const Tensor& input : inputs) found.push_back(in_room(input));
    launch(op, found, attrs, outputs, device);
  } else if (!op.is(kView)) {
    launch(op, inputs, attrs, outputs, device);
  }

  for (size_t i = 0; op.writes && i < inputs.size(); ++i) {
    if (op.writes(i)) mark_written(inputs[i]);
  }
  if (on_tape && !op.writes) extend_tape(op, inputs, attrs, outputs);
  if (on_tape && op.writes && is_floating(inputs[0]->dtype))
    rebase(op, inputs[0], inputs[1], attrs);
  return outputs;
}

}  // namespace

Tensors apply(const Op& op, const Inputs& inputs, const Attrs& attrs) {
  if (op.is_checked) check_call(op, inputs, attrs);
  const Context& now = context();
  if (!now.recorder) return apply_lifted(op, inputs, attrs, now);
  Tensors proxies;
  for (const Tensor& input : inputs) proxies.push_back(lifted(input));
  return apply_lifted(op, proxies, attrs, now);
}

Tensors declared_results(const Op& op, const Inputs& inputs, const Attrs& attrs) {
  Tensors results;
  Inference inference{op, inputs, attrs, results, false};
  op.infer(inference);
  return results;
}

void apply_into(const Op& op, const Inputs& inputs, const Tensor& target) {
  const Attrs attrs;
  const auto [device, mixed, is_deferred] = check_inputs(op, inputs, attrs, context());
  if (mixed) {
    const Tensors moved = uploaded(op, inputs, device);
    if (moved[0] == target) return apply_into(op, moved, target);
    fail(op.name, "_: cannot store a result from ", device, " in a tensor on ", target->device());
  }
  declared_results(op, inputs, attrs);
  check_write(op.name, target, context());
  launch(op, inputs, attrs, {target}, device);
  mark_written(target);
}

}  // namespace mg
