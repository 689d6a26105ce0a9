#include "autograd/custom.h"

#include "autograd/anomaly.h"
#include "core/recorder.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

uint64_t active_recorder() { return context().recorder ? context().recorder->id : 0; }

std::shared_ptr<const Rule> bound_rule(const Inputs& in, const Attrs& attrs) {
  const auto rule = std::static_pointer_cast<const Rule>(attrs.payload);
  if (!rule->bind) return rule;
  const auto bound = std::make_shared<Rule>(*rule);
  bound->code = rule->bind(in, attrs);
  bound->state = std::make_shared<Rule::State>();
  bound->state->removed = !bound->code;
  return bound;
}

// The user's code may change its gradient in place, and no other should change with it.
Tensor unshared(const Gradient& grad) {
  const Tensor& value = grad.value;
  if (grad.present) return masked(grad);
  return value.unique() && value->storage.unique() && value->is_dense() ? value : clone(value);
}

Tensor accepted(const Tensor& result) {
  const Tensor grad = lifted(result);
  if (grad->recorder && !context().recorder) fail_stray_proxy(grad);
  return !context().grad_enabled && requires_grad(grad) ? detach(grad) : grad;
}

// Calls the user's code. If only a run knows whether its gradient exists, eager mode might not call
// it at all. It then counts as a body of control flow, which can have no effects.
template <class Call>
Tensors call_code(const Rule& rule, const Tensor& present, const Call& call) {
  if (!present || !context().recorder || rule.kind == Rule::kRetain) return call();
  try {
    const Scoped inside(context().body, Recorder::unique_id());
    return call();
  } catch (const Error& error) {
    if (error.kind != ErrorKind::Trace) throw;
    fail<ErrorKind::Trace>(rule.name, " counts as a body, since its gradient comes through ",
                           "control flow: ", error.what());
  }
}

bool expand_function(const Inputs& in, const Attrs& attrs, Tensors& results) {
  const Rule& rule = attrs.payload_as<Rule>();
  for (size_t i = 0; i < rule.outputs; ++i) {
    const Tensor& result = results.emplace_back(alias(in[i]));
    result->silent = false;
    result->value = -1;
  }
  if (context().recorder) context().recorder->record(function_op, in, attrs, results);
  const auto arguments = in.begin() + rule.outputs;
  if (!context().grad_enabled || std::none_of(arguments, arguments + rule.arguments, requires_grad))
    return true;

  SmallVector<Edge, 3> edges;
  for (size_t i = 0; i < rule.operands(); ++i) {
    edges.push_back(i < rule.outputs ? Edge{.dtype = in[i]->dtype, .shape = in[i]->shape}
                                     : edge_of(in[i]));
  }
  // The node keeps the type and index of each output's device, for the zeros of a missing gradient.
  Attrs kept = {.payload = bound_rule(in, attrs)};
  for (const Tensor& result : results) {
    kept.ints.push_back(static_cast<int>(result->device().type));
    kept.ints.push_back(result->device().index);
  }
  const auto node = Ref<Node>::make(function_op, kept);
  node->edges = std::move(edges);
  node->output_count = static_cast<uint32_t>(rule.outputs);
  for (int i : rule.saved) {
    i < rule.outputs ? save(node, results[i], -1 - i) : save(node, in[i], i);
  }
  if (context().detects_anomalies) note_origin(*node, results);
  for (size_t i = 0; i < rule.outputs; ++i) set_history(results[i], node, i);
  return true;
}

Tensor function_gradient(Backward& b, size_t input) {
  const Rule& rule = b.attrs.payload_as<Rule>();
  if (input >= rule.outputs + rule.arguments) return {};
  const auto exists = [](const Gradient& grad) { return bool(grad.value); };
  const Gradient& first = *std::ranges::find_if(b.grads, exists);
  b.present = first.present;
  for (const Gradient& grad : b.grads) {
    if (&grad != &first && exists(grad)) b.present = either(b.present, grad.present);
  }
  const auto call = [&] {
    Tensors saved, grads;
    for (int i : rule.saved) saved.push_back(b.as_saved(i < rule.outputs ? -1 - i : i));
    for (size_t i = 0; i < rule.outputs; ++i) {
      const Edge& output = b.node->edges[i];
      const Device device = {static_cast<DeviceType>(b.attrs.ints[2 * i].value()),
                             static_cast<int8_t>(b.attrs.ints[2 * i + 1].value())};
      grads.push_back(b.grads[i].value    ? unshared(b.grads[i])
                      : rule.materializes ? full(output.shape, 0, output.dtype, device)
                                          : Tensor());
    }
    return rule.code(saved, grads);
  };
  if (b.shared.empty()) b.shared = call_code(rule, b.present, call);
  const Tensor& grad = b.shared[input - rule.outputs];
  if (grad && cannot_broadcast_to(b.shape(input), grad->shape)) {
    fail(rule.name, ".backward: returned a gradient of shape ", grad->shape,
         " for an argument of shape ", b.shape(input));
  }
  return grad ? accepted(grad) : grad;
}

void attach(const Tensor& tensor, const std::shared_ptr<const Rule>& rule) {
  const Edge edge = rule->kind == Rule::kMark ? edge_of(tensor) : exact_edge_of(tensor);
  if (!edge || (rule->kind == Rule::kRetain && edge.node && tensor->hooks)) return;
  auto& entries = made(edge.node ? edge.node->hooks : tensor->hooks).entries;
  std::erase_if(entries, [](const Hooks::Entry& entry) { return entry.rule->state->removed; });
  entries.push_back({rule, edge.index});
  if (rule->kind == Rule::kRetain && edge.node) made(tensor->hooks).entries = {entries.back()};
}

bool expand_hook(const Inputs& in, const Attrs& attrs, Tensors&) {
  if (context().recorder) context().recorder->record(hook_op, in, attrs, {});
  attach(in[0], bound_rule(in, attrs));
  return true;
}

}  // namespace

const Op function_op = {.name = "function",
                        .tags = kView | kManyGradients | kAnyDevices,
                        .schema = &kBoundSizes,
                        .gradient = function_gradient,
                        .expand = expand_function};
const Op hook_op = {
    .name = "register_hook", .tags = kAnyDevices, .schema = &kBoundSizes, .expand = expand_hook};

Rule::State::State() : id(Recorder::unique_id()), recorder(active_recorder()) {}

void Rule::State::remove() {
  const bool in_trace = context().recorder && devices_known();
  if (!removed && active_recorder() != recorder && (recorded || in_trace)) {
    fail<ErrorKind::Trace>(
        "a program cannot replay the removal of a hook that was registered elsewhere. Register and "
        "remove it on the same side of the compiled function or the program_guard");
  }
  removed = true;
}

size_t Rule::operands() const {
  const auto is_extra = [&](size_t position) { return position >= outputs; };
  return outputs + arguments + std::ranges::count_if(saved, is_extra);
}

Tensors apply_function(Rule rule, const Tensors& results, const Tensors& arguments,
                       const Tensors& saved) {
  // A result that is an argument, or a view of one, could not follow it through a later write.
  Tensors inputs;
  for (const Tensor& result : results) {
    const auto shares = [&](const Tensor& other) {
      return lifted(other)->storage == lifted(result)->storage;
    };
    const Scoped no_grad(context().grad_enabled, false);
    const bool shared =
        std::ranges::any_of(arguments, shares) || std::ranges::any_of(inputs, shares);
    inputs.push_back(shared ? clone(result) : result);
  }
  inputs.append(arguments);
  rule.outputs = results.size();
  rule.arguments = arguments.size();
  for (const Tensor& tensor : saved) {
    const size_t output = std::ranges::find(results, tensor) - results.begin();
    const bool is_result = output < results.size() && std::ranges::count(arguments, tensor) == 0;
    rule.saved.push_back(is_result ? output : inputs.size());
    if (!is_result) inputs.push_back(tensor);
  }
  return apply(function_op, inputs, {.payload = std::make_shared<Rule>(std::move(rule))});
}

void add_hook(const Tensor& tensor, Rule rule) {
  if (rule.kind == Rule::kMark)
    rule.bind = [code = rule.code](const Inputs&, const Attrs&) { return code; };
  const auto shared = std::make_shared<Rule>(std::move(rule));
  if (context().body && context().recorder && !edge_of(lifted(tensor)).node) {
    fail<ErrorKind::Trace>(
        "the body of cond() or while_loop() can register hooks only on tensors that it computes");
  }
  // An explicit program records the hooks of leaves where it takes their gradients.
  if (!devices_known() && !edge_of(tensor).node) return attach(tensor, shared);
  apply(hook_op, {tensor}, {.payload = shared});
}

std::vector<Hooks::Entry> hooks_of(const Ref<Hooks>& hooks, uint32_t output) {
  std::vector<Hooks::Entry> found;
  if (!hooks) return found;
  for (const Rule::Kind kind : {Rule::kHook, Rule::kRetain, Rule::kAccumulated, Rule::kMark}) {
    for (const auto& [rule, index] : hooks->entries) {
      if (rule->kind == kind && index == output && !rule->state->removed)
        found.push_back({rule, 0});
    }
  }
  return found;
}

std::vector<Hooks::Entry> hooks_of(const Tensor& tensor) {
  return tensor->node ? hooks_of(tensor->node->hooks, tensor->output_index)
                      : hooks_of(tensor->hooks);
}

bool retains_grad(const Tensor& tensor) {
  return std::ranges::any_of(hooks_of(tensor),
                             [](const auto& hook) { return hook.rule->kind == Rule::kRetain; });
}

uint64_t hooks_fingerprint(const Tensor& tensor) {
  uint64_t hash = 0;
  for (const auto& hook : hooks_of(tensor)) hash = hash * 0x9E3779B97F4A7C15 + hook.rule->state->id;
  return hash;
}

void run_hooks(const std::vector<Hooks::Entry>& hooks, Gradient& grad) {
  for (const Hooks::Entry& hook : hooks) {
    const Rule& rule = *hook.rule;
    if (!grad.value || rule.kind == Rule::kAccumulated) continue;
    if (rule.kind == Rule::kMark) {
      rule.code({}, {});
      continue;
    }
    // The hook may also change the shape of its argument, in place.
    const Dims shape = grad.value->shape;
    const DType dtype = grad.value->dtype;
    const Device device = lifted(grad.value)->device();
    const Tensors results = call_code(rule, grad.present, [&] {
      grad.value = unshared(grad);
      return rule.code({}, {grad.value});
    });
    if (results[0]) grad.value = accepted(results[0]);
    if (grad.value->dtype != dtype || known_different(grad.value->shape, shape)) {
      fail("backward: the hook ", rule.name, " turned a ", dtype, " ", shape, " gradient into ",
           grad.value);
    }
    if (!same_memory(grad.value->device(), device)) {
      fail("backward: the hook ", rule.name, " moved a gradient from ", device, " to ",
           grad.value->device());
    }
  }
}

std::string_view name_of(const Node& node) {
  return &node.op == &function_op ? node.attrs.payload_as<Rule>().name : node.op.name;
}

}  // namespace mg
