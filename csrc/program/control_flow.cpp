#include "program/control_flow.h"

#include <chrono>

#include "ops/apply.h"
#include "ops/ops.h"
#include "program/builder.h"
#include "program/executable.h"
#include "program/pullback.h"

namespace mg {
namespace {

// The payload of both operations. Their inputs are a random key, the predicate or the loop
// variables, and what each body captured. A body's inputs are a random state, the loop variables,
// and its captures.
struct Control : Payload {
  std::array<std::shared_ptr<const Executable>, 2> bodies;
  size_t loop_vars = 0;
  std::vector<Dim> symbols;
  std::vector<Value> results;

  std::string describe() const override {
    return concat("\n", bodies[0]->program, "\n---\n", bodies[1]->program);
  }
  Bindings bindings(const Attrs& attrs) const {
    Bindings pairs;
    for (size_t i = 0; i < symbols.size(); ++i)
      pairs.emplace_back(symbols[i], attrs[kBoundSizes.sizes][i]);
    return pairs;
  }
};

extern Primitive cond_op, while_op;

Tensors copies(const Tensors& tensors) {
  Tensors fresh;
  for (const Tensor& tensor : tensors) fresh.push_back(clone(tensor, MemoryFormat::Contiguous));
  return fresh;
}

Tensors call_user(const Body& body, const Tensor& random_state, const Tensors& loop_vars) {
  const Scoped inside(context().body, Recorder::unique_id());
  const Scoped generator(context().random_state, &random_state);
  return body(copies(loop_vars));
}

void check_predicate(std::string_view op, const Tensors& predicate) {
  if (predicate.size() != 1 || known_different(predicate[0]->numel(), 1)) {
    fail(op, ": expected a condition of one element, got ", predicate);
  }
}

bool holds(std::string_view op, const Tensors& predicate) {
  check_predicate(op, predicate);
  if (predicate[0]->recorder) fail_stray_proxy(predicate[0]);
  return value_of<bool>(cast(predicate[0], DType::Bool));
}

void check_alike(const Op& op, const Tensors& a, const Tensors& b) {
  const auto alike = [](const Tensor& x, const Tensor& y) {
    return x->dtype == y->dtype && (!devices_known() || same_memory(x->device(), y->device())) &&
           !known_different(x->shape, y->shape);
  };
  const auto [x, y] = std::ranges::mismatch(a, b, alike);
  if (x == a.end() && y == b.end()) return;
  const bool apart = x != a.end() && y != b.end() && devices_known() &&
                     !same_memory((*x)->device(), (*y)->device());
  fail(&op == &cond_op
           ? "cond: both branches must give the same shapes and dtypes, on the same devices, got "
           : "while_loop: the loop variables must keep their shapes and dtypes, and their devices, "
             "got ",
       a, " and ", b,
       apart ? concat("; item ", x - a.begin(), " is on ", (*x)->device(), " and ", (*y)->device())
             : "");
}

// The meaning of both operations on real tensors. call(i, state, loop_vars) runs body i.
template <class CallBody>
Tensors evaluate(const Op& op, const Tensor& key, Tensors values, const CallBody& call) {
  const Tensor state = random_fork(key);
  if (&op == &cond_op) return call(holds(op.name, values) ? 0 : 1, state, Tensors());
  // A check takes the GIL, so it is made only as often as Ctrl-C needs to feel prompt.
  constexpr std::chrono::milliseconds kBetweenChecks{50};
  auto checked = std::chrono::steady_clock::now();
  while (holds(op.name, call(0, state, values))) {
    Tensors next = call(1, state, values);
    check_alike(op, values, next);
    values = std::move(next);
    if (const auto now = std::chrono::steady_clock::now(); now - checked > kBetweenChecks) {
      check_interrupt();
      checked = now;
    }
  }
  return values;
}

// The same for recorded bodies, which run as plans or join the tape.
Tensors evaluate_recorded(const Op& op, const Inputs& in, const Attrs& attrs, bool planned) {
  const Control& control = attrs.payload_as<Control>();
  const Bindings bindings = control.bindings(attrs);
  const size_t first_capture = 1 + (&op == &cond_op ? 1 : control.loop_vars);
  Tensors values;
  for (size_t i = 1; i < first_capture; ++i) values.push_back(in[i]);
  return evaluate(op, in[0], values, [&](int which, const Tensor& state, const Tensors& loop_vars) {
    const Executable& body = *control.bodies[which];
    Tensors inputs = {state};
    inputs.append(loop_vars);
    const size_t captures = body.program.inputs.size() - inputs.size();
    const size_t first = which == 0 ? first_capture : in.size() - captures;
    for (size_t i = 0; i < captures; ++i) inputs.push_back(in[first + i]);
    std::vector<Event> events;
    if (planned) {
      body.plan(inputs, bindings, body.signature(inputs, bindings)).plan->run(inputs, events);
    } else {
      body.interpret(inputs, bindings, events);
    }
    return std::move(events.back().tensors);
  });
}

void infer_control(Inference& c) {
  const Control& control = c.attrs.payload_as<Control>();
  const Bindings bindings = control.bindings(c.attrs);
  for (const Value& result : control.results) {
    const Device device = context().place ? *context().place : result.device;
    for (Dim& size : c.result(result.shape, result.dtype, device).shape) size = size.bind(bindings);
  }
}

template <Primitive& op>
Op control_op(std::string_view name) {
  return Op{.name = name,
            .tags = kCanFail | kManyGradients | kAnyDevices | kStored | kHasPayload,
            .inputs = {{"key", Input::kKey}, {"operands", Input::kRepeats}},
            .schema = &kBoundSizes,
            .infer = infer_control,
            .gradient = gradient_by_running_again,
            .expand =
                [](const Inputs& in, const Attrs& attrs, Tensors& results) {
                  if (context().recorder) return false;
                  results = copies(evaluate_recorded(op, in, attrs, false));
                  // Later instructions may have been recorded with the declared sizes.
                  check_alike(op, declared_results(op, in, attrs), results);
                  return true;
                },
            .kernels = {{[](const Call& call) {
                           run_on_tensors(call, [&](const Tensors& in, const Tensors& out) {
                             Tensors results = evaluate_recorded(op, in, call.attrs, true);
                             check_alike(op, out, results);
                             return results;
                           });
                         },
                         nullptr, kAllDTypes}}};
}

Primitive cond_op = control_op<cond_op>("cond");
Primitive while_op = control_op<while_op>("while_loop");

Tensors record(const Op& op, const Tensor& key, const Tensors& values,
               std::array<const Body*, 2> bodies) {
  Recorder* const outer = context().recorder;
  auto control = std::make_shared<Control>();
  Tensors inputs = {key};
  inputs.append(values);
  const Tensors loop_vars = &op == &while_op ? values : Tensors();
  control->loop_vars = loop_vars.size();

  std::array<Tensors, 2> results;
  for (int which = 0; which < 2; ++which) {
    Builder builder(outer->has_strides, outer);
    const Scoped recording(context().recorder, &builder);
    const Tensor state = builder.add_input({2}, DType::Int64);
    Tensors parameters;
    for (const Tensor& var : loop_vars) {
      parameters.push_back(builder.add_input(var->shape, var->dtype, is_floating(var->dtype),
                                             outer->lift(var)->device()));
    }
    results[which] = call_user(*bodies[which], state, parameters);
    builder.emit(0, results[which]);
    builder.record_rules([](const Rule&) { return context().grad_enabled; });
    inputs.append(std::span<const Tensor>(builder.sources).subspan(1 + loop_vars.size()));
    for (Dim symbol : symbols_of(builder.program)) symbol.collect_symbols(control->symbols);
    control->bodies[which] = std::make_shared<Executable>(std::move(builder.program));
  }

  if (&op == &while_op) check_predicate(op.name, results[0]);
  const Tensors& declared = &op == &while_op ? loop_vars : results[0];
  check_alike(op, declared, results[1]);
  for (const Tensor& result : declared) {
    control->results.push_back(
        {result->shape, result->dtype, outer->has_devices ? result->device() : Device()});
    for (Dim size : result->shape) size.collect_symbols(control->symbols);
  }
  // The gradient runs the bodies again, perhaps after an input has changed. A plan skips the copies
  // that turn out to be needless.
  if (context().grad_enabled && !context().body) {
    for (size_t i = 1; i < inputs.size(); ++i) inputs[i] = clone(inputs[i]);
  }
  return apply(op, inputs, {.ints = Dims(control->symbols), .payload = control});
}

Tensors control_flow(const Op& op, const Tensors& values, std::array<const Body*, 2> bodies) {
  const Tensor key = random_tick();
  if (context().recorder) return record(op, key, values, bodies);
  return copies(evaluate(op, key, values, [&](int which, const Tensor& state, const Tensors& vars) {
    return call_user(*bodies[which], state, vars);
  }));
}

}  // namespace

Tensors cond(const Tensor& predicate, const Body& if_true, const Body& if_false) {
  check_predicate("cond", {predicate});
  return control_flow(cond_op, {detach(predicate)}, {&if_true, &if_false});
}

Tensors while_loop(const Body& condition, const Body& body, const Tensors& loop_vars) {
  return control_flow(while_op, loop_vars, {&condition, &body});
}

Attrs transform_bodies(const Attrs& attrs,
                       const std::function<Program(const Program&)>& transform) {
  const auto* original = dynamic_cast<const Control*>(attrs.payload.get());
  if (!original) return attrs;
  auto control = std::make_shared<Control>(*original);
  for (auto& body : control->bodies) body = std::make_shared<Executable>(transform(body->program));
  return {.ints = attrs.ints, .payload = control};
}

std::vector<const Program*> bodies_of(const Attrs& attrs) {
  const auto* control = dynamic_cast<const Control*>(attrs.payload.get());
  if (!control) return {};
  return {&control->bodies[0]->program, &control->bodies[1]->program};
}

}  // namespace mg
