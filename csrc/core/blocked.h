#pragma once

#include "core/op.h"

namespace mg {

// The payload of the "blocked" operation: calls that are cut alike. A thread makes them all on one
// block before it takes the next, so what passes between them stays in its cache.
struct BlockedCode : Payload {
  // What the operands of one step may take per block, to stay in L2. Tuned on 1 MB of it.
  static constexpr int64_t kBlockBytes = 256 << 10;

  struct Operand {
    // An operand of the call, inputs first. Further numbers are temporaries, which are dense.
    int place = -1;  // -1 if it is absent
    DType dtype = DType::Float32;
    Layout layout = {};  // as if nothing were cut
    int axis = Cut::kWhole;
  };
  struct Step {
    const Op* op;
    Attrs attrs;
    size_t inputs;
    std::vector<Operand> operands;
  };

  std::vector<Step> steps;
  int64_t length = 1, block = 1;  // along the axes that are cut
  double flops = 0;
  std::vector<int> donors;  // by output: the input whose place it may take, or -1

  // Chooses an even number of blocks, from the bytes that each index along the axes takes.
  void choose_block(int64_t bytes, int64_t least, int64_t multiple = 1) {
    const int64_t wanted = std::max(kBlockBytes / std::max<int64_t>(bytes, 1), least);
    const int64_t count = std::max<int64_t>(length / wanted / 2 * 2, 1);
    block = std::min(length, ((length - 1) / count / multiple + 1) * multiple);
  }

  std::string describe() const override {
    std::string text;
    for (const Step& step : steps) {
      text.append(text.empty() ? "" : ", ");
      text.append(step.attrs.payload ? step.attrs.payload->describe() : step.op->name);
    }
    return text;
  }
};

}  // namespace mg
