#include <algorithm>

#include "core/error.h"
#include "core/kernel.h"
#include "cpu/thread_pool.h"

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

void nll_loss_backward(const Call& call) {
  const Array &grad = call.in[0], &target = call.in[1], &weight = call.in[2], &out = call.out[0];
  const Reduction reduction = call.attrs[kNllLoss.reduction];
  const int64_t ignored = call.attrs[kNllLoss.ignore_index];
  const int64_t classes = out.shape[1], grad_stride = grad.rank() ? grad.strides[0] : 0;
  dispatch_floating(out.dtype, [&]<class T>() {
    const T divisor = reduction == Reduction::Mean ? *call.in[3].as<T>() : 1;
    parallel_for(out.shape[0], kGrain / (classes + 1) + 1, [&](int64_t begin, int64_t end) {
      std::fill(out.as<T>() + begin * classes, out.as<T>() + end * classes, T{0});
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = target.as<int64_t>()[row * target.strides[0]];
        if (label == ignored || label < 0 || label >= classes) continue;
        out.as<T>()[row * classes + label] =
            -(grad.as<T>()[row * grad_stride] / divisor) * weight_of<T>(weight, label);
      }
    });
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("nll_loss", DeviceType::CPU, {nll_loss});
  register_kernel("nll_loss_backward", DeviceType::CPU, {nll_loss_backward});
});

}  // namespace mg::cpu
