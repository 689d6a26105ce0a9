#include "ops/host_call.h"
#include "ops/ops.h"
#include "program/graph.h"

namespace mg {

// Rates, settings and random keys come from the host. Sending them up first leaves the device's
// kernels in one stretch, which becomes one CUDA graph.
void hoist_host_work(Graph& graph) {
  if (std::ranges::all_of(graph.buffers, [](const Buffer& b) { return b.device.is_host(); }))
    return;
  std::vector<GraphNode> early, late;
  std::vector<bool> used_late(graph.buffers.size());
  bool closed = false;
  for (GraphNode& node : graph.nodes) {
    // A failure on the host ends the run on the spot, while one on a device lets it go on.
    const Device device = device_of(graph, node);
    const bool waits =
        node.op == &transfer_op && graph.buffers[node.out[0].buffer].device.is_host();
    closed |= waits || (node.op == &host_call_op && !device.is_host()) ||
              (device.is_host() && can_fail(node) && !late.empty());
    const auto is_ready = [&](const Access& a) {
      return a.buffer < 0 || (graph.buffers[a.buffer].device.is_host() && !used_late[a.buffer]);
    };
    if (!closed && node.op != &emit_op && (device.is_host() || node.op == &transfer_op) &&
        std::ranges::all_of(node.in, is_ready)) {
      early.push_back(std::move(node));
      continue;
    }
    for (const auto* accesses : {&node.in, &node.out}) {
      for (const Access& a : *accesses) {
        if (a.buffer >= 0 && node.op != &emit_op) used_late[a.buffer] = true;
      }
    }
    late.push_back(std::move(node));
  }
  graph.nodes = std::move(early);
  std::ranges::move(late, std::back_inserter(graph.nodes));
}

}  // namespace mg
