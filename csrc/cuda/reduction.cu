#include <bit>
#include <limits>
#include <map>

#include "core/statistics.h"
#include "cuda/axes.h"
#include "cuda/functions.h"

namespace mg::cuda {
namespace {

// A thread takes kPerThread elements before its output gets more threads, and kPerPart before it
// gets more blocks, which cost a second launch. kEnoughBlocks fill an H100.
constexpr int64_t kPerThread = 8, kPerPart = 32, kEnoughBlocks = 1024;

// Each operation lifts an element, given its position and the offset of its result, to a Total.

enum class Kind { Sum, Product, Count };

// Floats accumulate in double, and integers as unsigned ones, which wrap around.
template <class T, Kind kKind>
struct Arithmetic {
  static constexpr bool kIsReal = std::is_floating_point_v<Widened<T>> && kKind != Kind::Count;
  using Item = T;
  using Total = std::conditional_t<kIsReal, double, uint64_t>;
  using Result = std::conditional_t<kIsReal, T, int64_t>;

  __device__ Total start() const { return kKind == Kind::Product; }
  __device__ Total lift(Widened<T> value, int64_t, int64_t) const {
    return kKind == Kind::Count ? Total(value != 0) : Total(value);
  }
  __device__ Total operator()(Total a, Total b) const {
    return kKind == Kind::Product ? a * b : a + b;
  }
  __device__ void store(void* out, int64_t at, Total total) const {
    static_cast<Result*>(out)[at] = static_cast<Result>(static_cast<Widened<Result>>(total));
  }
};

// A partial sum of doubles may overflow though the result fits, so they have a second total in a
// unit that leaves room.
template <class T>
struct SumOfFloats {
  using Item = T;
  struct Pair {
    double plain, shrunk;
    __device__ Pair operator+(Pair b) const { return {plain + b.plain, shrunk + b.shrunk}; }
  };
  using Total = std::conditional_t<sizeof(T) == 8, Pair, double>;
  double divisor;

  __device__ Total start() const { return {}; }
  __device__ Total lift(double value, int64_t, int64_t) const {
    if constexpr (sizeof(T) == 8) {
      return {value, value * kSumUnit};
    } else {
      return value;
    }
  }
  __device__ Total operator()(Total a, Total b) const { return a + b; }
  __device__ void store(void* out, int64_t at, double total) const {
    static_cast<float*>(out)[at] = static_cast<float>(total / divisor);
  }
  __device__ void store(void* out, int64_t at, Pair total) const {
    const bool fits = std::fabs(total.plain) <= DBL_MAX;
    static_cast<double*>(out)[at] =
        fits ? total.plain / divisor : total.shrunk / (divisor * kSumUnit);
  }
};

// A NaN beats every number, and the first of equals wins.
template <class Stored>
struct Extremum {
  using Item = Stored;
  using T = Widened<Stored>;
  struct Total {
    T value;
    int64_t position;
  };
  bool largest, gives_position;
  T worst;

  __device__ Total start() const { return {worst, INT64_MAX}; }
  __device__ Total lift(T value, int64_t position, int64_t) const { return {value, position}; }
  __device__ bool beats(T a, T b) const { return !(largest ? a <= b : a >= b) && b == b; }
  __device__ Total operator()(Total a, Total b) const {
    return (a.position < b.position ? !beats(b.value, a.value) : beats(a.value, b.value)) ? a : b;
  }
  __device__ void store(void* out, int64_t at, Total total) const {
    if (gives_position) static_cast<int64_t*>(out)[at] = total.position;
    if (!gives_position) static_cast<Item*>(out)[at] = Item(total.value);
  }
};

// One pass of a statistic. A kernel without pow() needs far fewer registers.
template <class T, bool kRaises>
struct Measurement {
  using Item = T;
  using Total = double;
  using Pass = statistics::Pass;
  using Frame = statistics::Frame<double>;
  statistics::Recipe recipe;
  Pass pass;
  bool is_first, is_last, gives_doubles;
  Frame* frames;
  void* second;

  __device__ static double abs(double x) { return std::fabs(x); }
  __device__ static double power(double x, double y, bool) {
    return kRaises ? functions::pow(x, y) : 0;
  }
  __device__ Frame frame(int64_t at) const { return is_first ? Frame{1, 0, 0} : frames[at]; }

  __device__ double start() const { return recipe.start(pass); }
  __device__ double lift(double value, int64_t, int64_t at) const {
    return statistics::term<Measurement>(pass, sizeof(T) == 8, value, frame(at), recipe.parameter);
  }
  __device__ double operator()(double a, double b) const {
    return pass == Pass::Largest    ? functions::maximum(a, b)
           : pass == Pass::Smallest ? functions::minimum(a, b)
                                    : a + b;
  }
  __device__ void store(void* out, int64_t at, double total) const {
    Frame own = frame(at);
    if (!is_last) {
      recipe.learn(pass, total, own);
      frames[at] = own;
    } else if (gives_doubles) {
      recipe.finish(total, own, static_cast<double*>(out)[at], static_cast<double*>(second)[at]);
    } else {
      recipe.finish(total, own, static_cast<float*>(out)[at], static_cast<float*>(second)[at]);
    }
  }
};

// A block has `depth` threads for each of `width` outputs, and `parts` blocks share those outputs.
// Neighbouring threads read neighbouring elements: of one output if `along`, else of several.
struct Tile {
  int width = 1, depth = 1, parts = 1;
  bool along = true;

  Tile() = default;
  Tile(int64_t outputs, int64_t length, bool along) : along(along) {
    const auto enough = [](int64_t count, int most) {
      return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(count, most)));
    };
    depth = enough(ceil_div(length, kPerThread), along ? kBlock : kBlock / enough(outputs, kWarp));
    width = enough(outputs, kBlock / depth);
  }
};

// With several parts, a first launch leaves totals of shape [outputs, parts] for a second.
struct Split : Prepared {
  Axes<2> kept;  // of x and the result
  Axes<1> reduced;
  Tile tile;
};

// Reads totals if there is no x, and writes them if the tile has several parts.
template <class Op>
__global__ void reduce_tiles(Op op, void* out, const typename Op::Item* x,
                             typename Op::Total* totals, Axes<2> kept, Axes<1> reduced, Tile tile) {
  using Total = typename Op::Total;
  Total* const room = shared<Total>() + threadIdx.x;
  const int lane = tile.along ? threadIdx.x % tile.depth : threadIdx.x / tile.width;
  const int column = tile.along ? threadIdx.x / tile.depth : threadIdx.x % tile.width;
  const int64_t length = reduced.count, step = tile.depth * tile.parts;
  const int64_t blocks = ceil_div(kept.count, tile.width) * tile.parts;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t output = block / tile.parts * tile.width + column, part = block % tile.parts;
    const auto at = kept(output);
    const auto load = [&](int64_t j) {
      const int64_t offset = reduced.rank > 1 ? reduced(j)[0] : j * reduced.strides[0][0];
      return op.lift(static_cast<Widened<typename Op::Item>>(x[at[0] + offset]), j, at[1]);
    };
    Total total = op.start();
    int64_t j = output < kept.count ? part * tile.depth + lane : length;
    for (; x && j + 3 * step < length; j += 4 * step) {  // four loads in flight
      const Total a = load(j), b = load(j + step), c = load(j + 2 * step), d = load(j + 3 * step);
      total = op(total, op(op(a, b), op(c, d)));
    }
    for (; j < length; j += step) total = op(total, x ? load(j) : totals[output * length + j]);

    for (int half = tile.depth / 2; half > 0; half /= 2) {
      if (lane >= half && lane < 2 * half) *room = total;
      __syncthreads();
      if (lane < half) total = op(total, room[tile.along ? half : half * tile.width]);
    }
    if (block + gridDim.x < blocks) __syncthreads();
    if (lane > 0 || output >= kept.count) continue;
    if (tile.parts > 1) totals[output * tile.parts + part] = total;
    if (tile.parts == 1) op.store(out, at[1], total);
  }
}

// Both sets of axes follow the order of x in memory, with broadcast dimensions outermost.
std::shared_ptr<Split> split(const Call& call) {
  const Array& x = call.in[0];
  const auto rank = [](int64_t stride) { return static_cast<uint64_t>(stride - 1); };
  std::multimap<uint64_t, std::array<int64_t, 3>> order;
  for (int64_t d = x.rank() - 1, out_stride = 1; d >= 0; --d) {
    const bool reduced = std::ranges::count(call.attrs[kReduce.dims], d);
    order.insert({rank(x.strides[d]), {x.shape[d], x.strides[d], reduced ? -1 : out_stride}});
    if (!reduced) out_stride *= x.shape[d];
  }
  auto s = std::make_shared<Split>();
  for (const auto& dimension : order) {
    const auto [size, stride, out_stride] = dimension.second;
    out_stride < 0 ? s->reduced.add(size, {stride}) : s->kept.add(size, {stride, out_stride});
  }
  const int64_t outputs = s->kept.count, length = s->reduced.count;
  if (outputs == 0) return s;
  Tile& tile = s->tile;
  tile = {outputs, length, rank(s->reduced.strides[0][0]) <= rank(s->kept.strides[0][0])};
  tile.parts = std::clamp<int64_t>(length / (tile.depth * kPerPart), 1,
                                   ceil_div(kEnoughBlocks, ceil_div(outputs, tile.width)));
  if (tile.parts > 1) s->scratch_bytes = outputs * tile.parts * sizeof(Extremum<double>::Total);
  return s;
}

std::shared_ptr<const Prepared> prepare(const Call& call) { return split(call); }

template <class Op>
void reduce(Op op, const Call& call) {
  using Total = typename Op::Total;
  const Split& s = call.prepared_as<Split>();
  const auto pass = [&](const typename Op::Item* x, const Axes<1>& reduced, Tile tile) {
    const int threads = tile.width * tile.depth;
    launch(reduce_tiles<Op>,
           {ceil_div(s.kept.count, tile.width) * tile.parts, threads, threads * sizeof(Total)}, op,
           call.out[0].data, x, reinterpret_cast<Total*>(call.scratch), s.kept, reduced, tile);
  };
  pass(call.in[0].as<typename Op::Item>(), s.reduced, s.tile);
  if (s.tile.parts == 1) return;
  Axes<1> parts;
  parts.add(s.tile.parts, {1});
  pass(nullptr, parts, {s.kept.count, parts.count, true});
}

template <Kind kKind>
void accumulate(const Call& call) {
  dispatch_with_halves(call.in[0].dtype, [&]<class T>() {
    if constexpr (kKind == Kind::Sum && std::is_floating_point_v<Widened<T>>) {
      reduce(SumOfFloats<T>{double(call.attrs[kSum.divisor].value())}, call);
    } else {
      reduce(Arithmetic<T, kKind>(), call);
    }
  });
}

// Scratch ends with a frame for each result.
std::shared_ptr<const Prepared> prepare_statistic(const Call& call) {
  const std::shared_ptr<Split> s = split(call);
  s->scratch_bytes += s->kept.count * sizeof(statistics::Frame<double>);
  return s;
}

template <class T>
void measure(const Call& call) {
  const Split& s = call.prepared_as<Split>();
  const statistics::Recipe recipe(call.attrs[kStatistic.kind],
                                  call.attrs[kStatistic.parameter].to<double>(), s.reduced.count,
                                  sizeof(T) == 8);
  auto* const frames =
      reinterpret_cast<statistics::Frame<double>*>(call.scratch + s.scratch_bytes) - s.kept.count;
  for (int turn = 0; turn < recipe.pass_count; ++turn) {
    const statistics::Pass pass = recipe.passes[turn];
    const auto run = [&]<bool kRaises>() {
      reduce(Measurement<T, kRaises>{recipe, pass, turn == 0, turn + 1 == recipe.pass_count,
                                     call.out[0].dtype == DType::Float64, frames, call.out[1].data},
             call);
    };
    pass == statistics::Pass::Powers ? run.template operator()<true>()
                                     : run.template operator()<false>();
  }
}

void statistic(const Call& call) {
  dispatch_with_halves(call.in[0].dtype, [&]<class T>() {
    if constexpr (std::is_floating_point_v<Widened<T>>) measure<T>(call);
  });
}

template <bool kLargest, bool kPosition>
void pick(const Call& call) {
  dispatch_with_halves(call.in[0].dtype, [&]<class T>() {
    using Limits = std::numeric_limits<Widened<T>>;
    Widened<T> worst = kLargest ? Limits::min() : Limits::max();
    if constexpr (Limits::has_infinity) worst = (kLargest ? -1 : 1) * Limits::infinity();
    reduce(Extremum<T>{kLargest, kPosition, worst}, call);
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("sum", DeviceType::CUDA, {accumulate<Kind::Sum>, prepare, kAllDTypes});
  register_kernel("prod", DeviceType::CUDA, {accumulate<Kind::Product>, prepare, kAllDTypes});
  register_kernel("count_nonzero", DeviceType::CUDA,
                  {accumulate<Kind::Count>, prepare, kAllDTypes});
  register_kernel("statistic", DeviceType::CUDA, {statistic, prepare_statistic, kAllDTypes});
  register_kernel("amax", DeviceType::CUDA, {pick<true, false>, prepare, kAllDTypes});
  register_kernel("amin", DeviceType::CUDA, {pick<false, false>, prepare, kAllDTypes});
  register_kernel("argmax", DeviceType::CUDA, {pick<true, true>, prepare, kAllDTypes});
  register_kernel("argmin", DeviceType::CUDA, {pick<false, true>, prepare, kAllDTypes});
});

}  // namespace mg::cuda
