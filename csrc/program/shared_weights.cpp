#include <unordered_map>

#include "core/launch.h"
#include "ops/ops.h"
#include "program/graph.h"

// A weight that an unrolled loop uses at every step is transposed once, and gets its gradient from
// one large product instead of a sum of thin ones.
namespace mg {
namespace {

// Terms of a sum that is joined. Joining two would trade one addition for one copy or two.
constexpr size_t kFewestSteps = 3;
// Joined operands are all alive at once, and so is their copy. This many elements bound that.
constexpr int64_t kMostJoined = 16 << 20;
// A sum that costs little more than its kernel's call.
constexpr int64_t kSmallSum = 4096;
// Measured with 1 to 64 rows: a transposed copy pays only if it stays in L2 for this many products.
constexpr size_t kFewestProducts = 8, kMostTransposedBytes = 256 << 10;

Access new_buffer(Graph& graph, const Layout& layout, const Access& like) {
  graph.buffers.push_back({byte_size(layout.shape, like.dtype), graph.buffers[like.buffer].device});
  return {static_cast<int>(graph.buffers.size()) - 1, 0, like.dtype, layout};
}

// The operands of which a node sums over the rows, so that the sum of several such nodes is the
// same node on their rows joined: both of A' B, or that of a sum over dimension 0. Otherwise none.
std::span<const Access> summed_over_rows(const Graph& graph, const GraphNode& node) {
  size_t count = 0;
  if (node.op->name == "sum" && Ints(node.attrs[kReduce.dims]) == Ints{0} &&
      node.attrs[kSum.divisor] == 1)
    count = 1;
  if (node.op->name == "matmul" && node.attrs[kMatmul.transpose_a] &&
      !node.attrs[kMatmul.transpose_b] && node.in[2].buffer < 0)
    count = 2;
  const auto operands = std::span(node.in).first(count);
  for (const Access& a : operands) {
    if (a.layout.rank() != 2 || !is_floating(a.dtype) ||
        a.version != graph.buffers[a.buffer].writes)
      return {};
  }
  if (count < 2) return operands;
  // Joining must copy less than the additions that it spares would move.
  const int64_t copied = (operands[0].layout.numel() + operands[1].layout.numel()).value();
  return copied <= 2 * node.out[0].layout.numel().value() ? operands : operands.first(0);
}

using Terms = std::vector<const GraphNode*>;

// By buffer: the nodes of which it is the sum, unless it is only a part of a longer sum.
std::vector<Terms> find_sums(const Graph& graph) {
  std::vector<Terms> sums(graph.buffers.size());
  std::vector<int> reads(graph.buffers.size());
  // By buffer: the elements that its terms read, and how many of its own a product would join.
  std::vector<int64_t> joined(graph.buffers.size()), in_product(graph.buffers.size());
  for (const GraphNode& node : graph.nodes) {
    for (const Access& input : node.in) {
      if (input.buffer >= 0) ++reads[input.buffer];
    }
    if (node.op->name != "matmul") continue;
    for (const Access& a : summed_over_rows(graph, node))
      in_product[a.buffer] = a.layout.numel().value();
  }
  for (const GraphNode& node : graph.nodes) {
    const std::span<const Access> operands = summed_over_rows(graph, node);
    for (const Access& a : operands) {
      const int64_t elements = joined[node.out[0].buffer] += a.layout.numel().value();
      // Copying costs more than summing, unless a product needs the copy too.
      if (operands.size() == 2 || elements <= std::max(kSmallSum, in_product[a.buffer]))
        sums[node.out[0].buffer] = {&node};
    }
    if (node.op != &add_op) continue;
    const auto is_part = [&](const Access& a) {
      if (sums[a.buffer].empty() || reads[a.buffer] > 1 || !graph.buffers[a.buffer].is_pure())
        return false;
      const Layout& made = sums[a.buffer][0]->out[0].layout;
      return a.layout.same_elements(made) && node.out[0].layout.matches(made);
    };
    if (!std::ranges::all_of(node.in, is_part)) continue;
    Terms &left = sums[node.in[0].buffer], &right = sums[node.in[1].buffer];
    joined[node.out[0].buffer] = joined[node.in[0].buffer] + joined[node.in[1].buffer];
    if (left[0]->op != right[0]->op || joined[node.out[0].buffer] > kMostJoined) continue;
    if (left.size() < right.size()) left.swap(right);
    for (const GraphNode* term : std::exchange(right, {})) left.push_back(term);
    sums[node.out[0].buffer] = std::exchange(left, {});
  }
  return sums;
}

void join_sums(Graph& graph) {
  const std::vector<Terms> sums = find_sums(graph);
  if (std::ranges::all_of(sums, [](const Terms& terms) { return terms.size() < kFewestSteps; }))
    return;
  std::vector<GraphNode> nodes;
  for (const GraphNode& node : graph.nodes) {
    if (node.op != &add_op || sums[node.out[0].buffer].size() < kFewestSteps) {
      nodes.push_back(node);
      continue;
    }
    const Terms& terms = sums[node.out[0].buffer];
    GraphNode whole = *terms[0];
    whole.out = node.out;
    for (size_t i = 0; i < summed_over_rows(graph, *terms[0]).size(); ++i) {
      GraphNode join{&find_op("cat"), named(kAlong.dim(0)), {}, {}, node.line};
      Dims shape = {0, whole.in[i].layout.shape[1]};
      for (const GraphNode* term : terms)
        shape[0] = shape[0] + join.in.emplace_back(term->in[i]).layout.shape[0];
      whole.in[i] = new_buffer(graph, {shape, contiguous_strides(shape)}, whole.in[i]);
      join.out = {whole.in[i]};
      nodes.push_back(std::move(join));
    }
    nodes.push_back(std::move(whole));
  }
  graph.nodes = std::move(nodes);
  remove_dead_code(graph);
  merge_common_subexpressions(graph);  // a weight and its bias join the same gradients
}

void transpose_once(Graph& graph) {
  std::unordered_map<Key, std::vector<GraphNode*>, Key::Hash> products;
  for (GraphNode& node : graph.nodes) {
    if (node.op->name != "matmul" || !node.attrs[kMatmul.transpose_b]) continue;
    const Access& weight = node.in[1];
    if (!graph.buffers[weight.buffer].device.is_host()) continue;
    if (weight.layout.rank() != 2 || !weight.layout.is_contiguous()) continue;
    if (byte_size(weight.layout.shape, weight.dtype) > kMostTransposedBytes) continue;
    Key key{{weight.buffer, weight.version, weight.layout.offset}};
    key.add(weight.layout, weight.dtype);
    products[std::move(key)].push_back(&node);
  }
  std::unordered_map<const GraphNode*, const std::vector<GraphNode*>*> by_first;
  for (const auto& [weight, users] : products) {
    if (users.size() >= kFewestProducts) by_first[users[0]] = &users;
  }
  if (by_first.empty()) return;
  std::vector<GraphNode> nodes;
  for (GraphNode& node : graph.nodes) {
    if (const auto found = by_first.find(&node); found != by_first.end()) {
      const Access weight = node.in[1];
      const Dims& shape = weight.layout.shape;
      const Access copy = new_buffer(graph, {shape, dense_strides(shape, {0, 1})}, weight);
      nodes.push_back({&cast_op,
                       named(kCast.order(Ints{0, 1}), kCast.dtype(weight.dtype)),
                       {weight},
                       {copy},
                       node.line});
      for (GraphNode* user : *found->second) user->in[1] = copy;
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

void batch_shared_weights(Graph& graph) {
  join_sums(graph);
  transpose_once(graph);
}

}  // namespace mg
