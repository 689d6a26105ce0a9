#pragma once

#include "cpu/loops.h"
#include "cpu/simd/vec.h"

// Turns a function of vectors, or of single elements, into a Loop.
namespace mg::cpu::MINIGRAD_ISA {

template <class T, int N>
struct LanesOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

// A vector of N lanes. It is narrower than a Vec when a loop also handles a wider type.
template <class T, int N>
using Lanes = typename LanesOf<T, N>::type;

template <bool kCondition, class Then, class Else>
struct Choose {
  using type = Then;
};
template <class Then, class Else>
struct Choose<false, Then, Else> {
  using type = Else;
};

// Vectors hold a bool as a byte.
template <class T>
using Stored = typename Choose<__is_same(T, bool), uint8_t, T>::type;

// Goes by way of the sizes in between: compilers have vector code only for doubling and halving.
template <class To, class V>
[[gnu::always_inline]] inline auto convert(V v) {
  constexpr int kFrom = sizeof(LaneOf<V>), N = sizeof(V) / kFrom;
  constexpr bool kWidens = kFrom < 4 && sizeof(To) >= 4, kNarrows = kFrom > 2 * sizeof(To);
  if constexpr (kWidens || kNarrows) {
    using Between = typename Choose<kFrom == 1 || kFrom == 4, int16_t, int32_t>::type;
    return convert<To>(__builtin_convertvector(v, Lanes<Between, N>));
  } else {
    return __builtin_convertvector(v, Lanes<To, N>);
  }
}

// Without masked moves the end of a row takes much code, which all loops then share.
#if defined(__AVX512BW__)
#define MINIGRAD_ROW_END [[gnu::always_inline]] inline
#else
#define MINIGRAD_ROW_END [[gnu::noinline]]
#endif

template <class T, int N>
MINIGRAD_ROW_END Lanes<T, N> load_row_end(const char* from, int64_t count) {
  const Vec<T> wide = load_first(reinterpret_cast<const T*>(from), count);
  Lanes<T, N> v;
  __builtin_memcpy(&v, &wide, sizeof v);
  return v;
}

template <class T, int N>
MINIGRAD_ROW_END void store_row_end(char* to, Lanes<T, N> v, int64_t count) {
  Vec<T> wide = {};
  __builtin_memcpy(&wide, &v, sizeof v);
  store_first(reinterpret_cast<T*>(to), wide, count);
}

#undef MINIGRAD_ROW_END

// Reads one row of a block, N elements at a time.
template <class T, int N>
class RowReader {
 public:
  RowReader(const Block& block, int64_t row)
      : data_(block.data + row * block.row_step), repeats_(block.step == 0) {
    if (repeats_) value_ = *reinterpret_cast<const T*>(data_) - Lanes<T, N>{};
  }

  Lanes<T, N> read(int64_t column, int64_t count) const {
    if (repeats_) return value_;
    if (count < N) return load_row_end<T, N>(data_ + column * sizeof(T), count);
    Lanes<T, N> v;
    __builtin_memcpy(&v, data_ + column * sizeof(T), sizeof v);
    return v;
  }

 private:
  const char* data_;
  bool repeats_;
  Lanes<T, N> value_ = {};
};

template <class Function, class Out, int N, class... Readers>
[[gnu::always_inline]] inline void map_row(char* out, int64_t columns, Readers... inputs) {
  using T = Stored<Out>;
  const auto compute = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    const auto result = convert<T>(Function{}(inputs.read(column, count)...));
    if constexpr (__is_same(Out, bool)) {
      return result & 1;  // a comparison gives -1 for true
    } else {
      return result;
    }
  };
  int64_t column = 0;
  for (; column + N <= columns; column += N) {
    const Lanes<T, N> result = compute(column, N);
    __builtin_memcpy(out + column * sizeof(T), &result, sizeof result);
  }
  if (const int64_t count = (columns - column) & (N - 1)) {
    store_row_end<T, N>(out + column * sizeof(T), compute(column, count), count);
  }
}

template <class... T>
constexpr int lanes_for_widest() {
  int lanes = kVectorBytes;
  ((lanes = kLanes<T> < lanes ? kLanes<T> : lanes), ...);
  return lanes;
}

// The positions of the inputs among the blocks.
template <int...>
struct Indices {};

template <class Function, class Out, class... In, int... kIndex>
constexpr Loop vector_loop(Indices<kIndex...>) {
  return [](const Block* blocks, int64_t rows, int64_t columns) __attribute__((flatten)) {
    constexpr int N = lanes_for_widest<Out, In...>();
    for (int64_t row = 0; row < rows; ++row) {
      map_row<Function, Out, N>(blocks[0].data + row * blocks[0].row_step, columns,
                                RowReader<Stored<In>, N>(blocks[kIndex], row)...);
    }
  };
}

template <class Function, class T, int... kIndex>
constexpr Loop scalar_loop(Indices<kIndex...>) {
  return [](const Block* blocks, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const auto at = [&](const Block& block) -> T& {
          return *reinterpret_cast<T*>(block.data + row * block.row_step + column * block.step);
        };
        at(blocks[0]) = static_cast<T>(Function{}(at(blocks[kIndex])...));
      }
    }
  };
}

}  // namespace mg::cpu::MINIGRAD_ISA
