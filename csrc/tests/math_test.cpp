// The error bounds that cpu/simd/math.h states, on the active instruction set.

#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/elementwise.h"
#include "tests/check.h"

namespace mg::cpu {
namespace {

using Exact = long double;

// The edges of the format and of each function's formulas, with their neighbours; then numbers of
// every magnitude, and evenly spaced ones where the functions bend.
template <class T>
std::vector<T> arguments() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> xs;
  for (T edge :
       {T(0), Limits::denorm_min(), Limits::min(), Limits::max(), Limits::infinity(),
        Limits::quiet_NaN(), std::log(Limits::max()), std::log(Limits::min()),
        std::log(Limits::denorm_min()), std::sqrt(T(0.5)), T(1), T(4), T(6), T(10), T(20), T(40)}) {
    for (T x : {std::nextafter(edge, T(0)), edge, std::nextafter(edge, Limits::infinity())}) {
      xs.insert(xs.end(), {x, -x});
    }
  }
  constexpr int kSamples = 15000;
  for (uint64_t i = 0; i < kSamples; ++i) {
    const uint64_t bits = i * 0x9e3779b97f4a7c15;
    std::memcpy(&xs.emplace_back(), &bits, sizeof(T));
    for (double reach : {1.5, 7.0, 110.0, 750.0}) xs.push_back(reach * (2.0 * i / kSamples - 1));
  }
  // A sine or a cosine nearly vanishes at these.
  for (int n = 1; n < 3'000'000; n += 1 + n / 500) {
    for (Exact offset : {0.0, 2e-7 * n, 3e-7 * n}) xs.push_back(n * std::acos(Exact(0)) + offset);
  }
  return xs;
}

// In units in the last place. NaN, infinities and exact zeros must match, signs included.
template <class T>
Exact error_of(T result, Exact exact) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(exact)) return std::isnan(result) ? 0 : INFINITY;
  if (exact == 0 || std::isinf(T(exact))) {
    return result == T(exact) && std::signbit(result) == std::signbit(exact) ? 0 : INFINITY;
  }
  const int exponent = std::max(std::ilogb(exact), Limits::min_exponent - 1);
  return std::abs(result - exact) / std::ldexp(Exact(1), exponent - Limits::digits + 1);
}

template <class T>
void check_bound(const char* op, DType dtype, double bound, Exact (*reference)(Exact)) {
  // Where long double is no wider than T, the reference has an error of its own.
  if (sizeof(Exact) == sizeof(T)) bound += 1.5;
  const Loop loop = find_loop(op, dtype, dtype);
  const auto apply = [&](T* from, T* to, int64_t count) {
    const Block blocks[] = {{reinterpret_cast<char*>(to), 0, sizeof(T)},
                            {reinterpret_cast<char*>(from), 0, sizeof(T)}};
    loop(blocks, 1, count);
  };
  std::vector<T> xs = arguments<T>(), ys(xs.size());
  apply(xs.data(), ys.data(), xs.size());
  for (size_t i = 0; i < xs.size(); ++i) {
    const double error = error_of(ys[i], reference(xs[i]));
    if (!(error <= bound)) fail(op, "(", xs[i], ") in ", dtype, " is off by ", error, " ulp");

    // The end of a row runs other code than its body, and must give the same result.
    T alone;
    apply(&xs[i], &alone, 1);
    CHECK(alone == ys[i] || (std::isnan(alone) && std::isnan(ys[i])));
  }
}

void check_bound(const char* op, double bound, Exact (*reference)(Exact)) {
  check_bound<float>(op, DType::Float32, bound, reference);
  check_bound<double>(op, DType::Float64, bound, reference);
}

TEST(sqrt_is_accurate) { check_bound("sqrt", 0.5, sqrtl); }
TEST(log_is_accurate) { check_bound("log", 1, logl); }
TEST(exp_is_accurate) { check_bound("exp", 1.5, expl); }
TEST(erf_is_accurate) { check_bound("erf", 2, erfl); }
TEST(tanh_is_accurate) { check_bound("tanh", 3, tanhl); }

TEST(log1p_is_accurate) { check_bound("log1p", 2, log1pl); }
TEST(expm1_is_accurate) { check_bound("expm1", 3, expm1l); }
TEST(sin_is_accurate) { check_bound("sin", 3, sinl); }
TEST(cos_is_accurate) { check_bound("cos", 3, cosl); }

TEST(sigmoid_is_accurate) {
  check_bound("sigmoid", 3, [](Exact x) {
    return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x));
  });
}

}  // namespace
}  // namespace mg::cpu
