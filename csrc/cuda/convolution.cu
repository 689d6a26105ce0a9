// Each pass is one matrix product per group, whose right operand is windows on an image:
//
//                     rows       columns             depth
//   forward           filters    pixels of y         channels and taps
//   input gradient    channels   pixels of x         filters and taps
//   weight gradient   filters    channels and taps   pixels of y
//
// A depthwise layer has one row, so gemm.h gives it a thread or a warp per element, and no tiles.

#include <bit>

#include "cuda/gemm.h"

namespace mg::cuda {
namespace {

// A GPU has no integer division, so numbers below 2^31 are multiplied by the reciprocal.
class Divisor {
 public:
  explicit Divisor(int64_t divisor) : divisor_(std::max<int64_t>(divisor, 1)) {
    if (divisor_ > INT32_MAX) return;
    shift_ = 31 + std::bit_width(uint64_t(divisor_ - 1));
    reciprocal_ = (uint64_t{1} << shift_) / divisor_ + 1;
  }

  // Divides a number that is not negative, and returns the remainder.
  __device__ int64_t take(int64_t& n) const {
    if (n > INT32_MAX) return cuda::take(n, divisor_);
    const uint32_t whole = n, quotient = uint64_t{whole} * reciprocal_ >> shift_;
    n = quotient;
    return whole - quotient * uint32_t(divisor_);
  }

 private:
  int64_t divisor_;
  uint32_t reciprocal_ = 0, shift_ = 0;
};

struct Point {
  int64_t plane, y, x;
};

// Numbers the points of some planes: the pixels of images, or the taps of channels.
struct Planes {
  Planes(int64_t count, int64_t height, int64_t width, bool interleaved = false)
      : count(count * height * width),
        inner(interleaved ? count : width),
        middle(interleaved ? width : height),
        interleaved(interleaved) {}

  __device__ Point operator()(int64_t position) const {
    const int64_t first = inner.take(position), second = middle.take(position);
    return interleaved ? Point{first, position, second} : Point{position, second, first};
  }

  int64_t count;
  Divisor inner, middle;
  bool interleaved;  // the plane changes fastest
};

// An image or a weight, whose lines are one of its first two dimensions and whose steps are the
// points of the other.
template <class T>
struct Flattened {
  Flattened(const Array& a, int line, int64_t group_stride, Planes points)
      : data(a),
        group_stride(group_stride),
        line_stride(a.strides[line]),
        strides{a.strides[1 - line], a.strides[2], a.strides[3]},
        points(points) {}

  __host__ __device__ bool along_depth() const { return line_stride != 1; }
  __device__ int64_t line(int64_t group, int64_t i) const {
    return group * group_stride + i * line_stride;
  }
  __device__ int64_t step(int64_t k) const {
    const Point p = points(k);
    return p.plane * strides.plane + p.y * strides.y + p.x * strides.x;
  }
  __device__ T operator()(int64_t line, int64_t step) const { return data[line + step]; }

  Pointer<T> data;
  int64_t group_stride, line_stride;
  Point strides;
  Planes points;
};

// Where pixels, or taps, fall in an image. The plane becomes an offset.
struct Placement {
  __device__ Point operator()(int64_t position, int64_t start = 0) const {
    const Point p = points(position);
    return {start + p.plane * scale.plane, p.y * scale.y + top, p.x * scale.x + left};
  }

  Planes points;
  Point scale;
  int64_t top = 0, left = 0;
};

// An element is at the sum of a pixel's place and a tap's, and is zero outside the image.
template <class T>
struct Windows {
  __host__ __device__ bool along_depth() const { return steps_adjacent; }
  __device__ Point line(int64_t group, int64_t i) const { return lines(i, group * group_stride); }
  __device__ Point step(int64_t k) const { return steps(k); }
  __device__ T operator()(Point line, Point step) const {
    int64_t y = line.y + step.y, x = line.x + step.x;
    if (y < 0 || x < 0 || (is_spread && (spread_y.take(y) || spread_x.take(x)))) return 0;
    if (y >= size.y || x >= size.x) return 0;
    return data[line.plane + step.plane + y * strides.y + x * strides.x];
  }

  Pointer<T> data;
  int64_t group_stride;
  Point size, strides;
  Placement lines, steps;
  bool steps_adjacent;
  // The gradient of a layer with a stride is read as if zeros stood between its pixels.
  bool is_spread;
  Divisor spread_y, spread_x;
};

enum class Pass { Forward, InputGrad, WeightGrad };

template <class T>
auto product_of(Pass pass, const Call& call) {
  // The operands, under the names that they or their gradients have in the forward pass.
  const bool backward = pass == Pass::InputGrad, for_weight = pass == Pass::WeightGrad;
  const Array& x = backward ? call.out[0] : call.in[for_weight];
  const Array& w = for_weight ? call.out[0] : call.in[1];
  const Array& y = pass == Pass::Forward ? call.out[0] : call.in[0];
  const auto pair = [&](Field<Pair> field) {
    return Point{0, call.attrs[field][0], call.attrs[field][1]};
  };
  const Point stride = pair(kConv2d.stride), padding = pair(kConv2d.padding),
              dilation = pair(kConv2d.dilation);
  const int64_t groups = call.attrs[kConv2d.groups], filters = w.shape[0] / groups;

  // The image that the windows look at, and the one that has a pixel for each window.
  const Array &source = backward ? y : x, &target = backward ? x : y;
  const int64_t planes = source.shape[1] / groups, rows = target.shape[1] / groups;
  const bool channels_last = source.shape[1] > 1 && source.strides[1] == 1;
  const Planes pixels(target.shape[0], target.shape[2], target.shape[3]);
  const Planes taps(planes, w.shape[2], w.shape[3], channels_last);

  const int64_t sign = backward ? -1 : 1;
  const Point pitch = backward ? Point{0, 1, 1} : stride;
  const Placement of_pixel = {
      pixels, {source.strides[0], pitch.y, pitch.x}, -sign * padding.y, -sign * padding.x};
  const Placement of_tap = {taps, {source.strides[1], sign * dilation.y, sign * dilation.x}};
  const Windows<T> windows = {.data = source,
                              .group_stride = planes * source.strides[1],
                              .size = {planes, source.shape[2], source.shape[3]},
                              .strides = {source.strides[1], source.strides[2], source.strides[3]},
                              .lines = for_weight ? of_tap : of_pixel,
                              .steps = for_weight ? of_pixel : of_tap,
                              .steps_adjacent = channels_last != for_weight,
                              .is_spread = backward && stride.y * stride.x > 1,
                              .spread_y = Divisor(stride.y),
                              .spread_x = Divisor(stride.x)};
  Flattened<T> left(w, backward, filters * w.strides[0], taps);
  Flattened<T> result(target, 1, rows * target.strides[1], pixels);
  if (for_weight) std::swap(left, result);
  // Not a conditional expression in the list below, on which nvcc 13.0 crashes.
  Matrix<T> bias = {};
  if (pass == Pass::Forward && call.in[2].defined) bias = {call.in[2], call.in[2].strides[0], 0};
  const ProductShape shape = {groups, rows, windows.lines.points.count, windows.steps.points.count};
  return Product<T, Flattened<T>, Windows<T>>{shape, left, windows, result, bias, channels_last};
}

template <Pass pass>
void register_pass(const char* name) {
  const auto prepare = [](const Call& call) -> std::shared_ptr<const Prepared> {
    return dispatch_floating(widened(call.out[0].dtype), [&]<class T>() {
      return with_scratch(Schedule(product_of<T>(pass, call)).scratch_bytes);
    });
  };
  const auto run = [](const Call& call) {
    dispatch_floating(widened(call.out[0].dtype),
                      [&]<class T>() { multiply(product_of<T>(pass, call), call.scratch); });
  };
  register_kernel(name, DeviceType::CUDA, {run, prepare, kFloatDTypes});
}

}  // namespace

static const Registration kernels([] {
  register_pass<Pass::Forward>("conv2d");
  register_pass<Pass::InputGrad>("conv2d_input_grad");
  register_pass<Pass::WeightGrad>("conv2d_weight_grad");
});

}  // namespace mg::cuda
