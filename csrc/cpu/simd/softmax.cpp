#include "cpu/simd/softmax.h"

#include "cpu/simd/lanes.h"
#include "cpu/simd/math.h"

// Each formula is written once, over a sequence of vectors: either the pieces of one line (Along),
// or the elements of several lines with a line in each lane (Across).
namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Dense lines up to this length are transposed, so that no lane idles and one logarithm serves a
// whole vector of lines. No less than any kLanes.
constexpr int64_t kShortLine = 16;

template <class T>
struct Along {
  static constexpr int64_t kAdvance = kLanes<T>;
  T* data;
  int64_t length;

  Vec<T> get(int64_t j) const { return load_up_to(data + j, length - j); }
  void set(int64_t j, Vec<T> v) const { store_up_to(data + j, v, length - j); }
  // Replaces the lanes that lie past the end of the line.
  Vec<T> pad(int64_t j, Vec<T> v, Vec<T> fill) const { return keep_first<T>(v, length - j, fill); }
  // Turns results per lane into results per line.
  static Vec<T> finish(Vec<T> v, auto combine) { return combine_lanes<T>(v, combine); }
};

template <class T>
struct Across {
  static constexpr int64_t kAdvance = 1;
  T* data;
  int64_t length, stride = 1, step = kLanes<T>, lines = kLanes<T>;

  Vec<T> get(int64_t j) const {
    return stride == 1 ? load_up_to(data + j * step, lines)
                       : gather(data + j * step, stride, lines);
  }
  void set(int64_t j, Vec<T> v) const {
    stride == 1 ? store_up_to(data + j * step, v, lines)
                : scatter(data + j * step, v, stride, lines);
  }
  static Vec<T> pad(int64_t, Vec<T> v, Vec<T>) { return v; }
  static Vec<T> finish(Vec<T> v, auto) { return v; }

  [[gnu::noinline]] static Vec<T> gather(const T* from, int64_t stride, int64_t lines) {
    Vec<T> v{};
    for (int64_t i = 0; i < lines; ++i) v[i] = from[i * stride];
    return v;
  }
  [[gnu::noinline]] static void scatter(T* to, Vec<T> v, int64_t stride, int64_t lines) {
    for (int64_t i = 0; i < lines; ++i) to[i * stride] = v[i];
  }
};

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

enum class Formula { Softmax, LogSoftmax, SoftmaxBackward, LogSoftmaxBackward };

template <Formula formula, class T, class Line>
[[gnu::always_inline]] inline void evaluate(Line out, Line x, Line grad) {
  const auto for_each = [&](auto body) __attribute__((always_inline)) {
    for (int64_t j = 0; j < out.length; j += Line::kAdvance) body(j);
  };
  Vec<T> sum{};
  if constexpr (formula == Formula::SoftmaxBackward) {
    for_each([&](int64_t j) { sum += grad.get(j) * x.get(j); });
    sum = Line::finish(sum, kAdd);
    for_each([&](int64_t j) { out.set(j, x.get(j) * (grad.get(j) - sum)); });
  } else if constexpr (formula == Formula::LogSoftmaxBackward) {
    for_each([&](int64_t j) { sum += grad.get(j); });
    sum = Line::finish(sum, kAdd);
    // A line that no loss uses gets no gradient, even if it is all masked, and so all NaN.
    for_each([&](int64_t j) { out.set(j, grad.get(j) - (sum == 0 ? sum : exp(x.get(j)) * sum)); });
  } else {
    // The maximum may miss a NaN, which reaches the whole line through the sum.
    Vec<T> top = splat<T>(-__builtin_inf());
    for_each([&](int64_t j) { top = kLarger(top, x.pad(j, x.get(j), top)); });
    top = Line::finish(top, kLarger);
    constexpr T kEndless = __builtin_inf();
    if (any(top == kEndless)) [[unlikely]] {  // infinite scores share all the probability
      for_each([&](int64_t j) { out.set(j, x.get(j) == kEndless ? Vec<T>{} : x.get(j) - top); });
      x = out, top = Vec<T>{};
    }
    for_each([&](int64_t j) {
      const Vec<T> power = exp(x.pad(j, x.get(j) - top, Vec<T>{}));
      if constexpr (formula == Formula::Softmax) out.set(j, power);
      sum += x.pad(j, power, Vec<T>{});
    });
    sum = Line::finish(sum, kAdd);
    if constexpr (formula == Formula::Softmax) {
      const Vec<T> scale = 1 / sum;
      for_each([&](int64_t j) { out.set(j, out.get(j) * scale); });
    } else {
      const Vec<T> shift = log(sum);
      for_each([&](int64_t j) { out.set(j, x.get(j) - top - shift); });
    }
  }
}

// The next kLanes of `remaining` short, dense lines. Partial vectors are slow before AVX-512, so
// the last vector of a line overlaps the one before it, or else the next line, wherever it can.
template <class T>
struct ShortLines {
  T* data;
  int64_t length, stride, remaining;

  // Lanes without a line repeat the last one.
  [[gnu::noinline]] void load_transposed(T* to) const {
    for_each_square([&](int64_t j, int64_t lines, int64_t lanes) {
      Vec<T> square[kLanes<T>];
      const T* from = data + j;
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = load_up_to(from, lanes);
        if (i + 1 < lines) from += stride;
      }
      transpose_square<T>(square);
      for (int i = 0; i < kLanes<T>; ++i) store(to + (j + i) * kLanes<T>, square[i]);
    });
  }

  // Whatever lands on a later one of these lines is overwritten in its turn. Those after them may
  // still be the input.
  [[gnu::noinline]] void store_transposed(const T* from) const {
    for_each_square([&](int64_t j, int64_t lines, int64_t lanes) {
      Vec<T> square[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) square[i] = load(from + (j + i) * kLanes<T>);
      transpose_square<T>(square);
      for (int i = 0; i < kLanes<T>; ++i) {
        const bool has_room = (lines - i) * length >= kLanes<T>;
        if (i < lines) store_up_to(data + i * stride + j, square[i], has_room ? lanes : length);
      }
    });
  }

  void for_each_square(auto body) const {
    const int64_t lines = lanes_for<T>(remaining), last = length - lanes_for<T>(length);
    const bool room = stride == length && (remaining - lines + 1) * length >= kLanes<T>;
    for (int64_t j = 0; j < length; j += kLanes<T>) {
      body(j < last ? j : last, lines, room ? kLanes<T> : length);
    }
  }
};

template <Formula formula, class T>
[[gnu::flatten]] void normalize(const Lines& out, const Lines& x, const Lines& grad, int64_t count,
                                int64_t length) {
  const bool dense = out.step == 1 && x.step == 1 && grad.step == 1;
  const int64_t group = dense && length > kShortLine ? 1 : kLanes<T>;
  for (int64_t i = 0; i < count; i += group) {
    const auto start = [&](const Lines& a) { return static_cast<T*>(a.data) + i * a.stride; };
    if (!dense) {
      const auto across = [&](const Lines& a) {
        return Across<T>{start(a), length, a.stride, a.step, lanes_for<T>(count - i)};
      };
      evaluate<formula, T>(across(out), across(x), across(grad));
    } else if (length > kShortLine) {
      evaluate<formula, T, Along<T>>({start(out), length}, {start(x), length},
                                     {start(grad), length});
    } else {
      alignas(kVectorBytes) T xs[kShortLine * kLanes<T>], grads[kShortLine * kLanes<T>];
      const auto next = [&](const Lines& a) {
        return ShortLines<T>{start(a), length, a.stride, count - i};
      };
      next(x).load_transposed(xs);
      if constexpr (formula >= Formula::SoftmaxBackward) next(grad).load_transposed(grads);
      evaluate<formula, T, Across<T>>({xs, length}, {xs, length}, {grads, length});
      next(out).store_transposed(xs);
    }
  }
}

template <class T>
Vec<T> below(Vec<T> x, T top) {
  return top == T(__builtin_inf()) ? (x == top ? Vec<T>{} : x - top) : x - top;
}

template <class T>
[[gnu::flatten]] void measure(const T* x, int64_t length, T* norms, const void* next) {
  Vec<T> tops[2] = {splat<T>(-__builtin_inf()), splat<T>(-__builtin_inf())}, sum{};
  for_vectors<T>(length, [&](int64_t j, int64_t lanes) {
    const Vec<T> v = keep_first<T>(load_up_to(x + j, lanes), lanes, tops[0]);
    const Vec<T> larger = kLarger(tops[0], v);
    tops[0] = tops[1], tops[1] = larger;  // in turn, which hides the latency
  });
  const T top = norms[0] = combine_lanes<T>(kLarger(tops[0], tops[1]), kLarger)[0];
  for_vectors<T>(length, [&](int64_t j, int64_t lanes) {
    __builtin_prefetch(static_cast<const T*>(next) + j, 0, 2);
    const Vec<T> gap = keep_first<T>(below(load_up_to(x + j, lanes), top), lanes, Vec<T>{});
    sum += keep_first<T>(exp(gap), lanes, Vec<T>{});
  });
  norms[1] = log(combine_lanes<T>(sum, kAdd))[0];
}

template <class T>
[[gnu::flatten]] void spread(T* out, const T* x, int64_t length, const T* norms, T scale,
                             const void* next) {
  const T top = norms[0], shift = norms[1];
  for_vectors<T>(length, [&](int64_t j, int64_t lanes) {
    __builtin_prefetch(static_cast<const T*>(next) + j, 0, 2);
    const Vec<T> logs =
        keep_first<T>(below(load_up_to(x + j, lanes), top) - shift, lanes, Vec<T>{});
    store_up_to(out + j, 0 - exp(logs) * scale, lanes);
  });
}

}  // namespace

const SoftmaxLoops& softmax_loops() {
  using enum Formula;
  static constexpr SoftmaxLoops loops = {
      {normalize<Softmax, float>, normalize<Softmax, double>},
      {normalize<LogSoftmax, float>, normalize<LogSoftmax, double>},
      {normalize<SoftmaxBackward, float>, normalize<SoftmaxBackward, double>},
      {normalize<LogSoftmaxBackward, float>, normalize<LogSoftmaxBackward, double>},
      {measure<float>, spread<float>},
      {measure<double>, spread<double>}};
  return loops;
}

}  // namespace mg::cpu::MINIGRAD_ISA
