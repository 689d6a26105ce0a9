#include <cmath>

#include "core/kernel.h"
#include "cpu/axes.h"
#include "cpu/thread_pool.h"

// Running sums and products along one dimension.
namespace mg::cpu {
namespace {

// Elements per task: about 10 us of a scan.
constexpr int64_t kGrain = 1 << 13;
// A scan takes kDepth steps on each of kWidth lines in turn, so that it uses whole cache lines
// whichever way the lines run. Up to four of them go in step, to hide the latency of the
// arithmetic.
constexpr int64_t kWidth = 16, kDepth = 32;

// Floats accumulate in double, and integers as unsigned ones, which wrap around.
template <class T, class Total, bool kMultiplies, bool kAdds>
void scan_as(const Call& call) {
  const Array &out = call.out[0], &factors = call.in[!kMultiplies], &terms = call.in[kAdds];
  const int64_t dim = call.attrs[kAlong.dim], length = out.shape[dim];
  const bool reverse = call.attrs[kScan.reverse];
  const Axes<3> lines = lines_along(dim, out, factors, terms);

  const auto advance = [&]<int kLines>(const auto& at, int64_t line, int64_t from, Total* totals) {
    const int64_t first = reverse ? length - 1 - from : from, sign = reverse ? -1 : 1;
    const auto [y_next, a_next, b_next] = lines.inner().strides;
    const int64_t y_step = out.strides[dim], a_step = factors.strides[dim],
                  b_step = terms.strides[dim];
    T* y = out.as<T>() + at[0] + line * y_next + first * y_step;
    const T* a = factors.as<T>() + at[1] + line * a_next + first * a_step;
    const T* b = terms.as<T>() + at[2] + line * b_next + first * b_step;
    Total total[kLines];
    std::copy_n(totals, kLines, total);
    for (int64_t j = 0, end = sign * std::min(kDepth, length - from); j != end; j += sign) {
#pragma GCC unroll 4
      for (int i = 0; i < kLines; ++i) {
        if (kMultiplies) total[i] *= a[j * a_step + i * a_next];
        if (kAdds) total[i] += b[j * b_step + i * b_next];
        y[j * y_step + i * y_next] = static_cast<T>(total[i]);
      }
    }
    std::copy_n(total, kLines, totals);
  };
  const auto scan_run = [&](const Axes<3>::Offsets& at, int64_t run) {
    for (int64_t first = 0; first < run; first += kWidth) {
      Total totals[kWidth];
      std::fill_n(totals, kWidth, call.attrs[kScan.start]);
      for (int64_t from = 0, count = std::min(kWidth, run - first); from < length; from += kDepth) {
        int64_t i = 0;
        const auto in_groups_of = [&]<int kLines>(std::integral_constant<int, kLines>) {
          for (; i + kLines <= count; i += kLines) {
            advance.template operator()<kLines>(at, first + i, from, totals + i);
          }
        };
        in_groups_of(std::integral_constant<int, 4>());
        in_groups_of(std::integral_constant<int, 3>());
        in_groups_of(std::integral_constant<int, 1>());
      }
    }
  };
  parallel_for(lines.count(), std::max(kWidth, kGrain / length),
               [&](int64_t begin, int64_t end) { lines.for_each_run(begin, end, scan_run); });
}

void scan(const Call& call) {
  const auto run = [&]<class T, class Total = double>() {
    if (!call.in[0].defined) return scan_as<T, Total, false, true>(call);
    call.in[1].defined ? scan_as<T, Total, true, true>(call) : scan_as<T, Total, true, false>(call);
  };
  if (call.out[0].dtype == DType::Int64) return run.operator()<int64_t, uint64_t>();
  dispatch_floating(call.out[0].dtype, run);
}

// The product divided by each factor, unless it is zero or out of range. Then two running products
// start at the ends of the line. Each writes until they meet, and multiplies from there on.
template <class T>
void prod_backward_line(T* y, int64_t y_step, const T* x, int64_t x_step, int64_t length,
                        double grad) {
  double parts[4] = {1, 1, 1, 1};  // independent, so that the multiplications overlap
  int64_t done = 0;
  for (; done + 4 <= length; done += 4) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) parts[k] *= x[(done + k) * x_step];
  }
  for (; done < length; ++done) parts[0] *= x[done * x_step];
  double total = grad;
  for (double part : parts) {  // a denormal has lost digits, even if the next part lifts it
    total = std::isnormal(total) && std::isnormal(part) ? total * part : 0;
  }
  if (std::isnormal(total)) {
    for (int64_t i = 0; i < length; ++i) y[i * y_step] = static_cast<T>(total / x[i * x_step]);
    return;
  }
  double before = 1, after = 1;
  for (int64_t i = 0, j = length - 1; j >= 0; ++i, --j) {
    const T left = x[i * x_step], right = x[j * x_step];
    T &first = y[i * y_step], &last = y[j * y_step];
    first = static_cast<T>(i <= j ? before : before * grad * first);
    last = static_cast<T>(i < j ? after : after * grad * last);
    before *= left;
    after *= right;
  }
}

void prod_backward(const Call& call) {
  const Array &out = call.out[0], &x = call.in[0], &grad = call.in[1];
  const int64_t dim = call.attrs[kAlong.dim], length = x.shape[dim];
  const Axes<3> lines = lines_along(dim, out, x, grad);
  dispatch_floating(x.dtype, [&]<class T>() {
    parallel_for(lines.count(), ceil_div(kGrain, length), [&](int64_t begin, int64_t end) {
      lines.for_each_run(begin, end, [&](auto at, int64_t run) {
        for (; run > 0; --run) {
          prod_backward_line(out.as<T>() + at[0], out.strides[dim], x.as<T>() + at[1],
                             x.strides[dim], length, grad.as<T>()[at[2]]);
          for (int i : {0, 1, 2}) at[i] += lines.inner().strides[i];
        }
      });
    });
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("scan", DeviceType::CPU, {scan});
  register_kernel("prod_backward", DeviceType::CPU, {prod_backward});
});

}  // namespace mg::cpu
