#pragma once

#include "core/recorder.h"
#include "program/graph.h"

namespace mg {

// Records a Graph, from operations on stand-ins that have the layouts of some real tensors.
class Lowering : public Recorder {
 public:
  explicit Lowering(const Tensors& inputs);

  Tensor lift(const Tensor& tensor) override;
  void record(const Op& op, const Inputs& inputs, const Attrs& attrs,
              const Tensors& outputs) override;
  void emit(const Event& event);

  // The graph keeps pointers into the program.
  void replay(const Program& program, const Bindings& bindings);

  Graph graph;
  bool has_tape = false;  // whether any operation has got a history
  Tensors proxies;        // of the inputs, which are the first buffers
  Tensors emitted;        // less those that an event only gives a .grad or a flag

 private:
  Buffer& add_buffer(const Tensor& proxy);
  GraphNode& add_node(const Op& op, const Inputs& inputs, const Attrs& attrs);
  Access access(const Tensor& proxy) const;
  int identify(const Tensor& proxy);

  const Instruction* current_ = nullptr;
  int identified_ = 0;
};

}  // namespace mg
