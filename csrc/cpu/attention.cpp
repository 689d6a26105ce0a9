// One head and one panel of queries at a time, with all keys. With P the weights, a row per key,
// and G the gradient of the result:
//   P = softmax(K Q')    result = P' V    dV += P G    dP = V G'    dQ = dS' K    dK += dS Q
// where dS is dP taken back through the softmax. The backward pass computes P again.

#include "cpu/simd/attention.h"

#include "core/kernel.h"
#include "cpu/blocking.h"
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
  // Scratch in elements: that of each worker, and then those sums.
  int64_t worker_size = 0, weights, spare, transposed, keys, values, rows;
  int64_t sums_size = 0, sums[2];
};

// Some rows of one head.
template <class T>
struct Rows {
  T* data;
  int64_t count, width, stride, step;

  Rows(const Array& x, int64_t head)
      : data(x.as<T>() + head / x.shape[1] * x.strides[0] + head % x.shape[1] * x.strides[1]),
        count(x.shape[2]),
        width(x.shape[3]),
        stride(x.strides[2]),
        step(x.strides[3]) {}

  Rows part(int64_t first, int64_t length) const {
    Rows rows = *this;
    rows.data += first * stride;
    rows.count = length;
    return rows;
  }

  // With a step of 1 and, if `adjacent`, no gaps between rows: in place, or copied to `spare`.
  Rows dense(T* spare, bool adjacent = false) const {
    if (step == 1 && (stride == width || !adjacent)) return *this;
    copy_block(BlockCopy<T>{spare, data, {}, {count, width, stride}, {width, 1, step}});
    Rows rows = *this;
    rows.data = spare, rows.stride = width, rows.step = 1;
    return rows;
  }

  // To `width` rows that are `pitch` apart, and padded with zeros.
  void transpose_to(T* to, int64_t pitch) const {
    if (count < pitch) std::fill_n(to, width * pitch, T{});
    if (width) copy_block(BlockCopy<T>{to, data, {}, {width, pitch, step}, {count, 1, stride}});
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

  const int64_t pitch = round_up(p.blocks.size, loops.lanes);
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  for (int64_t* scores : {&p.weights, &p.spare})
    *scores = reserve<T>(p.worker_size, k.shape[2] * pitch);
  for (int64_t* copy : {&p.keys, &p.values}) *copy = reserve<T>(p.worker_size, k.shape[2] * width);
  for (int64_t* copy : {&p.transposed, &p.rows}) *copy = reserve<T>(p.worker_size, pitch * width);
  for (size_t i = 1; i < call.out.size(); ++i) {
    p.sums[i - 1] = reserve<T>(p.sums_size, (p.shares - 1) * call.out[i].numel());
  }
  p.scratch_bytes = (p.workers * p.worker_size + p.sums_size) * sizeof(T);
  return plan;
}

// What a share adds to output 1 or 2 of the backward pass.
template <class T>
Rows<T> sums_of(const Call& call, size_t output, int64_t head, int64_t share) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  Rows<T> sums(call.out[output], head);
  if (share == 0) return sums;
  sums.data = reinterpret_cast<T*>(call.scratch) + p.workers * p.worker_size + p.sums[output - 1] +
              ((share - 1) * p.heads + head) * sums.count * sums.width;
  sums.stride = sums.width;
  return sums;
}

template <class T>
void attend_in_head(const Call& call, int64_t head, int64_t share, T* scratch) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  const ProductLoops<T>& loops = product_loops<T>();
  const AttentionLoops<T>& softmax = loops_for<T>(attention_table());
  const int64_t pitch = round_up(p.blocks.size, loops.lanes);
  const bool causal = call.attrs[kAttention.is_causal], forward = call.out.size() == 1;
  // Rows that lie between those of other heads would fill only some of the cache's sets.
  const bool reused = p.blocks.count >= 4 * p.shares;
  const Rows<T> k = Rows<T>(call.in[1], head).dense(scratch + p.keys, reused);
  const Rows<T> v = Rows<T>(call.in[2], head).dense(scratch + p.values, reused);
  for (size_t i = 1; i < call.out.size(); ++i) {
    const Rows<T> sums = sums_of<T>(call, i, head, share);
    for (int64_t row = 0; row < sums.count; ++row)
      std::fill_n(sums.data + row * sums.stride, sums.width, T{});
  }

  for (int64_t block = share; block < p.blocks.count; block += p.shares) {
    const int64_t first = p.blocks.begin(block), count = p.blocks.length(block);
    if (count == 0) return;
    const auto own = [&](const Array& x) { return Rows<T>(x, head).part(first, count); };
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
    const auto compare = [&](const Rows<T>& by_key, Rows<T> by_query, T* scores) {
      // A few queries would leave most lanes empty, so the width takes their place.
      const bool few = 4 * count <= loops.lanes && by_key.width >= loops.lanes;
      if (few) {
        by_query = by_query.dense(scratch + p.transposed);
        std::fill_n(scores, s.keys * pitch, T{});
      } else {
        by_query.transpose_to(scratch + p.transposed, pitch);
      }
      for_each_slice([&](int64_t key, int64_t keys, int64_t query) {
        (few ? loops.inner
             : loops.outer)({.rows = keys,
                             .columns = few ? count : round_up(count, loops.lanes) - query,
                             .depth = by_key.width,
                             .a = by_key.data + key * by_key.stride,
                             .a_stride = by_key.stride,
                             .b = few ? by_query.data : scratch + p.transposed + query,
                             .b_stride = few ? by_query.stride : pitch,
                             .c = scores + key * pitch + query,
                             .c_stride = pitch});
      });
    };
    // to = scores' from, or with `add`, to += scores from
    const auto mix = [&](const Rows<T>& to, const T* scores, const Rows<T>& from, bool add) {
      for_each_slice([&](int64_t key, int64_t keys, int64_t query) {
        loops.outer({.rows = add ? keys : count - query,
                     .columns = to.width,
                     .depth = add ? count - query : keys,
                     .a = scores + key * pitch + query,
                     .a_stride = add ? pitch : 1,
                     .a_step = add ? 1 : pitch,
                     .b = from.data + (add ? query : key) * from.stride,
                     .b_stride = from.stride,
                     .c = to.data + (add ? key : query) * to.stride,
                     .c_stride = to.stride,
                     .accumulate = add || key > 0});
      });
    };

    T* const spare = scratch + p.spare;
    compare(k, own(call.in[0]), s.data);
    if (call.in[3].defined) own(call.in[3]).transpose_to(spare, pitch);
    softmax.weigh(s, call.in[3].defined ? spare : nullptr);
    if (forward) {
      mix(own(call.out[0]), s.data, v, false);
      continue;
    }
    mix(sums_of<T>(call, 2, head, share), s.data, own(call.in[4]).dense(scratch + p.rows, true),
        true);
    compare(v, own(call.in[4]), spare);
    softmax.weigh_backward(s, spare);
    mix(own(call.out[0]), spare, k, false);
    mix(sums_of<T>(call, 1, head, share), spare, own(call.in[0]).dense(scratch + p.rows, true),
        true);
  }
}

void run_attention(const Call& call) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  dispatch_floating(call.in[0].dtype, [&]<class T>() {
    parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
      for (int64_t i = p.tasks.begin(task); i < p.tasks.end(task); ++i) {
        attend_in_head(call, i / p.shares, i % p.shares,
                       reinterpret_cast<T*>(call.scratch) + worker * p.worker_size);
      }
    });
    if (p.sums_size == 0) return;
    parallel_tasks(2 * p.heads, p.workers, [&](int64_t task, int) {
      const Rows<T> to = sums_of<T>(call, 1 + task % 2, task / 2, 0);
      copy_block(BlockCopy<T>{.to = to.data,
                              .from = sums_of<T>(call, 1 + task % 2, task / 2, 1).data,
                              .planes = {p.shares - 1, 0, p.heads * to.count * to.width},
                              .rows = {to.count, to.stride, to.width},
                              .columns = {to.width, 1, 1},
                              .accumulate = true});
    });
  });
}

}  // namespace

static const Registration kernels([] {
  const auto prepare = [](const Call& call) {
    return dispatch_floating(call.in[0].dtype, [&]<class T>() { return plan_attention<T>(call); });
  };
  for (const char* name : {"attention", "attention_backward"}) {
    register_kernel(name, DeviceType::CPU, {run_attention, prepare});
  }
});

}  // namespace mg::cpu
