#include "cuda/elementwise.h"

#include "core/takes_halves.h"

namespace mg::cuda {
namespace {

// The basic operations of functions.h whose operands and result share a dtype.
// clang-format off
#define MINIGRAD_OF_INTEGERS(X) X(bitwise_and) X(bitwise_or) X(bitwise_xor)
#define MINIGRAD_OF_NUMBERS(X)                                                                    \
  X(add) X(sub) X(mul) X(pow) X(maximum) X(minimum) X(neg) X(abs) X(sign) X(relu) X(floor_divide) \
  X(remainder) X(fmod)
#define MINIGRAD_OF_FLOATS(X)                                                                     \
  X(div) X(floor) X(ceil) X(trunc) X(round) X(sqrt) X(exp) X(exp2) X(expm1) X(log) X(log1p)       \
  X(log2) X(log10) X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(atan2) X(sinh) X(cosh) X(tanh)  \
  X(asinh) X(acosh) X(atanh) X(sigmoid) X(erf) X(erfc) X(erfinv) X(lgamma) X(polygamma)
#define MINIGRAD_BASIC(X) MINIGRAD_OF_INTEGERS(X) MINIGRAD_OF_NUMBERS(X) MINIGRAD_OF_FLOATS(X)

#define FORMULA(name, ...) name,
enum class Code {
  eq, ne, lt, le, MINIGRAD_BASIC(FORMULA)
#include "core/formulas.h"
};

template <Code kCode>
struct Only;
#define FORMULA(name, ...)                                                           \
  template <>                                                                        \
  struct Only<Code::name> {                                                          \
    template <class T>                                                               \
    __device__ T operator()(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) const { \
      if constexpr (requires { functions::name(a); }) return functions::name(a);     \
      else if constexpr (requires { functions::name(a, b); }) return functions::name(a, b); \
      else return functions::name(a, b, c);                                          \
    }                                                                                \
  };
MINIGRAD_BASIC(FORMULA)
#include "core/formulas.h"
// clang-format on

// What models mostly do in 16 or 32 bits has a kernel of its own. All else shares one for each
// dtype, which keeps the build short.
constexpr bool is_hot(Code code) {
  using enum Code;
  for (Code hot : {add, sub, mul, div, neg, sqrt, exp, relu, relu_backward, tanh, tanh_backward,
                   sigmoid, sigmoid_backward, gelu, gelu_backward, silu, silu_backward}) {
    if (code == hot) return true;
  }
  return false;
}

#define FORMULA(name, ...) \
  if (code == Code::name) return Only<Code::name>{}(a, b, c);
template <class T>
__device__ __attribute__((noinline)) T evaluate(Code code, T a, T b, T c) {
  MINIGRAD_OF_NUMBERS(FORMULA)
  if constexpr (std::is_integral_v<T>) {
    MINIGRAD_OF_INTEGERS(FORMULA)
  } else {
    MINIGRAD_OF_FLOATS(FORMULA)
#include "core/formulas.h"
  }
  return 0;
}

struct Any {
  Code code;
  Fault zero_divisor = {};  // with a message if the operation divides integers

  template <class T>
  __device__ T operator()(T a, T b, T c) const {
    if (std::is_integral_v<T> && zero_divisor.message != 0 && b == 0) report(zero_divisor);
    return evaluate(code, a, b, c);
  }
};

struct Compare {
  Code code;

  template <class T>
  __device__ bool operator()(T a, T b, T) const {
    return code == Code::eq   ? a == b
           : code == Code::ne ? a != b
           : code == Code::lt ? a < b
                              : a <= b;
  }
};

struct Select {
  template <class T>
  __device__ T operator()(uint8_t condition, T a, T b) const {
    return condition ? a : b;
  }
};

// Computes for 16-bit floats in float32.
template <class Function, class Out>
struct Widening {
  Function function;

  template <class H>
  __device__ Out operator()(H a, H b, H c) const {
    return Out(function(float(a), float(b), float(c)));
  }
};

template <int kWidth, class Function, class Out, class First, class T>
__device__ void map_range(const Function& function, Out* out, const First* a, const T* b,
                          const T* c, const Axes<4>& axes, int64_t begin, int64_t end) {
  for (int64_t i = begin + first_thread() * kWidth; i < end; i += all_threads() * kWidth) {
    const auto at = axes(i);
    const auto x = Pack<First, kWidth>::load(a + at[1], axes.strides[0][1]);
    const auto y = Pack<T, kWidth>::load(b + at[2], axes.strides[0][2]);
    const auto z = Pack<T, kWidth>::load(c + at[3], axes.strides[0][3]);
    Pack<Out, kWidth> result;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) result.at[k] = function(x.at[k], y.at[k], z.at[k]);
    result.store(out + at[0]);
  }
}

template <class Function, class Out, class First, class T>
__global__ void map_all(Function function, Out* out, const First* a, const T* b, const T* c,
                        Axes<4> axes, int64_t packed) {
  map_range<16 / sizeof(T)>(function, out, a, b, c, axes, 0, packed);
  map_range<1>(function, out, a, b, c, axes, packed, axes.count);
}

// The last input stands in for those that the operation lacks.
template <class T, class Out = T, class First = T, class Function>
void map(const Call& call, Function function) {
  const std::array arrays = {call.out[0], call.in[0], call.in[call.in.size() > 1], call.in.back()};
  const Axes<4> axes = broadcast_axes<4>(arrays);
  const int64_t packed = packed_count(axes, arrays, 16 / sizeof(T));
  launch(map_all<Function, Out, First, T>, packed_grid(axes.count, packed, 16 / sizeof(T)),
         function, arrays[0].as<Out>(), arrays[1].as<First>(), arrays[2].as<T>(), arrays[3].as<T>(),
         axes, packed);
}

template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <bool kCompares = false, class Function>
void map_halves(const Call& call, Function function) {
  const auto of = [&]<class H>(H) {
    using Out = std::conditional_t<kCompares, uint8_t, H>;
    map<H, Out>(call, Widening<Function, Out>{function});
  };
  call.in[0].dtype == DType::Float16 ? of(Float16{}) : of(BFloat16{});
}

void map_any(const Call& call, Code code, const char* name) {
  const DType dtype = call.in[0].dtype;
  if (is_half(dtype)) return map_halves(call, Any{code});
  Any function = {dtype == DType::Bool && code == Code::add ? Code::bitwise_or : code};
  const bool divides = code == Code::floor_divide || code == Code::remainder || code == Code::fmod;
  if (divides && !is_floating(dtype)) {
    function.zero_divisor =
        fault(ErrorKind::Runtime, concat(name, ": ZeroDivisionError: integer division by zero"));
  }
  dispatch(dtype, [&]<class T>() { map<Stored<T>>(call, function); });
}

template <Code kCode, bool kTakesHalves>
void run(const Call& call, const char* name) {
  if constexpr (is_hot(kCode) && kTakesHalves) {
    if (is_half(call.in[0].dtype)) return map_halves(call, Only<kCode>{});
  }
  if constexpr (is_hot(kCode)) {
    if (call.in[0].dtype == DType::Float32) return map<float>(call, Only<kCode>{});
  }
  map_any(call, kCode, name);
}

template <Code kCode>
void compare(const Call& call) {
  if (is_half(call.in[0].dtype)) return map_halves<true>(call, Compare{kCode});
  dispatch(call.in[0].dtype, [&]<class T>() { map<Stored<T>, uint8_t>(call, Compare{kCode}); });
}

void where(const Call& call) {
  const auto of = [&]<class T>(T) { map<T, T, uint8_t>(call, Select{}); };
  const int64_t size = item_size(call.out[0].dtype);
  size == 1 ? of(uint8_t{}) : size == 2 ? of(uint16_t{}) : size == 4 ? of(0u) : of(uint64_t{});
}

void add_kernel(const char* name, void (*run)(const Call&)) {
  const DTypes dtypes = takes_halves(name) ? kAllDTypes : kAllDTypes & ~kHalfDTypes;
  register_kernel(name, DeviceType::CUDA, {run, nullptr, dtypes});
}

}  // namespace

static const Registration kernels([] {
#define FORMULA(name, ...) \
  add_kernel(#name, [](const Call& c) { run<Code::name, takes_halves(#name)>(c, #name); });
  MINIGRAD_BASIC(FORMULA)
#include "core/formulas.h"
  add_kernel("eq", compare<Code::eq>);
  add_kernel("ne", compare<Code::ne>);
  add_kernel("lt", compare<Code::lt>);
  add_kernel("le", compare<Code::le>);
  add_kernel("where", where);
});

}  // namespace mg::cuda
