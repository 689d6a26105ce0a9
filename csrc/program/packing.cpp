#include <unordered_map>
#include <unordered_set>

#include "ops/ops.h"
#include "program/neighbours.h"

// Products and convolutions on the host whose weights no run changes get those weights as their
// kernels want them, with the batch normalization that follows folded in:
//
//                                        p = pack_weights(fold_weights(w, statistics))  // prepared
//   y = conv2d(x, w, b)       becomes    c = fold_bias(b, statistics)                   // prepared
//   z = batch_norm(y, statistics)        z = packed_conv2d(x, p, c)
//
// Such a convolution takes and gives channels-last images, and what can follows suit. Each of those
// results is copied to its former buffer too, and the copies that nothing reads are dropped.
namespace mg {

Primitive fold_weights_op = Op{.name = "fold_weights",
                               .inputs = {"weight", {"gain", Input::kOptional}, "variance"},
                               .schema = &kBatchNorm};
Primitive fold_bias_op = Op{.name = "fold_bias",
                            .inputs = {{"bias", Input::kOptional},
                                       {"gain", Input::kOptional},
                                       {"shift", Input::kOptional},
                                       "mean",
                                       "variance"},
                            .schema = &kBatchNorm};
Primitive pack_weights_op = Op{.name = "pack_weights", .inputs = {"weight"}, .schema = &kPacking};
Primitive packed_matmul_op =
    Op{.name = "packed_matmul",
       .tags = kTakesEpilogue,
       .inputs = {"input", "packed", {"bias", Input::kOptional}},
       .flops = [](const Call& c) { return 2.0 * c.out[0].numel() * c.in[0].shape.back(); }};
// With Winograd's method it also takes the weights themselves, for what that cannot compute.
Primitive packed_conv2d_op =
    Op{.name = "packed_conv2d",
       .tags = kTakesEpilogue,
       .inputs = {"input", "packed", {"bias", Input::kOptional}, {"weight", Input::kOptional}},
       .schema = &kWithShape<Conv2d>,
       .flops = [](const Call& c) {
         const auto shape = c.attrs[kWithShape<Conv2d>.shape];
         return 2.0 * c.out[0].numel() * product(shape.subspan(1)).value();
       }};

namespace {

// Smaller weights are read in place as quickly.
constexpr int64_t kFewestPacked = 256;
// Thin products of many rows are better off in chains.
constexpr int64_t kChainedWeights = 16 << 10, kChainedRows = 512;

class Packer {
 public:
  explicit Packer(Graph& graph) : graph_(graph), near_(graph), twins_(graph.buffers.size(), -1) {
    for (const Buffer& buffer : graph.buffers)
      is_steady_.push_back(buffer.is_steady || buffer.constant);
  }

  void run() {
    for (const GraphNode& node : graph_.nodes) {
      const auto is_steady = [&](const Access& a) { return this->is_steady(a); };
      const auto is_pure = [&](const Access& a) { return graph_.buffers[a.buffer].is_pure(); };
      const bool is_plain = !has_effect(node) && !node.op->writes && !node.attrs.payload &&
                            !node.op->is(kAnyDevices) && device_of(graph_, node).is_host();
      if (is_plain && std::ranges::all_of(node.in, is_steady) &&
          std::ranges::all_of(node.out, is_pure)) {
        for (const Access& a : node.out) is_steady_[a.buffer] = true;
      } else if (is_plain && (folded_.contains(&node) || pack_product(node) ||
                              pack_convolution(node) || follow_layout(node))) {
        continue;
      }
      nodes_.push_back(node);
    }
    graph_.nodes = std::move(nodes_);
    remove_dead_code(graph_);
  }

 private:
  bool is_steady(const Access& a) const { return a.buffer < 0 || is_steady_[a.buffer]; }

  bool can_pack(const GraphNode& node, std::string_view name) const {
    return node.op->name == name && widened(node.out[0].dtype) == DType::Float32 &&
           is_steady(node.in[1]) && node.in[1].layout.numel() >= kFewestPacked &&
           node.out[0].layout.numel() > 0;
  }

  Access add(const Op& op, Attrs attrs, std::vector<Access> inputs, DType dtype, Layout layout) {
    graph_.buffers.push_back({byte_size(layout.shape, dtype)});
    const Access result = {int(graph_.buffers.size()) - 1, 0, dtype, std::move(layout)};
    nodes_.push_back({&op, std::move(attrs), std::move(inputs), {result}, line_});
    return result;
  }

  Access prepared(const Access& a) {
    graph_.buffers[a.buffer].is_prepared = true;
    return a;
  }

  Access copied(const Access& a, DType dtype, const Layout& layout) {
    return add(cast_op, {.dtype = dtype}, {a}, dtype, layout);
  }

  // Autocast's rounding is left for last.
  Access unrounded(const Access& a) const {
    const GraphNode* const rounding = a.buffer < 0 ? nullptr : near_.maker(a, "cast");
    return rounding && rounding->in[0].dtype == DType::Float32 ? rounding->in[0] : a;
  }

  Access packed(const Access& weight, DType dtype, Packing packing) {
    const Attrs attrs = named(kPacking.winograd(packing.is_winograd), kPacking.dtype(dtype));
    return prepared(add(pack_weights_op, attrs, {weight}, DType::Float32, {{packing.size}, {1}}));
  }

  Access dense_bias(const Access& bias) {
    if (bias.buffer < 0 || !is_steady(bias) || !is_half(bias.dtype)) return bias;
    return prepared(copied(bias, DType::Float32, {bias.layout.shape, {1}}));
  }

  bool pack_product(const GraphNode& node) {
    if (!can_pack(node, "matmul") || node.attrs[kMatmul.transpose_a]) return false;
    const Access &x = node.in[0], &b = node.in[1];
    if (b.layout.rank() != 2 || !x.layout.is_contiguous()) return false;
    const int depth = node.attrs[kMatmul.transpose_b];
    if (b.layout.numel() <= kChainedWeights &&
        x.layout.numel() > b.layout.shape[depth] * kChainedRows)
      return false;
    line_ = node.line;
    Access weight = b;  // as 1 x 1 filters
    weight.layout.shape = {b.layout.shape[!depth], b.layout.shape[depth], 1, 1};
    weight.layout.strides = {b.layout.strides[!depth], b.layout.strides[depth], 1, 1};
    const Access panels = packed(weight, b.dtype, backend_of({}).packing(*node.op, NodeCall(node)));
    const Access bias = dense_bias(node.in[2]);
    nodes_.push_back({&packed_matmul_op, {}, {x, panels, bias}, node.out, line_});
    return true;
  }

  // The batch normalization that alone reads a result, with statistics that no run changes.
  const GraphNode* foldable(const GraphNode& node) const {
    const Access& y = node.out[0];
    const GraphNode* const norm = near_.has_readers(y, 1) ? near_.reader(y, "batch_norm") : nullptr;
    if (!norm || norm->attrs[kBatchNorm.training] || !graph_.buffers[y.buffer].is_pure() ||
        !is_steady(node.in[2]) || graph_.buffers[norm->out[0].buffer].writes > 0) {
      return nullptr;
    }
    for (size_t i = 1; i < 5; ++i) {
      const Access& a = norm->in[i];
      if (a.buffer >= 0 && !graph_.buffers[a.buffer].is_steady &&
          !graph_.buffers[a.buffer].constant)
        return nullptr;
    }
    const auto is_unused = [&](const Access& a) { return near_.has_readers(a, 0); };
    return is_unused(norm->out[1]) && is_unused(norm->out[2]) ? norm : nullptr;
  }

  bool pack_convolution(const GraphNode& node) {
    if (!can_pack(node, "conv2d") || graph_.buffers[node.out[0].buffer].writes > 0) return false;
    const Dims& shape = node.in[1].layout.shape;
    const int64_t groups = node.attrs[kConv2d.groups];
    if (groups > 1 && (shape[0] != groups || shape[1] != 1)) return false;
    line_ = node.line;
    Access weight = node.in[1], bias = node.in[2];
    const GraphNode* const norm = foldable(node);
    // That of a depthwise convolution has the channels innermost.
    const Layout dense = {shape,
                          dense_strides(shape, groups > 1 ? Ints{0, 3, 2, 1} : Ints{3, 2, 1, 0})};
    if (norm) {
      folded_.insert(norm);
      const std::vector<Access>& in = norm->in;
      weight = add(fold_weights_op, norm->attrs, {unrounded(weight), in[1], in[4]}, DType::Float32,
                   {shape, contiguous_strides(shape)});
      bias = prepared(add(fold_bias_op, norm->attrs, {unrounded(bias), in[1], in[2], in[3], in[4]},
                          DType::Float32, {{shape[0]}, {1}}));
    } else {
      bias = dense_bias(bias);
    }
    GraphNode made = {node.op, node.attrs, {channels_last(node.in[0]), {}, bias}, {}, line_};
    if (groups > 1) {
      made.in[1] = prepared(copied(weight, DType::Float32, dense));
    } else {
      const Packing packing = backend_of({}).packing(*node.op, NodeCall(node));
      made.op = &packed_conv2d_op, made.attrs.set(kWithShape<Conv2d>.shape(shape));
      made.in[1] = packed(weight, node.in[1].dtype, packing);
      const bool is_given =
          !norm && graph_.buffers[weight.buffer].is_steady && weight.layout.is_contiguous();
      made.in.push_back(!packing.is_winograd ? Access()
                        : is_given           ? weight
                                             : prepared(copied(weight, node.in[1].dtype, dense)));
    }
    made.out = {norm ? norm->out[0] : node.out[0]};
    emit_channels_last(std::move(made));
    return true;
  }

  // ---- Layouts ----

  static Layout channels_last_layout(const Dims& shape) {
    return {shape, channels_last_strides(shape)};
  }

  // Whether it is the whole of a result that has a channels-last twin.
  bool has_twin(const Access& a) const {
    if (a.buffer < 0 || twins_[a.buffer] < 0 || a.layout.rank() != 4) return false;
    return a.same_elements(formers_.at(a.buffer));
  }

  Access channels_last(const Access& a) {
    const Layout layout = channels_last_layout(a.layout.shape);
    if (has_twin(a)) return {twins_[a.buffer], 0, a.dtype, layout};
    return a.layout.matches(layout) ? a : copied(a, a.dtype, layout);
  }

  void emit_channels_last(GraphNode node) {
    const std::vector<Access> formers = node.out;
    for (Access& a : node.out) {
      const Layout layout = a.layout.rank() == 4 ? channels_last_layout(a.layout.shape) : a.layout;
      formers_[a.buffer] = a, twins_[a.buffer] = a.buffer;
      if (!a.layout.matches(layout)) {
        graph_.buffers.push_back({graph_.buffers[a.buffer].bytes});
        a.buffer = twins_[a.buffer] = graph_.buffers.size() - 1;
      }
      a.layout = layout;
    }
    nodes_.push_back(node);
    for (size_t i = 0; i < formers.size(); ++i) {
      if (formers[i].buffer == node.out[i].buffer) continue;
      nodes_.push_back(
          {&cast_op, {.dtype = formers[i].dtype}, {node.out[i]}, {formers[i]}, node.line});
    }
  }

  bool follow_layout(const GraphNode& node) {
    static constexpr std::string_view kFollowers[] = {"max_pool2d", "avg_pool", "resize",
                                                      "batch_norm"};
    const bool takes_first = std::ranges::count(kFollowers, node.op->name) && has_twin(node.in[0]);
    const auto is_image = [&](const Access& a) {
      return a.layout.shape == node.out[0].layout.shape && a.layout.is_injective();
    };
    const auto follows = [&](const Access& a) { return has_twin(a) || !is_image(a); };
    const auto leads = [&](const Access& a) { return has_twin(a) && is_image(a); };
    const auto is_fixed = [&](const Access& a) { return graph_.buffers[a.buffer].writes == 0; };
    const bool takes_all = node.op->is(kElementwise) && std::ranges::any_of(node.in, leads) &&
                           std::ranges::all_of(node.in, follows);
    if (!(takes_first || takes_all) || !std::ranges::all_of(node.out, is_fixed)) return false;
    GraphNode made = node;
    for (Access& a : made.in) {
      if (has_twin(a)) a = channels_last(a);
    }
    emit_channels_last(std::move(made));
    return true;
  }

  Graph& graph_;
  const Neighbours near_;
  std::vector<bool> is_steady_;  // by buffer, of those that there were
  std::vector<int> twins_;
  std::unordered_map<int, Access> formers_;
  std::unordered_set<const GraphNode*> folded_;
  std::vector<GraphNode> nodes_;
  const std::string* line_ = nullptr;
};

}  // namespace

void pack_steady_weights(Graph& graph) {
  const auto multiplies = [](const GraphNode& node) {
    return node.op->name == "matmul" || node.op->name == "conv2d";
  };
  if (std::ranges::any_of(graph.buffers, &Buffer::is_steady) &&
      std::ranges::any_of(graph.nodes, multiplies)) {
    Packer(graph).run();
  }
}

}  // namespace mg
