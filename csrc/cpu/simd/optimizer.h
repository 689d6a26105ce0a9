#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace mg::cpu {

// What an update needs besides the elements.
struct UpdateSettings {
  double learning_rate;
  double weight_decay;
  bool maximize;
  const double* own;  // the settings of this optimizer alone
  int64_t step;       // counts from 1, and includes this update
};

// A run of adjacent elements of one parameter. Slots that the settings do not need are null.
struct UpdateRun {
  static constexpr int kMaxSlots = 3;

  void* data[2 + kMaxSlots];  // the parameter, its gradient, then the slots
  int64_t count;
};

// Runs that share a step come in one call, since the bias corrections cost more than a short run.
using UpdateLoop = void (*)(const UpdateSettings&, const UpdateRun* runs, int64_t count);

struct Optimizer {
  const char* name;
  int slots;
  bool counts_only_with_momentum;  // the step stands still while own[0] is zero
  UpdateLoop loops[2];             // float32, float64
};

struct OptimizerTable {
  static constexpr int kCount = 6;

  Optimizer optimizers[kCount];
};

MINIGRAD_SIMD_TABLE(OptimizerTable, optimizer_table)

}  // namespace mg::cpu
