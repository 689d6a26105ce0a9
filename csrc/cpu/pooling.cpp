#include "cpu/pooling.h"

#include <algorithm>

#include "core/kernel.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Input elements in a task: enough to repay handing it to another core.
constexpr int64_t kTaskElements = 1 << 15;

// Calls body(image, first channel, channels) over a dense NCHW or channels-last `result`. Only the
// planes of an NCHW image are ever parted.
template <class Body>
void for_each_slab(const Array& result, int64_t input_pixels, const Body& body) {
  const int64_t channels = result.shape[1];
  int64_t grain = kTaskElements / (input_pixels + 1) + 1;
  if (!result.is_contiguous()) grain = (grain + channels - 1) / channels * channels;
  parallel_for(result.shape[0] * channels, grain, [&](int64_t begin, int64_t end) {
    int64_t image = begin / channels, channel = begin % channels;
    for (; begin < end; ++image, channel = 0) {
      const int64_t count = std::min(end - begin, channels - channel);
      body(image, channel, count);
      begin += count;
    }
  });
}

template <class T>
T* start_of(const Array& array, int64_t image, int64_t channel) {
  return array.as<T>() + image * array.strides[0] + channel * array.strides[1];
}

void pool(const MaxPool<float>& slab) { pooling_table().f32(slab); }
void pool(const MaxPool<double>& slab) { pooling_table().f64(slab); }

template <class T>
void forward(const Call& call) {
  const Array &x = call.in[0], &y = call.out[0];
  const auto axis = [&](int d) {
    const Attrs& attrs = call.attrs;
    return PoolAxis{x.shape[2 + d],       y.shape[2 + d],       attrs.integer(d),
                    attrs.integer(2 + d), attrs.integer(4 + d), attrs.integer(6 + d),
                    x.strides[2 + d],     y.strides[2 + d]};
  };
  const PoolAxis height = axis(0), width = axis(1);
  for_each_slab(y, height.input * width.input, [&](int64_t image, int64_t channel, int64_t count) {
    pool(MaxPool<T>{start_of<T>(x, image, channel), start_of<T>(y, image, channel),
                    start_of<int32_t>(call.out[1], image, channel), count, x.strides[1],
                    y.strides[1], height, width});
  });
}

template <class T>
void backward(const Call& call) {
  const Array &grad = call.in[0], &indices = call.in[1], &dx = call.out[0];
  const int64_t pixels = dx.shape[2] * dx.shape[3];
  const int64_t pixel_stride = dx.is_contiguous() ? 1 : dx.shape[1];
  // The rows of a plane are walked as one where both inputs allow it.
  const auto flat = [](const Array& a) { return a.strides[2] == a.shape[3] * a.strides[3]; };
  const int64_t rows = flat(grad) && flat(indices) ? 1 : grad.shape[2];
  const int64_t columns = rows == 1 ? grad.shape[2] * grad.shape[3] : grad.shape[3];
  const int64_t grad_step = grad.strides[3], index_step = indices.strides[3];
  for_each_slab(dx, pixels, [&](int64_t image, int64_t first, int64_t count) {
    if (pixel_stride != 1) std::fill_n(start_of<T>(dx, image, first), count * pixels, T{});
    for (int64_t channel = first; channel < first + count; ++channel) {
      T* plane = start_of<T>(dx, image, channel);
      if (pixel_stride == 1) std::fill_n(plane, pixels, T{});
      for (int64_t row = 0; row < rows; ++row) {
        const T* from = start_of<T>(grad, image, channel) + row * grad.strides[2];
        const int32_t* at = start_of<int32_t>(indices, image, channel) + row * indices.strides[2];
        for (int64_t i = 0; i < columns; ++i) {
          const int32_t index = at[i * index_step];
          if (index >= 0) plane[index * pixel_stride] += from[i * grad_step];
        }
      }
    }
  });
}

}  // namespace

void register_pooling_kernels() {
  register_kernel("max_pool2d", DeviceType::CPU, {[](const Call& call) {
                    dispatch_floating(call.out[0].dtype, [&]<class T>() { forward<T>(call); });
                  }});
  register_kernel("max_pool2d_backward", DeviceType::CPU, {[](const Call& call) {
                    dispatch_floating(call.out[0].dtype, [&]<class T>() { backward<T>(call); });
                  }});
}

}  // namespace mg::cpu
