#include "program/explicit.h"

#include <charconv>

#include "autograd/custom.h"
#include "ops/apply.h"
#include "ops/host_call.h"
#include "ops/ops.h"

namespace mg {
namespace {

constexpr struct Differentiation : Schema {
  Field<int64_t> targets = integer("targets", 1, INT32_MAX);  // how many
} kGradients;

void infer_gradients(Inference& c) {
  const size_t targets = c.attrs[kGradients.targets];
  if (c.in.size() <= 2 * targets) c.fail("expected a seed for each target, and an input");
  for (size_t i = 0; i < c.in.size(); ++i) {
    if (i / targets == 1) continue;
    if (!c.in[i] || !is_floating(c.in[i]->dtype)) c.fail("expected floating-point tensors");
    if (i < targets) continue;
    c.result(c.in[i]->shape, c.in[i]->dtype);
    c.result({}, DType::Bool);
  }
}

extern Primitive gradients_op;

bool expand_gradients(const Inputs& in, const Attrs& attrs, Tensors& results) {
  if (!strides_known()) return false;
  declared_results(gradients_op, in, attrs);
  std::array<Tensors, 3> parts;
  for (size_t i = 0; i < in.size(); ++i) {
    parts[std::min<size_t>(i / attrs[kGradients.targets], 2)].push_back(in[i]);
  }
  const Gradients grads = gradients(
      parts[0], parts[1], parts[2],
      {.retain_graph = true, .create_graph = context().grad_enabled, .is_replayed = true});
  for (size_t i = 0; i < grads.size(); ++i) {
    const auto& [value, present] = grads[i];
    results.push_back(value ? clone_like(value, *parts[2][i]) : full_like(parts[2][i], 0));
    results.push_back(present ? present : full({}, bool(value), DType::Bool));
  }
  return true;
}

// Takes the targets, an optional seed for each, then the inputs; gives a gradient and a flag for
// each input. It builds a graph of its own if the tape is on.
Primitive gradients_op =
    Op{.name = "gradients",
       .tags = kManyGradients | kAnyDevices | kStored,
       .inputs = {"target", {"others", Input::kOptional | Input::kRepeats}},
       .schema = &kGradients,
       .infer = infer_gradients,
       // Never called: it only makes the results require a gradient while the program is built.
       .gradient = [](Backward&, size_t) { return Tensor(); },
       .expand = expand_gradients};

}  // namespace

bool ExplicitBuilder::owns(const Tensor& proxy) const {
  return proxy->recorder == id || std::ranges::any_of(ancestors_, [&](const auto& ancestor) {
           return proxy->recorder == ancestor.first && proxy->value < ancestor.second;
         });
}

Tensor ExplicitBuilder::lift(const Tensor& tensor) {
  if (tensor->recorder) return Builder::lift(tensor);
  if (context().grad_enabled && edge_of(tensor).node) {
    fail<ErrorKind::Trace>(
        "this ", tensor,
        " tensor has a history from outside the program, which "
        "no run can follow. Compute it inside program_guard, or detach() it first");
  }
  const Tensor proxy = Builder::lift(tensor);
  check_unchanged(program.values[proxy->value], tensor);
  proxy->wants_grad = requires_grad(tensor);
  return proxy;
}

void ExplicitBuilder::record(const Op& op, const Inputs& inputs, const Attrs& attrs,
                             const Tensors& outputs) {
  const auto is_target = [&](const Tensor& parameter) {
    const auto found = storages_.find(parameter->storage.get());
    return found != storages_.end() && found->second == inputs[0]->storage;
  };
  if (&op == &copy_op && std::ranges::any_of(new_parameters, is_target)) {
    fail<ErrorKind::Trace>(
        "this would change a new parameter at every run. To initialize it once, use nn.init, "
        "Module.apply() or load_state_dict(), or do it after the guard. If every run should change "
        "it, create it before the guard");
  }
  if (&op == &gradients_op) new_parameters.clear();
  Builder::record(op, inputs, attrs, outputs);
}

Tensor ExplicitBuilder::add_feed(const std::string& name, Dims shape, DType dtype) {
  check_unused(name);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (known_equal(shape[d], -1)) shape[d] = Dim::symbol(concat(name, ".shape[", d, "]"));
  }
  check_shape("data", shape);
  const Tensor feed = add_input(shape, dtype);
  set_name(feed, name);
  program.values[feed->value].is_feed = true;
  return feed;
}

Tensor ExplicitBuilder::find(const std::string& name) const {
  int value = -1;
  if (const auto found = named_.find(name); found != named_.end()) {
    value = found->second;
  } else if (name.starts_with('%')) {
    std::from_chars(name.data() + 1, name.data() + name.size(), value);
  }
  if (value < 0 || value >= program.values.size() || value_name(program, value) != name) return {};
  const auto input = std::ranges::lower_bound(program.inputs, value);
  if (input != program.inputs.end() && *input == value) {
    if (const Tensor& source = sources[input - program.inputs.begin()]) return source;
  }
  const Value& info = program.values[value];
  Tensor variable = Tensor::make(Layout{info.shape, {}}, info.dtype, Storage::borrow({}, nullptr));
  variable->recorder = id;
  variable->value = value;
  return variable;
}

std::string ExplicitBuilder::name_of(const Tensor& tensor) {
  const Scoped no_grad(context().grad_enabled, false);
  return value_name(program, lift(tensor)->value);
}

void ExplicitBuilder::check_unused(const std::string& name) const {
  if (find(name)) fail<ErrorKind::Value>("the program already has a variable named '", name, "'");
}

void ExplicitBuilder::set_name(const Tensor& tensor, const std::string& name) {
  check_unused(name);
  const int value = named_[name] = lift(tensor)->value;
  program.values[value].name = name;
}

// By value: whether a gradient could flow from the targets to it.
std::vector<bool> ExplicitBuilder::differentiable_sources(const Tensors& targets) {
  const std::vector<int> owners = memory_owners(program);
  std::vector<bool> reached(owners.size()), memory_reached(owners.size());
  const auto reach = [&](int value) {
    if (value < 0 || !is_floating(program.values[value].dtype)) return;
    reached[value] = memory_reached[owners[value]] = true;
  };
  for (const Tensor& target : targets) reach(target->value);
  for (auto at = program.code.rbegin(); at != program.code.rend(); ++at) {
    // contiguous() may give the tensor itself, which keeps its history even under no_grad().
    if (!at->op->gradient || (!at->grad_enabled && at->op->name != "contiguous")) continue;
    const bool flows = at->op->writes
                           ? memory_reached[owners[at->inputs[0]]]
                           : std::ranges::any_of(at->outputs, [&](int v) { return reached[v]; });
    if (flows) std::ranges::for_each(at->inputs, reach);
  }
  return reached;
}

Gradients ExplicitBuilder::differentiate(const Tensors& targets, const Tensors& seeds,
                                         const Tensors& inputs) {
  if (targets.empty()) fail<ErrorKind::Value>("gradients: expected at least one target");
  Tensors arguments;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!seeds[i] && !known_equal(targets[i]->numel(), 1)) {
      fail("backward: expected a loss of one element, got shape ", targets[i]->shape,
           "; reduce it with sum() or mean()");
    }
    arguments.push_back(lift(targets[i]));
  }
  const std::vector<bool> reached = differentiable_sources(arguments);
  for (int value : program.inputs) {
    if (reached[value]) differentiated_.insert(value);
  }
  arguments.append(seeds);
  std::vector<size_t> found;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor input = lift(inputs[i]);
    if (input->value >= reached.size() || !reached[input->value]) continue;
    if (program.values[input->value].is_feed && !requires_grad(input)) {
      program.code.insert(
          program.code.begin(),
          {&requires_grad_op, {input->value}, {}, named(kRequiresGrad.wanted(true))});
      input->wants_grad = true;
    }
    arguments.push_back(input);
    found.push_back(i);
  }
  Gradients grads(inputs.size());
  if (found.empty()) return grads;
  record_rules([](const Rule&) { return true; });
  const Tensors results = apply(gradients_op, arguments, named(kGradients.targets(targets.size())));
  for (size_t i = 0; i < found.size(); ++i) {
    Gradient& grad = grads[found[i]] = {results[2 * i], results[2 * i + 1]};
    const Tensor& input = inputs[found[i]];
    if (!input->recorder) hooks_.try_emplace(lift(input)->value, hooks_fingerprint(input));
    if (input->node || !input->hooks) continue;
    // Without control flow the gradient is there in every run, so the hooks may have effects.
    const bool branches = std::ranges::any_of(program.code, [](const Instruction& at) {
      return at.op->name == "cond" || at.op->name == "while_loop";
    });
    Gradient hooked = {grad.value, branches ? grad.present : Tensor()};
    run_hooks(hooks_of(input), hooked);
    grad.value = masked({hooked.value, grad.present});
  }
  return grads;
}

Tensors ExplicitBuilder::parameters_behind(const Tensor& target) {
  const std::vector<bool> reached = differentiable_sources({lift(target)});
  Tensors parameters;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (requires_grad(sources[i]) && reached[program.inputs[i]]) parameters.push_back(sources[i]);
  }
  return parameters;
}

// Eager mode would go backward through such a tensor into earlier runs.
void ExplicitBuilder::check_no_history_is_carried(const Program& part) const {
  if (std::ranges::count(part.code, &gradients_op, &Instruction::op) == 0) return;
  const std::vector<int> owners = memory_owners(part);
  std::vector<bool> carries(owners.size());
  for (const auto& [outside, proxy] : proxies_) {
    carries[proxy->value] = proxy->node && differentiated_.contains(proxy->value);
  }
  for (const Instruction& at : part.code) {
    if (at.op != &copy_op || !at.grad_enabled || !carries[owners[at.inputs[0]]]) continue;
    refuse_at(at.line,
              "this gives a history to a tensor that outlives the run, and the next run cannot "
              "go backward through it. Write a detach()ed value");
  }
}

Job ExplicitBuilder::prune(const Tensors& fetches, bool with_updates,
                           std::vector<bool>* kept) const {
  const std::vector<int> owners = memory_owners(program);
  std::vector<bool> needed(owners.size()), memory_needed(owners.size()), outside(owners.size());
  for (size_t i = 0; i < sources.size(); ++i) outside[program.inputs[i]] = bool(sources[i]);
  const auto need = [&](int value) {
    if (value >= 0) needed[value] = memory_needed[owners[value]] = true;
  };

  Program part{
      program.values, {}, {{.op = &emit_op, .inputs = {}, .attrs = named(kEmit.event(kFetches))}}};
  for (const Tensor& fetch : fetches) {
    if (!owns(fetch))
      fail<ErrorKind::Value>("the fetched ", fetch, " variable belongs to another program");
    check_false_view(fetch, false);
    part.code[0].inputs.push_back(fetch->value);
    need(fetch->value);
  }
  bool differentiated_later = false;
  for (size_t n = program.code.size(); n-- > 0;) {
    const Instruction& at = program.code[n];
    const bool counts = with_updates && !at.retired;
    const bool is_due = at.op == &host_call_op && at.attrs[kHostCall.is_due];
    bool keep = (counts && (at.op == &emit_op || is_due)) ||
                std::ranges::any_of(at.outputs, [&](int v) { return needed[v]; });
    for (size_t i = 0; i < at.inputs.size(); ++i) {
      if (!at.op->writes_input(i) && at.op != &requires_grad_op && at.op != &forget_op) continue;
      const int owner = owners[at.inputs[i]];
      keep |= outside[owner] ? counts : memory_needed[owner];
    }
    if (at.op == &hook_op) keep = differentiated_later && memory_needed[owners[at.inputs[0]]];
    if (!keep) continue;
    if (!at.refusal.empty()) fail<ErrorKind::Trace>(at.refusal);
    if (kept) (*kept)[n] = true;
    std::ranges::for_each(at.inputs, need);
    part.code.push_back(at);
    if (at.op != &gradients_op) continue;
    part.code.back().grad_enabled &= std::exchange(differentiated_later, true);
    // What a Function or a hook captured is read here, after any write to it.
    for (const Instruction& earlier : std::span(program.code).first(n)) {
      if (earlier.op != &function_op && earlier.op != &hook_op) continue;
      for (size_t i = earlier.attrs.payload_as<Rule>().operands(); i < earlier.inputs.size(); ++i)
        memory_needed[owners[earlier.inputs[i]]] = true;
    }
  }
  std::ranges::reverse(part.code);
  check_no_history_is_carried(part);

  // A feed is also needed for its sizes.
  const std::vector<Dim> symbols = symbols_of(part);
  const auto is_mentioned = [&](Dim size) {
    return std::ranges::any_of(symbols, [&](Dim symbol) { return known_equal(symbol, size); });
  };
  Job job;
  job.differentiates = differentiated_later;
  for (size_t i = 0; i < sources.size(); ++i) {
    const int value = program.inputs[i];
    if (!needed[value] && std::ranges::none_of(program.values[value].shape, is_mentioned)) continue;
    needed[value] = false;
    part.inputs.push_back(value);
    job.sources.push_back(sources[i]);
    if (differentiated_later && hooks_.contains(value))
      job.hooks.emplace_back(sources[i], hooks_.at(value));
  }
  for (const Instruction& at : part.code) {
    for (int value : at.outputs) needed[value] = false;
  }
  if (const auto missing = std::ranges::find(needed, true); missing != needed.end()) {
    fail<ErrorKind::Value>("the variable ", value_name(program, missing - needed.begin()),
                           " is part of an update, which a test program does not compute");
  }
  std::vector<bool> ticked(owners.size());
  for (const Instruction& at : part.code) {
    if (at.op == &random_tick_op) ticked[owners[at.inputs[0]]] = true;
  }
  for (int value : part.inputs) job.generators.push_back(ticked[value]);
  job.fixed = inputs_used_outside_updates(part);
  std::vector<bool> weights;
  for (const Tensor& source : job.sources) weights.push_back(bool(source));
  job.executable = std::make_shared<Executable>(std::move(part), false, std::move(weights));
  return job;
}

Job ExplicitBuilder::make_job(const Tensors& fetches) const { return prune(fetches, true); }

bool ExplicitBuilder::varies(const Tensor& variable) const {
  if (!owns(variable)) return false;
  const std::vector<int> owners = memory_owners(program);
  const std::vector<bool> written = written_inputs(program);
  std::vector<bool> varying(owners.size());
  for (size_t i = 0; i < sources.size(); ++i)
    varying[program.inputs[i]] = !sources[i] || written[i] || requires_grad(sources[i]);
  const auto is_varying = [&](int value) { return value >= 0 && varying[owners[value]]; };
  for (const Instruction& at : program.code) {
    if (std::ranges::none_of(at.inputs, is_varying)) continue;
    for (int value : at.outputs) varying[owners[value]] = true;
    if (at.op->writes) varying[owners[at.inputs[0]]] = true;
  }
  return is_varying(variable->value);
}

Tensor ExplicitBuilder::evaluate(const Tensor& variable) {
  std::vector<bool> kept(program.code.size());
  const Job job = prune({lift(variable)}, false, &kept);
  if (std::ranges::count(job.sources, Tensor())) {
    fail<ErrorKind::Trace>(
        "a parameter or buffer cannot be made from a feed, which has no value yet");
  }
  const Scoped paused(context().recorder, nullptr);
  std::vector<Event> events;
  const Device place = job.natural_place({});
  const Scoped placed(context().place, &place);
  Tensors inputs;
  for (size_t i = 0; i < job.sources.size(); ++i)
    inputs.push_back(job.generators[i] ? job.sources[i] : transfer(job.sources[i], place));
  job.executable->interpret(inputs, {}, events);
  for (size_t n = 0; n < kept.size(); ++n) program.code[n].retired |= kept[n];
  return alias(events.back().tensors[0]);
}

std::shared_ptr<ExplicitBuilder> ExplicitBuilder::clone(bool for_test) const {
  auto copy = std::make_shared<ExplicitBuilder>();
  copy->program = for_test ? test_program(program) : program;
  copy->sources = sources;
  copy->proxies_ = proxies_;
  copy->storages_ = storages_;
  copy->named_ = named_;
  copy->hooks_ = hooks_;
  copy->differentiated_ = differentiated_;
  if (!for_test) copy->false_views_ = false_views_;
  copy->ancestors_ = ancestors_;
  copy->ancestors_.emplace_back(id, program.values.size());
  return copy;
}

}  // namespace mg
