// Products of 16-bit floats. The operands are widened or paired as they are packed, and the sums
// are rounded once. In a chain, the result may be float32.

#include "cpu/epilogue.h"
#include "cpu/matmul.h"

namespace mg::cpu {
namespace {

// Rows of A that are packed at a time, and the part of B that stays in L2 while they pass by.
constexpr int64_t kChunkRows = 48, kPieceBytes = 128 << 10;
// Columns of C, whose float32 sums for a chunk stay in L2 beside it.
constexpr int64_t kBlockColumns = 2048;
constexpr int64_t kInnerRows = 8;
constexpr int64_t kWholeRows = 66;  // are not worth two chunks
// Shorter rows get no padding in scratch, so that those of a thin matrix are converted as one.
constexpr int64_t kShortRow = 128;
// A B up to this size is packed once, for all threads.
constexpr int64_t kSharedBytes = 32 << 20;

// A task is some blocks, each a part of C over a share of the depth. Only `depths` and `shares`
// decide the order of additions, so the rest may depend on the number of threads.
struct Plan : MatmulPlan {
  using MatmulPlan::MatmulPlan;

  // How many packed elements a stretch of the depth makes.
  int64_t packed(int64_t length) const { return pairs ? ceil_div(length, 2) : length; }

  bool pairs, shares_b;
  bool inner;            // a few rows take inner products, so that B needs no transposing
  int64_t panel, piece;  // columns of B
  Split row_blocks, column_blocks, depths, shares, tasks;
  int workers;
  // Scratch, in elements.
  int64_t shared_size = 0, sums = 0, worker_size = 0, a, b, c = 0;
};

// Copies `length` of the depth. Each axis has the strides of one step, to scratch and in the
// source.
void pack(const Plan& p, float* to, Elements from, CopyAxis depth, CopyAxis across,
          CopyAxis panels) {
  const auto read = [&](float* to, Elements from, CopyAxis depth) {
    depth.to == 1 ? read_block(to, from, panels, across, depth)
                  : read_block(to, from, depth, panels, across);
  };
  if (!p.pairs) return read(to, from, depth);
  const int64_t pairs = depth.size / 2;
  read(to, {from.data, from.dtype, depth.from}, {pairs, depth.to, 2 * depth.from});
  // Widening gives the pair of a zero and the element.
  if (depth.size % 2) read(to + pairs * depth.to, from + 2 * pairs * depth.from, {1, depth.to, 0});
}

// To panels of [depth][panel], which are `height` tall.
void pack_b(const Plan& p, float* to, Elements from, int64_t length, int64_t columns,
            int64_t height) {
  const int64_t whole = columns / p.panel, size = height * p.panel;
  const CopyAxis depth = {length, p.panel, p.b_step};
  pack(p, to, from, depth, {p.panel, 1, p.b_column}, {whole, size, p.panel * p.b_column});
  pack(p, to + whole * size, from + whole * p.panel * p.b_column, depth,
       {columns % p.panel, 1, p.b_column}, {});
}

void multiply_block(const Plan& p, const Call& call, const float* bias, int64_t block,
                    float* shared, float* own) {
  const int64_t i = take_digit(block, p.row_blocks.count);
  const int64_t j = take_digit(block, p.column_blocks.count);
  const int64_t share = take_digit(block, p.shares.count);
  const int64_t column = p.column_blocks.begin(j), columns = p.column_blocks.length(j);
  const int64_t rows = p.row_blocks.length(i), height = p.packed(p.depths.size);
  Elements a = Elements(call.in[0]) + p.row_blocks.begin(i) * p.a_row;
  Elements b = Elements(call.in[1]) + column * p.b_column;
  p.seek(block, a, b);
  const int64_t corner = (block * p.rows + p.row_blocks.begin(i)) * p.columns + column;
  const bool rounds = p.shares.count == 1;
  float* const c = rounds ? own + p.c : shared + p.sums + share * call.out[0].numel() + corner;
  const int64_t c_stride = rounds ? p.column_blocks.size : p.columns;

  const Split chunks = Split::at_most(rows, rows <= kWholeRows ? rows : kChunkRows, kOuterRows);
  for (int64_t slice = p.shares.begin(share); slice < p.shares.end(share); ++slice) {
    const int64_t k = p.depths.begin(slice), length = p.depths.length(slice);
    const bool is_last = slice + 1 == p.shares.end(share);
    const float* panels = own + p.b;
    int64_t b_stride = p.inner ? height : p.panel;
    if (p.inner && p.pairs && (length | p.b_column) % 2 == 0 && (b + k).starts_word()) {
      panels = (b + k).as<float>(), b_stride = p.b_column / 2;
    } else if (p.inner) {
      pack(p, own + p.b, b + k, {length, 1, 1}, {columns, height, p.b_column}, {});
    } else if (p.shares_b) {
      panels = shared + p.b + (slice * round_up(p.columns, p.panel) + column) * height;
    } else {
      pack_b(p, own + p.b, b + k * p.b_step, length, columns, height);
    }
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
      const int64_t row = chunks.begin(chunk), count = chunks.length(chunk);
      const bool by_rows = p.a_step == 1 || p.a_row != 1;
      const int64_t line = by_rows ? p.packed(length) : count;
      const int64_t pitch = line < kShortRow ? line : round_up(line, kMostLanes) | kMostLanes;
      Product<float> part = {.rows = count,
                             .columns = 0,
                             .depth = p.packed(length),
                             .a = own + p.a,
                             .a_stride = by_rows ? pitch : 1,
                             .a_step = by_rows ? 1 : pitch,
                             .b = nullptr,
                             .b_stride = b_stride,
                             .b_panel_stride = height * p.panel,
                             .c = nullptr,
                             .c_stride = c_stride,
                             .accumulate = slice > p.shares.begin(share)};
      const Elements from = a + (row * p.a_row + k * p.a_step);
      if (p.pairs && p.a_step == 1 && (length | p.a_row) % 2 == 0 && from.starts_word()) {
        part.a = from.as<float>(), part.a_stride = p.a_row / 2;
      } else {
        pack(p, own + p.a, from, {length, part.a_step, p.a_step}, {count, part.a_stride, p.a_row},
             {});
      }
      for (int64_t first = 0; first < columns; first += p.piece) {
        part.columns = std::min(p.piece, columns - first);
        part.b = panels + first * (p.inner ? b_stride : height);
        // With one slice, the sums are rounded while they are in L1.
        const bool passes = rounds && p.depths.count == 1;
        part.c = passes ? c : c + row * c_stride + first;
        if (passes) part.c_stride = part.columns < kShortRow ? part.columns : p.piece;
        if (bias && slice == 0) part.column_bias = bias + column + first;
        Product<float> rest = part;
        if (p.tail && column + first + part.columns == p.columns) p.multiply_tail(rest, 1);
        const ProductLoops<float>& loops = product_loops<float>(p.pairs);
        (p.inner ? loops.inner : loops.outer)(rest);
        if (!rounds || !is_last) continue;
        write_block(Elements(call.out[0]) + (corner + row * p.columns + first), part.c, {},
                    {count, p.columns, part.c_stride}, {part.columns, 1, 1});
        finish(call, corner + row * p.columns + first, part.columns, count, p.columns);
      }
    }
  }
}

void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  float* const shared = reinterpret_cast<float*>(call.scratch);
  const float* bias = dense_bias(call.in[2], shared);
  if (p.shares_b) {
    // Each task reads long runs of the source.
    const int64_t height = p.packed(p.depths.size);
    const Split parts = Split::at_most(p.columns, p.b_column == 1 ? 1024 : p.panel, p.panel);
    const Split bands = Split::at_most(p.depths.size, p.b_column == 1 ? 64 : p.depths.size, 2);
    parallel_tasks(p.depths.count * bands.count * parts.count, p.workers, [&](int64_t task, int) {
      const int64_t band = take_digit(task, bands.count), slice = take_digit(task, p.depths.count);
      const int64_t k = bands.begin(band), column = parts.begin(task);
      const int64_t length = std::min(bands.size, p.depths.length(slice) - k);
      if (length <= 0) return;
      float* const to = shared + p.b + (slice * round_up(p.columns, p.panel) + column) * height;
      pack_b(p, to + p.packed(k) * p.panel,
             Elements(call.in[1]) + ((p.depths.begin(slice) + k) * p.b_step + column * p.b_column),
             length, parts.length(task), height);
    });
  }
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    for (int64_t block = p.tasks.begin(task); block < p.tasks.end(task); ++block)
      multiply_block(p, call, bias, block, shared, shared + p.shared_size + worker * p.worker_size);
  });
  if (p.shares.count == 1) return;
  add_shares(call.out[0], shared + p.sums, shared + p.sums + call.out[0].numel(),
             p.shares.count - 1);
}

void make_plan(Plan& p, const Call& call) {
  p.run = run;
  p.pairs =
      call.in[0].dtype == DType::BFloat16 && has_pair_products() && p.a_step > 0 && p.b_step > 0;
  p.inner = p.rows <= kInnerRows && p.a_step == 1 && p.b_step == 1 && p.depth >= 8 * kInnerRows;
  if (!p.pairs) p.tail = p.tail_for(product_loops<float>().lanes);
  p.panel = product_loops<float>().panel;
  p.depths = Split::at_most(p.depth, (p.inner ? 4 : 1) * kOuterDepth << p.pairs, 2);
  p.shares = p.share_depth(p.depths.count);
  const int64_t height = p.packed(p.depths.size), width = round_up(p.columns, p.panel);
  p.piece = std::clamp<int64_t>(kPieceBytes / sizeof(float) / height, p.panel, 256);
  p.piece = std::min(p.piece / p.panel * p.panel, width);

  const double work = p.batches * ((p.rows + 4.0) * width * (p.packed(p.depth) + 8) + 2048);
  p.workers = static_cast<int>(std::clamp<double>(work / kTaskWork, 1, num_threads()));
  const int64_t tasks = p.workers == 1 ? 1 : 8 * p.workers;
  const int64_t wanted = ceil_div(tasks, p.batches * p.shares.count);
  p.shares_b = p.batches == 1 && p.shares.count == 1 && p.rows > 2 * kChunkRows &&
               p.depths.count * height * width * sizeof(float) <= kSharedBytes;
  if (p.shares_b) {
    p.row_blocks = Split::at_most(p.rows, kChunkRows, kOuterRows);
    const int64_t fitting = ceil_div(p.columns, kBlockColumns);
    p.column_blocks =
        Split::into(p.columns, std::max(fitting, ceil_div(wanted, p.row_blocks.count)), p.panel);
  } else {
    // A block of B takes half of L2. Thin products use theirs up before it leaves L1.
    const int64_t fitting = ceil_div(width, p.rows > kChunkRows ? 2 * p.piece : p.panel);
    p.column_blocks = Split::into(p.columns, fitting, p.panel);
    const int64_t down = std::min(ceil_div(wanted, p.column_blocks.count), p.rows / kChunkRows);
    p.row_blocks = Split::into(p.rows, std::max(down, ceil_div(p.rows, 512)), kOuterRows);
  }
  const int64_t blocks = p.row_blocks.count * p.column_blocks.count;
  p.tasks = Split::into(p.batches * p.shares.count * blocks, 4 * tasks);

  reserve<float>(p.shared_size, p.columns);
  if (p.shares.count > 1)
    p.sums = reserve<float>(p.shared_size, p.shares.count * call.out[0].numel());
  p.b = p.shares_b ? reserve<float>(p.shared_size, p.depths.count * height * width)
                   : reserve<float>(p.worker_size, height * p.column_blocks.size);
  p.a = reserve<float>(p.worker_size, (kWholeRows + 2 * kMostLanes) * (height + 2 * kMostLanes));
  p.c =
      reserve<float>(p.worker_size, p.depths.count == 1 ? kWholeRows * p.piece
                                                        : p.row_blocks.size * p.column_blocks.size);
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(float);
}

}  // namespace

std::shared_ptr<const Prepared> plan_halves(const Call& call) {
  auto plan = std::make_shared<Plan>(call);
  make_plan(*plan, call);
  return plan;
}

}  // namespace mg::cpu
