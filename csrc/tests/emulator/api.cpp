#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <utility>

#include "tests/emulator/emulator.h"

// The lock, devices and error codes.
namespace mg::emulator {
namespace {

std::mutex mutex;
bool forked = false;
thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;

struct Description {
  const char *name, *text;
};

Description describe(cudaError_t error) {
  switch (error) {
#define CASE(name, text) \
  case name:             \
    return {#name, text}
    CASE(cudaSuccess, "no error");
    CASE(cudaErrorInvalidValue, "invalid argument");
    CASE(cudaErrorMemoryAllocation, "out of memory");
    CASE(cudaErrorInitializationError, "initialization error");
    CASE(cudaErrorInvalidConfiguration, "invalid size of grid or block");
    CASE(cudaErrorNoDevice, "no device");
    CASE(cudaErrorInvalidDevice, "invalid device ordinal");
    CASE(cudaErrorInvalidResourceHandle, "invalid handle, or one of another device");
    CASE(cudaErrorIllegalState, "not possible in the present state");
    CASE(cudaErrorStreamCaptureUnsupported, "not permitted under capture");
    CASE(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture");
    CASE(cudaErrorStreamCaptureImplicit, "the legacy stream would wait for a capture");
    CASE(cudaErrorStreamCaptureWrongThread, "another thread began the capture");
#undef CASE
    default:
      return {"cudaErrorUnknown", "unknown error"};
  }
}

}  // namespace

Counters counters;

cudaError_t api(const std::function<void()>& body) {
  // As with CUDA, a forked child can do nothing. So it never meets a lock that its parent held.
  if (forked) return last_error = cudaErrorInitializationError;
  [[maybe_unused]] static const int started =
      (catch_signals(), pthread_atfork(nullptr, nullptr, [] { forked = true; }));
  if (device_count() == 0) return last_error = cudaErrorNoDevice;
  const std::lock_guard lock(mutex);
  try {
    return body(), cudaSuccess;
  } catch (cudaError_t error) {
    return last_error = error;
  }
}

long setting(const char* name, long otherwise) {
  const char* const text = std::getenv(name);
  if (!text || !*text) return otherwise;
  char* end = nullptr;
  const long value = std::strtol(text, &end, 10);
  if (*end || value < 0) die("%s: expected a whole number, got '%s'", name, text);
  return value;
}

int device_count() {
  static const int count = setting("MINIGRAD_EMULATOR_DEVICES", 2);
  return count;
}

int current_device() { return device; }

}  // namespace mg::emulator

using namespace mg::emulator;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t error) { return describe(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).text; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  return api([&] { *count = device_count(); });
}

cudaError_t cudaGetDevice(int* index) {
  return api([&] { *index = device; });
}

cudaError_t cudaSetDevice(int index) {
  return api([&] {
    require(index >= 0 && index < device_count(), cudaErrorInvalidDevice);
    device = index;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  return api([&] {
    require(index >= 0 && index < device_count(), cudaErrorInvalidDevice);
    *properties = {};
    strcpy(properties->name, "Emulated GPU");
    properties->major = 9;
    properties->multiProcessorCount = 1;
    properties->totalGlobalMem = memory_limit();
    properties->warpSize = warpSize;
    properties->maxThreadsPerBlock = kMaxThreads;
    properties->sharedMemPerBlock = kMaxSharedBytes;
  });
}
