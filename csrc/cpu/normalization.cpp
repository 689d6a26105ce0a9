#include "cpu/simd/normalization.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/kernel.h"
#include "core/rescaling.h"
#include "cpu/axes.h"
#include "cpu/blocked.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Elements per task: about 10 us of work, against 1 us to hand it to another thread.
constexpr int64_t kGrain = 1 << 15;
// These two keep the partial sums few and small beside the data.
constexpr int64_t kMostParts = 64;
constexpr int64_t kLeastPerPart = 64;

template <class T>
const ChannelLoops<T>& norm_loops() {
  return loops_for<T>(normalization_loops());
}

template <class T>
T largest_size(const T* x, int64_t count, T largest = 0) {
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(x[i]));
  return largest;
}

bool same_layout(const Array& a, const Array& b) {
  for (int d = 0; d < a.rank(); ++d) {
    if (a.shape[d] != 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

// The result as a dense [rows, channels, inner] array, cut into tasks of part_rows by width.
// Scratch holds two sums per part and channel, six coefficients per channel, then a gradient.
struct Blocking : Prepared {
  int64_t rows, channels, inner, part_rows, width;
  size_t coefficients_at, grad_at;

  int64_t parts(int64_t rows_used) const { return ceil_div(rows_used, part_rows); }

  // Calls body(part, first channel, offset, block) on the first `rows_used` rows.
  void for_each_block(int64_t rows_used, const auto& body) const {
    const int64_t groups = ceil_div(channels, width), row_stride = channels * inner;
    const int workers = rows_used * row_stride > kGrain ? num_threads() : 1;
    parallel_tasks(parts(rows_used) * groups, workers, [&](int64_t task, int) {
      const int64_t part = task / groups, row = part * part_rows, c = task % groups * width;
      body(part, c, row * row_stride + c * inner,
           ChannelBlock{std::min(part_rows, rows_used - row), row_stride,
                        std::min(width, channels - c), inner});
    });
  }
};

template <bool backward>
std::shared_ptr<const Prepared> prepare(const Call& call) {
  const Array& out = call.out[0];
  auto b = std::make_shared<Blocking>();
  b->channels = out.shape[1];
  const int64_t per_channel = out.numel() / std::max<int64_t>(b->channels, 1);
  b->inner = per_channel > 0 && out.is_contiguous() ? per_channel / out.shape[0] : 1;
  b->rows = per_channel / b->inner;
  const int64_t least_rows =
      std::max(ceil_div(kLeastPerPart, b->inner), ceil_div(b->rows, kMostParts));
  b->width =
      std::max<int64_t>(std::min(kGrain / std::max(b->inner, kLeastPerPart), b->channels), 1);
  b->part_rows = std::max(kGrain / (b->width * b->inner), least_rows);

  const int64_t item = item_size(out.dtype);
  b->coefficients_at = std::max<int64_t>(b->parts(b->rows), 1) * 2 * b->channels * sizeof(double);
  b->scratch_bytes = b->grad_at = b->coefficients_at + b->channels * (sizeof(double) + 5 * item);
  if (backward && !same_layout(call.in[0], out)) b->scratch_bytes += out.numel() * item;
  return b;
}

template <class T>
class BatchNorm {
 public:
  explicit BatchNorm(const Call& call) : call_(call) {}

  void forward() {
    const T* x = in_result_layout(call_.in[0], out_.data);
    T *mean = call_.out[1].as<T>(), *spread = call_.out[2].as<T>();
    if (training_) {
      measure(x);
      if (choose_units(x)) measure(x);
    }
    const bool was_rescaled = std::exchange(rescales_, false);
    for (int64_t c = 0; c < channels_; ++c) {
      if (training_) {
        const double size = was_rescaled ? 1.0 / unit_[c] : 1;
        mean[c] = static_cast<T>(first_[c] * size);
        spread[c] = static_cast<T>(std::sqrt(second_[c]) * size);
      } else {
        mean[c] = at(3, c, 0), spread[c] = at(4, c, 1);
      }
      scale_[c] = static_cast<T>(at(1, c, 1) * standardize(c, mean[c], spread[c]));
      shift_[c] = at(2, c, 0);
    }
    write_affine(x, nullptr);
  }

  void backward() {
    const T* grad = in_result_layout(call_.in[0], call_.scratch + b_.grad_at);
    const T* x = in_result_layout(call_.in[1], out_.data);
    for (int64_t c = 0; c < channels_; ++c) inverse_[c] = standardize(c, at(3, c, 0), at(4, c, 1));
    sum_moments(x, grad, b_.rows);
    const double share = 1 / count(b_.rows);
    for (int64_t c = 0; c < channels_; ++c) {
      const double inverse = inverse_[c], gain = at(2, c, 1) * inverse * unit_[c];
      call_.out[1].as<T>()[c] = static_cast<T>(second_[c] * inverse);
      call_.out[2].as<T>()[c] = static_cast<T>(first_[c]);
      if (training_) {
        scale_[c] = static_cast<T>(-second_[c] * share * inverse * inverse * gain);
        shift_[c] = static_cast<T>(-first_[c] * share * gain);
        grad_scale_[c] = static_cast<T>(gain);
      } else {
        center_[c] = 0, scale_[c] = static_cast<T>(gain), shift_[c] = T(-0.0);
      }
    }
    rescales_ &= training_;
    training_ ? write_affine(x, grad) : write_affine(grad, nullptr);
  }

 private:
  T at(int input, int64_t c, T otherwise) const {
    const Array& values = call_.in[input];
    return values.defined ? values.as<T>()[c * values.strides[0]] : otherwise;
  }

  // The statistics of an empty batch are zero.
  double count(int64_t rows) const { return std::max<int64_t>(rows * b_.inner, 1); }

  // Leaves the means of x * unit in first_, and the variances in second_.
  void measure(const T* x) const {
    // Moments about a point near the mean do not cancel. The mean of a sixteenth of the data is
    // within four standard deviations of it, whatever the data.
    const int64_t sampled = ceil_div(b_.rows, 16);
    std::fill_n(center_, channels_, T{0});
    sum_moments(x, nullptr, sampled);
    const double share = 1 / count(sampled), all = count(b_.rows);
    for (int64_t c = 0; c < channels_; ++c) {
      const T estimate = static_cast<T>(first_[c] * share);
      center_[c] = std::isfinite(estimate) ? estimate : 0;
    }
    sum_moments(x, nullptr, b_.rows);
    for (int64_t c = 0; c < channels_; ++c) {
      const double offset = first_[c] / all;  // exact for equal values, unlike a product
      first_[c] = center_[c] + offset;
      second_[c] = std::max(second_[c] / all - offset * offset, 0.0);
    }
  }

  // Returns whether a channel has to be measured again.
  bool choose_units(const T* x) {
    for (int64_t c = 0; c < channels_; ++c) {
      unit_[c] = 1;
      if (is_ordinary<T>(second_[c] + epsilon_)) continue;
      T largest = 0;
      for (int64_t row = 0; row < b_.rows; ++row)
        largest = largest_size(x + (row * channels_ + c) * b_.inner, b_.inner, largest);
      unit_[c] = static_cast<T>(unit_to_retry<T>(second_[c] + epsilon_, largest, epsilon_));
      rescales_ |= unit_[c] != 1;
    }
    return rescales_;
  }

  // Sets the unit and the center of a channel, and gives the factor that follows them.
  double standardize(int64_t c, T mean, T spread) {
    const Standardization<T> s(mean, spread, epsilon_, training_);
    unit_[c] = s.unit, center_[c] = s.center;
    rescales_ |= s.unit != 1;
    return s.inverse;
  }

  const T* in_result_layout(const Array& x, void* spare) const {
    if (same_layout(x, out_)) return x.as<T>();
    Array dense = out_;
    dense.data = spare;
    copy(dense, x);
    return dense.as<T>();
  }

  // Leaves the totals in first_ and second_, which are the sums of the first part.
  void sum_moments(const T* x, const T* grad, int64_t rows) const {
    const int64_t per_part = 2 * channels_, parts = b_.parts(rows);
    std::fill_n(first_, std::max<int64_t>(parts, 1) * per_part, 0.0);
    b_.for_each_block(rows, [&](int64_t part, int64_t c, int64_t offset, ChannelBlock block) {
      norm_loops<T>().moments[rescales_](
          first_ + part * per_part + c, second_ + part * per_part + c, x + offset,
          grad ? grad + offset : nullptr, unit_ + c, center_ + c, block);
    });
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < per_part; ++i) first_[i] += first_[part * per_part + i];
    }
  }

  void write_affine(const T* x, const T* grad) const {
    b_.for_each_block(b_.rows, [&](int64_t, int64_t c, int64_t offset, ChannelBlock block) {
      norm_loops<T>().affine[rescales_](out_.as<T>() + offset, x + offset,
                                        grad ? grad + offset : nullptr, unit_ + c, center_ + c,
                                        scale_ + c, shift_ + c, grad_scale_ + c, block);
    });
  }

  const Call& call_;
  const Array& out_ = call_.out[0];
  const Blocking& b_ = call_.prepared_as<Blocking>();
  const int64_t channels_ = b_.channels;
  const bool training_ = call_.attrs[kBatchNorm.training];
  const T epsilon_ = static_cast<T>(call_.attrs[kBatchNorm.eps]);
  double *const first_ = reinterpret_cast<double*>(call_.scratch), *const second_ =
                                                                       first_ + channels_;
  double* const inverse_ = reinterpret_cast<double*>(call_.scratch + b_.coefficients_at);
  T* const unit_ = reinterpret_cast<T*>(inverse_ + channels_);
  T* const center_ = unit_ + channels_;
  T* const scale_ = center_ + channels_;
  T* const shift_ = scale_ + channels_;
  T* const grad_scale_ = shift_ + channels_;
  bool rescales_ = false;  // whether any unit is not 1
};

void batch_norm(const Call& call) {
  dispatch_floating(call.out[0].dtype, [&]<class T>() { BatchNorm<T>(call).forward(); });
}

void batch_norm_backward(const Call& call) {
  dispatch_floating(call.out[0].dtype, [&]<class T>() { BatchNorm<T>(call).backward(); });
}

// Scratch holds two sums per part and column if the weight and the bias need gradients, then a
// dense copy of each input that is not contiguous.
struct RowParts : Prepared {
  int64_t rows, length = 1, part_rows, parts;
  size_t copy_at[3];
  std::vector<int64_t> strides;  // of a dense x
};

std::shared_ptr<const Prepared> prepare_layer_norm(const Call& call) {
  const Array& out = call.out[0];
  auto p = std::make_shared<RowParts>();
  for (int64_t size : out.shape.last(call.attrs[kLayerNorm.shape].size())) p->length *= size;
  p->strides.assign(out.rank(), 1);
  for (int d = out.rank() - 1; d > 0; --d) p->strides[d - 1] = p->strides[d] * out.shape[d];
  const int64_t length = std::max<int64_t>(p->length, 1), item = item_size(out.dtype);
  const bool sums = call.out.size() > 1;
  p->rows = out.numel() / length;
  p->part_rows = ceil_div(kGrain, length);
  if (sums) p->part_rows = std::max({p->part_rows, kLeastPerPart, ceil_div(p->rows, kMostParts)});
  p->parts = ceil_div(p->rows, p->part_rows);
  p->scratch_bytes = sums * p->parts * 2 * length * item;
  for (int i = 0; i < 3; ++i) {
    p->copy_at[i] = p->scratch_bytes;
    if (!call.in[i].is_contiguous()) p->scratch_bytes += call.in[i].numel() * item;
  }
  return p;
}

// A row whose squares would not fit is rescaled into the result, and normalized there.
template <class T>
void normalize_rows(LayerRows<T> rest) {
  const auto skip = [&](int64_t rows) {
    rest.rows -= rows, rest.out += rows * rest.length, rest.x += rows * rest.length;
    if (rest.grad) rest.grad += rows * rest.length;
  };
  for (T variance = 0; skip(norm_loops<T>().layer_norm(rest, &variance)), rest.rows > 0; skip(1)) {
    LayerRows<T> row = rest;
    const T unit = unit_to_retry<T>(variance, largest_size(row.x, row.length), row.epsilon);
    const auto rescaled = [&](T x) { return x * unit; };
    std::transform(row.x, row.x + row.length, row.out, rescaled);
    row.x = row.out, row.rows = 1, row.epsilon = row.epsilon * unit * unit;
    norm_loops<T>().layer_norm(row, nullptr);
    if (row.grad) std::transform(row.out, row.out + row.length, row.out, rescaled);
  }
}

template <class T>
void normalize_layers(const Call& call, bool backward) {
  const RowParts& p = call.prepared_as<RowParts>();
  const T* in[3] = {};
  for (int i = 0; i < 3; ++i) {
    Array dense = call.in[i];
    if (!dense.is_contiguous()) {
      dense.data = call.scratch + p.copy_at[i];
      dense.strides = std::span(p.strides).last(dense.rank());
      copy(dense, call.in[i]);
    }
    if (dense.defined) in[i] = dense.as<T>();
  }
  T* const sums = call.out.size() > 1 ? reinterpret_cast<T*>(call.scratch) : nullptr;
  parallel_for(p.rows, p.part_rows, [&](int64_t begin, int64_t end) {
    const int64_t at = begin * p.length;
    T* const own = sums ? sums + begin / p.part_rows * 2 * p.length : nullptr;
    if (own) std::fill_n(own, 2 * p.length, T{0});
    normalize_rows<T>({call.out[0].as<T>() + at, in[0] + at, in[1], backward ? nullptr : in[2],
                       backward ? in[2] + at : nullptr, own, end - begin, p.length,
                       static_cast<T>(call.attrs[kLayerNorm.eps]), call.attrs[kLayerNorm.centred]});
  });
  for (size_t i = 1; i < call.out.size(); ++i) {
    T* const total = call.out[i].as<T>();
    std::fill_n(total, p.length, T{0});
    for (int64_t part = 0; part < p.parts; ++part) {
      for (int64_t j = 0; j < p.length; ++j) total[j] += sums[(2 * part + i - 1) * p.length + j];
    }
  }
}

template <bool backward>
void layer_norm(const Call& call) {
  dispatch_floating(call.out[0].dtype, [&]<class T>() { normalize_layers<T>(call, backward); });
}

}  // namespace

static const Registration kernels([] {
  register_widening("batch_norm", {batch_norm, prepare<false>});
  register_widening("batch_norm_backward", {batch_norm_backward, prepare<true>});
  register_widening("layer_norm", {layer_norm<false>, prepare_layer_norm});
  register_widening("layer_norm_backward", {layer_norm<true>, prepare_layer_norm});
});

}  // namespace mg::cpu
