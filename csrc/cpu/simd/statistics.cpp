#include "cpu/simd/statistics.h"

#include "cpu/simd/power.h"
#include "cpu/simd/reducing.h"

namespace mg::cpu::MINIGRAD_ISA {
namespace {

using statistics::Pass;
using V = Vec<double>;
constexpr int N = kLanes<double>;

struct Math {
  static V abs(V x) { return MINIGRAD_ISA::abs(x); }
  static V power(V x, V y, bool exactly) {
    return raise_cheaply(x, y[0]) ? x : exactly ? general_power(x, y) : exp(y * log(x));
  }
};

inline V widened(const double* x, int64_t lanes) { return load_up_to(x, lanes); }
inline V widened(const float* x, int64_t lanes) {
  Pack<float, N> narrow;
  if (lanes >= N) {
    narrow = load_pack<N>(x);
  } else {
    const Vec<float> some = load_first(x, lanes);
    narrow = shuffle<N>(some, some, [](int i) { return i; });
  }
  // GCC makes one instruction of this, but three of __builtin_convertvector.
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return V{narrow[i]...};
  }(EachLane<double>());
}

template <Pass kPass, class T>
void measure(double* totals, const void* x, const ReductionTile& tile, const Frames& frames,
             double order) {
  using Op = std::conditional_t<kPass == Pass::Largest, Max,
                                std::conditional_t<kPass == Pass::Smallest, Min, Sum>>;
  reduce_tile<Op, double>(totals, static_cast<const T*>(x), tile, [frames, order](auto fetch) {
    statistics::Frame<V> frame = {splat(1.0), {}, {}};
    if (frames.unit) frame = {fetch(frames.unit), fetch(frames.center), fetch(frames.rest)};
    return [frame, order](const T* at, int64_t lanes) {
      return statistics::term<Math>(kPass, sizeof(T) == 8, widened(at, lanes), frame, splat(order));
    };
  });
}

template <int... kPasses>
constexpr StatisticLoops make_loops(std::integer_sequence<int, kPasses...>) {
  return {{measure<Pass(kPasses), float>...}, {measure<Pass(kPasses), double>...}};
}

}  // namespace

const StatisticLoops& statistic_loops() {
  static constexpr StatisticLoops loops =
      make_loops(std::make_integer_sequence<int, statistics::kPassCount>());
  return loops;
}

}  // namespace mg::cpu::MINIGRAD_ISA
