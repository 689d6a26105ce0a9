#pragma once

#include "cpu/loops.h"
#include "cpu/simd/halves.h"

// Turns a function of vectors, or of single elements, into a Loop.
namespace mg::cpu::MINIGRAD_ISA {

template <bool kCondition, class Then, class Else>
struct Choose {
  using type = Then;
};
template <class Then, class Else>
struct Choose<false, Then, Else> {
  using type = Else;
};

// Vectors hold a bool as a byte, and a 16-bit float as a float.
template <class T>
using Stored = typename Choose<__is_same(T, bool), uint8_t, T>::type;
template <class T>
using Held = typename Choose<Half<T>, float, Stored<T>>::type;

// Goes by way of the sizes in between: compilers have vector code only for doubling and halving.
template <class To, class V>
[[gnu::always_inline]] inline auto convert(V v) {
  constexpr int kFrom = sizeof(LaneOf<V>), N = sizeof(V) / kFrom;
  constexpr bool kWidens = kFrom < 4 && sizeof(To) >= 4, kNarrows = kFrom > 2 * sizeof(To);
  if constexpr (kWidens || kNarrows) {
    using Between = typename Choose<kFrom == 1 || kFrom == 4, int16_t, int32_t>::type;
    return convert<To>(__builtin_convertvector(v, Pack<Between, N>));
  } else {
    return __builtin_convertvector(v, Pack<To, N>);
  }
}

// The end of a row, where fewer than N elements are left. Only a masked move is worth inlining.
template <class T, int N>
struct RowEnd {
  [[gnu::noinline]] static Pack<T, N> load(const void* from, int64_t count) {
    Pack<T, N> v = {};
    for (int i = 0; i < N - 1 && i < count; ++i) v[i] = static_cast<const T*>(from)[i];
    return v;
  }
  [[gnu::noinline]] static void store(void* to, Pack<T, N> v, int64_t count) {
    for (int i = 0; i < N - 1 && i < count; ++i) static_cast<T*>(to)[i] = v[i];
  }
};

template <Half H, int N>
struct RowEnd<H, N> {
  static Vec<float> load(const H* from, int64_t count) { return load_first(from, count); }
  static void store(H* to, Vec<float> v, int64_t count) { store_first(to, v, count); }
};

#if defined(__AVX2__)
template <Plain T, int N>
  requires(sizeof(T) * N == kVectorBytes && (sizeof(T) >= 4 || kVectorBytes == 64))
struct RowEnd<T, N> {
  static Vec<T> load(const void* from, int64_t count) {
    return load_first(static_cast<const T*>(from), count);
  }
  static void store(void* to, Vec<T> v, int64_t count) {
    store_first(static_cast<T*>(to), v, count);
  }
};
#endif

// Reads a block row by row, N elements at a time.
template <class T, int N>
class BlockReader {
 public:
  explicit BlockReader(const Block& block)
      : data_(block.data), row_step_(block.row_step), repeats_(block.step == 0) {}

  void start_row(int64_t row) {
    row_ = reinterpret_cast<const T*>(data_ + row * row_step_);
    if (repeats_) value_ = load_pack<1>(row_)[0] - Pack<Held<T>, N>{};
  }

  Pack<Held<T>, N> read(int64_t column, int64_t count) const {
    if (repeats_) return value_;
    if (count < N) return RowEnd<T, N>::load(row_ + column, count);
    return load_pack<N>(row_ + column);
  }

  Alternating read_twice(int64_t column) const {
    return repeats_ ? Alternating{value_, value_} : Alternating::load(row_ + column);
  }

 private:
  const char* data_;
  int64_t row_step_;
  bool repeats_;
  const T* row_ = nullptr;
  Pack<Held<T>, N> value_ = {};
};

template <class Function, class Out, int N, class... Readers>
[[gnu::always_inline]] inline void map_block(Block out, int64_t rows, int64_t columns,
                                             Readers... inputs) {
  using T = Stored<Out>;
  const auto compute = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    const auto result = convert<Held<T>>(Function{}(inputs.read(column, count)...));
    if constexpr (__is_same(Out, bool)) {
      return result & 1;  // a comparison gives -1 for true
    } else {
      return result;
    }
  };
  const int64_t rest = columns & (N - 1), whole = columns - rest;
  constexpr bool kAlternates =
      __is_same(T, BFloat16) && (__is_same(Readers, BlockReader<T, N>) && ...);
  // Where a second loop went on with the counter of the first, Clang 19 skipped the odd vector.
  [[maybe_unused]] const int64_t twice = columns & -(2 * N);
  int64_t row = 0;
  do {
    (inputs.start_row(row), ...);
    T* to = reinterpret_cast<T*>(out.data + row * out.row_step);
    if constexpr (kAlternates) {
      for (int64_t column = 0; column < twice; column += 2 * N) {
        [&](auto... x) {
          Alternating{Function{}(x.even...), Function{}(x.odd...)}.store(to + column);
        }(inputs.read_twice(column)...);
      }
      if (columns & N) store_pack<N>(to + twice, compute(twice, N));
    } else {
      for (int64_t column = 0; column < whole; column += N)
        store_pack<N>(to + column, compute(column, N));
    }
    if (rest != 0) RowEnd<T, N>::store(to + whole, compute(whole, rest), rest);
  } while (++row < rows);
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
    constexpr int N = lanes_for_widest<Held<Out>, Held<In>...>();
    map_block<Function, Out, N>(blocks[0], rows, columns,
                                BlockReader<Stored<In>, N>(blocks[kIndex])...);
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
