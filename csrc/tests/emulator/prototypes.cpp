// Compiles only if our declarations of cuBLASLt and NVRTC agree with NVIDIA's headers. It is
// compiled apart, since the emulator is built where those are missing.

#include <cublasLt.h>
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
template <class T>
struct Theirs<const T> : std::type_identity<const TheirType<T>> {};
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
struct Theirs<cublas::Epilogue> : std::type_identity<cublasLtEpilogue_t> {};
template <>
struct Theirs<cublas::Reduction> : std::type_identity<cublasLtReductionScheme_t> {};
template <>
struct Theirs<cublas::MatmulKey> : std::type_identity<cublasLtMatmulDescAttributes_t> {};
template <>
struct Theirs<cublas::LayoutKey> : std::type_identity<cublasLtMatrixLayoutAttribute_t> {};
template <>
struct Theirs<cublas::PreferenceKey> : std::type_identity<cublasLtMatmulPreferenceAttributes_t> {};
template <>
struct Theirs<cublas::Matmul> : std::type_identity<cublasLtMatmulDescOpaque_t> {};
template <>
struct Theirs<cublas::Layout> : std::type_identity<cublasLtMatrixLayoutOpaque_t> {};
template <>
struct Theirs<cublas::Preference> : std::type_identity<cublasLtMatmulPreferenceOpaque_t> {};
template <>
struct Theirs<cublas::Choice> : std::type_identity<cublasLtMatmulHeuristicResult_t> {};
template <>
struct Theirs<cublas::Algorithm> : std::type_identity<cublasLtMatmulAlgo_t> {};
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

static_assert(declares<cublas::Create>(cublasLtCreate));
static_assert(declares<cublas::GetStatusName>(cublasLtGetStatusName));
static_assert(declares<cublas::MatmulDescCreate>(cublasLtMatmulDescCreate));
static_assert(declares<cublas::MatmulDescSetAttribute>(cublasLtMatmulDescSetAttribute));
static_assert(declares<cublas::MatmulDescDestroy>(cublasLtMatmulDescDestroy));
static_assert(declares<cublas::MatrixLayoutCreate>(cublasLtMatrixLayoutCreate));
static_assert(declares<cublas::MatrixLayoutSetAttribute>(cublasLtMatrixLayoutSetAttribute));
static_assert(declares<cublas::MatrixLayoutDestroy>(cublasLtMatrixLayoutDestroy));
static_assert(declares<cublas::MatmulPreferenceCreate>(cublasLtMatmulPreferenceCreate));
static_assert(declares<cublas::MatmulPreferenceSetAttribute>(cublasLtMatmulPreferenceSetAttribute));
static_assert(declares<cublas::MatmulPreferenceDestroy>(cublasLtMatmulPreferenceDestroy));
static_assert(declares<cublas::MatmulAlgoGetHeuristic>(cublasLtMatmulAlgoGetHeuristic));
static_assert(declares<cublas::Multiply>(cublasLtMatmul));
static_assert(sizeof(cublas::Algorithm) == sizeof(cublasLtMatmulAlgo_t));
static_assert(sizeof(cublas::Choice) == sizeof(cublasLtMatmulHeuristicResult_t));
static_assert(offsetof(cublas::Choice, status) == offsetof(cublasLtMatmulHeuristicResult_t, state));
static_assert(equal(cublas::kSuccess, CUBLAS_STATUS_SUCCESS));
static_assert(equal(cublas::kAsIs, CUBLAS_OP_N));
static_assert(equal(cublas::kTransposed, CUBLAS_OP_T));
static_assert(equal(cublas::kFloat32, CUBLAS_COMPUTE_32F));
static_assert(equal(cublas::kFloat64, CUBLAS_COMPUTE_64F));
static_assert(equal(cublas::kTf32, CUBLAS_COMPUTE_32F_FAST_TF32));
static_assert(equal(cublas::kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED));
static_assert(equal(cublas::kAddsBias, CUBLASLT_EPILOGUE_BIAS));
static_assert(equal(cublas::kInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
static_assert(equal(cublas::kOperationOfA, CUBLASLT_MATMUL_DESC_TRANSA));
static_assert(equal(cublas::kOperationOfB, CUBLASLT_MATMUL_DESC_TRANSB));
static_assert(equal(cublas::kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE));
static_assert(equal(cublas::kBias, CUBLASLT_MATMUL_DESC_BIAS_POINTER));
static_assert(equal(cublas::kBatches, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT));
static_assert(equal(cublas::kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET));
static_assert(equal(cublas::kMostWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES));
static_assert(equal(cublas::kReductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK));
static_assert(equal(cublas::kAlignmentOfA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES));
static_assert(equal(cublas::kAlignmentOfB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES));
static_assert(equal(cublas::kAlignmentOfC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES));
static_assert(equal(cublas::kAlignmentOfD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES));

static_assert(declares<nvrtc::Version>(nvrtcVersion));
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
