#include <numeric>
#include <unordered_map>

#include "core/launch.h"
#include "program/graph.h"

// The passes that only remove nodes.
namespace mg {
namespace {

// A plan keeps its constants, so they stay small: scalars, masks, index ranges.
constexpr size_t kLargestConstant = 16 << 10;

bool has_effect(const GraphNode& node) { return node.op == &emit_op || node.op->is(kCanFail); }

// Whether the node's results are all that it does, and can be shared.
bool is_pure(const Graph& graph, const GraphNode& node) {
  return !has_effect(node) && !node.op->writes &&
         std::ranges::all_of(node.out,
                             [&](const Access& a) { return graph.buffers[a.buffer].is_pure(); });
}

// Visits the nodes in order.
template <class Predicate>
void drop_nodes(Graph& graph, Predicate should_drop) {
  std::vector<GraphNode> kept;
  kept.reserve(graph.nodes.size());
  for (GraphNode& node : graph.nodes) {
    if (!should_drop(node)) kept.push_back(std::move(node));
  }
  graph.nodes = std::move(kept);
}

}  // namespace

void remove_dead_code(Graph& graph) {
  std::vector<bool> live, needed(graph.nodes.size());
  for (const Buffer& buffer : graph.buffers) live.push_back(!buffer.is_temporary());
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const GraphNode& node = graph.nodes[n];
    bool keep = has_effect(node);
    for (const Access& output : node.out) keep |= live[output.buffer];
    for (size_t i = 0; i < node.in.size(); ++i)
      keep |= node.op->writes_input(i) && live[node.in[i].buffer];
    if (!(needed[n] = keep)) continue;
    for (const Access& input : node.in) {
      if (input.buffer >= 0) live[input.buffer] = true;
    }
  }
  size_t n = 0;
  drop_nodes(graph, [&](const GraphNode&) { return !needed[n++]; });
}

void merge_common_subexpressions(Graph& graph) {
  std::vector<int> replacement(graph.buffers.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  std::unordered_map<Key, SmallVector<int, 2>, Key::Hash> known;
  drop_nodes(graph, [&](GraphNode& node) {
    for (Access& input : node.in) {
      if (input.buffer >= 0) input.buffer = replacement[input.buffer];
    }
    if (!is_pure(graph, node)) return false;
    Key key;
    key.add(node.op);
    key.add(node.attrs);
    for (const Access& input : node.in) {
      key.words.append({{input.buffer, input.version, input.layout.offset}});
      key.add(input.layout, input.dtype);
    }
    const auto [earlier, is_new] = known.try_emplace(std::move(key));
    for (size_t i = 0; i < node.out.size(); ++i) {
      if (is_new) earlier->second.push_back(node.out[i].buffer);
      replacement[node.out[i].buffer] = earlier->second[i];
    }
    return !is_new;
  });
}

void fold_constants(Graph& graph) {
  const auto buffer = [&](const Access& a) -> Buffer& { return graph.buffers[a.buffer]; };
  drop_nodes(graph, [&](const GraphNode& node) {
    const auto is_known = [&](const Access& a) { return a.buffer < 0 || buffer(a).constant; };
    const auto is_small = [&](const Access& a) { return buffer(a).bytes <= kLargestConstant; };
    if (!is_pure(graph, node) || !std::ranges::all_of(node.in, is_known) ||
        !std::ranges::all_of(node.out, is_small)) {
      return false;
    }
    Tensors inputs, outputs;
    for (const Access& a : node.in) {
      inputs.push_back(a.buffer < 0 ? Tensor()
                                    : Tensor::make(a.layout, a.dtype, buffer(a).constant->storage));
    }
    for (const Access& a : node.out) {
      buffer(a).constant =
          Tensor::make(a.layout, a.dtype, Storage::allocate(graph.device, buffer(a).bytes));
      outputs.push_back(buffer(a).constant);
    }
    launch(*node.op, inputs, node.attrs, outputs, graph.device);
    return true;
  });
}

}  // namespace mg
