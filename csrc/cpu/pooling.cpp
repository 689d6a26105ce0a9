#include "cpu/pooling.h"

#include <algorithm>
#include <vector>

#include "core/kernel.h"
#include "core/resampling.h"
#include "cpu/blocked.h"
#include "cpu/strided.h"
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
  const int64_t together = result.is_contiguous() ? 4 : channels;  // 4 fill a gathering's lanes
  grain = (grain + together - 1) / together * together;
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

PoolAxis axis_of(const Call& call, int d) {
  const Array &x = call.in[0], &y = call.out[0];
  return {x.shape[2 + d],
          y.shape[2 + d],
          call.attrs[kMaxPool2d.kernel_size][d],
          call.attrs[kMaxPool2d.stride][d],
          call.attrs[kMaxPool2d.padding][d],
          call.attrs[kMaxPool2d.dilation][d],
          x.strides[2 + d],
          y.strides[2 + d]};
}

void window_maxima(const Call& call) {
  const Array &x = call.in[0], &y = call.out[0];
  const auto pool = pooling_table().row_maxima[is_half(x.dtype) + (x.dtype == DType::BFloat16)];
  const PoolAxis height = axis_of(call, 0), width = axis_of(call, 1);
  const int64_t pixel = x.shape[1] * item_size(x.dtype);
  const int64_t grain = kTaskElements / (x.shape[1] * height.stride * width.input + 1) + 1;
  parallel_for(y.shape[0] * height.output, grain, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      pool({x.as<char>() + line / height.output * height.input * width.input * pixel,
            y.as<char>() + line * width.output * pixel, x.shape[1], line % height.output, height,
            width});
    }
  });
}

template <class T>
void forward(const Call& call) {
  const auto pool = loops_for<T>(pooling_table()).max_pool;
  const Array &x = call.in[0], &y = call.out[0];
  const PoolAxis height = axis_of(call, 0), width = axis_of(call, 1);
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
  const bool planar = dx.is_contiguous();
  bool halved = planar && grad.is_contiguous() && indices.is_contiguous();
  for (int d : {0, 1}) {
    const Attrs& attrs = call.attrs;
    halved &= attrs[kMaxPool2d.kernel_size][d] == 2 && attrs[kMaxPool2d.stride][d] == 2 &&
              attrs[kMaxPool2d.padding][d] == 0 && attrs[kMaxPool2d.dilation][d] == 1 &&
              dx.shape[2 + d] == 2 * grad.shape[2 + d];
  }
  // The innermost loop runs along the dense axis of the result.
  const int inner = planar ? 3 : 1, outer = planar ? 1 : 3;
  const int64_t grad_step = grad.strides[inner], index_step = indices.strides[inner];
  const int64_t pixel_stride = planar ? 1 : dx.shape[1];
  for_each_slab(dx, pixels, [&](int64_t image, int64_t first, int64_t count) {
    T* const to = start_of<T>(dx, image, first);
    const T* const from = start_of<T>(grad, image, first);
    const int32_t* const at = start_of<int32_t>(indices, image, first);
    if (halved)
      return loops_for<T>(pooling_table())
          .unpool({to, from, at, count, grad.shape[2], grad.shape[3]});
    std::fill_n(to, count * pixels, T{});
    const int64_t lines = planar ? count : grad.shape[3], length = planar ? grad.shape[3] : count;
    for (int64_t row = 0; row < grad.shape[2]; ++row) {
      for (int64_t line = 0; line < lines; ++line) {
        const T* g = from + row * grad.strides[2] + line * grad.strides[outer];
        const int32_t* index = at + row * indices.strides[2] + line * indices.strides[outer];
        T* plane = to + planar * line * pixels;
        for (int64_t i = 0; i < length;
             ++i, g += grad_step, index += index_step, plane += !planar) {
          if (*index >= 0) plane[*index * pixel_stride] += *g;
        }
      }
    }
  });
}

// ---- Average pooling and interpolation, along one dimension. ----

template <class T, template <class> class Rule>
std::vector<Neighbours<T>> tabulate(const Rule<T>& rule, std::vector<T>& weights) {
  std::vector<Neighbours<T>> table(rule.outputs);
  for (int64_t output = 0; output < rule.outputs; ++output) {
    const resampling::Window<T> window = rule.window(output);
    Neighbours<T>& around = table[output] = {window.begin, window.end - window.begin, {}};
    for (int64_t i = 0; i < std::min<int64_t>(around.count, 4); ++i) {
      around.weights[i] = rule.weight(window, window.begin + i);
    }
    for (int64_t i = window.begin; rule.is_wide() && i < window.end; ++i)
      weights.push_back(rule.weight(window, i));
  }
  return table;
}

// Scratch holds a copy of the operand, unless it is dense and in the order of the result.
template <class T>
struct ResamplingPlan : Prepared {
  std::vector<Neighbours<T>> neighbours;
  std::vector<T> weights;        // only of a wide rule
  std::vector<int64_t> strides;  // of that copy
  int64_t inputs, outputs;
  bool skips = false;  // whether some input is in no window

  ResamplingPlan(const Call& call, bool resizes, bool backward) {
    const Array &from = call.in[0], &to = call.out[0];
    inputs = (backward ? to : from).shape[call.attrs[kAlong.dim]];
    outputs = (backward ? from : to).shape[call.attrs[kAlong.dim]];
    if (to.numel() > 0) {
      neighbours = resizes
                       ? tabulate(resampling::Resizing<T>(call.attrs, inputs, outputs), weights)
                       : tabulate(resampling::Averaging<T>(call.attrs, inputs, outputs), weights);
    }
    int64_t reached = 0;
    for (const Neighbours<T>& around : neighbours) {
      if (around.first <= reached) reached = around.first + around.count;
    }
    skips = reached < inputs;
    strides.resize(from.rank());
    constexpr int kChannelsLast[] = {0, 2, 3, 1};
    for (int64_t place = from.rank() - 1, stride = 1; place >= 0; --place) {
      const int d = to.is_contiguous() ? place : kChannelsLast[place];
      if (from.shape[d] > 1 && from.strides[d] != stride) scratch_bytes = from.numel() * sizeof(T);
      strides[d] = stride;
      stride *= from.shape[d];
    }
  }
};

template <class T>
void resample(const Call& call, bool backward) {
  const auto& p = call.prepared_as<ResamplingPlan<T>>();
  Array from = call.in[0];
  if (p.scratch_bytes) {
    from.data = call.scratch, from.strides = p.strides;
    copy(from, call.in[0]);
  }
  const int64_t dim = call.attrs[kAlong.dim], inner = p.strides[dim];
  const int64_t from_line = from.shape[dim] * inner, to_line = call.out[0].shape[dim] * inner;
  const int64_t grain = (kTaskElements / (from_line + to_line) / 4 + 1) * 4;
  parallel_for(call.out[0].numel() / to_line, grain, [&](int64_t begin, int64_t end) {
    T* const to = call.out[0].as<T>() + begin * to_line;
    if (backward && p.skips) std::fill_n(to, (end - begin) * to_line, T{});
    loops_for<T>(pooling_table())
        .resample({to, from.as<T>() + begin * from_line, p.neighbours.data(),
                   p.weights.empty() ? nullptr : p.weights.data(), end - begin, p.inputs, p.outputs,
                   inner, backward});
  });
}

template <bool resizes, bool backward>
constexpr Kernel kResampling = {
    [](const Call& call) {
      dispatch_floating(call.out[0].dtype, [&]<class T>() { resample<T>(call, backward); });
    },
    [](const Call& call) -> std::shared_ptr<const Prepared> {
      if (call.out[0].dtype == DType::Float32)
        return std::make_shared<ResamplingPlan<float>>(call, resizes, backward);
      return std::make_shared<ResamplingPlan<double>>(call, resizes, backward);
    }};

}  // namespace

static const Registration kernels([] {
  register_widening("avg_pool", kResampling<false, false>);
  register_widening("avg_pool_backward", kResampling<false, true>);
  register_widening("resize", kResampling<true, false>);
  register_widening("resize_backward", kResampling<true, true>);
  register_kernel("window_maxima", DeviceType::CPU, {window_maxima, nullptr, kFloatDTypes});
  register_widening("max_pool2d", {[](const Call& call) {
                      dispatch_floating(call.out[0].dtype, [&]<class T>() { forward<T>(call); });
                    }});
  register_widening("max_pool2d_backward", {[](const Call& call) {
                      dispatch_floating(call.out[0].dtype, [&]<class T>() { backward<T>(call); });
                    }});
});

}  // namespace mg::cpu
