#include <climits>
#include <optional>

#include "cuda/axes.h"
#include "cuda/gemm.h"
#include "cuda/library_product.h"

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

// One with dense rows is the transpose of a column-major matrix.
std::optional<LibraryProduct::Operand> column_major(const Stack& x, int64_t rows,
                                                    int64_t row_stride, int64_t columns,
                                                    int64_t column_stride) {
  for (bool is_transposed : {false, true}) {
    const int64_t leading = columns == 1 ? rows : column_stride;
    if ((rows == 1 || row_stride == 1) && rows <= leading && leading <= INT_MAX)
      return LibraryProduct::Operand{is_transposed, leading, x.batches.strides[0][0]};
    std::swap(rows, columns), std::swap(row_stride, column_stride);
  }
  return {};
}

struct MatmulPlan : Prepared {
  ProductShape shape;
  Stack a, b, c;
  std::unique_ptr<const LibraryProduct> library;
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

// Its results are column-major, so the library computes C' = B' A'.
std::unique_ptr<const LibraryProduct> for_library(const MatmulPlan& p, const Call& call) {
  const ProductShape& s = p.shape;
  const Array& bias = call.in[2];
  const DType dtype = call.out[0].dtype;
  const auto [least, most] = std::minmax({s.batches, s.rows, s.columns, s.depth});
  if (!is_floating(dtype) || least == 0 || most > INT_MAX) return {};
  if (bias.defined && (bias.dtype != dtype || !bias.is_contiguous())) return {};
  if (std::max({p.a.batches.rank, p.b.batches.rank, p.c.batches.rank}) > 1) return {};
  const auto a = column_major(p.a, s.depth, p.a.step_stride, s.rows, p.a.line_stride);
  const auto b = column_major(p.b, s.columns, p.b.line_stride, s.depth, p.b.step_stride);
  const auto c = column_major(p.c, s.columns, p.c.step_stride, s.rows, p.c.line_stride);
  if (!a || !b || !c || c->is_transposed) return {};
  return LibraryProduct::make(
      {dtype, s.batches, s.columns, s.rows, s.depth, *b, *a, *c, bias.defined});
}

// Calls body(product). The sign of an integer does not change the bits of a product that wraps.
template <class Body>
void with_product(const MatmulPlan& p, const Call& call, const Body& body) {
  const Array &bias = call.in[2], &c = call.out[0];
  const auto as = [&]<class T>(T) {
    const auto of = [](const Stack& x, const Array& array) {
      return Matrices<T>{{array, x.line_stride, x.step_stride}, x.batches};
    };
    const auto added = bias.defined ? Matrix<T>{bias, 0, bias.strides[0]} : Matrix<T>{};
    body(Product<T, Matrices<T>, Matrices<T>>{p.shape, of(p.a, call.in[0]), of(p.b, call.in[1]),
                                              of(p.c, c), added});
  };
  if (is_floating(c.dtype)) return c.dtype == DType::Float64 ? as(0.0) : as(0.0f);
  if (item_size(c.dtype) > 2) return c.dtype == DType::Int32 ? as(uint32_t{}) : as(uint64_t{});
  c.dtype == DType::Int16 ? as(uint16_t{}) : as(uint8_t{});
}

std::shared_ptr<const Prepared> plan_matmul(const Call& call) {
  auto plan = std::make_shared<MatmulPlan>();
  lay_out(*plan, call);
  plan->library = for_library(*plan, call);
  with_product(*plan, call, [&](auto p) { plan->scratch_bytes = Schedule(p).scratch_bytes; });
  return plan;
}

void run_matmul(const Call& call) {
  const MatmulPlan& p = call.prepared_as<MatmulPlan>();
  const auto& in = call.in;
  if (p.library &&
      p.library->run(call.device, in[1].data, in[0].data, in[2].data, call.out[0].data))
    return;
  with_product(p, call, [&](const auto& product) { multiply(product, call.scratch); });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("matmul", DeviceType::CUDA, {run_matmul, plan_matmul, kAllDTypes});
});

}  // namespace mg::cuda
