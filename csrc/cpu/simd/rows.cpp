#include "cpu/simd/rows.h"

#include "cpu/simd/lanes.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

// Rows that are fetched ahead, and the most bytes of each. Longer ones the processor follows.
constexpr int64_t kAhead = 8, kFetched = 512;

template <class T>
void add_rows(const RowSums<T>& sums) {
  const RowSums<T> s = sums;  // a copy, which the stores cannot alias
  for (int64_t i = 0; i < s.count; ++i) {
    const int64_t next = i + kAhead < s.count ? i + kAhead : i;
    for (int64_t at = 0; at < s.width && at * sizeof(T) < kFetched; at += 64 / sizeof(T)) {
      __builtin_prefetch(s.table + s.from[next] + at);
      __builtin_prefetch(s.out + s.to[next] + at);
    }
    T* const to = s.out + s.to[i];
    const T* const from = s.table + s.from[i];
    const Vec<T> factor = splat(s.factors ? s.factors[i] : 1);
    for (int64_t at = 0; at < s.width; at += kLanes<T>) {
      const Vec<T> term = unfused(load_up_to(from + at, s.width - at) * factor);
      store_up_to(to + at, load_up_to(to + at, s.width - at) + term, s.width - at);
    }
  }
}

}  // namespace

const RowsTable& rows_table() {
  static constexpr RowsTable table = {add_rows<float>, add_rows<double>};
  return table;
}

}  // namespace mg::cpu::MINIGRAD_ISA
