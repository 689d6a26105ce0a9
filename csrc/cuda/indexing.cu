#include <cmath>
#include <vector>

#include "cuda/copies.h"
#include "cuda/ordering.h"

namespace mg::cuda {
namespace {

// In a longer line, an index may repeat so often that one thread should not add all its values.
constexpr int64_t kLongLine = 512;

// Integers and 16-bit floats are taken as unsigned, so that sums wrap around and kernels are few.
template <class Body>
void dispatch_stored(DType dtype, Body body) {
  if (dtype == DType::Bool) return body.template operator()<bool>();
  if (dtype >= DType::Float32) return dispatch_floating(dtype, body);
  if (item_size(dtype) == 1) return body.template operator()<uint8_t>();
  if (item_size(dtype) == 2) return body.template operator()<uint16_t>();
  if (item_size(dtype) == 4) return body.template operator()<uint32_t>();
  body.template operator()<uint64_t>();
}

// The indices that a dimension admits.
struct Range {
  int64_t least, size, dim;
  Fault fault;

  __device__ bool admits(int64_t index) const {
    if (index >= least && index < size) return true;
    report(fault, index, dim, size);
    return false;
  }
};

Fault stray(ErrorKind kind, const std::string& prefix) {
  return fault(kind, prefix + "index {} is out of range for dimension {} of size {}");
}

// `axes` are those of the index and x.
template <class T>
__global__ void gather_items(T* out, const T* x, const int64_t* index, Axes<2> axes, int64_t stride,
                             Range range) {
  for (int64_t i = first_thread(); i < axes.count; i += all_threads()) {
    const auto at = axes(i);
    const int64_t position = index[at[0]];
    out[i] = range.admits(position) ? x[at[1] + position * stride] : T();
  }
}

void gather(const Call& call) {
  const Array &x = call.in[0], &index = call.in[1];
  const int64_t dim = call.attrs[kAlong.dim];
  Axes<2> axes;
  for (int d = index.rank() - 1; d >= 0; --d) {
    axes.add(index.shape[d], {index.strides[d], d == dim ? 0 : x.strides[d]});
  }
  const Fault fault = call.attrs[kGather.whole_slices] ? stray(ErrorKind::Index, "index_select: ")
                                                       : stray(ErrorKind::Runtime, "gather: ");
  dispatch_stored(x.dtype, [&]<class T>() {
    launch(gather_items<T>, thread_each(axes.count), call.out[0].as<T>(), x.as<T>(),
           index.as<int64_t>(), axes, x.strides[dim], {0, x.shape[dim], dim, fault});
  });
}

enum class Mode { Assign, Add, Update };  // a fault stops an update, which assigns in place

// Moves values, which have the shape of the index, into a table. Each line of the index is sorted
// first, so that the values for one place are neighbours, in order, and one thread can take them.
struct Scatter {
  Lines lines;
  Axes<3> starts;  // of a line in the sorted entries, in the table and in the values
  Axes<1> places;  // the dimensions of the table that the index addresses as one
  int64_t value_step;
  int64_t piece, pieces;  // runs of entries whose values are added up beforehand
  Range range;
  Mode mode;

  template <class T>
  __device__ T add(T total, const T* values, const Entry* entries, int64_t from, int64_t to) const {
    for (int64_t r = from; r < to; ++r) total += values[entries[r].position * value_step];
    return total;
  }
};

// Only pieces with a single key are needed.
template <class T>
__global__ void add_pieces(Scatter s, T* sums, const T* values, const Entry* sorted) {
  for (int64_t i = first_thread(); i < s.lines.count * s.pieces; i += all_threads()) {
    const auto [line, piece] = s.lines.place(i, s.pieces);
    const auto at = s.starts(line);
    const Entry* entries = sorted + at[0] + piece * s.piece;
    if (entries[0].key != entries[s.piece - 1].key) continue;
    sums[piece * s.lines.count + line] = s.add(T(), values + at[2], entries, 0, s.piece);
  }
}

// The thread of the last entry with each key writes.
template <class T>
__global__ void scatter_sorted(Scatter s, T* table, const T* values, const Entry* sorted,
                               const T* sums) {
  if (s.mode == Mode::Update && has_fault(s.range.fault)) return;
  for (int64_t i = first_thread(); i < s.lines.count * s.lines.length; i += all_threads()) {
    const auto [line, last] = s.lines.place(i, s.lines.length);
    const auto at = s.starts(line);
    const Entry* entries = sorted + at[0];
    const int64_t key = entries[last].key, end = last + 1;
    if ((end < s.lines.length && entries[end].key == key) || !s.range.admits(key)) continue;
    T& target = table[at[1] + s.places(key)[0]];
    if (s.mode != Mode::Add) {
      target = values[at[2] + entries[last].position * s.value_step];
      continue;
    }
    int64_t next = partition_point(last, [&](int64_t r) { return entries[r].key < key; });
    T total = target;
    if (int64_t piece = ceil_div(next, s.piece); s.pieces > 0 && piece < end / s.piece) {
      total = s.add(total, values + at[2], entries, next, piece * s.piece);
      for (; piece < end / s.piece; ++piece) total += sums[piece * s.lines.count + line];
      next = piece * s.piece;
    }
    target = s.add(total, values + at[2], entries, next, end);
  }
}

// The scratch holds the sort, and from `sums_at` the sums of the pieces.
struct Scattering : Prepared {
  std::vector<int64_t> distinct;  // the shape of the index without the lines that it repeats
  int64_t piece = 1, pieces = 0;
  size_t sums_at = 0;
};

template <bool kMayAdd>
std::shared_ptr<const Prepared> prepare_scatter(const Call& call) {
  const Array& index = call.in[1];
  const int64_t dim = call.attrs[kAlong.dim], length = index.shape[dim];
  auto s = std::make_shared<Scattering>();
  if (index.numel() == 0) return s;
  for (int d = 0; d < index.rank(); ++d) {
    s->distinct.push_back(d != dim && index.strides[d] == 0 ? 1 : index.shape[d]);
  }
  if (kMayAdd && call.attrs[kScatter.accumulate] && length > kLongLine) {
    s->piece = static_cast<int64_t>(std::sqrt(length));
    s->pieces = length / s->piece;
  }
  s->sums_at = sort_bytes({{.shape = s->distinct}, dim});
  s->scratch_bytes = s->sums_at + index.numel() / length * s->pieces * item_size(call.in[0].dtype);
  return s;
}

void scatter_into(const Array& table, Mode mode, const Call& call) {
  const Scattering& p = call.prepared_as<Scattering>();
  const Array &index = call.in[1], &values = call.in[2];
  if (index.numel() == 0) return;
  const int64_t dim = call.attrs[kAlong.dim], merged = table.rank() - index.rank();
  Axes<3> starts;
  for (int64_t d = index.rank() - 1, next = index.shape[dim]; d >= 0; --d) {
    if (d == dim) continue;
    starts.add(index.shape[d], {index.strides[d] ? next : 0,
                                table.strides[d < dim ? d : d + merged], values.strides[d]});
    next *= p.distinct[d];
  }
  Axes<1> places;
  for (int64_t d = dim + merged; d >= dim; --d) places.add(table.shape[d], {table.strides[d]});
  const Range range = {0, places.count, dim, stray(ErrorKind::Runtime, "scatter: ")};
  const int64_t step = values.strides[dim];
  const Scatter s = {{index, dim}, starts, places, step, p.piece, p.pieces, range, mode};
  const Array distinct = {index.data, index.dtype, true, p.distinct, index.strides};
  const Entry* sorted = sort_lines(distinct, dim, false, call.scratch);
  dispatch_stored(table.dtype, [&]<class T>() {
    T* const sums = reinterpret_cast<T*>(call.scratch + p.sums_at);
    launch(add_pieces<T>, thread_each(starts.count * p.pieces), s, sums, values.as<T>(), sorted);
    launch(scatter_sorted<T>, thread_each(index.numel()), s, table.as<T>(), values.as<T>(), sorted,
           sums);
  });
}

void scatter(const Call& call) {
  if (call.out[0].numel() > 0) copy(call.out[0], call.in[0]);
  scatter_into(call.out[0], call.attrs[kScatter.accumulate] ? Mode::Add : Mode::Assign, call);
}

void put(const Call& call) { scatter_into(call.in[0], Mode::Update, call); }

__global__ void wrap_items(int64_t* out, const int64_t* index, Axes<1> axes, Range range) {
  for (int64_t i = first_thread(); i < axes.count; i += all_threads()) {
    const int64_t position = index[axes(i)[0]];
    out[i] = !range.admits(position) ? 0 : position < 0 ? position + range.size : position;
  }
}

void wrap_index(const Call& call) {
  const Array& index = call.in[0];
  const int64_t size = call.attrs[kWrapIndex.bound].value(),
                least = call.attrs[kWrapIndex.negative] ? -size : 0;
  launch(wrap_items, thread_each(index.numel()), call.out[0].as<int64_t>(), index.as<int64_t>(),
         axes_of(index), {least, size, call.attrs[kWrapIndex.dim], stray(ErrorKind::Index, "")});
}

}  // namespace

static const Registration kernels([] {
  register_kernel("gather", DeviceType::CUDA, {gather, nullptr, kAllDTypes});
  register_kernel("scatter", DeviceType::CUDA, {scatter, prepare_scatter<true>});
  register_kernel("put_", DeviceType::CUDA, {put, prepare_scatter<false>, kAllDTypes});
  register_kernel("wrap_index", DeviceType::CUDA, {wrap_index});
});

}  // namespace mg::cuda
