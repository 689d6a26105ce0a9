#include "autograd/custom.h"
#include "core/dim_tree.h"
#include "core/failure.h"
#include "ops/ops.h"
#include "program/builder.h"
#include "program/control_flow.h"
#include "program/job.h"
#include "python/binding.h"

// A job as plain Python data, which is what saved models and ONNX export start from.
// docs/deploying.md specifies it.
namespace mg::python {
namespace {

py::object described(const DimTree& tree) {
  if (tree.function.empty() && !tree.leaf.is_free()) return from_dim(tree.leaf);
  if (tree.function.empty()) {
    const std::string symbol = to_text(tree.leaf);  // as add_feed() has named it
    const size_t end = symbol.rfind(".shape[");
    return py::list(
        py::make_tuple("size", symbol.substr(0, end), std::stoi(symbol.substr(end + 7))));
  }
  py::list node;
  node.append(tree.function);
  for (const DimTree& argument : tree.arguments) node.append(described(argument));
  return node;
}

py::list described(const Dims& dims) {
  py::list items;
  for (Dim dim : dims) items.append(described(to_tree(dim)));
  return items;
}

py::object described(const Attribute& attribute, const Attrs& attrs) {
  if (attribute.kind == Attribute::kDType || attribute.kind == Attribute::kChoice)
    return py::str(to_text(attribute, attrs));
  py::list items;
  for (const Scalar& item : attribute.items(attrs)) {
    items.append(item.is_free()                ? described(to_tree(item.dim()))
                 : item.dtype() == DType::Bool ? py::cast(item.to<bool>())
                 : is_floating(item.dtype())   ? py::cast(item.to<double>())
                                               : py::cast(item.to<int64_t>()));
  }
  return attribute.count == 1 ? py::object(items[0]) : items;
}

py::dict described(const Instruction& at, bool on_tape) {
  py::dict item, attrs;
  for (const Attribute& attribute : at.op->attributes()) {
    // The bodies of control flow show those sizes where they use them.
    if (at.op->schema != &kBoundSizes)
      attrs[py::cast(attribute.name)] = described(attribute, at.attrs);
  }
  item["op"] = at.op->name;
  item["attrs"] = attrs;
  item["grad"] = on_tape && at.grad_enabled;
  item["line"] = at.line;
  if (const auto* rule = dynamic_cast<const Rule*>(at.attrs.payload.get()))
    item["name"] = rule->name;
  if (const auto* failure = dynamic_cast<const Failure*>(at.attrs.payload.get())) {
    const py::handle type = exception_type(failure->error.kind);
    item["error"] = py::list(py::make_tuple(type.attr("__name__"), failure->error.what()));
  }
  return item;
}

// The instruction as a program of simpler ones. Those may save other tensors for a gradient than it
// does, so on the tape they get copies that nothing overwrites.
Program decomposition(const Program& program, const Instruction& at, bool on_tape) {
  Builder builder(false, false);
  const Scoped recording(context().recorder, &builder);
  const Scoped mode(context().grad_enabled, at.grad_enabled);
  const auto guarded = [&](const Tensor& x) { return on_tape && at.grad_enabled ? clone(x) : x; };
  Tensors inputs;
  for (int value : at.inputs) {
    const Value* const given = value < 0 ? nullptr : &program.values[value];
    inputs.push_back(given ? guarded(builder.add_input(given->shape, given->dtype)) : Tensor());
  }
  builder.emit(0, {guarded(at.op->decompose(inputs, at.attrs))});
  for (Instruction& part : builder.program.code) part.line = at.line;
  return std::move(builder.program);
}

// Numbers the values of a program and of all its bodies in one sequence.
struct Description {
  static constexpr int kAbsent = -1;  // also the random state, which is implied
  py::function keeps;  // takes the name of an operation that can be decomposed, and its dtype
  py::list values{};

  int add(const Value& value) {
    py::dict item;
    item["dtype"] = to_text(value.dtype);
    item["shape"] = described(value.shape);
    values.append(item);
    return static_cast<int>(values.size()) - 1;
  }

  static py::list listed(std::span<const int> numbers) {
    py::list items;
    for (int number : numbers) items.append(number == kAbsent ? py::none() : py::cast(number));
    return items;
  }

  // `inputs` are those of the instruction. Afterwards only the predicate or the variables remain.
  py::list bodies(const Instruction& at, std::vector<int>& inputs, bool on_tape) {
    const size_t variables = at.op->name == "cond" ? 0 : at.outputs.size();
    const size_t operands = at.op->name == "cond" ? 1 : variables;
    auto captured = inputs.begin() + 1 + operands;
    py::list items;
    for (const Program* body : bodies_of(at.attrs)) {
      std::vector<int> given = {kAbsent};
      while (given.size() < body->inputs.size()) {
        given.push_back(given.size() > variables ? *captured++
                                                 : add(body->values[body->inputs[given.size()]]));
      }
      py::dict item = block(*body, given, on_tape);
      item["inputs"] = listed(std::span(given).subspan(1, variables));
      items.append(item);
    }
    inputs = {inputs.begin() + 1, inputs.begin() + 1 + operands};
    return items;
  }

  // What only the tape needs is left out wherever no gradient is taken later.
  py::dict block(const Program& program, const std::vector<int>& given, bool differentiated) {
    std::vector<int> numbers(program.values.size(), kAbsent);
    for (size_t i = 0; i < given.size(); ++i) numbers[program.inputs[i]] = given[i];
    std::vector<bool> is_body_key(numbers.size());
    const Instruction* last_gradient = nullptr;
    for (const Instruction& at : program.code) {
      if (!bodies_of(at.attrs).empty()) is_body_key[at.inputs[0]] = true;
      if (at.op->name == "gradients") last_gradient = &at;
    }
    py::list code;
    py::dict result;
    for (const Instruction& at : program.code) {
      const bool on_tape = differentiated || (last_gradient && &at <= last_gradient);
      std::vector<int> inputs, outputs;
      for (int value : at.inputs) inputs.push_back(value < 0 ? kAbsent : numbers[value]);
      if (at.op == &emit_op) result["outputs"] = listed(inputs);  // the last one stays
      const bool for_tape = at.op == &hook_op || at.op == &forget_op || at.op == &requires_grad_op;
      if (at.op == &emit_op || (for_tape && !on_tape)) continue;
      if (at.op == &random_tick_op && is_body_key[at.outputs[0]]) continue;
      if (at.op->decompose &&
          !keeps(at.op->name, to_text(program.values[at.outputs[0]].dtype)).cast<bool>()) {
        for (size_t i = inputs.size(); i-- > 0;) {
          if (at.inputs[i] < 0) inputs.erase(inputs.begin() + i);
        }
        const py::dict parts = block(decomposition(program, at, on_tape), inputs, on_tape);
        code.attr("extend")(parts["code"]);
        numbers[at.outputs[0]] = py::list(parts["outputs"])[0].cast<int>();
        continue;
      }
      for (int value : at.outputs) outputs.push_back(numbers[value] = add(program.values[value]));

      const auto append = [&](py::dict item, std::span<const int> in, std::span<const int> out) {
        item["inputs"] = listed(in);
        item["outputs"] = listed(out);
        code.append(item);
      };
      if (at.op == &function_op && !(on_tape && at.grad_enabled)) {
        for (size_t i = 0; i < outputs.size(); ++i) {
          py::dict item = described({.op = at.op, .inputs = {}, .line = at.line}, false);
          item["op"] = "identity";
          append(item, {&inputs[i], 1}, {&outputs[i], 1});
        }
        continue;
      }
      py::dict item = described(at, on_tape);
      if (!bodies_of(at.attrs).empty())
        item["bodies"] = bodies(at, inputs, on_tape && at.grad_enabled);
      append(item, inputs, outputs);
    }
    result["code"] = code;
    return result;
  }
};

}  // namespace

py::tuple describe_job(const Job& job, py::function keeps) {
  const Program& program = job.executable->program;
  Description description{keeps};
  py::dict feeds, tensors;
  std::vector<int> given;
  for (size_t i = 0; i < job.sources.size(); ++i) {
    const Tensor& source = job.sources[i];
    const Value& value = program.values[program.inputs[i]];
    given.push_back(source == default_random_state() ? Description::kAbsent
                                                     : description.add(value));
    if (!source) feeds[py::str(value.name)] = given[i];
    if (!source || given[i] == Description::kAbsent) continue;
    tensors[py::int_(given[i])] = source;
    const auto overlaps = [&](const Tensor& other) {
      return other && other != source && may_overlap(*other, *source);
    };
    if (job.executable->written[i] && std::ranges::any_of(job.sources, overlaps)) {
      fail<ErrorKind::NotImplemented>("cannot export a model that changes a ", source,
                                      " tensor and also holds a view of it; make views in forward");
    }
  }
  py::dict graph = description.block(program, given, false);
  graph["values"] = description.values;
  graph["feeds"] = feeds;
  return py::make_tuple(graph, tensors);
}

}  // namespace mg::python
