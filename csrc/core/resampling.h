#pragma once

#include <algorithm>
#include <cmath>

#include "core/schemas.h"

// The windows and weights of average pooling and interpolation along one dimension, for every
// device. A rule is built on the host from an operation's attributes; its constexpr functions may
// then run anywhere.
namespace mg::resampling {

// The inputs that one output is a weighted sum of. Neither end falls as the output rises. Unless
// the rule is wide, the weights differ only in a window of four inputs or fewer.
template <class T>
struct Window {
  int64_t begin, end;
  T value;      // the weight of each input or, where it interpolates, the position among them
  T total = 1;  // of the weights of an antialiasing filter, before they are scaled to a sum of 1
};

template <class T>
struct Averaging {
  using enum AvgPool::Divisor;

  Averaging(const Attrs& attrs, int64_t inputs, int64_t outputs)
      : inputs(inputs),
        outputs(outputs),
        size(attrs[kAvgPool.kernel_size]),
        stride(attrs[kAvgPool.stride]),
        padding(attrs[kAvgPool.padding]),
        divisor(attrs[kAvgPool.divisor]) {}

  constexpr Window<T> window(int64_t output) const {
    const int64_t start = output * stride - padding,
                  stop = std::min(start + size, inputs + padding);
    const int64_t begin = std::max<int64_t>(start, 0), end = std::min(stop, inputs);
    const int64_t count = divisor == kWithPadding ? stop - start : end - begin;
    return {begin, end, divisor == kOne ? 1 : T{1} / count};
  }
  constexpr T weight(const Window<T>& window, int64_t) const { return window.value; }
  constexpr bool is_wide() const { return false; }

  int64_t inputs, outputs, size, stride, padding, divisor;
};

template <class T>
struct Resizing {
  using enum Resize::Method;

  Resizing(const Attrs& attrs, int64_t inputs, int64_t outputs)
      : inputs(inputs), outputs(outputs), method(attrs[kResize.method]) {
    if ((method == kLinear || method > kCubic) && inputs == outputs) method = kArea;
    const bool aligned = method >= kLinear && attrs[kResize.align_corners];
    const double scale = attrs[kResize.scale_factor];
    step = aligned     ? T(inputs - 1) / std::max<int64_t>(outputs - 1, 1)
           : scale > 0 ? static_cast<T>(1 / scale)
                       : T(inputs) / outputs;
    half = aligned || method == kNearest ? 0 : 0.5;
    if (aligned && outputs == 1) step = 0;
  }

  constexpr Window<T> window(int64_t output) const {
    if (method == kArea) {
      const int64_t begin = output * inputs / outputs;
      const int64_t end = ((output + 1) * inputs - 1) / outputs + 1;
      return {begin, end, T{1} / (end - begin)};
    }
    if (method > kCubic) return smooth_window(output);
    // Positions are computed in T, as in PyTorch, since their rounding decides which input is
    // nearest. A plain product could be fused with the subtraction below.
    const T scaled = std::fma(output + half, step, T{0});
    if (method < kLinear) {
      const int64_t nearest = inside(static_cast<int64_t>(static_cast<float>(scaled)));
      return {nearest, nearest + 1, 1};
    }
    const int64_t first = first_tap(scaled - half);
    return {inside(first), inside(first + 2 * reach() - 1) + 1, scaled - half};
  }

  // An input at the border also takes the weights of the taps beyond it.
  constexpr T weight(const Window<T>& window, int64_t input) const {
    if (method < kLinear) return window.value;
    if (method > kCubic) return window.total ? smooth(window.value, input) / window.total : 0;
    T sum = 0;
    for (int64_t i = first_tap(window.value), end = i + 2 * reach(); i < end; ++i) {
      if (inside(i) != input) continue;
      sum += filter(std::abs(window.value - i));
    }
    return sum;
  }
  constexpr bool is_wide() const { return method > kCubic; }

  // Antialiasing widens the filter by the factor of shrinking, and cuts it off at the borders.
  constexpr Window<T> smooth_window(int64_t output) const {
    const T centre = std::fma(output + T{0.5}, step, T{0}), radius = reach() * width();
    const int64_t begin = inside(static_cast<int64_t>(centre - radius + T{0.5}));
    const int64_t end = inside(static_cast<int64_t>(centre + radius + T{0.5}) - 1) + 1;
    T total = 0;
    for (int64_t i = begin; i < end; ++i) total += smooth(centre, i);
    return {begin, end, centre, total};
  }
  constexpr T smooth(T centre, int64_t input) const {
    const T d = std::abs(input - centre + T{0.5}) / width();
    return d < reach() ? filter(d) : 0;
  }
  constexpr T width() const { return step > 1 ? step : 1; }

  // At a distance within its reach. The cubic is Keys', with PyTorch's two parameters.
  constexpr T filter(T d) const {
    const T a = method == kCubic ? -0.75 : -0.5;
    return reach() == 1 ? 1 - d
           : d <= 1     ? ((a + 2) * d - (a + 3)) * d * d + 1
                        : a * (d - 1) * (d - 2) * (d - 2);
  }
  constexpr int reach() const { return method == kLinear || method == kSmoothLinear ? 1 : 2; }
  constexpr int64_t first_tap(T position) const {
    return static_cast<int64_t>(std::floor(position)) + 1 - reach();
  }
  constexpr int64_t inside(int64_t i) const { return i < 0 ? 0 : i < inputs ? i : inputs - 1; }

  int64_t inputs, outputs, method;
  T step, half;
};

}  // namespace mg::resampling
