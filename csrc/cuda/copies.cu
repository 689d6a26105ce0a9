#include <cstring>

#include "core/failure.h"
#include "cuda/copies.h"
#include "cuda/elementwise.h"

// Kernels that move, convert or create elements. They switch on sizes and dtypes as they run, which
// costs little, since all threads go the same way and wait for memory.
namespace mg::cuda {
namespace {

// A copy in words of up to 16 bytes. Its strides count bytes.
struct Move {
  char* to;
  const char* from;
  int word;
  Axes<2> axes;
};

Move plan_move(const Array& to, const Array& from, Axes<2> axes) {
  const int item = item_size(to.dtype);
  int width = 16 / item;
  if (axes.strides[0][0] != 1 || axes.strides[0][1] != 1) width = 1;
  while (width > 1 && packed_count(axes, std::array{to, from}, width) != axes.count) width /= 2;
  axes.count /= width;
  axes.sizes[0] /= width;
  for (int d = 0; d < axes.rank; ++d) {
    for (int64_t& stride : axes.strides[d]) stride *= d == 0 ? item * width : item;
  }
  return {to.as<char>(), from.as<char>(), item * width, axes};
}

template <class Word>
__device__ void assign(void* to, const void* from) {
  *static_cast<Word*>(to) = *static_cast<const Word*>(from);
}

__device__ void move_word(void* to, const void* from, int bytes) {
  bytes == 16  ? assign<uint4>(to, from)
  : bytes == 4 ? assign<uint32_t>(to, from)
  : bytes == 8 ? assign<uint64_t>(to, from)
  : bytes == 2 ? assign<uint16_t>(to, from)
               : assign<uint8_t>(to, from);
}

__global__ void move_all(Move move) {
  for (int64_t i = first_thread(); i < move.axes.count; i += all_threads()) {
    const auto at = move.axes(i);
    move_word(move.to + at[0], move.from + at[1], move.word);
  }
}

void run(const Move& move) { launch(move_all, thread_each(move.axes.count), move); }

// Calls the body with a pointer to the element.
template <class Body>
__device__ void visit(DType dtype, void* data, int64_t i, Body body) {
  // clang-format off
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return body(static_cast<uint8_t*>(data) + i);
    case DType::Int8: return body(static_cast<int8_t*>(data) + i);
    case DType::Int16: return body(static_cast<int16_t*>(data) + i);
    case DType::Int32: return body(static_cast<int32_t*>(data) + i);
    case DType::Int64: return body(static_cast<int64_t*>(data) + i);
    case DType::Float16: return body(static_cast<Float16*>(data) + i);
    case DType::BFloat16: return body(static_cast<BFloat16*>(data) + i);
    case DType::Float32: return body(static_cast<float*>(data) + i);
    case DType::Float64: return body(static_cast<double*>(data) + i);
  }
  // clang-format on
}

template <class Wide>
__device__ void store(DType dtype, void* data, int64_t i, Wide value) {
  if (dtype == DType::Bool) value = value != 0;
  visit(dtype, data, i, [&]<class T>(T* to) { *to = functions::cast<T>(value); });
}

// `Wide` holds every value of the source's dtype, so there is no rounding but the last.
template <class Wide>
__global__ void convert(void* to, DType to_dtype, void* from, DType from_dtype, Axes<2> axes) {
  for (int64_t i = first_thread(); i < axes.count; i += all_threads()) {
    const auto at = axes(i);
    Wide value = 0;
    visit(from_dtype, from, at[1], [&](auto* x) { value = functions::cast<Wide>(*x); });
    store<Wide>(to_dtype, to, at[0], from_dtype == DType::Bool ? value != 0 : value);
  }
}

void cast(const Array& to, const Array& from) {
  if (to.dtype == from.dtype) return copy(to, from);
  const auto axes = broadcast_axes<2>(std::array{to, from});
  const auto kernel = from.dtype == DType::Float64 ? convert<double>
                      : is_floating(from.dtype)    ? convert<float>
                                                   : convert<int64_t>;
  launch(kernel, thread_each(axes.count), to.data, to.dtype, from.data, from.dtype, axes);
}

template <class Wide>
__global__ void count_up(void* to, DType dtype, int64_t count, Wide first, Wide step) {
  for (int64_t i = first_thread(); i < count; i += all_threads()) {
    if constexpr (std::is_integral_v<Wide>) {
      store(dtype, to, i, functions::add(first, functions::mul(i, step)));
    } else {
      // A fused multiply-add would miss the zero in arange(-1, 1, 0.1).
      const volatile double distance = i * step;
      store(dtype, to, i, first + distance);
    }
  }
}

void arange(const Call& call) {
  const Array& out = call.out[0];
  const Scalar start = call.attrs[kArange.start], step = call.attrs[kArange.step];
  const auto in = [&]<class Wide>(Wide) {
    launch(count_up<Wide>, thread_each(out.numel()), out.data, out.dtype, out.numel(),
           start.to<Wide>(), step.to<Wide>());
  };
  const bool real = is_floating(start.dtype()) || is_floating(step.dtype());
  real&& is_floating(out.dtype) ? in(double{}) : in(int64_t{});
}

template <class Word>
__global__ void fill(Word* to, int64_t count, Word value) {
  for (int64_t i = first_thread(); i < count; i += all_threads()) to[i] = value;
}

void full(const Call& call) {
  const Array& out = call.out[0];
  dispatch(out.dtype, [&]<class T>() {
    launch(fill<T>, thread_each(out.numel()), out.as<T>(), out.numel(),
           call.attrs[kFull.value].to<T>());
  });
}

// Moves of at most two dimensions, as many as the arguments of one launch can hold.
struct Parts {
  static constexpr int kMost = 48;
  struct Part {
    char* to;
    const char* from;
    int64_t word, count, columns, steps[2], row_steps[2];
  };
  int count = 0, blocks = 0;
  int ends[kMost] = {};  // of the range of blocks that each part has
  Part items[kMost] = {};
};

__global__ void move_parts(Parts parts) {
  for (int block = blockIdx.x, p = 0; block < parts.blocks; block += gridDim.x) {
    while (block >= parts.ends[p]) ++p;
    const Parts::Part part = parts.items[p];
    const int64_t first = p == 0 ? 0 : parts.ends[p - 1], step = (parts.ends[p] - first) * kBlock;
    for (int64_t i = (block - first) * kBlock + threadIdx.x; i < part.count; i += step) {
      const int64_t row = i / part.columns, column = i - row * part.columns;
      move_word(part.to + row * part.row_steps[0] + column * part.steps[0],
                part.from + row * part.row_steps[1] + column * part.steps[1], part.word);
    }
  }
}

void cat(const Call& call) {
  const int64_t dim = call.attrs[kAlong.dim];
  Parts parts;
  const auto flush = [&] {
    launch(move_parts, {parts.blocks}, parts);
    parts.count = parts.blocks = 0;
  };
  Array target = call.out[0];
  for (const Array& input : call.in) {
    if (input.numel() == 0) continue;
    target.shape = input.shape;
    const Move move = plan_move(target, input, broadcast_axes<2>(std::array{target, input}));
    target.data = move.to + input.shape[dim] * target.strides[dim] * item_size(target.dtype);
    const Axes<2>& axes = move.axes;
    if (axes.rank > 2) {
      run(move);
      continue;
    }
    const auto &steps = axes.strides[0], &row_steps = axes.strides[1];
    parts.items[parts.count] = {move.to,
                                move.from,
                                move.word,
                                axes.count,
                                axes.rank == 0 ? 1 : axes.sizes[0],
                                {steps[0], steps[1]},
                                {row_steps[0], row_steps[1]}};
    parts.blocks += std::min<int64_t>(ceil_div(axes.count, kBlock), 16 * multiprocessors());
    parts.ends[parts.count++] = parts.blocks;
    if (parts.count == Parts::kMost) flush();
  }
  flush();
}

void flip(const Call& call) {
  const Array& out = call.out[0];
  Array x = call.in[0];
  Axes<2> axes;
  for (int d = x.rank() - 1; d >= 0; --d) {
    const bool flipped = std::ranges::count(call.attrs[kFlip.dims], d);
    if (flipped) x.data = x.as<char>() + (x.shape[d] - 1) * x.strides[d] * item_size(x.dtype);
    axes.add(x.shape[d], {out.strides[d], flipped ? -x.strides[d] : x.strides[d]});
  }
  run(plan_move(out, x, axes));
}

__global__ void require_all(const uint8_t* conditions, int64_t count, Fault fault) {
  for (int64_t i = first_thread(); i < count; i += all_threads()) {
    if (conditions[i] == 0) return report(fault);
  }
}

void check_conditions(const Call& call) {
  const Error& error = call.attrs.payload_as<Failure>().error;
  const int64_t count = call.in[0].numel();
  const std::string_view text = *error.what() ? error.what() : "a check failed";
  launch(require_all, thread_each(count), call.in[0].as<uint8_t>(), count, fault(error.kind, text));
}

}  // namespace

void copy(const Array& to, const Array& from) {
  run(plan_move(to, from, broadcast_axes<2>(std::array{to, from})));
}

static const Registration kernels([] {
  register_kernel("cast", DeviceType::CUDA,
                  {[](const Call& call) { cast(call.out[0], call.in[0]); }, nullptr, kAllDTypes});
  register_kernel("copy_", DeviceType::CUDA,
                  {[](const Call& call) { cast(call.in[0], call.in[1]); }, nullptr, kAllDTypes});
  register_kernel("full", DeviceType::CUDA, {full});
  register_kernel("arange", DeviceType::CUDA, {arange});
  register_kernel("cat", DeviceType::CUDA, {cat, nullptr, kAllDTypes});
  register_kernel("flip", DeviceType::CUDA, {flip, nullptr, kAllDTypes});
  register_kernel("check", DeviceType::CUDA, {check_conditions});
});

}  // namespace mg::cuda
