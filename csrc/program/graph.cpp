#include "program/graph.h"

namespace mg {
namespace {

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
  return concat(describe(node.out), node.out.empty() ? "" : " = ",
                describe_call(*node.op, describe(node.in), node.attrs));
}

}  // namespace

NodeCall::NodeCall(const GraphNode& node) : Call{{}, {}, node.attrs} {
  for (const auto* accesses : {&node.in, &node.out}) {
    for (const Access& a : *accesses)
      arrays.push_back({nullptr, a.dtype, a.buffer >= 0, a.layout.sizes(), a.layout.strides});
  }
  in = std::span(arrays).first(node.in.size()), out = std::span(arrays).last(node.out.size());
}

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

void check_graph(const Graph& graph, std::string_view after_pass) {
  std::vector<int64_t> versions;  // -1 until the buffer exists
  for (const Buffer& buffer : graph.buffers)
    versions.push_back(buffer.input >= 0 || buffer.constant || buffer.is_prepared ? 0 : -1);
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
