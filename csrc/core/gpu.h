#pragma once

#include <atomic>
#include <functional>
#include <span>

#include "core/kernel.h"

// What the rest of the core and the binding know of CUDA.
namespace mg {

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// One device, with one stream. Work is queued in order, so a block that has been freed may be used
// again at once. A kernel that meets a bad value cannot throw: it leaves a fault, which stops all
// later updates, and which the next synchronization raises.
class Gpu : public Backend {
 public:
  struct Properties {
    std::string name;
    int major, minor, multiprocessors;
    size_t total_memory;
  };
  virtual Properties properties() const = 0;

  // Calls a kernel with this device current.
  virtual void run(void (*kernel)(const Call&), const Call& call) = 0;
  virtual void synchronize() = 0;
  // Within the device, in few launches.
  virtual void copy(std::span<const Copy> copies) = 0;
  // Records what `work` launches on this thread, without running it. The result queues all of it.
  virtual std::function<void()> capture(const std::function<void()>& work) = 0;

  // Streams are CUDA's handles, in which 1 is the legacy default stream and 2 the thread's.
  virtual uintptr_t stream() const = 0;
  // Makes the later work of stream `then` wait for what `first` holds now.
  virtual void order(uintptr_t first, uintptr_t then) = 0;
  // Waits for every stream of the device, other libraries' too. A fault stays pending.
  virtual void wait_for_all() noexcept = 0;
};

// The process's CUDA. Nothing starts it but a call of one of these.
class Driver {
 public:
  virtual ~Driver() = default;

  // Zero if the driver or a device is missing, and then `why` says which.
  virtual int count(std::string* why = nullptr) = 0;
  // For an index below count().
  virtual Gpu& gpu(int index) = 0;
  // Whether some device has been used.
  virtual bool is_initialized() const = 0;
  // The device that holds this address, or -1.
  virtual int index_of(const void* address) = 0;
  // That of the toolkit that built it, as 13000 for 13.0.
  virtual int version() const = 0;
  // Whether "cublasLt" or "nvrtc" can be loaded.
  virtual bool has_library(std::string_view name) = 0;
};

// Null in a build without the back end.
inline Driver* cuda_driver = nullptr;
// The index that "cuda" stands for on this thread.
inline constinit thread_local int current_gpu = 0;
// Whether float32 products may round their operands to 10 bits.
inline std::atomic<bool> allow_tf32 = false;
// How many graphs the process has replayed, on all devices.
inline std::atomic<int64_t> graph_launches = 0;
// Called before a fault is raised, with the ticket of the first update that it has stopped.
inline void (*on_stopped_updates)(Device device, int64_t ticket) = nullptr;
// Gives the path of "cublasLt" or "nvrtc", or nothing to leave it to the system's loader.
inline std::string (*find_cuda_library)(std::string_view name) = nullptr;

// Raises, saying whether the build, the driver or the device is missing.
Gpu& gpu_of(Device device);

}  // namespace mg
