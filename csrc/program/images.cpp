#include "core/inverted_residual.h"
#include "program/neighbours.h"

// What a plan can spare once its images are channels-last: the wide images inside an inverted
// residual, and the positions of maxima that nothing asks for.
namespace mg {

Primitive inverted_residual_op =
    Op{.name = "inverted_residual",
       .tags = kTakesEpilogue,
       .inputs = {{"operands", Input::kRepeats}},
       .flops = [](const Call& c) {
         const Array& y = c.out[0];
         return 2.0 * c.in[3].shape[0] * (c.in[0].numel() + y.numel() + 9 * y.numel() / y.shape[1]);
       }};
Primitive window_maxima_op =
    Op{.name = "window_maxima", .inputs = {"input"}, .schema = &kMaxPool2d};

namespace {

// A smaller wide image stays in the cache anyway.
constexpr size_t kLeastWideBytes = 64 << 10;
// Threads share the lines of the output, and each makes two wide ones more.
constexpr int64_t kFewestLines = 12;

bool is_channels_last(const Access& a) {
  return a.layout.matches({a.layout.shape, channels_last_strides(a.layout.shape)});
}

class ResidualJoiner {
 public:
  explicit ResidualJoiner(Graph& graph) : graph_(graph), near_(graph) {}

  // Starts from the last layer, whose place the whole takes.
  void join(GraphNode& last) const {
    if (!is_pointwise(last)) return;
    const Dims& shape = last.out[0].layout.shape;
    if (shape[0] * shape[2] < kFewestLines) return;
    const auto code = std::make_shared<InvertedResidual>();
    const GraphNode* const middle = layer_before(last, "conv2d", code->activations[1]);
    if (!middle || !is_prepared(*middle)) return;
    const Pair stride = middle->attrs[kConv2d.stride], ones = {1, 1};
    const Dims& filters = middle->in[1].layout.shape;
    if (filters[2] != 3 || filters[3] != 3 || (stride != ones && stride != Pair{2, 2}) ||
        middle->attrs[kConv2d.padding] != ones || middle->attrs[kConv2d.dilation] != ones) {
      return;
    }
    const GraphNode* const first = layer_before(*middle, "packed_conv2d", code->activations[0]);
    if (!first || !is_pointwise(*first) || !near_.stays(first->in[0], last) ||
        graph_.buffers[first->out[0].buffer].bytes < kLeastWideBytes) {
      return;
    }
    code->stride = stride[0];
    last.in = {first->in[0],  first->in[1], first->in[2], middle->in[1],
               middle->in[2], last.in[1],   last.in[2]};
    last.op = &inverted_residual_op, last.attrs = {.payload = code};
  }

 private:
  bool is_prepared(const GraphNode& node) const {
    const Access& bias = node.in[2];
    return graph_.buffers[node.in[1].buffer].is_prepared &&
           (bias.buffer < 0 || (bias.dtype == DType::Float32 && bias.layout.is_contiguous() &&
                                graph_.buffers[bias.buffer].writes == 0));
  }

  bool is_pointwise(const GraphNode& node) const {
    if (node.op->name != "packed_conv2d") return false;
    const auto shape = node.attrs[kWithShape<Conv2d>.shape];
    return shape[2] == 1 && shape[3] == 1 && node.attrs[kConv2d.stride] == Pair{1, 1} &&
           node.attrs[kConv2d.padding] == Pair{0, 0} && is_channels_last(node.in[0]) &&
           is_channels_last(node.out[0]) && is_prepared(node);
  }

  // The node of that name whose result only this one reads, perhaps through an activation.
  const GraphNode* layer_before(const GraphNode& node, std::string_view name,
                                std::string_view& activation) const {
    if (!near_.has_readers(node.in[0], 1)) return nullptr;
    const GraphNode* const maker = near_.maker(node.in[0]);
    if (!maker || maker->op->name == name) return maker;
    const bool activates = activation.empty() && maker->op->is(kElementwise) &&
                           maker->in.size() == 1 && maker->in[0].dtype == node.in[0].dtype;
    if (!activates) return nullptr;
    activation = maker->op->name;
    return layer_before(*maker, name, activation);
  }

  const Graph& graph_;
  const Neighbours near_;
};

}  // namespace

void spare_images(Graph& graph) {
  if (std::ranges::none_of(graph.buffers, &Buffer::is_prepared)) return;
  const Neighbours near(graph);
  for (GraphNode& node : graph.nodes) {
    if (node.op->name == "max_pool2d" && device_of(graph, node).is_host() &&
        node.in[0].dtype != DType::Float64 && near.has_readers(node.out[1], 0) &&
        is_channels_last(node.in[0]) && is_channels_last(node.out[0])) {
      node.op = &window_maxima_op, node.out.pop_back();
    }
  }
  const ResidualJoiner joiner(graph);
  for (GraphNode& node : graph.nodes) joiner.join(node);
  remove_dead_code(graph);
}

}  // namespace mg
