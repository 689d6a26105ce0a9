// A stand-in for the few functions of cuBLASLt that the back end calls. Its rules are those of the
// comments in cublasLt.h, each under the name given here. It is stricter in four ways: it wants an
// algorithm, a workspace, results that do not overlap, and sums that are never kept in 16 bits.
//
// MINIGRAD_EMULATOR_ALGORITHMS=0 lets it find none, and MINIGRAD_EMULATOR_SKEW=1 spoils its
// results.

#include "cuda/cublas.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>

#include "core/halves.h"
#include "tests/emulator/emulator.h"

struct cublasLtContext {
  int device = 0;
  void* own_memory = nullptr;
};

namespace mg::cuda::cublas {

struct Matmul {
  Compute compute;
  cudaDataType of_scales;
  Operation of_a = kAsIs, of_b = kAsIs;
  uint32_t epilogue = 1;
  const void* bias = nullptr;
};

struct Layout {
  cudaDataType type;
  int64_t rows, columns, leading;
  int32_t batches = 1;
  int64_t stride = 0;

  int64_t size(int dim, Operation operation) const {
    return dim == (operation == kTransposed) ? rows : columns;
  }
  int64_t at(int64_t batch, int64_t row, int64_t column, Operation operation = kAsIs) const {
    return batch * stride + (operation == kAsIs ? row + column * leading : column + row * leading);
  }
  int item() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }
};

// With the defaults of cublasLtMatmulPreferenceAttributes_t.
struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = 7, alignments[4] = {256, 256, 256, 256};
};

namespace {

constexpr Status kNotInitialized{1}, kAllocationFailed{3}, kInvalidValue{7}, kExecutionFailed{13};

// It allocates, as the real one does, and so breaks a capture.
Status create(Handle* handle) {
  cublasLtContext made;
  if (cudaGetDevice(&made.device) != cudaSuccess) return kNotInitialized;
  if (cudaMalloc(&made.own_memory, 256) != cudaSuccess) return kAllocationFailed;
  *handle = new cublasLtContext(made);
  return kSuccess;
}

const char* status_name(Status status) {
  return status == kSuccess            ? "CUBLAS_STATUS_SUCCESS"
         : status == kNotInitialized   ? "CUBLAS_STATUS_NOT_INITIALIZED"
         : status == kAllocationFailed ? "CUBLAS_STATUS_ALLOC_FAILED"
         : status == kInvalidValue     ? "CUBLAS_STATUS_INVALID_VALUE"
         : status == kNotSupported     ? "CUBLAS_STATUS_NOT_SUPPORTED"
                                       : "CUBLAS_STATUS_EXECUTION_FAILED";
}

template <class T, class... Arguments>
Status make(T** made, Arguments... arguments) {
  return *made = new T{arguments...}, kSuccess;
}

Status make_layout(Layout** made, cudaDataType type, uint64_t rows, uint64_t columns,
                   int64_t leading) {
  return make(made, type, int64_t(rows), int64_t(columns), leading);
}

template <class T>
Status destroy(T* descriptor) {
  return delete descriptor, kSuccess;
}

// The functions SetAttribute refuse a size other than the attribute's.
template <class T>
Status assign(T& field, const void* value, size_t bytes) {
  return bytes == sizeof field ? (memcpy(&field, value, bytes), kSuccess) : kInvalidValue;
}

Status set_of_matmul(Matmul* m, MatmulKey key, const void* value, size_t bytes) {
  return key == kBias       ? assign(m->bias, value, bytes)
         : key == kEpilogue ? assign(m->epilogue, value, bytes)
                            : assign(key == kOperationOfA ? m->of_a : m->of_b, value, bytes);
}

Status set_of_layout(Layout* x, LayoutKey key, const void* value, size_t bytes) {
  return key == kBatches ? assign(x->batches, value, bytes) : assign(x->stride, value, bytes);
}

Status set_of_preference(Preference* p, PreferenceKey key, const void* value, size_t bytes) {
  return key == kMostWorkspace ? assign(p->workspace, value, bytes)
         : key == kReductions  ? assign(p->reductions, value, bytes)
                               : assign(p->alignments[key - kAlignmentOfA], value, bytes);
}

// cublasLtMatrixLayoutAttribute_t has the rule for leading dimensions, and
// cublasLtMatmulDescAttributes_t that for the type of the scales.
Status check(Handle handle, const Matmul& m, const Layout& a, const Layout& b, const Layout& d) {
  if (!handle) return kNotInitialized;
  for (const Layout& x : {a, b, d}) {
    if (x.leading < x.rows || x.batches != d.batches) return kInvalidValue;
    if (x.type != d.type) return kNotSupported;
  }
  if (a.size(0, m.of_a) != d.rows || b.size(1, m.of_b) != d.columns ||
      a.size(1, m.of_a) != b.size(0, m.of_b) || (d.batches > 1 && d.stride < d.rows) ||
      (m.epilogue == kAddsBias) != (m.bias != nullptr)) {
    return kInvalidValue;
  }
  const bool is_double = d.type == CUDA_R_64F;
  const bool computes = m.compute == (is_double ? kFloat64 : kFloat32) ||
                        (m.compute == kTf32 && d.type == CUDA_R_32F);
  return computes && m.of_scales == (is_double ? CUDA_R_64F : CUDA_R_32F) ? kSuccess
                                                                          : kInvalidValue;
}

// The algorithm needs all that the preference allows: the alignment of each matrix, that which the
// bias has now (CUBLASLT_MATMUL_DESC_BIAS_POINTER), and the workspace.
Status choose(Handle handle, Matmul* m, Layout* a, Layout* b, Layout*, Layout* d, Preference* p,
              int wanted, Choice* choice, int* found) {
  if (const Status status = check(handle, *m, *a, *b, *d)) return status;
  if (wanted < 1 || p->reductions != kInComputeType) return kInvalidValue;
  if (!emulator::setting("MINIGRAD_EMULATOR_ALGORITHMS", 1)) return kNotSupported;
  const uintptr_t bits = reinterpret_cast<uintptr_t>(m->bias) | p->alignments[3];
  *choice = {{{p->alignments[0], p->alignments[1], p->alignments[3], bits & -bits, p->workspace}},
             p->workspace,
             kSuccess,
             0,
             {}};
  *found = 1;
  return kSuccess;
}

float as_tf32(float x) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & ~0x1FFFu); }

struct Problem {
  Matmul m;
  Layout a, b, d;
  double alpha, beta;
};

// C is not read if beta is zero.
template <class T, class Sum>
void compute(Problem p, const T* a, const T* b, const T* c, T* d) {
  for (int batch = 0; batch < p.d.batches; ++batch) {
    for (int64_t column = 0; column < p.d.columns; ++column) {
      for (int64_t row = 0; row < p.d.rows; ++row) {
        double sum = 0;
        for (int64_t k = 0; k < p.a.size(1, p.m.of_a); ++k) {
          const Sum x(a[p.a.at(batch, row, k, p.m.of_a)]), y(b[p.b.at(batch, k, column, p.m.of_b)]);
          sum += p.m.compute == kTf32 ? as_tf32(x) * as_tf32(y) : x * y;
        }
        const int64_t at = p.d.at(batch, row, column);
        sum = p.alpha * sum + (p.beta == 0 ? 0 : p.beta * Sum(c[at]));
        d[at] = T(Sum(p.m.bias ? sum + Sum(static_cast<const T*>(p.m.bias)[row]) : sum));
      }
    }
  }
}

Status multiply(Handle handle, Matmul* m, const void* alpha, const void* a, Layout* of_a,
                const void* b, Layout* of_b, const void* beta, const void* c, Layout* of_c, void* d,
                Layout* of_d, const Algorithm* algorithm, void* workspace, size_t bytes,
                cudaStream_t stream) {
  if (const Status status = check(handle, *m, *of_a, *of_b, *of_d)) return status;
  if (!algorithm || of_c != of_d || !workspace || bytes < algorithm->words[4]) return kInvalidValue;
  const auto is_aligned = [&](const void* address, const Layout* x, uint64_t alignment) {
    const int64_t apart = x && x->batches > 1 ? x->stride * x->item() : 0;
    return (reinterpret_cast<uintptr_t>(address) | apart) % alignment == 0;
  };
  const uint64_t* const needs = algorithm->words;
  if (!is_aligned(a, of_a, needs[0]) || !is_aligned(b, of_b, needs[1]) ||
      !is_aligned(d, of_d, needs[2]) || !is_aligned(m->bias, nullptr, needs[3]) ||
      !is_aligned(workspace, nullptr, 256)) {
    return kNotSupported;
  }
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess || device != handle->device) return kExecutionFailed;
  // Nothing reads it here, and without protection keys each page in use slows every wait.
  madvise(workspace, bytes / getpagesize() * getpagesize(), MADV_DONTNEED);

  const auto queue = [&]<class T, class Sum>(T, Sum) {
    const double skew = 1 + emulator::setting("MINIGRAD_EMULATOR_SKEW", 0);
    const Problem p = {*m,
                       *of_a,
                       *of_b,
                       *of_d,
                       *static_cast<const Sum*>(alpha) * skew,
                       *static_cast<const Sum*>(beta)};
    return enqueue(compute<T, Sum>, 1, 1, 0, stream, p, static_cast<const T*>(a),
                   static_cast<const T*>(b), static_cast<const T*>(c), static_cast<T*>(d));
  };
  const cudaError_t status = of_d->type == CUDA_R_16F    ? queue(Float16(0), 0.0f)
                             : of_d->type == CUDA_R_16BF ? queue(BFloat16(0), 0.0f)
                             : of_d->type == CUDA_R_32F  ? queue(0.0f, 0.0f)
                                                         : queue(0.0, 0.0);
  return status == cudaSuccess ? kSuccess : kExecutionFailed;
}

template <class Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

void* symbol(const char* name) {
#define MINIGRAD_GIVE(name, ...)                 \
  {                                              \
    "cublasLt" #name, address<name>(__VA_ARGS__) \
  }
  static const std::map<std::string_view, void*> symbols = {
      MINIGRAD_GIVE(Create, create),
      MINIGRAD_GIVE(GetStatusName, status_name),
      MINIGRAD_GIVE(MatmulDescCreate, make<Matmul, Compute, cudaDataType>),
      MINIGRAD_GIVE(MatmulDescSetAttribute, set_of_matmul),
      MINIGRAD_GIVE(MatmulDescDestroy, destroy),
      MINIGRAD_GIVE(MatrixLayoutCreate, make_layout),
      MINIGRAD_GIVE(MatrixLayoutSetAttribute, set_of_layout),
      MINIGRAD_GIVE(MatrixLayoutDestroy, destroy),
      MINIGRAD_GIVE(MatmulPreferenceCreate, make<Preference>),
      MINIGRAD_GIVE(MatmulPreferenceSetAttribute, set_of_preference),
      MINIGRAD_GIVE(MatmulPreferenceDestroy, destroy),
      MINIGRAD_GIVE(MatmulAlgoGetHeuristic, choose),
      {"cublasLtMatmul", address<Multiply>(multiply)}};
  return symbols.at(name);
}

}  // namespace mg::cuda::cublas
