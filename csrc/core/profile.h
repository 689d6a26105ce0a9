#pragma once

#include <atomic>
#include <vector>

#include "core/gpu.h"
#include "core/op.h"

// Times every kernel, in eager mode and in plans, on all threads.
namespace mg {

struct KernelRun {
  std::string name, operands;
  double flops;
  int64_t start, duration;  // in nanoseconds of profile_clock()
  uint64_t thread;          // as Python's threading.get_ident()
};

double count_flops(const Op& op, const Call& call);
int64_t profile_clock();
// Raises if a profile is being taken already.
void start_profile();
std::vector<KernelRun> stop_profile();

inline std::atomic<bool> profiling = false;
void run_profiled(const Op& op, void (*run)(const Call&), const Call& call);

inline void run_kernel(const Op& op, void (*run)(const Call&), const Call& call) {
  if (profiling.load(std::memory_order_relaxed)) return run_profiled(op, run, call);
  call.device.is_host() ? run(call) : gpu_of(call.device).run(run, call);
}

}  // namespace mg
