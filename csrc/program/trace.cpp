#include "program/trace.h"

#include <cstring>

#include "autograd/custom.h"
#include "ops/ops.h"
#include "program/history.h"

namespace mg {
namespace {

bool same_contents(const Tensor& a, const Tensor& b) {
  if (a->dtype != b->dtype || !a->matches(*b)) return false;
  const Tensor x = contiguous(transfer(alias(a), {})), y = contiguous(transfer(alias(b), {}));
  const size_t bytes = byte_size(x->shape, x->dtype);
  return bytes == 0 || std::memcmp(x->data(), y->data(), bytes) == 0;
}

std::string describe(const Program& program, const Instruction& instruction) {
  std::string text = describe_call(*instruction.op, to_text(instruction.inputs), instruction.attrs);
  for (int value : instruction.outputs) text += concat(" -> ", program.values[value].dtype);
  return text + (instruction.grad_enabled ? "" : " without a gradient");
}

}  // namespace

// A tensor that is reached in two ways has two inputs but one proxy. The signature then insists
// that later calls have the same tensor in both places.
Tensor Trace::add(const Tensor& outside, Origin origin, const Dims* free_shape) {
  if (outside->recorder) fail_stray_proxy(outside);
  const Tensor proxy = capture(outside, free_shape);
  input_of_.try_emplace(proxy->value, origins_.size());
  origins_.push_back(origin);
  return proxy;
}

void Trace::free(const Tensor& outside, const Ints& symbols) {
  if (has_strides || symbols.size() != outside->rank() || !captured_.insert(outside.get()).second)
    return;
  Dims shape = outside->shape;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (symbols[d] < 0) continue;
    const Dim symbol = Dim::symbol(concat("n", symbols[d]));
    if (symbol.bind(free_sizes.example).is_free())
      free_sizes.example.emplace_back(symbol, shape[d]);
    shape[d] = symbol;
  }
  free_sizes.stand_ins.emplace_back(outside, add(outside, {}, &shape));
}

void Trace::declare(const Tensors& arguments, const Tensors& fixed, const Tensors& weights) {
  for (const Tensor& tensor : fixed) lift(tensor);
  std::unordered_map<const TensorImpl*, int> positions;
  for (const Tensor& tensor : arguments) {
    lift(tensor);
    positions[tensor.get()] = argument_count_++;
  }
  std::unordered_set<const TensorImpl*> steady;
  for (const Tensor& tensor : weights) steady.insert(tensor.get());
  for (size_t i = 0; i < origins_.size(); ++i) {
    weights_.push_back(steady.contains(sources[i].get()));
    const auto found = positions.find(sources[i].get());
    if (found != positions.end() && origins_[i].grad_of < 0) origins_[i].argument = found->second;
  }
}

Tensor Trace::lift(const Tensor& tensor) {
  if (!tensor->recorder && captured_.insert(tensor.get()).second) return add(tensor, {});
  return Builder::lift(tensor);
}

void Trace::record(const Op& op, const Inputs& inputs, const Attrs& attrs, const Tensors& outputs) {
  Builder::record(op, inputs, attrs, outputs);
  if (!has_strides) check_unknown_sharing(op, inputs, outputs);
  if (&op == &requires_grad_op && input_of_.contains(inputs[0]->value)) {
    emit(attrs[kRequiresGrad.wanted] ? kSetRequiresGrad : kClearRequiresGrad, {inputs[0]});
  }
  if (&op == &forget_op && input_of_.contains(inputs[0]->value)) {
    changes_histories_ |= requires_grad(sources[input_of_.at(inputs[0]->value)]);
    if (inputs[0]->wants_grad) emit(kClearRequiresGrad, {inputs[0]});
  }
  if (&op != &emit_op) return;
  Event& event = emitted_.emplace_back(Event{attrs[kEmit.event], {}});
  for (const Tensor& input : inputs) event.tensors.push_back(input);
}

// Each replay gets the values right, but the trace has to foresee what requires a gradient.
void Trace::check_unknown_sharing(const Op& op, const Inputs& inputs, const Tensors& outputs) {
  if (op.name == "reshape" || op.name == "contiguous")
    maybe_copied_.insert(inputs[0]->storage.get());
  if (op.name == "contiguous" || op.name == "checked" || op.name == "arranged_like")
    maybe_same_.insert(outputs[0]->value);
  const bool gains_history = &op == &copy_op && context().grad_enabled &&
                             !requires_grad(inputs[0]) && requires_grad(inputs[1]);
  const bool changes_flag = &op == &requires_grad_op || &op == &forget_op;
  if ((gains_history && maybe_copied_.contains(inputs[0]->storage.get())) ||
      (changes_flag && maybe_same_.contains(inputs[0]->value))) {
    fail<ErrorKind::Trace>("whether this changes another tensor too depends on the strides");
  }
}

void Trace::reading_grad(const Tensor& proxy) {
  const auto found = input_of_.find(proxy->value);
  if (found == input_of_.end() || !grad_settled_.insert(found->second).second) return;
  const int input = found->second;
  if (const Tensor grad = sources[input]->grad.value) {
    proxy->grad.value = add(grad, {.grad_of = input}, &proxy->shape);
  } else {
    without_grad_.push_back(input);
  }
}

void Trace::assigned_grad(const Tensor& proxy) {
  if (const auto found = input_of_.find(proxy->value); found != input_of_.end()) {
    grad_settled_.insert(found->second);
  }
  emit(kSetGrad, {proxy, proxy->grad.value, proxy->grad.present});
}

void Trace::reading_hooks(const Tensor& proxy) {
  const auto found = input_of_.find(proxy->value);
  if (found == input_of_.end()) return;
  const Tensor& outside = sources[found->second];
  if (!hooks_.try_emplace(found->second, hooks_fingerprint(outside)).second) return;
  const std::vector<Hooks::Entry> earlier = hooks_of(outside);
  if (earlier.empty() || proxy->node) return;  // a leaf that gains a history loses its hooks
  auto& entries = made(proxy->hooks).entries;
  entries.insert(entries.begin(), earlier.begin(), earlier.end());
}

// An assignment of .grad matters only if it is the last, or if a failure could make it the last.
void Trace::drop_overwritten_grads() {
  std::unordered_set<int> assigned_later;
  std::vector<Instruction> kept;
  size_t event = emitted_.size();
  for (auto at = program.code.rbegin(); at != program.code.rend(); ++at) {
    if (at->op->is(kCanFail)) assigned_later.clear();
    if (at->op == &emit_op && emitted_[--event].id == kSetGrad &&
        !assigned_later.insert(at->inputs[0]).second) {
      emitted_[event].tensors.clear();
    } else {
      kept.push_back(std::move(*at));
    }
  }
  program.code.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

// The histories that outlive the call. A replay does not free what backward() has freed in the
// trace, so an instruction says which results are spent.
std::vector<Edge> Trace::find_live_history() {
  std::vector<Edge> live;
  std::unordered_map<const Storage*, int> users;
  for (const auto& [outside, proxy] : proxies_) ++users[proxy->storage.get()];
  for (const auto& [outside, proxy] : proxies_) {
    if (!proxy->node) continue;
    changes_histories_ = true;
    live.push_back(edge_of(proxy));
    if (users[proxy->storage.get()] == 1) continue;
    fail<ErrorKind::Trace>(
        "an in-place change gives a ", proxy,
        " tensor a history, while a view of "
        "it also comes from outside. Make the view inside the compiled function");
  }
  std::vector<Edge> roots;
  for (const Event& event : emitted_) {
    for (const Tensor& tensor : event.tensors) roots.push_back(edge_of(tensor));
  }
  const std::unordered_set<const Node*> spent = spent_nodes(roots);
  for (const Event& event : emitted_) {
    for (size_t i = event.id < 0; i < event.tensors.size(); ++i) {
      const Tensor& tensor = event.tensors[i];
      if (!requires_grad(tensor) || input_of_.contains(tensor->value)) continue;
      if (event.id < 0 || !spent.contains(tensor->node.get())) {
        live.push_back(edge_of(tensor));
      } else if (has_strides) {
        program.code.push_back({.op = &spend_op, .inputs = {tensor->value}});
      }
    }
  }
  return live;
}

// A .grad that every run replaces unread, before anything can fail, is freed before the run. The
// new one then gets its memory, which is still in the cache.
void Trace::find_cleared_grads() {
  std::unordered_set<int> read;
  for (const Origin& origin : origins_) read.insert(origin.grad_of);
  for (const Instruction& instruction : program.code) {
    if (instruction.op->is(kCanFail)) return;
    if (instruction.op != &emit_op || instruction.attrs[kEmit.event] != kSetGrad) continue;
    const auto found = input_of_.find(instruction.inputs[0]);
    if (found != input_of_.end() && !read.contains(found->second))
      cleared_.push_back(found->second);
  }
}

// Later code could show such a copy by a write, if it can reach the source too.
void Trace::check_emitted_false_views() const {
  std::unordered_map<const Storage*, std::unordered_set<const Storage*>> reached_through;
  for (const auto& [outside, memory] : storages_)
    reached_through[memory.get()].insert(memory.get());
  for (const Event& event : emitted_) {
    for (const Tensor& tensor : event.tensors) {
      if (!tensor) continue;
      const auto copy = false_views_.copies.find(tensor->storage.get());
      const Ref<Storage>& memory =
          copy == false_views_.copies.end() ? tensor->storage : copy->second.source;
      auto& ways = reached_through[memory.get()];
      ways.insert(tensor->storage.get());
      if (ways.size() == 1) continue;
      fail<ErrorKind::Trace>(
          "it returns or keeps x[i] with a 0-d tensor i, which is a view in eager mode but a copy "
          "in "
          "a program. Take x[i].clone()");
    }
  }
}

void Trace::settle() {
  drop_overwritten_grads();
  check_emitted_false_views();
  std::vector<Edge> live = find_live_history();
  // A hook that stays on a tensor from outside outlives the call too.
  for (const auto& [outside, proxy] : proxies_) {
    const auto is_new = [&](const Hooks::Entry& hook) { return hook.rule->state->recorder == id; };
    if (std::ranges::none_of(hooks_of(proxy), is_new)) continue;
    live.push_back(edge_of(proxy));
    changes_histories_ = true;
  }
  is_live_ = changes_histories_ || !live.empty();
  record_rules_behind(std::move(live), true);
}

void Trace::postponing_backward(const Tensors& roots) {
  std::vector<Edge> edges;
  for (const Tensor& root : roots) edges.push_back(edge_of(root));
  record_rules_behind(std::move(edges), false);
  has_postponed_ = true;
}

// Until the last time, a rule that these edges do not lead to may yet be needed by another pass.
void Trace::record_rules_behind(std::vector<Edge> edges, bool is_last) {
  std::unordered_set<const Payload*> reachable;
  const auto reach = [&](const Ref<Hooks>& hooks) {
    if (!hooks) return;
    for (const Hooks::Entry& hook : hooks->entries) reachable.insert(hook.rule.get());
  };
  for (const Node* node : nodes_behind(edges)) {
    reachable.insert(node->attrs.payload.get());
    reach(node->hooks);
    edges.insert(edges.end(), node->edges.begin(), node->edges.end());
  }
  for (const Edge& edge : edges) {
    if (edge.leaf && is_last) reach(edge.leaf->hooks);
  }
  // What its code reads may have changed since the earlier pass.
  const auto is_recorded = [](const Payload* payload) {
    const auto* rule = dynamic_cast<const Rule*>(payload);
    return rule && !rule->bind && rule->state->recorded;
  };
  if (has_postponed_ && std::ranges::any_of(reachable, is_recorded))
    fail<ErrorKind::Trace>("two backward passes need one hook or Function");
  record_rules([&](const Rule& rule) { return reachable.contains(&rule); }, 1, is_last);
  if (doubt_) throw *doubt_;
}

void Trace::doubt_rule(const std::string& line, const std::string& reason) {
  if (!doubt_) doubt_.emplace(ErrorKind::Trace, reason).recorded_at = line;
}

void Trace::finish(std::optional<size_t> undone_from) {
  size_t failing = 0, sized = 0;  // the ends of the instructions that may fail
  const auto is_free = [&](int value) {
    return value >= 0 && any_free(program.values[value].shape);
  };
  for (size_t n = 0; n < program.code.size(); ++n) {
    const Instruction& at = program.code[n];
    if (at.op->is(kCanFail)) failing = n + 1;
    if (at.op == &emit_op || has_strides) continue;
    if (at.op->is(kCanFail | kManyGradients) || at.attrs.any_free() ||
        std::ranges::any_of(at.inputs, is_free))
      sized = n + 1;
  }
  if (undone_from && failing > *undone_from) undo_ = Undo::up_to(program, failing);
  undo_of_interpreter_ = has_strides ? undo_ : Undo::up_to(program, sized);
  find_cleared_grads();
  guarded_ = inputs_used_outside_updates(program);
  for (size_t i = 0; i < sources.size(); ++i)
    guarded_[i] = guarded_[i] || requires_grad(sources[i]) ||
                  any_free(program.values[program.inputs[i]].shape);
  executable_ = std::make_shared<Executable>(std::move(program), true, weights_);
  expected_ = executable_->signature(sources, {}, &guarded_, has_strides).key;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (origins_[i].argument >= 0 || origins_[i].grad_of >= 0) sources[i] = {};
  }
  for (const auto& [outside, proxy] : proxies_) {
    proxy->grad = {};
    if (!proxy->node) proxy->hooks = {};
  }
  proxies_.clear();
  storages_.clear();
  emitted_.clear();
  free_sizes.stand_ins.clear();
}

bool Trace::changes_tensors() const {
  for (size_t i = 0; i < sources.size(); ++i) {
    if (executable_->written[i] && sources[i] != default_random_state()) return true;
  }
  return std::ranges::any_of(recorded().code, [](const Instruction& instruction) {
    return instruction.op == &emit_op && instruction.attrs[kEmit.event] < 0;
  });
}

// A free size is never zero, since functions take special paths for empty tensors.
bool Trace::bind_sizes(Bound& call) const {
  const Program& code = executable_->program;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Dims &traced = code.values[code.inputs[i]].shape, &given = call.inputs[i]->shape;
    if (!guarded_[i]) continue;
    if (traced.size() != given.size() || any_free(given)) return false;
    for (size_t d = 0; d < given.size(); ++d) {
      const auto is_this = [&](const auto& bound) { return known_equal(bound.first, traced[d]); };
      if (traced[d].is_free() && std::ranges::none_of(call.sizes, is_this)) {
        if (given[d] == 0) return false;
        call.sizes.emplace_back(traced[d], given[d]);
      } else if (!known_equal(traced[d].bind(call.sizes), given[d])) {
        return false;
      }
    }
  }
  return free_sizes.allows(latest_ = call.sizes);
}

bool Trace::bind(std::span<Tensor> arguments, Bound& call) const {
  if (arguments.size() != argument_count_ || context().grad_enabled != grad_enabled_) return false;
  if (default_float() != default_float_ || autocast_state() != autocast_) return false;
  if (context().inference != inference_ || current_gpu != gpu_) return false;
  call.inputs.reserve(origins_.size());
  for (size_t i = 0; i < origins_.size(); ++i) {
    const auto [argument, grad_of] = origins_[i];
    call.inputs.push_back(argument >= 0  ? std::move(arguments[argument])
                          : grad_of >= 0 ? call.inputs[grad_of]->grad.value
                                         : sources[i]);
    if (!call.inputs[i]) return false;
  }
  for (int input : without_grad_) {
    if (call.inputs[input]->grad.value) return false;
  }
  for (const auto& [input, fingerprint] : hooks_) {
    if (hooks_fingerprint(call.inputs[input]) != fingerprint) return false;
  }
  if (!has_strides && !bind_sizes(call)) return false;
  call.signature = executable_->signature(call.inputs, {});
  if (call.signature.key == accepted_ && !accepted_.words.empty()) return true;
  if (executable_->signature(call.inputs, {}, &guarded_, has_strides).key != expected_)
    return false;
  accepted_ = call.signature.key;
  return true;
}

Trace::Outcome Trace::run(const Bound& call, std::vector<Event>& events, PlanRunner runner,
                          int patience) const {
  Planned planned;
  try {
    if (!changes_histories_) {
      const bool waits = !has_strides && undo_of_interpreter_;
      planned = executable_->plan(call.inputs, call.sizes, call.signature, waits ? patience : 0);
    }
  } catch (const Error& error) {
    if (has_strides && error.kind != ErrorKind::Trace) throw;
    return error.kind == ErrorKind::Trace ? kUnfit : kUndone;
  }
  const std::optional<Undo>& undo = planned.plan ? undo_ : undo_of_interpreter_;
  std::optional<Undo::Snapshot> before;
  if (undo) before.emplace(*undo, call.inputs, !planned.plan);
  try {
    for (int input : cleared_) call.inputs[input]->grad = {};
    planned.plan ? runner(*planned.plan, call.inputs, events)
                 : executable_->interpret(call.inputs, call.sizes, events);
  } catch (const Error& error) {
    if (!before) {
      apply_events(events);
      throw;
    }
    events.clear();
    before->restore();
    return error.kind == ErrorKind::Trace ? kUnfit : kUndone;
  } catch (...) {
    apply_events(events);
    throw;
  }
  if (patience > 0) executable_->watch_weights(call.inputs);
  if (planned.history) planned.history->attach(call.inputs, events);
  apply_events(events);
  return kDone;
}

void Trace::apply_events(std::vector<Event>& events) const {
  for (const auto& [id, tensors] : events) {
    if (id == kSetGrad) {
      const bool present = !tensors[2] || *tensors[2]->data_as<bool>();
      tensors[0]->grad = {present ? tensors[1] : Tensor()};
    } else if (id < 0 && !tensors[0]->node) {  // an interpreted call may have given it a history
      set_requires_grad(tensors[0], id == kSetRequiresGrad);
    }
  }
  std::erase_if(events, [](const Event& event) { return event.id < 0; });
}

std::optional<std::string> Trace::difference(const Trace& other) const {
  const Program &before = executable_->program, &now = other.executable_->program;
  for (size_t n = 0; n < std::min(before.code.size(), now.code.size()); ++n) {
    const std::string was = describe(before, before.code[n]), is = describe(now, now.code[n]);
    if (was != is) return concat(now.code[n].line, " gives ", is, ", but gave ", was);
  }
  if (before.code.size() != now.code.size() || before.inputs != now.inputs) {
    return "it has other inputs, or another number of operations";
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    const Tensor &a = sources[i], &b = other.sources[i];
    if (a == b || (a && b && !executable_->written[i] && same_contents(a, b))) continue;
    const auto user = std::ranges::find_if(now.code, [&](const Instruction& instruction) {
      return std::ranges::count(instruction.inputs, now.inputs[i]) > 0;
    });
    return concat(user == now.code.end() ? "it" : user->line, " uses another ", b, " tensor");
  }
  return {};
}

}  // namespace mg
