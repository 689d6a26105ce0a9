#include "cpu/simd/optimizer.h"

#include "cpu/simd/map.h"
#include "cpu/simd/math.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

using namespace update_rules;

template <class T>
struct Math {
  using Scalar = T;
  using Value = Vec<T>;

  static Value sqrt(Value x) { return MINIGRAD_ISA::sqrt(x); }
  static Value abs(Value x) { return MINIGRAD_ISA::abs(x); }
  static double root(double x) { return __builtin_sqrt(x); }
  static double power(double x, int64_t n) { return __builtin_pow(x, n); }
};

template <class T, class Rule>
[[gnu::flatten]] void update(const UpdateSettings& settings, const UpdateRun* runs, int64_t count) {
  using End = RowEnd<T, kLanes<T>>;
  const Update<Math<T>, Rule> rule(settings);
  for (int64_t r = 0; r < count; ++r) {
    const UpdateRun run = runs[r];
    const auto update_vector = [&](int64_t at, auto read, auto write) {
      const auto address = [&](int operand) { return static_cast<T*>(run.data[operand]) + at; };
      Elements<Vec<T>> e = {read(address(0)), read(address(1)), {}};
      for (int i = 0; i < Rule::kSlots; ++i) {
        if (run.data[2 + i]) e.slots[i] = read(address(2 + i));
      }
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

template <template <class...> class Rule>
constexpr Optimizer row(const char* name) {
  using Single = Rule<Math<float>>;
  return {name,
          Single::kSlots,
          kCountsOnlyWithMomentum<Single>,
          {update<float, Single>, update<double, Rule<Math<double>>>}};
}

}  // namespace

const OptimizerTable& optimizer_table() {
  static constexpr OptimizerTable table = {{row<Sgd>("sgd"), row<Adam>("adam"),
                                            row<RmsProp>("rmsprop"), row<Adagrad>("adagrad"),
                                            row<Adadelta>("adadelta"), row<Adamax>("adamax")}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
