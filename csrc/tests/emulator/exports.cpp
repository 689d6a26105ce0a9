#include "tests/emulator/emulator.h"

// What tests/cuda/emulated/emulator.py calls: the counters, and enough to play another library.
#pragma GCC visibility push(default)
extern "C" {

const mg::emulator::Counters* minigrad_emulator_counters() { return &mg::emulator::counters; }

const char* minigrad_emulator_error_name(cudaError_t error) { return cudaGetErrorName(error); }
int minigrad_emulator_get_device(int* index) { return cudaGetDevice(index); }
int minigrad_emulator_set_device(int index) { return cudaSetDevice(index); }
int minigrad_emulator_malloc(void** data, size_t bytes) { return cudaMalloc(data, bytes); }
int minigrad_emulator_free(void* data) { return cudaFree(data); }

int minigrad_emulator_memcpy_async(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

int minigrad_emulator_memset_async(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemsetAsync(to, value, bytes, stream);
}

int minigrad_emulator_stream_create(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithFlags(stream, flags);
}

int minigrad_emulator_stream_synchronize(cudaStream_t stream) {
  return cudaStreamSynchronize(stream);
}
}
#pragma GCC visibility pop
