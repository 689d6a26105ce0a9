#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/kernel.h"
#include "cpu/blocking.h"
#include "cpu/simd/softmax.h"

namespace mg::cpu {
namespace {

// Elements of the gradient per task: clearing them takes several times as long as a hand-over.
constexpr int64_t kGrain = 1 << 16;

template <class T>
T weight_of(const Array& weight, int64_t label) {
  return weight.defined ? weight.as<T>()[label * weight.strides[0]] : 1;
}

void nll_loss(const Call& call) {
  const Array &logp = call.in[0], &target = call.in[1], &weight = call.in[2];
  const Reduction reduction = call.attrs[kNllLoss.reduction];
  const int64_t ignored = call.attrs[kNllLoss.ignore_index];
  const int64_t rows = logp.shape[0], classes = logp.shape[1];
  dispatch_floating(logp.dtype, [&]<class T>() {
    T* out = call.out[0].as<T>();
    double total = 0, total_weight = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t label = target.as<int64_t>()[row * target.strides[0]];
      T loss = 0;
      if (label != ignored) {
        if (label < 0 || label >= classes) {
          fail<ErrorKind::Index>("nll_loss: target ", label, " is out of range for ", classes,
                                 " classes");
        }
        const T scale = weight_of<T>(weight, label);
        if (scale != 0)
          loss = -logp.as<T>()[row * logp.strides[0] + label * logp.strides[1]] * scale;
        total += loss;
        total_weight += scale;
      }
      if (reduction == Reduction::None) out[row] = loss;
    }
    if (reduction != Reduction::None)
      *out = static_cast<T>(reduction == Reduction::Mean ? total / total_weight : total);
    *call.out[1].as<T>() = static_cast<T>(total_weight);
  });
}

// The gradient of the log-probability of a row's target, whose label is -1 if there is none.
template <class T>
std::pair<int64_t, T> gradient_at(const Call& call, int64_t row) {
  const Array &grad = call.in[0], &target = call.in[1];
  const int64_t label = target.as<int64_t>()[row * target.strides[0]];
  if (label == call.attrs[kNllLoss.ignore_index] || label < 0 || label >= call.out[0].shape[1])
    return {-1, 0};
  const T divisor = call.attrs[kNllLoss.reduction] == Reduction::Mean ? *call.in[3].as<T>() : 1;
  const T own = grad.as<T>()[grad.rank() ? row * grad.strides[0] : 0];
  return {label, -(own / divisor) * weight_of<T>(call.in[2], label)};
}

void nll_loss_backward(const Call& call) {
  const Array& out = call.out[0];
  const int64_t classes = out.shape[1];
  dispatch_floating(out.dtype, [&]<class T>() {
    parallel_for(out.shape[0], kGrain / (classes + 1) + 1, [&](int64_t begin, int64_t end) {
      std::fill(out.as<T>() + begin * classes, out.as<T>() + end * classes, T{0});
      for (int64_t row = begin; row < end; ++row) {
        if (const auto [label, value] = gradient_at<T>(call, row); label >= 0)
          out.as<T>()[row * classes + label] = value;
      }
    });
  });
}

// ---- The two halves of cross-entropy in a plan. Each worker has room for a row. ----

struct RowPlan : Prepared {
  int workers = num_threads();
  int64_t room;
};

template <int kScores>
std::shared_ptr<const Prepared> prepare_rows(const Call& call) {
  auto plan = std::make_shared<RowPlan>();
  const Array& x = call.in[kScores];
  plan->room = is_half(x.dtype) ? round_up(x.shape[1], kMostLanes) : 0;
  plan->scratch_bytes = plan->workers * plan->room * sizeof(float);
  return plan;
}

// Calls body(row, its scores, those of the next row, room).
template <class T>
void for_each_row(const Call& call, const Array& x, const auto& body) {
  const RowPlan& p = call.prepared_as<RowPlan>();
  const int64_t classes = x.shape[1];
  const Split parts = Split::at_most(x.shape[0], kGrain / classes);
  parallel_tasks(parts.count, p.workers, [&](int64_t part, int worker) {
    T* const room = reinterpret_cast<T*>(call.scratch) + worker * p.room;
    for (int64_t row = parts.begin(part); row < parts.end(part); ++row) {
      const Elements scores = Elements(x) + row * classes;
      if (p.room) read_block(room, scores, {}, {}, {classes, 1, 1});
      const bool has_next = row + (p.room ? 2 : 1) < x.shape[0];
      const T* const own = p.room ? room : scores.as<T>();
      body(row, own, has_next ? (scores + classes).as<T>() : own, room);
    }
  });
}

void log_softmax_at(const Call& call) {
  const Array &x = call.in[0], &target = call.in[1];
  dispatch_floating(widened(x.dtype), [&]<class T>() {
    for_each_row<T>(call, x, [&](int64_t row, const T* scores, const T* next, T*) {
      T* const norms = call.out[1].as<T>() + 2 * row;
      loops_for<T>(softmax_loops()).measure(scores, x.shape[1], norms, next);
      const int64_t label = target.as<int64_t>()[row * target.strides[0]];
      const T score = scores[label >= 0 && label < x.shape[1] ? label : 0];
      call.out[0].as<T>()[row] = (score == INFINITY ? 0 : score - norms[0]) - norms[1];
    });
  });
}

void cross_entropy_backward(const Call& call) {
  const Array &x = call.in[4], &out = call.out[0];
  const int64_t classes = x.shape[1];
  dispatch_floating(widened(x.dtype), [&]<class T>() {
    for_each_row<T>(call, x, [&](int64_t row, const T* scores, const T* next, T* room) {
      const auto [label, value] = gradient_at<T>(call, row);
      T* const grad = is_half(out.dtype) ? room : out.as<T>() + row * classes;
      // A row that no loss uses gets no gradient, even if it is all masked.
      if (value == 0) {
        std::fill_n(grad, classes, T{0});
      } else {
        const T* const norms = call.in[5].as<T>() + 2 * row;
        loops_for<T>(softmax_loops()).spread(grad, scores, classes, norms, value, next);
        grad[label] += value;
      }
      if (is_half(out.dtype))
        write_block(Elements(out) + row * classes, grad, {}, {}, {classes, 1, 1});
    });
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("nll_loss", DeviceType::CPU, {nll_loss});
  register_kernel("nll_loss_backward", DeviceType::CPU, {nll_loss_backward});
  register_kernel("log_softmax_at", DeviceType::CPU, {log_softmax_at, prepare_rows<0>});
  register_kernel("cross_entropy_backward", DeviceType::CPU,
                  {cross_entropy_backward, prepare_rows<4>});
});

}  // namespace mg::cpu
