#include <cmath>

#include "cuda/axes.h"
#include "cuda/kernels.h"
#include "cuda/teams.h"

namespace mg::cuda {
namespace {

// ---- Batch normalization. A line is a channel. ----

template <class T>
struct PerChannel {
  PerChannel(const Array& array) : data(array.as<T>()), step(data ? array.strides[0] : 0) {}
  __device__ T at(int64_t c, T otherwise = 0) const { return data ? data[c * step] : otherwise; }

  const T* data;
  int64_t step;
};

// The offsets are those of the result, x and the gradient.
struct Batch {
  Axes<3> within;
  Axes<3>::Offsets steps;  // to the next channel
  double epsilon;
  bool training;
};

template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    normalize_channels(Teams teams, Batch b, T* out, T* used_mean, T* used_variance, const T* xs,
                       PerChannel<T> weight, PerChannel<T> bias, PerChannel<T> means,
                       PerChannel<T> variances) {
  teams.for_each_share([&](Teams::Share share) {
    const int64_t c = share.line;
    const auto x = [&](int64_t i) { return xs[c * b.steps[1] + b.within(i)[1]]; };
    T mean = means.at(c), variance = variances.at(c);
    if (b.training) {
      // Moments about a point near the mean do not cancel. All parts take the same sample for it.
      double center = teams.total<double>(x(teams.member() * teams.length / teams.size));
      center = std::isfinite(center) ? center / teams.size : 0;
      const auto moments = [&](int64_t i) {
        const double d = x(i) - center;
        return Sums{d, d * d};
      };
      Sums sums;
      if (!teams.sum(share, sums, moments)) return;
      const double offset = sums.first / teams.length;
      mean = center + offset;
      variance = std::max(sums.second / teams.length - offset * offset, 0.0);
    }
    if (share.leads && share.part == 0) used_mean[c] = mean, used_variance[c] = variance;
    const T scale = weight.at(c, 1) / std::sqrt(variance + T(b.epsilon)), shift = bias.at(c);
    share.for_each([&](int64_t i) {
      const auto at = b.within(i);
      out[c * b.steps[0] + at[0]] = (xs[c * b.steps[1] + at[1]] - mean) * scale + shift;
    });
  });
}

template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    channel_gradients(Teams teams, Batch b, T* out, T* of_weight, T* of_bias, const T* grads,
                      const T* xs, PerChannel<T> weight, PerChannel<T> means,
                      PerChannel<T> variances) {
  teams.for_each_share([&](Teams::Share share) {
    const int64_t c = share.line;
    const T *const x = xs + c * b.steps[1], *const grad = grads + c * b.steps[2];
    const T mean = means.at(c);
    const auto terms = [&](int64_t i) {
      const auto at = b.within(i);
      return Sums{double{grad[at[2]]} * (x[at[1]] - mean), grad[at[2]]};
    };
    Sums sums;
    if (!teams.sum(share, sums, terms)) return;
    const double inverse = 1 / std::sqrt(variances.at(c) + T(b.epsilon));
    if (share.leads && share.part == 0)
      of_weight[c] = sums.first * inverse, of_bias[c] = sums.second;
    const double gain = weight.at(c, 1) * inverse, each = -gain / teams.length;
    const T scale = sums.first * each * inverse * inverse, shift = sums.second * each;
    share.for_each([&](int64_t i) {
      const auto at = b.within(i);
      const T through_statistics = b.training ? (x[at[1]] - mean) * scale + shift : T(-0.0);
      out[c * b.steps[0] + at[0]] = through_statistics + grad[at[2]] * T(gain);
    });
  });
}

Teams channel_teams(const Call& call) {
  const Array& out = call.out[0];
  const int64_t channels = out.shape[1], length = channels ? out.numel() / channels : 0;
  return Teams(channels, length, out.strides[1] == 1 ? channels : 1).cut();
}

template <bool kBackward>
void batch_norm(const Call& call) {
  const auto &in = call.in, &out = call.out;
  const Array &x = in[kBackward], &grad = in[0];
  const Batch b = {axes_without(1, out[0], x, grad),
                   {{out[0].strides[1], x.strides[1], grad.strides[1]}},
                   call.attrs.real(0),
                   call.attrs.integer(0) != 0};
  dispatch_floating(x.dtype, [&]<class T>() {
    const auto run = [&](auto kernel, std::byte* scratch, const auto& second) {
      channel_teams(call).run(kernel, scratch, b, out[0].as<T>(), out[1].as<T>(), out[2].as<T>(),
                              in[0].as<T>(), second, in[2], in[3], in[4]);
    };
    kBackward ? run(channel_gradients<T>, call.scratch, x.as<T>())
              : run(normalize_channels<T>, b.training ? call.scratch : nullptr, in[1]);
  });
}

// ---- Layer normalization. A line is a row, or a column for the gradients of the parameters. ----

// The offsets are those of the result, x, the weight, and the bias or else the gradient.
struct Layer {
  explicit Layer(const Call& call) : epsilon(call.attrs.real(0)), centred(call.attrs.integer(0)) {
    const Array& out = call.out[0];
    for (int back = 1; back <= out.rank(); ++back) {
      const auto step = [&](const Array& a) {
        return back > a.rank() ? 0 : a.strides.end()[-back];
      };
      Axes<4>& axes = back < std::ssize(call.attrs.ints) ? columns : rows;
      axes.add(out.shape.end()[-back],
               {step(out), step(call.in[0]), step(call.in[1]), step(call.in[2])});
    }
  }
  Teams column_teams() const { return Teams(columns.count, rows.count, columns.count).cut(); }

  Axes<4> rows, columns;
  double epsilon;
  bool centred;
};

// `kept`, unless it is null, gets the center and the scale of each row.
template <class T, bool kBackward>
__global__ void __launch_bounds__(Teams::kMostThreads)
    normalize_rows(Teams teams, Layer layer, T* results, const T* xs, const T* weight,
                   const T* bias_or_grad, T* kept) {
  teams.for_each_share([&](Teams::Share share) {
    const auto start = layer.rows(share.line);
    const T *const x = xs + start[1], *const other = bias_or_grad + start[3];
    const auto for_each = [&](auto f) { share.for_each([&](int64_t i) { f(layer.columns(i)); }); };
    const auto weighted = [&](T v, auto at) { return weight ? v * weight[at[2]] : v; };
    const auto mean_of = [&](T sum) { return teams.total(sum) / teams.length; };

    T center = 0, squares = 0, grads = 0, products = 0;
    if (layer.centred) {
      // Measuring from the first element keeps the mean of a constant row exact.
      for_each([&](auto at) { center += x[at[1]] - *x; });
      center = *x + mean_of(center);
    }
    for_each([&](auto at) {
      const T d = x[at[1]] - center, g = kBackward ? weighted(other[at[3]], at) : 0;
      squares += d * d, grads += g, products += g * d;
    });
    const T scale = 1 / std::sqrt(mean_of(squares) + T(layer.epsilon));
    if (kBackward) grads = layer.centred ? mean_of(grads) : 0, products = mean_of(products) * scale;
    if (kept && share.leads) kept[2 * share.line] = center, kept[2 * share.line + 1] = scale;
    for_each([&](auto at) {
      const T normalized = (x[at[1]] - center) * scale;
      results[start[0] + at[0]] =
          kBackward ? (weighted(other[at[3]], at) - grads - normalized * products) * scale
                    : weighted(normalized, at) + (other ? other[at[3]] : T(-0.0));
    });
  });
}

template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    sum_columns(Teams teams, Layer layer, T* of_weight, T* of_bias, const T* x, const T* grad,
                const T* kept) {
  teams.for_each_share([&](Teams::Share share) {
    const auto start = layer.columns(share.line);
    const auto terms = [&](int64_t row) {
      const auto at = layer.rows(row);
      const T g = grad[start[3] + at[3]], d = x[start[1] + at[1]] - kept[2 * row];
      return Sums{g * (d * kept[2 * row + 1]), g};
    };
    Sums sums;
    if (!teams.sum(share, sums, terms) || !share.leads || share.part != 0) return;
    of_weight[share.line] = sums.first, of_bias[share.line] = sums.second;
  });
}

// Scratch holds the sums of the columns' parts, then what is kept of the rows.
std::shared_ptr<const Prepared> prepare_layer_norm_backward(const Call& call) {
  if (call.out.size() == 1) return std::make_shared<Prepared>();
  const Teams teams = Layer(call).column_teams();
  return teams.prepared(teams.length * 2 * item_size(call.out[0].dtype));
}

template <bool kBackward>
void layer_norm(const Call& call) {
  const auto &in = call.in, &out = call.out;
  const Layer layer(call);
  const Teams rows(layer.rows.count, layer.columns.count), columns = layer.column_teams();
  dispatch_floating(out[0].dtype, [&]<class T>() {
    T* kept = nullptr;
    if (out.size() > 1) kept = reinterpret_cast<T*>(call.scratch + columns.scratch_bytes());
    rows.run(normalize_rows<T, kBackward>, nullptr, layer, out[0].as<T>(), in[0].as<T>(),
             in[1].as<T>(), in[2].as<T>(), kept);
    if (out.size() == 1) return;
    columns.run(sum_columns<T>, call.scratch, layer, out[1].as<T>(), out[2].as<T>(), in[0].as<T>(),
                in[2].as<T>(), kept);
  });
}

}  // namespace

void register_normalization_kernels() {
  const auto prepare = [](const Call& call) { return channel_teams(call).prepared(); };
  register_kernel("batch_norm", DeviceType::CUDA, {batch_norm<false>, prepare});
  register_kernel("batch_norm_backward", DeviceType::CUDA, {batch_norm<true>, prepare});
  register_kernel("layer_norm", DeviceType::CUDA, {layer_norm<false>});
  register_kernel("layer_norm_backward", DeviceType::CUDA,
                  {layer_norm<true>, prepare_layer_norm_backward});
}

}  // namespace mg::cuda
