#include "cpu/simd/random.h"

#include <algorithm>
#include <cmath>

#include "core/kernel.h"
#include "core/philox.h"
#include "cpu/blocking.h"
#include "cpu/random.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

// A key (seed, tick) names a stream of 32-bit words: word i is philox(seed, tick, i / 4)[i % 4].
// Wide word i has word 2i as its low half and word 2i + 1 as its high half. Fraction i, in [0, 1),
// is the top 24 bits of word i for float32, and the top 53 bits of wide word i for float64.
// Element i, in row-major order, is then:
//
//   uniform   fma(fraction i, high - low, low) in float64, rounded, and kept below high
//   normal    Box-Muller: radius sqrt(-2 log(1 - fraction 2k)) and angle
//             2 pi (fraction 2k + 1) - pi give element 2k by the cosine and 2k + 1 by the sine
//   randint   low + (wide word i * (high - low) >> 64)
//   randperm  inserted at place (wide word i * (i + 1) >> 64), whose occupant moves to place i
//   dropout   kept if word i >= floor(p * 2^32)
namespace mg::cpu {
namespace {

// Words drawn at a time, which stay in the L1 cache, and elements per task (about 10 us).
constexpr int64_t kTileWords = 8 * kWordGroup;
constexpr int64_t kGrain = 1 << 14;

struct Key {
  uint64_t seed, tick;

  explicit Key(const Array& key)
      : seed(key.as<uint64_t>()[0]), tick(key.as<uint64_t>()[key.strides[0]]) {}
};

// Calls use(first element, count, words) in order on [begin, end); `begin` is a multiple of 4.
void draw(Key key, int64_t begin, int64_t end, int words_each, const auto& use) {
  alignas(kAlignment) uint32_t words[kTileWords + kWordGroup];  // a reader may start late
  const int64_t tile = kTileWords / words_each;
  for (int64_t first = begin; first < end; first += tile) {
    const int64_t count = std::min(tile, end - first);
    random_loops().draw(words, count * words_each, key.seed, key.tick, first * words_each / 4);
    use(first, count, words);
  }
}

void draw_in_parallel(Key key, int64_t count, int words_each, const auto& use) {
  parallel_for(count, kGrain,
               [&](int64_t begin, int64_t end) { draw(key, begin, end, words_each, use); });
}

uint64_t below(uint64_t bound, const uint32_t* words, int64_t i) {
  const uint64_t wide = uint64_t{words[2 * i + 1]} << 32 | words[2 * i];
  return static_cast<uint64_t>(static_cast<__uint128_t>(wide) * bound >> 64);
}

template <class T>
const Distributions<T>& distributions() {
  return loops_for<T>(random_loops());
}

void random_tick(const Call& call) {
  uint64_t *state = call.in[0].as<uint64_t>(), *key = call.out[0].as<uint64_t>();
  key[0] = state[0];
  key[1] = __atomic_fetch_add(state + call.in[0].strides[0], 1, __ATOMIC_RELAXED);
}

// The new seed comes from the last block of the stream, which no element reaches.
void random_fork(const Call& call) {
  const Key key(call.in[0]);
  const auto words = philox(key.seed, key.tick, ~uint64_t{0});
  call.out[0].as<uint64_t>()[0] = uint64_t{words[1]} << 32 | words[0];
  call.out[0].as<uint64_t>()[1] = 0;
}

void uniform(const Call& call) {
  const Array& out = call.out[0];
  const double low = call.attrs[kUniform.low].to<double>(),
               high = call.attrs[kUniform.high].to<double>();
  dispatch_floating(out.dtype, [&]<class T>() {
    const T most = std::nextafter(static_cast<T>(high), static_cast<T>(low));
    const auto use = [&](int64_t first, int64_t count, const uint32_t* words) {
      distributions<T>().uniform(out.as<T>() + first, words, count, low, high - low, most);
    };
    draw_in_parallel(Key(call.in[0]), out.numel(), sizeof(T) / 4, use);
  });
}

void normal(const Call& call) {
  const Array& out = call.out[0];
  dispatch_floating(out.dtype, [&]<class T>() {
    const T mean = call.attrs[kNormal.mean].to<T>(),
            deviation = call.attrs[kNormal.deviation].to<T>();
    const auto use = [&](int64_t first, int64_t count, const uint32_t* words) {
      distributions<T>().normal(out.as<T>() + first, words, count, mean, deviation);
    };
    draw_in_parallel(Key(call.in[0]), out.numel(), sizeof(T) / 4, use);
  });
}

void randint(const Call& call) {
  const Array& out = call.out[0];
  const uint64_t low = call.attrs[kRandint.low].to<int64_t>();
  const uint64_t range = call.attrs[kRandint.high].to<int64_t>() - low;
  const auto use = [&](int64_t first, int64_t count, const uint32_t* words) {
    dispatch(out.dtype, [&]<class T>() {
      T* to = out.as<T>() + first;
      for (int64_t i = 0; i < count; ++i) {
        to[i] = static_cast<T>(static_cast<int64_t>(low + below(range, words, i)));
      }
    });
  };
  draw_in_parallel(Key(call.in[0]), out.numel(), 2, use);
}

// Fisher-Yates, building the permutation as it goes.
void randperm(const Call& call) {
  int64_t* out = call.out[0].as<int64_t>();
  const auto use = [&](int64_t first, int64_t count, const uint32_t* words) {
    for (int64_t i = first; i < first + count; ++i) {
      out[i] = i;
      std::swap(out[i], out[below(i + 1, words, i - first)]);
    }
  };
  draw(Key(call.in[0]), 0, call.out[0].numel(), 2, use);
}

void dropout(const Call& call) {
  const Array& out = call.out[0];
  const bool dense = call.in[0].is_contiguous();
  if (!dense) copy(out, call.in[0]);
  const Array& x = dense ? call.in[0] : out;
  const double p = call.attrs[kDropout.p];
  parallel_for(out.numel(), kGrain, [&](int64_t begin, int64_t end) {
    if (!is_half(out.dtype)) {
      return dispatch_floating(out.dtype, [&]<class T>() {
        drop(out.as<T>() + begin, x.as<T>() + begin, begin, end - begin, call.in[1], p);
      });
    }
    for (float tile[kTileWords]; begin < end; begin += kTileWords) {
      const CopyAxis part = {std::min(kTileWords, end - begin), 1, 1};
      read_block(tile, Elements(x) + begin, {}, {}, part);
      drop(tile, tile, begin, part.size, call.in[1], p);
      write_block(Elements(out) + begin, tile, {}, {}, part);
    }
  });
}

}  // namespace

template <class T>
void drop(T* out, const T* x, int64_t first, int64_t count, const Array& key, double p) {
  const uint32_t least = p < 1 ? static_cast<uint32_t>(p * 0x1p32) : 0;
  const T scale = p < 1 ? static_cast<T>(1 / (1 - p)) : 0;
  draw(Key(key), first / 4 * 4, first + count, 1,
       [&](int64_t i, int64_t size, const uint32_t* words) {
         const int64_t skipped = std::max<int64_t>(first - i, 0), at = i + skipped - first;
         distributions<T>().dropout(out + at, x + at, words + skipped, size - skipped, least,
                                    scale);
       });
}
template void drop(float*, const float*, int64_t, int64_t, const Array&, double);
template void drop(double*, const double*, int64_t, int64_t, const Array&, double);

static const Registration kernels([] {
  register_kernel("random_tick", DeviceType::CPU, {random_tick});
  register_kernel("random_fork", DeviceType::CPU, {random_fork});
  register_kernel("uniform", DeviceType::CPU, {uniform});
  register_kernel("normal", DeviceType::CPU, {normal});
  register_kernel("randint", DeviceType::CPU, {randint});
  register_kernel("randperm", DeviceType::CPU, {randperm});
  register_kernel("dropout", DeviceType::CPU, {dropout, nullptr, kAllDTypes});
});

}  // namespace mg::cpu
