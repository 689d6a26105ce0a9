#pragma once

#include <utility>

#include "cpu/blocking.h"

namespace mg::cpu {

// Work is cut further until there are this many pieces, whatever the number of threads.
inline constexpr int64_t kEnoughPieces = 16;

enum class Pass { Forward, InputGrad, WeightGrad };

inline CopyAxis reversed(CopyAxis axis) { return {axis.size, axis.from, axis.to}; }

// Copies between an operand and scratch. Each axis has the strides of the copy to scratch.
template <class T>
void exchange(bool to_scratch, T* scratch, Elements operand, CopyAxis channels, CopyAxis rows,
              CopyAxis columns) {
  if (rows.size <= 0 || columns.size <= 0) return;
  if (rows.to == columns.size * columns.to && rows.from == columns.size * columns.from) {
    columns.size *= std::exchange(rows.size, 1);
  }
  if (to_scratch) return read_block(scratch, operand, rows, columns, channels);
  if (channels.from != 1) std::swap(channels, columns);
  write_block(operand, scratch, reversed(rows), reversed(columns), reversed(channels));
}

// Whether images are dense and channels-last.
inline bool has_pixel_rows(const Array& a) {
  const int64_t shape[] = {a.shape[0], a.shape[2], a.shape[3], a.shape[1]};
  const int64_t strides[] = {a.strides[0], a.strides[2], a.strides[3], a.strides[1]};
  return Array{.shape = shape, .strides = strides}.is_contiguous();
}

// One spatial dimension of a convolution.
struct ConvAxis {
  int64_t input, output, kernel, stride, padding, dilation;

  int64_t span() const { return (kernel - 1) * dilation + 1; }
  // The inputs under so many outputs, with the padding.
  int64_t under(int64_t outputs) const { return (outputs - 1) * stride + span(); }
};

// The operands of any pass, under the names that they or their gradients have in the forward one.
struct Convolution {
  Convolution(Pass pass, const Call& call)
      : pass(pass),
        x(pass == Pass::InputGrad ? call.out[0] : call.in[pass == Pass::WeightGrad]),
        w(pass == Pass::WeightGrad ? call.out[0] : call.in[1]),
        y(pass == Pass::Forward ? call.out[0] : call.in[0]),
        attrs(call.attrs) {}

  bool is_double() const { return w.dtype == DType::Float64; }
  int64_t groups() const { return attrs[kConv2d.groups]; }
  ConvAxis axis(int d) const {
    return {x.shape[2 + d],
            y.shape[2 + d],
            w.shape[2 + d],
            attrs[kConv2d.stride][d],
            attrs[kConv2d.padding][d],
            attrs[kConv2d.dilation][d]};
  }

  bool is_depthwise() const { return groups() > 1 && w.shape[0] == groups() && w.shape[1] == 1; }
  // With a padding of 1, a stride of 1 or 2, and sums in float32.
  bool is_usual_3x3() const {
    const Pair stride = attrs[kConv2d.stride], ones = {1, 1};
    return w.shape[2] == 3 && w.shape[3] == 3 && attrs[kConv2d.padding] == ones &&
           attrs[kConv2d.dilation] == ones && (stride == ones || stride == Pair{2, 2}) &&
           !is_double() && x.numel() > 0;
  }
  bool keeps_size() const {
    return attrs[kConv2d.stride] == Pair{1, 1} && x.shape[2] == y.shape[2] &&
           x.shape[3] == y.shape[3];
  }

  Pass pass;
  const Array &x, &w, &y;
  const Attrs& attrs;
};

struct ConvolutionPlan : Prepared {
  void (*run)(const Call&);
};

// Null unless each of many channels is filtered by itself.
std::shared_ptr<const Prepared> plan_depthwise(const Convolution& convolution);
void filter_row(const struct PixelRow& row, DType dtype, int64_t stride);
// The same for NCHW images and 3 x 3 filters.
std::shared_ptr<const Prepared> plan_planar(const Convolution& convolution);
// Null unless there are channels and pixels enough.
std::shared_ptr<const Prepared> plan_wide(const Convolution& convolution);
// The direct plan, unless Winograd's method is faster.
std::shared_ptr<const Prepared> plan_winograd(const Convolution& convolution,
                                              std::shared_ptr<const Prepared> direct);

// Any but Winograd's.
std::shared_ptr<const Prepared> plan_direct(Pass pass, const Call& call);

// For weights that are transformed beforehand: their size, or 0 if that would not pay.
int64_t winograd_size(const Convolution& convolution);
void pack_for_winograd(const Call& call);
std::shared_ptr<const Prepared> plan_packed_winograd(const Call& call);

}  // namespace mg::cpu
