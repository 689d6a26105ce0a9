#include "cpu/simd/attention.h"

#include "cpu/simd/math.h"
#include "cpu/simd/pack.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Calls body(offset, first query, end) for each vector of queries, of which none sees a key from
// `end` on. There `result` becomes zero.
template <class T, class Body>
void for_each_vector(const Scores<T>& s, T* result, const Body& body) {
  for (int64_t query = 0; query < s.queries; query += kLanes<T>) {
    const int64_t seen = s.visible + query + kLanes<T> - 1;
    const int64_t end = (seen < s.keys ? seen : s.keys) * s.pitch;
    body(query, end);
    for (int64_t at = end; at < s.keys * s.pitch; at += s.pitch)
      store(result + query + at, Vec<T>{});
  }
}

template <class T>
void weigh(const Scores<T>& s, const T* bias) {
  const Vec<T> nothing = splat(-kInfinity<T>);
  const int64_t pitch = s.pitch;
  const T scale = s.scale;
  for_each_vector(s, s.data, [&](int64_t query, int64_t end) {
    T* const column = s.data + query;
    // The maximum may miss a NaN, which reaches the whole column through the sum.
    Vec<T> top = nothing, sum{};
    int64_t blind = 1 - s.visible - query;  // the lanes below this do not see the key
    for (int64_t at = 0; at < end; at += pitch, ++blind) {
      Vec<T> score = load(column + at) * scale;
      if (bias) score += load(bias + query + at);
      if (blind > 0) score = lane_numbers<T, kLanes<T>>() < T(blind) ? nothing : score;
      store(column + at, score);
      top = score > top ? score : top;
    }
    top = top == nothing ? Vec<T>{} : top;
    for (int64_t at = 0; at < end; at += pitch) {
      // What would be a denormal weight adds nothing to the sum, and would slow every product.
      const Vec<T> gap = load(column + at) - top;
      const auto faint = gap < T(0.6) * Format<T>::kExpUnderflow;
      const Exponential<T> e(faint ? Vec<T>{} : gap);  // exp() without its checks of the range
      const Vec<T> whole = power_of_two(e.rounded);
      const Vec<T> power = faint ? Vec<T>{} : whole * e.excess + whole;
      store(column + at, power);
      sum += power;
    }
    const Vec<T> share = sum == 0 ? sum : 1 / sum;
    for (int64_t at = 0; at < end; at += pitch) store(column + at, load(column + at) * share);
  });
}

template <class T>
void weigh_backward(const Scores<T>& s, T* grad) {
  const int64_t pitch = s.pitch;
  const T scale = s.scale;
  for_each_vector(s, grad, [&](int64_t query, int64_t end) {
    const T* const weights = s.data + query;
    T* const column = grad + query;
    Vec<T> mean{};
    for (int64_t at = 0; at < end; at += pitch) mean += load(weights + at) * load(column + at);
    for (int64_t at = 0; at < end; at += pitch) {
      store(column + at, load(weights + at) * (load(column + at) - mean) * scale);
    }
  });
}

}  // namespace

const AttentionTable& attention_table() {
  static constexpr AttentionTable table = {{weigh<float>, weigh_backward<float>},
                                           {weigh<double>, weigh_backward<double>}};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
