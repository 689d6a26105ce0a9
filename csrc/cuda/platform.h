#pragma once

// The one seam between the two builds of this folder: nvcc's, and the host compiler's over the
// emulator in csrc/tests/emulator. Both give the runtime API, the built-ins of device code, and:
//
//   cudaError_t enqueue(kernel, blocks, threads, shared_bytes, stream, arguments...)
//   T* shared<T>()   the block's shared memory; kernels declare none of their own
#ifdef MINIGRAD_CUDA_EMULATED
#include "tests/emulator/platform.h"
#else
#include <cuda_runtime.h>

#include <type_traits>

namespace mg::cuda {

template <class... Parameters>
cudaError_t enqueue(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                    cudaStream_t stream, std::type_identity_t<Parameters>... arguments) {
  void* addresses[] = {&arguments..., nullptr};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, addresses,
                          shared_bytes, stream);
}

template <class T>
__device__ T* shared() {
  extern __shared__ __align__(16) unsigned char memory[];
  return reinterpret_cast<T*>(memory);
}

}  // namespace mg::cuda
#endif
