#include <numeric>
#include <optional>

#include "program/graph.h"

// Where only a slice of a result is read, a node that can be cut computes only that slice. It then
// reads less itself, so the slice travels up: a classifier that takes the first token skips the
// other tokens from its last attention on.
namespace mg {
namespace {

// The elements from `begin` on, `length` of each `period`.
struct Slice {
  int64_t period, begin, length;

  bool operator==(const Slice&) const = default;
};

// The thinnest that holds what the layout reads of `total` elements, if it is at most a half.
std::optional<Slice> slice_read(const Layout& read, int64_t total) {
  SmallVector<std::pair<int64_t, int64_t>, 8> axes;  // stride and size, outermost first
  for (int d = 0; d < read.rank(); ++d) {
    if (read.sizes()[d] > 1) axes.push_back({read.strides[d], read.sizes()[d]});
  }
  std::ranges::sort(axes, std::greater());
  std::optional<Slice> best;
  int64_t period = total, length = read.extent();
  for (size_t outer = 0;; ++outer) {
    const int64_t begin = read.offset % period;
    if (begin + length <= period && 2 * length <= period &&
        (!best || period / length > best->period / best->length)) {
      best = {period, begin, length};
    }
    if (outer == axes.size()) return best;
    const auto [stride, size] = axes[outer];
    period = std::gcd(period, stride), length -= stride * (size - 1);
  }
}

// Gives false if the slice is none along the axis that the cut has in the result.
bool narrow(GraphNode& node, const Cut& cut, Slice slice) {
  Layout& made = node.out[0].layout;
  const int axis = cut.axes.back();
  if (axis < 0 || made.sizes()[axis] == 1) return false;
  const int64_t stride = made.strides[axis], span = stride * made.sizes()[axis];
  // A period that ends within the axis takes one index of every few, as of flattened sequences.
  const bool skips = slice.period != span;
  if (span % slice.period || slice.period % stride || slice.begin % stride ||
      slice.length % stride || (skips && slice.length != stride)) {
    return false;
  }
  const int64_t count = skips ? span / slice.period : slice.length / stride;
  for (size_t i = 0; i < node.in.size(); ++i) {
    if (cut.axes[i] < 0 || node.in[i].buffer < 0) continue;
    Layout& operand = node.in[i].layout;
    int64_t& step = operand.strides[cut.axes[i]];
    operand.offset += slice.begin / stride * step;
    operand.shape[cut.axes[i]] = count;
    if (skips) step *= slice.period / stride;
  }
  made.shape[axis] = count, made.strides = contiguous_strides(made.shape);
  return true;
}

void move_to_slice(Layout& read, Slice slice) {
  read.offset =
      read.offset / slice.period * slice.length + read.offset % slice.period - slice.begin;
  for (int64_t& stride : read.strides) {
    if (stride % slice.period == 0) stride = stride / slice.period * slice.length;
  }
}

void narrow_result(Graph& graph, GraphNode& node, const std::vector<Access*>& reads) {
  const Access& result = node.out[0];
  Buffer& buffer = graph.buffers[result.buffer];
  const auto slice_of = [&](const Access* read) {
    const bool is_plain = read->dtype == result.dtype && read->layout.numel() > 0;
    return is_plain ? slice_read(read->layout, result.layout.numel().value()) : std::nullopt;
  };
  if (reads.empty() || !buffer.is_pure() || !result.layout.is_contiguous()) return;
  const std::optional<Slice> slice = slice_of(reads[0]);
  if (!slice || std::ranges::any_of(reads, [&](const Access* a) { return slice_of(a) != slice; }))
    return;
  const auto narrows = [&](const Cut& cut) { return narrow(node, cut, *slice); };
  if (std::ranges::none_of(cuts_of(*node.op, NodeCall(node)), narrows)) return;
  buffer.bytes = byte_size(result.layout.shape, result.dtype);
  for (Access* read : reads) move_to_slice(read->layout, *slice);
}

}  // namespace

void narrow_results(Graph& graph) {
  std::vector<std::vector<Access*>> reads(graph.buffers.size());
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    GraphNode& node = graph.nodes[n];
    if (node.out.size() == 1 && !has_effect(node) && !node.op->writes)
      narrow_result(graph, node, reads[node.out[0].buffer]);
    for (Access& input : node.in) {
      if (input.buffer >= 0) reads[input.buffer].push_back(&input);
    }
  }
}

}  // namespace mg
