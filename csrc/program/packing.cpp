#include <map>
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
// What makes a prepared buffer may read the results of later nodes, until PreparedWeights takes it
// out.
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
Primitive group_norm_op =
    Op{.name = "group_norm",
       .tags = kTakesEpilogue,
       .inputs = {"input", {"weight", Input::kOptional}, {"bias", Input::kOptional}},
       .schema = &kGroupNorm};

namespace {

// Smaller weights are read in place as quickly.
constexpr int64_t kFewestPacked = 256;
// Rows or pixels that repay packing within one run.
constexpr int64_t kRepayingRows = 512;
// Thin products of many rows are better off in chains.
constexpr int64_t kChainedWeights = 16 << 10, kChainedRows = 512;

class Packer {
 public:
  explicit Packer(Graph& graph) : graph_(graph), near_(graph) {
    for (const Buffer& buffer : graph.buffers)
      is_steady_.push_back(buffer.is_steady || buffer.constant);
  }

  void run() {
    const auto is_plain = [&](const GraphNode& node) {
      return !has_effect(node) && !node.op->writes && !node.attrs.payload &&
             !node.op->is(kAnyDevices) && device_of(graph_, node).is_host();
    };
    const auto is_steady = [&](const Access& a) { return this->is_steady(a); };
    const auto is_pure = [&](const Access& a) { return graph_.buffers[a.buffer].is_pure(); };
    for (const GraphNode& node : graph_.nodes) {
      if (!is_plain(node) || !std::ranges::all_of(node.in, is_steady) ||
          !std::ranges::all_of(node.out, is_pure)) {
        continue;
      }
      for (const Access& a : node.out) is_steady_[a.buffer] = true;
    }
    for (const GraphNode& node : graph_.nodes) {
      line_ = node.line;
      const bool is_replaced = is_plain(node) && !std::ranges::all_of(node.out, is_steady) &&
                               (folded_.contains(&node) || pack_product(node) ||
                                pack_convolution(node) || join_group_norm(node));
      if (!is_replaced) nodes_.push_back(node);
    }
    graph_.nodes = std::move(nodes_);
    for (GraphNode& node : graph_.nodes) {
      for (Access& a : node.in) {
        if (const auto found = moved_.find(a.buffer); found != moved_.end())
          a.buffer = found->second.first, a.layout.offset += found->second.second;
      }
    }
  }

 private:
  bool is_steady(const Access& a) const { return a.buffer < 0 || is_steady_[a.buffer]; }

  // The size of a result for which each weight is used often enough.
  int64_t least_uses(const GraphNode& node) const {
    const Dims& shape = node.out[0].layout.shape;
    const Dim filters = node.op->name == "conv2d" ? shape[1] : shape.back();
    return std::max<int64_t>(graph_.is_restless * kRepayingRows * filters.value(), 1);
  }

  bool can_pack(const GraphNode& node, std::string_view name) const {
    return node.op->name == name && widened(node.out[0].dtype) == DType::Float32 &&
           is_steady(node.in[1]) && node.in[1].layout.numel() >= kFewestPacked &&
           node.out[0].layout.numel() >= least_uses(node);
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

  static Access as_filters(const GraphNode& product) {
    const Layout& b = product.in[1].layout;
    const int depth = product.attrs[kMatmul.transpose_b];
    Access weight = product.in[1];
    weight.layout.shape = {b.shape[!depth], b.shape[depth], 1, 1};
    weight.layout.strides = {b.strides[!depth], b.strides[depth], 1, 1};
    return weight;
  }

  Access stacked(const std::vector<Access>& parts, bool widens = false) {
    Dims shape = parts[0].layout.shape;
    for (size_t i = 1; i < parts.size(); ++i) shape[0] = shape[0] + parts[i].layout.shape[0];
    const Layout layout = {shape, contiguous_strides(shape)};
    const Access all = add(cat_op, named(kAlong.dim(0)), parts, parts[0].dtype, layout);
    return widens ? copied(all, DType::Float32, layout) : all;
  }

  // The products that take the same single row, from this one on. Together they give threads more
  // to share. Several rows would not leave each result dense, and keep the threads busy anyway.
  std::vector<const GraphNode*> with_siblings(const GraphNode& node) const {
    const auto can_join = [&](const GraphNode* other) {
      const Access &x = other->in[0], &y = other->out[0];
      return other >= &node && can_pack(*other, "matmul") && other->in[1].layout.rank() == 2 &&
             !other->attrs[kMatmul.transpose_a] && x.same_elements(node.in[0]) &&
             x.version == node.in[0].version && y.layout.numel() == y.layout.shape.back() &&
             graph_.buffers[y.buffer].is_pure() && is_steady(other->in[2]) &&
             (other->in[2].buffer < 0) == (node.in[2].buffer < 0);
    };
    if (!can_join(&node)) return {&node};
    std::vector<const GraphNode*> all;
    for (const GraphNode* other : near_.readers(node.in[0])) {
      if (other->op == node.op && can_join(other)) all.push_back(other);
    }
    return all;
  }

  bool pack_product(const GraphNode& node) {
    if (!can_pack(node, "matmul") || node.attrs[kMatmul.transpose_a]) return false;
    const Access &x = node.in[0], &b = node.in[1];
    if (b.layout.rank() != 2 || !x.layout.is_contiguous()) return false;
    const int depth = node.attrs[kMatmul.transpose_b];
    if (b.layout.numel() <= kChainedWeights &&
        x.layout.numel() > b.layout.shape[depth] * kChainedRows)
      return false;
    const std::vector<const GraphNode*> all = with_siblings(node);
    std::vector<Access> weights, biases;
    for (const GraphNode* each : all)
      weights.push_back(as_filters(*each)), biases.push_back(each->in[2]);
    Access result = node.out[0];
    if (all.size() > 1) {
      weights = {stacked(weights)},
      biases = {biases[0].buffer < 0 ? Access() : prepared(stacked(biases, true))};
      result.layout = {{1, weights[0].layout.shape[0]}, {1, 1}};
      result.buffer = graph_.buffers.size();
      graph_.buffers.push_back({byte_size(result.layout.shape, result.dtype)});
      for (int64_t offset = 0; const GraphNode* each : all) {
        folded_.insert(each), moved_[each->out[0].buffer] = {result.buffer, offset};
        offset += each->out[0].layout.numel().value();
      }
    }
    const GraphNode whole = {node.op, {}, {x, b}, {result}, line_};
    const Access panels =
        packed(weights[0], b.dtype, backend_of({}).packing(*node.op, NodeCall(whole)));
    const Access bias = all.size() > 1 ? biases[0] : dense_bias(biases[0]);
    nodes_.push_back({&packed_matmul_op, {}, {x, panels, bias}, {result}, line_});
    return true;
  }

  // The batch normalization that alone reads an image, with statistics that no run changes.
  const GraphNode* foldable(const Access& y) const {
    const GraphNode* const norm = near_.only_reader(y, "batch_norm");
    const auto is_steady = [&](const Access& a) { return this->is_steady(a); };
    const auto is_unused = [&](const Access& a) { return near_.has_readers(a, 0); };
    const bool folds = norm && !norm->attrs[kBatchNorm.training] &&
                       std::all_of(norm->in.begin() + 1, norm->in.end(), is_steady) &&
                       std::all_of(norm->out.begin() + 1, norm->out.end(), is_unused);
    return folds ? norm : nullptr;
  }

  void fold(const GraphNode& norm, Access& weight, Access& bias) {
    folded_.insert(&norm);
    const Dims shape = weight.layout.shape;
    const std::vector<Access>& in = norm.in;
    weight = add(fold_weights_op, norm.attrs, {weight, in[1], in[4]}, DType::Float32,
                 {shape, contiguous_strides(shape)});
    bias = prepared(add(fold_bias_op, norm.attrs, {bias, in[1], in[2], in[3], in[4]},
                        DType::Float32, {{shape[0]}, {1}}));
  }

  // Group normalization is recorded as a layer norm of a view and a batch norm, between casts. As
  // one operation on the image, it can take the layout of the convolutions around it.
  bool join_group_norm(const GraphNode& node) {
    if (node.op->name != "layer_norm" || !has_convolutions_) return false;
    const Dims& view = node.in[0].layout.shape;
    if (view.size() != 5 || node.attrs[kLayerNorm.shape].size() != 3 ||
        !node.attrs[kLayerNorm.centred] || node.in[1].buffer >= 0 || node.in[2].buffer >= 0 ||
        node.in[0].dtype != DType::Float32 || !node.in[0].layout.is_contiguous() ||
        node.in[0].layout.numel() == 0) {
      return false;
    }
    Access x = node.in[0], y = node.out[0], gain, shift;
    const Dims shape = {view[0], view[1] * view[2], view[3], view[4]};
    for (Access* a : {&x, &y})
      a->layout.shape = shape, a->layout.strides = contiguous_strides(shape);
    if (const GraphNode* const norm = foldable(y)) {
      gain = add(find_op("full"), {.scalars = {1}, .dtype = DType::Float32}, {}, DType::Float32,
                 {{shape[1], 1, 1, 1}, {1, 1, 1, 1}});
      fold(*norm, gain, shift);
      gain = prepared(gain), gain.layout = shift.layout, y = norm->out[0];
    }
    const GraphNode *const widening = near_.maker(x, "cast"), *const rounding =
                                                                  near_.only_reader(y, "cast");
    if (widening && rounding && is_half(widening->in[0].dtype) &&
        widening->in[0].dtype == rounding->out[0].dtype && near_.stays(widening->in[0], node)) {
      folded_.insert(rounding);
      x = widening->in[0], y = rounding->out[0];
    }
    const Attrs attrs = named(kGroupNorm.training(true), kGroupNorm.eps(node.attrs[kLayerNorm.eps]),
                              kGroupNorm.groups(view[1].value()));
    nodes_.push_back({&group_norm_op, attrs, {x, gain, shift}, {y}, line_});
    return true;
  }

  bool pack_convolution(const GraphNode& node) {
    if (!can_pack(node, "conv2d")) return false;
    const Dims& shape = node.in[1].layout.shape;
    const int64_t groups = node.attrs[kConv2d.groups];
    if (groups > 1 && (shape[0] != groups || shape[1] != 1)) return false;
    const Packing packing = backend_of({}).packing(*node.op, NodeCall(node));
    if (packing.size == 0) return false;
    Access weight = node.in[1], bias = node.in[2];
    // Scaled weights could leave the range of float16.
    const bool may_fold = is_steady(bias) && weight.dtype != DType::Float16;
    const GraphNode* const norm = may_fold ? foldable(node.out[0]) : nullptr;
    // That of a depthwise convolution has the channels innermost.
    const Layout dense = {shape,
                          dense_strides(shape, groups > 1 ? Ints{0, 3, 2, 1} : Ints{3, 2, 1, 0})};
    if (norm) {
      weight = unrounded(weight), bias = unrounded(bias);
      fold(*norm, weight, bias);
    } else {
      bias = dense_bias(bias);
    }
    has_convolutions_ = true;
    GraphNode made = {node.op, node.attrs, {node.in[0], {}, bias}, {}, line_};
    if (groups > 1) {
      made.in[1] = prepared(copied(weight, DType::Float32, dense));
    } else {
      made.op = &packed_conv2d_op, made.attrs.set(kWithShape<Conv2d>.shape(shape));
      made.in[1] = packed(weight, node.in[1].dtype, packing);
      const bool is_given =
          !norm && graph_.buffers[weight.buffer].is_steady && weight.layout.is_contiguous();
      made.in.push_back(!packing.is_winograd ? Access()
                        : is_given           ? weight
                                             : prepared(copied(weight, node.in[1].dtype, dense)));
    }
    made.out = {norm ? norm->out[0] : node.out[0]};
    nodes_.push_back(std::move(made));
    return true;
  }

  Graph& graph_;
  const Neighbours near_;
  std::vector<bool> is_steady_;  // by buffer, of those that there were
  std::unordered_set<const GraphNode*> folded_;
  std::map<int, std::pair<int, int64_t>> moved_;  // results that are now a part of a buffer
  std::vector<GraphNode> nodes_;
  const std::string* line_ = nullptr;
  bool has_convolutions_ = false;  // so far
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
