#include "program/lowering.h"

#include "autograd/tape.h"
#include "core/context.h"
#include "program/builder.h"

namespace mg {

Lowering::Lowering(const Tensors& inputs) : Recorder(true) {
  graph.input_count = inputs.size();
  for (const Tensor& input : inputs) {
    const Tensor& proxy = proxies.emplace_back(stand_in_for(input));
    proxy->offset = 0;
    add_buffer(proxy).input = static_cast<int>(proxies.size()) - 1;
    identify(proxy);
  }
}

Tensor Lowering::lift(const Tensor& tensor) {
  if (tensor->recorder != id) fail("internal error: a replay used a tensor from outside");
  return tensor;
}

void Lowering::record(const Op& op, const Inputs& inputs, const Attrs& attrs,
                      const Tensors& outputs) {
  if (op.is(kView)) {
    for (const Tensor& output : outputs) output->recorder = id;
    return;
  }
  has_tape |= context().grad_enabled && op.gradient && any_requires_grad(inputs);
  if (outputs.empty() && !op.writes) return;
  GraphNode& node = add_node(op, inputs, attrs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (op.writes_input(i)) ++graph.buffers[node.in[i].buffer].writes;
  }
  for (const Tensor& output : outputs) {
    add_buffer(output);
    node.out.push_back(access(output));
  }
}

void Lowering::emit(const Event& event) {
  Ints identities;
  for (const Tensor& tensor : event.tensors) {
    identities.push_back(tensor ? identify(tensor) : -1);
    if (tensor) graph.buffers[tensor->storage->buffer].escapes = true;
    if (tensor && (event.id >= 0 || &tensor != &event.tensors[0])) emitted.push_back(tensor);
  }
  add_node(emit_op, event.tensors, named(kEmit.event(event.id), kEmit.tensors(identities)));
}

void Lowering::replay(const Program& program, const Bindings& bindings) {
  const Scoped recording(context().recorder, this);
  mg::replay(program, proxies, bindings, [&](Event event) { emit(event); }, &current_);
  for (size_t i = 0; i < proxies.size(); ++i) {
    graph.buffers[i].is_written = proxies[i]->storage->writes > 0;
    graph.buffers[i].bumps = proxies[i]->storage->version > 0;
  }
}

Buffer& Lowering::add_buffer(const Tensor& proxy) {
  proxy->recorder = id;
  proxy->storage->buffer = static_cast<int>(graph.buffers.size());
  return graph.buffers.emplace_back(
      Buffer{size_t(proxy->extent() * item_size(proxy->dtype)), proxy->device()});
}

GraphNode& Lowering::add_node(const Op& op, const Inputs& inputs, const Attrs& attrs) {
  static const std::string kNoLine;
  GraphNode& node = graph.nodes.emplace_back(
      GraphNode{&op, attrs, {}, {}, current_ ? &current_->line : &kNoLine});
  node.in.reserve(inputs.size());
  for (const Tensor& input : inputs) node.in.push_back(input ? access(input) : Access());
  return node;
}

Access Lowering::access(const Tensor& proxy) const {
  const int buffer = proxy->storage->buffer;
  return {buffer, graph.buffers[buffer].writes, proxy->dtype, *proxy};
}

int Lowering::identify(const Tensor& proxy) {
  if (proxy->value < 0) proxy->value = identified_++;
  return proxy->value;
}

}  // namespace mg
