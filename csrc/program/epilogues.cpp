#include "core/epilogue.h"
#include "core/profile.h"
#include "program/graph.h"

// An elementwise node on the host moves up into the product, convolution or normalization whose
// result it waits for, and then runs on each part of that while it is in the cache.
namespace mg {

Primitive with_epilogue_op = Op{
    .name = "with_epilogue",
    .inputs = {{"operands", Input::kRepeats}},
    .flops =
        [](const Call& c) {
          const auto& code = c.attrs.payload_as<EpilogueCode>();
          const Array result = code.result_at(c.out[0]);
          return count_flops(*code.op, {c.in.first(code.inputs), {&result, 1}, code.attrs});
        },
};

namespace {

// A smaller result is in the cache anyway. But with prepared weights, threads share even small
// layers, and each finds its part in its own cache.
constexpr size_t kLeastBytes = 64 << 10, kLeastPackedBytes = 2 << 10;

FusedCode program_of(const GraphNode& node) {
  if (node.op == &fused_op) return node.attrs.payload_as<FusedCode>();
  FusedCode code;
  code.steps = {{node.op->name, node.out[0].dtype, {}}};
  for (int i = 0; i < node.in.size(); ++i) code.steps[0].arguments.push_back(i);
  code.outputs = {int(node.in.size())};
  return code;
}

bool fits(const GraphNode& host, const GraphNode& node) {
  const Access& result = host.out[0];
  const auto is_alike = [&](const Access& a) { return a.layout.matches(node.out[0].layout); };
  const auto can_read = [&](const Access& a) {
    if (std::ranges::count(host.out, a.buffer, &Access::buffer) == 0)
      return is_alike(a) || a.layout.extent() == 1;
    return a.buffer == result.buffer && a.dtype == result.dtype && is_alike(a) &&
           a.layout.numel() == result.layout.numel();
  };
  const auto can_make = [&](const Access& a) { return a.version == 0 && is_alike(a); };
  return std::ranges::all_of(node.in, can_read) && std::ranges::all_of(node.out, can_make);
}

void attach(GraphNode& host, const GraphNode& node, bool keeps_result) {
  auto code = std::make_shared<EpilogueCode>();
  code->op = host.op, code->attrs = std::move(host.attrs), code->inputs = host.in.size();
  const Access result = host.out[0];
  code->result = result.layout;
  std::vector<int> numbers;  // of the program's values, once the result is its first input
  int inputs = 1;
  for (const Access& a : node.in) {
    numbers.push_back(a.buffer == result.buffer ? 0 : inputs++);
    if (numbers.back()) host.in.push_back(a);
  }
  code->program = program_of(node);
  for (FusedCode::Step& step : code->program.steps) {
    for (int& argument : step.arguments) argument = numbers[argument];
    numbers.push_back(inputs++);
  }
  for (int& output : code->program.outputs) output = numbers[output];

  const auto place = std::ranges::find(node.out, result.dtype, &Access::dtype);
  code->overwritten = keeps_result || place == node.out.end() ? -1 : place - node.out.begin();
  if (code->overwritten >= 0) host.out.erase(host.out.begin());
  host.out.insert(host.out.begin(), node.out.begin(), node.out.end());
  host.op = &with_epilogue_op, host.attrs = {.payload = std::move(code)};
}

}  // namespace

void attach_epilogues(Graph& graph) {
  std::vector<int> reads(graph.buffers.size());
  for (const GraphNode& node : graph.nodes) {
    for (const Access& a : node.in) {
      if (a.buffer >= 0) ++reads[a.buffer];
    }
  }
  std::vector<GraphNode*> changers(graph.buffers.size());  // the latest to make or write each
  const GraphNode* barrier = nullptr;                      // the latest with an effect
  const auto is_packed = [&](const GraphNode& node) {
    return graph.buffers[node.out[0].buffer].bytes >= kLeastPackedBytes && node.in[1].buffer >= 0 &&
           graph.buffers[node.in[1].buffer].is_prepared;
  };
  const auto host_for = [&](const GraphNode& node) -> GraphNode* {
    if (!node.op->is(kElementwise) || can_fail(node) || !device_of(graph, node).is_host())
      return nullptr;
    GraphNode* host = nullptr;
    for (const Access& a : node.in) host = std::max(host, changers[a.buffer], std::less());
    const bool takes =
        host && (!barrier || host > barrier) && host->op->is(kTakesEpilogue) &&
        (graph.buffers[host->out[0].buffer].bytes >= kLeastBytes || is_packed(*host));
    return takes && fits(*host, node) ? host : nullptr;
  };

  std::vector<bool> has_moved;
  for (GraphNode& node : graph.nodes) {
    GraphNode* const host = host_for(node);
    has_moved.push_back(host);
    if (host) {
      const int result = host->out[0].buffer;
      const auto own_reads = std::ranges::count(node.in, result, &Access::buffer);
      attach(*host, node, reads[result] > own_reads || !graph.buffers[result].is_temporary());
    }
    if (has_effect(node)) barrier = &node;
    for (size_t i = 0; i < node.in.size(); ++i) {
      if (node.op->writes_input(i)) changers[node.in[i].buffer] = &node;
    }
    for (const Access& a : node.out) changers[a.buffer] = host ? host : &node;
  }
  drop_nodes(graph, [&](const GraphNode& node) { return has_moved[&node - graph.nodes.data()]; });
}

}  // namespace mg
