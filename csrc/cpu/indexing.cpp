#include <atomic>
#include <cstring>

#include "core/error.h"
#include "core/kernel.h"
#include "cpu/axes.h"
#include "cpu/simd/rows.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Elements per task: 5 us if whole rows are copied, and several times that if not.
constexpr int64_t kGrain = 1 << 15;

// Raises unless every index is in [least, size). Kernels only note a stray index as they go, which
// saves a pass, and then call this to name the first.
template <ErrorKind kind>
void check_indices(std::string_view prefix, const Array& index, int64_t least, int64_t size,
                   int64_t dim) {
  Axes<1> axes;
  for (int d = index.rank() - 1; d >= 0; --d) {
    if (index.strides[d] != 0) axes.add(index.shape[d], {index.strides[d]});
  }
  axes.for_each_run(0, axes.count(), [&](const auto& offset, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t value = index.as<int64_t>()[offset[0] + i * axes.inner().strides[0]];
      if (value < least || value >= size) {
        fail<kind>(prefix, "index ", value, " is out of range for dimension ", dim, " of size ",
                   size);
      }
    }
  });
}

enum class Transfer { Gather, Scatter, ScatterAdd };

template <class T>
T add(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return a + b;
  } else {
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  }
}

template <class T>
void add_row(T* __restrict to, const T* __restrict from, int64_t count) {
  constexpr int64_t kBlock = 16 / sizeof(T);  // a loop of one vector is vectorized even at -O2
  int64_t i = 0;
  for (; i + kBlock <= count; i += kBlock) {
    for (int64_t j = 0; j < kBlock; ++j) to[i + j] = add(to[i + j], from[i + j]);
  }
  for (; i < count; ++i) to[i] = add(to[i], from[i]);
}

// Moves elements between `table`, whose dimensions from `dim` to `last` the indices address as one,
// and `values`, which has the shape of the indices.
struct Indexing {
  const Array &index, &table, &values;
  int64_t dim, last;
  Axes<3> axes;
  Axes<3>::Offsets origin = {};

  // With `cut`, it covers only the positions from `begin` to `end` along that dimension.
  Indexing(const Array& index, const Array& table, const Array& values, int64_t dim, int cut = -1,
           int64_t begin = 0, int64_t end = 0)
      : index(index),
        table(table),
        values(values),
        dim(dim),
        last(dim + table.rank() - index.rank()) {
    for (int d = index.rank() - 1; d >= 0; --d) {
      const int64_t stride = d == dim ? 0 : table.strides[d < dim ? d : d + last - dim];
      axes.add(d == cut ? end - begin : index.shape[d],
               {index.strides[d], stride, values.strides[d]});
      if (d == cut) origin = {begin * index.strides[d], begin * stride, begin * values.strides[d]};
    }
  }

  // Returns whether all indices were in range. It skips the others.
  template <Transfer transfer, class T>
  [[gnu::flatten]] bool run(int64_t begin, int64_t end) const {
    const Axes<3>::Offsets steps = axes.inner().strides;
    const int64_t stride = table.strides[dim];
    uint64_t size = 1;
    for (int64_t d = dim; d <= last; ++d) size *= table.shape[d];
    bool valid = true;
    const auto locate = [this, stride, merged = last > dim](int64_t position) {
      if (transfer != Transfer::Scatter || !merged) return position * stride;
      int64_t offset = 0;
      for (int64_t d = last; d > dim; position /= table.shape[d--])
        offset += position % table.shape[d] * table.strides[d];
      return offset + position * stride;
    };
    const bool whole_rows = steps[0] == 0 && steps[1] == 1 && steps[2] == 1;
    const int64_t* const first_index = index.as<int64_t>() + origin[0];
    T *const first_entry = table.as<T>() + origin[1], *const first_item =
                                                          values.as<T>() + origin[2];
    axes.for_each_run(begin, end, [=, &valid](const auto& offsets, int64_t count) {
      const int64_t* indices = first_index + offsets[0];
      T *base = first_entry + offsets[1], *items = first_item + offsets[2];
      if (whole_rows) {
        if (uint64_t(*indices) >= size) return void(valid = false);
        T* row = base + locate(*indices);
        if constexpr (transfer == Transfer::Gather) std::memcpy(items, row, count * sizeof(T));
        if constexpr (transfer == Transfer::Scatter) std::memcpy(row, items, count * sizeof(T));
        if constexpr (transfer == Transfer::ScatterAdd) add_row(row, items, count);
        return;
      }
      const auto [index_step, table_step, item_step] = steps;
      for (; count > 0; --count, indices += index_step, base += table_step, items += item_step) {
        if (uint64_t(*indices) >= size) return void(valid = false);
        T &entry = base[locate(*indices)], &item = *items;
        if constexpr (transfer == Transfer::Gather) item = entry;
        if constexpr (transfer == Transfer::Scatter) entry = item;
        if constexpr (transfer == Transfer::ScatterAdd) entry = add(entry, item);
      }
    });
    return valid;
  }

  template <Transfer transfer>
  bool run(int64_t begin, int64_t end) const {
    const DType stored = is_half(table.dtype) ? DType::Int16 : table.dtype;  // only ever moved
    return dispatch(stored, [&]<class T>() { return run<transfer, T>(begin, end); });
  }
};

void gather(const Call& call) {
  const Array &x = call.in[0], &index = call.in[1];
  const int64_t dim = call.attrs[kAlong.dim];
  if (index.numel() == 0) return;
  const Indexing indexing(index, x, call.out[0], dim);
  std::atomic<bool> stray = false;
  parallel_for(index.numel(), kGrain, [&](int64_t begin, int64_t end) {
    if (!indexing.run<Transfer::Gather>(begin, end)) stray = true;
  });
  if (!stray) return;
  if (call.attrs[kGather.whole_slices]) {
    check_indices<ErrorKind::Index>("index_select: ", index, 0, x.shape[dim], dim);
  } else {
    check_indices<ErrorKind::Runtime>("gather: ", index, 0, x.shape[dim], dim);
  }
}

// Row index[i] of `out` gains row rows[i] of the table, or without `rows` row i, times factors[i]
// if there are any. Each thread goes through all the indices, and serves a range of rows.
void add_rows(const Array& out, const Array& index, const Array& table, const Array& rows,
              const Array& factors) {
  constexpr int64_t kChunk = 256;
  const int64_t size = out.shape[0], count = index.shape[0], width = index.shape[1];
  check_indices<ErrorKind::Runtime>("scatter: ", index, 0, size, 0);
  const int64_t pieces =
      std::clamp<int64_t>(std::min(count * width / kGrain, width / 4), 1, num_threads());
  const auto at = [](const Array& a, int64_t i) { return a.shape[0] == 1 ? 0 : i * a.strides[0]; };
  dispatch_floating(out.dtype, [&]<class T>() {
    parallel_for(size, ceil_div(size, pieces), [&](int64_t begin, int64_t end) {
      int64_t to[kChunk], from[kChunk];
      T scales[kChunk];
      for (int64_t i = 0; i < count;) {
        // Each is written and only then kept or not, since a branch would be unpredictable.
        int64_t kept = 0;
        for (; i < count && kept < kChunk; ++i) {
          to[kept] = index.as<int64_t>()[i * index.strides[0]], from[kept] = i;
          kept += uint64_t(to[kept] - begin) < uint64_t(end - begin);
        }
        for (int64_t k = 0; k < kept; ++k) {
          if (factors.defined) scales[k] = factors.as<T>()[at(factors, from[k])];
          if (rows.defined) from[k] = rows.as<int64_t>()[at(rows, from[k])];
          to[k] *= out.strides[0], from[k] *= table.strides[0];
        }
        loops_for<T>(rows_table())({out.as<T>(), table.as<T>(), to, from,
                                    factors.defined ? scales : nullptr, kept, width});
      }
    });
  });
}

void add_gathered_rows(const Call& call) {
  if (call.out[0].numel() > 0) copy(call.out[0], call.in[0]);
  if (call.in[1].numel() > 0) add_rows(call.out[0], call.in[1], call.in[2], call.in[3], call.in[4]);
}

// Indices may repeat, so the elements of a line along `dim` are written in order, by one thread.
// Threads share out the first other dimension, in pieces of several cache lines.
void scatter(const Call& call) {
  const Array &index = call.in[1], &out = call.out[0];
  const int64_t dim = call.attrs[kAlong.dim], count = index.numel();
  if (out.numel() > 0) copy(out, call.in[0]);
  if (count == 0) return;
  if (call.attrs[kScatter.accumulate] && is_floating(out.dtype) && out.rank() == 2 && dim == 0 &&
      index.strides[1] == 0 && call.in[2].strides[1] == 1) {
    return add_rows(out, index, call.in[2], {}, {});
  }
  int cut = index.rank() - 1;
  for (int d = cut; d >= 0; --d) {
    if (d != dim && index.shape[d] > 1) cut = d;
  }
  const int64_t size = index.shape[cut];
  const int64_t most =
      cut == dim ? 1 : std::min({size, size * out.strides[cut] / 64, count / kGrain});
  const int64_t pieces = std::clamp<int64_t>(most, 1, num_threads());
  std::atomic<bool> stray = false;
  parallel_for(size, ceil_div(size, pieces), [&](int64_t begin, int64_t end) {
    const Indexing part(index, out, call.in[2], dim, cut, begin, end);
    const bool valid = call.attrs[kScatter.accumulate]
                           ? part.run<Transfer::ScatterAdd>(0, part.axes.count())
                           : part.run<Transfer::Scatter>(0, part.axes.count());
    if (!valid) stray = true;
  });
  if (stray) check_indices<ErrorKind::Runtime>("scatter: ", index, 0, out.shape[dim], dim);
}

void put(const Call& call) {
  const Array& index = call.in[1];
  if (index.numel() == 0) return;
  Indexing(index, call.in[0], call.in[2], call.attrs[kAlong.dim])
      .run<Transfer::Scatter>(0, index.numel());
}

void wrap_index(const Call& call) {
  const Array &index = call.in[0], &out = call.out[0];
  const int64_t size = call.attrs[kWrapIndex.bound].value(), count = index.numel();
  if (count == 0) return;
  copy(out, index);
  const int64_t least = call.attrs[kWrapIndex.negative] ? -size : 0;
  std::atomic<bool> stray = false;
  parallel_for(count, kGrain,
               [&stray, size, least, values = out.as<int64_t>()](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   if (values[i] < least || values[i] >= size) return void(stray = true);
                   values[i] += values[i] < 0 ? size : 0;
                 }
               });
  if (stray) check_indices<ErrorKind::Index>("", index, least, size, call.attrs[kWrapIndex.dim]);
}

}  // namespace

static const Registration kernels([] {
  register_kernel("gather", DeviceType::CPU, {gather, nullptr, kAllDTypes});
  register_kernel("scatter", DeviceType::CPU, {scatter});
  register_kernel("add_rows", DeviceType::CPU, {add_gathered_rows});
  register_kernel("put_", DeviceType::CPU, {put, nullptr, kAllDTypes});
  register_kernel("wrap_index", DeviceType::CPU, {wrap_index});
});

}  // namespace mg::cpu
