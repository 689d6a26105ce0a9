#include "program/program.h"

namespace mg {
namespace {

std::string declaration(const Program& program, int value) {
  const Value& info = program.values[value];
  return concat(value_name(program, value), ": ", info.dtype, info.shape);
}

template <class Items, class Describe>
std::string joined(const Items& items, Describe describe) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + describe(item);
  return text;
}

std::string dot_string(std::string_view label) {
  std::string text = "\"";
  for (char c : label) {
    if (c == '"' || c == '\\' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text + '"';
}

}  // namespace

std::string value_name(const Program& program, int value) {
  if (value < 0) return "None";
  const std::string& name = program.values[value].name;
  return name.empty() ? concat("%", value) : name;
}

std::string describe_call(const Op& op, const std::string& inputs, const Attrs& attrs) {
  std::string text = concat(op.name, "(", inputs);
  for (const Attribute& attribute : op.attributes()) {
    const std::string value = to_text(attribute, attrs);
    if (attribute.kind == Attribute::kFlag ? value == "False"
                                           : value == "()" && attribute.name != "shape")
      continue;
    text += concat(text.back() == '(' ? "" : ", ", attribute.name, "=", value);
  }
  text += ")";
  if (!attrs.payload) return text;
  text += " {";
  const std::string inner = attrs.payload->describe();
  for (char c : inner) text += c == '\n' ? "\n    " : std::string(1, c);
  return text + (inner.find('\n') == inner.npos ? "}" : "\n}");
}

std::string to_text(const Program& program) {
  std::string text;
  std::string state;
  for (int value : program.inputs) {
    const bool is_state = program.values[value].is_state;
    (is_state ? state : text) +=
        concat(is_state ? "state " : "input ", declaration(program, value), "\n");
  }
  std::string_view line;
  for (const Instruction& instruction : program.code) {
    if (instruction.retired) continue;
    if (!instruction.line.empty() && instruction.line != line) {
      text += concat("# ", line = instruction.line, "\n");
    }
    const std::string results =
        joined(instruction.outputs, [&](int value) { return declaration(program, value); });
    const std::string arguments =
        joined(instruction.inputs, [&](int value) { return value_name(program, value); });
    text += concat(instruction.update ? "update " : "", results, results.empty() ? "" : " = ",
                   describe_call(*instruction.op, arguments, instruction.attrs), "\n");
  }
  text += state;
  if (!text.empty()) text.pop_back();
  return text;
}

std::string to_dot(const Program& program) {
  std::string text = "digraph program {\n";
  std::vector<std::string> sources(program.values.size());
  for (int value : program.inputs) {
    sources[value] = concat("input", value);
    text +=
        concat("  ", sources[value], " [label=", dot_string(declaration(program, value)), "];\n");
  }
  for (size_t n = 0; n < program.code.size(); ++n) {
    const Instruction& instruction = program.code[n];
    const std::string node = concat("op", n);
    std::string label(instruction.op->name);
    for (int value : instruction.outputs) {
      label += "\n" + declaration(program, value);
      sources[value] = node;
    }
    text += concat("  ", node, " [shape=box, label=", dot_string(label), "];\n");
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      if (instruction.inputs[i] < 0) continue;
      text += concat("  ", sources[instruction.inputs[i]], " -> ", node,
                     instruction.op->writes_input(i) ? " [dir=both, color=red]" : "", ";\n");
    }
  }
  return text + "}\n";
}

}  // namespace mg
