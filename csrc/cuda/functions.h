#ifndef MINIGRAD_CUDA_FUNCTIONS_H
#define MINIGRAD_CUDA_FUNCTIONS_H

#include "core/halves.h"

// What happens to single elements. NVRTC compiles this text at the top of each fused kernel, where
// there are no headers, so it uses the language and CUDA's built-ins alone. The build pastes in the
// files that it includes.
namespace mg::cuda {

// Neighbouring elements, which one instruction loads or stores.
template <class T, int kWidth>
struct alignas(kWidth * sizeof(T)) Pack {
  T at[kWidth];

  // The step is 1, or 0 to repeat one element.
  __device__ static Pack load(const T* from, long long step) {
    if (step != 0) return *reinterpret_cast<const Pack*>(from);
    Pack pack;
    for (int k = 0; k < kWidth; ++k) pack.at[k] = *from;
    return pack;
  }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
};

// The argument of every generated kernel: its outputs and then its inputs, and their Axes.
struct FusedArguments {
  static constexpr int kMaxRank = 6, kMaxOperands = 24;
  void* data[kMaxOperands];
  long long count, packed, rank, sizes[kMaxRank], strides[kMaxRank][kMaxOperands];

  template <int N>
  __device__ void locate(unsigned long long position, long long (&at)[N]) const {
#pragma unroll 1
    for (int d = 0; d < rank; ++d) {
      const unsigned long long outer = d + 1 < rank ? position / sizes[d] : 0;
#pragma unroll
      for (int i = 0; i < N; ++i) at[i] += (position - outer * sizes[d]) * strides[d][i];
      position = outer;
    }
  }
};

// One for each elementwise operation, under its name. A bool is a byte to them.
namespace functions {

// clang-format off
template <class A, class B> inline constexpr bool kSame = false;
template <class A> inline constexpr bool kSame<A, A> = true;
template <class T> inline constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;
// clang-format on

// A float that is out of range gives what it does on the CPU, where CUDA's own rule would saturate.
template <class To, class From>
__device__ To cast(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, Float16> || kSame<From, BFloat16>) {
    return cast<To>(float(x));
  } else if constexpr (kSame<To, Float16> || kSame<To, BFloat16>) {
    return To(float(x));
  } else if constexpr (!kIsFloat<From> || kIsFloat<To> || kSame<To, bool>) {
    return To(x);
  } else if constexpr (sizeof(To) == 8 || kSame<To, unsigned char>) {
    return To(x >= -0x1p63f && x < 0x1p63f ? static_cast<long long>(x) : 1ull << 63);
  } else {
    return To(x >= -0x1p31f && x < 0x1p31f ? static_cast<int>(x) : 1u << 31);
  }
}

// Integers are computed as unsigned ones, whose overflow is defined.
template <class T>
__device__ auto wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else {
    return static_cast<unsigned long long>(x);
  }
}

// Compilers warn of x < 0 where x is unsigned.
template <class T>
__device__ bool is_negative(T x) {
  return x <= 0 && x != 0;
}

template <class T>
__device__ T abs(T x) {
  if constexpr (kIsFloat<T>) {
    return ::fabs(x);
  } else {
    return x > 0 ? x : 0 - wrapping(x);
  }
}

template <class T>
__device__ T pow(T x, T y) {
  if constexpr (kIsFloat<T>) {
    // The exponents that models use are quicker and more exact this way.
    if (y == 1 || y == 2 || y == 3) return y == 1 ? x : y == 2 ? x * x : x * x * x;
    if (y == -1 || y == -2) return y == -1 ? 1 / x : 1 / x / x;
    if (abs(y) == T(0.5) && x > 0) return y > 0 ? ::sqrt(x) : 1 / ::sqrt(x);
    return ::pow(x, y);
  } else {
    const long long base = x, exponent = y;
    if (exponent < 0) return base == -1 ? (exponent % 2 != 0 ? -1 : 1) : base == 1;
    unsigned long long result = 1;
    for (auto factor = wrapping(x); y != 0; y >>= 1, factor *= factor) result *= y & 1 ? factor : 1;
    return result;
  }
}

// The kernel reports an integer divisor of zero, and the most negative number over -1 overflows.
template <class T>
__device__ T fmod(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return ::fmod(a, b);
  } else {
    return b == 0 || static_cast<long long>(b) == -1 ? 0 : a % b;
  }
}

// Whether a truncated division that left this rest is one above the floored one.
template <class T>
__device__ bool rounded_up(T rest, T b) {
  return rest != 0 && (rest > 0) != (b > 0);
}

template <class T>
__device__ T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rounded_up(rest, b) ? rest + b : rest;
}

template <class T>
__device__ T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (kIsFloat<T>) {
    // floor(a / b) would be off by one where the quotient rounds up to an integer.
    const T quotient = (a - rest) / b - rounded_up(rest, b), whole = ::floor(quotient);
    return b == 0 ? a / b : ::copysign(quotient - whole > T(0.5) ? whole + 1 : whole, a / b);
  } else {
    if (b == 0 || static_cast<long long>(b) == -1) return b * wrapping(a);
    return a / b - rounded_up(rest, b);
  }
}

// Hurwitz's zeta function of n + 1 and x >= 0 by the Euler-Maclaurin formula, less its pole.
__device__ __attribute__((noinline)) inline double zeta(double n, double x) {
  double sum = 0;
#pragma unroll 1
  for (; x < 16; ++x) sum += pow(1 / x, n + 1);
  const double power = pow(1 / x, n);
  sum += (n == 0 ? -::log(x) : power / n) + power / (2 * x);
  const double bernoulli[] = {1.0 / 12,       -1.0 / 720,     1.0 / 30240,
                              -1.0 / 1209600, 1.0 / 47900160, -691.0 / 1307674368000};
  double term = power * (n + 1) / (x * x);
  for (int j = 0; j < 6; ++j) {
    sum += bernoulli[j] * term;
    term *= (n + 2 * j + 2) * (n + 2 * j + 3) / (x * x);
  }
  return sum;
}

template <class T>
__device__ T polygamma(T order, T at) {
  const double n = order, x = at, sign = ::fmod(n, 2.0) == 0 ? -1 : 1;
  double sum = zeta(n, x < 0 ? x - ::floor(x) : x);
  // f(x) + sign * f(1 - x) has the period 1.
  if (x < 0) sum = sum + sign * zeta(n, ::ceil(x) - x) - sign * zeta(n, 1 - x);
  return sign * ::tgamma(n + 1) * sum;
}

using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::ceil, ::cos, ::cosh, ::erf,
    ::erfc, ::erfinv, ::exp, ::exp2, ::expm1, ::floor, ::log, ::log10, ::log1p, ::log2, ::sin,
    ::sinh, ::sqrt, ::tan, ::tanh, ::trunc;

template <class A, class B>
__device__ auto where(bool condition, A a, B b) {
  return condition ? a : b;
}

// clang-format off
#define FUNCTION template <class T> __device__ T
FUNCTION add(T a, T b) { return wrapping(a) + wrapping(b); }
FUNCTION sub(T a, T b) { return wrapping(a) - wrapping(b); }
FUNCTION mul(T a, T b) { return wrapping(a) * wrapping(b); }
FUNCTION div(T a, T b) { return a / b; }
FUNCTION neg(T x) { return -wrapping(x); }
FUNCTION sign(T x) { return (x > 0) - is_negative(x); }
FUNCTION relu(T x) { return is_negative(x) ? 0 : x; }
FUNCTION maximum(T a, T b) { return a != a || a >= b ? a : b; }
FUNCTION minimum(T a, T b) { return a != a || a <= b ? a : b; }
FUNCTION eq(T a, T b) { return a == b; }
FUNCTION ne(T a, T b) { return a != b; }
FUNCTION lt(T a, T b) { return a < b; }
FUNCTION le(T a, T b) { return a <= b; }
FUNCTION bitwise_and(T a, T b) { return a & b; }
FUNCTION bitwise_or(T a, T b) { return a | b; }
FUNCTION bitwise_xor(T a, T b) { return a ^ b; }

FUNCTION round(T x) { return ::rint(x); }
FUNCTION lgamma(T x) { return ::lgamma(double(x)); }  // float's is inexact at negative x
FUNCTION sigmoid(T x) { return 1 / (1 + exp(-x)); }
#undef FUNCTION

#define PART(name, parameters, ...) \
  template <class V, class T = V> __device__ V name parameters { return __VA_ARGS__; }
#define FORMULA(name, tags, ...) PART(name, __VA_ARGS__)
#define TUNED PART
#include "core/formulas.h"
// clang-format on

}  // namespace functions
}  // namespace mg::cuda

#endif
