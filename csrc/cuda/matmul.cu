#include <climits>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>

#include "core/allocator.h"
#include "cuda/axes.h"
#include "cuda/copies.h"
#include "cuda/cublas.h"
#include "cuda/gemm.h"

namespace mg::cuda {
namespace {

// Where the matrices of one operand are. Lines and steps are as in tile.h.
struct Stack {
  Axes<1> batches;
  int64_t line_stride, step_stride;
};

template <class T>
struct Matrices : Matrix<T> {
  __device__ int64_t line(int64_t batch, int64_t i) const {
    return batches(batch)[0] + i * this->line_stride;
  }

  Axes<1> batches;
};

// A matrix as cuBLAS takes it: column-major, perhaps after a transpose.
struct ColumnMajor {
  cublas::Operation operation;
  int leading;
};

std::optional<ColumnMajor> column_major(int64_t rows, int64_t row_stride, int64_t columns,
                                        int64_t column_stride) {
  for (cublas::Operation operation : {cublas::kAsIs, cublas::kTransposed}) {
    const int64_t leading = columns == 1 ? rows : column_stride;
    if ((rows == 1 || row_stride == 1) && rows <= leading && leading <= INT_MAX)
      return ColumnMajor{operation, static_cast<int>(leading)};
    std::swap(rows, columns), std::swap(row_stride, column_stride);
  }
  return {};
}

// Its results are column-major, so cuBLAS computes C' = B' A'.
struct CublasCall {
  cublas::Library library;
  ColumnMajor a, b, c;
  cublas::Compute compute;
};

struct MatmulPlan : Prepared {
  ProductShape shape;
  Stack a, b, c;
  std::optional<CublasCall> cublas;
};

void lay_out(MatmulPlan& p, const Call& call) {
  const Array &a = call.in[0], &b = call.in[1], &c = call.out[0];
  const auto stride = [](const Array& x, int from_end) -> int64_t {
    const int d = x.rank() - from_end;
    return d >= 0 && x.shape[d] != 1 ? x.strides[d] : 0;
  };
  const int transpose_a = call.attrs[kMatmul.transpose_a],
            transpose_b = call.attrs[kMatmul.transpose_b];
  ProductShape& s = p.shape;
  s = {1, c.shape[c.rank() - 2], c.shape[c.rank() - 1], a.shape[a.rank() - 1 - transpose_a]};
  p.a = {{}, stride(a, 2 - transpose_a), stride(a, 1 + transpose_a)};
  p.b = {{}, stride(b, 1 + transpose_b), stride(b, 2 - transpose_b)};
  p.c = {{}, stride(c, 2), stride(c, 1)};
  for (int d = 3; d <= c.rank(); ++d) {
    const int64_t size = c.shape[c.rank() - d];
    // Matrices that share their B become more rows of one.
    if (s.batches == 1 && stride(b, d) == 0) {
      if (s.rows == 1) p.a.line_stride = stride(a, d), p.c.line_stride = stride(c, d);
      if (stride(a, d) == s.rows * p.a.line_stride && stride(c, d) == s.rows * p.c.line_stride) {
        s.rows *= size;
        continue;
      }
    }
    s.batches *= size;
    p.a.batches.add(size, {stride(a, d)});
    p.b.batches.add(size, {stride(b, d)});
    p.c.batches.add(size, {stride(c, d)});
  }
}

std::optional<CublasCall> for_cublas(const MatmulPlan& p, DType dtype) {
  static const bool wanted = [] {
    const char* text = std::getenv("MINIGRAD_CUDA_CUBLAS");
    return !text || std::strcmp(text, "0") != 0;
  }();
  const ProductShape& s = p.shape;
  const auto [least, most] = std::minmax({s.batches, s.rows, s.columns, s.depth});
  if (!wanted || !is_floating(dtype) || least == 0 || most > INT_MAX) return {};
  if (std::max({p.a.batches.rank, p.b.batches.rank, p.c.batches.rank}) > 1) return {};
  const auto a = column_major(s.depth, p.a.step_stride, s.rows, p.a.line_stride);
  const auto b = column_major(s.columns, p.b.line_stride, s.depth, p.b.step_stride);
  const auto c = column_major(s.columns, p.c.step_stride, s.rows, p.c.line_stride);
  if (!a || !b || !c || c->operation != cublas::kAsIs) return {};
  // Not a static, whose guard would be held while finding the library takes the GIL.
  const cublas::Library library;
  if (!library.is_complete()) return {};
  const cublas::Compute single = allow_tf32 ? cublas::kTf32 : cublas::kFloat32;
  return CublasCall{library, *a, *b, *c, dtype == DType::Float64 ? cublas::kFloat64 : single};
}

// A device has one stream, so its threads lose nothing by taking turns with one handle and one
// workspace. A plan's first run makes them, so they exist whichever thread captures it later. They
// are never freed, since graphs hold the workspace's address.
struct {
  std::mutex mutex;
  cublas::Handle handle = nullptr;
  void* workspace = nullptr;
} cublas_states[kMaxGpus];
constexpr size_t kWorkspaceBytes = 32 << 20;  // NVIDIA's advice for Hopper

template <class T>
void run_cublas(const MatmulPlan& p, const Call& call, cudaDataType type) {
  const auto& [library, a, b, c, compute] = *p.cublas;
  const auto expect_success = [name = library.status_name](cublas::Status status, const char* in) {
    if (status != cublas::kSuccess) fail("cuBLAS: ", name(status), ", in ", in);
  };
  if (call.in[2].defined) copy(call.out[0], call.in[2]);

  auto& [mutex, handle, workspace] = cublas_states[call.device.index];
  const std::lock_guard lock(mutex);
  if (!handle) empty_cache(call.device);  // which may hold the room that cuBLAS needs
  if (!workspace) MINIGRAD_CHECK(cudaMalloc(&workspace, kWorkspaceBytes));
  if (cublas::Handle made = nullptr; !handle)
    expect_success(library.create(&made), "cublasCreate"), handle = made;
  // Setting the stream resets the workspace.
  expect_success(library.set_stream(handle, stream()), "cublasSetStream");
  expect_success(library.set_workspace(handle, workspace, kWorkspaceBytes), "cublasSetWorkspace");

  const ProductShape& s = p.shape;
  const T alpha = 1, beta = call.in[2].defined;
  const auto apart = [](const Stack& x) { return x.batches.strides[0][0]; };
  expect_success(library.gemm(handle, b.operation, a.operation, s.columns, s.rows, s.depth, &alpha,
                              call.in[1].data, type, b.leading, apart(p.b), call.in[0].data, type,
                              a.leading, apart(p.a), &beta, call.out[0].data, type, c.leading,
                              apart(p.c), s.batches, compute, cublas::kAnyAlgorithm),
                 "a matrix product");
}

// Calls body(product). The sign of an integer does not change the bits of a product that wraps.
template <class Body>
void with_product(const MatmulPlan& p, const Call& call, const Body& body) {
  const Array &bias = call.in[2], &c = call.out[0];
  const auto as = [&]<class T>(T) {
    const auto of = [](const Stack& x, const Array& array) {
      return Matrices<T>{{array.as<T>(), x.line_stride, x.step_stride}, x.batches};
    };
    const auto added = bias.defined ? Matrix<T>{bias.as<T>(), 0, bias.strides[0]} : Matrix<T>{};
    body(Product<T, Matrices<T>, Matrices<T>>{p.shape, of(p.a, call.in[0]), of(p.b, call.in[1]),
                                              of(p.c, c), added});
  };
  if (is_floating(c.dtype)) return c.dtype == DType::Float32 ? as(0.0f) : as(0.0);
  if (item_size(c.dtype) > 2) return c.dtype == DType::Int32 ? as(uint32_t{}) : as(uint64_t{});
  c.dtype == DType::Int16 ? as(uint16_t{}) : as(uint8_t{});
}

std::shared_ptr<const Prepared> plan_matmul(const Call& call) {
  auto plan = std::make_shared<MatmulPlan>();
  lay_out(*plan, call);
  plan->cublas = for_cublas(*plan, call.out[0].dtype);
  if (!plan->cublas)
    with_product(*plan, call, [&](auto p) { plan->scratch_bytes = Schedule(p).scratch_bytes; });
  return plan;
}

void run_matmul(const Call& call) {
  const MatmulPlan& p = call.prepared_as<MatmulPlan>();
  if (!p.cublas)
    return with_product(p, call, [&](const auto& product) { multiply(product, call.scratch); });
  call.out[0].dtype == DType::Float32 ? run_cublas<float>(p, call, CUDA_R_32F)
                                      : run_cublas<double>(p, call, CUDA_R_64F);
}

}  // namespace

static const Registration kernels([] {
  register_kernel("matmul", DeviceType::CUDA, {run_matmul, plan_matmul});
});

}  // namespace mg::cuda
