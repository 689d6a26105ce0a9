#include "cpu/simd/reduction.h"

#include "core/rescaling.h"
#include "cpu/simd/reducing.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

template <class Op, class T, class Total = double, bool kShrinks = false>
void reduce(void* totals, const void* x, const ReductionTile& tile) {
  reduce_tile<Op, T>(static_cast<Total*>(totals), static_cast<const T*>(x), tile, [](auto) {
    return [](const T* at, int64_t lanes) {
      return load_up_to(at, lanes) * T(kShrinks ? kSumUnit : 1);
    };
  });
}

// Adds up small integers, which Term makes of the elements. The compiler vectorizes the dense
// loops.
template <class T, class Term>
void tally(void* totals_data, const void* data, const ReductionTile& tile) {
  constexpr int64_t kBlock = 1 << 15;  // so many 16-bit terms fit in 32 bits
  int64_t* __restrict const totals = static_cast<int64_t*>(totals_data);
  const T* const x = static_cast<const T*>(data);
  const auto [outputs, output_stride, count, stride] = tile;
  if (stride != 1 && output_stride == 1 && outputs >= 8) {
    for (int64_t j = 0; j < count; ++j) {
      for (int64_t i = 0; i < outputs; ++i) totals[i] += Term()(x[j * stride + i]);
    }
    return;
  }
  for (int64_t i = 0; i < outputs; ++i) {
    for (int64_t first = 0; first < count; first += kBlock) {
      const T* const block = x + i * output_stride + first * stride;
      const int64_t length = count - first < kBlock ? count - first : kBlock;
      decltype(Term()(T())) sum = 0;
      if (stride == 1) {
        for (int64_t j = 0; j < length; ++j) sum += Term()(block[j]);
      } else {
        for (int64_t j = 0; j < length; ++j) sum += Term()(block[j * stride]);
      }
      totals[i] += sum;
    }
  }
}

template <class Sum>
struct Value {
  Sum operator()(auto x) const { return x; }
};

// A float is read as its bits, less the sign.
template <bool kFloat>
struct IsNonzero {
  template <class T>
  int32_t operator()(T x) const {
    return static_cast<T>(x << kFloat) != 0;
  }
};

constexpr ReductionLoops make_loops() {
  using enum DType;
  ReductionLoops t = {};
  const auto set = [&](DType dtype, ReduceTile count, ReduceTile sum = nullptr,
                       ReduceTile max = nullptr, ReduceTile min = nullptr) {
    const int i = static_cast<int>(dtype);
    t.count[i] = count, t.sum[i] = sum, t.max[i] = max, t.min[i] = min;
  };
  set(Bool, tally<uint8_t, IsNonzero<false>>, tally<uint8_t, IsNonzero<false>>);
  set(UInt8, tally<uint8_t, IsNonzero<false>>, tally<uint8_t, Value<int32_t>>);
  set(Int8, tally<uint8_t, IsNonzero<false>>, tally<int8_t, Value<int32_t>>);
  set(Int16, tally<uint16_t, IsNonzero<false>>, tally<int16_t, Value<int32_t>>);
  set(Int32, tally<uint32_t, IsNonzero<false>>, tally<int32_t, Value<int64_t>>);
  set(Int64, tally<uint64_t, IsNonzero<false>>, reduce<Sum, uint64_t, uint64_t>);
  set(Float16, tally<uint16_t, IsNonzero<true>>);
  set(BFloat16, tally<uint16_t, IsNonzero<true>>);
  set(Float32, tally<uint32_t, IsNonzero<true>>, reduce<Sum, float>, reduce<Max, float>,
      reduce<Min, float>);
  set(Float64, tally<uint64_t, IsNonzero<true>>, reduce<Sum, double>, reduce<Max, double>,
      reduce<Min, double>);
  t.shrunk_sum[int(Float32)] = reduce<Sum, float, double, true>;
  t.shrunk_sum[int(Float64)] = reduce<Sum, double, double, true>;
  return t;
}

}  // namespace

const ReductionLoops& reduction_loops() {
  static constexpr ReductionLoops loops = make_loops();
  return loops;
}

}  // namespace mg::cpu::MINIGRAD_ISA
