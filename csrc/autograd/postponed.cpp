#include "autograd/postponed.h"

#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

constexpr struct BackwardPass : Schema {
  Field<int64_t> roots = integer("roots");
  Field<bool> retains = flag("retain_graph"), branches = flag("branches");
} kPass;

void infer_backward(Inference& c) {
  for (size_t i = 2 * c.attrs[kPass.roots]; i < c.in.size(); ++i) {
    c.result(c.in[i]->shape, c.in[i]->dtype, c.in[i]->device());
    if (c.attrs[kPass.branches]) c.result({}, DType::Bool, {});
  }
}

bool expand_backward(const Inputs& in, const Attrs& attrs, Tensors& results) {
  if (!strides_known()) return false;
  std::array<Tensors, 3> parts;
  for (size_t i = 0; i < in.size(); ++i)
    parts[std::min<size_t>(i / attrs[kPass.roots], 2)].push_back(in[i]);
  const bool create_graph = context().grad_enabled, branches = attrs[kPass.branches];
  Gradients grads =
      gradients(parts[0], parts[1], parts[2], {attrs[kPass.retains], create_graph, true});
  for (auto& [value, present] : grads) {
    if (!value || (create_graph && !requires_grad(value)))
      fail<ErrorKind::Trace>("backward: which gradients exist is not as the trace has assumed");
    results.push_back(std::move(value));
    if (branches) results.push_back(present ? present : full({}, true, DType::Bool));
  }
  return true;
}

// The gradient rules are never called: they only give the results a history in the trace.
Tensor no_gradient(Backward&, size_t) { return {}; }

// Takes the roots, a seed for each, and then the inputs.
const Op backward_op = {.name = "backward",
                        .tags = kManyGradients | kAnyDevices,
                        .schema = &kPass,
                        .infer = infer_backward,
                        .gradient = no_gradient,
                        .expand = expand_backward};

const Op ownership_op = {.name = "as_grad",
                         .infer = [](Inference& c) { c.result(c.in[1]->shape, c.in[1]->dtype); },
                         .gradient = no_gradient,
                         .expand =
                             [](const Inputs& in, const Attrs&, Tensors& results) {
                               if (strides_known()) results.push_back(owned_by(in[0], in[1]));
                               return strides_known();
                             }};

}  // namespace

Gradients postponed_gradients(const Tensors& roots, const Tensors& seeds, const Tensors& inputs,
                              bool retain_graph, bool branches) {
  context().recorder->postponing_backward(roots);
  Tensors arguments = roots;
  arguments.append(seeds);
  arguments.append(inputs);
  const Tensors results = apply(
      backward_op, arguments,
      named(kPass.roots(roots.size()), kPass.retains(retain_graph), kPass.branches(branches)));
  Gradients grads;
  for (size_t i = 0; i < results.size(); i += 1 + branches)
    grads.push_back({results[i], branches ? results[i + 1] : Tensor()});
  return grads;
}

Tensor postponed_ownership(const Tensor& leaf, const Tensor& grad) {
  return apply_one(ownership_op, {leaf, grad});
}

}  // namespace mg
