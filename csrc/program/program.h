#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/op.h"

// A Program is a list of apply() calls, just as the user's code made them: with views, writes and
// free sizes. Replaying it makes the same calls again. On real tensors that interprets it; on
// proxies with concrete layouts, it lowers it to a Graph.
namespace mg {

struct Value {
  Dims shape;
  DType dtype;
  Device device = {};
  std::string name = {};  // of a feed or a global variable
  bool is_feed = false;
  bool is_state = false;  // a listing declares it after the code
};

struct Instruction {
  const Op* op;
  SmallVector<int, 4> inputs;  // values; -1 for an optional input that is absent
  SmallVector<int, 2> outputs = {};
  Attrs attrs = {};
  bool grad_enabled = false;
  bool update = false;   // part of an update, which a test program drops
  bool retired = false;  // ran once already, to make a parameter
  std::string line = {};
  std::string refusal = {};  // why a run that needs this instruction has to be refused, if it does
};

struct Program {
  std::vector<Value> values;
  std::vector<int> inputs;  // the values that come from outside, in rising order
  std::vector<Instruction> code;
};

// Hands its inputs to whoever runs the program, as an Event. It is the only way out: results,
// gradients and the moments at which the host must act all leave through it.
extern const Op emit_op;

struct Event {
  int64_t id;
  Tensors tensors;
};

// Raises a TraceError that names the line of an instruction, and not the one that is running.
[[noreturn]] void refuse_at(const std::string& line, const std::string& reason);

// `current` follows the instruction that is being replayed.
void replay(const Program& program, const Tensors& inputs, const Bindings& bindings,
            const std::function<void(Event)>& emit, const Instruction** current = nullptr);

// For each value, the first one that may share its memory.
std::vector<int> memory_owners(const Program& program);
// For each input, whether the program may change it.
std::vector<bool> written_inputs(const Program& program);
// For each input, whether anything but an optimizer's update uses it.
std::vector<bool> inputs_used_outside_updates(const Program& program);
// The free dimensions that the code mentions.
std::vector<Dim> symbols_of(const Program& program);

// listing.cpp
std::string to_text(const Program& program);
std::string to_dot(const Program& program);
// Such as `softmax(x, dim=1)`. It leaves out false flags and empty lists of axes.
std::string describe_call(const Op& op, const std::string& inputs, const Attrs& attrs);
std::string value_name(const Program& program, int value);

}  // namespace mg
