#include "cpu/simd/softmax.h"

#include "core/kernel.h"
#include "cpu/axes.h"
#include "cpu/blocked.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Elements per task: about 10 us of work.
constexpr int64_t kGrain = 1 << 13;
// Lines that lie side by side go to one task in groups of this, the most lanes that a vector has.
constexpr int64_t kLineGroup = 16;

// The forward operations have one input, which then stands in for the gradient too.
template <auto formula>
void normalize(const Call& call) {
  const Array &out = call.out[0], &x = call.in.back(), &grad = call.in.front();
  const int64_t dim = call.attrs[kAlong.dim], length = x.shape[dim], item = item_size(x.dtype);
  const SoftmaxLoop loop = (softmax_loops().*formula)[x.dtype == DType::Float64];
  const Axes<3> axes = lines_along(dim, out, x, grad);
  int64_t per_task = axes.count();
  if (per_task * length > kGrain) {
    const int64_t group = length > kLineGroup && out.strides[dim] == 1 ? 1 : kLineGroup;
    per_task = ceil_div(kGrain, length * group) * group;
  }
  parallel_for(axes.count(), per_task, [&](int64_t begin, int64_t end) {
    axes.for_each_run(begin, end, [&](const auto& offsets, int64_t count) {
      const auto lines = [&](const Array& a, int i) {
        return Lines{a.as<char>() + offsets[i] * item, axes.inner().strides[i], a.strides[dim]};
      };
      loop(lines(out, 0), lines(x, 1), lines(grad, 2), count, length);
    });
  });
}

}  // namespace

static const Registration kernels([] {
  register_widening("softmax", {normalize<&SoftmaxLoops::softmax>});
  register_widening("log_softmax", {normalize<&SoftmaxLoops::log_softmax>});
  register_widening("softmax_backward", {normalize<&SoftmaxLoops::softmax_backward>});
  register_widening("log_softmax_backward", {normalize<&SoftmaxLoops::log_softmax_backward>});
});

}  // namespace mg::cpu
