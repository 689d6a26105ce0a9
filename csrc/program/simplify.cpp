#include <numeric>
#include <unordered_map>

#include "core/launch.h"
#include "ops/ops.h"
#include "program/graph.h"

// The passes that only remove nodes.
namespace mg {
namespace {

// A plan keeps its constants, so they stay small: scalars, masks, index ranges.
constexpr size_t kLargestConstant = 16 << 10;

// Whether the node's results are all that it does, and can be shared.
bool is_pure(const Graph& graph, const GraphNode& node) {
  return !has_effect(node) && !node.op->writes &&
         std::ranges::all_of(node.out,
                             [&](const Access& a) { return graph.buffers[a.buffer].is_pure(); });
}

// By buffer: the last node that reads or writes it, or null.
std::vector<const GraphNode*> last_uses(const Graph& graph) {
  std::vector<const GraphNode*> last(graph.buffers.size());
  for (const GraphNode& node : graph.nodes) {
    for (const Access& input : node.in) {
      if (input.buffer >= 0) last[input.buffer] = &node;
    }
  }
  return last;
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

// The readers of a copy may read its source instead, if that is laid out alike and stays as it is.
// The last write to a temporary counts as a copy, if it replaces all of it.
void elide_copies(Graph& graph) {
  const std::vector<const GraphNode*> last_use = last_uses(graph);
  std::vector<std::vector<const GraphNode*>> writers(graph.buffers.size());  // by version
  for (const GraphNode& node : graph.nodes) {
    for (size_t i = 0; i < node.in.size(); ++i) {
      if (node.op->writes_input(i)) writers[node.in[i].buffer].push_back(&node);
    }
  }
  std::unordered_map<int, Access> sources;  // by the buffer of the copy
  drop_nodes(graph, [&](GraphNode& node) {
    for (Access& input : node.in) {
      if (const auto found = sources.find(input.buffer); found != sources.end()) {
        input.buffer = found->second.buffer;
        input.version = found->second.version;
        input.layout.offset += found->second.layout.offset;
      }
    }
    const auto replaces_all = [&](const Access& a) {
      const Buffer& buffer = graph.buffers[a.buffer];
      return buffer.is_temporary() && buffer.writes == a.version + 1 &&
             buffer.bytes == byte_size(a.layout.shape, a.dtype) && a.buffer != node.in[1].buffer &&
             same_memory(buffer.device, graph.buffers[node.in[1].buffer].device);
    };
    const bool replaces = node.op == &copy_op && replaces_all(node.in[0]);
    if (!replaces && (node.op != &cast_op || !is_pure(graph, node))) return false;
    const Access &source = node.in[replaces], &copy = replaces ? node.in[0] : node.out[0];
    const std::vector<const GraphNode*>& writes = writers[source.buffer];
    const bool stays = source.version == writes.size() || !last_use[copy.buffer] ||
                       last_use[copy.buffer] < writes[source.version];
    if (!stays || source.dtype != copy.dtype || !source.layout.matches(copy.layout)) return false;
    sources[copy.buffer] = source;
    graph.buffers[copy.buffer].writes -= replaces;
    return true;
  });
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
  const std::vector<const GraphNode*> last_use = last_uses(graph);
  std::vector<bool> needed_in_runs(graph.buffers.size());
  const auto buffer = [&](const Access& a) -> Buffer& { return graph.buffers[a.buffer]; };
  drop_nodes(graph, [&](const GraphNode& node) {
    const auto is_known = [&](const Access& a) { return a.buffer < 0 || buffer(a).constant; };
    const auto is_small = [&](const Access& a) { return buffer(a).bytes <= kLargestConstant; };
    if (!is_pure(graph, node) || !std::ranges::all_of(node.in, is_known) ||
        !std::ranges::all_of(node.out, is_small)) {
      for (const Access& a : node.in) {
        if (a.buffer >= 0) needed_in_runs[a.buffer] = true;
      }
      return false;
    }
    Tensors inputs, outputs;
    for (const Access& a : node.in) {
      inputs.push_back(a.buffer < 0 ? Tensor()
                                    : Tensor::make(a.layout, a.dtype, buffer(a).constant->storage));
    }
    for (const Access& a : node.out) {
      buffer(a).constant =
          Tensor::make(a.layout, a.dtype, Storage::allocate(buffer(a).device, buffer(a).bytes));
      outputs.push_back(buffer(a).constant);
    }
    launch(*node.op, inputs, node.attrs, outputs, device_of(graph, node));
    for (const Access& a : node.in) {
      if (a.buffer >= 0 && last_use[a.buffer] == &node && !needed_in_runs[a.buffer]) {
        buffer(a).constant = {};
      }
    }
    return true;
  });
}

}  // namespace mg
