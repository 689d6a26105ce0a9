#pragma once

#include <cstdint>

#include "core/update_rules.h"
#include "cpu/isa.h"

namespace mg::cpu {

using UpdateSettings = update_rules::Settings;

// A run of adjacent elements of one parameter. Slots that the settings do not need are null.
struct UpdateRun {
  static constexpr int kMaxSlots = update_rules::kMaxSlots;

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
