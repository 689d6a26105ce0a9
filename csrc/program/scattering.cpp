#include "program/graph.h"

// Message passing gathers rows, scales them and adds them to other rows. On the host one kernel
// does all three, with no row in between:
//
//   m = gather(table, from)
//   s = mul(m, factors)              becomes   y = add_rows(x, to, table, from, factors)
//   y = scatter(x, to, s)
//
// The gather stays for its check of the indices, but takes only one column.
namespace mg {

Primitive add_rows_op =
    Op{.name = "add_rows",
       .tags = kCanFail,
       .inputs = {"input", "index", "table", "rows", {"factors", Input::kOptional}}};

void scatter_at_once(Graph& graph) {
  std::vector<GraphNode*> makers(graph.buffers.size());
  std::vector<int> readers(graph.buffers.size());
  for (GraphNode& node : graph.nodes) {
    for (const Access& a : node.out) makers[a.buffer] = &node;
    for (const Access& a : node.in) {
      if (a.buffer >= 0) ++readers[a.buffer];
    }
  }
  // The node of that name that made it just so, from inputs that are still there at `reader`.
  std::vector<uint32_t> versions(graph.buffers.size());
  const auto maker = [&](const Access& a, std::string_view name) -> GraphNode* {
    GraphNode* const node = makers[a.buffer];
    const auto stays = [&](const Access& input) { return input.version == versions[input.buffer]; };
    const bool fits = node && node->op->name == name && graph.buffers[a.buffer].is_pure() &&
                      a.same_elements(node->out[0]) && std::ranges::all_of(node->in, stays);
    return fits ? node : nullptr;
  };
  const auto is_by_row = [](const Access& a) {
    return a.layout.rank() == 2 && (a.layout.shape[1] == 1 || a.layout.strides[1] == 0);
  };
  const auto moves_rows = [&](const GraphNode& node) {
    return node.attrs[kAlong.dim] == 0 && is_by_row(node.in[1]) &&
           node.in[0].layout.shape[1] == node.in[1].layout.shape[1];
  };

  std::vector<bool> is_unused(graph.nodes.size());
  for (GraphNode& node : graph.nodes) {
    for (size_t i = 0; i < node.in.size(); ++i) {
      if (node.op->writes_input(i)) ++versions[node.in[i].buffer];
    }
    if (node.op->name != "scatter" || !node.attrs[kScatter.accumulate] || !moves_rows(node) ||
        !is_floating(node.out[0].dtype) || !device_of(graph, node).is_host()) {
      continue;
    }
    Access rows = node.in[2], factors;
    GraphNode* const scaling = readers[rows.buffer] == 1 ? maker(rows, "mul") : nullptr;
    if (scaling) {
      const bool is_first = is_by_row(scaling->in[0]);
      rows = scaling->in[is_first], factors = scaling->in[!is_first];
      if (!is_by_row(factors) || !rows.layout.matches(node.in[2].layout)) continue;
    }
    GraphNode* const gather = maker(rows, "gather");
    if (!gather || !moves_rows(*gather) || gather->in[0].layout.strides[1] != 1) continue;

    node.op = &add_rows_op, node.attrs = {};
    node.in = {node.in[0], node.in[1], gather->in[0], gather->in[1], factors};
    if (scaling) is_unused[scaling - graph.nodes.data()] = true, ++readers[factors.buffer];
    ++readers[gather->in[0].buffer], ++readers[gather->in[1].buffer];
    if (--readers[rows.buffer] > 0) continue;
    Layout& result = gather->out[0].layout;
    result.shape[1] = gather->in[1].layout.shape[1] = std::min<int64_t>(result.sizes()[1], 1);
    result.strides = {1, 1};
    graph.buffers[rows.buffer].bytes = byte_size(result.shape, rows.dtype);
  }
  drop_nodes(graph, [&](const GraphNode& node) { return is_unused[&node - graph.nodes.data()]; });
}

}  // namespace mg
