#include <cmath>

#include "core/resampling.h"
#include "cuda/axes.h"
#include "cuda/pointer.h"

// A thread makes one element of the result. So a gradient gathers from the windows that hold its
// element, in the order in which the CPU scatters them.
namespace mg::cuda {
namespace {

// Walks a contiguous or channels-last result in the order of its memory. steps(d) gives the strides
// of dimension d; a stride of 1 there, and 0 elsewhere, makes that offset the coordinate.
template <int N, class Steps>
Axes<N> in_memory_order(const Array& result, Steps steps) {
  constexpr int kChannelsLast[] = {0, 2, 3, 1};
  Axes<N> axes;
  for (int place = result.rank() - 1; place >= 0; --place) {
    const int d = result.is_contiguous() ? place : kChannelsLast[place];
    axes.add(result.shape[d], steps(d));
  }
  return axes;
}

struct PoolAxis {
  PoolAxis(const Attrs& attrs, int d, const Array& x, const Array& y)
      : inputs(x.shape[2 + d]),
        outputs(y.shape[2 + d]),
        stride(attrs[kMaxPool2d.stride][d]),
        padding(attrs[kMaxPool2d.padding][d]),
        dilation(attrs[kMaxPool2d.dilation][d]),
        span((attrs[kMaxPool2d.kernel_size][d] - 1) * dilation + 1) {}

  struct Range {
    int64_t begin, end;
  };

  // The inputs of a window, a dilation apart, without the padding.
  __device__ Range taps(int64_t output) const {
    const int64_t start = output * stride - padding;
    return {start < 0 ? start + ceil_div(-start, dilation) * dilation : start,
            std::min(start + span, inputs)};
  }

  // The windows that reach over an input.
  __device__ Range windows(int64_t input) const {
    const int64_t padded = input + padding;
    return {padded < span ? 0 : (padded - span) / stride + 1,
            std::min(padded / stride + 1, outputs)};
  }

  int64_t inputs, outputs, stride, padding, dilation, span;
};

template <class T>
struct Planes {
  Planes(const Array& array)
      : data(array), row_step(array.strides[2]), column_step(array.strides[3]) {}
  __device__ T at(int64_t plane, int64_t h, int64_t w) const {
    return data[plane + h * row_step + w * column_step];
  }

  Pointer<T> data;
  int64_t row_step, column_step;
};

// `places` gives the row, the column, and the plane of each input. A window that lies wholly in the
// padding gives -inf and the index -1.
template <class T>
__global__ void take_maxima(Pointer<T> values, int32_t* indices, Planes<T> x, Axes<4> places,
                            PoolAxis height, PoolAxis width) {
  for (int64_t i = first_thread(); i < places.count; i += all_threads()) {
    const auto place = places(i);
    const PoolAxis::Range rows = height.taps(place[0]), columns = width.taps(place[1]);
    T best = -INFINITY;
    int32_t index = -1;
    for (int64_t h = rows.begin; h < rows.end; h += height.dilation) {
      for (int64_t w = columns.begin; w < columns.end; w += width.dilation) {
        const T v = x.at(place[2], h, w);
        if (v > best || v != v || index < 0) best = v, index = h * width.inputs + w;
      }
    }
    values.set(i, best), indices[i] = index;
  }
}

template <class T>
__global__ void gather_from_maxima(Pointer<T> out, Planes<T> grad, Planes<int32_t> indices,
                                   Axes<4> places, PoolAxis height, PoolAxis width) {
  for (int64_t i = first_thread(); i < places.count; i += all_threads()) {
    const auto place = places(i);
    const PoolAxis::Range rows = height.windows(place[0]), columns = width.windows(place[1]);
    const int32_t own = place[0] * width.inputs + place[1];
    T sum = 0;
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      for (int64_t w = columns.begin; w < columns.end; ++w) {
        if (indices.at(place[3], h, w) == own) sum += grad.at(place[2], h, w);
      }
    }
    out.set(i, sum);
  }
}

template <bool kBackward>
void max_pool2d(const Call& call) {
  const Array &out = call.out[0], &in = call.in[0], &indices = call.in.back();
  const Array &x = kBackward ? out : in, &y = kBackward ? in : out;
  const PoolAxis height(call.attrs, 0, x, y), width(call.attrs, 1, x, y);
  const auto places = in_memory_order<4>(out, [&](int d) -> std::array<int64_t, 4> {
    return {d == 2, d == 3, d < 2 ? in.strides[d] : 0, d < 2 ? indices.strides[d] : 0};
  });
  const Grid grid = thread_each(places.count);
  dispatch_floating(widened(out.dtype), [&]<class T>() {
    kBackward
        ? launch(gather_from_maxima<T>, grid, out, in, indices, places, height, width)
        : launch(take_maxima<T>, grid, out, call.out[1].as<int32_t>(), in, places, height, width);
  });
}

// ---- Average pooling and interpolation, along one dimension. ----

using resampling::Averaging, resampling::Resizing, resampling::Window;

// `places` gives the coordinate along the dimension, and the start of that line of `from`.
template <class T, class Rule, bool kBackward>
__global__ void resample_lines(Pointer<T> to, Pointer<T> from, int64_t step, Axes<2> places,
                               Rule rule) {
  for (int64_t i = first_thread(); i < places.count; i += all_threads()) {
    const auto place = places(i);
    const int64_t own = place[0];
    const auto source = [&](int64_t j) { return from[place[1] + j * step]; };
    T sum = 0;
    if constexpr (kBackward) {
      // The windows that hold an input are near the same fraction of the way.
      int64_t output = own * rule.outputs / rule.inputs;
      while (output > 0 && rule.window(output - 1).end > own) --output;
      for (; output < rule.outputs; ++output) {
        const Window<T> window = rule.window(output);
        if (window.begin > own) break;
        if (window.end > own) sum += source(output) * rule.weight(window, own);
      }
    } else {
      const Window<T> window = rule.window(own);
      for (int64_t j = window.begin; j < window.end; ++j) sum += source(j) * rule.weight(window, j);
    }
    to.set(i, sum);
  }
}

template <template <class> class Rule, bool kBackward>
void resample(const Call& call) {
  const Array &from = call.in[0], &to = call.out[0];
  const int64_t dim = call.attrs[kAlong.dim];
  const auto places = in_memory_order<2>(to, [&](int d) -> std::array<int64_t, 2> {
    return {d == dim, d == dim ? 0 : from.strides[d]};
  });
  const int64_t inputs = (kBackward ? to : from).shape[dim];
  const int64_t outputs = (kBackward ? from : to).shape[dim];
  dispatch_floating(widened(to.dtype), [&]<class T>() {
    launch(resample_lines<T, Rule<T>, kBackward>, thread_each(places.count), to, from,
           from.strides[dim], places, Rule<T>(call.attrs, inputs, outputs));
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("max_pool2d", DeviceType::CUDA, {max_pool2d<false>, nullptr, kAllDTypes});
  register_kernel("max_pool2d_backward", DeviceType::CUDA, {max_pool2d<true>, nullptr, kAllDTypes});
  register_kernel("avg_pool", DeviceType::CUDA, {resample<Averaging, false>, nullptr, kAllDTypes});
  register_kernel("avg_pool_backward", DeviceType::CUDA,
                  {resample<Averaging, true>, nullptr, kAllDTypes});
  register_kernel("resize", DeviceType::CUDA, {resample<Resizing, false>, nullptr, kAllDTypes});
  register_kernel("resize_backward", DeviceType::CUDA,
                  {resample<Resizing, true>, nullptr, kAllDTypes});
});

}  // namespace mg::cuda
