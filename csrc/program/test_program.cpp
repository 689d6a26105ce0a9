#include "ops/host_call.h"
#include "ops/ops.h"
#include "program/control_flow.h"
#include "program/explicit.h"

namespace mg {
namespace {

// What dropout is when it is off.
Primitive identity_op = Op{.name = "identity",
                           .tags = kView | kStored,
                           .inputs = {"input"},
                           .gradient = [](Backward& b, size_t) { return b.grad(); },
                           .expand =
                               [](const Inputs& in, const Attrs&, Tensors& results) {
                                 results.push_back(in[0]);
                                 return true;
                               }};

Instruction evaluation_form(Instruction instruction) {
  const bool has_statistics = instruction.op == &batch_norm_op && instruction.inputs[3] >= 0;
  if (has_statistics) instruction.attrs.set(kBatchNorm.training(false));
  // One rank may test alone, so a collective runs only for a fetch that needs it.
  if (instruction.op == &host_call_op) instruction.attrs.set(kHostCall.is_due(false));
  if (instruction.op == &dropout_op) {
    instruction.op = &identity_op;
    instruction.inputs.pop_back();
    instruction.attrs = {};
  }
  instruction.attrs = transform_bodies(instruction.attrs, test_program);
  return instruction;
}

}  // namespace

Program test_program(const Program& program) {
  const std::vector<int> owners = memory_owners(program);
  std::vector<bool> is_state(owners.size()), dropped(owners.size()), is_mask_key(owners.size());
  for (int value : program.inputs) is_state[value] = !program.values[value].is_feed;
  for (const Instruction& instruction : program.code) {
    if (instruction.op == &dropout_op) is_mask_key[instruction.inputs[1]] = true;
  }

  Program test{program.values, program.inputs, {}};
  std::vector<const Instruction*> skipped_write(owners.size());
  for (const Instruction& original : program.code) {
    Instruction instruction = evaluation_form(original);
    const auto is_dropped = [&](int value) { return value >= 0 && dropped[value]; };
    const bool is_tick = instruction.op == &random_tick_op;
    const bool writes_state = instruction.op == &copy_op && is_state[owners[instruction.inputs[0]]];
    if (writes_state && !instruction.update)
      skipped_write[owners[instruction.inputs[0]]] = &original;
    const bool lacks_input = std::ranges::any_of(instruction.inputs, is_dropped);
    if (lacks_input && !writes_state && !instruction.update && instruction.op == &copy_op) {
      dropped[instruction.inputs[0]] = dropped[owners[instruction.inputs[0]]] = true;
    }
    if (instruction.update || writes_state || lacks_input ||
        (is_tick && is_mask_key[instruction.outputs[0]])) {
      for (int value : instruction.outputs) dropped[value] = true;
      continue;
    }
    for (int value : instruction.inputs) {
      if (value < 0 || instruction.op->is(kView) || !skipped_write[owners[value]]) continue;
      instruction.refusal = concat("a test program changes no state, but ", instruction.line,
                                   " reads what ", skipped_write[owners[value]]->line,
                                   " writes. Build the test program under model.eval() instead");
    }
    test.code.push_back(std::move(instruction));
  }
  return test;
}

}  // namespace mg
