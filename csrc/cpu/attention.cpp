// One head and one panel of queries at a time, with all keys. With P the weights, a row per key,
// and G the gradient of the result:
//   P = softmax(K Q')    result = P' V    dV += P G    dP = V G'    dQ = dS' K    dK += dS Q
// where dS is dP taken back through the softmax. The backward pass computes P again. Dropout masks
// dP, and P where it is multiplied.

#include "cpu/simd/attention.h"

#include "core/kernel.h"
#include "cpu/blocking.h"
#include "cpu/elementwise.h"
#include "cpu/random.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Keys multiplied at a time, such that their scores and values stay in L1. Half of it is a whole
// number of vectors.
constexpr int64_t kKeySlice = 64;

struct AttentionPlan : Prepared {
  int64_t heads;  // of the whole batch
  Split blocks;   // of queries
  // A head's blocks are dealt out in turn to this many shares. In the backward pass, each but the
  // first adds to a dK and dV of its own, so their number must not depend on the threads.
  int64_t shares;
  Split tasks;  // of heads times shares
  int workers;
  bool rounds;  // the results are 16-bit floats, so all sums are made in scratch
  bool pairs;   // the products along the width take pairs of bfloat16
  double dropout = 0;
  Loop multiply;
  // Scratch in elements: that of each worker, and then those sums.
  int64_t worker_size = 0, weights, spare, mask, transposed, keys, values, wide_keys, rows, result;
  int64_t sums_size = 0, sums[2];
};

// Some rows of one head.
struct Rows {
  Elements data;
  int64_t count, width, stride, step = 1;

  static Rows of(const Array& x, int64_t head) {
    return {Elements(x) + (head / x.shape[1] * x.strides[0] + head % x.shape[1] * x.strides[1]),
            x.shape[2], x.shape[3], x.strides[2], x.strides[3]};
  }

  Rows part(int64_t first, int64_t length) const {
    return {data + first * stride, length, width, stride, step};
  }
  Rows paired(bool wanted) const {
    return wanted ? Rows{{data.data, data.dtype, step}, count, width / 2, stride, 2 * step} : *this;
  }

  // Of T, with a step of 1 and, if `adjacent`, no gaps between rows: in place, or copied to
  // `spare`.
  template <class T>
  Rows dense(T* spare, bool adjacent = false) const {
    if (step == 1 && (stride == width || !adjacent) && !is_half(data.dtype)) return *this;
    read_block(spare, data, {}, {count, width, stride}, {width, 1, step});
    return {spare, count, width, width};
  }

  // To `width` rows that are `pitch` apart, and padded with zeros.
  template <class T>
  void transpose_to(T* to, int64_t pitch) const {
    if (count < pitch) std::fill_n(to, width * pitch, T{});
    if (width) read_block(to, data, {}, {width, pitch, step}, {count, 1, stride});
  }

  template <class T>
  void take(const T* sums) const {
    write_block(data, sums, {}, {count, stride, width}, {width, 1, 1});
  }
};

template <class T>
std::shared_ptr<const Prepared> plan_attention(const Call& call) {
  const Array &q = call.in[0], &k = call.in[1], &v = call.in[2];
  const ProductLoops<T>& loops = product_loops<T>();
  auto plan = std::make_shared<AttentionPlan>();
  AttentionPlan& p = *plan;
  p.heads = q.shape[0] * q.shape[1];
  p.blocks = Split::at_most(q.shape[2], 64, loops.lanes);
  const bool forward = call.out.size() == 1;
  const int64_t wanted = ceil_div(forward ? 4 * num_threads() : 8, std::max<int64_t>(p.heads, 1));
  p.shares = std::clamp<int64_t>(forward ? p.blocks.count : p.blocks.count / 2, 1, wanted);
  const double work = p.heads * (q.shape[2] + 8.0) * k.shape[2] * (q.shape[3] + v.shape[3] + 32);
  p.tasks =
      Split::into(p.heads * p.shares, std::clamp<double>(work / kTaskWork, 1, 16 * num_threads()));
  p.workers = std::min<int64_t>(p.tasks.count, num_threads());

  const auto has_pairs = [](const Array& x) { return x.shape[3] % 2 == 0 && x.strides[3] > 0; };
  p.rounds = is_half(q.dtype);
  p.pairs = q.dtype == DType::BFloat16 && has_pair_products() && has_pairs(q) && has_pairs(k) &&
            (forward || (has_pairs(v) && has_pairs(call.in[4])));
  if (call.in.size() > 4 && call.in.back().defined) p.dropout = call.attrs[kDropoutAttention.p];
  p.multiply = find_loop("mul", widened(q.dtype), widened(q.dtype));

  const int64_t pitch = round_up(p.blocks.size, loops.lanes);
  p.mask = reserve<T>(p.worker_size, (p.dropout > 0) * k.shape[2] * pitch);
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  for (int64_t* scores : {&p.weights, &p.spare})
    *scores = reserve<T>(p.worker_size, k.shape[2] * pitch);
  for (int64_t* copy : {&p.keys, &p.values, &p.wide_keys})
    *copy = reserve<T>(p.worker_size, k.shape[2] * width);
  for (int64_t* copy : {&p.transposed, &p.rows, &p.result})
    *copy = reserve<T>(p.worker_size, pitch * width);
  for (size_t i = 1; i < call.out.size(); ++i) {
    p.sums[i - 1] = reserve<T>(p.sums_size, (p.shares - !p.rounds) * call.out[i].numel());
  }
  p.scratch_bytes = (p.workers * p.worker_size + p.sums_size) * sizeof(T);
  return plan;
}

// What a share adds to output 1 or 2 of the backward pass.
template <class T>
Rows sums_of(const Call& call, size_t output, int64_t head, int64_t share) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  const Rows own = Rows::of(call.out[output], head);
  if (share == 0 && !p.rounds) return own;
  T* const sums =
      reinterpret_cast<T*>(call.scratch) + p.workers * p.worker_size + p.sums[output - 1];
  return {sums + ((share - !p.rounds) * p.heads + head) * own.count * own.width, own.count,
          own.width, own.width};
}

template <class T>
void finish_sums(const Call& call, size_t output, int64_t head) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  const Rows to = sums_of<T>(call, output, head, 0);
  copy_block(
      BlockCopy<T>{.to = to.data.as<T>(),
                   .from = sums_of<T>(call, output, head, p.shares > 1).data.template as<T>(),
                   .planes = {p.shares - 1, 0, p.heads * to.count * to.width},
                   .rows = {to.count, to.stride, to.width},
                   .columns = {to.width, 1, 1},
                   .accumulate = true});
  if (p.rounds) Rows::of(call.out[output], head).take(to.data.as<T>());
}

template <class T>
void attend_in_head(const Call& call, int64_t head, int64_t share, T* scratch) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  const ProductLoops<T>&loops = product_loops<T>(), &along_width = product_loops<T>(p.pairs);
  const AttentionLoops<T>& softmax = loops_for<T>(attention_table());
  const int64_t pitch = round_up(p.blocks.size, loops.lanes);
  const bool causal = call.attrs[kAttention.is_causal], forward = call.out.size() == 1;
  // Rows that lie between those of other heads would fill only some of the cache's sets.
  const bool reused = p.blocks.count >= 4 * p.shares;
  const Rows k = Rows::of(call.in[1], head).paired(p.pairs).dense(scratch + p.keys, reused);
  const Rows v =
      Rows::of(call.in[2], head).paired(p.pairs && !forward).dense(scratch + p.values, reused);
  const Rows wide_k =
      p.pairs && !forward ? Rows::of(call.in[1], head).dense(scratch + p.wide_keys) : k;
  for (size_t i = 1; i < call.out.size(); ++i) {
    const Rows sums = sums_of<T>(call, i, head, share);
    for (int64_t row = 0; row < sums.count; ++row)
      std::fill_n(sums.data.as<T>() + row * sums.stride, sums.width, T{});
  }

  // Heads lie between each other, in runs too short for the processor to foresee. So each of the
  // first products fetches two operands of the next head.
  Wanted wanted;
  size_t fetched = 0;
  const auto next_operand = [&]() -> Wanted* {
    const size_t count = call.in.size() + call.out.size();
    for (wanted = {}; wanted.count < 2 && head + 1 < p.heads && fetched < count; ++fetched) {
      const Array& a =
          fetched < call.in.size() ? call.in[fetched] : call.out[fetched - call.in.size()];
      if (a.rank() != 4 || a.strides[3] != 1 || a.strides[1] == 0 || p.shares > 1) continue;
      const Rows rows = Rows::of(a, head + 1);
      want(wanted, rows.data, rows.width, rows.count, rows.stride);
    }
    return &wanted;
  };

  for (int64_t block = share; block < p.blocks.count; block += p.shares) {
    const int64_t first = p.blocks.begin(block), count = p.blocks.length(block);
    if (count == 0) return;
    const auto own = [&](const Array& x) { return Rows::of(x, head).part(first, count); };
    const Scores<T> s = {.data = scratch + p.weights,
                         .keys = causal ? std::min(k.count, first + count) : k.count,
                         .queries = count,
                         .pitch = pitch,
                         .scale = call.attrs[kAttention.scale].to<T>(),
                         .visible = causal ? first + 1 : k.count};
    // Calls body(first key, keys, first query) on slices of the keys. On the diagonal they are
    // shorter, and leave out the queries that see none of their keys.
    const auto for_each_slice = [&](const auto& body) {
      int64_t key = 0;
      do {
        const int64_t before = causal ? first - key : s.keys;
        const int64_t keys =
            std::min(s.keys - key, before > 0 ? std::min(before, kKeySlice) : kKeySlice / 2);
        body(key, keys, std::max<int64_t>(-before, 0));
        key += keys;
      } while (key < s.keys);
    };
    // scores = by_key by_query'
    const auto compare = [&](const Rows& by_key, Rows by_query, T* scores) {
      // A few queries would leave most lanes empty, so the width takes their place.
      const bool few = 4 * count <= loops.lanes && by_key.width >= loops.lanes;
      if (few) {
        by_query = by_query.dense(scratch + p.transposed);
        std::fill_n(scores, s.keys * pitch, T{});
      } else {
        by_query.transpose_to(scratch + p.transposed, pitch);
      }
      for_each_slice([&](int64_t key, int64_t keys, int64_t query) {
        (few ? along_width.inner : along_width.outer)(
            {.rows = keys,
             .columns = few ? count : round_up(count, loops.lanes) - query,
             .depth = by_key.width,
             .a = by_key.data.as<T>() + key * by_key.stride,
             .a_stride = by_key.stride,
             .b = few ? by_query.data.as<T>() : scratch + p.transposed + query,
             .b_stride = few ? by_query.stride : pitch,
             .c = scores + key * pitch + query,
             .c_stride = pitch,
             .wanted = next_operand()});
      });
    };
    // to = scores' from, or with `add`, to += scores from
    const auto mix = [&](const Rows& to, const T* scores, const Rows& from, bool add) {
      for_each_slice([&](int64_t key, int64_t keys, int64_t query) {
        loops.outer({.rows = add ? keys : count - query,
                     .columns = to.width,
                     .depth = add ? count - query : keys,
                     .a = scores + key * pitch + query,
                     .a_stride = add ? pitch : 1,
                     .a_step = add ? 1 : pitch,
                     .b = from.data.as<T>() + (add ? query : key) * from.stride,
                     .b_stride = from.stride,
                     .c = to.data.as<T>() + (add ? key : query) * to.stride,
                     .c_stride = to.stride,
                     .accumulate = add || key > 0,
                     .wanted = next_operand()});
      });
    };

    const auto mix_result = [&](const T* scores, const Rows& from) {
      const Rows result = own(call.out[0]);
      mix(p.rounds ? Rows{scratch + p.result, count, result.width, result.width} : result, scores,
          from, false);
      if (p.rounds) result.take(scratch + p.result);
    };
    const auto masked = [&](T* to, T* scores) {
      if (p.dropout == 0 || s.keys == 0) return scores;
      const Block blocks[] = {dense_block(to, sizeof(T), 0), dense_block(scores, sizeof(T), 0),
                              dense_block(scratch + p.mask, sizeof(T), 0)};
      p.multiply(blocks, 1, s.keys * pitch);
      return to;
    };

    T* const spare = scratch + p.spare;
    if (p.dropout > 0) {
      std::fill_n(spare, count * k.count, T{1});
      drop(spare, spare, (head * p.blocks.total + first) * k.count, count * k.count, call.in.back(),
           p.dropout);
      Rows{spare, count, s.keys, k.count}.transpose_to(scratch + p.mask, pitch);
    }
    compare(k, own(call.in[0]).paired(p.pairs), s.data);
    if (call.in[3].defined) own(call.in[3]).transpose_to(spare, pitch);
    softmax.weigh(s, call.in[3].defined ? spare : nullptr);
    if (forward) {
      mix_result(masked(s.data, s.data), v);
      continue;
    }
    mix(sums_of<T>(call, 2, head, share), masked(spare, s.data),
        own(call.in[4]).dense(scratch + p.rows, true), true);
    compare(v, own(call.in[4]).paired(p.pairs), spare);
    softmax.weigh_backward(s, masked(spare, spare));
    mix_result(spare, wide_k);
    mix(sums_of<T>(call, 1, head, share), spare, own(call.in[0]).dense(scratch + p.rows, true),
        true);
  }
}

void run_attention(const Call& call) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  dispatch_floating(widened(call.in[0].dtype), [&]<class T>() {
    parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
      for (int64_t i = p.tasks.begin(task); i < p.tasks.end(task); ++i) {
        attend_in_head(call, i / p.shares, i % p.shares,
                       reinterpret_cast<T*>(call.scratch) + worker * p.worker_size);
        for (size_t n = 1; p.rounds && p.shares == 1 && n < call.out.size(); ++n)
          finish_sums<T>(call, n, i);
      }
    });
    if (p.sums_size == 0 || p.shares == 1) return;
    parallel_tasks(2 * p.heads, p.workers,
                   [&](int64_t task, int) { finish_sums<T>(call, 1 + task % 2, task / 2); });
  });
}

}  // namespace

static const Registration kernels([] {
  const auto prepare = [](const Call& call) {
    return dispatch_floating(widened(call.in[0].dtype),
                             [&]<class T>() { return plan_attention<T>(call); });
  };
  for (const char* name : {"attention", "dropout_attention", "attention_backward"}) {
    register_kernel(name, DeviceType::CPU, {run_attention, prepare, kAllDTypes});
  }
});

}  // namespace mg::cpu
