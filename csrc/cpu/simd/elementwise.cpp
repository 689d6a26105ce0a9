// The loops of the elementwise operations: a row for each basic one, and those of core/formulas.h.

#ifndef _REENTRANT
#define _REENTRANT  // macOS declares lgamma_r only then
#endif
#include <math.h>

#include "core/takes_halves.h"
#include "cpu/loops.h"
#include "cpu/simd/map.h"
#include "cpu/simd/math.h"
#include "cpu/simd/power.h"
#include "cpu/simd/special.h"

namespace mg::cpu::baseline {
struct Tag;
}

namespace mg::cpu::MINIGRAD_ISA {

struct Tag;

namespace {

constexpr bool kIsBaseline = __is_same(Tag, baseline::Tag);

enum Flag : unsigned {
  kBool = 1 << 0,
  kIntegers = 1 << 1,
  kFloats = 1 << 2,
  kNumbers = kIntegers | kFloats,
  kAll = kBool | kNumbers,

  kWraps = 1 << 3,     // signed integers use the loop for unsigned ones, whose overflow is defined
  kCompares = 1 << 4,  // the result is bool
  kSelects = 1 << 5,   // the first input is bool
  kScalar = 1 << 6,    // the function takes single elements rather than vectors
  kDivides = 1 << 7,   // see ElementwiseOp::divides
  kHalves = 1 << 8,    // it has loops for the 16-bit floats
  kDivision = kIntegers | kScalar | kDivides,
  kRare = kFloats | kScalar,
};

template <class T>
constexpr bool kIsFloat = __is_same(Held<T>, float) || __is_same(T, double);

constexpr unsigned halves_of(const char* name) { return takes_halves(name) ? kHalves : Flag{}; }

template <unsigned kFlags, class Function, class T>
constexpr Loop make_loop() {
  constexpr unsigned kCategory = kIsFloat<T> ? kFloats : __is_same(T, bool) ? kBool : kIntegers;
  // SSE2 cannot compare 64-bit integers, which labels and indices are.
  constexpr bool kHot =
      kIsFloat<T> ? !(kFlags & kScalar) : __is_same(T, int64_t) && (kFlags & kCompares);
  using Out = typename Choose<(kFlags & kCompares) != 0, bool, T>::type;
  using Argument = typename Choose<(kFlags & kScalar) != 0, T, Vec<Held<T>>>::type;

  if constexpr (!(kFlags & kCategory) || (Half<T> && !(kFlags & kHalves)) ||
                !(kHot || kIsBaseline)) {
    return nullptr;
  } else if constexpr (kFlags & kSelects) {
    return vector_loop<Function, T, bool, T, T>(Indices<1, 2, 3>{});
  } else if constexpr (requires(Argument x) { Function{}(x, x, x); }) {
    return vector_loop<Function, T, T, T, T>(Indices<1, 2, 3>{});
  } else {
    constexpr bool kUnary = requires(Argument x) { Function{}(x); };
    using Inputs = typename Choose<kUnary, Indices<1>, Indices<1, 2>>::type;
    if constexpr (kFlags & kScalar) {
      return scalar_loop<Function, T>(Inputs{});
    } else if constexpr (kUnary) {
      return vector_loop<Function, Out, T>(Inputs{});
    } else {
      return vector_loop<Function, Out, T, T>(Inputs{});
    }
  }
}

template <unsigned kFlags, class F>
constexpr ElementwiseOp row(const char* name, F) {
  constexpr bool kUnsigned = kFlags & kWraps;
  return {name,
          (kFlags & kDivides) != 0,
          {make_loop<kFlags, F, bool>(), make_loop<kFlags, F, uint8_t>(),
           make_loop<kFlags, F, typename Choose<kUnsigned, uint8_t, int8_t>::type>(),
           make_loop<kFlags, F, typename Choose<kUnsigned, uint16_t, int16_t>::type>(),
           make_loop<kFlags, F, typename Choose<kUnsigned, uint32_t, int32_t>::type>(),
           make_loop<kFlags, F, typename Choose<kUnsigned, uint64_t, int64_t>::type>(),
           make_loop<kFlags, F, Float16>(), make_loop<kFlags, F, BFloat16>(),
           make_loop<kFlags, F, float>(), make_loop<kFlags, F, double>()}};
}

template <class T>
T integer_power(T x, int64_t y) {
  if (y < 0) return int64_t{x} == -1 ? (y % 2 != 0 ? -1 : 1) : x == 1;
  uint64_t result = 1;
  for (uint64_t base = x; y != 0; y >>= 1, base *= base) {
    if (y & 1) result *= base;
  }
  return result;
}

// The kernel has rejected zero, and the hardware traps on the most negative number over -1.
template <class T>
T truncated_remainder(T a, T b) {
  return b != 0 && int64_t{b} != -1 ? a % b : 0;
}

template <class T>
T floor_divide(T a, T b) {
  if (b == 0 || int64_t{b} == -1) return -static_cast<uint64_t>(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// A fused multiply-add takes a multiple of b off exactly, provided that less than b is left.
template <class V, class T = LaneOf<V>>
[[gnu::noinline]] V fmod(V a, V b) {
  V rest = abs(a);
#if defined(__FMA__) || defined(__aarch64__)
  const V times = -round(abs(a / b)), size = abs(b);
  for (int i = 0; i < kLanes<T>; ++i) rest[i] = MINIGRAD_LIBM(fma, times[i], size[i], rest[i]);
#endif
  const auto exact = [](T x, T y) { return MINIGRAD_LIBM(fmod, x, y); };
  return unless(copysign(rest < 0 ? rest + abs(b) : rest, a), ~(abs(rest) < abs(b)), exact, a, b);
}

// Gives what a truncated division leaves the sign of the divisor. It takes numbers or vectors.
template <class V>
V floored(V rest, V b) {
  return ((rest != 0) & ((rest < 0) ^ (b < 0))) ? rest + b : rest;
}

// floor(a / b) would be off by one where the quotient rounds up to an integer.
template <class V, class T = LaneOf<V>>
[[gnu::noinline]] V floored_quotient(V a, V b) {
  const V rest = fmod(a, b), truncated = (a - rest) / b;
  const V quotient = ((rest != 0) & ((rest < 0) ^ (b < 0))) ? truncated - 1 : truncated;
  const V whole = floor(quotient);
  return b == 0 ? a / b : copysign(quotient - whole > T(0.5) ? whole + 1 : whole, a / b);
}

// The series is exact enough for float32, except near the zeros.
template <class V, class T = LaneOf<V>>
[[gnu::noinline]] V log_gamma(V x) {
  const V y = sizeof(T) == 4 ? in_float64(x, stirling) : V{};
  const auto exact = [](double a) {
    int sign;  // lgamma() would store it in a global variable, from several threads
    return ::lgamma_r(a, &sign);
  };
  return unless(y, ~((abs(y) > T(1e-4)) & (abs(y) < kInfinity<T>)), exact, x);
}

// The normal distribution has exp(-a^2 / 2) * (1/2 + u P(u)) beyond a, where u = a / (a + 4). P is
// a weighted fit up to a = kReach, past which the tail counts as zero.
template <class T>
struct Tail;
template <>
struct Tail<float> {
  static constexpr float kReach = 8;
  static constexpr float kP[] = {-1.59576827f, 2.40418548f,   -2.10571344f, 0.864810977f,
                                 0.138086481f, -0.293177524f, 0.0867377933f};
};
template <>
struct Tail<double> {
  static constexpr double kReach = 12;
  static constexpr double kP[] = {
      -1.5957691216057426,  2.404230878396686,     -2.106537770343863,    0.8719249390917623,
      0.10515917169471616,  -0.2090853166536093,   -0.024407275804054624, 0.05411853832394569,
      0.017382533384024523, -0.008639560958750627, -0.017621936447513992, 0.015723291079055925,
      -0.0205736175105984,  0.026019750121349317,  -0.015190689570234216, 0.0032659078163749986};
};

// gelu(x) is x times the normal distribution function. This is that function, or gelu's derivative.
template <bool kSlope, class V, class T = LaneOf<V>>
V normal_tail(V x) {
  const V size = not_tiny(abs(x));
  const auto far = size > Tail<T>::kReach;
  const V a = far ? splat(Tail<T>::kReach) : size, u = a / (a + 4);
  const Exponential<T> e(a * a * T(-0.5));
  V ratio = u * polynomial(u, Tail<T>::kP) + T(0.5);
  if constexpr (kSlope) ratio -= size * T(M_2_SQRTPI * M_SQRT1_2 / 2);
  const V scaled = ratio * (far ? V{} : power_of_two(e.rounded)), tail = scaled * e.excess + scaled;
  return x < 0 ? tail : 1 - tail;
}

template <class V>
V normal_cdf(V x) {
  return normal_tail<false>(x);
}
template <class V>
V gelu_slope(V x) {
  return normal_tail<true>(x);
}

// log(1 + exp(-|x|)), which a softplus has beyond its straight lines.
template <class V, class T = LaneOf<V>>
V logistic_tail(V x) {
  const V e = exp(-abs(x)), f = not_tiny(e);
  const auto halved = f > T(M_SQRT2 - 1);
  return f > e ? e : Logarithm<T>{halved ? splat(T(1)) : V{}, halved ? (f - 1) / 2 : f}.value();
}

template <class V>
V pow(V x, V y) {
  return power(x, y);
}

template <class Mask, class V>
V where(Mask mask, V a, V b) {
  return mask ? a : b;
}
template <class Mask, class V>
V where(Mask mask, LaneOf<V> a, V b) {
  return mask ? splat(a) : b;
}
template <class Mask, class V>
V where(Mask mask, V a, LaneOf<V> b) {
  return mask ? a : splat(b);
}

#define PART(name, parameters, ...)       \
  template <class V, class T = LaneOf<V>> \
  V name parameters {                     \
    return __VA_ARGS__;                   \
  }
#define FORMULA(name, tags, ...) PART(name, __VA_ARGS__)
#include "core/formulas.h"

// clang-format off
constexpr ElementwiseOp kRows[] = {
  row<kNumbers | kWraps | halves_of("add")>("add", [](auto a, auto b) { return a + b; }),
  row<kNumbers | kWraps | halves_of("sub")>("sub", [](auto a, auto b) { return a - b; }),
  row<kNumbers | kWraps | halves_of("mul")>("mul", [](auto a, auto b) { return a * b; }),
  row<kNumbers | kWraps | halves_of("neg")>("neg", [](auto x) { return -x; }),
  row<kBool>("add", [](auto a, auto b) { return a | b; }),
  row<kBool>("mul", [](auto a, auto b) { return a & b; }),
  row<kFloats>("div", [](auto a, auto b) { return a / b; }),
  row<kFloats>("pow", [](auto a, auto b) { return pow(a, b); }),
  row<kIntegers | kScalar>("pow", [](auto a, auto b) { return integer_power(a, b); }),
  row<kDivision>("floor_divide", [](auto a, auto b) { return floor_divide(a, b); }),
  row<kDivision>("remainder", [](auto a, auto b) {
    return floored(truncated_remainder(a, b), b);
  }),
  row<kDivision>("fmod", [](auto a, auto b) { return truncated_remainder(a, b); }),
  row<kFloats>("floor_divide", [](auto a, auto b) { return floored_quotient(a, b); }),
  row<kFloats>("remainder", [](auto a, auto b) { return floored(fmod(a, b), b); }),
  row<kFloats>("fmod", [](auto a, auto b) { return fmod(a, b); }),

  row<kFloats>("abs", [](auto x) { return abs(x); }),
  row<kIntegers | kScalar>("abs", [](auto x) { return x > 0 ? uint64_t(x) : -uint64_t(x); }),
  row<kNumbers>("sign", [](auto x) { return (x < 0) - (x > 0); }),
  row<kNumbers | halves_of("relu")>("relu", [](auto x) { return x < 0 ? decltype(x){} : x; }),
  row<kAll>("maximum", [](auto a, auto b) { return a != a ? a : a >= b ? a : b; }),
  row<kAll>("minimum", [](auto a, auto b) { return a != a ? a : a <= b ? a : b; }),

  row<kAll | kCompares | halves_of("eq")>("eq", [](auto a, auto b) { return a == b; }),
  row<kAll | kCompares | halves_of("ne")>("ne", [](auto a, auto b) { return a != b; }),
  row<kAll | kCompares | halves_of("lt")>("lt", [](auto a, auto b) { return a < b; }),
  row<kAll | kCompares | halves_of("le")>("le", [](auto a, auto b) { return a <= b; }),
  row<kAll | kSelects | halves_of("where")>("where", [](auto c, auto a, auto b) {
    return convert<LaneOf<decltype(a == b)>>(c) != 0 ? a : b;
  }),

  row<kBool | kIntegers | kWraps>("bitwise_and", [](auto a, auto b) { return a & b; }),
  row<kBool | kIntegers | kWraps>("bitwise_or", [](auto a, auto b) { return a | b; }),
  row<kBool | kIntegers | kWraps>("bitwise_xor", [](auto a, auto b) { return a ^ b; }),

  row<kFloats>("exp", [](auto x) { return exp(x); }),
  row<kFloats>("log", [](auto x) { return log(x); }),
  row<kFloats>("sqrt", [](auto x) { return sqrt(x); }),
  row<kFloats | halves_of("tanh")>("tanh", [](auto x) { return tanh(x); }),
  row<kFloats | halves_of("sigmoid")>("sigmoid", [](auto x) { return sigmoid(x); }),
  row<kFloats>("erf", [](auto x) { return erf(x); }),
  row<kFloats>("erfc", [](auto x) { return erfc(x); }),
  row<kFloats>("erfinv", [](auto x) { return erfinv(x); }),
  row<kFloats>("lgamma", [](auto x) { return log_gamma(x); }),
  row<kFloats>("polygamma", [](auto n, auto x) { return polygamma(n, x); }),
  row<kFloats>("exp2", [](auto x) { return exp2(x); }),
  row<kFloats>("log10", [](auto x) { return log10(x); }),
  row<kFloats>("expm1", [](auto x) { return expm1(x); }),
  row<kFloats>("log1p", [](auto x) { return log1p(x); }),
  row<kFloats>("log2", [](auto x) { return log2(x); }),
  row<kFloats>("sin", [](auto x) { return circular<kSine>(x); }),
  row<kFloats>("cos", [](auto x) { return circular<kCosine>(x); }),
  row<kFloats>("tan", [](auto x) { return circular<kTangent>(x); }),
  row<kFloats>("asin", [](auto x) { return atan2(x, other_leg(x)); }),
  row<kFloats>("acos", [](auto x) { return atan2(other_leg(x), x); }),
  row<kFloats>("atan", [](auto x) { return atan2(x, decltype(x){} + 1); }),
  row<kFloats>("atan2", [](auto y, auto x) { return atan2(y, x); }),
  row<kFloats>("sinh", [](auto x) { return hyperbolic<false>(x); }),
  row<kFloats>("cosh", [](auto x) { return hyperbolic<true>(x); }),
  row<kFloats>("atanh", [](auto x) { return atanh(x); }),
  row<kFloats>("floor", [](auto x) { return floor(x); }),
  row<kFloats>("ceil", [](auto x) { return ceil(x); }),
  row<kFloats>("trunc", [](auto x) { return trunc(x); }),
  row<kFloats>("round", [](auto x) { return round(x); }),

  row<kRare>("asinh", [](auto x) { return MINIGRAD_LIBM(asinh, x); }),
  row<kRare>("acosh", [](auto x) { return MINIGRAD_LIBM(acosh, x); }),

#define FORMULA(name, tags, parameters, ...) \
  row<kFloats | halves_of(#name)>(#name, []<class V, class T = LaneOf<V>> parameters { return __VA_ARGS__; }),
#include "core/formulas.h"
};
// clang-format on

constexpr ElementwiseTable make_table() {
  ElementwiseTable t = {kRows, kRows + sizeof kRows / sizeof *kRows, {}};
  // Masks, images, counts and NumPy's default dtype all arrive by these casts.
  using Same = decltype([](auto x) { return x; });
  const auto cast = [&](DType to, DType from) -> Loop& { return t.casts[int(to)][int(from)]; };
  cast(DType::Float32, DType::Bool) = vector_loop<Same, float, uint8_t>(Indices<1>{});
  cast(DType::Float32, DType::UInt8) = vector_loop<Same, float, uint8_t>(Indices<1>{});
  cast(DType::Float32, DType::Float64) = vector_loop<Same, float, double>(Indices<1>{});
  cast(DType::Float64, DType::Float32) = vector_loop<Same, double, float>(Indices<1>{});
  cast(DType::Float32, DType::Int64) = vector_loop<Same, float, int64_t>(Indices<1>{});
  cast(DType::Float32, DType::Int32) = vector_loop<Same, float, int32_t>(Indices<1>{});
  cast(DType::Float64, DType::Int64) = vector_loop<Same, double, int64_t>(Indices<1>{});
  cast(DType::Float32, DType::Float16) = vector_loop<Same, float, Float16>(Indices<1>{});
  cast(DType::Float32, DType::BFloat16) = vector_loop<Same, float, BFloat16>(Indices<1>{});
  cast(DType::Float16, DType::Float32) = vector_loop<Same, Float16, float>(Indices<1>{});
  cast(DType::BFloat16, DType::Float32) = vector_loop<Same, BFloat16, float>(Indices<1>{});
  cast(DType::Int64, DType::Bool) = vector_loop<Same, int64_t, uint8_t>(Indices<1>{});
  return t;
}

}  // namespace

const ElementwiseTable& elementwise_table() {
  static const ElementwiseTable table = make_table();
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
