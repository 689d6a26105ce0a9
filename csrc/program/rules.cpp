#include "autograd/custom.h"
#include "ops/ops.h"
#include "program/builder.h"

// A replay rebuilds the tape, and a later pass may go back through it: outside compile(model), in
// the gradients of an explicit program, or in those of control flow. So the code of each Function
// and hook is recorded beforehand, like a body of control flow, for gradients of any layout. What
// cannot be recorded is refused only if a pass comes to need it.
namespace mg {
namespace {

// A backward() may apply its own Function, so recording has to stop at some derivative.
constexpr int kMaxOrder = 3;

// The inputs of the programs are the saved tensors, the gradients, and what the code captured.
struct Recorded {
  std::array<Program, 2> programs;  // without and with create_graph
  std::vector<Dim> symbols;
  size_t first_capture;
  std::string line;
};

Rule::Code replaying(const std::shared_ptr<const Recorded>& recorded, const Inputs& in,
                     const Attrs& attrs) {
  Bindings bindings;
  for (Dim symbol : recorded->symbols)
    bindings.emplace_back(symbol, attrs[kBoundSizes.sizes][bindings.size()]);
  // Without their histories, which may lead to the node that will hold them.
  Tensors captures;
  bool loses_history = false;
  for (size_t i = recorded->first_capture; i < in.size(); ++i) {
    captures.push_back(alias(in[i]));
    loses_history |= requires_grad(in[i]);
  }
  return [=](const Tensors& saved, const Tensors& grads) {
    if (loses_history && context().grad_enabled) {
      refuse_at(recorded->line,
                "a program cannot take a higher derivative through a tensor that this Function or "
                "hook captures. Pass it to save_for_backward(), or detach() it");
    }
    if (std::ranges::count(grads, Tensor())) {
      refuse_at(recorded->line,
                "a program cannot pass None as the gradient of an unused output. Leave "
                "set_materialize_grads() on");
    }
    Tensors inputs = saved, results;
    inputs.append(grads);
    inputs.append(captures);
    replay(recorded->programs[context().grad_enabled], inputs, bindings,
           [&](Event event) { results = std::move(event.tensors); });
    return results;
  };
}

auto refusing(const std::string& line, const std::string& reason) {
  return [=](const Inputs&, const Attrs&) -> Rule::Code {
    return [=](const Tensors&, const Tensors&) -> Tensors { refuse_at(line, reason); };
  };
}

}  // namespace

void Builder::record_rule(size_t position, Rule& form, const Rule& rule, int order) {
  if (order > kMaxOrder) fail("a program has its derivatives only up to order ", kMaxOrder);
  if (rule.kind != Rule::kFunction && rule.kind != Rule::kHook) fail("it changes or reads .grad");
  Builder builder(false, this);
  builder.is_rule_ = true;
  const Scoped recording(context().recorder, &builder);
  const Scoped inside(context().body, unique_id());
  const Scoped no_generator(context().random_state, nullptr);
  const Scoped on_tape(context().grad_enabled, true);
  const auto parameter = [&](size_t input) {
    const Value& value = program.values[program.code[position].inputs[input]];
    return builder.add_input(value.shape, value.dtype, is_floating(value.dtype), value.device);
  };
  Tensors saved, grads;
  for (size_t input : rule.saved) saved.push_back(parameter(input));
  for (size_t output = 0; output < rule.outputs; ++output)
    grads.push_back(clone(parameter(output)));
  Tensors results = rule.code(saved, grads);
  if (rule.kind == Rule::kHook && !results[0]) results[0] = grads[0];
  builder.emit(0, results);
  builder.record_rules([](const Rule&) { return true; }, order + 1);

  const auto captures =
      std::span<const Tensor>(builder.sources).subspan(saved.size() + grads.size());
  for (const Instruction& later : std::span(program.code).subspan(position)) {
    for (const Tensor& capture : captures) {
      if (std::ranges::count(later.outputs, capture->value))
        fail("it uses a tensor that is computed only later, at ", later.line);
    }
  }
  Instruction& instruction = program.code[position];
  if (!rule.materializes && rule.outputs > 1)
    doubt_rule(instruction.line, concat(rule.name, " may get None as a gradient"));
  const auto recorded = std::make_shared<Recorded>(Recorded{{builder.program, builder.program},
                                                            symbols_of(builder.program),
                                                            rule.operands(),
                                                            instruction.line});
  for (Instruction& at : recorded->programs[0].code) at.grad_enabled = false;
  for (const Tensor& capture : captures) instruction.inputs.push_back(capture->value);
  instruction.attrs.set(kBoundSizes.sizes(recorded->symbols));
  form.listing = concat("\n", builder.program);
  form.bind = [recorded](const Inputs& in, const Attrs& attrs) {
    return replaying(recorded, in, attrs);
  };
}

bool Builder::takes_as_saved(const Tensor& original, const Tensor& saved) {
  if (is_rule_) proxies_.try_emplace(parent_->lift(original).get(), saved);
  return is_rule_;
}

void Builder::record_rules(const std::function<bool(const Rule&)>& is_reachable, int order,
                           bool is_last) {
  for (size_t n = 0; n < program.code.size(); ++n) {
    if (program.code[n].op != &function_op && program.code[n].op != &hook_op) continue;
    const auto rule = std::static_pointer_cast<const Rule>(program.code[n].attrs.payload);
    if (rule->state->recorded && rule->state->removed) {
      fail<ErrorKind::Trace>("the hook that ", program.code[n].line,
                             " registered was removed after ",
                             "one gradient, but a program keeps it for all. Use two programs");
    }
    const bool is_needed = !rule->state->removed && is_reachable(*rule);
    if (rule->bind || !(is_needed || is_last)) continue;
    const auto form = std::make_shared<Rule>(*rule);
    const std::string line = program.code[n].line;
    form->code = {};
    form->bind = [](const Inputs&, const Attrs&) { return Rule::Code(); };
    try {
      if (is_needed) {
        rule->state->recorded = true;
        record_rule(n, *form, *rule, order);
      } else if (rule->kind == Rule::kFunction) {
        fail("no gradient was expected to reach it");
      }
    } catch (const Error& error) {
      const std::string reason = concat("backward needs ", rule->name, ", which a program cannot ",
                                        "record ahead of time: ", error.what());
      if (is_needed) doubt_rule(line, reason);
      form->bind = refusing(line, reason);
    }
    program.code[n].attrs.payload = form;
  }
}

}  // namespace mg
