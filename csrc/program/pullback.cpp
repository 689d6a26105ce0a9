#include "program/pullback.h"

#include "core/context.h"
#include "ops/ops.h"

namespace mg {
namespace {

// The inputs are those of the forward operation, then a gradient and its `present` flag for each of
// its outputs. The results are a gradient and its flag for each needed input.
struct Forward : Payload {
  const Op* op;
  Attrs attrs;
  SmallVector<bool, 8> needed;

  std::string describe() const override { return std::string(op->name); }
};

void infer_pullback(Inference& c) {
  const Forward& forward = c.attrs.payload_as<Forward>();
  for (size_t i = 0; i < forward.needed.size(); ++i) {
    if (!forward.needed[i]) continue;
    c.result(c.in[i]->shape, c.in[i]->dtype, c.in[i]->device());
    c.result({}, DType::Bool, {});
  }
}

Tensors pull_back(const Inputs& in, const Forward& forward) {
  const bool create_graph = context().grad_enabled;
  const Scoped on_tape(context().grad_enabled, true);

  // Each input gets a history of its own, since one may have been computed from another.
  Tensors inputs, goals;
  for (size_t i = 0; i < forward.needed.size(); ++i) {
    const bool linked = create_graph && requires_grad(in[i]);
    inputs.push_back(!in[i] ? in[i] : linked ? expand(in[i], in[i]->shape) : alias(in[i]));
    if (!forward.needed[i]) continue;
    set_requires_grad(inputs[i], true);
    goals.push_back(inputs[i]);
  }
  const Tensors outputs = apply(*forward.op, inputs, forward.attrs);

  Tensors roots, seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor &seed = in[inputs.size() + 2 * i], &present = in[inputs.size() + 2 * i + 1];
    if (!seed || (present && !*present->data_as<bool>()) || !requires_grad(outputs[i])) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(seed);
  }
  const Gradients grads = gradients(roots, seeds, goals, {true, create_graph});
  const Scoped mode(context().grad_enabled, create_graph);
  Tensors results;
  for (size_t i = 0; i < goals.size(); ++i) {
    const Tensor& grad = grads[i].value;
    results.push_back(grad ? clone(grad, MemoryFormat::Contiguous) : full_like(goals[i], 0));
    results.push_back(full({}, bool(grad), DType::Bool));
  }
  return results;
}

// Eager mode may not meet the same error, since there an input may turn out to have no history.
bool expand_pullback(const Inputs& in, const Attrs& attrs, Tensors& results) {
  if (context().recorder) return false;
  try {
    results = pull_back(in, attrs.payload_as<Forward>());
  } catch (const Error& error) {
    if (error.kind != ErrorKind::Runtime) throw;
    fail<ErrorKind::Trace>(error.what(),
                           ". A program goes backward through all that any run might use");
  }
  return true;
}

}  // namespace

Primitive pullback_op =
    Op{.name = "pullback",
       .tags = kCanFail | kManyGradients | kAnyDevices,
       .inputs = {{"operands", Input::kOptional | Input::kRepeats}},
       .infer = infer_pullback,
       .gradient = gradient_by_running_again,
       .expand = expand_pullback,
       .kernels = {{[](const Call& call) {
                      run_on_tensors(call, [&](const Tensors& in, const Tensors&) {
                        return apply(pullback_op, in, call.attrs);
                      });
                    },
                    nullptr, kAllDTypes}}};

Tensor gradient_by_running_again(Backward& b, size_t input) {
  if (b.shared.empty()) {
    auto forward = std::make_shared<Forward>();
    forward->op = &b.node->op;
    forward->attrs = b.attrs;
    forward->needed = b.needed;
    Tensors inputs;
    for (size_t i = 0; i < b.needed.size(); ++i) inputs.push_back(b.input(i));
    for (const Gradient& grad : b.grads) inputs.append({{grad.value, grad.present}});
    b.shared = apply(pullback_op, inputs, {.payload = forward});
  }
  const size_t position = 2 * std::count(b.needed.begin(), b.needed.begin() + input, true);
  b.present = b.shared[position + 1];
  return std::move(b.shared[position]);
}

void run_on_tensors(const Call& call,
                    const std::function<Tensors(const Tensors&, const Tensors&)>& body) {
  const auto wrap = [](std::span<const Array> arrays) {
    Tensors tensors;
    for (const Array& a : arrays) {
      const Layout layout{to_dims(a.shape), Ints(a.strides)};
      tensors.push_back(a.defined ? Tensor::make(layout, a.dtype, Storage::borrow(a.device, a.data))
                                  : Tensor());
    }
    return tensors;
  };
  const Scoped no_grad(context().grad_enabled, false);
  const Tensors outputs = wrap(call.out), results = body(wrap(call.in), outputs);
  for (size_t i = 0; i < outputs.size(); ++i) copy_(outputs[i], results[i]);
}

}  // namespace mg
