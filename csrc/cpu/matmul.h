#pragma once

#include <bit>

#include "cpu/blocking.h"

namespace mg::cpu {

// Depth summed at a time, such that a strip of A stays in L1.
inline constexpr int64_t kOuterDepth = 256;

struct BatchAxis {
  int64_t size, a, b;
};

// The operands as `batches` products of [rows, depth] by [depth, columns].
struct MatmulShape {
  int64_t rows, columns, depth, batches = 1;
  int64_t a_row, a_step, b_step, b_column;
  SmallVector<BatchAxis, 4> batch;  // innermost first

  explicit MatmulShape(const Call& call) {
    const Array &a = call.in[0], &b = call.in[1], &c = call.out[0];
    const auto stride = [](const Array& x, int from_end) -> int64_t {
      const int d = x.rank() - from_end;
      return d < 0 || x.shape[d] == 1 ? 0 : x.strides[d];
    };
    const int transpose_a = call.attrs[kMatmul.transpose_a],
              transpose_b = call.attrs[kMatmul.transpose_b];
    rows = c.shape[c.rank() - 2];
    columns = c.shape[c.rank() - 1];
    depth = a.shape[a.rank() - 1 - transpose_a];
    a_row = stride(a, 2 - transpose_a);
    a_step = depth == 1 ? 1 : stride(a, 1 + transpose_a);
    b_step = stride(b, 2 - transpose_b);
    b_column = columns == 1 ? 1 : stride(b, 1 + transpose_b);
    for (int d = 3; d <= c.rank(); ++d) {
      const BatchAxis axis = {c.shape[c.rank() - d], stride(a, d), stride(b, d)};
      if (axis.size == 1) continue;
      if (batch.empty() && axis.b == 0 && (rows == 1 || axis.a == rows * a_row)) {
        if (rows == 1) a_row = axis.a;
        rows *= axis.size;
      } else {
        batch.push_back(axis);
        batches *= axis.size;
      }
    }
  }

  template <class Pointer>
  void seek(int64_t index, Pointer& a, Pointer& b) const {
    for (const BatchAxis& axis : batch) {
      const int64_t i = &axis == &batch.back() ? index : take_digit(index, axis.size);
      a = a + i * axis.a;
      b = b + i * axis.b;
    }
  }
};

struct MatmulPlan : Prepared, MatmulShape {
  using MatmulShape::MatmulShape;

  // A small C with a long depth is shared out along the slices of the depth: each operand is then
  // read only once. A share is long enough to repay a task and the sum of its own C.
  Split share_depth(int64_t slices) const {
    const int64_t worthwhile = kTaskWork / (batches * (rows + 4) * (columns + 4));
    const int64_t least = std::max({2 * kOuterDepth, batches * rows * columns / 32, worthwhile});
    return Split::into(slices, std::bit_floor(std::clamp<uint64_t>(depth / least, 1, 16)));
  }

  // The last columns, if they would leave most of a vector idle, and that would show.
  int64_t tail_for(int64_t lanes) const {
    const bool pays = columns > lanes && columns < 8 * lanes && rows >= 32 && depth >= lanes;
    return pays && columns % lanes <= lanes / 4 ? columns % lanes : 0;
  }

  // Multiplies those columns of a part, and takes them off it.
  template <class T>
  void multiply_tail(Product<T>& part, int64_t column_step) const {
    Product<T> last = part;
    last.columns = tail, part.columns -= tail;
    const int64_t panel = product_loops<T>().panel;
    last.b += part.b_panel_stride
                  ? part.columns / panel * part.b_panel_stride + part.columns % panel
                  : part.columns * column_step;
    last.c += part.columns;
    if (last.column_bias) last.column_bias += part.columns;
    product_loops<T>().few_columns(last, column_step);
  }

  void (*run)(const Call&) = nullptr;
  int64_t tail = 0;
};

std::shared_ptr<const Prepared> plan_halves(const Call& call);

}  // namespace mg::cpu
