#include "cpu/matmul.h"

#include <utility>

#include "cpu/epilogue.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// As kOuterDepth, for inner products.
constexpr int64_t kInnerDepth = 1024;
// And for wide ones with AVX-512, whose processors have a larger L2.
constexpr int64_t kWideDepth = 384;
// The same for a B that is read in place from beyond L2: as many rows as the prefetcher follows.
constexpr int64_t kStreamDepth = 16;
// Up to this many rows of A, packing B costs more than it saves.
constexpr int64_t kFewRows = 16;
// An operand that spans no more than this stays in L1 whatever its strides.
constexpr int64_t kCompactBytes = 32 << 10;
// Of C, between two reports to an epilogue: a part of L1.
constexpr int64_t kReportedBytes = 16 << 10;
// An operand beyond this size comes from memory.
constexpr int64_t kUncachedBytes = 8 << 20;
// The most of a packed A that a worker keeps: about a core's share of L3.
constexpr int64_t kKeptBytes = 2 << 20;

// A task is some blocks, each a part of C over a share of the depth. Only `inner`, `depths` and
// `shares` decide the order of additions, so the rest may depend on the number of threads.
struct Plan : MatmulPlan {
  using MatmulPlan::MatmulPlan;

  bool swapped = false;  // a single column is computed as the row B' A'
  bool inner = false, pack_a = false, pack_b = false;
  bool fetches_a = false;  // its next rows, while it multiplies
  bool keep_a = false;     // a block packs its A once, for several pieces of B
  int64_t piece = 0;       // columns of B that are packed at a time
  Split row_blocks, column_blocks, depths;
  Split shares;  // of the slices in `depths`. Each but the first sums into a C of its own.
  Split tasks;   // of blocks
  int workers = 1;
  // Scratch, in elements.
  int64_t shared_size = 0, partial_sums = 0, worker_size = 0, packed_a = 0, packed_b = 0;
};

// For an A that is dense along the depth. Inner products end with a sum across lanes for each
// element of C, and outer products may leave lanes empty. One of them has to transpose B.
// Cycles, on Skylake.
bool inner_is_faster(const Plan& s, int64_t lanes) {
  if (s.depth < lanes) return false;
  const double rows = s.rows, columns = s.columns, depth = s.depth;
  const double vectors = std::max<double>(ceil_div(s.columns, lanes), 1.5);
  const double inner = rows * columns * (depth / lanes / 2 + 5);
  const double outer = rows * depth * vectors / 2;
  if (s.b_step == 1) return inner < outer + 0.4 * depth * columns;
  return inner + depth * columns < outer;
}

template <class T>
bool compact(const Plan& p, int64_t step) {
  return p.depths.size * step * int64_t{sizeof(T)} <= kCompactBytes;
}

// Whether A is transposed, and a strip of it spans more than L1.
template <class T>
bool is_spread(const Plan& p) {
  return !p.inner && p.a_row == 1 && p.rows > kFewRows && p.depth > 8 && !compact<T>(p, p.a_step);
}

template <class T>
void choose_method(Plan& p) {
  const int64_t lanes = product_loops<T>().lanes;
  if (p.columns == 1 && p.a_row == 1 && p.a_step != 1) {
    p.swapped = true;
    std::swap(p.rows, p.columns);
    std::swap(p.a_row, p.b_column);
    std::swap(p.a_step, p.b_step);
    for (BatchAxis& axis : p.batch) std::swap(axis.a, axis.b);
  }
  p.inner = p.a_step == 1 && inner_is_faster(p, lanes);
  const bool is_deep = lanes * sizeof(T) == 64 && p.columns >= 8 * lanes;
  p.depths = p.inner ? Split::at_most(p.depth, kInnerDepth, lanes)
                     : Split::at_most(p.depth, is_deep ? kWideDepth : kOuterDepth);
  if (p.inner) {
    p.pack_b = p.b_step != 1;
    return;
  }
  if (p.a_step == 1 || p.a_row == 1) p.tail = p.tail_for(lanes);
  p.fetches_a = (p.a_step == 1 || p.a_row == 1) && p.rows * p.depth * sizeof(T) > kUncachedBytes;
  // Only a line of A is read at each step, so its lines clash only if the steps are long and many.
  p.pack_a = is_spread<T>(p) && p.a_step * sizeof(T) >= 512;
  p.pack_b = p.b_column != 1 || (!compact<T>(p, p.b_step) && p.rows > kFewRows);
  const int64_t row_bytes = p.b_step * sizeof(T);
  if (!p.pack_b && row_bytes > 1024 && p.depth * row_bytes > 1 << 20) {
    p.depths = Split::at_most(p.depth, kStreamDepth);
  }
}

template <class T>
void choose_blocks(Plan& p) {
  const int64_t panel = product_loops<T>().panel;
  const int64_t multiple = p.inner ? 4 : panel;
  // Thin products are bound by memory, and tiny ones by the cost of a call.
  const int64_t width = p.inner ? p.columns + 4 : round_up(p.columns, product_loops<T>().lanes);
  const double work = p.batches * ((p.rows + 4.0) * width * (p.depth + 8) * sizeof(T) / 4 + 2048);
  p.workers = static_cast<int>(std::clamp<double>(work / kTaskWork, 1, num_threads()));

  // A block of B takes half of L2, which is 512 KB or more, and 1 MB or more with AVX-512.
  int64_t block_bytes = product_loops<float>().lanes == 16 ? 512 << 10 : 256 << 10;
  // If A is short, B is transposed in pieces that are used up before they leave L1.
  if (!p.inner && p.b_column != 1 && p.rows <= 4 * kFewRows) block_bytes = kCompactBytes / 2;
  int64_t down = 1, across = ceil_div(p.columns * p.depths.size * sizeof(T), block_bytes);
  const Split pieces = Split::into(p.columns, across, multiple);
  across = p.pack_a ? 1 : pieces.count;
  if (p.pack_a && pieces.count > 1) down = ceil_div(p.rows * p.depths.size * sizeof(T), kKeptBytes);
  // The time of the largest block. Fetching a row of B costs about as much as 20 rows of C, and
  // fetching a column of A as much as 24 columns.
  const auto cost = [&](int64_t down, int64_t across) {
    const int64_t width = std::min(p.columns, Split::into(p.columns, across, multiple).size);
    return (ceil_div(p.rows, down) + 20) * (width + 24);
  };
  const auto cut = [&](int64_t& down, int64_t& across) {
    (cost(2 * down, across) < cost(down, 2 * across) ? down : across) *= 2;
  };
  const auto blocks = [&] { return p.batches * p.shares.count * down * across; };
  while (blocks() % p.workers != 0 && blocks() < 4 * p.workers) cut(down, across);
  // Long products get spare tasks, so that a core that is slow or taken delays them little. But
  // each task fetches its operands again, which may add only 2%.
  const double most = 1.02 * cost(down, across) * down * across;
  const int64_t spare = std::clamp<double>(work / (16 * kTaskWork * p.workers), 1, 4);
  const int64_t tasks = p.workers == 1 ? 1 : p.workers * spare;
  for (int64_t d = down, a = across; blocks() < tasks; down = d, across = a) {
    if (cut(d, a), cost(d, a) * d * a > most) break;
  }
  p.row_blocks = Split::into(p.rows, down);
  p.column_blocks = Split::into(p.columns, across, multiple);
  p.piece = Split::at_most(p.column_blocks.size, pieces.size, multiple).size;
  p.keep_a = p.piece < p.column_blocks.size;
  // Even without clashes, a transposed A is worth copying for the tiles after the first.
  p.pack_a |= is_spread<T>(p) && p.piece >= 2 * panel;
  down = p.row_blocks.count, across = p.column_blocks.count;
  p.tasks = Split::into(blocks(), 4 * tasks);
}

// Between the strips of a packed A. The padding keeps them out of each other's cache sets.
int64_t strip_stride(const Plan& p) { return kOuterRows * p.depths.size + 16; }

template <class T>
void plan_floating(Plan& p, const Call& call) {
  reserve<T>(p.shared_size, call.in[2].defined ? p.columns : 0);
  choose_method<T>(p);
  p.shares = p.share_depth(p.depths.count);
  choose_blocks<T>(p);
  p.partial_sums = reserve<T>(p.shared_size, (p.shares.count - 1) * call.out[0].numel());
  const int64_t a_size = p.keep_a ? ceil_div(p.row_blocks.size, kOuterRows) * strip_stride(p)
                                  : p.pack_a * kPackedRows * p.depths.size;
  p.packed_a = reserve<T>(p.worker_size, a_size);
  p.packed_b = reserve<T>(p.worker_size, p.pack_b * p.piece * p.depths.size);
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(T);
}

// Copies B to panels of [depth][width].
template <class T>
void pack_b(Product<T>& part, int64_t b_column, T* packed) {
  const ProductLoops<T>& loops = product_loops<T>();
  const int64_t width = std::min(loops.panel, (part.columns + loops.lanes - 1) & -loops.lanes);
  const int64_t panel_size = width * part.depth;
  const int64_t panels = part.columns < loops.panel ? 0 : part.columns / loops.panel;
  const int64_t rest = part.columns - panels * width;
  const CopyAxis depth = {part.depth, width, part.b_stride};
  if (panels > 0) {
    const CopyAxis across = {panels, panel_size, width * b_column};
    copy_block(BlockCopy<T>{packed, part.b, depth, across, {width, 1, b_column}});
  }
  if (rest > 0) {
    T* last = packed + panels * panel_size;
    const T* from = part.b + panels * width * b_column;
    copy_block(BlockCopy<T>{last, from, {}, depth, {rest, 1, b_column}});
  }
  part.b = packed;
  part.b_stride = width;
  part.b_panel_stride = panel_size;
}

// A transposed A is packed to strips of [depth][kOuterRows], which then stream from L2 or L3 past
// each piece of B in turn.
template <class T>
void outer_keeping_a(const Plan& p, const Product<T>& whole, T* scratch) {
  const CopyAxis strips = {whole.rows / kOuterRows, strip_stride(p), kOuterRows};
  const int64_t rest = whole.rows % kOuterRows;
  constexpr int64_t kWays = 8;  // of L1, where the lines being read may all fall in one set
  for (int64_t k = 0; k < whole.depth; k += kWays) {
    const CopyAxis depth = {std::min(kWays, whole.depth - k), kOuterRows, whole.a_step};
    T* to = scratch + p.packed_a + k * kOuterRows;
    const T *from = whole.a + k * whole.a_step, *last = from + whole.rows - rest;
    copy_block(BlockCopy<T>{to, from, strips, depth, {kOuterRows, 1, 1}});
    copy_block(BlockCopy<T>{to + strips.size * strips.to, last, {}, depth, {rest, 1, 1}});
  }
  for (int64_t column = 0; column < whole.columns; column += p.piece) {
    Product<T> part = whole;
    part.columns = std::min(p.piece, whole.columns - column);
    part.a = scratch + p.packed_a;
    part.a_step = kOuterRows;
    part.b += column * p.b_column;
    if (part.column_bias) part.column_bias += column;
    if (p.pack_b) pack_b(part, p.b_column, scratch + p.packed_b);
    for (int64_t row = 0; row < whole.rows; row += kOuterRows, part.a += strips.to) {
      part.rows = std::min<int64_t>(kOuterRows, whole.rows - row);
      part.c = whole.c + row * whole.c_stride + column;
      product_loops<T>().outer(part);
    }
  }
}

// Given a call, it reports the part to its epilogue.
template <class T>
void multiply_part(const Plan& p, Product<T>& part, T* scratch, const Call* call) {
  const auto corner = [&] { return part.c - call->out[0].as<T>(); };
  const auto report = [&] {
    if (call) finish(*call, corner(), part.columns, part.rows, p.columns);
  };
  if (p.keep_a) return outer_keeping_a(p, part, scratch), report();
  if (!p.inner) {
    if (p.pack_b) pack_b(part, p.b_column, scratch + p.packed_b);
    const int64_t fitting = kReportedBytes / sizeof(T) / part.columns;
    const Split chunks = p.fetches_a
                             ? Split::at_most(part.rows, kPackedRows, kPackedRows)
                             : Split::at_most(part.rows, call ? fitting : part.rows, kOuterRows);
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
      Wanted wanted;
      part.rows = chunks.length(chunk), part.wanted = call || p.fetches_a ? &wanted : nullptr;
      if (call) want_for_epilogue(wanted, *call, corner(), part.columns, part.rows, p.columns);
      if (p.fetches_a && chunk + 1 < chunks.count) {
        const Elements next = const_cast<T*>(part.a) + part.rows * part.a_stride;
        p.a_step == 1 ? want(wanted, next, part.depth, chunks.length(chunk + 1), p.a_row)
                      : want(wanted, next, chunks.length(chunk + 1), part.depth, p.a_step);
      }
      p.pack_a ? outer_packing_a(product_loops<T>(), part, scratch + p.packed_a)
               : product_loops<T>().outer(part);
      report();
      part.a += part.rows * part.a_stride, part.c += part.rows * part.c_stride;
    }
    return;
  }
  if (p.pack_b) {
    const CopyAxis columns = {part.columns, p.depths.size, p.b_column};
    copy_block(BlockCopy<T>{scratch + p.packed_b, part.b, {}, columns, {part.depth, 1, p.b_step}});
    part.b = scratch + p.packed_b;
    part.b_stride = p.depths.size;
  }
  product_loops<T>().inner(part);
  report();
}

template <class T>
void multiply_block(const Plan& p, const Call& call, const T* bias, int64_t block, T* partial_sums,
                    T* scratch) {
  const int64_t j = take_digit(block, p.column_blocks.count);
  const int64_t i = take_digit(block, p.row_blocks.count);
  const int64_t share = take_digit(block, p.shares.count);
  const int64_t row = p.row_blocks.begin(i), column = p.column_blocks.begin(j);
  const T *a = call.in[p.swapped].as<T>(), *b = call.in[!p.swapped].as<T>();
  p.seek(block, a, b);
  T* c = call.out[0].as<T>();
  if (share > 0) c = partial_sums + (share - 1) * p.batches * p.rows * p.columns;
  for (int64_t slice = p.shares.begin(share); slice < p.shares.end(share); ++slice) {
    const int64_t k = p.depths.begin(slice);
    Product<T> part = {.rows = p.row_blocks.length(i),
                       .columns = p.column_blocks.length(j),
                       .depth = p.depths.length(slice),
                       .a = a + row * p.a_row + k * p.a_step,
                       .a_stride = p.a_row,
                       .a_step = p.a_step,
                       .b = b + column * p.b_column + k * p.b_step,
                       .b_stride = p.inner ? p.b_column : p.b_step,
                       .c = c + (block * p.rows + row) * p.columns + column,
                       .c_stride = p.columns,
                       .accumulate = slice > p.shares.begin(share)};
    if (bias && slice == 0) {
      p.swapped ? part.row_bias = bias : part.column_bias = bias + column;
    }
    if (p.tail && j + 1 == p.column_blocks.count) p.multiply_tail(part, p.b_column);
    const bool reports =
        call.epilogue && p.shares.count == 1 && !p.tail && slice + 1 == p.depths.count;
    if (part.columns > 0) multiply_part(p, part, scratch, reports ? &call : nullptr);
  }
}

template <class T>
void multiply_floating(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  T* scratch = reinterpret_cast<T*>(call.scratch);
  const T* bias = dense_bias(call.in[2], scratch);
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    for (int64_t block = p.tasks.begin(task); block < p.tasks.end(task); ++block) {
      multiply_block(p, call, bias, block, scratch + p.partial_sums,
                     scratch + p.shared_size + worker * p.worker_size);
    }
  });
  add_shares(call.out[0], call.out[0].as<T>(), scratch + p.partial_sums, p.shares.count - 1);
}

template <class T>
void multiply_integers(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Array& bias = call.in[2];
  const int64_t grain = ceil_div(kTaskWork, p.columns * (p.depth + 1));
  parallel_for(p.batches * p.rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T *a = call.in[0].as<T>() + row % p.rows * p.a_row, *b = call.in[1].as<T>();
      p.seek(row / p.rows, a, b);
      for (int64_t j = 0; j < p.columns; ++j) {
        // Unsigned, so that overflow wraps.
        uint64_t sum = bias.defined ? bias.as<T>()[j * bias.strides[0]] : 0;
        for (int64_t k = 0; k < p.depth; ++k) {
          sum += static_cast<uint64_t>(a[k * p.a_step]) * b[k * p.b_step + j * p.b_column];
        }
        call.out[0].as<T>()[row * p.columns + j] = static_cast<T>(sum);
      }
    }
  });
}

std::shared_ptr<const Prepared> prepare(const Call& call) {
  if (call.out[0].numel() == 0) return std::make_shared<Plan>(call);
  if (is_half(call.in[0].dtype)) return plan_halves(call);
  return dispatch(call.out[0].dtype, [&]<class T>() {
    auto plan = std::make_shared<Plan>(call);
    if constexpr (std::is_floating_point_v<T>) {
      plan_floating<T>(*plan, call);
      plan->run = multiply_floating<T>;
    } else {
      plan->run = multiply_integers<T>;
    }
    return plan;
  });
}

void run(const Call& call) { call.prepared_as<MatmulPlan>().run(call); }

}  // namespace

static const Registration kernels([] {
  register_kernel("matmul", DeviceType::CPU, {run, prepare, kAllDTypes});
});

}  // namespace mg::cpu
