#pragma once

#include <library_types.h>

#include "cuda/runtime.h"

struct cublasLtContext;

// What we use of cuBLASLt, declared here so that building needs none of it.
// csrc/tests/emulator/prototypes.cpp compares this with the real header.
namespace mg::cuda::cublas {

using Handle = cublasLtContext*;
// Descriptors, which only the library looks into.
struct Matmul;
struct Layout;
struct Preference;

enum Status : int { kSuccess = 0, kNotSupported = 15 };
enum Operation : int { kAsIs = 0, kTransposed = 1 };
enum Compute : int { kFloat32 = 68, kFloat64 = 70, kTf32 = 77 };
enum Epilogue : int { kAddsBias = 4 };
enum Reduction : int { kInComputeType = 2 };
enum MatmulKey : int { kOperationOfA = 3, kOperationOfB = 4, kEpilogue = 7, kBias = 8 };
enum LayoutKey : int { kBatches = 5, kBatchStride = 6 };
enum PreferenceKey : int {
  kMostWorkspace = 1,
  kReductions = 3,
  kAlignmentOfA = 5,
  kAlignmentOfB = 6,
  kAlignmentOfC = 7,
  kAlignmentOfD = 8
};

struct Algorithm {
  uint64_t words[8];
};
struct Choice {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status status;
  float waves;
  int reserved[4];
};

using Create = Status(Handle*);
using GetStatusName = const char*(Status);
using MatmulDescCreate = Status(Matmul**, Compute, cudaDataType of_scales);
using MatmulDescSetAttribute = Status(Matmul*, MatmulKey, const void*, size_t);
using MatmulDescDestroy = Status(Matmul*);
using MatrixLayoutCreate = Status(Layout**, cudaDataType, uint64_t rows, uint64_t columns,
                                  int64_t leading);
using MatrixLayoutSetAttribute = Status(Layout*, LayoutKey, const void*, size_t);
using MatrixLayoutDestroy = Status(Layout*);
using MatmulPreferenceCreate = Status(Preference**);
using MatmulPreferenceSetAttribute = Status(Preference*, PreferenceKey, const void*, size_t);
using MatmulPreferenceDestroy = Status(Preference*);
using MatmulAlgoGetHeuristic = Status(Handle, Matmul*, Layout* a, Layout* b, Layout* c, Layout* d,
                                      Preference*, int wanted, Choice*, int* found);
// D = alpha A B + beta C, and then the epilogue.
using Multiply = Status(Handle, Matmul*, const void* alpha, const void* a, Layout*, const void* b,
                        Layout*, const void* beta, const void* c, Layout*, void* d, Layout*,
                        const Algorithm*, void* workspace, size_t, cudaStream_t);

// The real library cannot read the emulator's memory, so that build has a stand-in.
#ifdef MINIGRAD_CUDA_EMULATED
void* symbol(const char* name);
#else
inline void* symbol(const char* name) { return library_symbol("cublasLt", name); }
#endif

}  // namespace mg::cuda::cublas
