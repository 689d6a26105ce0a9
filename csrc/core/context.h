#pragma once

#include <optional>
#include <utility>

#include "core/tensor.h"

namespace mg {

class Checkpoint;
class Recorder;
struct FreeSizes;

// What decides how this thread's operations behave.
struct Context {
  Recorder* recorder = nullptr;     // operations are recorded instead of run
  FreeSizes* free_sizes = nullptr;  // of the trace that is being made, if it has any
  bool grad_enabled = true;
  bool inference = false;  // user code cannot turn the tape on
  bool detects_anomalies = false;
  std::optional<DType> autocast[kDeviceTypeCount] = {};  // the 16-bit dtype, where it is on
  bool updating = false;  // what is recorded belongs to an update, which a test program drops
  uint64_t body = 0;      // identifies the control-flow body that is running, if any
  const Tensor* random_state = nullptr;  // replaces the default generator in such a body
  const Device* place = nullptr;      // where the explicit program that is running creates tensors
  const std::string* line = nullptr;  // where the instruction that is being replayed was recorded
  const Tensors* not_yet_written = nullptr;  // by the run whose rates and settings are being read
  Checkpoint* checkpoint = nullptr;          // the innermost whose code is running
  uint64_t checkpoint_id = 0;
};

inline Context& context() {
  static constinit thread_local Context mine;
  return mine;
}

// Gives a variable another value until the end of the scope:
//   const Scoped no_grad(context().grad_enabled, false);
template <class T>
class Scoped {
 public:
  Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  ~Scoped() { variable_ = std::move(previous_); }

 private:
  T& variable_;
  T previous_;
};

}  // namespace mg
