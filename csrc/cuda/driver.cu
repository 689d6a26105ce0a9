#include <dlfcn.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "core/gpu.h"
#include "cuda/platform.h"
#include "cuda/runtime.h"

// Finding the driver, the devices and the optional libraries, each on first use.
namespace mg::cuda {
namespace {

std::string why_no_devices(cudaError_t status) {
  if (status == cudaSuccess || status == cudaErrorNoDevice) return "the NVIDIA driver shows no GPU";
  int driver = 0;
  MINIGRAD_CHECK(cudaDriverGetVersion(&driver));
  if (driver == 0 || status == cudaErrorStubLibrary) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver)
    return concat("the NVIDIA driver failed to start: ", cudaGetErrorString(status));
  return concat("the NVIDIA driver supports CUDA ", driver / 1000, ".", driver % 1000 / 10,
                ", but this build needs ", CUDART_VERSION / 1000);
}

void* open_library(std::string_view name) {
  static std::mutex mutex;
  static auto& handles = *new std::map<std::string, void*, std::less<>>;
  {
    const std::lock_guard lock(mutex);
    if (const auto found = handles.find(name); found != handles.end()) return found->second;
  }
  // The finder may take the GIL, so no lock is held meanwhile.
  std::string path = find_cuda_library ? find_cuda_library(name) : "";
  if (path.empty()) path = concat("lib", name, ".so.", CUDART_VERSION / 1000);
  void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const std::lock_guard lock(mutex);
  return handles[std::string(name)] = handle;
}

class CudaDriver final : public Driver {
 public:
  int count(std::string* why) override {
    std::call_once(counted_, [&] {
      const cudaError_t status = cudaGetDeviceCount(&count_);  // which a failure leaves unwritten
      count_ = status == cudaSuccess ? std::min(count_, kMaxGpus) : 0;
      if (count_ > 0) return void(pthread_atfork(nullptr, nullptr, [] { forked = true; }));
      cudaGetLastError();
      why_ = why_no_devices(status);
    });
    if (why) {
      *why =
          forked ? "CUDA was started before this process was forked. Start it with 'spawn'" : why_;
    }
    return forked ? 0 : count_;
  }

  Gpu& gpu(int index) override {
    std::call_once(made_[index], [&] { gpus_[index] = make_gpu(index), initialized_ = true; });
    return *gpus_[index];
  }

  bool is_initialized() const override { return initialized_; }

  int index_of(const void* address) override {
    cudaPointerAttributes found = {};
    MINIGRAD_CHECK(cudaPointerGetAttributes(&found, address));
    return found.type == cudaMemoryTypeDevice || found.type == cudaMemoryTypeManaged ? found.device
                                                                                     : -1;
  }

  int version() const override { return CUDART_VERSION; }
  bool has_library(std::string_view name) override { return open_library(name); }

 private:
  static inline bool forked = false;
  std::once_flag counted_, made_[kMaxGpus];
  int count_ = 0;
  std::string why_;
  Gpu* gpus_[kMaxGpus] = {};
  std::atomic<bool> initialized_ = false;
};

}  // namespace

void* library_symbol(std::string_view library, const char* name) {
  void* const handle = open_library(library);
  return handle ? dlsym(handle, name) : nullptr;
}

static const Registration driver([] { cuda_driver = new CudaDriver; });

}  // namespace mg::cuda
