#include "autograd/tape.h"

#include "autograd/anomaly.h"
#include "autograd/checkpoint.h"
#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

std::atomic<uint64_t> last_sequence = 0;

// After its base was written, a view is simply some elements of the new base. This may make a node,
// so it has to come before the node that uses the view takes its sequence number.
void refresh_view(const Tensor& view) {
  if (!view || !view->base) return;
  if (view->base->storage != view->storage) view->base = {};  // the base's .data was replaced
  if (!view->base || view->rebases == view->base->rebases) return;
  view->rebases = view->base->rebases;
  if (!requires_grad(view->base)) return set_history(view, {});
  auto node = Ref<Node>::make(as_strided_op, describe_view(*view, *view->base));
  node->edges.push_back(edge_of(view->base));
  set_history(view, std::move(node));
}

bool expand_forget(const Inputs& in, const Attrs& attrs, Tensors&) {
  if (context().recorder) context().recorder->record(forget_op, in, attrs, {});
  set_history(in[0], {});
  in[0]->base = {};
  in[0]->wants_grad = in[0]->foreign = false;
  return true;
}

}  // namespace

Primitive forget_op =
    Op{.name = "detach_", .tags = kStored, .inputs = {"input"}, .expand = expand_forget};

const Op spent_op = {.name = "a compiled step"};
const Op spend_op = {.name = "spend_history",
                     .expand = [](const Inputs& in, const Attrs&, Tensors&) {
                       spend_history(in[0]);
                       return true;
                     }};

uint64_t reserve_sequences(size_t count) {
  return last_sequence.fetch_add(count, std::memory_order_relaxed);
}

Node::Node(const Op& op, const Attrs& attrs, uint64_t sequence)
    : op(op), attrs(attrs), sequence(sequence) {}

// Unlinks with a loop, since a long chain would overflow the stack if each node freed the next.
Node::~Node() {
  SmallVector<Ref<Node>, 8> orphans;
  const auto adopt = [&](Node& node) {
    for (Edge& edge : node.edges) {
      if (edge.node) orphans.push_back(std::move(edge.node));
    }
  };
  adopt(*this);
  while (!orphans.empty()) {
    const Ref<Node> node = std::move(orphans.back());
    orphans.pop_back();
    if (node.unique()) adopt(*node);
  }
}

void save(const Ref<Node>& node, const Tensor& tensor, int slot) {
  if (!tensor) return;
  node->saved.push_back({alias(tensor), tensor->storage->version, slot});
  if (context().checkpoint && !context().recorder) context().checkpoint->note_saved(node);
}

void set_history(const Tensor& tensor, Ref<Node> node, size_t index) {
  // Other hooks stay with the value that they were registered on, but retain_grad() moves along.
  if (tensor->hooks && tensor->node) {
    const auto retain = tensor->hooks->entries[0].rule;
    std::erase_if(tensor->node->hooks->entries, [&](auto& entry) { return entry.rule == retain; });
    if (node) made(node->hooks).entries.push_back({retain, static_cast<uint32_t>(index)});
  }
  if (tensor->hooks && !(tensor->node && node)) tensor->hooks = {};
  tensor->node = std::move(node);
  tensor->output_index = static_cast<uint32_t>(index);
}

void detach_(const Tensor& tensor) {
  if (tensor->base) fail("detach_: a view cannot be detached in place; use detach()");
  const bool is_fixed = context().body && tensor->storage->body != context().body;
  const bool is_plain_leaf = !tensor->recorder && !tensor->node && !lifted(tensor)->node;
  if (is_fixed || is_plain_leaf) return requires_grad_(tensor, false);
  apply(forget_op, {tensor});
}

bool any_requires_grad(const Inputs& inputs) {
  return std::ranges::any_of(inputs, [](const Tensor& input) { return requires_grad(input); });
}

void set_requires_grad(const Tensor& tensor, bool wanted) {
  if (wanted && !is_floating(tensor->dtype)) {
    fail("requires_grad: only floating-point tensors can require a gradient, got ", tensor);
  }
  if (edge_of(tensor).node || tensor->foreign) {
    if (wanted) return;
    fail("requires_grad: this tensor is not a leaf; use detach() for one without a history");
  }
  if (tensor->wants_grad == wanted) return;
  tensor->wants_grad = wanted;
  tensor->base = {};
  ++tensor->rebases;
}

Edge edge_of(const Tensor& tensor) {
  if (!tensor) return {};
  refresh_view(tensor);
  return {tensor->node, !tensor->node && tensor->wants_grad ? tensor : Tensor(),
          tensor->output_index, tensor->dtype, tensor->shape};
}

void extend_tape(const Op& op, const Inputs& inputs, const Attrs& attrs, const Tensors& outputs) {
  const bool many = op.is(kManyGradients);
  if (!many && !is_floating(outputs[0]->dtype)) return;
  for (const Tensor& input : inputs) refresh_view(input);
  auto node = Ref<Node>::make(op, attrs);
  uint32_t reads = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (node->edges.emplace_back(edge_of(inputs[i])) && i < op.reads.size()) reads |= op.reads[i];
  }
  for (int i = 0; i < inputs.size(); ++i) {
    if (many || (i < 8 && reads & (kIn0 << i))) save(node, inputs[i], i);
  }
  for (int i = 0; i < outputs.size() && i < 8; ++i) {
    if (reads & (kOut0 << i)) save(node, outputs[i], -1 - i);
  }
  if (context().detects_anomalies) note_origin(*node, outputs);
  if (!many) return set_history(outputs[0], std::move(node));
  node->output_count = static_cast<uint32_t>(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (is_floating(outputs[i]->dtype)) set_history(outputs[i], node, i);
  }
}

void check_differentiable_write(const Tensor& target) {
  refresh_view(target);
  const Tensor& root = target->base ? target->base : target;
  if (root->wants_grad && !root->node && !root->foreign) {
    fail(
        "a leaf that requires a gradient, or a view of one, cannot be changed in place; do it "
        "under no_grad()");
  }
  if (root->untracked) {
    fail(
        "a view that was made under no_grad() cannot be changed in place with gradients enabled; "
        "make the view and the change in the same mode");
  }
}

void rebase(const Op& copy, const Tensor& target, const Tensor& source, const Attrs& attrs) {
  refresh_view(source);
  const Tensor& root = target->base ? target->base : target;
  if (context().checkpoint) context().checkpoint->note_rebase(root);
  auto node = target->base ? Ref<Node>::make(copy_into_view_op, describe_view(*target, *root))
                           : Ref<Node>::make(copy, attrs);
  node->edges.push_back(edge_of(root));
  node->edges.push_back(edge_of(source));
  if (context().detects_anomalies) note_origin(*node, {root});
  set_history(root, std::move(node));
  ++root->rebases;
}

std::vector<Node*> nodes_behind(std::span<const Edge> roots) {
  std::vector<Node*> nodes;
  std::unordered_set<Node*> seen;
  const auto visit = [&](std::span<const Edge> edges) {
    for (const Edge& edge : edges) {
      if (edge.node && seen.insert(edge.node.get()).second) nodes.push_back(edge.node.get());
    }
  };
  visit(roots);
  for (size_t i = 0; i < nodes.size(); ++i) visit(nodes[i]->edges);
  std::ranges::sort(nodes, {}, &Node::sequence);
  return nodes;
}

std::unordered_set<const Node*> spent_nodes(std::span<const Edge> roots) {
  std::unordered_set<const Node*> spent;
  const auto is_spent = [&](const Edge& edge) { return spent.contains(edge.node.get()); };
  for (const Node* node : nodes_behind(roots)) {
    if (node->freed || std::ranges::any_of(node->saved, &Node::Saved::is_stale) ||
        std::ranges::any_of(node->edges, is_spent)) {
      spent.insert(node);
    }
  }
  return spent;
}

void spend_history(const Tensor& tensor) {
  set_history(tensor, Ref<Node>::make(spent_op, Attrs()));
  tensor->node->freed = true;
  tensor->base = {};
}

}  // namespace mg
