#include "autograd/anomaly.h"

#include "autograd/custom.h"
#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

bool has_nan(const Tensor& tensor) {
  if (context().recorder || !is_floating(tensor->dtype)) return false;
  const Scoped no_grad(context().grad_enabled, false);
  return value_of<int64_t>(sum(binary(ne_op, tensor, tensor))) > 0;
}

bool gave_nan(const Node* node) { return node && node->hooks && node->hooks->gave_nan; }

std::string describe(const Node& node) {
  const bool noted = node.hooks && !node.hooks->line.empty();
  return concat(name_of(node), " at ", noted ? node.hooks->line : "a line before detect_anomaly()");
}

// Follows the NaN among a node's inputs back to where it came from. Null if they had none.
const Node* first_nan_behind(const Node& node) {
  const Node* first = nullptr;
  for (const Node* at = &node;;) {
    const Node* earlier = nullptr;
    for (const Edge& edge : at->edges) {
      if (gave_nan(edge.node.get()) && (!earlier || edge.node->sequence < earlier->sequence))
        earlier = edge.node.get();
    }
    if (!earlier) return first;
    at = first = earlier;
  }
}

[[noreturn]] void blame_forward(const Node& node) {
  const Node* const first = first_nan_behind(node);
  fail("detect_anomaly: the forward pass first returned nan values in ",
       describe(first ? *first : node));
}

}  // namespace

void note_origin(Node& node, const Tensors& outputs) {
  if (context().recorder) return;
  Hooks& notes = made(node.hooks);
  notes.line = context().line ? *context().line : user_line();
  notes.gave_nan = std::ranges::any_of(outputs, has_nan);
}

void check_root(const Tensor& root) {
  if (gave_nan(root->node.get()) && has_nan(root)) blame_forward(*root->node);
}

void check_gradient(const Node& node, const Tensor& grad) {
  if (!has_nan(grad)) return;
  if (gave_nan(&node) || first_nan_behind(node)) blame_forward(node);
  fail("detect_anomaly: the backward pass first returned nan values in the gradient of ",
       describe(node));
}

}  // namespace mg
