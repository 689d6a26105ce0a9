// Products and convolutions whose weights were packed beforehand. Both are one matrix product, with
// a row for each output pixel and a column for each filter. A row is read where it lies in a
// channels-last image, or else in a padded copy of the band under a block of pixels.

#include "cpu/packed.h"

#include "cpu/epilogue.h"
#include "cpu/panels.h"

namespace mg::cpu {
namespace {

// Rows that repay bringing the weights from memory.
constexpr int64_t kBlockRows = 128;
// Of a row of a task, whose results stay in L2 for its epilogue.
constexpr int64_t kGroupBytes = 2 << 10;
// Smaller weights stay in L2 from one block to the next.
constexpr int64_t kCachedWeights = 64 << 10;

struct Image {
  int64_t image, channel, row, column;  // strides
};

// A block is some whole lines of output, or a part of one. A task is a block, for some panels.
struct Plan : ConvolutionPlan {
  Plan(int64_t images, ConvAxis height, ConvAxis width, int64_t channels, Image x, Panels panels,
       bool is_planar);

  ConvAxis height, width;
  int64_t channels;
  Image x;
  Panels panels;
  bool is_planar;  // the output
  bool in_place;
  Image source;  // in bytes: the input, or the band
  std::vector<int64_t> run_offsets;
  int64_t run_length;
  Split lines, columns, groups, tasks;
  int workers;
  int64_t shared_size = 0, worker_size = 0, band, offsets, sums;
};

// Gives the rows of a block, and copies the band unless that holds them already.
PanelProduct rows_of(const Plan& p, Elements x, int64_t line_part, int64_t column_part, float* own,
                     bool is_held) {
  const ConvAxis &h = p.height, &w = p.width;
  const Image& s = p.source;
  const int64_t lines = p.lines.length(line_part), count = p.columns.length(column_part);
  const int64_t left = p.columns.begin(column_part) * w.stride - w.padding;
  const int64_t runs = p.run_offsets.size();
  int64_t* const offsets = reinterpret_cast<int64_t*>(own + p.offsets);
  const PanelProduct rows = {
      .rows = lines * count,
      .a = p.in_place ? x.data + left * s.column : reinterpret_cast<char*>(own + p.band),
      .a_stride = w.stride * s.column,
      .a_offsets = p.lines.total > 1 ? offsets : nullptr,
      .length = p.run_length,
      .runs = runs,
      .run_offsets = p.run_offsets.data()};
  float* band = own + p.band;
  const bool is_ready = is_held || (p.in_place && !rows.a_offsets);
  for (int64_t done = 0, tall; !is_ready && done < lines; done += tall) {
    int64_t image = p.lines.begin(line_part) + done;
    const int64_t row = take_digit(image, h.output), top = row * h.stride - h.padding;
    tall = std::min(lines - done, h.output - row);
    const int64_t corner = p.in_place ? image * s.image + top * s.row : 4 * (band - own - p.band);
    for (int64_t i = 0; rows.a_offsets && i < tall; ++i) {
      for (int64_t j = 0; j < count; ++j)
        offsets[(done + i) * count + j] = corner + i * h.stride * s.row + j * rows.a_stride;
    }
    if (p.in_place) continue;
    const int64_t pitch = s.row / 4, pixel = p.panels.channels, extent = h.under(tall);
    const int64_t y = std::max<int64_t>(top, 0), high = std::min(top + extent, h.input) - y;
    const int64_t c = std::max<int64_t>(left, 0),
                  wide = std::min(left + w.under(count), w.input) - c;
    float *cleared = band, *const inside = band + (y - top) * pitch + (c - left) * pixel;
    for (int64_t i = 0; wide > 0 && i < high; ++i)
      std::fill(std::exchange(cleared, inside + i * pitch + wide * pixel), inside + i * pitch,
                0.0f);
    std::fill(cleared, band += extent * pitch, 0.0f);
    p.panels.read_pixels(inside, x + (image * p.x.image + y * p.x.row + c * p.x.column),
                         {high, pitch, p.x.row}, {wide, pixel, p.x.column},
                         {p.channels, 1, p.x.channel});
  }
  return rows;
}

// From sums of [pixel][filter of the panel].
void write_planes(const Plan& p, const Call& call, int64_t first, int64_t count, int64_t panel,
                  const float* sums) {
  const Split& filters = p.panels.columns;
  const int64_t plane = p.height.output * p.width.output;
  for (int64_t done = 0, some; done < count; done += some) {
    int64_t image = first + done;
    const int64_t pixel = take_digit(image, plane);
    const int64_t at = (image * filters.total + filters.begin(panel)) * plane + pixel;
    some = std::min(count - done, plane - pixel);
    write_block(Elements(call.out[0]) + at, sums + done * filters.size, {},
                {filters.length(panel), plane, 1}, {some, 1, filters.size});
    finish(call, at, some, filters.length(panel), plane);
  }
}

void run(const Call& given) {
  const Plan& p = given.prepared_as<Plan>();
  const Split& filters = p.panels.columns;
  Call call = given;
  const float ceiling = take_ceiling(call);
  float* const shared = reinterpret_cast<float*>(call.scratch);
  const float* const bias = dense_bias(call.in[2], shared);
  SmallVector<int64_t, 16> held(p.workers, -1);  // the block in each worker's band
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    float* const own = shared + p.shared_size + worker * p.worker_size;
    for (int64_t piece = p.tasks.begin(task); piece < p.tasks.end(task); ++piece) {
      int64_t line = piece;
      const int64_t group = take_digit(line, p.groups.count), block = line;
      const int64_t column = take_digit(line, p.columns.count);
      const bool is_warm =
          held[worker] >= 0 && p.groups.count == 1 && p.panels.size() <= kCachedWeights;
      PanelProduct product = rows_of(p, call.in[0], line, column, own, held[worker] == block);
      if (held[worker] != block) held[worker] = block;  // the threads share its cache line
      const int64_t first = p.lines.begin(line) * p.width.output + p.columns.begin(column);
      product.addend = bias, product.ceiling = ceiling;
      product.c_stride = filters.total * item_size(p.panels.dtype);
      for (int64_t panel = p.groups.begin(group); panel < p.groups.end(group); ++panel) {
        const int64_t at = first * filters.total + filters.begin(panel);
        product.c = p.is_planar ? nullptr : (Elements(call.out[0]) + at).data;
        p.panels.multiply(product, call.in[1].as<float>(), panel, own + p.sums, !is_warm);
        if (p.is_planar) write_planes(p, call, first, product.rows, panel, own + p.sums);
      }
      // Long runs let the processor foresee the epilogue's other operands.
      const int64_t begin = filters.begin(p.groups.begin(group));
      const int64_t count = filters.end(p.groups.end(group) - 1) - begin;
      if (!p.is_planar)
        finish(call, first * filters.total + begin, count, product.rows, filters.total);
    }
  });
}

Plan::Plan(int64_t images, ConvAxis h, ConvAxis w, int64_t channels, Image x, Panels panels,
           bool is_planar)
    : height(h), width(w), channels(channels), x(x), panels(panels), is_planar(is_planar) {
  run = cpu::run;
  const int64_t rows = images * h.output * w.output, across = panels.columns.count;
  workers = std::clamp<double>((rows + 4.0) * panels.size() / kTaskWork, 1, num_threads());
  // Threads keep to their own rows from layer to layer, if there are enough. Else each reads only
  // its part of the weights, unless those cannot be shared out evenly.
  const bool is_even = across % workers == 0 || across >= 6 * workers;
  const bool by_rows =
      4 * rows >= 3 * kBlockRows * workers || (!is_even && rows >= 2 * kOuterRows * workers);
  // Few weights take larger blocks, whose bands overlap less.
  const int64_t tall = panels.size() * kBlockRows < kTaskWork ? 4 * kBlockRows : kBlockRows;
  const int64_t blocks = round_up(std::max<int64_t>(rows / tall, 1), by_rows ? workers : 1);
  lines = Split::into(images * h.output, blocks);
  columns =
      Split::into(w.output, ceil_div(blocks, images * h.output), blocks > workers ? kOuterRows : 1);
  groups = Split::into(across,
                       by_rows && blocks > 4 * workers
                           ? ceil_div(panels.columns.total * item_size(panels.dtype), kGroupBytes)
                           : across);
  tasks = Split::into(lines.count * columns.count * groups.count, 16 * workers);

  const int64_t item = item_size(panels.dtype), pixel = 4 * panels.channels;
  in_place = h.padding == 0 && w.padding == 0 && panels.takes(channels) &&
             (x.channel == 1 || channels == 1);
  source = in_place ? Image{x.image * item, 0, x.row * item, x.column * item}
                    : Image{0, 0, w.under(columns.size) * pixel, pixel};
  const bool joins = w.dilation * source.column == pixel;
  for (int64_t i = 0; i < h.kernel; ++i) {
    for (int64_t j = 0; j < (joins ? 1 : w.kernel); ++j)
      run_offsets.push_back(i * h.dilation * source.row + j * w.dilation * source.column);
  }
  run_length = panels.depth / run_offsets.size();

  const int64_t most = lines.size * columns.size;
  const int64_t band_rows =
      lines.size * h.stride + (ceil_div(lines.size - 1, h.output) + 1) * h.span();
  reserve<float>(shared_size, panels.columns.total);
  band = reserve<float>(worker_size, in_place ? 0 : band_rows * source.row / 4);
  offsets = reserve<float>(worker_size, lines.total > 1 ? 2 * most : 0);
  sums = reserve<float>(worker_size,
                        is_planar || panels.needs_sums() ? most * panels.columns.size : 0);
  scratch_bytes = (shared_size + workers * worker_size) * sizeof(float);
}

std::shared_ptr<const Prepared> plan_rows(const Array& out, int64_t filters, int64_t depth) {
  const int64_t rows = out.numel() / filters;
  return std::make_shared<Plan>(1, ConvAxis{1, 1, 1, 1, 0, 1}, ConvAxis{rows, rows, 1, 1, 0, 1},
                                depth, Image{0, 1, 0, depth}, Panels(filters, 1, depth, out.dtype),
                                false);
}

std::shared_ptr<const Prepared> prepare_product(const Call& call) {
  return plan_rows(call.out[0], call.out[0].shape.back(), call.in[0].shape.back());
}

std::shared_ptr<const Prepared> prepare_convolution(const Call& call) {
  if (call.in[3].defined) return plan_packed_winograd(call);
  const Array in[] = {call.in[0], {.shape = as_ints(call.attrs[kWithShape<Conv2d>.shape])}};
  const Convolution c(Pass::Forward, {in, call.out, call.attrs});
  const int64_t filters = c.w.shape[0], channels = c.w.shape[1], taps = c.w.shape[2] * c.w.shape[3];
  if (taps == 1 && c.keeps_size() && has_pixel_rows(c.x) && has_pixel_rows(c.y))
    return plan_rows(c.y, filters, channels);
  const auto s = c.x.strides;
  return std::make_shared<Plan>(c.x.shape[0], c.axis(0), c.axis(1), channels,
                                Image{s[0], s[1], s[2], s[3]},
                                Panels(filters, taps, channels, c.y.dtype), !has_pixel_rows(c.y));
}

}  // namespace

Packing packing_for(const Op& op, const Call& call) {
  const Array &x = call.in[0], &w = call.in[1];
  if (op.name == "matmul")
    return {Panels(call.out[0].shape.back(), 1, x.shape.back(), w.dtype).size(), false};
  const Convolution c(Pass::Forward, call);
  // Bands that are mostly padding or gaps could be far larger than the image.
  for (const ConvAxis& a : {c.axis(0), c.axis(1)}) {
    if (std::max(a.padding, a.stride) > a.input + 4) return {};
  }
  if (x.numel() == 0 || (x.shape[1] > 1 && x.strides[1] == 0)) return {};
  if (const int64_t size = winograd_size(c)) return {size, true};
  return {Panels(w.shape[0], w.shape[2] * w.shape[3], w.shape[1], w.dtype).size(), false};
}

static const Registration kernels([] {
  constexpr auto run = [](const Call& call) { call.prepared_as<ConvolutionPlan>().run(call); };
  register_kernel("packed_matmul", DeviceType::CPU, {run, prepare_product});
  register_kernel("packed_conv2d", DeviceType::CPU, {run, prepare_convolution});
});

}  // namespace mg::cpu
