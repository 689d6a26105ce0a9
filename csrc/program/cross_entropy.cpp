#include "program/neighbours.h"

// Cross-entropy on the host makes neither the log-probabilities nor their gradient. It keeps two
// numbers for each row instead, and takes 16-bit scores as they are:
//
//   l = log_softmax(x)                           picked, norms = log_softmax_at(x, target)
//   loss = nll_loss(l, target)         becomes   loss = nll_loss(picked, target)
//   g = nll_loss_backward(...)
//   dx = log_softmax_backward(g, l)              dx = cross_entropy_backward(..., x, norms)
namespace mg {

Primitive log_softmax_at_op = Op{.name = "log_softmax_at", .inputs = {"input", "target"}};
Primitive cross_entropy_backward_op =
    Op{.name = "cross_entropy_backward",
       .tags = kOverwrites,
       .inputs = {"grad", "target", {"weight", Input::kOptional}, "total_weight", "input", "norms"},
       .schema = &kWithShape<NllLoss>};

void fuse_cross_entropy(Graph& graph) {
  constexpr int64_t kFewestClasses = 64;  // shorter rows have a faster loop of their own
  const auto is_loss = [](const GraphNode& node) { return node.op->name == "nll_loss"; };
  if (std::ranges::none_of(graph.nodes, is_loss)) return;
  const Neighbours near(graph);
  for (GraphNode& loss : graph.nodes) {
    GraphNode* const forward = is_loss(loss) ? near.maker(loss.in[0], "log_softmax") : nullptr;
    if (!forward || forward->attrs[kAlong.dim] != 1 || !device_of(graph, loss).is_host()) continue;
    const Access logs = forward->out[0], target = loss.in[1];
    const int64_t rows = logs.layout.sizes()[0];
    GraphNode* backward = near.reader(logs, "log_softmax_backward");
    const GraphNode* spread = backward ? near.maker(backward->in[0], "nll_loss_backward") : nullptr;
    const GraphNode* const last = spread ? backward : &loss;
    const auto stays = [&](const Access& a) { return near.stays(a, *last); };
    const GraphNode* const widening = near.maker(forward->in[0], "cast");
    const bool is_narrow = widening && is_half(widening->in[0].dtype) && stays(widening->in[0]);
    const Access x = is_narrow ? widening->in[0] : forward->in[0];
    if (logs.layout.sizes()[1] < kFewestClasses || !x.layout.is_contiguous() || !stays(x) ||
        (spread && !backward->out[0].layout.is_contiguous()) || widened(x.dtype) != logs.dtype ||
        !near.has_readers(logs, spread ? 2 : 1) || !near.is_made_before(target, *forward) ||
        (spread && !std::ranges::all_of(spread->in, stays))) {
      continue;
    }

    const auto shrunk = [&](Buffer& buffer, const Dims& shape) {
      buffer.bytes = byte_size(shape, logs.dtype);
      return Access{
          int(&buffer - graph.buffers.data()), 0, logs.dtype, {shape, {shape[1].value(), 1}}};
    };
    const Access norms = shrunk(graph.buffers.emplace_back(), {rows, 2});
    const Access picked = shrunk(graph.buffers[logs.buffer], {rows, 1});
    *forward = {&log_softmax_at_op, {}, {x, target}, {picked, norms}, forward->line};
    loss.in[0].layout.strides = {1, 0};
    if (!spread) continue;
    const Access grad = backward->out[0];
    GraphNode* const rounding = near.has_readers(grad, 1) ? near.reader(grad, "cast") : nullptr;
    const auto waits = [&](const Access& a) { return near.stays(a, *rounding); };
    if (rounding && rounding->out[0].dtype == x.dtype && graph.buffers[grad.buffer].is_pure() &&
        rounding->out[0].layout.is_contiguous() && waits(x) &&
        std::ranges::all_of(spread->in, waits))
      backward = rounding;
    backward->op = &cross_entropy_backward_op, backward->attrs = spread->attrs;
    backward->in = spread->in;
    backward->in.insert(backward->in.end(), {x, norms});
  }
  remove_dead_code(graph);
}

}  // namespace mg
