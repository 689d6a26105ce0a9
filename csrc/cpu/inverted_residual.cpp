// A thread takes a band of an image through all three layers, a few lines at a time. The wide image
// exists only as a ring of the lines under those, which stays in its cache.

#include "core/inverted_residual.h"

#include "cpu/elementwise.h"
#include "cpu/epilogue.h"
#include "cpu/panels.h"
#include "cpu/simd/depthwise.h"

namespace mg::cpu {
namespace {

// Output pixels of a step: enough rows for a product.
constexpr int64_t kStepPixels = 98;
// The filter takes this much of each pixel through all lines of a step, and so rereads it from L1.
constexpr int64_t kGroupBytes = 128;

struct Activation {
  Activation(std::string_view op, DType dtype)
      : ceiling(ceiling_of(op)),
        loop(op.empty() || ceiling ? nullptr : find_loop(op, dtype, dtype)) {}

  void finish(Elements x, int64_t count) const {
    const Block all = {x.data, 0, item_size(x.dtype)}, blocks[] = {all, all};
    if (loop) loop(blocks, 1, count);
  }

  float ceiling;
  Loop loop;
};

struct Plan : Prepared {
  Plan(const InvertedResidual& code, const Array& x, int64_t wide, const Array& y)
      : stride(code.stride),
        widening(wide, 1, x.shape[1], x.dtype),
        narrowing(y.shape[1], 1, wide, x.dtype),
        first(code.activations[0], x.dtype),
        second(code.activations[1], x.dtype) {
    const int64_t images = y.shape[0], threads = num_threads();
    const bool is_even = images % threads == 0 || images >= 6 * threads;
    bands = Split::into(y.shape[2], is_even ? 1 : threads);
    groups = Split::at_most(wide, kGroupBytes / item_size(x.dtype), kMostLanes);
    workers = std::min(images * bands.count, threads);
    step = Split::at_most(bands.size, ceil_div(kStepPixels, y.shape[3])).size;
    ring_lines = (step - 1) * stride + 3;
    const int64_t pixels = ring_lines * x.shape[3];
    ring = reserve<float>(worker_size, pixels * wide);
    filtered = reserve<float>(worker_size, step * y.shape[3] * wide);
    copied = reserve<float>(worker_size, pixels * std::max(wide, x.shape[1]));
    sums = reserve<float>(worker_size, pixels * product_loops<float>().panel);
    scratch_bytes = workers * worker_size * sizeof(float);
  }

  int64_t stride;
  Panels widening, narrowing;
  Activation first, second;
  Split bands, groups;
  int64_t step, ring_lines, workers;
  int64_t worker_size = 0, ring, filtered, copied, sums;
};

void run_band(const Plan& p, const Call& call, int64_t image, int64_t band, float* own) {
  const Array &x = call.in[0], &y = call.out[0];
  const int64_t wide = call.in[3].shape[0], height = x.shape[2], width = x.shape[3];
  const auto bias = [&](int i) { return call.in[i].defined ? call.in[i].as<float>() : nullptr; };
  bool is_cold = true;
  const auto multiply = [&](const Panels& w, int input, Elements from, int64_t pixels,
                            int64_t channels, Elements to, float ceiling) {
    if (!w.takes(channels)) {
      w.read_pixels(own + p.copied, from, {}, {pixels, w.channels, channels}, {channels, 1, 1});
      from = own + p.copied;
    }
    for (int64_t panel = 0; panel < w.columns.count; ++panel) {
      w.multiply({.rows = pixels,
                  .a = from.data,
                  .a_stride = 4 * w.channels,
                  .length = w.depth,
                  .addend = bias(input + 1),
                  .ceiling = ceiling,
                  .c = (to + w.columns.begin(panel)).data,
                  .c_stride = w.columns.total * item_size(x.dtype),
                  .is_cached = &w == &p.widening},
                 call.in[input].as<float>(), panel, own + p.sums, is_cold);
    }
  };
  const auto in_ring = [&](int64_t line) {
    return Elements(own + p.ring, x.dtype) + line % p.ring_lines * width * wide;
  };
  const Elements filtered(own + p.filtered, x.dtype);
  int64_t widened = std::max<int64_t>(p.bands.begin(band) * p.stride - 1, 0);
  for (int64_t line = p.bands.begin(band); line < p.bands.end(band); line += p.step) {
    const int64_t lines = std::min(p.step, p.bands.end(band) - line);
    const int64_t needed = std::min((line + lines - 1) * p.stride + 2, height);
    for (int64_t some; widened < needed; widened += some) {
      some = std::min(needed - widened, p.ring_lines - widened % p.ring_lines);
      multiply(p.widening, 1, Elements(x) + (image * height + widened) * width * x.shape[1],
               some * width, x.shape[1], in_ring(widened), p.first.ceiling);
      p.first.finish(in_ring(widened), some * width * wide);
    }
    for (int64_t piece = 0; piece < lines * p.groups.count; ++piece) {
      int64_t group = piece;
      const int64_t i = take_digit(group, lines);
      PixelRow row = {.y = (filtered + i * y.shape[3] * wide).data,
                      .weights = call.in[3].as<float>(),
                      .bias = bias(4),
                      .ceiling = p.second.ceiling,
                      .channels = wide,
                      .inputs = width,
                      .outputs = y.shape[3],
                      .first = p.groups.begin(group),
                      .last = p.groups.end(group)};
      const int64_t top = (line + i) * p.stride - 1;
      for (int64_t j = std::max<int64_t>(top, 0); j < std::min(top + 3, height); ++j)
        row.x[j - top] = in_ring(j).data;
      filter_row(row, x.dtype, p.stride);
    }
    const int64_t pixels = lines * y.shape[3];
    const int64_t first = (image * y.shape[2] + line) * y.shape[3] * y.shape[1];
    p.second.finish(filtered, pixels * wide);
    multiply(p.narrowing, 5, filtered, pixels, wide, Elements(y) + first, 0);
    finish(call, first, pixels * y.shape[1]);
    is_cold = false;
  }
}

void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  parallel_tasks(call.in[0].shape[0] * p.bands.count, p.workers, [&](int64_t image, int worker) {
    const int64_t band = take_digit(image, p.bands.count);
    run_band(p, call, image, band, reinterpret_cast<float*>(call.scratch) + worker * p.worker_size);
  });
}

}  // namespace

static const Registration kernels([] {
  const auto prepare = [](const Call& call) -> std::shared_ptr<const Prepared> {
    return std::make_shared<Plan>(call.attrs.payload_as<InvertedResidual>(), call.in[0],
                                  call.in[3].shape[0], call.out[0]);
  };
  register_kernel("inverted_residual", DeviceType::CPU, {run, prepare});
});

}  // namespace mg::cpu
