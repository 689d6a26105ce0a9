// A depthwise convolution has no sum over channels to make a Product of. Its channels go in the
// lanes instead: tiles are copied to [row][column][channel], which suits any stride and any image.

#include "cpu/simd/depthwise.h"

#include "cpu/blocking.h"
#include "cpu/convolution.h"
#include "cpu/epilogue.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// With fewer channels too many lanes are idle.
constexpr int64_t kFewestChannels = 8;
// Of the input under one output pixel. Filters that are dilated further mostly skip their tiles.
constexpr int64_t kLargestReach = 2048;
// The input of a tile, without its margins: a part of L2.
constexpr int64_t kTileBytes = 192 << 10;
// Channels-last pixels are read this far at a time, so that prefetching pays.
constexpr int64_t kWidestPixelBytes = 1024;

struct Interval {
  int64_t begin, end;
};

// One spatial dimension, cut into tiles. For the input gradient a tile owns the inputs from its own
// first window to the next tile's, and so also takes the `halo` of earlier outputs that reach them.
struct Tiling {
  ConvAxis axis;
  Split tiles;
  int64_t halo, extent;  // the latter of the window

  Tiling(ConvAxis axis, int64_t limit, bool spreads) : axis(axis) {
    tiles = Split::at_most(axis.output, limit);
    halo = spreads && tiles.count > 1 ? (axis.span() - 1) / axis.stride : 0;
    extent = (tiles.size + halo - 1) * axis.stride + axis.span() + spreads * (axis.stride - 1);
  }

  int64_t under(int64_t output) const { return output * axis.stride - axis.padding; }
  Interval outputs(int64_t tile) const {
    return {std::max<int64_t>(tiles.begin(tile) - halo, 0), tiles.end(tile)};
  }
  Interval inputs(int64_t tile, bool owned) const {
    const int64_t begin = under(tiles.begin(tile));
    const int64_t end = owned && tile + 1 < tiles.count ? under(tiles.end(tile))
                                                        : under(outputs(tile).begin) + extent;
    return {std::max<int64_t>(begin, 0), std::min(end, axis.input)};
  }
};

struct Plan : ConvolutionPlan {
  Plan(Tiling rows, Tiling columns) : rows(rows), columns(columns) {}

  Tiling rows, columns;
  Split channels, shares;  // a task is one block of channels, in one share of the tiles
  std::vector<int64_t> offsets;
  int workers;
  // Scratch, in elements: [tap][channel] weights, then the bias or more shares of their gradient,
  // then a window and pixels for each worker.
  int64_t tap_stride, shared_size, window_size, worker_size;
};

template <class T>
void run_tile(const Plan& p, const Call& call, const Convolution& c, int64_t tile, int64_t block,
              Stencil<T> s) {
  const int64_t column = take_digit(tile, p.columns.tiles.count);
  const int64_t row = take_digit(tile, p.rows.tiles.count), image = tile;
  const auto corner = [&](const Array& a, Interval rows, Interval columns) {
    return Elements(a) + (image * a.strides[0] + p.channels.begin(block) * a.strides[1] +
                          rows.begin * a.strides[2] + columns.begin * a.strides[3]);
  };
  const auto move = [&](bool to_scratch, const Array& a, Interval rows, Interval columns,
                        T* scratch, int64_t pitch) {
    exchange(to_scratch, scratch, corner(a, rows, columns),
             {p.channels.length(block), 1, a.strides[1]},
             {rows.end - rows.begin, pitch * s.width, a.strides[2]},
             {columns.end - columns.begin, s.width, a.strides[3]});
  };
  const bool spreads = c.pass == Pass::InputGrad;
  const Interval rows = p.rows.outputs(row), columns = p.columns.outputs(column);
  const Interval in_rows = p.rows.inputs(row, spreads);
  const Interval in_columns = p.columns.inputs(column, spreads);
  T* const inside =
      s.window + s.width * ((in_rows.begin - p.rows.under(rows.begin)) * p.columns.extent +
                            in_columns.begin - p.columns.under(columns.begin));
  s.rows = rows.end - rows.begin, s.columns = columns.end - columns.begin;

  // All that the input will not cover is cleared: idle lanes too, which could hold slow denormals.
  const bool full = p.channels.length(block) == s.width;
  T* cleared = s.window;
  const int64_t filled = (in_columns.end - in_columns.begin) * s.width;
  for (int64_t i = 0; full && !spreads && filled > 0 && i < in_rows.end - in_rows.begin; ++i) {
    T* const next = inside + i * p.columns.extent * s.width;
    std::fill(std::exchange(cleared, next + filled), next, T{});
  }
  std::fill(cleared, s.window + (full ? p.window_size : p.worker_size), T{});

  const bool in_place = full && c.y.strides[1] == 1 && !is_half(c.y.dtype);
  s.pixel_row_step = in_place ? c.y.strides[2] : s.columns * s.width;
  s.pixel_step = in_place ? c.y.strides[3] : s.width;
  if (in_place) s.pixels = corner(c.y, rows, columns).template as<T>();
  if (!spreads) move(true, c.x, in_rows, in_columns, inside, p.columns.extent);
  if (c.pass != Pass::Forward && !in_place) move(true, c.y, rows, columns, s.pixels, s.columns);
  loops_for<T>(depthwise_table())[static_cast<int>(c.pass)](s);
  if (spreads) move(false, c.x, in_rows, in_columns, inside, p.columns.extent);
  if (c.pass == Pass::Forward && !in_place) move(false, c.y, rows, columns, s.pixels, s.columns);
  if (c.pass != Pass::Forward) return;
  finish_box(call, {image, p.channels.begin(block), rows.begin, columns.begin},
             {1, p.channels.length(block), s.rows, s.columns});
}

template <class T, Pass pass>
void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Convolution c(pass, call);
  const int64_t taps = p.offsets.size(), width = p.channels.size, size = taps * p.tap_stride;
  T* const weights = reinterpret_cast<T*>(call.scratch);
  const auto move_weights = [&](bool to_scratch) {
    exchange(to_scratch, weights, c.w, {c.w.shape[0], 1, c.w.strides[0]},
             {c.w.shape[2], c.w.shape[3] * p.tap_stride, c.w.strides[2]},
             {c.w.shape[3], p.tap_stride, c.w.strides[3]});
  };
  std::fill_n(weights, p.shared_size, T{});
  if (pass != Pass::WeightGrad) move_weights(true);
  if (call.in.size() > 2 && call.in[2].defined) {
    exchange(true, weights + size, call.in[2], {c.w.shape[0], 1, call.in[2].strides[0]}, {}, {});
  }
  parallel_tasks(p.shares.count * p.channels.count, p.workers, [&](int64_t share, int worker) {
    const int64_t block = take_digit(share, p.channels.count);
    T* const window = weights + p.shared_size + worker * p.worker_size;
    const Stencil<T> stencil = {
        .window = window,
        .pixels = window + p.window_size,
        .weights = weights + (pass == Pass::WeightGrad) * share * size + block * width,
        .bias = weights + size + block * width,
        .offsets = p.offsets.data(),
        .taps = taps,
        .tap_stride = p.tap_stride,
        .width = width,
        .row_step = p.rows.axis.stride * p.columns.extent * width,
        .column_step = p.columns.axis.stride * width};
    for (int64_t tile = p.shares.begin(share); tile < p.shares.end(share); ++tile) {
      run_tile(p, call, c, tile, block, stencil);
    }
  });
  if (pass != Pass::WeightGrad) return;
  copy_block(
      BlockCopy<T>{weights, weights + size, {}, {p.shares.count - 1, 0, size}, {size, 1, 1}, true});
  move_weights(false);
}

template <class T>
std::shared_ptr<const Prepared> make_plan(const Convolution& c) {
  const ConvAxis height = c.axis(0), width = c.axis(1);
  // Small images, too, are taken with more channels than a cache line holds.
  const int64_t widest =
      c.x.strides[1] == 1 ? kWidestPixelBytes : (16 << 10) / (height.input * width.input);
  const Split channels = Split::at_most(
      c.groups(), std::max<int64_t>(widest, kAlignment) / sizeof(T), kAlignment / sizeof(T));
  const int64_t pixels = kTileBytes / sizeof(T) / channels.size / (height.stride * width.stride);
  // Tiles are a few times as large as the filter, or else their margins would dominate.
  const auto least = [](ConvAxis a) { return std::min(a.output, 3 * a.span() / a.stride + 1); };
  // An input gradient that keeps the size is a forward pass with mirrored filters.
  const bool mirrored = c.pass == Pass::InputGrad && c.keeps_size();
  const bool spreads = c.pass == Pass::InputGrad && !mirrored;
  const Tiling columns(width, std::max(pixels / least(height), least(width)), spreads);
  const Tiling rows(height, std::max(pixels / columns.tiles.size, least(height)), spreads);

  auto p = std::make_shared<Plan>(rows, columns);
  p->run = spreads                      ? run<T, Pass::InputGrad>
           : c.pass == Pass::WeightGrad ? run<T, Pass::WeightGrad>
                                        : run<T, Pass::Forward>;
  p->channels = channels;
  for (int64_t i = 0; i < height.kernel; ++i) {
    for (int64_t j = 0; j < width.kernel; ++j) {
      p->offsets.push_back((i * height.dilation * columns.extent + j * width.dilation) *
                           channels.size);
    }
  }
  if (mirrored) std::reverse(p->offsets.begin(), p->offsets.end());
  // The copies cost about as much as 16 taps.
  const int64_t taps = p->offsets.size(), worthwhile = c.y.numel() / (kTaskWork / (taps + 16) + 1);
  p->shares = Split::into(c.x.shape[0] * rows.tiles.count * columns.tiles.count,
                          ceil_div(std::min<int64_t>(worthwhile, 64), channels.count));
  p->workers = std::clamp<int64_t>(worthwhile, 1, num_threads());
  p->tap_stride = channels.count * channels.size;
  p->shared_size = (taps * (c.pass == Pass::WeightGrad ? p->shares.count : 1) + 1) * p->tap_stride;
  p->window_size = rows.extent * columns.extent * channels.size;
  p->worker_size = p->window_size + (rows.tiles.size + rows.halo) *
                                        (columns.tiles.size + columns.halo) * channels.size;
  p->scratch_bytes = (p->shared_size + p->workers * p->worker_size) * sizeof(T);
  return p;
}

// Channels-last images under 3 x 3 filters need no window. Scratch has the weights, then the bias.
void run_by_rows(const Call& given) {
  Call call = given;
  const Convolution c(Pass::Forward, call);
  const int64_t channels = c.groups(), stride = c.axis(0).stride, size = c.y.shape[3] * channels;
  float* const spare = reinterpret_cast<float*>(call.scratch);
  const bool is_ready = !is_half(c.w.dtype) && c.w.strides[0] == 1 && c.w.strides[3] == channels &&
                        c.w.strides[2] == 3 * channels;
  if (!is_ready) {
    exchange(true, spare, c.w, {channels, 1, c.w.strides[0]}, {3, 3 * channels, c.w.strides[2]},
             {3, channels, c.w.strides[3]});
  }
  const PixelRow each = {.weights = is_ready ? c.w.as<float>() : spare,
                         .bias = dense_bias(call.in[2], spare + 9 * channels),
                         .ceiling = take_ceiling(call),
                         .channels = channels,
                         .inputs = c.x.shape[3],
                         .outputs = c.y.shape[3]};
  // On a small image, the layer before has had its threads share the channels.
  const int64_t lines = c.y.shape[0] * c.y.shape[2];
  const bool by_channels = lines * each.outputs < channels / 4;
  const Split parts = Split::at_most(lines, by_channels ? lines : ceil_div(8192, size));
  const Split groups = Split::at_most(channels, by_channels ? 64 : channels, kMostLanes);
  parallel_tasks(
      parts.count * groups.count, lines * size > 8192 ? num_threads() : 1, [&](int64_t part, int) {
        const int64_t group = take_digit(part, groups.count);
        for (int64_t line = parts.begin(part); line < parts.end(part); ++line) {
          int64_t image = line;
          const int64_t top = take_digit(image, c.y.shape[2]) * stride - 1;
          PixelRow row = each;
          row.y = (Elements(c.y) + line * size).data;
          row.first = groups.begin(group), row.last = groups.end(group);
          for (int64_t i = std::max<int64_t>(top, 0); i < std::min(top + 3, c.x.shape[2]); ++i)
            row.x[i - top] =
                (Elements(c.x) + (image * c.x.shape[2] + i) * row.inputs * channels).data;
          filter_row(row, c.x.dtype, stride);
          finish(call, line * size + row.first, row.last - row.first, row.outputs, channels);
        }
      });
}

}  // namespace

void filter_row(const PixelRow& row, DType dtype, int64_t stride) {
  const int kind = dtype == DType::BFloat16 ? 2 + has_pair_products() : is_half(dtype);
  depthwise_table().rows[kind][stride - 1](row);
}

std::shared_ptr<const Prepared> plan_depthwise(const Convolution& c) {
  const auto reach = [&](int d) { return 1.0 * c.axis(d).span() + c.axis(d).stride - 1; };
  if (c.groups() < kFewestChannels || !c.is_depthwise() || reach(0) * reach(1) > kLargestReach) {
    return nullptr;
  }
  if (c.pass == Pass::Forward && c.is_usual_3x3() && has_pixel_rows(c.x) && has_pixel_rows(c.y)) {
    auto plan = std::make_shared<ConvolutionPlan>();
    plan->run = run_by_rows;
    plan->scratch_bytes = 10 * c.groups() * sizeof(float);
    return plan;
  }
  return (c.is_double() ? make_plan<double> : make_plan<float>)(c);
}

}  // namespace mg::cpu
