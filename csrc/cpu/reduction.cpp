#include "cpu/reduction.h"

#include <atomic>
#include <limits>

#include "core/rescaling.h"
#include "cpu/elementwise.h"

namespace mg::cpu {
namespace {

// Elements per task: about 10 us of work.
constexpr int64_t kGrain = 1 << 16;
// With fewer tasks than this, the elements of each output are cut into parts to make more, but
// not into parts so short that combining them would count.
constexpr int64_t kEnoughTasks = 64;
constexpr int64_t kLeastPerPart = 256;
// The scalar loops take this many elements of an output before they turn to the next output, which
// then finds its own in the cache.
constexpr int64_t kDepth = 64;

enum class Kind { Sum, ShrunkSum, Product, Max, Min, Count };

template <class T>
using Total = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

template <Kind kind, class T>
constexpr T identity() {
  using Limits = std::numeric_limits<T>;
  if (kind == Kind::Max) return Limits::has_infinity ? -Limits::infinity() : Limits::min();
  if (kind == Kind::Min) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return kind == Kind::Product;
}

// The first NaN beats everything.
template <Kind kind, class T>
bool beats(T value, T best) {
  return !(kind == Kind::Max ? value <= best : value >= best) && best == best;
}

template <Kind kind, class T>
void reduce_plainly(void* totals, const void* x, const ReductionTile& tile) {
  for (int64_t first = 0; first < tile.count; first += kDepth) {
    const int64_t count = std::min(kDepth, tile.count - first);
    for (int64_t i = 0; i < tile.outputs; ++i) {
      const T* line = static_cast<const T*>(x) + i * tile.output_stride + first * tile.stride;
      Total<T>& total = static_cast<Total<T>*>(totals)[i];
      // Unsigned arithmetic wraps around.
      std::conditional_t<kind <= Kind::Product && std::is_integral_v<T>, uint64_t, Total<T>>
          result = kind <= Kind::ShrunkSum ? 0 : total;
      for (int64_t j = 0; j < count; ++j) {
        const Total<T> value = line[j * tile.stride];
        if constexpr (kind == Kind::Sum) {
          result += value;
        } else if constexpr (kind == Kind::ShrunkSum) {
          result += value * kSumUnit;
        } else if constexpr (kind == Kind::Product) {
          result *= value;
        } else if (beats<kind>(value, result)) {
          result = value;
        }
      }
      total = kind <= Kind::ShrunkSum ? result + total : result;
    }
  }
}

template <class T>
void store_totals(void* out, int64_t stride, const void* totals, int64_t count) {
  if (std::is_same_v<T, float> && stride == 1) {  // with few terms each, this is much of the work
    const Block blocks[] = {dense_block(out, 4, count),
                            dense_block(const_cast<void*>(totals), 8, count)};
    static const Loop round = find_loop("cast", DType::Float64, DType::Float32);
    return round(blocks, 1, count);
  }
  for (int64_t i = 0; i < count; ++i) {
    const auto total = static_cast<const Total<Widened<T>>*>(totals)[i];
    static_cast<T*>(out)[i * stride] = static_cast<T>(static_cast<Widened<T>>(total));
  }
}

struct Reducer : Split {
  using Split::Split;
  ReduceTile reduce, combine;
  void (*store)(void* out, int64_t stride, const void* totals, int64_t count);
};

template <Kind kind>
ReduceTile loop_for(DType dtype, bool is_dense) {
  const ReductionLoops& all = reduction_loops();
  if constexpr (kind == Kind::Count) {
    return all.count[int(dtype)];
  } else {
    const ReduceTile* loops = kind == Kind::Sum         ? all.sum
                              : kind == Kind::ShrunkSum ? all.shrunk_sum
                              : kind == Kind::Max       ? all.max
                                                        : all.min;
    if (kind != Kind::Product && is_dense && loops[int(dtype)]) return loops[int(dtype)];
    return dispatch(dtype, []<class T>() -> ReduceTile { return reduce_plainly<kind, T>; });
  }
}

template <Kind kind>
std::shared_ptr<const Prepared> prepare(const Call& call) {
  const DType dtype = call.in[0].dtype, result = call.out[0].dtype;
  if (call.in[0].numel() == 0) return std::make_shared<Prepared>();
  const bool stages = is_half(dtype) && kind != Kind::Count;
  auto r = std::make_shared<Reducer>(call, stages);
  r->reduce = loop_for<kind>(stages ? widened(dtype) : dtype, r->has_dense_tiles());
  constexpr Kind kJoin = kind == Kind::Count ? Kind::Sum : kind;
  r->combine = loop_for<kJoin>(is_floating(result) ? DType::Float64 : DType::Int64, true);
  r->store = dispatch_with_halves(result, []<class T>() { return store_totals<T>; });
  return r;
}

template <class T>
void run_loop(const Call& call, T start, ReduceTile loop, const auto& finish) {
  const Reducer& r = call.prepared_as<Reducer>();
  const auto reduce = [&](T* totals, int64_t, const void* x, const ReductionTile& tile) {
    loop(totals, x, tile);
  };
  r.run(call, start, reduce, r.combine, finish);
}

// look(group) may change the totals before they are stored.
template <class T>
void reduce_from(T start, const Call& call, const auto& look) {
  const Reducer& r = call.prepared_as<Reducer>();
  const Array& out = call.out[0];
  run_loop(call, start, r.reduce, [&](const Split::Group<T>& group) {
    look(group);
    char* const first = out.as<char>() + group.offset * item_size(out.dtype);
    r.store(first, group.stride, group.totals, group.count);
  });
}

// A partial sum may overflow though the result fits. So what did not come out finite is added up
// once more, in a unit that leaves room.
void sum_floats(const Call& call) {
  const Reducer& r = call.prepared_as<Reducer>();
  double divisor = call.attrs[kSum.divisor].value();
  std::atomic<bool> is_finite = true;
  reduce_from(0.0, call, [&](const Split::Group<double>& group) {
    double all = 0;
    if (group.count > 16) {  // fewer do not repay the call
      r.combine(&all, group.totals, {1, 0, group.count, 1});
    } else {
      for (int64_t i = 0; i < group.count; ++i) all += group.totals[i];
    }
    if (!std::isfinite(all)) is_finite = false;
    if (divisor == 1) return;
    static const Loop divide = find_loop("div", DType::Float64, DType::Float64);
    const Block totals = dense_block(group.totals, sizeof(double), group.count);
    const Block blocks[] = {totals, totals, {reinterpret_cast<char*>(&divisor), 0, 0}};
    divide(blocks, 1, group.count);
  });
  if (is_finite) return;
  const ReduceTile loop = loop_for<Kind::ShrunkSum>(call.out[0].dtype, r.has_dense_tiles());
  run_loop(call, 0.0, loop, [&](const Split::Group<double>& group) {
    dispatch_floating(call.out[0].dtype, [&]<class T>() {
      for (int64_t i = 0; i < group.count; ++i) {
        T& result = call.out[0].as<T>()[group.offset + i * group.stride];
        if (!std::isfinite(result)) result = group.totals[i] / (divisor * kSumUnit);
      }
    });
  });
}

template <Kind kind>
void reduce(const Call& call) {
  const Array& out = call.out[0];
  if (call.in[0].numel() == 0) {  // nothing is picked from that
    const double result =
        kind == Kind::Sum ? 0.0 / call.attrs[kSum.divisor].value() : kind == Kind::Product;
    dispatch_with_halves(out.dtype, [&]<class T>() {
      std::fill_n(out.as<T>(), out.numel(), static_cast<T>(static_cast<Widened<T>>(result)));
    });
  } else if (!is_floating(out.dtype)) {
    reduce_from(identity<kind, int64_t>(), call, [](auto&) {});
  } else if (kind == Kind::Sum) {
    sum_floats(call);
  } else {
    reduce_from(identity<kind, double>(), call, [](auto&) {});
  }
}

template <Kind kind, class T>
void find_best(int64_t* out, const void* x, const ReductionTile& tile) {
  for (int64_t first = 0; first < tile.count; first += kDepth) {
    const int64_t end = std::min(first + kDepth, tile.count);
    for (int64_t i = 0; i < tile.outputs; ++i) {
      const T* line = static_cast<const T*>(x) + i * tile.output_stride;
      int64_t index = first ? out[i] : 0;
      auto best = static_cast<Widened<T>>(line[index * tile.stride]);
      for (int64_t j = first; j < end; ++j) {
        const auto value = static_cast<Widened<T>>(line[j * tile.stride]);
        if (beats<kind>(value, best)) best = value, index = j;
      }
      out[i] = index;
    }
  }
}

template <Kind kind>
void arg_reduce(const Call& call) {
  const Array& x = call.in[0];
  const int64_t dim = call.attrs[kReduce.dims][0], length = x.shape[dim];
  const auto find = dispatch_with_halves(x.dtype, []<class T>() { return find_best<kind, T>; });
  const Axes<1> kept = lines_along(dim, x);
  // These loops are scalar, so fewer elements make a task.
  const int64_t per_task = std::max<int64_t>(kGrain / 8 / length, x.strides[dim] == 1 ? 1 : 16);
  parallel_for(kept.count(), per_task, [&](int64_t begin, int64_t end) {
    kept.for_each_run(begin, end, [&](const auto& offset, int64_t count) {
      find(call.out[0].as<int64_t>() + begin, x.as<char>() + offset[0] * item_size(x.dtype),
           {count, kept.inner().strides[0], length, x.strides[dim]});
      begin += count;
    });
  });
}

}  // namespace

Split::Split(const Call& call, bool stages) : item_(item_size(call.in[0].dtype)), stages_(stages) {
  const DType dtype = call.in[0].dtype;
  if (is_half(dtype)) widen_ = find_loop("cast", dtype, DType::Float32);
  choose_axes(call.in[0], call.attrs[kReduce.dims]);
  choose_tasks();
}

// Both sets of axes follow the order of x in memory, with broadcast dimensions outermost.
void Split::choose_axes(const Array& x, std::span<const int64_t> dims) {
  struct Dimension {
    int64_t size, stride, out_stride;  // the last is 0 if the dimension is reduced
  };
  SmallVector<Dimension, 6> order;
  for (int64_t d = x.rank() - 1, out_stride = 1; d >= 0; --d) {
    const bool is_reduced = std::ranges::count(dims, d);
    const auto after = std::find_if(order.begin(), order.end(), [&](const Dimension& other) {
      return x.strides[d] > 0 && (other.stride == 0 || other.stride > x.strides[d]);
    });
    order.insert(after - order.begin(), {x.shape[d], x.strides[d], is_reduced ? 0 : out_stride});
    if (!is_reduced) out_stride *= x.shape[d];
  }
  for (const auto& [size, stride, out_stride] : order) {
    out_stride ? kept.add(size, {stride, out_stride}) : reduced.add(size, {stride});
  }
  if (!stages_ || kept.inner().size >= kShort || reduced.inner().size >= kShort) return;
  // A copy pays only for a tile of some size, so the longest dimension goes first.
  const auto reduced_size = [](const Dimension& d) { return d.out_stride ? 0 : d.size; };
  if (!order.empty()) std::swap(order[0], *std::ranges::max_element(order, {}, reduced_size));
  reduced = {};
  for (const auto& [size, stride, out_stride] : order) {
    if (!out_stride) reduced.add(size, {stride});
  }
}

void Split::choose_tasks() {
  const int64_t outputs = kept.count(), length = reduced.count(), row = reduced.inner().size;
  const bool along_rows = reduced.inner().strides[0] == 1;
  const int64_t width = along_rows ? std::clamp<int64_t>(kGrain / row, 1, kWidth) : kWidth;
  span_ = std::min(outputs, std::max(width, kGrain / length));
  const int64_t most_parts = ceil_div(kEnoughTasks, ceil_div(outputs, span_));
  part_length_ = std::max({kGrain / span_, kLeastPerPart, ceil_div(length, most_parts)});
  if (part_length_ > row) part_length_ = ceil_div(part_length_, row) * row;
  parts_ = ceil_div(length, part_length_);
  if (parts_ > 1) scratch_bytes = parts_ * outputs * sizeof(double);
}

static const Registration kernels([] {
  register_kernel("count_nonzero", DeviceType::CPU,
                  {reduce<Kind::Count>, prepare<Kind::Count>, kAllDTypes});
  register_kernel("sum", DeviceType::CPU, {reduce<Kind::Sum>, prepare<Kind::Sum>, kAllDTypes});
  register_kernel("prod", DeviceType::CPU,
                  {reduce<Kind::Product>, prepare<Kind::Product>, kAllDTypes});
  register_kernel("amax", DeviceType::CPU, {reduce<Kind::Max>, prepare<Kind::Max>, kAllDTypes});
  register_kernel("amin", DeviceType::CPU, {reduce<Kind::Min>, prepare<Kind::Min>, kAllDTypes});
  register_kernel("argmax", DeviceType::CPU, {arg_reduce<Kind::Max>, nullptr, kAllDTypes});
  register_kernel("argmin", DeviceType::CPU, {arg_reduce<Kind::Min>, nullptr, kAllDTypes});
});

}  // namespace mg::cpu
