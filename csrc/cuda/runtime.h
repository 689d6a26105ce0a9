#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"
#include "core/gpu.h"

// What the host side of a kernel may ask for, while Gpu::run() has made its device current. It may
// be under capture, so it only queues work: it never waits, allocates or reads device memory.
namespace mg::cuda {

void check(cudaError_t status, const char* call);
#define MINIGRAD_CHECK(call) ::mg::cuda::check(call, #call)
// For destructors, which cannot throw.
void warn(cudaError_t status, const char* call);

Gpu* make_gpu(int index);

cudaStream_t stream();
int multiprocessors();

// The first bad value that a kernel met since the last synchronization.
struct FaultRecord {
  int message;  // 0 if there is none
  int64_t numbers[3];
  int64_t first_stopped;  // the ticket of an update, or 0 if none has come since
};

// A kernel's argument, for report() and has_fault() in launch.h.
struct Fault {
  int* raised;          // on the device, where updates look at it
  FaultRecord* record;  // in mapped host memory, so that synchronizing needs no copy
  int message;
};

// Each "{}" in the message stands for the next of the numbers that the kernel reports.
Fault fault(ErrorKind kind = ErrorKind::Runtime, std::string_view message = {});

// Loads "cublasLt" or "nvrtc" once. Null if it is missing.
void* library_symbol(std::string_view library, const char* name);

}  // namespace mg::cuda
