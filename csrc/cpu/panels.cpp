#include "cpu/panels.h"

#include <cmath>

namespace mg::cpu {

void Panels::read_pixels(float* to, Elements from, CopyAxis rows, CopyAxis columns,
                         CopyAxis channels) const {
  if (!pairs) return exchange(true, to, from, channels, rows, columns);
  const int64_t whole = channels.size / 2;
  if (channels.size % 2) {  // widened, the last channel is a pair with a zero
    exchange(true, to + whole * channels.to, from + (channels.size - 1) * channels.from, {}, rows,
             columns);
  }
  // An expanded image has no partner to tell a pair by, and is never packed.
  from.partner = channels.from;
  if (whole) exchange(true, to, from, {whole, channels.to, 2 * channels.from}, rows, columns);
}

void Panels::multiply(PanelProduct whole, const float* weights, int64_t panel, float* sums,
                      bool fetches) const {
  const auto cut = [&](int64_t total, int64_t each) {
    return depth <= kSlice ? Split{total, total, 1} : Split::at_most(total, kSlice / each);
  };
  const Split runs = cut(whole.runs, whole.length), parts = cut(whole.length, 1);
  const bool narrows = whole.c && is_half(dtype) && !pairs;
  whole.columns = columns.length(panel), whole.b_stride = columns.size;
  whole.b = weights + panel * depth * columns.size;
  if (whole.addend) whole.addend += columns.begin(panel);
  for (int64_t slice = 0, count = runs.count * parts.count; slice < count; ++slice) {
    int64_t run = slice;
    const int64_t part = take_digit(run, parts.count);
    PanelProduct p = whole;
    p.a += 4 * parts.begin(part), p.length = parts.length(part), p.runs = runs.length(run);
    if (p.run_offsets) p.run_offsets += runs.begin(run);
    p.ahead = whole.b += p.runs * p.length * columns.size;
    p.ahead_count = fetches * std::min(p.ahead - p.b, weights + size() - p.ahead);
    const bool is_last = slice + 1 == count;
    p.rounds = pairs && is_last && p.c;
    if (!is_last || !p.c || narrows)
      p.c = reinterpret_cast<char*>(sums), p.c_stride = 4 * columns.size;
    if (!is_last) p.ceiling = 0;
    panel_table().multiply[pairs](p);
    whole.addend = sums, whole.addend_stride = columns.size;
  }
  if (!narrows) return;
  write_block({whole.c, dtype}, sums, {}, {whole.rows, whole.c_stride / 2, columns.size},
              {whole.columns, 1, 1});
}

namespace {

Panels panels_of(const Call& call) {
  const Array& w = call.in[0];
  return {w.shape[0], w.shape[2] * w.shape[3], w.shape[1], call.attrs[kPacking.dtype]};
}

// Scratch has, for each worker, a panel's weights as [filter][tap][channel], and those rounded.
void pack_weights(const Call& call) {
  if (call.attrs[kPacking.winograd]) return pack_for_winograd(call);
  const Array& w = call.in[0];
  const Panels p = panels_of(call);
  const int64_t channels = w.shape[1], length = w.numel() / w.shape[0], width = p.columns.size;
  const int64_t size = width * length, workers = call.prepared->scratch_bytes / (8 * size);
  parallel_tasks(p.columns.count, workers, [&](int64_t panel, int worker) {
    float* const rows = reinterpret_cast<float*>(call.scratch) + 2 * size * worker;
    const int64_t filters = p.columns.length(panel);
    const Elements first = Elements(w) + p.columns.begin(panel) * w.strides[0];
    std::fill(rows + filters * length, rows + size, 0.0f);
    for (int64_t i = 0; i < w.shape[2]; ++i) {
      read_block(rows + i * w.shape[3] * channels, first + i * w.strides[2],
                 {filters, length, w.strides[0]}, {w.shape[3], channels, w.strides[3]},
                 {channels, 1, w.strides[1]});
    }
    Elements from = rows;
    if (is_half(p.dtype)) write_block(from = {rows + size, p.dtype}, rows, {}, {}, {size, 1, 1});
    p.read_pixels(call.out[0].as<float>() + panel * p.depth * width, from,
                  {length / channels, p.channels * width, channels}, {width, 1, length},
                  {channels, width, 1});
  });
}

std::shared_ptr<const Prepared> prepare_packing(const Call& call) {
  const Array& w = call.in[0];
  auto plan = std::make_shared<Prepared>();
  const int64_t workers = w.numel() < kTaskWork / 4 ? 1 : num_threads();
  if (!call.attrs[kPacking.winograd])
    plan->scratch_bytes = workers * 8 * panels_of(call).columns.size * (w.numel() / w.shape[0]);
  return plan;
}

// ---- Batch normalization as a part of the layer before it ----

double at(const Array& values, int64_t i, double otherwise) {
  float value = otherwise;
  if (values.defined) read_block(&value, Elements(values) + i * values.strides[0], {}, {}, {});
  return value;
}

double gain_of(const Call& call, int64_t filter) {
  return at(call.in[1], filter, 1) /
         std::sqrt(at(call.in.back(), filter, 1) + call.attrs[kBatchNorm.eps]);
}

void fold_weights(const Call& call) {
  const Array& w = call.in[0];
  const int64_t size = w.numel() / w.shape[0];
  parallel_for(w.shape[0], ceil_div(kTaskWork / 8, size), [&](int64_t begin, int64_t end) {
    for (int64_t filter = begin; filter < end; ++filter) {
      float* const to = call.out[0].as<float>() + filter * size;
      read_block(to, Elements(w) + filter * w.strides[0],
                 {w.shape[1], w.shape[2] * w.shape[3], w.strides[1]},
                 {w.shape[2], w.shape[3], w.strides[2]}, {w.shape[3], 1, w.strides[3]});
      const double gain = gain_of(call, filter);
      for (int64_t i = 0; i < size; ++i) to[i] *= gain;
    }
  });
}

void fold_bias(const Call& call) {
  for (int64_t i = 0; i < call.out[0].numel(); ++i) {
    const double centred = at(call.in[0], i, 0) - at(call.in[3], i, 0);
    call.out[0].as<float>()[i] = centred * gain_of(call, i) + at(call.in[2], i, 0);
  }
}

}  // namespace

static const Registration kernels([] {
  register_kernel("fold_weights", DeviceType::CPU, {fold_weights});
  register_kernel("fold_bias", DeviceType::CPU, {fold_bias});
  register_kernel("pack_weights", DeviceType::CPU, {pack_weights, prepare_packing});
});

}  // namespace mg::cpu
