#include "core/profile.h"

#include <pthread.h>

#include <chrono>
#include <mutex>

#include "core/fused.h"

namespace mg {
namespace {

std::mutex profile_mutex;
std::vector<KernelRun> kernel_runs;

// Nobody would collect the events of a forked child, such as a DataLoader's worker.
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { profile_mutex.lock(); }, [] { profile_mutex.unlock(); },
                   [] {
                     profile_mutex.unlock();
                     stop_profile();
                   });

// The first few, since an update has hundreds.
std::string describe_operands(const Call& call) {
  constexpr size_t kMost = 4;
  std::string text;
  size_t count = 0;
  for (const Array& array : call.in.empty() ? call.out : call.in) {
    if (!array.defined) continue;
    if (++count > kMost) return text + " ...";
    text += concat(count > 1 ? " " : "", array.shape, array.is_contiguous() ? "" : "*");
  }
  return text;
}

}  // namespace

double count_flops(const Op& op, const Call& call) {
  if (op.flops) return op.flops(call);
  if (!op.is(kElementwise) || op.name == "cast") return 0;
  const auto* code = dynamic_cast<const FusedCode*>(call.attrs.payload.get());
  return 1.0 * call.out[0].numel() * (code ? code->steps.size() : 1);
}

int64_t profile_clock() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void start_profile() {
  if (profiling.exchange(true)) fail("profile: another profile is being taken; they do not nest");
}

std::vector<KernelRun> stop_profile() {
  const std::lock_guard lock(profile_mutex);
  profiling = false;
  return std::exchange(kernel_runs, {});
}

void run_profiled(const Op& op, void (*run)(const Call&), const Call& call) {
  Gpu* const gpu = call.device.is_host() ? nullptr : &gpu_of(call.device);
  if (gpu) gpu->synchronize();
  const int64_t start = profile_clock();
  gpu ? gpu->run(run, call) : run(call);
  if (gpu) gpu->synchronize();
  const int64_t duration = profile_clock() - start;
  std::string name(op.name);
  if ((op.is(kElementwise) || op.flops) && call.attrs.payload)
    name += concat("(", call.attrs.payload->describe(), ")");
  KernelRun finished{std::move(name),
                     describe_operands(call),
                     count_flops(op, call),
                     start,
                     duration,
                     reinterpret_cast<uintptr_t>(pthread_self())};
  const std::lock_guard lock(profile_mutex);
  if (profiling) kernel_runs.push_back(std::move(finished));
}

}  // namespace mg
