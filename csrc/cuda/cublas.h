#pragma once

#include <library_types.h>

#include "cuda/runtime.h"

struct cublasContext;

// What we use of cuBLAS, declared here so that building needs none of it.
// csrc/tests/emulator/prototypes.cpp compares this with the real header.
namespace mg::cuda::cublas {

using Handle = cublasContext*;
enum Status : int { kSuccess = 0 };
enum Operation : int { kAsIs = 0, kTransposed = 1 };
enum Compute : int { kFloat32 = 68, kFloat64 = 70, kTf32 = 77 };
enum Algorithm : int { kAnyAlgorithm = -1 };

using Create = Status(Handle*);
using SetStream = Status(Handle, cudaStream_t);
using SetWorkspace = Status(Handle, void*, size_t);
using GetStatusName = const char*(Status);
// Each matrix comes with its type, its leading dimension, and the distance to the batch's next.
using Gemm = Status(Handle, Operation, Operation, int m, int n, int k, const void* alpha,
                    const void* a, cudaDataType, int, long long, const void* b, cudaDataType, int,
                    long long, const void* beta, void* c, cudaDataType, int, long long, int batches,
                    Compute, Algorithm);

// The real library cannot read the emulator's memory, so that build has a stand-in.
#ifdef MINIGRAD_CUDA_EMULATED
void* symbol(const char* name);
#else
inline void* symbol(const char* name) { return library_symbol("cublas", name); }
#endif

struct Library {
  Create* create = reinterpret_cast<Create*>(symbol("cublasCreate_v2"));
  SetStream* set_stream = reinterpret_cast<SetStream*>(symbol("cublasSetStream_v2"));
  SetWorkspace* set_workspace = reinterpret_cast<SetWorkspace*>(symbol("cublasSetWorkspace_v2"));
  GetStatusName* status_name = reinterpret_cast<GetStatusName*>(symbol("cublasGetStatusName"));
  Gemm* gemm = reinterpret_cast<Gemm*>(symbol("cublasGemmStridedBatchedEx"));

  bool is_complete() const { return create && set_stream && set_workspace && status_name && gemm; }
};

}  // namespace mg::cuda::cublas
