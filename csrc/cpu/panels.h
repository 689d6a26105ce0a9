#pragma once

#include "cpu/convolution.h"
#include "cpu/simd/panels.h"

namespace mg::cpu {

// Packed weights, as [panel][tap][channel][filter of the panel], which a thread reads in order.
// With pairs, two channels are one element, so `channels` and `depth` count those.
struct Panels {
  // A slice of the depth stays in the cache while the rows pass, and the next one comes.
  static constexpr int64_t kSlice = 512;

  Panels(int64_t filters, int64_t taps, int64_t channels, DType dtype)
      : dtype(dtype),
        pairs(dtype == DType::BFloat16 && has_pair_products()),
        channels(ceil_div(channels, 1 + pairs)),
        depth(taps * this->channels),
        columns(
            Split::at_most(filters, product_loops<float>().panel, product_loops<float>().lanes)) {}

  int64_t size() const { return depth * columns.count * columns.size; }
  // Whether the loops take elements of the layer's dtype as they lie, so many at a time.
  bool takes(int64_t count) const { return pairs ? count % 2 == 0 : !is_half(dtype); }

  // Whether multiply() does, even with a C.
  bool needs_sums() const { return depth > kSlice || (is_half(dtype) && !pairs); }

  // Copies pixels so that the loops take them. Each axis has the strides of that copy.
  void read_pixels(float* to, Elements from, CopyAxis rows, CopyAxis columns,
                   CopyAxis channels) const;

  // Completes `product`, which has all but its B and its width, for one panel of `weights`. Its
  // runs make up the depth. `sums` has room for its rows of a panel. Without a C, the result stays
  // there.
  void multiply(PanelProduct product, const float* weights, int64_t panel, float* sums,
                bool fetches) const;

  DType dtype;
  bool pairs;
  int64_t channels, depth;
  Split columns;
};

}  // namespace mg::cpu
