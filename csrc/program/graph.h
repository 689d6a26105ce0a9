#pragma once

#include "program/program.h"

// A Graph is a program for one set of input layouts. Views are gone: an operand names a buffer, the
// version that it expects (the number of writes so far), and a layout within it. Every pass keeps
// the order of the reads and writes of each buffer, and moves nothing across a node that can fail.
namespace mg {

struct Buffer {
  size_t bytes = 0;
  Device device = {};
  int input = -1;        // its place among the inputs of the program
  Tensor constant = {};  // its contents, if they are known
  uint32_t writes = 0;
  bool escapes = false;      // an event hands it out
  bool is_written = false;   // of an input
  bool bumps = false;        // autograd has to see that this input was written
  bool is_steady = false;    // an input that is seldom written, and only where that can be seen
  bool is_prepared = false;  // made of those beforehand; see weights.h

  bool is_temporary() const { return input < 0 && !constant && !escapes && !is_prepared; }
  // Whether it holds one value for good, which no one else can change.
  bool is_pure() const { return input < 0 && !escapes && writes == 0; }
};

struct Access {
  int buffer = -1;  // -1 for an optional input that is absent
  uint32_t version = 0;
  DType dtype = default_float();
  Layout layout = {};

  bool same_elements(const Access& other) const {
    return buffer == other.buffer && dtype == other.dtype && layout.same_elements(other.layout);
  }
};

// An output of version 0 creates its buffer. Only a fused node writes through an output, which then
// has the version that the write makes. An emit has its id, then a number for each tensor: equal
// numbers mean the same tensor, and the program's inputs have theirs.
struct GraphNode {
  const Op* op;
  Attrs attrs;
  std::vector<Access> in, out;
  const std::string* line;
};

struct Graph {
  size_t input_count = 0;
  bool is_restless = false;  // its steady inputs may have to be prepared at every run
  std::vector<Buffer> buffers;
  std::vector<GraphNode> nodes;
};

// A node as its kernel's `prepare` sees it on the host.
struct NodeCall : Call {
  explicit NodeCall(const GraphNode& node);
  NodeCall(const NodeCall&) = delete;

  std::vector<Array> arrays;
};

// Only integers fail to divide.
inline bool can_fail(const GraphNode& node) {
  return node.op->is(kCanFail) && !(node.op->is(kElementwise) && is_floating(node.out[0].dtype));
}
inline bool has_effect(const GraphNode& node) { return node.op == &emit_op || can_fail(node); }

// Where the node's kernel runs. Control flow and events are the host's business.
Device device_of(const Graph& graph, const GraphNode& node);

// Raises if an operand lies outside its buffer, or finds it in another version than it expects.
void check_graph(const Graph& graph, std::string_view after_pass);
std::string to_text(const Graph& graph);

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

// The passes, each in near-linear time.
void remove_dead_code(Graph& graph);
void elide_copies(Graph& graph);
void merge_common_subexpressions(Graph& graph);
void fold_constants(Graph& graph);
void narrow_results(Graph& graph);
void pool_before_relu(Graph& graph);
void batch_shared_weights(Graph& graph);
void scatter_at_once(Graph& graph);
void pack_steady_weights(Graph& graph);
void choose_layouts(Graph& graph);
void spare_images(Graph& graph);
void fuse_cross_entropy(Graph& graph);
void fuse_elementwise(Graph& graph);
void chain_blocks(Graph& graph);
void attach_epilogues(Graph& graph);
void hoist_host_work(Graph& graph);
extern Primitive fused_op;

}  // namespace mg
