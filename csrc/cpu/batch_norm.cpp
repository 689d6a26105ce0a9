#include "cpu/simd/batch_norm.h"

#include <cmath>
#include <numeric>

#include "core/rescaling.h"
#include "cpu/blocking.h"
#include "cpu/epilogue.h"
#include "cpu/strided.h"

namespace mg::cpu {
namespace {

// Elements per task: about 10 us of work, against 1 us to hand it to another thread.
constexpr int64_t kGrain = 1 << 15;
// These two keep the partial sums few and small beside the data.
constexpr int64_t kMostParts = 64;
constexpr int64_t kLeastPerPart = 64, kLeastPerPlanes = 512;
// An input that would not stay in L3 is taken in bands of channels, each of which is measured and
// then written while it is in L2. For a smaller one it is faster that each thread keeps the images
// that the kernel before has left in its cache.
constexpr int64_t kBandedBytes = 12 << 20, kBandBytes = 128 << 10, kFewestBands = 4;

bool same_layout(const Array& a, const Array& b) {
  for (int d = 0; d < a.rank(); ++d) {
    if (a.shape[d] != 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

// The result as a dense [rows, channels, inner] array. Threads share either the bands, or the
// blocks of the only band, which are part_rows by width.
struct Plan : Prepared {
  int64_t rows, channels, inner, part_rows, width, grain;
  Split bands;
  int64_t group = 1;   // channels that share their statistics
  size_t image_bytes;  // of scratch, where each thread takes an image
  // In scratch: two sums per part and channel, six coefficients per channel, then copies of inputs.
  size_t coefficients_at, copy_at[2];
};

std::shared_ptr<Plan> make_plan(const Call& call, const Array& out, bool backward, bool may_band,
                                int64_t grain = kGrain) {
  auto p = std::make_shared<Plan>();
  p->channels = out.shape[1], p->grain = grain;
  const int64_t per_channel = out.numel() / std::max<int64_t>(p->channels, 1);
  const int64_t item = item_size(out.dtype);
  p->inner = per_channel > 0 && out.is_contiguous() ? per_channel / out.shape[0] : 1;
  p->rows = per_channel / p->inner;
  // A band's stretch of each row is long enough to be prefetched.
  p->bands = Split::at_most(p->channels, kBandBytes / (per_channel * item + 1),
                            ceil_div(1024, p->inner * item));
  if (out.numel() * item < kBandedBytes || p->bands.count < kFewestBands || p->inner == 1 ||
      !may_band) {
    p->bands = Split::into(p->channels, 1);
  }
  // Short planes are summed over several images before they are summed across the lanes.
  const int64_t planes = std::min(ceil_div(kLeastPerPlanes, p->inner), ceil_div(p->rows, 2));
  const int64_t least_rows = p->inner > 1 ? std::max<int64_t>(planes, 1) : kLeastPerPart;
  p->width = std::clamp<int64_t>(grain / (least_rows * p->inner), 1, p->bands.size);
  p->part_rows =
      std::max({least_rows, grain / (p->width * p->inner), ceil_div(p->rows, kMostParts)});
  if (p->bands.count > 1) p->part_rows = p->rows;

  const int64_t parts = std::max<int64_t>(ceil_div(p->rows, p->part_rows), 1);
  p->coefficients_at = parts * 2 * p->channels * sizeof(double);
  p->scratch_bytes = p->coefficients_at + p->channels * 6 * sizeof(double);
  for (int i : {0, 1}) {
    p->copy_at[i] = p->scratch_bytes;
    if (backward && !same_layout(call.in[i], out)) p->scratch_bytes += out.numel() * item;
  }
  return p;
}

template <bool backward>
std::shared_ptr<const Prepared> prepare(const Call& call) {
  return make_plan(call, call.out[0], backward, backward || call.attrs[kBatchNorm.training]);
}

std::shared_ptr<const Prepared> prepare_groups(const Call& call) {
  Array image = call.out[0];
  const int64_t shape[] = {1, image.shape[1], image.shape[2], image.shape[3]};
  image.shape = shape;
  // Each thread finds even a small part in its own cache, where a convolution has left it.
  const auto p = make_plan(call, image, false, false, kGrain / 4);
  p->group = p->channels / call.attrs[kGroupNorm.groups];
  p->image_bytes = round_up(p->scratch_bytes, kAlignment);
  p->scratch_bytes = p->image_bytes * num_threads();
  return p;
}

// The channels of one band, numbered from its first.
template <class T>
class Band {
 public:
  // The images of the plan start at `origin` in the operands.
  Band(const Call& call, int64_t band, int64_t origin = 0)
      : call_(call), band_(band), origin_(origin) {}

  void forward(Elements x) {
    if (training_) {
      measure(x);
      if (choose_units(x)) measure(x);
    }
    const bool was_rescaled = std::exchange(rescales_, false);
    for (int64_t c = 0; c < channels_; ++c) {
      const double size = was_rescaled ? 1.0 / unit_[c] : 1;
      const T mean = training_ ? static_cast<T>(first_[c] * size) : at(3, c, 0);
      const T spread = training_ ? static_cast<T>(std::sqrt(second_[c]) * size) : at(4, c, 1);
      if (call_.out.size() > 1)
        call_.out[1].as<T>()[start_ + c] = mean, call_.out[2].as<T>()[start_ + c] = spread;
      scale_[c] = static_cast<T>(at(1, c, 1) * standardize(c, mean, spread));
      shift_[c] = at(2, c, 0);
    }
    write_affine(x, nullptr);
  }

  void backward(Elements x, Elements grad) {
    for (int64_t c = 0; c < channels_; ++c) inverse_[c] = standardize(c, at(3, c, 0), at(4, c, 1));
    sum_moments(x, &grad, p_.rows);
    const double share = 1 / count(p_.rows);
    for (int64_t c = 0; c < channels_; ++c) {
      const double inverse = inverse_[c], gain = at(2, c, 1) * inverse * unit_[c];
      call_.out[1].as<T>()[start_ + c] = static_cast<T>(second_[c] * inverse);
      call_.out[2].as<T>()[start_ + c] = static_cast<T>(first_[c]);
      if (training_) {
        scale_[c] = static_cast<T>(-second_[c] * share * inverse * inverse * gain);
        shift_[c] = static_cast<T>(-first_[c] * share * gain);
        grad_scale_[c] = static_cast<T>(gain);
      } else {
        center_[c] = 0, scale_[c] = static_cast<T>(gain), shift_[c] = T(-0.0);
      }
    }
    rescales_ &= training_;
    training_ ? write_affine(x, &grad) : write_affine(grad, nullptr);
  }

 private:
  static T value_at(Elements place) {
    T value;
    is_half(place.dtype) ? read_block(&value, place, {}, {}, {}) : void(value = *place.as<T>());
    return value;
  }

  T at(int input, int64_t c, T otherwise) const {
    const Array& values = call_.in[input];
    return values.defined ? value_at(Elements(values) + (start_ + c) * values.strides[0])
                          : otherwise;
  }

  // The statistics of an empty batch are zero.
  double count(int64_t rows) const { return std::max<int64_t>(rows * p_.inner, 1); }

  // Leaves the means of x * unit in first_, and the variances in second_.
  void measure(Elements x) const {
    // Moments about a point near the mean do not cancel. The mean of a sixteenth of the data is
    // within four standard deviations of it, whatever the data.
    const int64_t sampled = ceil_div(p_.rows, 16);
    std::fill_n(center_, channels_, T{0});
    sum_moments(x, nullptr, sampled);
    const double share = 1 / count(sampled), all = count(p_.rows);
    for (int64_t c = 0; c < channels_; ++c) {
      const T estimate = static_cast<T>(first_[c] * share);
      center_[c] = std::isfinite(estimate) ? estimate : 0;
    }
    sum_moments(x, nullptr, p_.rows);
    for (int64_t c = 0; c < channels_; ++c) {
      const double offset = first_[c] / all;  // exact for equal values, unlike a product
      first_[c] = center_[c] + offset;
      second_[c] = std::max(second_[c] / all - offset * offset, 0.0);
    }
    for (int64_t c = 0, n = p_.group; n > 1 && c < channels_; c += n) {
      const double mean = std::accumulate(first_ + c, first_ + c + n, 0.0) / n;
      double squares = 0;
      for (int64_t i = c; i < c + n; ++i)
        squares += second_[i] + (first_[i] - mean) * (first_[i] - mean);
      std::fill_n(first_ + c, n, mean), std::fill_n(second_ + c, n, squares / n);
    }
  }

  // Returns whether a channel has to be measured again.
  bool choose_units(Elements x) {
    std::fill_n(unit_, channels_, T{1});
    for (int64_t c = 0; c < channels_; c += p_.group) {
      if (is_ordinary<T>(second_[c] + epsilon_)) continue;
      T largest = 0;
      for (int64_t row = 0; row < p_.rows; ++row) {
        const Elements plane = x + (origin_ + (row * p_.channels + start_ + c) * p_.inner);
        for (int64_t i = 0; i < p_.group * p_.inner; ++i)
          largest = std::max(largest, std::abs(value_at(plane + i)));
      }
      std::fill_n(unit_ + c, p_.group, unit_to_retry<T>(second_[c] + epsilon_, largest, epsilon_));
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

  // Calls body(part, first channel, offset, block) on the first `rows` rows.
  void for_each_block(Elements x, const Elements* grad, int64_t rows, int64_t part_rows,
                      const auto& body) const {
    const int64_t groups = ceil_div(channels_, p_.width), stride = p_.channels * p_.inner;
    const int workers = p_.bands.count == 1 && rows * stride > p_.grain ? num_threads() : 1;
    parallel_tasks(ceil_div(rows, part_rows) * groups, workers, [&](int64_t task, int) {
      const int64_t c = take_digit(task, groups) * p_.width, row = task * part_rows;
      const int64_t offset = origin_ + row * stride + (start_ + c) * p_.inner;
      body(task, c, offset,
           ChannelBlock<T>{std::min(part_rows, rows - row), stride,
                           std::min(p_.width, channels_ - c), p_.inner, (x + offset).data,
                           grad ? (*grad + offset).data : nullptr, unit_ + c, center_ + c,
                           band_ + 1 < p_.bands.count ? p_.bands.length(band_ + 1) * p_.inner : 0});
    });
  }

  // Leaves the totals in first_ and second_, which are the sums of the first part.
  void sum_moments(Elements x, const Elements* grad, int64_t rows) const {
    const int64_t per_part = 2 * channels_, parts = ceil_div(rows, p_.part_rows);
    std::fill_n(first_, std::max<int64_t>(parts, 1) * per_part, 0.0);
    const auto add = [&](int64_t part, int64_t c, int64_t, const ChannelBlock<T>& block) {
      loops_.moments[rescales_](block, first_ + part * per_part + c, second_ + part * per_part + c);
    };
    for_each_block(x, grad, rows, p_.part_rows, add);
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < per_part; ++i) first_[i] += first_[part * per_part + i];
    }
  }

  void write_affine(Elements x, const Elements* grad) const {
    const auto write = [&](int64_t, int64_t c, int64_t offset, const ChannelBlock<T>& block) {
      loops_.affine[rescales_](block, (Elements(out_) + offset).data, scale_ + c, shift_ + c,
                               grad_scale_ + c);
      finish(call_, offset, block.channels * block.inner, block.rows, block.row_stride);
    };
    // An epilogue finds its part in L1.
    const int64_t fitting = ceil_div(4 * kTileSize, p_.width * p_.inner);
    for_each_block(x, grad, p_.rows, p_.bands.count > 1 ? fitting : p_.part_rows, write);
  }

  const Call& call_;
  const int64_t band_, origin_;
  const Array& out_ = call_.out[0];
  const Plan& p_ = call_.prepared_as<Plan>();
  const ChannelLoops<T>& loops_ = loops_for<T>(
      batch_norm_table())[is_half(out_.dtype) ? 1 + (out_.dtype == DType::BFloat16) : 0];
  const int64_t start_ = p_.bands.begin(band_), channels_ = p_.bands.length(band_);
  const bool training_ = call_.attrs[kBatchNorm.training];
  const T epsilon_ = static_cast<T>(call_.attrs[kBatchNorm.eps]);
  double* const first_ = reinterpret_cast<double*>(call_.scratch) + 2 * start_;
  double* const second_ = first_ + channels_;
  double* const inverse_ =
      reinterpret_cast<double*>(call_.scratch + p_.coefficients_at) + 6 * start_;
  T* const unit_ = reinterpret_cast<T*>(inverse_ + channels_);
  T* const center_ = unit_ + channels_;
  T* const scale_ = center_ + channels_;
  T* const shift_ = scale_ + channels_;
  T* const grad_scale_ = shift_ + channels_;
  bool rescales_ = false;  // whether any unit is not 1
};

Elements in_layout_of(const Array& out, const Array& x, void* spare) {
  if (same_layout(x, out)) return x;
  Array dense = out;
  dense.data = spare;
  copy(dense, x);
  return dense;
}

template <bool backward>
void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Array& out = call.out[0];
  const Elements grad = backward ? in_layout_of(out, call.in[0], call.scratch + p.copy_at[0]) : out;
  const Elements x =
      in_layout_of(out, call.in[backward], backward ? call.scratch + p.copy_at[1] : out.data);
  dispatch_floating(widened(out.dtype), [&]<class T>() {
    parallel_tasks(p.bands.count, num_threads(), [&](int64_t band, int) {
      backward ? Band<T>(call, band).backward(x, grad) : Band<T>(call, band).forward(x);
    });
  });
}

void run_groups(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Elements x = in_layout_of(call.out[0], call.in[0], call.out[0].data);
  const int workers = call.out[0].numel() > kGrain ? p.scratch_bytes / p.image_bytes : 1;
  parallel_tasks(call.out[0].shape[0], workers, [&](int64_t image, int worker) {
    Call own = call;
    own.scratch += worker * p.image_bytes;
    Band<float>(own, 0, image * p.rows * p.channels * p.inner).forward(x);
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("batch_norm", DeviceType::CPU, {run<false>, prepare<false>, kFloatDTypes});
  register_kernel("group_norm", DeviceType::CPU, {run_groups, prepare_groups, kFloatDTypes});
  register_kernel("batch_norm_backward", DeviceType::CPU, {run<true>, prepare<true>, kFloatDTypes});
});

}  // namespace mg::cpu
