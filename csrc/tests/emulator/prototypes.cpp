// Compiles only if our declarations of cuBLAS and NVRTC agree with NVIDIA's headers. It is a target
// of its own, since the emulator is built where those are missing.

#include <cublas_v2.h>
#include <nvrtc.h>

#include <type_traits>

#include "cuda/cublas.h"
#include "cuda/nvrtc.h"

namespace mg::cuda {
namespace {

// NVIDIA's type for one of ours.
template <class T>
struct Theirs : std::type_identity<T> {};
template <class T>
using TheirType = typename Theirs<T>::type;
template <class T>
struct Theirs<T*> : std::type_identity<TheirType<T>*> {};
template <class Result, class... Parameters>
struct Theirs<Result(Parameters...)>
    : std::type_identity<TheirType<Result>(TheirType<Parameters>...)> {};
template <>
struct Theirs<cublas::Status> : std::type_identity<cublasStatus_t> {};
template <>
struct Theirs<cublas::Operation> : std::type_identity<cublasOperation_t> {};
template <>
struct Theirs<cublas::Compute> : std::type_identity<cublasComputeType_t> {};
template <>
struct Theirs<cublas::Algorithm> : std::type_identity<cublasGemmAlgo_t> {};
template <>
struct Theirs<nvrtc::Result> : std::type_identity<nvrtcResult> {};
template <>
struct Theirs<nvrtc::Program> : std::type_identity<nvrtcProgram> {};

// A call compiles only if the function, or one of its overloads, has exactly that type.
template <class Ours>
constexpr bool declares(TheirType<Ours>*) {
  return true;
}

template <class Ours>
constexpr bool equal(Ours ours, TheirType<Ours> theirs) {
  return sizeof ours == sizeof theirs && static_cast<int>(ours) == static_cast<int>(theirs);
}

static_assert(declares<cublas::Create>(cublasCreate_v2));
static_assert(declares<cublas::SetStream>(cublasSetStream_v2));
static_assert(declares<cublas::SetWorkspace>(cublasSetWorkspace_v2));
static_assert(declares<cublas::GetStatusName>(cublasGetStatusName));
static_assert(declares<cublas::Gemm>(cublasGemmStridedBatchedEx));
static_assert(equal(cublas::kSuccess, CUBLAS_STATUS_SUCCESS));
static_assert(equal(cublas::kAsIs, CUBLAS_OP_N));
static_assert(equal(cublas::kTransposed, CUBLAS_OP_T));
static_assert(equal(cublas::kFloat32, CUBLAS_COMPUTE_32F));
static_assert(equal(cublas::kFloat64, CUBLAS_COMPUTE_64F));
static_assert(equal(cublas::kTf32, CUBLAS_COMPUTE_32F_FAST_TF32));
static_assert(equal(cublas::kAnyAlgorithm, CUBLAS_GEMM_DEFAULT));

static_assert(declares<nvrtc::CreateProgram>(nvrtcCreateProgram));
static_assert(declares<nvrtc::CompileProgram>(nvrtcCompileProgram));
static_assert(declares<nvrtc::DestroyProgram>(nvrtcDestroyProgram));
static_assert(declares<nvrtc::GetCUBINSize>(nvrtcGetCUBINSize));
static_assert(declares<nvrtc::GetCUBIN>(nvrtcGetCUBIN));
static_assert(declares<nvrtc::GetProgramLogSize>(nvrtcGetProgramLogSize));
static_assert(declares<nvrtc::GetProgramLog>(nvrtcGetProgramLog));
static_assert(declares<nvrtc::GetErrorString>(nvrtcGetErrorString));
static_assert(equal(nvrtc::kSuccess, NVRTC_SUCCESS));
static_assert(equal(nvrtc::kCompilationFailed, NVRTC_ERROR_COMPILATION));

}  // namespace
}  // namespace mg::cuda
