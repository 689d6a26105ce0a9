#pragma once

#include "program/graph.h"

namespace mg {

// Who makes, reads and writes each buffer, for a pass that looks for a pattern of nodes. It tells
// of the graph as it was, so the pass must leave the nodes where they are.
class Neighbours {
 public:
  explicit Neighbours(Graph& graph) : graph_(graph), uses_(graph.buffers.size()) {
    for (GraphNode& node : graph.nodes) {
      for (size_t i = 0; i < node.in.size(); ++i) {
        if (node.in[i].buffer < 0) continue;
        uses_[node.in[i].buffer].readers.push_back(&node);
        if (node.op->writes_input(i)) uses_[node.in[i].buffer].writers.push_back(&node);
      }
      for (const Access& a : node.out)
        a.version ? uses_[a.buffer].writers.push_back(&node) : void(uses_[a.buffer].maker = &node);
    }
  }

  // The node that made the operand just so, if nothing else can see or change it.
  GraphNode* maker(const Access& a, std::string_view name = {}) const {
    GraphNode* const node = uses_[a.buffer].maker;
    const bool fits =
        node && (name.empty() || node->op->name == name) && graph_.buffers[a.buffer].is_pure();
    return fits && a.same_elements(node->out[0]) ? node : nullptr;
  }

  // A node of that name that takes the result just as it was made.
  GraphNode* reader(const Access& result, std::string_view name) const {
    for (GraphNode* node : uses_[result.buffer].readers) {
      const auto takes = [&](const Access& input) { return input.same_elements(result); };
      if (node->op->name == name && std::ranges::any_of(node->in, takes)) return node;
    }
    return nullptr;
  }

  // Likewise, if nothing else can see or change the result, and it is that node's first input.
  GraphNode* only_reader(const Access& result, std::string_view name) const {
    const bool is_alone = has_readers(result, 1) && graph_.buffers[result.buffer].is_pure();
    GraphNode* const node = is_alone ? reader(result, name) : nullptr;
    return node && node->in[0].buffer == result.buffer ? node : nullptr;
  }

  const std::vector<GraphNode*>& readers(const Access& a) const { return uses_[a.buffer].readers; }

  // Whether it has so many, and no writer.
  bool has_readers(const Access& a, size_t count) const {
    return uses_[a.buffer].writers.empty() && uses_[a.buffer].readers.size() == count;
  }

  // Whether a later node would find the operand as it is. One that is absent stays so.
  bool stays(const Access& a, const GraphNode& later) const {
    if (a.buffer < 0) return true;
    const auto& writers = uses_[a.buffer].writers;
    return a.version == writers.size() || writers[a.version] > &later;
  }

  // Likewise for an earlier one.
  bool is_made_before(const Access& a, const GraphNode& earlier) const {
    const GraphNode* last =
        a.version ? uses_[a.buffer].writers[a.version - 1] : uses_[a.buffer].maker;
    return !last || last < &earlier;
  }

 private:
  struct Uses {
    GraphNode* maker = nullptr;
    std::vector<GraphNode*> readers, writers;
  };
  const Graph& graph_;
  std::vector<Uses> uses_;  // by buffer
};

}  // namespace mg
