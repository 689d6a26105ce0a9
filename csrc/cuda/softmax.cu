#include <cmath>

#include "cuda/axes.h"
#include "cuda/pointer.h"
#include "cuda/teams.h"

namespace mg::cuda {
namespace {

// The offsets are those of the result, x and the gradient. Backward, x is the forward result.
template <class T, bool kBackward>
__global__ void __launch_bounds__(Teams::kMostThreads)
    softmax_lines(Teams teams, Pointer<T> results, Pointer<T> xs, Pointer<T> grads, Axes<3> starts,
                  Axes<3>::Offsets steps, bool is_log) {
  teams.for_each_share([&](Teams::Share share) {
    const auto start = starts(share.line);
    const auto put = [&](int64_t i, T value) { results.set(start[0] + i * steps[0], value); };
    const auto x = [&](int64_t i) { return xs[start[1] + i * steps[1]]; };
    T sum = 0;
    if constexpr (kBackward) {
      const auto grad = [&](int64_t i) { return grads[start[2] + i * steps[2]]; };
      share.for_each([&](int64_t i) { sum += is_log ? grad(i) : grad(i) * x(i); });
      sum = teams.total(sum);
      share.for_each([&](int64_t i) {
        // A line that no loss uses gets no gradient, even if it is all masked, and so all NaN.
        put(i, is_log ? grad(i) - (sum == 0 ? 0 : std::exp(x(i)) * sum) : x(i) * (grad(i) - sum));
      });
    } else {
      // The maximum misses a NaN, which reaches the whole line through the sum.
      const auto larger = [](T a, T b) { return b > a ? b : a; };
      T top = -INFINITY;
      share.for_each([&](int64_t i) { top = larger(top, x(i)); });
      top = teams.total(top, larger);
      // Infinite scores share all the probability.
      const auto shifted = [&](int64_t i) { return x(i) == INFINITY ? 0 : x(i) - top; };
      share.for_each([&](int64_t i) { sum += std::exp(shifted(i)); });
      sum = teams.total(sum);
      const T k = is_log ? std::log(sum) : 1 / sum;
      share.for_each(
          [&](int64_t i) { put(i, is_log ? shifted(i) - k : std::exp(shifted(i)) * k); });
    }
  });
}

// The forward operations have one input, which then stands in for the gradient too.
template <bool kLog, bool kBackward>
void softmax(const Call& call) {
  const Array &out = call.out[0], &x = call.in.back(), &grad = call.in.front();
  const int64_t dim = call.attrs[kAlong.dim];
  const Axes<3> starts = axes_without(dim, out, x, grad);
  const Axes<3>::Offsets steps = {{out.strides[dim], x.strides[dim], grad.strides[dim]}};
  const Teams teams(starts.count, x.shape[dim], out.strides[dim]);
  dispatch_floating(widened(x.dtype), [&]<class T>() {
    teams.run(softmax_lines<T, kBackward>, nullptr, out, x, grad, starts, steps, kLog);
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("softmax", DeviceType::CUDA, {softmax<false, false>, nullptr, kAllDTypes});
  register_kernel("log_softmax", DeviceType::CUDA, {softmax<true, false>, nullptr, kAllDTypes});
  register_kernel("softmax_backward", DeviceType::CUDA,
                  {softmax<false, true>, nullptr, kAllDTypes});
  register_kernel("log_softmax_backward", DeviceType::CUDA,
                  {softmax<true, true>, nullptr, kAllDTypes});
});

}  // namespace mg::cuda
