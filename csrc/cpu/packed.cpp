// Products and convolutions whose weights were packed beforehand. Both are one matrix product, with
// a row for each output pixel, a column for each filter, and a depth of [tap][channel]. Images are
// dense and channels-last. The weights are in panels, as [slice of the
// depth][panel][depth][column], which each thread reads in order and fetches ahead.

#include "cpu/packed.h"

#include <cmath>
#include <cstring>

#include "cpu/convolution.h"
#include "cpu/epilogue.h"

namespace mg::cpu {
namespace {

// The most that a block of rows may take of A and of C, which share L2 with a slice of the weights.
constexpr int64_t kBlockBytes = 256 << 10;
// Each row of a block uses all of its weights, so a block is tall even if its rows are long.
constexpr int64_t kFewestRows = 96;

// Depths count elements of the Product, which may be pairs.
struct Panels {
  Panels(int64_t filters, int64_t length, DType dtype)
      : pairs(dtype == DType::BFloat16 && has_pair_products()),
        depth(pairs ? ceil_div(length, 2) : length),
        slices(Split::at_most(depth, 384)),
        columns(Split::at_most(filters, loops.panel, loops.lanes)) {}

  int64_t size() const { return depth * columns.count * columns.size; }
  int64_t offset(int64_t slice, int64_t panel) const {
    return (slices.begin(slice) * columns.count + panel * slices.length(slice)) * columns.size;
  }

  bool pairs;
  const ProductLoops<float>& loops = product_loops<float>(pairs);
  int64_t depth;
  Split slices, columns;
};

void pack_weights(const Call& call) {
  const Array& w = call.in[0];
  if (call.attrs[kPacking.winograd]) return pack_for_winograd(call);
  const int64_t channels = w.shape[1], length = channels * w.shape[2] * w.shape[3];
  const DType dtype = call.attrs[kPacking.dtype];
  const Panels p(w.shape[0], length, dtype);
  const int64_t pitch = round_up(length, 2), size = p.columns.size * pitch;
  parallel_tasks(
      p.columns.count, call.prepared->scratch_bytes / (8 * size), [&](int64_t panel, int worker) {
        float* const rows = reinterpret_cast<float*>(call.scratch) + 2 * size * worker;
        std::fill_n(rows, size, 0.0f);
        for (int64_t i = 0; i < p.columns.length(panel); ++i) {
          read_block(rows + i * pitch, Elements(w) + (p.columns.begin(panel) + i) * w.strides[0],
                     {w.shape[2], w.shape[3] * channels, w.strides[2]},
                     {w.shape[3], channels, w.strides[3]}, {channels, 1, w.strides[1]});
        }
        Elements from = rows;
        if (is_half(dtype)) write_block(from = {rows + size, dtype}, rows, {}, {}, {size, 1, 1});
        from.partner = p.pairs;
        for (int64_t slice = 0; slice < p.slices.count; ++slice) {
          read_block(call.out[0].as<float>() + p.offset(slice, panel),
                     from + (p.slices.begin(slice) << p.pairs), {},
                     {p.slices.length(slice), p.columns.size, 1 + p.pairs},
                     {p.columns.size, 1, pitch});
        }
      });
}

std::shared_ptr<const Prepared> prepare_packing(const Call& call) {
  const Array& w = call.in[0];
  const int64_t length = w.numel() / w.shape[0];
  const Panels p(w.shape[0], length, call.attrs[kPacking.dtype]);
  auto plan = std::make_shared<Prepared>();
  const int64_t workers = w.numel() < kTaskWork / 4 ? 1 : num_threads();
  plan->scratch_bytes =
      !call.attrs[kPacking.winograd] * workers * 8 * p.columns.size * round_up(length, 2);
  return plan;
}

// A task is a block of rows, for some of the panels.
struct Plan : ConvolutionPlan {
  Plan(ConvAxis height, ConvAxis width, int64_t channels, const Array& out, int64_t filters)
      : height(height),
        width(width),
        channels(channels),
        panels(filters, channels * height.kernel * width.kernel, out.dtype) {}

  ConvAxis height, width;
  int64_t channels;
  Panels panels;
  bool is_pointwise;
  Split blocks, groups;  // of rows, and of panels
  Split tasks;
  int workers;
  int64_t pitch;  // of gathered rows
  int64_t shared_size = 0, worker_size = 0, a, c;
};

// Copies the windows under some output pixels to rows, whose elements keep their 16 bits in pairs.
void gather(const Plan& p, const Array& x, int64_t first, int64_t count, float* rows) {
  const ConvAxis &h = p.height, &w = p.width;
  const int64_t item = p.panels.pairs ? 2 : 4, pixel = p.channels * item;
  const auto copy = [&](char* to, int64_t from, int64_t pixels) {
    const Elements source = Elements(x) + from * p.channels;
    if (item_size(x.dtype) == item) return void(std::memcpy(to, source.data, pixels * pixel));
    read_block(reinterpret_cast<float*>(to), source, {}, {}, {pixels * p.channels, 1, 1});
  };
  int64_t image = first, column = take_digit(image, w.output), row = take_digit(image, h.output);
  for (; count > 0; --count, rows += p.pitch) {
    const int64_t top = row * h.stride - h.padding, left = column * w.stride - w.padding;
    if (top < 0 || left < 0 || top + h.span() > h.input || left + w.span() > w.input)
      std::fill_n(rows, p.panels.depth, 0.0f);
    rows[p.panels.depth - 1] = 0;  // an odd depth leaves half a pair
    const int64_t begin = left < 0 ? ceil_div(-left, w.dilation) : 0;
    const int64_t end =
        left + w.span() <= w.input ? w.kernel : ceil_div(w.input - left, w.dilation);
    const int64_t run = w.dilation == 1 ? end - begin : 1;
    for (int64_t i = 0, y = top; i < h.kernel; ++i, y += h.dilation) {
      for (int64_t j = begin; y >= 0 && y < h.input && j < end; j += run) {
        copy(reinterpret_cast<char*>(rows) + (i * w.kernel + j) * pixel,
             (image * h.input + y) * w.input + left + j * w.dilation, run);
      }
    }
    if (++column == w.output && (column = 0, ++row == h.output)) row = 0, ++image;
  }
}

void multiply_block(const Plan& p, const Call& call, const float* bias, int64_t block,
                    int64_t group, float* own) {
  const Panels& w = p.panels;
  const Array &x = call.in[0], &out = call.out[0];
  const int64_t row = p.blocks.begin(block), rows = p.blocks.length(block);
  const int64_t first = p.groups.begin(group), last = p.groups.end(group) - 1;
  const int64_t filters = w.columns.total, column = w.columns.begin(first);
  const int64_t columns = w.columns.end(last) - column;

  const Elements source = Elements(x) + row * p.channels;
  const bool in_place =
      p.is_pointwise && (w.pairs ? p.channels % 2 == 0 && source.starts_word() : !is_half(x.dtype));
  if (!in_place) gather(p, x, row, rows, own + p.a);
  const bool rounds = is_half(out.dtype);
  float* const c = rounds ? own + p.c : out.as<float>() + row * filters + column;
  const int64_t c_stride = rounds ? p.groups.size * w.columns.size : filters;
  float* const packed = call.in[1].as<float>();

  for (int64_t slice = 0; slice < w.slices.count; ++slice) {
    for (int64_t panel = first; panel <= last; ++panel) {
      const int64_t at = w.columns.begin(panel), next = panel < last ? slice : slice + 1;
      Wanted wanted;
      // Earlier blocks have fetched the weights, if those fit into the cache.
      if (next < w.slices.count && rows >= kOuterRows &&
          (block == 0 || w.depth * columns * 4 > kBlockBytes)) {
        want(wanted, packed + w.offset(next, panel < last ? panel + 1 : first),
             w.slices.length(next) * w.columns.size);
      }
      w.loops.outer({.rows = rows,
                     .columns = w.columns.length(panel),
                     .depth = w.slices.length(slice),
                     .a = (in_place ? source.as<float>() : own + p.a) + w.slices.begin(slice),
                     .a_stride = in_place ? w.depth : p.pitch,
                     .b = packed + w.offset(slice, panel),
                     .b_stride = w.columns.size,
                     .c = c + (at - column),
                     .c_stride = c_stride,
                     .accumulate = slice > 0,
                     .column_bias = bias ? bias + at : nullptr,
                     .wanted = &wanted});
    }
  }
  if (rounds) {
    write_block(Elements(out) + (row * filters + column), c, {}, {rows, filters, c_stride},
                {columns, 1, 1});
  }
  finish(call, row * filters + column, columns, rows, filters);
}

void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  float* const shared = reinterpret_cast<float*>(call.scratch);
  const float* const bias = dense_bias(call.in[2], shared);
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    for (int64_t piece = p.tasks.begin(task); piece < p.tasks.end(task); ++piece) {
      int64_t block = piece;
      const int64_t group = take_digit(block, p.groups.count);
      multiply_block(p, call, bias, block, group, shared + p.shared_size + worker * p.worker_size);
    }
  });
}

std::shared_ptr<const Prepared> finished(Plan p, const Array& out) {
  const Panels& w = p.panels;
  const auto is_one = [](ConvAxis a) { return a.kernel == 1 && a.stride == 1 && a.padding == 0; };
  p.run = run, p.is_pointwise = is_one(p.height) && is_one(p.width);
  const int64_t filters = w.columns.total, rows = out.numel() / filters;
  p.workers = std::clamp<double>((rows + 4.0) * w.size() / kTaskWork, 1, num_threads());
  // Threads share out whichever is larger, so that each reads only its part of that. Columns go in
  // groups whose sums stay in L2.
  const bool by_rows = rows >= filters || w.columns.count < p.workers;
  const int64_t across = ceil_div(filters * std::min(rows, kFewestRows) * 4, kBlockBytes);
  p.groups = Split::into(w.columns.count, by_rows ? across : round_up(across, p.workers));
  const int64_t fitting = kBlockBytes / 4 / (w.slices.size + p.groups.size * w.columns.size);
  const int64_t down = ceil_div(rows, std::max(by_rows ? fitting / 4 : 4 * fitting, kFewestRows));
  p.blocks = Split::into(rows, by_rows ? round_up(down, p.workers) : down, kOuterRows);
  p.tasks = Split::into(p.blocks.count * p.groups.count, 8 * p.workers);

  p.pitch = round_up(w.depth, kMostLanes) | kMostLanes;
  reserve<float>(p.shared_size, filters);
  const bool gathers = !p.is_pointwise || is_half(out.dtype);
  p.a = reserve<float>(p.worker_size, gathers * p.blocks.size * p.pitch);
  p.c = reserve<float>(p.worker_size,
                       is_half(out.dtype) * p.blocks.size * p.groups.size * w.columns.size);
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(float);
  return std::make_shared<Plan>(p);
}

std::shared_ptr<const Prepared> prepare_product(const Call& call) {
  const Array& out = call.out[0];
  const int64_t rows = out.numel() / out.shape.back();
  return finished({{rows, rows, 1, 1, 0, 1},
                   {1, 1, 1, 1, 0, 1},
                   call.in[0].shape.back(),
                   out,
                   out.shape.back()},
                  out);
}

std::shared_ptr<const Prepared> prepare_convolution(const Call& call) {
  if (call.in[3].defined) return plan_packed_winograd(call);
  const Array in[] = {call.in[0], {.shape = as_ints(call.attrs[kWithShape<Conv2d>.shape])}};
  const Convolution c(Pass::Forward, {in, call.out, call.attrs});
  return finished({c.axis(0), c.axis(1), c.x.shape[1], c.y, c.y.shape[1]}, c.y);
}

// ---- Batch normalization as a part of the layer before it ----

double at(const Array& values, int64_t i, double otherwise) {
  float value = otherwise;
  if (values.defined) read_block(&value, Elements(values) + i * values.strides[0], {}, {}, {});
  return value;
}

double gain_of(const Call& call, int64_t filter) {
  return at(call.in[1], filter, 1) /
         std::sqrt(at(call.in.back(), filter, 1) + call.attrs[kBatchNorm.eps]);
}

void fold_weights(const Call& call) {
  const Array& w = call.in[0];
  const int64_t size = w.numel() / w.shape[0];
  parallel_for(w.shape[0], ceil_div(kTaskWork / 8, size), [&](int64_t begin, int64_t end) {
    for (int64_t filter = begin; filter < end; ++filter) {
      float* const to = call.out[0].as<float>() + filter * size;
      read_block(to, Elements(w) + filter * w.strides[0],
                 {w.shape[1], w.shape[2] * w.shape[3], w.strides[1]},
                 {w.shape[2], w.shape[3], w.strides[2]}, {w.shape[3], 1, w.strides[3]});
      const double gain = gain_of(call, filter);
      for (int64_t i = 0; i < size; ++i) to[i] *= gain;
    }
  });
}

void fold_bias(const Call& call) {
  for (int64_t i = 0; i < call.out[0].numel(); ++i) {
    const double centred = at(call.in[0], i, 0) - at(call.in[3], i, 0);
    call.out[0].as<float>()[i] = centred * gain_of(call, i) + at(call.in[2], i, 0);
  }
}

}  // namespace

Packing packing_for(const Op& op, const Call& call) {
  const Array& w = call.in[1];
  if (op.name == "conv2d") {
    if (const int64_t size = winograd_size({Pass::Forward, call})) return {size, true};
  }
  const int64_t filters = op.name == "conv2d" ? w.shape[0] : call.out[0].shape.back();
  return {Panels(filters, w.numel() / filters, w.dtype).size(), false};
}

static const Registration kernels([] {
  constexpr auto run = [](const Call& call) { call.prepared_as<ConvolutionPlan>().run(call); };
  register_kernel("fold_weights", DeviceType::CPU, {fold_weights});
  register_kernel("fold_bias", DeviceType::CPU, {fold_bias});
  register_kernel("pack_weights", DeviceType::CPU, {pack_weights, prepare_packing});
  register_kernel("packed_matmul", DeviceType::CPU, {run, prepare_product});
  register_kernel("packed_conv2d", DeviceType::CPU, {run, prepare_convolution});
});

}  // namespace mg::cpu
