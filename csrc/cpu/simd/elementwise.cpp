// The table of elementwise operations, near the end of this file, has one row for each.

#ifndef _REENTRANT
#define _REENTRANT  // macOS declares lgamma_r only then
#endif
#include <math.h>

#include "cpu/loops.h"
#include "cpu/simd/map.h"
#include "cpu/simd/math.h"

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
  kDivision = kNumbers | kScalar | kDivides,
  kRare = kFloats | kScalar,
};

template <class T>
constexpr bool kIsFloat = __is_same(T, float) || __is_same(T, double);

template <unsigned kFlags, class Function, class T>
constexpr Loop make_loop() {
  constexpr unsigned kCategory = kIsFloat<T> ? kFloats : __is_same(T, bool) ? kBool : kIntegers;
  constexpr bool kHot = kIsFloat<T> && !(kFlags & kScalar);
  using Out = typename Choose<(kFlags & kCompares) != 0, bool, T>::type;
  using Argument = typename Choose<(kFlags & kScalar) != 0, T, Vec<Stored<T>>>::type;

  if constexpr (!(kFlags & kCategory) || !(kHot || kIsBaseline)) {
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

// Rows of one name add up, so that each category of dtypes can have its own function.
template <unsigned kFlags, class F>
constexpr void row(ElementwiseTable& table, const char* name, F) {
  ElementwiseOp* op = table.ops;
  while (op->name && __builtin_strcmp(op->name, name) != 0) ++op;
  op->name = name;
  op->divides |= (kFlags & kDivides) != 0;

  constexpr bool kUnsigned = kFlags & kWraps;
  const Loop loops[kDTypeCount] = {
      make_loop<kFlags, F, bool>(),
      make_loop<kFlags, F, uint8_t>(),
      make_loop<kFlags, F, typename Choose<kUnsigned, uint8_t, int8_t>::type>(),
      make_loop<kFlags, F, typename Choose<kUnsigned, uint16_t, int16_t>::type>(),
      make_loop<kFlags, F, typename Choose<kUnsigned, uint32_t, int32_t>::type>(),
      make_loop<kFlags, F, typename Choose<kUnsigned, uint64_t, int64_t>::type>(),
      nullptr,  // the 16-bit floats
      nullptr,
      make_loop<kFlags, F, float>(),
      make_loop<kFlags, F, double>()};
  for (int i = 0; i < kDTypeCount; ++i) {
    if (loops[i]) op->loops[i] = loops[i];
  }
}

// The C library's function for the type of its arguments.
#define MINIGRAD_LIBM(name, x, ...) \
  (sizeof(x) == 4 ? ::name##f(x __VA_OPT__(, ) __VA_ARGS__) : ::name(x __VA_OPT__(, ) __VA_ARGS__))

// Raises a vector to one of the exponents that models use, if `y` is one.
template <class V, class T>
bool raise_cheaply(V& x, T y) {
  if (y == 2) {
    x = x * x;
  } else if (y == 3) {
    x = x * x * x;
  } else if (y == T(0.5) || y == T(-0.5)) {
    const V root = x == -kInfinity<T> ? -x : abs(sqrt(x));
    x = y > 0 ? root : 1 / root;
  } else if (y == -1 || y == -2) {
    x = 1 / (y == -1 ? x : x * x);
  } else if (y != 1) {
    return false;
  }
  return true;
}

// The formula depends on the exponent's value alone, so layout and fusion cannot change the bits.
template <class V>
[[gnu::noinline]] V power_by_lane(V x, V y) {
  for (int i = 0; i < kLanes<LaneOf<V>>; ++i) {
    V base = splat(x[i]);
    x[i] = raise_cheaply(base, y[i]) ? base[0] : MINIGRAD_LIBM(pow, x[i], y[i]);
  }
  return x;
}

template <class V>
V power(V x, V y) {
  return !any(y != y[0]) && raise_cheaply(x, y[0]) ? x : power_by_lane(x, y);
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
  if constexpr (kIsFloat<T>) {
    return MINIGRAD_LIBM(fmod, a, b);
  } else {
    return b != 0 && int64_t{b} != -1 ? a % b : 0;
  }
}

template <class T>
T remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T floor_divide(T a, T b) {
  if constexpr (kIsFloat<T>) {
    if (b == 0) return a / b;
    // floor(a / b) would be off by one where the quotient rounds up to an integer.
    const T rest = MINIGRAD_LIBM(fmod, a, b);
    const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return MINIGRAD_LIBM(copysign, quotient, a / b);
    const T whole = MINIGRAD_LIBM(floor, quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    if (b == 0 || int64_t{b} == -1) return -static_cast<uint64_t>(a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

// lgamma() would store the sign in a global variable, from several threads.
[[maybe_unused]] double log_gamma(double x) {
  int sign;
  return ::lgamma_r(x, &sign);
}

// Derivative n + 1 of log_gamma(), by the Euler-Maclaurin formula for Hurwitz's zeta function.
[[maybe_unused]] double polygamma(double n, double x) {
  const double sign = ::fmod(n, 2) == 0 ? -1 : 1;
  if (x < 0) {
    // f(x) + sign * f(1 - x) has the period 1.
    const double periodic = polygamma(n, x - ::floor(x)) + sign * polygamma(n, ::ceil(x) - x);
    return periodic - sign * polygamma(n, 1 - x);
  }
  double sum = 0;
  for (; x < 16; ++x) sum += n == 0 ? 1 / x : ::pow(x, -n - 1);
  const double power = ::pow(x, -n);
  sum += (n == 0 ? -::log(x) : power / n) + power / (2 * x);
  constexpr double kBernoulli[] = {1.0 / 12,       -1.0 / 720,     1.0 / 30240,
                                   -1.0 / 1209600, 1.0 / 47900160, -691.0 / 1307674368000};
  double term = power * (n + 1) / (x * x);
  for (int j = 0; j < 6; ++j) {
    sum += kBernoulli[j] * term;
    term *= (n + 2 * j + 2) * (n + 2 * j + 3) / (x * x);
  }
  return sign * ::tgamma(n + 1) * sum;
}

// Halley's method, from a guess that is at most 12% off.
[[maybe_unused]] double inverse_erf(double y) {
  const double size = ::fabs(y), depth = -::log1p(-size) - ::log1p(size);
  if (!(size < 1)) return y * depth;
  double x = size < 0.5 ? size / M_2_SQRTPI : ::sqrt(depth - ::log1p(0.6 * depth) * 0.5);
  for (int step = 0; step < 4; ++step) {
    const double excess = size < 0.5 ? ::erf(x) - size : (1 - size) - ::erfc(x);
    x -= excess / (M_2_SQRTPI * ::exp(-x * x) + x * excess);
  }
  return ::copysign(x, y);
}

template <class V>
V clamp(V x, V low, V high) {
  x = ((x < low) | (low != low)) ? low : x;
  return ((x > high) | (high != high)) ? high : x;
}

// gelu(x) is x times the normal distribution function.
template <class V, class T = LaneOf<V>>
V normal_cdf(V x) {
  return erf(x * T(M_SQRT1_2)) * T(0.5) + T(0.5);
}

template <class V, class T = LaneOf<V>>
V gelu_slope(V x) {
  return normal_cdf(x) + x * exp(x * x * T(-0.5)) * T(M_2_SQRTPI * M_SQRT1_2 / 2);
}

// Its tanh form is x * sigmoid(x * gelu_gate(x * x)).
template <class V, class T = LaneOf<V>>
V gelu_gate(V square) {
  return (square * T(0.044715) + 1) * T(2 * M_2_SQRTPI * M_SQRT1_2);
}

// The derivative of x * sigmoid(v), given v and x * dv/dx.
template <class V>
V gated_slope(V v, V scaled_slope) {
  const V gate = sigmoid(v);
  return gate * ((1 - gate) * scaled_slope + 1);
}

constexpr ElementwiseTable make_table() {
  ElementwiseTable t = {};
  // clang-format off
  row<kNumbers | kWraps>(t, "add", [](auto a, auto b) { return a + b; });
  row<kNumbers | kWraps>(t, "sub", [](auto a, auto b) { return a - b; });
  row<kNumbers | kWraps>(t, "mul", [](auto a, auto b) { return a * b; });
  row<kNumbers | kWraps>(t, "neg", [](auto x) { return -x; });
  row<kBool>(t, "add", [](auto a, auto b) { return a | b; });
  row<kBool>(t, "mul", [](auto a, auto b) { return a & b; });
  row<kFloats>(t, "div", [](auto a, auto b) { return a / b; });
  row<kFloats>(t, "pow", [](auto a, auto b) { return power(a, b); });
  row<kIntegers | kScalar>(t, "pow", [](auto a, auto b) { return integer_power(a, b); });
  row<kDivision>(t, "floor_divide", [](auto a, auto b) { return floor_divide(a, b); });
  row<kDivision>(t, "remainder", [](auto a, auto b) { return remainder(a, b); });
  row<kDivision>(t, "fmod", [](auto a, auto b) { return truncated_remainder(a, b); });

  row<kFloats>(t, "abs", [](auto x) { return abs(x); });
  row<kIntegers | kScalar>(t, "abs", [](auto x) { return x > 0 ? uint64_t(x) : -uint64_t(x); });
  row<kNumbers>(t, "sign", [](auto x) { return (x < 0) - (x > 0); });
  row<kNumbers>(t, "relu", [](auto x) { return x < 0 ? decltype(x){} : x; });
  row<kAll>(t, "maximum", [](auto a, auto b) { return a != a ? a : a >= b ? a : b; });
  row<kAll>(t, "minimum", [](auto a, auto b) { return a != a ? a : a <= b ? a : b; });
  row<kFloats>(t, "clamp", [](auto x, auto low, auto high) { return clamp(x, low, high); });

  row<kAll | kCompares>(t, "eq", [](auto a, auto b) { return a == b; });
  row<kAll | kCompares>(t, "ne", [](auto a, auto b) { return a != b; });
  row<kAll | kCompares>(t, "lt", [](auto a, auto b) { return a < b; });
  row<kAll | kCompares>(t, "le", [](auto a, auto b) { return a <= b; });
  row<kAll | kSelects>(t, "where", [](auto c, auto a, auto b) {
    return convert<LaneOf<decltype(a == b)>>(c) != 0 ? a : b;
  });

  row<kBool | kIntegers | kWraps>(t, "bitwise_and", [](auto a, auto b) { return a & b; });
  row<kBool | kIntegers | kWraps>(t, "bitwise_or", [](auto a, auto b) { return a | b; });
  row<kBool | kIntegers | kWraps>(t, "bitwise_xor", [](auto a, auto b) { return a ^ b; });

  row<kFloats>(t, "exp", [](auto x) { return exp(x); });
  row<kFloats>(t, "log", [](auto x) { return log(x); });
  row<kFloats>(t, "sqrt", [](auto x) { return sqrt(x); });
  row<kFloats>(t, "tanh", [](auto x) { return tanh(x); });
  row<kFloats>(t, "sigmoid", [](auto x) { return sigmoid(x); });
  row<kFloats>(t, "erf", [](auto x) { return erf(x); });
  row<kFloats>(t, "expm1", [](auto x) { return expm1(x); });
  row<kFloats>(t, "log1p", [](auto x) { return log1p(x); });
  row<kFloats>(t, "sin", [](auto x) { return sine<false>(x); });
  row<kFloats>(t, "cos", [](auto x) { return sine<true>(x); });
  row<kFloats>(t, "floor", [](auto x) { return floor(x); });
  row<kFloats>(t, "round", [](auto x) { return round(x); });
  row<kFloats>(t, "gelu", [](auto x) { return x * normal_cdf(x); });
  row<kFloats>(t, "gelu_tanh", [](auto x) { return x * sigmoid(x * gelu_gate(x * x)); });
  row<kFloats>(t, "silu", [](auto x) { return x * sigmoid(x); });

  row<kRare>(t, "log2", [](auto x) { return MINIGRAD_LIBM(log2, x); });
  row<kRare>(t, "log10", [](auto x) { return MINIGRAD_LIBM(log10, x); });
  row<kRare>(t, "tan", [](auto x) { return MINIGRAD_LIBM(tan, x); });
  row<kRare>(t, "asin", [](auto x) { return MINIGRAD_LIBM(asin, x); });
  row<kRare>(t, "acos", [](auto x) { return MINIGRAD_LIBM(acos, x); });
  row<kRare>(t, "atan", [](auto x) { return MINIGRAD_LIBM(atan, x); });
  row<kRare>(t, "sinh", [](auto x) { return MINIGRAD_LIBM(sinh, x); });
  row<kRare>(t, "cosh", [](auto x) { return MINIGRAD_LIBM(cosh, x); });
  row<kRare>(t, "asinh", [](auto x) { return MINIGRAD_LIBM(asinh, x); });
  row<kRare>(t, "acosh", [](auto x) { return MINIGRAD_LIBM(acosh, x); });
  row<kRare>(t, "atanh", [](auto x) { return MINIGRAD_LIBM(atanh, x); });
  row<kRare>(t, "erfc", [](auto x) { return MINIGRAD_LIBM(erfc, x); });
  row<kRare>(t, "atan2", [](auto y, auto x) { return MINIGRAD_LIBM(atan2, y, x); });
  row<kRare>(t, "erfinv", [](auto x) { return inverse_erf(x); });
  row<kRare>(t, "lgamma", [](auto x) { return log_gamma(x); });
  row<kRare>(t, "polygamma", [](auto n, auto x) { return polygamma(n, x); });

  row<kFloats>(t, "tanh_backward", [](auto g, auto y) { return g * (1 - y * y); });
  row<kFloats>(t, "sigmoid_backward", [](auto g, auto y) { return g * (1 - y) * y; });
  row<kFloats>(t, "relu_backward", [](auto g, auto y) { return y <= 0 ? decltype(g){} : g; });
  row<kFloats>(t, "gelu_backward", [](auto g, auto x) { return g * gelu_slope(x); });
  row<kFloats>(t, "silu_backward", [](auto g, auto x) { return g * gated_slope(x, x); });
  row<kFloats>(t, "gelu_tanh_backward", [](auto g, auto x) {
    return g * gated_slope(x * gelu_gate(x * x), x * gelu_gate(3 * x * x));
  });
  // clang-format on

  // Masks, images and NumPy's default dtype all arrive by these casts.
  using Same = decltype([](auto x) { return x; });
  const auto cast = [&](DType to, DType from) -> Loop& { return t.casts[int(to)][int(from)]; };
  cast(DType::Float32, DType::Bool) = vector_loop<Same, float, uint8_t>(Indices<1>{});
  cast(DType::Float32, DType::UInt8) = vector_loop<Same, float, uint8_t>(Indices<1>{});
  cast(DType::Float32, DType::Float64) = vector_loop<Same, float, double>(Indices<1>{});
  cast(DType::Float64, DType::Float32) = vector_loop<Same, double, float>(Indices<1>{});
  return t;
}

}  // namespace

const ElementwiseTable& elementwise_table() {
  static const ElementwiseTable table = make_table();
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
