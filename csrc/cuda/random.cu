#include <cmath>

#include "core/halves.h"
#include "core/philox.h"
#include "cuda/ordering.h"

// The draws are those that the top of cpu/random.cpp defines. A thread takes one block of words.
namespace mg::cuda {
namespace {

struct Words {
  std::array<uint32_t, 4> at;

  __device__ uint64_t wide(int i) const { return uint64_t{at[2 * i + 1]} << 32 | at[2 * i]; }
  __device__ uint64_t below(uint64_t bound, int i) const {
    return static_cast<uint64_t>(static_cast<__uint128_t>(wide(i)) * bound >> 64);
  }
  template <class T>
  __device__ T fraction(int i) const {
    return sizeof(T) == 4 ? T(at[i] >> 8) * T(0x1p-24) : T(wide(i) >> 11) * T(0x1p-53);
  }
};

struct Key {
  const uint64_t* data;
  int64_t stride;

  Key(const Array& key) : data(key.as<uint64_t>()), stride(key.strides[0]) {}
  __device__ Words block(int64_t number) const { return {philox(data[0], data[stride], number)}; }
};

// A distribution makes kPerBlock elements of a block: element i is the k-th of its words.
template <class T, class Distribution>
__global__ void draw_items(T* __restrict__ out, int64_t count, Key key, Distribution distribution) {
  constexpr int kCount = Distribution::kPerBlock;
  for (int64_t block = first_thread(); block * kCount < count; block += all_threads()) {
    const Words words = key.block(block);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int64_t i = block * kCount + k;
      if (i < count) out[i] = static_cast<T>(distribution(words, k, i));
    }
  }
}

template <class T, class Distribution>
void draw(const Array& out, Key key, Distribution distribution) {
  launch(draw_items<T, Distribution>, thread_each(ceil_div(out.numel(), Distribution::kPerBlock)),
         out.as<T>(), out.numel(), key, distribution);
}

template <class T>
struct Uniform {
  static constexpr int kPerBlock = 16 / sizeof(T);
  double low, range;
  T most;

  __device__ T operator()(const Words& words, int k, int64_t) const {
    const T value = static_cast<T>(std::fma(double{words.fraction<T>(k)}, range, low));
    return value < most ? value : most;
  }
};

void uniform(const Call& call) {
  const double low = call.attrs[kUniform.low].to<double>(),
               high = call.attrs[kUniform.high].to<double>();
  dispatch_floating(call.out[0].dtype, [&]<class T>() {
    const T most = std::nextafter(static_cast<T>(high), static_cast<T>(low));
    draw<T>(call.out[0], call.in[0], Uniform<T>{low, high - low, most});
  });
}

template <class T>
struct Normal {
  static constexpr int kPerBlock = 16 / sizeof(T);
  T mean, deviation;

  __device__ T operator()(const Words& words, int k, int64_t) const {
    const T radius = deviation * std::sqrt(-2 * std::log(1 - words.fraction<T>(k & ~1)));
    const T angle = (words.fraction<T>(k | 1) - T(0.5)) * T(6.283185307179586);
    return mean + radius * (k % 2 ? std::sin(angle) : std::cos(angle));
  }
};

void normal(const Call& call) {
  const Scalar mean = call.attrs[kNormal.mean], deviation = call.attrs[kNormal.deviation];
  dispatch_floating(call.out[0].dtype, [&]<class T>() {
    draw<T>(call.out[0], call.in[0], Normal<T>{mean.to<T>(), deviation.to<T>()});
  });
}

struct Integers {
  static constexpr int kPerBlock = 2;
  uint64_t low, range, growth;  // of the range, from one element to the next

  __device__ int64_t operator()(const Words& words, int k, int64_t i) const {
    return static_cast<int64_t>(low + words.below(range + i * growth, k));
  }
};

void randint(const Call& call) {
  const uint64_t low = call.attrs[kRandint.low].to<int64_t>();
  const Integers integers = {low, call.attrs[kRandint.high].to<int64_t>() - low, 0};
  dispatch(call.out[0].dtype, [&]<class T>() { draw<T>(call.out[0], call.in[0], integers); });
}

// Runs the shuffle backwards. `steps` are sorted by the place at which they insert. A place holds
// the last number inserted there, or else what its own step moved in from the place that it chose.
__global__ void trace_places(int64_t* out, int64_t count, Key key, const Entry* steps) {
  for (int64_t i = first_thread(); i < count; i += all_threads()) {
    for (int64_t place = i, time = count;;) {
      const Entry now = {place, time};
      const int64_t last = partition_point(count, [&](int64_t r) { return steps[r] < now; }) - 1;
      if (steps[last].key == place) {  // step 0 inserts at place 0, so there is one before
        out[i] = steps[last].position;
        break;
      }
      time = place;
      place = key.block(time / 2).below(time + 1, time % 2);
    }
  }
}

std::shared_ptr<const Prepared> prepare_randperm(const Call& call) {
  return with_scratch(sort_bytes({call.out[0], 0}));
}

void randperm(const Call& call) {
  const Array& out = call.out[0];
  draw<int64_t>(out, call.in[0], Integers{0, 1, 1});
  const Entry* steps = sort_lines(out, 0, false, call.scratch);
  launch(trace_places, thread_each(out.numel()), out.as<int64_t>(), out.numel(), call.in[0], steps);
}

template <class Stored, class T>
struct Dropout {
  static constexpr int kPerBlock = 4;
  const Stored* x;
  Axes<1> axes;
  uint32_t least;
  T scale;

  __device__ Stored operator()(const Words& words, int k, int64_t i) const {
    return Stored(T(x[axes(i)[0]]) * (words.at[k] >= least ? scale : 0));
  }
};

void dropout(const Call& call) {
  const Array& x = call.in[0];
  const double p = call.attrs[kDropout.p];
  const uint32_t least = p < 1 ? static_cast<uint32_t>(p * 0x1p32) : 0;
  const auto as = [&]<class Stored, class T>(Stored, T) {
    const T scale = p < 1 ? static_cast<T>(1 / (1 - p)) : 0;
    draw<Stored>(call.out[0], call.in[1],
                 Dropout<Stored, T>{x.as<Stored>(), axes_of(x), least, scale});
  };
  if (is_half(x.dtype))
    return x.dtype == DType::Float16 ? as(Float16{}, 0.0f) : as(BFloat16{}, 0.0f);
  x.dtype == DType::Float32 ? as(0.0f, 0.0f) : as(0.0, 0.0);
}

}  // namespace

static const Registration kernels([] {
  register_kernel("uniform", DeviceType::CUDA, {uniform});
  register_kernel("normal", DeviceType::CUDA, {normal});
  register_kernel("randint", DeviceType::CUDA, {randint});
  register_kernel("randperm", DeviceType::CUDA, {randperm, prepare_randperm});
  register_kernel("dropout", DeviceType::CUDA, {dropout, nullptr, kAllDTypes});
});

}  // namespace mg::cuda
