#include "program/program.h"

#include <numeric>

#include "core/context.h"

namespace mg {
namespace {

std::vector<bool> at_inputs(const Program& program, const std::vector<bool>& by_value) {
  std::vector<bool> flags;
  for (int value : program.inputs) flags.push_back(by_value[value]);
  return flags;
}

}  // namespace

const Op emit_op = {
    .name = "emit",
    .schema = &kEmit,
};

void refuse_at(const std::string& line, const std::string& reason) {
  Error error(ErrorKind::Trace, reason);
  error.recorded_at = line;
  throw error;
}

void replay(const Program& program, const Tensors& inputs, const Bindings& bindings,
            const std::function<void(Event)>& emit, const Instruction** current) {
  std::vector<Tensor> values(program.values.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[program.inputs[i]] = inputs[i];
  std::vector<const Instruction*> last_use(values.size());
  for (const Instruction& instruction : program.code) {
    for (int value : instruction.outputs) last_use[value] = &instruction;
    for (int value : instruction.inputs) {
      if (value >= 0) last_use[value] = &instruction;
    }
  }

  const Scoped no_body(context().body, 0);
  for (const Instruction& instruction : program.code) {
    if (current) *current = &instruction;
    Tensors arguments;
    for (int value : instruction.inputs) arguments.push_back(value < 0 ? Tensor() : values[value]);
    for (int value : instruction.inputs) {
      if (value >= 0 && last_use[value] == &instruction) values[value] = {};
    }
    if (instruction.op == &emit_op) {
      emit({instruction.attrs[kEmit.event], std::move(arguments)});
      continue;
    }
    try {
      const Scoped mode(context().grad_enabled, instruction.grad_enabled);
      const Scoped line(context().line, &instruction.line);
      Attrs attrs = instruction.attrs.bind(bindings);
      if (context().place && instruction.op->is(kCreates)) attrs.device = *context().place;
      Tensors results = apply(*instruction.op, arguments, attrs);
      for (size_t i = 0; i < results.size(); ++i) {
        const int value = instruction.outputs[i];
        if (last_use[value] != &instruction) values[value] = std::move(results[i]);
      }
    } catch (Error& error) {
      if (error.recorded_at.empty()) error.recorded_at = instruction.line;
      throw;
    }
  }
}

std::vector<int> memory_owners(const Program& program) {
  std::vector<int> owners(program.values.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (const Instruction& instruction : program.code) {
    for (size_t i = 0; instruction.op->is(kView) && i < instruction.outputs.size(); ++i) {
      owners[instruction.outputs[i]] = owners[instruction.inputs[i]];
    }
  }
  return owners;
}

std::vector<bool> written_inputs(const Program& program) {
  const std::vector<int> owners = memory_owners(program);
  std::vector<bool> written(owners.size());
  for (const Instruction& instruction : program.code) {
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      if (instruction.op->writes_input(i)) written[owners[instruction.inputs[i]]] = true;
    }
  }
  return at_inputs(program, written);
}

std::vector<bool> inputs_used_outside_updates(const Program& program) {
  std::vector<bool> in_update(program.values.size()), elsewhere(program.values.size());
  for (const Instruction& instruction : program.code) {
    for (int value : instruction.inputs) {
      if (value >= 0) (instruction.op->is(kUpdate) ? in_update : elsewhere)[value] = true;
    }
  }
  for (int value : program.inputs) elsewhere[value] = elsewhere[value] || !in_update[value];
  return at_inputs(program, elsewhere);
}

std::vector<Dim> symbols_of(const Program& program) {
  std::vector<Dim> symbols;
  for (const Instruction& instruction : program.code) {
    for (Dim dim : instruction.attrs.ints) dim.collect_symbols(symbols);
    for (const Scalar& scalar : instruction.attrs.scalars) {
      if (scalar.is_free()) scalar.dim().collect_symbols(symbols);
    }
  }
  return symbols;
}

}  // namespace mg
