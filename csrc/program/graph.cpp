#include "program/graph.h"

#include "program/builder.h"

namespace mg {
namespace {

class Lowering : public Recorder {
 public:
  explicit Lowering(const Tensors& inputs) : Recorder(true) {
    graph.input_count = inputs.size();
    for (const Tensor& input : inputs) {
      const Tensor& proxy = proxies.emplace_back(stand_in_for(input));
      proxy->offset = 0;
      add_buffer(proxy).input = static_cast<int>(proxies.size()) - 1;
      identify(proxy);
    }
  }

  Tensor lift(const Tensor& tensor) override {
    if (tensor->recorder != id) fail("internal error: a replay used a tensor from outside");
    return tensor;
  }

  void record(const Op& op, const Inputs& inputs, const Attrs& attrs,
              const Tensors& outputs) override {
    if (op.is(kView)) {
      outputs[0]->recorder = id;
      return;
    }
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

  void emit(const Event& event) {
    Attrs attrs{.ints = {event.id}};
    for (const Tensor& tensor : event.tensors) {
      attrs.ints.push_back(tensor ? identify(tensor) : -1);
      if (tensor) graph.buffers[tensor->storage->buffer].escapes = true;
    }
    add_node(emit_op, event.tensors, attrs);
  }

  Graph graph;
  Tensors proxies;
  const Instruction* current = nullptr;

 private:
  Buffer& add_buffer(const Tensor& proxy) {
    proxy->recorder = id;
    proxy->storage->buffer = static_cast<int>(graph.buffers.size());
    return graph.buffers.emplace_back(
        Buffer{size_t(proxy->extent() * item_size(proxy->dtype)), proxy->device()});
  }

  GraphNode& add_node(const Op& op, const Inputs& inputs, const Attrs& attrs) {
    GraphNode& node = graph.nodes.emplace_back(GraphNode{&op, attrs, {}, {}, &current->line});
    node.in.reserve(inputs.size());
    for (const Tensor& input : inputs) node.in.push_back(input ? access(input) : Access());
    return node;
  }

  Access access(const Tensor& proxy) const {
    const int buffer = proxy->storage->buffer;
    return {buffer, graph.buffers[buffer].writes, proxy->dtype, *proxy};
  }

  int identify(const Tensor& proxy) {
    if (proxy->value < 0) proxy->value = identified_++;
    return proxy->value;
  }

  int identified_ = 0;
};

std::string describe(const std::vector<Access>& accesses) {
  std::string text;
  for (const Access& a : accesses) {
    text += text.empty() ? "" : ", ";
    if (a.buffer < 0) {
      text += "None";
      continue;
    }
    text += concat("b", a.buffer, a.version ? concat("'", a.version) : "", ":", a.dtype,
                   a.layout.shape);
    if (a.layout.offset || !a.layout.is_contiguous())
      text += concat("@", a.layout.offset, a.layout.strides);
  }
  return text;
}

std::string describe(const GraphNode& node) {
  return concat(describe(node.out), node.out.empty() ? "" : " = ", node.op->name, "(",
                describe(node.in), ")", describe_attrs(node.attrs));
}

}  // namespace

Device device_of(const Graph& graph, const GraphNode& node) {
  if (node.op == &emit_op || node.op->is(kManyGradients)) return {};
  for (const auto* accesses : {&node.out, &node.in}) {
    for (const Access& a : *accesses) {
      if (a.buffer >= 0 && !graph.buffers[a.buffer].device.is_host())
        return graph.buffers[a.buffer].device;
    }
  }
  return {};
}

Graph lower(const Program& program, const Tensors& inputs, const Bindings& bindings) {
  Lowering lowering(inputs);
  const Scoped recording(context().recorder, &lowering);
  replay(
      program, lowering.proxies, bindings, [&](Event event) { lowering.emit(event); },
      &lowering.current);
  for (size_t i = 0; i < inputs.size(); ++i) {
    lowering.graph.buffers[i].bumps = lowering.proxies[i]->storage->version > 0;
  }
  return std::move(lowering.graph);
}

void check_graph(const Graph& graph, std::string_view after_pass) {
  std::vector<int64_t> versions;  // -1 until the buffer exists
  for (const Buffer& buffer : graph.buffers)
    versions.push_back(buffer.input >= 0 || buffer.constant ? 0 : -1);
  for (const GraphNode& node : graph.nodes) {
    const auto check = [&](const Access& a) {
      const int64_t extent = a.layout.extent();
      const size_t end = extent ? (a.layout.offset + extent) * item_size(a.dtype) : 0;
      if (versions[a.buffer] != a.version || a.layout.offset < 0 ||
          end > graph.buffers[a.buffer].bytes) {
        fail("internal error after ", after_pass, ": b", a.buffer, " of ",
             graph.buffers[a.buffer].bytes, " bytes is in version ", versions[a.buffer], " at ",
             describe(node));
      }
    };
    for (const Access& input : node.in) {
      if (input.buffer >= 0) check(input);
    }
    for (size_t i = 0; i < node.in.size(); ++i) {
      if (node.op->writes_input(i)) ++versions[node.in[i].buffer];
    }
    for (const Access& output : node.out) {
      ++versions[output.buffer];
      check(output);
    }
  }
  for (size_t b = 0; b < versions.size(); ++b) {
    const Buffer& buffer = graph.buffers[b];
    if ((buffer.input >= 0 || buffer.escapes) && versions[b] != buffer.writes) {
      fail("internal error after ", after_pass, ": a write to b", b, " was lost");
    }
  }
}

std::string to_text(const Graph& graph) {
  std::string text;
  for (const GraphNode& node : graph.nodes) text += concat("  ", describe(node), "\n");
  return text;
}

}  // namespace mg
