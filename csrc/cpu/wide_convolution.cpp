// Layers with many channels put those in the lanes. With a row per pixel, X the input under one
// tap, W that tap's weights and G the output's gradient, the passes are
//   forward  Y += X W'        input gradient  dX += G W        weight gradient  dW += G' X
// Tables place the rows of X, so only the forward pass has to gather them.

#include "cpu/convolution.h"
#include "cpu/epilogue.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Channels on each side: they fill two vectors or more, and a strip of them stays in L1.
constexpr int64_t kFewestChannels = 32, kMostChannels = 1024, kChannelMultiple = 16;
// NCHW repays its transposes only with more, and on images that make short runs for Patches.
constexpr int64_t kFewestPlanarChannels = 256, kLargestPlanarImage = 256;
// Of one product. Its B stays in L2.
constexpr int64_t kPixels = 240, kFilters = 32, kWeightBytes = 256 << 10;

struct Plan : ConvolutionPlan {
  ConvAxis height, width;
  int64_t channels, filters, taps;
  Split spans, parts;  // a piece of work is a span of output pixels, for a part of the channels
  int workers;
  // Scratch, in elements: the shared part, then a row of padding and a copy of A for each worker.
  int64_t shared_size = 0, weights, bias, x, y, worker_size = 0, a;

  // Where the rows of X start for some output pixels. Those outside the image are at `padding`.
  void locate(int64_t tap, int64_t first, int64_t count, int64_t padding,
              int64_t* __restrict offsets) const {
    int64_t column = take_digit(first, width.output), row = take_digit(first, height.output);
    const int64_t left = take_digit(tap, width.kernel) * width.dilation - width.padding;
    for (int64_t image = first; count > 0; column = 0) {
      const int64_t h = row * height.stride + tap * height.dilation - height.padding;
      const uint64_t limit = h >= 0 && h < height.input ? width.input : 0;
      const int64_t n = std::min(count, width.output - column), step = width.stride * channels;
      int64_t w = left + column * width.stride;
      int64_t offset = ((image * height.input + h) * width.input + w) * channels;
      for (int64_t i = 0; i < n; ++i, w += width.stride, offset += step)
        *offsets++ = static_cast<uint64_t>(w) < limit ? offset : padding;
      count -= n;
      if (++row == height.output) row = 0, ++image;
    }
  }
};

bool is_in_place(const Array& a) { return has_pixel_rows(a) && !is_half(a.dtype); }

// Copies an operand to `rows` of pixels or back, unless they are the operand itself.
template <class T>
void transfer(const Plan& p, const Array& a, T* rows, bool in) {
  const int64_t width = a.shape[3], count = a.shape[1], size = a.shape[2] * width * count;
  parallel_tasks(rows == a.data ? 0 : a.shape[0], p.workers, [&](int64_t image, int) {
    exchange(in, rows + image * size, Elements(a) + image * a.strides[0], {count, 1, a.strides[1]},
             {a.shape[2], width * count, a.strides[2]}, {width, count, a.strides[3]});
  });
}

// As [panel][tap][depth][column], where the columns are dimension `d` of the weights.
template <class T>
void pack_weights(const Plan& p, const Array& w, int d, T* packed) {
  const int64_t panel = product_loops<T>().panel, depth = w.shape[1 - d], size = depth * panel;
  parallel_for(w.shape[d], panel, [&](int64_t begin, int64_t end) {
    read_block(packed + begin * p.taps * depth, Elements(w) + begin * w.strides[d],
               {p.taps, size, w.strides[3]}, {depth, panel, w.strides[1 - d]},
               {end - begin, 1, w.strides[d]});
  });
}

template <class T, Pass pass>
void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Convolution c(pass, call);
  T *const shared = reinterpret_cast<T*>(call.scratch), *const weights = shared + p.weights;
  T* const x = is_in_place(c.x) ? c.x.as<T>() : shared + p.x;
  T* const y = is_in_place(c.y) ? c.y.as<T>() : shared + p.y;
  const ProductLoops<T>& loops = product_loops<T>();
  constexpr bool forward = pass == Pass::Forward;
  const int64_t depth = forward ? p.channels : p.filters, filter_size = p.taps * p.channels;
  const T* bias = forward ? dense_bias(call.in[2], shared + p.bias) : nullptr;
  if (pass != Pass::InputGrad) transfer(p, c.x, x, true);
  if (pass != Pass::Forward) transfer(p, c.y, y, true);
  if (pass != Pass::WeightGrad) pack_weights(p, c.w, pass == Pass::InputGrad, weights);

  parallel_tasks(p.spans.count * p.parts.count, p.workers, [&](int64_t span, int worker) {
    const int64_t part = take_digit(span, p.parts.count);
    const int64_t first = p.parts.begin(part), count = p.parts.length(part);
    T *const padding = shared + p.shared_size + worker * p.worker_size, *const a = padding + p.a;
    std::fill_n(padding, p.channels, T{});
    const int64_t begin = p.spans.begin(span), end = p.spans.end(span);
    if (pass == Pass::InputGrad) {
      const int64_t from = p.height.output * p.width.output, to = p.height.input * p.width.input;
      for (int64_t i = begin / from * to; i < end / from * to; ++i)
        std::fill_n(x + i * p.channels + first, count, T{});
    }
    const Split blocks = Split::at_most(end - begin, kPixels, kOuterRows);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const int64_t pixel = begin + blocks.begin(block), pixels = blocks.length(block);
      T* const rows = y + pixel * p.filters;
      if (pass == Pass::WeightGrad)
        copy_block(BlockCopy<T>{a, rows + first, {}, {count, kPixels, 1}, {pixels, 1, p.filters}});
      for (int64_t tap = 0, offsets[kPixels]; tap < p.taps; ++tap) {
        p.locate(tap, pixel, pixels, padding - x, offsets);
        // Rows that are neighbours in the input take one copy.
        for (int64_t i = 0, next = 1; forward && i < pixels; i = next++) {
          while (next < pixels && offsets[next] == offsets[next - 1] + depth) ++next;
          std::copy_n(x + offsets[i], (next - i) * depth, a + i * depth);
        }
        if (pass == Pass::WeightGrad) {
          loops.outer({.rows = count,
                       .columns = p.channels,
                       .depth = pixels,
                       .a = a,
                       .a_stride = kPixels,
                       .b = x,
                       .b_offsets = offsets,
                       .c = weights + (span * p.filters + first) * filter_size + tap * p.channels,
                       .c_stride = filter_size,
                       .accumulate = block > 0});
        } else {
          loops.outer({.rows = pixels,
                       .columns = count,
                       .depth = depth,
                       .a = forward ? a : rows,
                       .a_stride = depth,
                       .b = weights + (first * p.taps + tap * loops.panel) * depth,
                       .b_stride = loops.panel,
                       .b_panel_stride = p.taps * depth * loops.panel,
                       .c = (forward ? rows : x) + first,
                       .c_stride = p.filters,
                       .c_offsets = forward ? nullptr : offsets,
                       .accumulate = !forward || tap > 0,
                       .column_bias = bias ? bias + first : nullptr});
        }
      }
      if (forward && y == c.y.data)
        finish(call, pixel * p.filters + first, count, pixels, p.filters);
    }
  });

  if (forward) return transfer(p, c.y, y, false);
  if (pass == Pass::InputGrad) return transfer(p, c.x, x, false);
  // Each span has summed into a [filter][tap][channel] of its own.
  parallel_tasks(p.filters, p.workers, [&](int64_t filter, int) {
    T* const sums = weights + filter * filter_size;
    const CopyAxis others = {p.spans.count - 1, 0, p.filters * filter_size};
    copy_block(BlockCopy<T>{sums, sums + others.from, {}, others, {filter_size, 1, 1}, true});
    write_block(Elements(c.w) + filter * filter_size, sums, {}, {p.channels, p.taps, 1},
                {p.taps, 1, p.channels});
  });
}

template <class T>
std::shared_ptr<const Prepared> make_plan(const Convolution& c) {
  auto plan = std::make_shared<Plan>();
  Plan& p = *plan;
  p.height = c.axis(0), p.width = c.axis(1);
  p.channels = c.x.shape[1], p.filters = c.y.shape[1], p.taps = p.height.kernel * p.width.kernel;
  const int64_t image = p.height.output * p.width.output, pixels = c.y.shape[0] * image;
  const int64_t panel = product_loops<T>().panel;
  int64_t weights = p.taps * round_up(p.channels, panel) * round_up(p.filters, panel);
  const auto columns = [&](int64_t total, int64_t depth, int64_t pieces) {
    const int64_t to_fit = ceil_div(total * depth * sizeof(T), kWeightBytes);
    return Split::into(total, std::max(to_fit, ceil_div(pieces, p.spans.count)), panel);
  };
  if (c.pass == Pass::Forward) {
    p.run = run<T, Pass::Forward>;
    p.spans = Split::into(pixels, round_up(ceil_div(pixels, kPixels), 4), kOuterRows);
    // Each part gathers the input again.
    p.parts = columns(p.filters, p.channels, kEnoughPieces / 2);
  } else if (c.pass == Pass::InputGrad) {
    p.run = run<T, Pass::InputGrad>;
    p.spans = Split::at_most(pixels, kPixels, image);  // windows overlap, so images stay whole
    p.parts = columns(p.channels, p.filters, kEnoughPieces);
    if (p.spans.count * p.parts.count < kEnoughPieces / 2) return nullptr;
  } else {
    p.run = run<T, Pass::WeightGrad>;
    p.parts = Split::at_most(p.filters, kFilters);
    p.spans = Split::into(pixels, ceil_div(kEnoughPieces, p.parts.count));
    weights = p.spans.count * c.w.numel();
  }
  p.workers = std::min<int64_t>(p.spans.count * p.parts.count, num_threads());
  p.weights = reserve<T>(p.shared_size, weights);
  p.bias = reserve<T>(p.shared_size, p.filters);
  p.x = reserve<T>(p.shared_size, !is_in_place(c.x) * c.x.numel());
  p.y = reserve<T>(p.shared_size, !is_in_place(c.y) * c.y.numel());
  reserve<T>(p.worker_size, p.channels);
  p.a = reserve<T>(p.worker_size, kPixels * p.channels);
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(T);
  return plan;
}

}  // namespace

std::shared_ptr<const Prepared> plan_wide(const Convolution& c) {
  const int64_t image = c.y.shape[2] * c.y.shape[3];
  const auto [fewer, more] = std::minmax(c.w.shape[0], c.w.shape[1]);
  const bool pays =
      has_pixel_rows(c.x) || (fewer >= kFewestPlanarChannels && image <= kLargestPlanarImage &&
                              c.w.shape[2] * c.w.shape[3] > 1);
  if (!pays || fewer < kFewestChannels || more > kMostChannels ||
      (fewer | more) % kChannelMultiple || c.groups() > 1 || c.y.shape[0] * image < 4 * kPixels ||
      c.w.strides[2] != c.w.shape[3] * c.w.strides[3]) {
    return nullptr;
  }
  return (c.is_double() ? make_plan<double> : make_plan<float>)(c);
}

}  // namespace mg::cpu
