#pragma once

#include <array>
#include <atomic>
#include <cmath>

#include "cpu/blocking.h"
#include "cpu/fused.h"

namespace mg {

// Elementwise work that waits for a kernel's first output. The kernel may report each part of that
// as it finishes it, so that the work finds it in the cache. It reports all parts, or none.
struct Epilogue {
  const cpu::FlatProgram& program;
  void* data[FusedCode::kMaxOperands];
  float
      ceiling;  // if the work is only ReLU or ReLU6 in place, the most that it lets through; else 0
  SmallVector<cpu::Elements, 4> others = {};  // its operands of full size, but for that output
  std::atomic<bool> has_run = false;
};

}  // namespace mg

namespace mg::cpu {

// Reports `rows` runs of `count` elements, which lie `stride` apart.
inline void finish(const Call& call, int64_t first, int64_t count, int64_t rows = 1,
                   int64_t stride = 0) {
  if (!call.epilogue) return;
  if (!call.epilogue->has_run.load(std::memory_order_relaxed)) call.epilogue->has_run = true;
  call.epilogue->program.run(call.epilogue->data, first, count, rows, stride);
}

// For a kernel that can clamp as it stores: if that is all the work, takes it out of the call.
inline float take_ceiling(Call& call) {
  if (!call.epilogue || call.epilogue->ceiling == 0) return 0;
  call.epilogue->has_run = true;
  return std::exchange(call.epilogue, nullptr)->ceiling;
}

inline float ceiling_of(std::string_view op) {
  return op == "relu" ? INFINITY : op == "relu6" || op == "relu6_in_place" ? 6 : 0;
}

// Adds what the work will need for such runs.
inline void want_for_epilogue(Wanted& wanted, const Call& call, int64_t first, int64_t count,
                              int64_t rows = 1, int64_t stride = 0) {
  if (!call.epilogue) return;
  for (Elements other : call.epilogue->others) want(wanted, other + first, count, rows, stride);
}

// Reports a box of a result with four dimensions.
void finish_box(const Call& call, std::array<int64_t, 4> corner, std::array<int64_t, 4> sizes);

}  // namespace mg::cpu
