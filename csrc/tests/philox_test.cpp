#include "core/philox.h"

#include <cmath>
#include <numbers>
#include <thread>

#include "core/op.h"
#include "tests/check.h"

namespace mg {
namespace {

constexpr uint64_t kSeed = 0x9a3f51c07be2d486, kTick = 0x0000000500000007;

// Around the sizes of a block, a vector, a tile and a task.
constexpr int64_t kCounts[] = {1, 3, 4, 5, 31, 32, 33, 511, 1025, 40001};

uint32_t word(int64_t i) { return philox(kSeed, kTick, i / 4)[i % 4]; }
uint64_t wide_word(int64_t i) { return uint64_t{word(2 * i + 1)} << 32 | word(2 * i); }
uint64_t below(uint64_t bound, int64_t i) { return __uint128_t{wide_word(i)} * bound >> 64; }

template <class T>
double fraction(int64_t i) {
  return sizeof(T) == 4 ? (word(i) >> 8) * 0x1p-24 : (wide_word(i) >> 11) * 0x1p-53;
}

// A vector as a kernel sees it.
template <class T>
struct Operand : std::vector<T> {
  using std::vector<T>::vector;
  int64_t length = this->size(), stride = 1;

  Array array() {
    const DType real = sizeof(T) == 4 ? DType::Float32 : DType::Float64;
    return {this->data(),
            std::is_integral_v<T> ? DType::Int64 : real,
            true,
            {&length, 1},
            {&stride, 1}};
  }
};

template <class T>
std::vector<T> run(const char* op, std::initializer_list<Array> in, int64_t count,
                   SmallVector<Scalar, 2> scalars = {}) {
  Operand<T> out(count);
  const Array result = out.array();
  find_op(op).kernels[0].run({in, {&result, 1}, {.scalars = scalars, .dtype = result.dtype}});
  return out;
}

Array key() {
  static Operand<uint64_t> words = {kSeed, kTick};
  return words.array();
}

void for_floats_and_counts(auto body) {
  for (int64_t count : kCounts) body(float{}, count), body(double{}, count);
}

// From kat_vectors of Random123, the authors' reference implementation.
TEST(philox_gives_the_published_answers) {
  using Words = std::array<uint32_t, 4>;
  CHECK(philox(0, 0, 0) == Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(philox(-1, -1, -1) == Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  CHECK(philox(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88) ==
        Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST(uniform_scales_each_fraction_with_one_rounding) {
  for_floats_and_counts([]<class T>(T, int64_t count) {
    const auto drawn = run<T>("uniform", {key()}, count, {-0.3, 1.7});
    for (int64_t i = 0; i < count; ++i) {
      CHECK(drawn[i] == static_cast<T>(std::fma(fraction<T>(i), 1.7 + 0.3, -0.3)));
    }
  });
}

TEST(uniform_never_rounds_up_to_its_bound) {
  for (float value : run<float>("uniform", {key()}, 100, {1.0, 1 + 0x1p-23})) CHECK(value == 1);
}

TEST(normal_transforms_pairs_of_fractions) {
  for_floats_and_counts([]<class T>(T, int64_t count) {
    const auto drawn = run<T>("normal", {key()}, count, {1.0, 0.5});
    for (int64_t i = 0; i < count; ++i) {
      const double radius = std::sqrt(-2 * std::log(1 - fraction<T>(i & ~1)));
      const double angle = 2 * std::numbers::pi * (fraction<T>(i | 1) - 0.5);
      const double expected = 1 + 0.5 * radius * (i % 2 ? std::sin(angle) : std::cos(angle));
      CHECK(std::abs(drawn[i] - expected) <= 16 * std::numeric_limits<T>::epsilon());
    }
  });
}

TEST(randint_scales_wide_words_over_any_range) {
  for (int64_t count : kCounts) {
    const auto narrow = run<int64_t>("randint", {key()}, count, {-3, 7});
    const auto widest = run<int64_t>("randint", {key()}, count, {INT64_MIN, INT64_MAX});
    for (int64_t i = 0; i < count; ++i) {
      CHECK(narrow[i] == static_cast<int64_t>(below(10, i)) - 3);
      CHECK(widest[i] == static_cast<int64_t>(below(UINT64_MAX, i) + INT64_MIN));
    }
  }
}

TEST(randperm_shuffles_by_wide_words) {
  for (int64_t count : kCounts) {
    std::vector<int64_t> expected;
    for (int64_t i = 0; i < count; ++i) {
      expected.push_back(i);
      std::swap(expected[i], expected[below(i + 1, i)]);
    }
    CHECK(run<int64_t>("randperm", {key()}, count) == expected);
  }
}

TEST(dropout_masks_alike_for_every_dtype_and_layout) {
  for_floats_and_counts([]<class T>(T, int64_t count) {
    Operand<T> x(count, 3);
    for (int64_t stride : {0, 1}) {
      x.stride = stride;
      const auto kept = run<T>("dropout", {x.array(), key()}, count, {0.75});
      for (int64_t i = 0; i < count; ++i) CHECK(kept[i] == (word(i) >= 0xC0000000 ? 12 : 0));
    }
    CHECK(run<T>("dropout", {x.array(), key()}, count, {0.0}) == std::vector<T>(count, 3));
    CHECK(run<T>("dropout", {x.array(), key()}, count, {1.0}) == std::vector<T>(count, 0));
  });
}

TEST(random_tick_loses_no_tick_between_threads) {
  Operand<uint64_t> state = {kSeed, kTick};
  const auto tick = [&] { return run<uint64_t>("random_tick", {state.array()}, 2); };
  CHECK(tick() == std::vector{kSeed, kTick});
  const auto tick_often = [&] {
    for (int i = 0; i < 10000; ++i) tick();
  };
  std::thread other(tick_often);
  tick_often();
  other.join();
  CHECK(tick() == std::vector{kSeed, kTick + 20001});
}

TEST(random_fork_seeds_from_the_last_block) {
  const auto words = philox(kSeed, kTick, UINT64_MAX);
  CHECK(run<uint64_t>("random_fork", {key()}, 2) ==
        std::vector<uint64_t>{uint64_t{words[1]} << 32 | words[0], 0});
}

}  // namespace
}  // namespace mg
