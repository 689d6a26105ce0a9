#include "ops/formulas.h"

#include <cmath>

#include "autograd/engine.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

// Makes an Op of each row of core/formulas.h, by reading the rows as operations on tensors.
namespace mg {
namespace terms {

// A tensor whose comparisons are elementwise too.
struct V {
  Tensor tensor;
};
using T = double;

// Either side of an operator.
struct Side : Operand {
  Side(const V& x) : Operand(x.tensor) {}
  Side(double number) : Operand(number) {}
};

V operator+(Side a, Side b) { return {binary(add_op, a, b)}; }
V operator-(Side a, Side b) { return {binary(sub_op, a, b)}; }
V operator*(Side a, Side b) { return {binary(mul_op, a, b)}; }
V operator/(Side a, Side b) { return {binary(div_op, a, b)}; }
V operator-(const V& x) { return {-x.tensor}; }
V operator==(const V& a, double b) { return {equal(a.tensor, b)}; }
V operator==(const V& a, const V& b) { return {equal(a.tensor, b.tensor)}; }
V operator!=(const V& a, const V& b) { return {binary(ne_op, a.tensor, b.tensor)}; }
V operator<(Side a, Side b) { return {less(a, b)}; }
V operator<=(Side a, Side b) { return {binary(le_op, a, b)}; }
V operator>(Side a, Side b) { return b < a; }
V operator>=(Side a, Side b) { return b <= a; }
V operator|(Side a, Side b) { return {binary(bitwise_or_op, a, b)}; }
V operator&(Side a, Side b) { return {binary(bitwise_and_op, a, b)}; }
V where(const V& condition, Side a, Side b) { return {mg::where(condition.tensor, a, b)}; }
V pow(Side base, Side exponent) { return {mg::pow(base, exponent)}; }

V call(const Op& op, const auto&... x) { return {apply_one(op, {x.tensor...})}; }

template <const Primitive& op>
V basic(const V& x) {
  return call(op, x);
}
[[maybe_unused]] constexpr auto abs = basic<abs_op>, sign = basic<sign_op>, floor = basic<floor_op>,
                                trunc = basic<trunc_op>, sqrt = basic<sqrt_op>, exp = basic<exp_op>,
                                expm1 = basic<expm1_op>, log = basic<log_op>,
                                log1p = basic<log1p_op>, sin = basic<sin_op>, cos = basic<cos_op>,
                                tanh = basic<tanh_op>, sigmoid = basic<sigmoid_op>,
                                erf = basic<erf_op>, erfc = basic<erfc_op>;

// ---- Parts that only gradients use ----

// The slope of weight * x by the weight. It counts as zero where a weight of zero hides an
// infinity, since what made that zero, such as a softmax, multiplies the slope by zero in turn.
V slope_by_weight(V weight, V x) {
  return where((abs(x) < INFINITY) | V{binary(ne_op, weight.tensor, 0)}, x, 0);
}

// Sums out the broadcast of a and b early, if it is the same.
V summed_to(V x, V a, V b) {
  return known_equal(a.tensor->shape, b.tensor->shape) ? V{sum_to(x.tensor, a.tensor->shape)} : x;
}

// Of x * sigmoid(v), given v and its first two derivatives.
V gated_curvature(V x, V v, Side slope, Side bend) {
  const V open = sigmoid(v), closed = sigmoid(-v);
  return open * closed * (((closed - open) * x * slope + 2) * slope + x * bend);
}

#define FORMULA(name, ...) \
  V name(const auto&... x) { return call(name##_op, x...); }
#define PART(name, parameters, ...) \
  V name parameters { return __VA_ARGS__; }
#define TUNED PART
#include "core/formulas.h"

// The names in "(V g, V x)".
SmallVector<std::string_view, 4> names_in(std::string_view parameters) {
  SmallVector<std::string_view, 4> names;
  for (size_t at = 0; (at = parameters.find("V ", at)) != parameters.npos;) {
    at += 2;
    names.push_back(parameters.substr(at, parameters.find_first_of(",)", at) - at));
  }
  return names;
}

// Calls the function with tensor_at(0), tensor_at(1), and so on.
template <class... Parameters>
Tensor evaluate(V (*function)(Parameters...), const auto& tensor_at) {
  return [&]<size_t... i>(std::index_sequence<i...>) {
    return function(V{tensor_at(i)}...).tensor;
  }(std::index_sequence_for<Parameters...>());
}

template <class Value>
Op formula(std::string_view name, uint32_t tags, std::string_view parameters, Value) {
  auto names = names_in(parameters);
  names.resize(3);
  return Op{.name = name,
            .tags = kElementwise | kFloating | tags,
            .inputs = {names[0], names[1], names[2]},
            .infer = infer_elementwise,
            .decompose = [](const Inputs& in, const Attrs&) {
              return evaluate(+Value{}, [&](size_t i) { return in[i]; });
            }};
}

// One row of GRADIENT, which becomes part of its operation's rule.
template <Primitive& op>
class Slope {
 public:
  template <class Value>
  Slope(std::string_view input, std::string_view parameters, Value) {
    const size_t position = position_of(input);
    const auto names = names_in(parameters);
    for (size_t i = 1; i < names.size(); ++i) {
      const int slot = slots_[i] = names[i] == "result" ? kResult : position_of(names[i]);
      op.reads[position] |= slot == kResult ? kOut0 : kIn0 << slot;
    }
    compute_ = [](const Backward& b, const int* slots) {
      return evaluate(+Value{}, [&](size_t i) {
        return i == 0 ? b.grad() : slots[i] == kResult ? b.output() : b.input(slots[i]);
      });
    };
    by_input_[position] = this;
    op.gradient = gradient;
    if (is_linear()) op.reads[0] = kIn1 | kIn2;
  }

 private:
  static constexpr int kResult = -1;

  static size_t position_of(std::string_view name) {
    const size_t position = std::ranges::find(op.inputs, name, &Input::name) - op.inputs;
    if (position >= op.arity) fail(op.name, " has no input named ", name);
    return position;
  }
  static bool is_linear() { return op.inputs[0].name == "g"; }

  static Tensor gradient(Backward& b, size_t input) {
    if (const Slope* slope = by_input_[input]) return slope->compute_(b, slope->slots_);
    if (input > 0 || !is_linear()) return {};
    return op.arity == 2 ? apply_one(op, {b.grad(), b.input(1)})
                         : apply_one(op, {b.grad(), b.input(1), b.input(2)});
  }

  inline static const Slope* by_input_[3] = {};
  Tensor (*compute_)(const Backward&, const int* slots);
  int slots_[5] = {};  // by parameter: the input that it names
};

// clang-format off
#define FORMULA(name, tags, parameters, ...) \
  constexpr auto value_of_##name = [] parameters { return __VA_ARGS__; };
#define GRADIENT(name, input, parameters, ...) \
  constexpr auto slope_of_##name##_by_##input = [] parameters { return __VA_ARGS__; };
#include "core/formulas.h"

}  // namespace terms

#define FORMULA(name, tags, parameters, ...) \
  Primitive name##_op = terms::formula(#name, tags, #parameters, terms::value_of_##name);
#define GRADIENT(name, input, parameters, ...) \
  static const terms::Slope<name##_op> name##_by_##input( \
      #input, #parameters, terms::slope_of_##name##_by_##input);
#include "core/formulas.h"
// clang-format on

}  // namespace mg
