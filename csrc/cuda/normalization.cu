#include <cmath>

#include "core/rescaling.h"
#include "cuda/axes.h"
#include "cuda/pointer.h"
#include "cuda/teams.h"

namespace mg::cuda {
namespace {

// ---- Batch normalization. A line is a channel. ----

template <class T>
struct PerChannel {
  PerChannel(const Array& array) : data(array), step(data ? array.strides[0] : 0) {}
  __device__ T at(int64_t c, T otherwise = 0) const { return data ? data[c * step] : otherwise; }

  Pointer<T> data;
  int64_t step;
};

// The offsets are those of the result, x and the gradient.
struct Batch {
  Axes<3> within;
  Axes<3>::Offsets steps;  // to the next channel
  double epsilon;
  bool training;
};

// Those of x * unit. The statistics of an empty batch are zero.
struct Moments {
  double unit = 1, center = 0, offset = 0, variance = 0;

  __device__ Sums terms(double x) const {
    const double d = x * unit - center;
    return {d, d * d};
  }
  __device__ void take(Sums sums, int64_t count) {
    if (count == 0) return;
    offset = sums.first / count;
    variance = std::max(sums.second / count - offset * offset, 0.0);
  }
};

// Only the squares of float64 can leave the range of the sums. Then each part of the channel
// measures all of it again, since no further launch follows.
__device__ void rescale(Moments& m, const Teams& teams, Teams::Share share, double epsilon,
                        auto x) {
  const bool is_unusual = share.part < teams.parts && !is_ordinary<double>(m.variance + epsilon);
  if (!teams.any(is_unusual)) return;
  share.begin = teams.member(), share.end = is_unusual ? teams.length : 0;
  Moments again = {unit_to_retry<double>(m.variance + epsilon, teams.largest(share, x), epsilon)};
  for (int turn = 0; turn < 2; ++turn) {
    again.center += again.offset;
    Sums sums = {};
    share.for_each([&](int64_t i) {
      const Sums terms = again.terms(x(i));
      sums.first += terms.first, sums.second += terms.second;
    });
    again.take({teams.total(sums.first), teams.total(sums.second)}, teams.length);
  }
  if (is_unusual && std::isfinite(again.center)) m = again;
}

template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    normalize_channels(Teams teams, Batch b, Pointer<T> out, T* used_mean, T* used_spread,
                       Pointer<T> xs, PerChannel<T> weight, PerChannel<T> bias, PerChannel<T> means,
                       PerChannel<T> variances) {
  teams.for_each_share([&](Teams::Share share) {
    const int64_t c = share.line;
    const auto x = [&](int64_t i) { return xs[c * b.steps[1] + b.within(i)[1]]; };
    T mean = means.at(c), spread = variances.at(c);
    if (b.training) {
      // Moments about a point near the mean do not cancel. All parts take the same sample for it.
      const double sample = teams.length ? x(teams.member() * teams.length / teams.size) : 0;
      Moments m = {1, teams.total(sample / teams.size)};
      if (!std::isfinite(m.center)) m.center = 0;
      Sums sums;
      if (!teams.sum(share, sums, [&](int64_t i) { return m.terms(x(i)); })) return;
      m.take(sums, teams.length);
      if constexpr (sizeof(T) == 8) rescale(m, teams, share, b.epsilon, x);
      mean = (m.center + m.offset) / m.unit, spread = std::sqrt(m.variance) / m.unit;
    }
    if (share.leads && share.part == 0) used_mean[c] = mean, used_spread[c] = spread;
    const Standardization<T> s(mean, spread, T(b.epsilon), b.training);
    const T scale = weight.at(c, 1) * s.inverse, shift = bias.at(c);
    share.for_each([&](int64_t i) {
      const auto at = b.within(i);
      const T d = xs[c * b.steps[1] + at[1]] * s.unit - s.center;
      out.set(c * b.steps[0] + at[0], d * scale + shift);
    });
  });
}

template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    channel_gradients(Teams teams, Batch b, Pointer<T> out, T* of_weight, T* of_bias,
                      Pointer<T> grads, Pointer<T> xs, PerChannel<T> weight, PerChannel<T> means,
                      PerChannel<T> spreads) {
  teams.for_each_share([&](Teams::Share share) {
    const int64_t c = share.line;
    const Pointer<T> x = xs + c * b.steps[1], grad = grads + c * b.steps[2];
    const Standardization<T> s(means.at(c), spreads.at(c), T(b.epsilon), b.training);
    const auto terms = [&](int64_t i) {
      const auto at = b.within(i);
      return Sums{double{grad[at[2]]} * (x[at[1]] * s.unit - s.center), grad[at[2]]};
    };
    Sums sums;
    if (!teams.sum(share, sums, terms)) return;
    if (share.leads && share.part == 0)
      of_weight[c] = sums.first * s.inverse, of_bias[c] = sums.second;
    const double gain = weight.at(c, 1) * s.inverse * s.unit;
    const T scale = -sums.first / teams.length * s.inverse * s.inverse * gain;
    const T shift = -sums.second / teams.length * gain;
    share.for_each([&](int64_t i) {
      const auto at = b.within(i);
      const T through_statistics =
          b.training ? (x[at[1]] * s.unit - s.center) * scale + shift : T(-0.0);
      out.set(c * b.steps[0] + at[0], through_statistics + grad[at[2]] * T(gain));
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
                   call.attrs[kBatchNorm.eps],
                   call.attrs[kBatchNorm.training]};
  dispatch_floating(widened(x.dtype), [&]<class T>() {
    const auto run = [&](auto kernel, std::byte* scratch, const auto& second) {
      channel_teams(call).run(kernel, scratch, b, out[0], out[1].as<T>(), out[2].as<T>(), in[0],
                              second, in[2], in[3], in[4]);
    };
    kBackward ? run(channel_gradients<T>, call.scratch, x)
              : run(normalize_channels<T>, b.training ? call.scratch : nullptr, in[1]);
  });
}

// ---- Layer normalization. A line is a row, or a column for the gradients of the parameters. ----

// The offsets are those of the result, x, the weight, and the bias or else the gradient.
struct Layer {
  explicit Layer(const Call& call)
      : epsilon(call.attrs[kLayerNorm.eps]), centred(call.attrs[kLayerNorm.centred]) {
    const Array& out = call.out[0];
    for (int back = 1; back <= out.rank(); ++back) {
      const auto step = [&](const Array& a) {
        return back > a.rank() ? 0 : a.strides.end()[-back];
      };
      Axes<4>& axes = back <= std::ssize(call.attrs[kLayerNorm.shape]) ? columns : rows;
      axes.add(out.shape.end()[-back],
               {step(out), step(call.in[0]), step(call.in[1]), step(call.in[2])});
    }
  }
  Teams column_teams() const { return Teams(columns.count, rows.count, columns.count).cut(); }

  Axes<4> rows, columns;
  double epsilon;
  bool centred;
};

// A row is normalized as (x * unit - center) * scale.
template <class T>
struct Row {
  T unit = 1, center = 0, scale = 1;

  __device__ T deviation(T x) const { return x * unit - center; }
};

// `kept`, unless it is null, gets each Row.
template <class T, bool kBackward>
__global__ void __launch_bounds__(Teams::kMostThreads)
    normalize_rows(Teams teams, Layer layer, Pointer<T> results, Pointer<T> xs, Pointer<T> weight,
                   Pointer<T> bias_or_grad, Row<T>* kept) {
  teams.for_each_share([&](Teams::Share share) {
    const auto start = layer.rows(share.line);
    const Pointer<T> x = xs + start[1], other = bias_or_grad + start[3];
    const auto for_each = [&](auto f) { share.for_each([&](int64_t i) { f(layer.columns(i)); }); };
    const auto weighted = [&](T v, auto at) { return weight ? v * weight[at[2]] : v; };
    const auto mean_of = [&](T sum) { return teams.total(sum) / teams.length; };

    Row<T> row;
    const T epsilon = layer.epsilon;
    T variance, grads, products;
    for (bool is_retry = false;; is_retry = true) {
      T offsets = 0, squares = grads = products = 0;
      if (layer.centred) {
        // Measuring from the first element keeps the mean of a constant row exact.
        row.center = x[0] * row.unit;
        for_each([&](auto at) { offsets += row.deviation(x[at[1]]); });
        row.center += mean_of(offsets);
      }
      for_each([&](auto at) {
        const T d = row.deviation(x[at[1]]), g = kBackward ? weighted(other[at[3]], at) : 0;
        squares += d * d, grads += g, products += g * d;
      });
      variance = mean_of(squares) + epsilon * row.unit * row.unit;
      if (is_retry || !teams.any(!is_ordinary<T>(variance))) break;
      const double top = teams.largest(share, [&](int64_t i) { return x[layer.columns(i)[1]]; });
      if (!is_ordinary<T>(variance)) row.unit = unit_to_retry<T>(variance, top, epsilon);
    }
    const T scale = row.scale = 1 / std::sqrt(variance);
    if (kBackward) grads = layer.centred ? mean_of(grads) : 0, products = mean_of(products) * scale;
    if (kept && share.leads) kept[share.line] = row;
    for_each([&](auto at) {
      const T normalized = row.deviation(x[at[1]]) * scale;
      results.set(start[0] + at[0],
                  kBackward ? (weighted(other[at[3]], at) - grads - normalized * products) * scale *
                                  row.unit
                            : weighted(normalized, at) + (other ? other[at[3]] : T(-0.0)));
    });
  });
}

template <class T>
__global__ void __launch_bounds__(Teams::kMostThreads)
    sum_columns(Teams teams, Layer layer, T* of_weight, T* of_bias, Pointer<T> x, Pointer<T> grad,
                const Row<T>* kept) {
  teams.for_each_share([&](Teams::Share share) {
    const auto start = layer.columns(share.line);
    const auto terms = [&](int64_t row) {
      const auto at = layer.rows(row);
      const T g = grad[start[3] + at[3]], d = kept[row].deviation(x[start[1] + at[1]]);
      return Sums{g * (d * kept[row].scale), g};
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
  return teams.prepared(teams.length * 3 * item_size(widened(call.out[0].dtype)));
}

template <bool kBackward>
void layer_norm(const Call& call) {
  const auto &in = call.in, &out = call.out;
  const Layer layer(call);
  const Teams rows(layer.rows.count, layer.columns.count), columns = layer.column_teams();
  dispatch_floating(widened(out[0].dtype), [&]<class T>() {
    Row<T>* kept = nullptr;
    if (out.size() > 1) kept = reinterpret_cast<Row<T>*>(call.scratch + columns.scratch_bytes());
    rows.run(normalize_rows<T, kBackward>, nullptr, layer, out[0], in[0], in[1], in[2], kept);
    if (out.size() == 1) return;
    columns.run(sum_columns<T>, call.scratch, layer, out[1].as<T>(), out[2].as<T>(), in[0], in[2],
                kept);
  });
}

}  // namespace

static const Registration kernels([] {
  const auto prepare = [](const Call& call) { return channel_teams(call).prepared(); };
  register_kernel("batch_norm", DeviceType::CUDA, {batch_norm<false>, prepare, kFloatDTypes});
  register_kernel("batch_norm_backward", DeviceType::CUDA,
                  {batch_norm<true>, prepare, kFloatDTypes});
  register_kernel("layer_norm", DeviceType::CUDA, {layer_norm<false>, nullptr, kFloatDTypes});
  register_kernel("layer_norm_backward", DeviceType::CUDA,
                  {layer_norm<true>, prepare_layer_norm_backward, kFloatDTypes});
});

}  // namespace mg::cuda
