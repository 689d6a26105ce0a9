#include "cpu/simd/layer_norm.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/kernel.h"
#include "core/rescaling.h"
#include "cpu/axes.h"
#include "cpu/blocked.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Elements per task: about 10 us of work, against 1 us to hand it to another thread.
constexpr int64_t kGrain = 1 << 15;
// These two keep the partial sums few and small beside the data.
constexpr int64_t kMostParts = 64;
constexpr int64_t kLeastPerPart = 64;

template <class T>
T largest_size(const T* x, int64_t count) {
  T largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(x[i]));
  return largest;
}

// Scratch holds two sums per part and column if the weight and the bias need gradients, then a
// dense copy of each input that is not contiguous.
struct RowParts : Prepared {
  int64_t rows, length = 1, part_rows, parts;
  size_t copy_at[3];
  std::vector<int64_t> strides;  // of a dense x
};

std::shared_ptr<const Prepared> prepare_layer_norm(const Call& call) {
  const Array& out = call.out[0];
  auto p = std::make_shared<RowParts>();
  for (int64_t size : out.shape.last(call.attrs[kLayerNorm.shape].size())) p->length *= size;
  p->strides.assign(out.rank(), 1);
  for (int d = out.rank() - 1; d > 0; --d) p->strides[d - 1] = p->strides[d] * out.shape[d];
  const int64_t length = std::max<int64_t>(p->length, 1), item = item_size(out.dtype);
  const bool sums = call.out.size() > 1;
  p->rows = out.numel() / length;
  p->part_rows = ceil_div(kGrain, length);
  if (sums) p->part_rows = std::max({p->part_rows, kLeastPerPart, ceil_div(p->rows, kMostParts)});
  p->parts = ceil_div(p->rows, p->part_rows);
  p->scratch_bytes = sums * p->parts * 2 * length * item;
  for (int i = 0; i < 3; ++i) {
    p->copy_at[i] = p->scratch_bytes;
    if (!call.in[i].is_contiguous()) p->scratch_bytes += call.in[i].numel() * item;
  }
  return p;
}

// A row whose squares would not fit is rescaled into the result, and normalized there.
template <class T>
void normalize_rows(LayerRows<T> rest) {
  const auto normalize = loops_for<T>(layer_norm_table());
  const auto skip = [&](int64_t rows) {
    rest.rows -= rows, rest.out += rows * rest.length, rest.x += rows * rest.length;
    if (rest.grad) rest.grad += rows * rest.length;
  };
  for (T variance = 0; skip(normalize(rest, &variance)), rest.rows > 0; skip(1)) {
    LayerRows<T> row = rest;
    const T unit = unit_to_retry<T>(variance, largest_size(row.x, row.length), row.epsilon);
    const auto rescaled = [&](T x) { return x * unit; };
    std::transform(row.x, row.x + row.length, row.out, rescaled);
    row.x = row.out, row.rows = 1, row.epsilon = row.epsilon * unit * unit;
    normalize(row, nullptr);
    if (row.grad) std::transform(row.out, row.out + row.length, row.out, rescaled);
  }
}

template <class T>
void normalize_layers(const Call& call, bool backward) {
  const RowParts& p = call.prepared_as<RowParts>();
  const T* in[3] = {};
  for (int i = 0; i < 3; ++i) {
    Array dense = call.in[i];
    if (!dense.is_contiguous()) {
      dense.data = call.scratch + p.copy_at[i];
      dense.strides = std::span(p.strides).last(dense.rank());
      copy(dense, call.in[i]);
    }
    if (dense.defined) in[i] = dense.as<T>();
  }
  T* const sums = call.out.size() > 1 ? reinterpret_cast<T*>(call.scratch) : nullptr;
  parallel_for(p.rows, p.part_rows, [&](int64_t begin, int64_t end) {
    const int64_t at = begin * p.length;
    T* const own = sums ? sums + begin / p.part_rows * 2 * p.length : nullptr;
    if (own) std::fill_n(own, 2 * p.length, T{0});
    normalize_rows<T>({call.out[0].as<T>() + at, in[0] + at, in[1], backward ? nullptr : in[2],
                       backward ? in[2] + at : nullptr, own, end - begin, p.length,
                       static_cast<T>(call.attrs[kLayerNorm.eps]), call.attrs[kLayerNorm.centred]});
  });
  for (size_t i = 1; i < call.out.size(); ++i) {
    T* const total = call.out[i].as<T>();
    std::fill_n(total, p.length, T{0});
    for (int64_t part = 0; part < p.parts; ++part) {
      for (int64_t j = 0; j < p.length; ++j) total[j] += sums[(2 * part + i - 1) * p.length + j];
    }
  }
}

template <bool backward>
void layer_norm(const Call& call) {
  dispatch_floating(call.out[0].dtype, [&]<class T>() { normalize_layers<T>(call, backward); });
}

}  // namespace

static const Registration kernels([] {
  register_widening("layer_norm", {layer_norm<false>, prepare_layer_norm});
  register_widening("layer_norm_backward", {layer_norm<true>, prepare_layer_norm});
});

}  // namespace mg::cpu
