#include "program/job.h"

#include "autograd/custom.h"
#include "core/context.h"
#include "ops/ops.h"

namespace mg {
namespace {

// Sizes that each suit their own feed may still not suit each other.
std::string describe_feeds(const Program& program, const Tensors& inputs) {
  std::string text;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value& value = program.values[program.inputs[i]];
    if (value.is_feed)
      text += concat(text.empty() ? " (fed: '" : ", '", value.name, "' ", inputs[i]->shape);
  }
  return text.empty() ? text : text + ")";
}

}  // namespace

void check_unchanged(const Value& recorded, const Tensor& now) {
  if (recorded.dtype == now->dtype && known_equal(recorded.shape, now->shape)) return;
  fail<ErrorKind::Trace>("a tensor was ", recorded.dtype, " ", recorded.shape,
                         " when the program first used it, but is ", now,
                         " now. Convert the model before building the program");
}

void move_with_grad(const Tensor& tensor, Device place) {
  move_storage(*tensor->storage, place);
  if (Tensor& grad = tensor->grad.value) grad = transfer(grad, place);
}

Device Job::natural_place(const Tensors& feeds) const {
  for (const Tensors* tensors : {&sources, &feeds}) {
    for (const Tensor& tensor : *tensors) {
      if (tensor && !tensor->device().is_host()) return tensor->device();
    }
  }
  return {};
}

void Job::run(const Tensors& feeds, std::vector<Event>& events, PlanRunner runner,
              Device place) const {
  const Program& program = executable->program;
  const Scoped placed(context().place, &place);
  for (const auto& [tensor, fingerprint] : hooks) {
    if (hooks_fingerprint(tensor) == fingerprint) continue;
    fail<ErrorKind::Trace>("the hooks of a ", tensor,
                           " tensor have changed since the program took ",
                           "its gradient. Register them before that, or build the program again");
  }
  // What a program trains or changes moves to its place for good, and the rest is copied for a run.
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!sources[i] || generators[i] || same_memory(sources[i]->device(), place)) continue;
    if (executable->written[i] || (requires_grad(sources[i]) && differentiates))
      move_with_grad(sources[i], place);
  }
  Tensors inputs;
  Bindings bindings;
  const Tensor* feed = feeds.begin();
  for (size_t i = 0; i < sources.size(); ++i) {
    const Value& value = program.values[program.inputs[i]];
    if (sources[i]) {
      if (fixed[i]) check_unchanged(value, sources[i]);
      inputs.push_back(generators[i] ? sources[i] : transfer(sources[i], place));
      continue;
    }
    if (feed == feeds.end() || (*feed)->dtype != value.dtype ||
        known_different((*feed)->shape, value.shape)) {
      fail<ErrorKind::Value>("feed '", value.name, "': expected ", value.dtype, " ", value.shape,
                             ", got ", feed == feeds.end() ? Tensor() : *feed);
    }
    // A program sees every feed as contiguous, and never changes the caller's.
    Tensor data = transfer(alias(*feed++), place);
    inputs.push_back(executable->written[i] ? clone(data, MemoryFormat::Contiguous)
                                            : contiguous(data));
    for (int d = 0; d < data->rank(); ++d) {
      if (value.shape[d].is_free()) bindings.emplace_back(value.shape[d], data->shape[d]);
    }
  }

  std::shared_ptr<const Plan> plan;
  try {
    const Signature signature = executable->signature(inputs, bindings);
    if (!context().detects_anomalies) plan = executable->plan(inputs, bindings, signature).plan;
  } catch (const Error& error) {
    Error explained(error.kind, concat(error.what(), describe_feeds(program, inputs)));
    explained.recorded_at = error.recorded_at;
    throw explained;
  }
  plan ? runner(*plan, inputs, events) : executable->interpret(inputs, bindings, events);
  if (!differentiates) executable->watch_weights(inputs);

  // A fetch shares its memory with no input and no other fetch.
  inputs.clear();
  for (Tensor& fetch : events.back().tensors) {
    fetch = alias(fetch);
    if (!fetch->storage.unique()) fetch = clone(fetch);
  }
}

}  // namespace mg
