// One head and one panel of queries at a time, with all keys. With P the weights, a row per key,
// and G the gradient of the result:
//   P = softmax(K Q')    result = P' V    dV += P G    dP = V G'    dQ = dS' K    dK += dS Q
// where dS is dP taken back through the softmax. The backward pass computes P again.

#include "cpu/simd/attention.h"

#include "cpu/blocking.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

struct AttentionPlan : Prepared {
  int64_t heads;  // of the whole batch
  Split blocks;   // of queries
  Split shares;   // of a head's blocks. Backward has one, as they all add to dK and dV.
  Split tasks;    // of heads times shares
  int workers;
  // Scratch of each worker, in elements.
  int64_t worker_size = 0, weights, spare, transposed, keys, values, rows;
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

  // As a Product's B: in place if its rows are whole vectors, and otherwise copied to `spare`.
  Rows readable(T* spare) const {
    const int64_t padded = round_up(width, product_loops<T>().lanes);
    if (step == 1 && padded == width) return *this;
    if (padded != width) std::fill_n(spare, count * padded, T{});
    copy_block(BlockCopy<T>{spare, data, {}, {count, padded, stride}, {width, 1, step}});
    Rows rows = *this;
    rows.data = spare, rows.stride = padded, rows.step = 1;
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
  p.shares = Split::into(p.blocks.count, call.out.size() == 1 ? p.blocks.count : 1);
  const double work = 1.0 * p.heads * q.shape[2] * k.shape[2] * (q.shape[3] + v.shape[3] + 32);
  p.tasks = Split::into(p.heads * p.shares.count,
                        std::clamp<double>(work / kTaskWork, 1, 16 * num_threads()));
  p.workers = std::min<int64_t>(p.tasks.count, num_threads());

  const int64_t pitch = round_up(p.blocks.size, loops.lanes);
  const int64_t width = round_up(std::max(q.shape[3], v.shape[3]), loops.lanes);
  for (int64_t* scores : {&p.weights, &p.spare})
    *scores = reserve<T>(p.worker_size, k.shape[2] * pitch);
  for (int64_t* copy : {&p.keys, &p.values}) *copy = reserve<T>(p.worker_size, k.shape[2] * width);
  for (int64_t* copy : {&p.transposed, &p.rows}) *copy = reserve<T>(p.worker_size, pitch * width);
  p.scratch_bytes = p.workers * p.worker_size * sizeof(T);
  return plan;
}

template <class T>
void attend_in_head(const Call& call, int64_t head, int64_t share, T* scratch) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  const ProductLoops<T>& loops = product_loops<T>();
  const AttentionLoops<T>& softmax = loops_for<T>(attention_table());
  const int64_t pitch = round_up(p.blocks.size, loops.lanes);
  const bool causal = call.attrs.integer(0), forward = call.out.size() == 1;
  const Rows<T> k(call.in[1], head), v(call.in[2], head);
  const Rows<T> mixed = forward ? v.readable(scratch + p.values) : k.readable(scratch + p.keys);
  for (size_t i = 1; i < call.out.size(); ++i) {
    const Rows<T> sums(call.out[i], head);
    for (int64_t row = 0; row < sums.count; ++row)
      std::fill_n(sums.data + row * sums.stride, sums.width, T{});
  }

  for (int64_t block = p.shares.begin(share); block < p.shares.end(share); ++block) {
    const int64_t first = p.blocks.begin(block), count = p.blocks.length(block);
    if (count == 0) return;
    const auto own = [&](const Array& x) { return Rows<T>(x, head).part(first, count); };
    const Scores<T> s = {.data = scratch + p.weights,
                         .keys = causal ? std::min(k.count, first + count) : k.count,
                         .queries = count,
                         .pitch = pitch,
                         .scale = T(call.attrs.real(0)),
                         .visible = causal ? first + 1 : k.count};
    // scores = by_key by_query'
    const auto compare = [&](const Rows<T>& by_key, const Rows<T>& by_query, T* scores) {
      by_query.transpose_to(scratch + p.transposed, pitch);
      loops.outer({.rows = s.keys,
                   .columns = round_up(count, loops.lanes),
                   .depth = by_key.width,
                   .a = by_key.data,
                   .a_stride = by_key.stride,
                   .a_step = by_key.step,
                   .b = scratch + p.transposed,
                   .b_stride = pitch,
                   .c = scores,
                   .c_stride = pitch});
    };
    // to = scores' mixed, or with `add`, to += scores from
    const auto mix = [&](const Rows<T>& to, const T* scores, const Rows<T>& from, bool add) {
      loops.outer({.rows = add ? s.keys : count,
                   .columns = to.width,
                   .depth = add ? count : s.keys,
                   .a = scores,
                   .a_stride = add ? pitch : 1,
                   .a_step = add ? 1 : pitch,
                   .b = from.data,
                   .b_stride = from.stride,
                   .c = to.data,
                   .c_stride = to.stride,
                   .accumulate = add});
    };

    T* const spare = scratch + p.spare;
    compare(k, own(call.in[0]), s.data);
    if (call.in[3].defined) own(call.in[3]).transpose_to(spare, pitch);
    softmax.weigh(s, call.in[3].defined ? spare : nullptr);
    if (forward) {
      mix(own(call.out[0]), s.data, mixed, false);
      continue;
    }
    mix(Rows<T>(call.out[2], head), s.data, own(call.in[4]).readable(scratch + p.rows), true);
    compare(v, own(call.in[4]), spare);
    softmax.weigh_backward(s, spare);
    mix(own(call.out[0]), spare, mixed, false);
    mix(Rows<T>(call.out[1], head), spare, own(call.in[0]).readable(scratch + p.rows), true);
  }
}

void run_attention(const Call& call) {
  const AttentionPlan& p = call.prepared_as<AttentionPlan>();
  dispatch_floating(call.in[0].dtype, [&]<class T>() {
    parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
      for (int64_t i = p.tasks.begin(task); i < p.tasks.end(task); ++i) {
        attend_in_head(call, i / p.shares.count, i % p.shares.count,
                       reinterpret_cast<T*>(call.scratch) + worker * p.worker_size);
      }
    });
  });
}

}  // namespace

void register_attention_kernels() {
  const auto prepare = [](const Call& call) {
    return dispatch_floating(call.in[0].dtype, [&]<class T>() { return plan_attention<T>(call); });
  };
  for (const char* name : {"attention", "attention_backward"}) {
    register_kernel(name, DeviceType::CPU, {run_attention, prepare});
  }
}

}  // namespace mg::cpu
