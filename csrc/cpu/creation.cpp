#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

void full(const Call& call) {
  const Array& out = call.out[0];
  dispatch(out.dtype, [&]<class T>() {
    T value = call.attrs[kFull.value].to<T>();
    const int64_t count = out.numel();
    if (count > kTaskSize) return copy(out, {&value, out.dtype, true});
    const Block repeated = {reinterpret_cast<char*>(&value), 0, 0};
    copy_block(dense_block(out.data, sizeof(T), count), repeated, sizeof(T), 1, count);
  });
}

void arange(const Call& call) {
  const Array& out = call.out[0];
  const Scalar start = call.attrs[kArange.start], step = call.attrs[kArange.step];
  const int64_t count = out.numel();
  dispatch(out.dtype, [&]<class T>() {
    T* to = out.as<T>();
    if (std::is_floating_point_v<T> && (is_floating(start.dtype()) || is_floating(step.dtype()))) {
      const double first = start.to<double>(), stride = step.to<double>();
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(first + i * stride);
    } else {
      // As in PyTorch, an integer result truncates the start and the step, not each element.
      const uint64_t first = start.to<int64_t>(), stride = step.to<int64_t>();
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(int64_t(first + i * stride));
    }
  });
}

// Parts too small for several threads each are shared out whole, as the steps of a sequence are.
void cat(const Call& call) {
  const int64_t dim = call.attrs[kAlong.dim], count = call.in.size(), size = call.out[0].numel();
  const int64_t tasks = size / count > kTaskSize ? 1 : std::min<int64_t>(size / kTaskSize, 16);
  parallel_for(count, tasks > 1 ? count / tasks + 1 : count, [&](int64_t begin, int64_t end) {
    Array part = call.out[0];
    for (int64_t i = 0; i < end; ++i) {
      const Array& input = call.in[i];
      if (input.numel() == 0) continue;
      part.shape = input.shape;
      // A plan may have made the part here.
      if (i >= begin && part.data != input.data) copy(part, input);
      part.data = part.as<char>() + input.shape[dim] * part.strides[dim] * item_size(part.dtype);
    }
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("full", DeviceType::CPU, {full});
  register_kernel("arange", DeviceType::CPU, {arange});
  register_kernel("cat", DeviceType::CPU, {cat, nullptr, kAllDTypes});
});

}  // namespace mg::cpu
