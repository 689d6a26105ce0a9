#include "cuda/teams.h"

namespace mg::cuda {
namespace {

template <class T>
struct Targets {
  __device__ int64_t label(int64_t row) const { return labels[row * label_step]; }
  __device__ T weight(int64_t label) const { return weights ? weights[label * weight_step] : 1; }

  const int64_t* labels;
  const T* weights;
  int64_t label_step, weight_step, classes;
  Reduction reduction;
  int64_t ignored;
};

template <class T>
Targets<T> targets_of(const Call& call, int64_t classes) {
  const Array &labels = call.in[1], &weights = call.in[2];
  return {labels.as<int64_t>(),
          weights.as<T>(),
          labels.strides[0],
          weights.defined ? weights.strides[0] : 0,
          classes,
          call.attrs[kNllLoss.reduction],
          call.attrs[kNllLoss.ignore_index]};
}

// The rows are one line.
template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    sum_losses(Teams teams, T* out, T* total_weight, const T* scores, int64_t row_step,
               int64_t class_step, Targets<T> t, Fault fault) {
  teams.for_each_share([&](Teams::Share share) {
    Sums sums;
    const bool whole = teams.sum(share, sums, [&](int64_t row) {
      const int64_t label = t.label(row);
      const bool counts = label != t.ignored && label >= 0 && label < t.classes;
      if (!counts && label != t.ignored) report(fault, label, t.classes);
      const T weight = counts ? t.weight(label) : 0;
      const T loss = weight != 0 ? -scores[row * row_step + label * class_step] * weight : 0;
      if (t.reduction == Reduction::None) out[row] = loss;
      return Sums{loss, weight};
    });
    if (!whole || !share.leads || share.part != 0) return;
    if (t.reduction != Reduction::None)
      *out = t.reduction == Reduction::Mean ? sums.first / sums.second : sums.first;
    *total_weight = sums.second;
  });
}

Teams teams_for(const Call& call) { return Teams(1, call.in[0].shape[0]).cut(); }

void nll_loss(const Call& call) {
  const Array& x = call.in[0];
  const Fault bad = fault(ErrorKind::Index, "nll_loss: target {} is out of range for {} classes");
  dispatch_floating(x.dtype, [&]<class T>() {
    teams_for(call).run(sum_losses<T>, call.scratch, call.out[0].as<T>(), call.out[1].as<T>(),
                        x.as<T>(), x.strides[0], x.strides[1], targets_of<T>(call, x.shape[1]),
                        bad);
  });
}

template <class T>
__global__ void spread_gradient(T* out, int64_t count, const T* grad, int64_t grad_step,
                                const T* total_weight, Targets<T> t) {
  for (int64_t i = first_thread(); i < count; i += all_threads()) {
    const int64_t row = i / t.classes, label = i % t.classes;
    const T divisor = t.reduction == Reduction::Mean ? *total_weight : 1;
    const bool chosen = label == t.label(row) && label != t.ignored;
    out[i] = chosen ? -(grad[row * grad_step] / divisor) * t.weight(label) : 0;
  }
}

void nll_loss_backward(const Call& call) {
  const Array &grad = call.in[0], &out = call.out[0];
  dispatch_floating(out.dtype, [&]<class T>() {
    launch(spread_gradient<T>, thread_each(out.numel()), out.as<T>(), out.numel(), grad.as<T>(),
           grad.rank() ? grad.strides[0] : 0, call.in[3].as<T>(),
           targets_of<T>(call, out.shape[1]));
  });
}

}  // namespace

static const Registration kernels([] {
  const auto prepare = [](const Call& call) { return teams_for(call).prepared(); };
  register_kernel("nll_loss", DeviceType::CUDA, {nll_loss, prepare});
  register_kernel("nll_loss_backward", DeviceType::CUDA, {nll_loss_backward});
});

}  // namespace mg::cuda
