#include "program/neighbours.h"

// ReLU commutes with max pooling, and has less to do behind it. So do their gradients:
//
//   r = relu(x)                                  m, where = max_pool2d(x)
//   y, where = max_pool2d(r)           becomes   y = relu(m)
//   h = max_pool2d_backward(g, where)            h = relu_backward(g, y)
//   dx = relu_backward(h, r)                     dx = max_pool2d_backward(h, where)
//
// A window whose maximum is not positive may then point elsewhere, but it passes on no gradient.
namespace mg {
namespace {

class Reordering : Neighbours {
 public:
  explicit Reordering(Graph& graph) : Neighbours(graph), graph_(graph) {}

  void try_at(GraphNode& relu) {
    GraphNode* const pool = reader(relu.out[0], "max_pool2d");
    if (!pool || !relu.in[0].layout.matches(relu.out[0].layout)) return;
    // With dilation, a window can hold nothing but padding.
    if (pool->attrs[kMaxPool2d.dilation] != Pair{1, 1}) return;
    const Access y = pool->out[0], where = pool->out[1];
    GraphNode* const spread = reader(where, "max_pool2d_backward");
    GraphNode* const mask = spread ? reader(spread->out[0], "relu_backward") : nullptr;
    const size_t backward = mask && mask == reader(relu.out[0], "relu_backward") &&
                            mask->in[1].buffer == relu.out[0].buffer &&
                            mask->out[0].layout.matches(spread->out[0].layout) && is_fixed(y) &&
                            has_readers(spread->out[0], 1);
    if (!has_readers(relu.out[0], 1 + backward) || !has_readers(where, backward)) return;

    // The buffers of r and h shrink to the size of y.
    const auto shrunk = [&](const Access& a) {
      graph_.buffers[a.buffer].bytes = graph_.buffers[y.buffer].bytes;
      return Access{a.buffer, 0, y.dtype, y.layout};
    };
    const auto exchange = [](GraphNode& first, GraphNode& second) {
      std::swap(first.op, second.op);
      std::swap(first.attrs, second.attrs);
      std::swap(first.line, second.line);
    };
    exchange(relu, *pool);
    relu.out = {shrunk(relu.out[0]), where};
    pool->in = {relu.out[0]};
    pool->out = {y};
    if (!backward) return;
    exchange(*spread, *mask);
    spread->in[1] = y;
    spread->out = {shrunk(spread->out[0])};
    mask->in = {spread->out[0], where};
  }

 private:
  bool is_fixed(const Access& a) const { return graph_.buffers[a.buffer].writes == 0; }

  Graph& graph_;
};

}  // namespace

void pool_before_relu(Graph& graph) {
  const auto pools = [](const GraphNode& node) { return node.op->name == "max_pool2d"; };
  if (std::ranges::none_of(graph.nodes, pools)) return;
  std::vector<GraphNode*> candidates;
  for (GraphNode& node : graph.nodes) {
    if (node.op->name == "relu") candidates.push_back(&node);
  }
  Reordering reordering(graph);
  for (GraphNode* relu : candidates) reordering.try_at(*relu);
}

}  // namespace mg
