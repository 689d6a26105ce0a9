#include "cuda/ordering.h"

namespace mg::cuda {
namespace {

// The steps of a scan that one thread takes: a cache line of floats.
constexpr int64_t kPiece = 32;

// Floats accumulate in double, and integers as unsigned ones, which wrap around.
template <class T>
using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;

// y = a y + b along lines, where a or b may be null. A thread takes a piece of a line. Given no y,
// it joins its steps into one, and leaves that in the second and third thirds of `room`. The first
// third has the value that each piece ends with.
template <class T, class Out>
__global__ void scan_pieces(Out* __restrict__ y, const T* __restrict__ a, const T* __restrict__ b,
                            Total<T>* room, Lines lines, Axes<3> starts, Axes<3>::Offsets steps,
                            bool reverse, int64_t start) {
  const int64_t pieces = ceil_div(lines.length, kPiece), count = lines.count * pieces;
  for (int64_t i = first_thread(); i < count; i += all_threads()) {
    const auto [line, piece] = lines.place(i, pieces);
    const auto at = starts(line);
    const int64_t first = piece * kPiece, left = lines.length - first;
    Total<T> product = 1, total = !y ? 0 : piece == 0 ? start : room[i - lines.inner];
    for (int k = 0; k < (left < kPiece ? left : kPiece); ++k) {
      const int64_t j = reverse ? left - 1 - k : first + k;
      const Total<T> factor = a ? a[at[1] + j * steps[1]] : 1;
      product *= factor;
      if (y || total != 0) total *= factor;  // an infinite factor must not make a term of nothing
      if (b) total += b[at[2] + j * steps[2]];
      if (y) y[at[0] + j * steps[0]] = static_cast<Out>(total);
    }
    if (!y) room[count + i] = product, room[2 * count + i] = total;
  }
}

// The joined steps make a shorter scan, whose results tell each piece where to start.
template <class T, class Out = T>
void scan_lines(const Array& y, const Array& a, const Array& b, int64_t dim, bool reverse,
                int64_t start, Total<T>* room) {
  const Array &like_a = a.defined ? a : y, &like_b = b.defined ? b : y;
  const Lines lines(y, dim);
  const int64_t pieces = ceil_div(lines.length, kPiece), count = lines.count * pieces;
  const auto pass = [&](Out* out) {
    launch(scan_pieces<T, Out>, thread_each(count), out, a.defined ? a.as<T>() : nullptr,
           b.defined ? b.as<T>() : nullptr, room, lines, axes_without(dim, y, like_a, like_b),
           {{y.strides[dim], like_a.strides[dim], like_b.strides[dim]}}, reverse, start);
  };
  if (pieces > 1) {
    const int64_t shape[] = {lines.count / lines.inner, pieces, lines.inner};
    const int64_t strides[] = {pieces * lines.inner, lines.inner, 1};
    const auto third = [&](int i, bool defined) {
      return Array{room + i * count, {}, defined, shape, strides};
    };
    pass(nullptr);
    scan_lines<Total<T>>(third(0, true), third(1, a.defined), third(2, b.defined), 1, false, start,
                         room + 3 * count);
  }
  pass(y.as<Out>());
}

std::shared_ptr<const Prepared> prepare_scan(const Call& call) {
  const Lines lines(call.out[0], call.attrs[kAlong.dim]);
  int64_t pieces = 0;
  for (int64_t length = lines.length; length > kPiece;) pieces += length = ceil_div(length, kPiece);
  return with_scratch(3 * lines.count * pieces * sizeof(double));
}

void scan(const Call& call) {
  const auto run = [&]<class T>() {
    scan_lines<T>(call.out[0], call.in[0], call.in[1], call.attrs[kAlong.dim],
                  call.attrs[kScan.reverse], call.attrs[kScan.start],
                  reinterpret_cast<Total<T>*>(call.scratch));
  };
  const DType dtype = call.out[0].dtype;
  is_floating(dtype) ? dispatch_floating(dtype, run) : run.operator()<uint64_t>();
}

template <class T>
__global__ void multiply_sides(T* y, const double* before, const double* after, const T* grad,
                               Lines lines, Axes<1> grad_at) {
  for (int64_t i = first_thread(); i < lines.count * lines.length; i += all_threads()) {
    const auto [line, j] = lines.place(i, lines.length);
    y[i] = static_cast<T>((j > 0 ? before[i - lines.inner] : 1) * grad[grad_at(line)[0]] *
                          (j + 1 < lines.length ? after[i + lines.inner] : 1));
  }
}

// The scratch holds the running products from both ends, and then what a scan needs.
std::shared_ptr<const Prepared> prepare_prod_backward(const Call& call) {
  return with_scratch(2 * call.out[0].numel() * sizeof(double) + prepare_scan(call)->scratch_bytes);
}

void prod_backward(const Call& call) {
  const Array &out = call.out[0], &x = call.in[0], &grad = call.in[1];
  const int64_t dim = call.attrs[kAlong.dim], count = out.numel();
  double* const sides = reinterpret_cast<double*>(call.scratch);
  dispatch_floating(x.dtype, [&]<class T>() {
    for (bool reverse : {false, true}) {
      const Array side = {sides + reverse * count, DType::Float64, true, out.shape, out.strides};
      scan_lines<T, double>(side, x, {}, dim, reverse, 1, sides + 2 * count);
    }
    launch(multiply_sides<T>, thread_each(count), out.as<T>(), sides, sides + count, grad.as<T>(),
           {out, dim}, axes_without(dim, grad));
  });
}

// An array of any dtype, read as sort keys.
struct Keys {
  const void* data;
  DType dtype;

  __device__ int64_t operator[](int64_t at) const {
    if (dtype == DType::Float32) return sort_key(static_cast<const float*>(data)[at]);
    if (dtype == DType::Float64) return sort_key(static_cast<const double*>(data)[at]);
    if (dtype == DType::Int64) return static_cast<const int64_t*>(data)[at];
    if (dtype == DType::Int32) return static_cast<const int32_t*>(data)[at];
    if (dtype == DType::Int16) return static_cast<const int16_t*>(data)[at];
    if (dtype == DType::Int8) return static_cast<const int8_t*>(data)[at];
    return static_cast<const uint8_t*>(data)[at];
  }
};

// The entries that a block sorts: twice as many fit in its shared memory.
constexpr int64_t kTile = 1024;

// Merges neighbouring runs, whose length is a power of two: each entry finds its own rank in the
// other run. `from` and `to` point at place j of a line.
__device__ void merge(const Entry* from, Entry* to, int64_t j, int64_t length, int64_t run) {
  const Entry entry = *from;
  const int64_t other = (j ^ run) & -run;
  const int64_t before = partition_point(length - other < run ? length - other : run,
                                         [&](int64_t k) { return from[other - j + k] < entry; });
  to[before - (j & run)] = entry;
}

// A tile is `group` whole lines, or kTile entries of one.
__global__ void sort_tiles(Entry* out, Keys keys, Axes<1> starts, int64_t stride, int64_t length,
                           bool descending, int group) {
  const int width = length < kTile ? length : kTile;
  const int64_t per_line = ceil_div(length, kTile),
                tiles = ceil_div(starts.count, group) * per_line;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t line = tile / per_line * group, first = tile % per_line * kTile;
    const int size = length - first < width ? length - first : width;
    const int count = size * (starts.count - line < group ? starts.count - line : group);
    Entry *from = shared<Entry>(), *to = from + group * width;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int64_t j = first + i % size, key = keys[starts(line + i / size)[0] + j * stride];
      from[i] = {descending ? ~key : key, j};
    }
    __syncthreads();
    for (int run = 1; run < size; run *= 2) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        merge(from + i, to + i, i % size, size, run);
      }
      __syncthreads();
      Entry* const merged = to;
      to = from, from = merged;
    }
    for (int i = threadIdx.x; i < count; i += blockDim.x) out[line * length + first + i] = from[i];
  }
}

__global__ void merge_runs(const Entry* from, Entry* to, Lines lines, int64_t run) {
  for (int64_t i = first_thread(); i < lines.count * lines.length; i += all_threads()) {
    merge(from + i, to + i, i % lines.length, lines.length, run);
  }
}

__global__ void take_positions(int64_t* out, Lines lines, const Entry* sorted, int64_t length) {
  for (int64_t i = first_thread(); i < lines.count * lines.length; i += all_threads()) {
    const auto [line, rank] = lines.place(i, lines.length);
    out[i] = sorted[line * length + rank].position;
  }
}

std::shared_ptr<const Prepared> prepare_argsort(const Call& call) {
  return with_scratch(call.out[0].numel() ? sort_bytes({call.in[0], call.attrs[kAlong.dim]}) : 0);
}

void argsort(const Call& call) {
  const Array &x = call.in[0], &out = call.out[0];
  const int64_t dim = call.attrs[kAlong.dim];
  const Entry* sorted = sort_lines(x, dim, call.attrs[kArgsort.descending], call.scratch);
  launch(take_positions, thread_each(out.numel()), out.as<int64_t>(), {out, dim},
         sorted + call.attrs[kArgsort.first].value(), x.shape[dim]);
}

// `places` gives each value's row, and the value.
__global__ void search(int64_t* out, Keys sorted, Keys values, Axes<2> places, int64_t length,
                       int64_t stride, bool after_equals) {
  for (int64_t i = first_thread(); i < places.count; i += all_threads()) {
    const auto at = places(i);
    const int64_t wanted = values[at[1]];
    out[i] = partition_point(length, [&](int64_t j) {
      const int64_t found = sorted[at[0] + j * stride];
      return after_equals ? found <= wanted : found < wanted;
    });
  }
}

void searchsorted(const Call& call) {
  const Array &sorted = call.in[0], &values = call.in[1];
  const int last = sorted.rank() - 1;
  Axes<2> places;
  for (int d = last; d >= 0; --d) {
    places.add(values.shape[d], {d == last ? 0 : sorted.strides[d], values.strides[d]});
  }
  launch(search, thread_each(places.count), call.out[0].as<int64_t>(), {sorted.data, sorted.dtype},
         {values.data, values.dtype}, places, sorted.shape[last], sorted.strides[last],
         call.attrs[kSearch.right]);
}

}  // namespace

size_t sort_bytes(const Lines& lines) {
  const int64_t count = lines.count * lines.length;
  if (count > INT64_MAX / 64) throw std::bad_alloc();  // an expanded input can be this long
  return (lines.length > kTile ? 2 : 1) * count * sizeof(Entry);
}

const Entry* sort_lines(const Array& x, int64_t dim, bool descending, std::byte* scratch) {
  const Lines lines(x, dim);
  Entry *from = reinterpret_cast<Entry*>(scratch), *to = from + x.numel();
  const int64_t group = std::max<int64_t>(kBlock / lines.length, 1);
  const Grid grid = {ceil_div(lines.count, group) * ceil_div(lines.length, kTile), kBlock,
                     2 * group * std::min(lines.length, kTile) * sizeof(Entry)};
  launch(sort_tiles, grid, from, {x.data, x.dtype}, axes_without(dim, x), x.strides[dim],
         lines.length, descending, group);
  for (int64_t run = kTile; run < lines.length; run *= 2, std::swap(from, to)) {
    launch(merge_runs, thread_each(x.numel()), from, to, lines, run);
  }
  return from;
}

static const Registration kernels([] {
  register_kernel("scan", DeviceType::CUDA, {scan, prepare_scan});
  register_kernel("prod_backward", DeviceType::CUDA, {prod_backward, prepare_prod_backward});
  register_kernel("argsort", DeviceType::CUDA, {argsort, prepare_argsort});
  register_kernel("searchsorted", DeviceType::CUDA, {searchsorted});
});

}  // namespace mg::cuda
