// 3 x 3 filters with a quarter of the multiplications. The output is cut into tiles of 4 x 4. With
// X the transformed windows under them (a row per tile, a column per channel), W the transformed
// weights and G the transformed gradient of the tiles, each of the 36 points has a product:
//   forward  Y = X W        weight gradient  dW = X' G
// The input gradient is a forward pass with mirrored filters.

#include "cpu/simd/winograd.h"

#include <atomic>
#include <cmath>

#include "cpu/convolution.h"
#include "cpu/epilogue.h"
#include "cpu/simd/panels.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

constexpr int64_t kTile = 4, kWindow = 6, kPoints = kWindow * kWindow, kTaps = 9;
// Pixels pass through a buffer of this many elements, in L1, to get their channels into the lanes.
constexpr int64_t kBuffer = 6 << 10;
// Tiles in a block that all the weights pass by. The sizes are tuned on Zen 5.
constexpr int64_t kBlockTiles = 48;
// Filters, and the fewest channels, in a block of weights that all the tiles pass by.
constexpr int64_t kBlockFilters = 32, kBlockChannels = 128;
// Packed weights take as long to come from memory as to be used for this many tiles. About half of
// that wait shows.
constexpr int64_t kHidingTiles = 18;
// Terms that are summed in a row. The last transform magnifies their rounding.
constexpr int64_t kDepth = 64;

struct Range {
  int64_t begin, size;
};

Range piece_of(const Split& split, int64_t piece) {
  return {split.begin(piece), split.length(piece)};
}

// A matrix for each point. A packed one has its columns in panels, as the B of a Product.
struct Matrices {
  static Matrices in(int64_t& scratch, int64_t rows, int64_t columns, bool packed) {
    const int64_t panel = product_loops<float>().panel;
    // Odd numbers of cache lines, so that rows and points fall in different sets.
    const auto odd = [](int64_t n) { return round_up(n, kMostLanes) | kMostLanes; };
    Matrices m = {.row = packed ? panel : odd(columns), .panel = packed ? rows * panel : panel};
    m.point = odd(rows * (packed ? round_up(columns, panel) : m.row));
    m.offset = reserve<float>(scratch, kPoints * m.point);
    return m;
  }

  Matrices at(float* scratch) const { return {row, panel, point, offset, scratch + offset}; }
  Matrices from(int64_t first_row, int64_t column) const {
    const int64_t width = product_loops<float>().panel;
    return {row, panel, point, offset,
            data + first_row * row + column / width * panel + column % width};
  }
  Squares squares() const { return {data, row, kWindow * point, point}; }

  int64_t row, panel, point = 0;  // strides
  int64_t offset = 0;             // in scratch
  float* data = nullptr;
};

// Whichever of the tiles and the weights are fewer are transformed first, for all to share. A task
// takes a part of the others, which it transforms block by block, just before their use.
// Beside packed weights few tiles are little work, so each thread transforms them for itself.
struct Plan : ConvolutionPlan {
  std::shared_ptr<const Prepared> direct;
  bool mirrored, shares_tiles;
  bool is_packed;  // input 3 has the weights transformed
  int64_t padding[2], tile_rows, tile_columns, tiles;
  Split blocks, spans;      // of tiles, and of those blocks
  Split channels, filters;  // a task is a span of tiles, for a block of filters
  int workers;
  Matrices x, w, y;
  int64_t shared_size = 0, bias, sums, worker_size = 0;
};

// One thread's view of a call.
class Worker {
 public:
  Worker(const Plan& p, const Convolution& c, const Call& call, int worker)
      : p_(p),
        input_(p.mirrored ? c.y : c.x),
        output_(p.mirrored ? c.x : c.y),
        weights_(c.w),
        shared_(reinterpret_cast<float*>(call.scratch)),
        buffer_(shared_ + p.shared_size + worker * p.worker_size),
        x(p.x.at(p.shares_tiles && !p.is_packed ? shared_ : buffer_)),
        w(p.w.at(p.is_packed                                    ? call.in[3].as<float>()
                 : p.shares_tiles || c.pass == Pass::WeightGrad ? buffer_
                                                                : shared_)),
        y(p.y.at(buffer_)) {}

  void read_windows(Range tiles, const Matrices& to) const {
    read(input_, kWindow, p_.padding, table_.from_windows, tiles, {0, input_.shape[1]}, to);
  }

  void read_pixels(Range tiles, Range filters) const {
    constexpr int64_t padding[2] = {};
    read(output_, kTile, padding, table_.from_pixels, tiles, filters, y);
  }

  bool write_pixels(Range tiles, Range filters, float ceiling) const {
    bool finite = true;
    constexpr int64_t padding[2] = {};
    for_each_run(output_, kTile, padding, tiles, filters, [&](const Run& run) {
      for (int64_t i = 0; i < run.channels.size; i += panel_) {
        const int64_t filter = run.channels.begin + i;
        finite &= table_.to_pixels(
            {y.from(run.tile, filter - filters.begin).squares(), run.squares(buffer_ + i),
             run.count, lanes_for(run.channels.size - i), shared_ + p_.bias + filter, ceiling});
      }
      run.copy(false, buffer_);
    });
    return finite;
  }

  void read_weights(Range channels, Range filters, const Matrices& to) const {
    for_each_panel(channels, filters, [&](Range rows, Range columns, Squares taps) {
      if (columns.size < panel_) std::fill_n(buffer_, rows.size * taps.next, 0.0f);
      copy_weights(true, weights_, rows, columns);
      if (p_.mirrored) taps = {taps.data + (kTaps - 1) * panel_, taps.next, -taps.row, -panel_};
      const Matrices at = to.from(rows.begin - channels.begin, columns.begin - filters.begin);
      table_.from_filters({taps, at.squares(), rows.size, lanes_for(columns.size)});
    });
  }

  bool write_weights(Range channels, Range filters, Elements to) const {
    bool finite = true;
    for_each_panel(channels, filters, [&](Range rows, Range columns, Squares taps) {
      const Matrices at = w.from(rows.begin - channels.begin, columns.begin - filters.begin);
      finite &= table_.to_filters({at.squares(), taps, rows.size, lanes_for(columns.size)});
      copy_weights(false, to, rows, columns);
    });
    return finite;
  }

 private:
  // Neighbouring tiles of one row, with as many channels as the buffer holds.
  struct Run {
    int64_t tile, count;
    Range channels;
    int64_t pixel, row;  // strides in the buffer
    // The part that lies inside the image.
    Elements operand;
    int64_t inside;
    CopyAxis depth, rows, columns;

    Squares squares(float* data) const { return {data, kTile * pixel, row, pixel}; }
    void copy(bool in, float* buffer) const {
      exchange(in, buffer + inside, operand, depth, rows, columns);
    }
  };

  int64_t lanes_for(int64_t columns) const {
    return std::min(panel_, round_up(columns, product_loops<float>().lanes));
  }

  template <class Body>
  void for_each_run(const Array& a, int64_t side, const int64_t* padding, Range tiles,
                    Range channels, const Body& body) const {
    const int64_t longest = (kBuffer / (side * panel_) - side) / kTile + 1;
    for (int64_t tile = 0, count; tile < tiles.size; tile += count) {
      int64_t image = tiles.begin + tile;
      const int64_t column = take_digit(image, p_.tile_columns);
      const int64_t top = take_digit(image, p_.tile_rows) * kTile - padding[0];
      count = std::min({tiles.size - tile, p_.tile_columns - column, longest});
      const int64_t left = column * kTile - padding[1], width = (count - 1) * kTile + side;
      const int64_t h = std::max<int64_t>(top, 0), w = std::max<int64_t>(left, 0);
      const int64_t pixel =
          std::min(kBuffer / (side * width * panel_), ceil_div(channels.size, panel_)) * panel_;
      for (int64_t i = 0; i < channels.size; i += pixel) {
        const Range part = {channels.begin + i, std::min(pixel, channels.size - i)};
        body(Run{tile,
                 count,
                 part,
                 pixel,
                 width * pixel,
                 Elements(a) + (image * a.strides[0] + part.begin * a.strides[1] +
                                h * a.strides[2] + w * a.strides[3]),
                 ((h - top) * width + w - left) * pixel,
                 {part.size, 1, a.strides[1]},
                 {std::min(top + side, a.shape[2]) - h, width * pixel, a.strides[2]},
                 {std::min(left + width, a.shape[3]) - w, pixel, a.strides[3]}});
      }
    }
  }

  void read(const Array& a, int64_t side, const int64_t* padding,
            void (*transform)(const Transform&), Range tiles, Range channels,
            const Matrices& to) const {
    for_each_run(a, side, padding, tiles, channels, [&](const Run& run) {
      // What the copy will not cover is cleared: idle lanes too, which would reach the product.
      float* cleared = buffer_;
      const bool full = run.channels.size % product_loops<float>().lanes == 0;
      for (int64_t i = 0; full && run.columns.size > 0 && i < run.rows.size; ++i) {
        float* const next = buffer_ + run.inside + i * run.row;
        std::fill(std::exchange(cleared, next + run.columns.size * run.pixel), next, 0.0f);
      }
      std::fill(cleared, buffer_ + side * run.row, 0.0f);
      run.copy(true, buffer_);
      for (int64_t i = 0; i < run.channels.size; i += panel_) {
        transform({run.squares(buffer_ + i),
                   to.from(run.tile, run.channels.begin - channels.begin + i).squares(), run.count,
                   lanes_for(run.channels.size - i)});
      }
    });
  }

  // The buffer holds weights as [channel][tap][filter].
  template <class Body>
  void for_each_panel(Range channels, Range filters, const Body& body) const {
    const int64_t most = kBuffer / (kTaps * panel_) / 4 * 4;
    for (int64_t j = 0; j < filters.size; j += panel_) {
      for (int64_t i = 0; i < channels.size; i += most) {
        body(Range{channels.begin + i, std::min(most, channels.size - i)},
             Range{filters.begin + j, std::min(panel_, filters.size - j)},
             Squares{buffer_, kTaps * panel_, 3 * panel_, panel_});
      }
    }
  }

  void copy_weights(bool in, Elements data, Range channels, Range filters) const {
    const int64_t filter = weights_.strides[p_.mirrored], channel = weights_.strides[!p_.mirrored];
    exchange(in, buffer_, data + (filters.begin * filter + channels.begin * channel),
             {filters.size, 1, filter}, {channels.size, kTaps * panel_, channel},
             {kTaps, panel_, weights_.strides[3]});
  }

  const Plan& p_;
  const Array &input_, &output_, &weights_;
  const WinogradTable& table_ = winograd_table();
  const int64_t panel_ = product_loops<float>().panel;
  float *const shared_, *const buffer_;

 public:
  const Matrices x, w, y;
};

// C = A' B at each point.
void multiply_transposed(const Matrices& a, const Matrices& b, const Matrices& c, int64_t rows,
                         int64_t columns, int64_t depth, bool accumulate) {
  const ProductLoops<float>& loops = product_loops<float>();
  const Split slices = Split::at_most(depth, kDepth);
  for (int64_t point = 0; point < kPoints; ++point) {
    for (int64_t slice = 0; slice < slices.count; ++slice) {
      const int64_t k = slices.begin(slice);
      loops.outer({.rows = rows,
                   .columns = round_up(columns, loops.lanes),
                   .depth = slices.length(slice),
                   .a = a.data + point * a.point + k * a.row,
                   .a_stride = 1,
                   .a_step = a.row,
                   .b = b.data + point * b.point + k * b.row,
                   .b_stride = b.row,
                   .b_panel_stride = b.panel,
                   .c = c.data + point * c.point,
                   .c_stride = c.row,
                   .accumulate = accumulate || slice > 0});
    }
  }
}

// C = A B at each point. If it `fetches`, the B of the next point is on its way meanwhile.
void multiply(const Matrices& a, const Matrices& b, const Matrices& c, int64_t rows,
              int64_t columns, int64_t depth, bool accumulate, bool fetches) {
  const Split slices = Split::at_most(depth, kDepth);
  columns = round_up(columns, product_loops<float>().lanes);
  for (int64_t point = 0; point < kPoints; ++point) {
    for (int64_t column = 0; column < columns; column += b.row) {
      float* const sums = c.data + point * c.point + column;
      for (int64_t slice = 0; slice < slices.count; ++slice) {
        const int64_t k = slices.begin(slice), length = slices.length(slice);
        const float* const weights =
            b.data + point * b.point + column / b.row * b.panel + k * b.row;
        const bool has_next = fetches && point + 1 < kPoints;
        panel_table().multiply[0]({.rows = rows,
                                   .columns = std::min(b.row, columns - column),
                                   .a = reinterpret_cast<char*>(a.data + point * a.point + k),
                                   .a_stride = 4 * a.row,
                                   .length = length,
                                   .b = weights,
                                   .b_stride = b.row,
                                   .addend = accumulate || slice > 0 ? sums : nullptr,
                                   .addend_stride = c.row,
                                   .c = reinterpret_cast<char*>(sums),
                                   .c_stride = 4 * c.row,
                                   .ahead = weights + has_next * b.point,
                                   .ahead_count = has_next * length * b.row});
      }
    }
  }
}

// Filters of whole numbers count, as for the masks of partial convolutions, so their sums must be
// exact. Learned ones show in their first few weights.
bool looks_whole(const Array& w) {
  constexpr int64_t kMost = 16;
  float some[kMost * kTaps];
  const int64_t count = std::min(w.shape[1], kMost);
  read_block(some, w, {}, {count, kTaps, w.strides[1]}, {kTaps, 1, w.strides[3]});
  return std::all_of(some, some + count * kTaps, [](float x) { return x == std::trunc(x); });
}

// Reports whole rows of tiles together.
void finish_tiles(const Plan& p, const Call& call, Range tiles, Range filters) {
  const auto shape = call.out[0].shape;
  for (int64_t tile = tiles.begin, end = tile + tiles.size; tile < end;) {
    int64_t image = tile;
    const int64_t column = take_digit(image, p.tile_columns), row = take_digit(image, p.tile_rows);
    const int64_t columns = std::min(end - tile, p.tile_columns - column);
    const int64_t rows =
        columns < p.tile_columns ? 1 : std::min((end - tile) / columns, p.tile_rows - row);
    finish_box(call, {image, filters.begin, row * kTile, column * kTile},
               {1, filters.size, std::min(rows * kTile, shape[2] - row * kTile),
                std::min(columns * kTile, shape[3] - column * kTile)});
    tile += rows * columns;
  }
}

void run_direct(Call call) {
  if (call.epilogue) call.epilogue->has_run = false;
  call.prepared = call.prepared_as<Plan>().direct.get();
  call.prepared_as<ConvolutionPlan>().run(call);
}

template <Pass pass>
void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Convolution c(pass, call);
  if (pass != Pass::WeightGrad && looks_whole(c.w)) return run_direct(call);
  float* const shared = reinterpret_cast<float*>(call.scratch);
  std::fill_n(shared + p.bias, round_up(p.filters.total, kMostLanes), 0.0f);
  if (pass == Pass::Forward && call.in[2].defined) {
    read_block(shared + p.bias, call.in[2], {}, {}, {p.filters.total, 1, call.in[2].strides[0]});
  }
  if (!p.is_packed && (p.shares_tiles || pass != Pass::WeightGrad)) {
    const Split parts = p.shares_tiles ? Split::into(p.tiles, kEnoughPieces, p.tile_columns)
                                       : Split::into(p.channels.total, kEnoughPieces, kMostLanes);
    parallel_tasks(parts.count, p.workers, [&](int64_t task, int worker) {
      const Worker own(p, c, call, worker);
      const Range part = piece_of(parts, task);
      p.shares_tiles ? own.read_windows(part, own.x.from(part.begin, 0))
                     : own.read_weights(part, {0, p.filters.total}, own.w.from(part.begin, 0));
    });
  }

  Call rest = call;
  const float ceiling = take_ceiling(rest);
  std::atomic<bool> finite = true;
  SmallVector<bool, 16> has_tiles(p.workers, false);
  parallel_tasks(p.spans.count * p.filters.count, p.workers, [&](int64_t span, int worker) {
    const Worker own(p, c, call, worker);
    const Range filters = piece_of(p.filters, take_digit(span, p.filters.count));
    for (int64_t block = p.spans.begin(span); block < p.spans.end(span); ++block) {
      const Range tiles = piece_of(p.blocks, block);
      if (!p.shares_tiles || (p.is_packed && !std::exchange(has_tiles[worker], true)))
        own.read_windows(tiles, own.x);
      if (pass == Pass::WeightGrad) own.read_pixels(tiles, filters);
      for (int64_t i = 0; i < p.channels.count; ++i) {
        const Range channels = piece_of(p.channels, i);
        const Matrices x = own.x.from(0, channels.begin);
        if (pass != Pass::WeightGrad) {
          if (p.shares_tiles && !p.is_packed) own.read_weights(channels, filters, own.w);
          const Matrices w = p.is_packed ? own.w.from(channels.begin, filters.begin) : own.w;
          multiply(x, w, own.y, tiles.size, filters.size, channels.size, i > 0,
                   p.is_packed || !p.shares_tiles);
          continue;
        }
        multiply_transposed(x, own.y, own.w, channels.size, filters.size, tiles.size,
                            block > p.spans.begin(span));
        const Elements sums =
            p.spans.count > 1 ? shared + p.sums + span * c.w.numel() : Elements(c.w);
        if (block + 1 == p.spans.end(span) && !own.write_weights(channels, filters, sums))
          finite = false;
      }
      if (pass == Pass::WeightGrad) continue;
      if (!own.write_pixels(tiles, filters, ceiling)) finite = false;
      if (rest.epilogue) finish_tiles(p, call, tiles, filters);
    }
  });

  // An infinity or a NaN has spread to pixels that do not depend on it.
  if (!finite) return run_direct(call);
  if (pass == Pass::WeightGrad && p.spans.count > 1)
    add_shares(c.w, shared + p.sums, shared + p.sums + c.w.numel(), p.spans.count - 1);
}

int64_t tiles_of(const Array& y) {
  return y.shape[0] * ceil_div(y.shape[2], kTile) * ceil_div(y.shape[3], kTile);
}

bool pays(const Convolution& c, bool is_packed) {
  for (const ConvAxis& a : {c.axis(0), c.axis(1)}) {
    if (a.kernel != 3 || a.stride != 1 || a.dilation != 1 || a.padding > 2) return false;
  }
  if (c.is_double() || c.groups() > 1 || c.w.strides[2] != 3 * c.w.strides[3]) return false;
  const bool mirrored = c.pass == Pass::InputGrad;
  const Array& y = mirrored ? c.x : c.y;
  const int64_t channels = c.w.shape[!mirrored], filters = y.shape[1], tiles = tiles_of(y);
  // In multiply-adds. The transforms and their copies gain less from the widest vectors.
  const int64_t lanes = product_loops<float>().lanes;
  const double weights = 1.0 * channels * round_up(filters, lanes);
  const double cost = kPoints * (tiles + is_packed * kHidingTiles * lanes / 32) * weights +
                      (lanes == 16 ? 1 : 0.6) *
                          (1000.0 * tiles * (channels + filters) + 600 * !is_packed * weights) +
                      2 * kTaskWork;
  const bool has_pairs = c.w.dtype == DType::BFloat16 && has_pair_products();
  return cost <= (has_pairs ? 0.55 : 0.9) * kTaps * y.numel() * channels;
}

std::shared_ptr<Plan> make_plan(const Convolution& c, std::shared_ptr<const Prepared> direct,
                                bool is_packed) {
  const bool mirrored = c.pass == Pass::InputGrad, weight_grad = c.pass == Pass::WeightGrad;
  const Array& y = mirrored ? c.x : c.y;
  const int64_t channels = c.w.shape[!mirrored], filters = y.shape[1], tiles = tiles_of(y);
  const int64_t rows = ceil_div(y.shape[2], kTile), columns = ceil_div(y.shape[3], kTile);
  auto plan = std::make_shared<Plan>();
  Plan& p = *plan;
  p.run = weight_grad ? run<Pass::WeightGrad>
          : mirrored  ? run<Pass::InputGrad>
                      : run<Pass::Forward>;
  p.mirrored = mirrored, p.tile_rows = rows, p.tile_columns = columns, p.tiles = tiles;
  for (int d : {0, 1}) p.padding[d] = mirrored ? 2 - c.axis(d).padding : c.axis(d).padding;
  const int64_t panel = product_loops<float>().panel;
  p.is_packed = is_packed,
  p.shares_tiles =
      is_packed ? tiles < kHidingTiles * num_threads() && filters > panel : tiles <= filters;
  if (p.shares_tiles) {
    p.blocks = Split::into(tiles, 1);
    p.channels = Split::at_most(
        channels, is_packed ? channels : std::max(kBlockChannels, 4 * tiles), kMostLanes);
    p.filters = Split::at_most(filters, kBlockFilters, panel);
  } else {
    p.blocks = Split::into(tiles, round_up(ceil_div(tiles, kBlockTiles), 2), kOuterRows);
    p.channels = Split::into(channels, 1), p.filters = Split::into(filters, 1);
  }
  // Each span of a weight gradient ends with a transform of all the weights.
  const int64_t spans = std::clamp<int64_t>(tiles / 128, 2, kEnoughPieces);
  p.spans = Split::into(p.blocks.count, weight_grad ? spans : p.blocks.count);
  p.workers = std::min<int64_t>(p.spans.count * p.filters.count, num_threads());

  reserve<float>(p.worker_size, kBuffer);
  p.x = Matrices::in(p.shares_tiles && !is_packed ? p.shared_size : p.worker_size, p.blocks.size,
                     channels, false);
  int64_t packed_size = 0;
  p.w = is_packed ? Matrices::in(packed_size, channels, filters, true)
                  : Matrices::in(p.shares_tiles || weight_grad ? p.worker_size : p.shared_size,
                                 p.channels.size, p.filters.size, !weight_grad);
  p.y = Matrices::in(p.worker_size, p.blocks.size, p.filters.size, weight_grad);
  p.bias = reserve<float>(p.shared_size, filters);
  if (weight_grad && p.spans.count > 1)
    p.sums = reserve<float>(p.shared_size, p.spans.count * c.w.numel());
  const size_t bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(float);
  p.scratch_bytes = std::max(bytes, direct->scratch_bytes);
  p.direct = std::move(direct);
  return plan;
}

// Calls the body with the operands of a packed_conv2d in the order of a conv2d.
auto as_convolution(const Call& call, const auto& body) {
  const Array in[] = {call.in[0], call.in[3], call.in[2], call.in[1]};
  Call plain = call;
  plain.in = in;
  return body(plain);
}

}  // namespace

std::shared_ptr<const Prepared> plan_winograd(const Convolution& c,
                                              std::shared_ptr<const Prepared> direct) {
  return pays(c, false) ? make_plan(c, std::move(direct), false) : direct;
}

int64_t winograd_size(const Convolution& c) {
  int64_t size = 0;
  if (pays(c, true)) Matrices::in(size, c.w.shape[1], c.w.shape[0], true);
  return size;
}

void pack_for_winograd(const Call& call) {
  const Array &w = call.in[0], in[] = {w, w, {}, call.out[0]};
  Plan p{};
  p.is_packed = true;
  p.w = Matrices::in(p.worker_size, w.shape[1], w.shape[0], true);
  const Split parts = Split::into(w.shape[1], kEnoughPieces, kMostLanes);
  parallel_tasks(parts.count, num_threads(), [&](int64_t part, int) {
    alignas(kAlignment) float buffer[kBuffer];
    const Call own = {in, {in, 1}, call.attrs, nullptr, reinterpret_cast<std::byte*>(buffer)};
    const Worker worker(p, {Pass::Forward, own}, own, 0);
    worker.read_weights(piece_of(parts, part), {0, w.shape[0]},
                        worker.w.from(parts.begin(part), 0));
  });
}

std::shared_ptr<const Prepared> plan_packed_winograd(const Call& call) {
  const auto plan = as_convolution(call, [](const Call& plain) {
    return make_plan({Pass::Forward, plain}, plan_direct(Pass::Forward, plain), true);
  });
  plan->run = [](const Call& packed) { as_convolution(packed, run<Pass::Forward>); };
  return plan;
}

}  // namespace mg::cpu
