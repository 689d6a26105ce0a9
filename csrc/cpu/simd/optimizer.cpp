// The update rules, with the order of operations of PyTorch's single-tensor algorithms.

#include "cpu/simd/optimizer.h"

#include "cpu/simd/map.h"
#include "cpu/simd/math.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// One vector of a parameter, with its gradient and slots.
template <class T>
struct Elements {
  Vec<T> param, grad, slots[UpdateRun::kMaxSlots];
};

// Moves `from` towards `to`, starting at the nearer end so that weights 0 and 1 are exact.
template <class T>
Vec<T> lerp(Vec<T> from, Vec<T> to, T weight) {
  return weight < T(0.5) ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}

template <class V>
V maximum(V a, V b) {
  return a != a ? a : a >= b ? a : b;
}

double bias_correction(double beta, int64_t step) { return 1 - __builtin_pow(beta, step); }

// Each rule is built from the settings, and then updates Elements whose gradient already has its
// sign and its weight decay.
template <class T>
struct Sgd {
  static constexpr int kSlots = 1;
  const UpdateSettings& s;
  const T rate = s.learning_rate, momentum = s.own[0], intake = 1 - s.own[1];
  const bool has_momentum = s.own[0] != 0, nesterov = s.own[2] != 0, first = s.step == 1;

  void operator()(Elements<T>& e) const {
    if (has_momentum) {
      Vec<T>& velocity = e.slots[0];
      velocity = first ? e.grad : velocity * momentum + intake * e.grad;
      e.grad = nesterov ? e.grad + momentum * velocity : velocity;
    }
    e.param -= rate * e.grad;
  }
};

template <class T>
struct Adam {
  static constexpr int kSlots = 3;
  const UpdateSettings& s;
  const T intake1 = 1 - s.own[0], beta2 = s.own[1], intake2 = 1 - s.own[1], eps = s.own[2];
  const bool amsgrad = s.own[3] != 0, decoupled = s.own[4] != 0;
  const T shrink = decoupled ? 1 - s.learning_rate * s.weight_decay : 1;
  const T rate = s.learning_rate / bias_correction(s.own[0], s.step);
  const T unbias = 1 / __builtin_sqrt(bias_correction(s.own[1], s.step));

  void operator()(Elements<T>& e) const {
    auto& [mean, square, peak] = e.slots;
    mean = lerp(mean, e.grad, intake1);
    square = square * beta2 + intake2 * e.grad * e.grad;
    if (amsgrad) peak = maximum(peak, square);
    e.param = e.param * shrink - rate * mean / (sqrt(amsgrad ? peak : square) * unbias + eps);
  }
};

template <class T>
struct RmsProp {
  static constexpr int kSlots = 3;
  const UpdateSettings& s;
  const T rate = s.learning_rate, alpha = s.own[0], intake = 1 - s.own[0], eps = s.own[1];
  const T momentum = s.own[2];
  const bool has_momentum = s.own[2] > 0, centered = s.own[3] != 0;

  void operator()(Elements<T>& e) const {
    auto& [square, velocity, mean] = e.slots;
    square = square * alpha + intake * e.grad * e.grad;
    if (centered) mean = lerp(mean, e.grad, intake);
    Vec<T> change = e.grad / (sqrt(centered ? square - mean * mean : square) + eps);
    if (has_momentum) change = velocity = velocity * momentum + change;
    e.param -= rate * change;
  }
};

template <class T>
struct Adagrad {
  static constexpr int kSlots = 1;
  const UpdateSettings& s;
  const T rate = s.learning_rate / (1 + (s.step - 1) * s.own[0]), eps = s.own[1];

  void operator()(Elements<T>& e) const {
    e.slots[0] += e.grad * e.grad;
    e.param -= rate * e.grad / (sqrt(e.slots[0]) + eps);
  }
};

template <class T>
struct Adadelta {
  static constexpr int kSlots = 2;
  const UpdateSettings& s;
  const T rate = s.learning_rate, rho = s.own[0], intake = 1 - s.own[0], eps = s.own[1];

  void operator()(Elements<T>& e) const {
    Vec<T>&square = e.slots[0], &square_change = e.slots[1];
    square = square * rho + intake * e.grad * e.grad;
    const Vec<T> change = sqrt(square_change + eps) / sqrt(square + eps) * e.grad;
    square_change = square_change * rho + intake * change * change;
    e.param -= rate * change;
  }
};

template <class T>
struct Adamax {
  static constexpr int kSlots = 2;
  const UpdateSettings& s;
  const T intake1 = 1 - s.own[0], beta2 = s.own[1], eps = s.own[2];
  const T rate = s.learning_rate / bias_correction(s.own[0], s.step);

  void operator()(Elements<T>& e) const {
    Vec<T>&mean = e.slots[0], &peak = e.slots[1];
    mean = lerp(mean, e.grad, intake1);
    peak = maximum(peak * beta2, abs(e.grad) + eps);
    e.param -= rate * mean / peak;
  }
};

template <class T, class Rule>
[[gnu::flatten]] void update(const UpdateSettings& settings, const UpdateRun* runs, int64_t count) {
  using End = RowEnd<T, kLanes<T>>;
  const Rule rule{settings};
  const T sign = settings.maximize ? -1 : 1, decay = settings.weight_decay;
  bool decays_gradient = settings.weight_decay != 0;
  if constexpr (requires { rule.decoupled; }) decays_gradient &= !rule.decoupled;

  for (int64_t r = 0; r < count; ++r) {
    const UpdateRun run = runs[r];
    const auto update_vector = [&](int64_t at, auto read, auto write) {
      const auto address = [&](int operand) { return static_cast<T*>(run.data[operand]) + at; };
      Elements<T> e = {read(address(0)), read(address(1)) * sign, {}};
      for (int i = 0; i < Rule::kSlots; ++i) {
        if (run.data[2 + i]) e.slots[i] = read(address(2 + i));
      }
      if (decays_gradient) e.grad += decay * e.param;
      rule(e);
      write(address(0), e.param);
      for (int i = 0; i < Rule::kSlots; ++i) {
        if (run.data[2 + i]) write(address(2 + i), e.slots[i]);
      }
    };
    const int64_t rest = run.count % kLanes<T>, whole = run.count - rest;
    for (int64_t at = 0; at < whole; at += kLanes<T>) {
      update_vector(at, [](T* from) { return load(from); }, [](T* to, Vec<T> v) { store(to, v); });
    }
    if (rest != 0) {
      update_vector(
          whole, [&](T* from) { return End::load(from, rest); },
          [&](T* to, Vec<T> v) { End::store(to, v, rest); });
    }
  }
}

template <template <class> class Rule>
constexpr Optimizer row(const char* name, bool counts_only_with_momentum = false) {
  return {name,
          Rule<float>::kSlots,
          counts_only_with_momentum,
          {update<float, Rule<float>>, update<double, Rule<double>>}};
}

}  // namespace

const OptimizerTable& optimizer_table() {
  static constexpr OptimizerTable table = {{row<Sgd>("sgd", true), row<Adam>("adam"),
                                            row<RmsProp>("rmsprop"), row<Adagrad>("adagrad"),
                                            row<Adadelta>("adadelta"), row<Adamax>("adamax")}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
