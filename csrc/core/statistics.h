#pragma once

#include <cstdint>

#include "core/rescaling.h"
#include "core/schemas.h"

// Means, variances and norms for every device. Each is a few passes over the elements of a result,
// in float64. A pass combines one term for each element, and leaves what it learns in a Frame.
namespace mg {

namespace statistics {

enum class Pass {
  Largest,
  Smallest,
  Present,
  Numbers,
  Center,
  Rest,
  Squares,
  Sizes,
  Nonzeros,
  Powers
};
inline constexpr int kPassCount = 10;

// In a norm of a higher order, only the extreme element counts.
inline constexpr double kEndlessOrder = 0x1p53;

// An element counts as x * unit - center - rest. The rest is what rounding took from the mean. A
// mean that leaves out NaN keeps its count there instead.
template <class V>
struct Frame {
  V unit, center, rest;
};

// A back end gives `Math` with abs() and power() of a V, which is a double or a vector of them.
// Without `wide`, x came from a narrower float, and only Powers needs a unit, and no last digit
// of a power counts.
template <class Math, class V>
MINIGRAD_ANY_DEVICE V term(Pass pass, bool wide, V x, const Frame<V>& frame, V order) {
  const V scaled = wide || pass == Pass::Powers ? x * frame.unit : x;
  switch (pass) {
    case Pass::Present:
      return x == x ? V{} + 1 : V{};
    case Pass::Numbers:
      return x == x ? scaled : V{};
    case Pass::Center:
      return scaled;
    case Pass::Rest:
      return scaled - frame.center;
    case Pass::Squares: {
      const V deviation = wide ? scaled - frame.center - frame.rest : x - frame.center;
      return deviation * deviation;
    }
    case Pass::Nonzeros:
      return x != 0 ? V{} + 1 : V{};
    case Pass::Powers:
      return Math::power(Math::abs(scaled), order, wide);
    default:
      return Math::abs(scaled);
  }
}

// The passes of a statistic over `count` elements, and what to make of their totals. Its parameter
// is the order of a norm, or what a variance takes off the count.
struct Recipe {
  Recipe(Statistic kind, double parameter, int64_t count, bool wide)
      : kind(kind), parameter(parameter), count(count), wide(wide) {
    const auto add = [&](Pass pass) { passes[pass_count++] = pass; };
    if (kind <= Statistic::NanSum) {
      add(kind == Statistic::Sum ? Pass::Center : Pass::Numbers);
    } else if (kind == Statistic::NanMean) {
      if (wide) add(Pass::Numbers);  // which tells whether they overflow
      add(Pass::Present);
      add(Pass::Numbers);
    } else if (kind != Statistic::Norm) {
      if (wide) add(Pass::Largest);
      add(Pass::Center);
      if (wide) add(Pass::Rest);
      if (kind != Statistic::Mean) add(Pass::Squares);
    } else {
      // Up to the sixth, the powers of every float32 fit in a float64.
      const double p = parameter, size = std::fabs(p);
      if (size > 6 || (wide && (p >= 1 || p < 0))) add(p > 0 ? Pass::Largest : Pass::Smallest);
      if (size > kEndlessOrder) return;
      add(p == 2 ? Pass::Squares : p == 1 ? Pass::Sizes : p == 0 ? Pass::Nonzeros : Pass::Powers);
    }
  }

  MINIGRAD_ANY_DEVICE static double start(Pass pass) {
    return pass == Pass::Smallest ? INFINITY : 0;
  }

  MINIGRAD_ANY_DEVICE void learn(Pass pass, double total, Frame<double>& frame) const {
    if (pass <= Pass::Smallest) {
      const bool raises = passes[pass_count - 1] == Pass::Powers;
      // Even 2 would overflow in a high power.
      const bool inverts =
          raises && std::fabs(parameter) > 512 && total >= DBL_MIN && total <= DBL_MAX;
      if (raises || !is_ordinary<double>(total))
        frame.unit = inverts ? 1 / total : unit_for<double>(total);
    }
    if (pass == Pass::Numbers && !(std::fabs(total) <= DBL_MAX)) frame.unit = kSumUnit;
    if (pass == Pass::Present) frame.rest = total;
    if (pass == Pass::Center) frame.center = total / count;
    if (pass == Pass::Rest && total == total) frame.rest = total / count;
  }

  // Stores the results, given the total of the last pass. A variance has its mean as a second one,
  // and a mean without NaN its count. A norm has a factor that it was multiplied by, which is 1
  // unless T could not hold it.
  template <class T>
  MINIGRAD_ANY_DEVICE void finish(double total, Frame<double> frame, T& first, T& second) const {
    const Pass last = passes[pass_count - 1];
    const auto unscaled = [&](double x) { return frame.unit == 1 ? x : x / frame.unit; };
    if (kind <= Statistic::NanSum) {
      first = second = total;
    } else if (kind == Statistic::NanMean) {
      first = unscaled(total / frame.rest), second = frame.rest;
    } else if (kind == Statistic::Norm) {
      const double root = last == Pass::Squares  ? std::sqrt(total)
                          : last == Pass::Powers ? std::pow(total, 1 / parameter)
                                                 : total;
      first = unscaled(root), second = 1;
      if (first != T(INFINITY) || root > DBL_MAX) return;
      const double shrink = unit_for<double>(root), top = sizeof(T) == 4 ? 0x1p126 : 0x1p1022;
      first = root * shrink * top, second = frame.unit * top * shrink;
    } else {
      learn(last, total, frame);
      first = second = unscaled(frame.center + frame.rest);
      if (kind == Statistic::Mean) return;
      const double variance = total / (count > parameter ? count - parameter : 0);
      first = unscaled(kind == Statistic::Variance ? unscaled(variance) : std::sqrt(variance));
    }
  }

  Statistic kind;
  double parameter, count;
  bool wide;
  int pass_count = 0;
  Pass passes[4] = {};
};

}  // namespace statistics
}  // namespace mg
