#include "ops/shape_rules.h"

#include "ops/ops.h"

namespace mg {

void infer_like_input(Inference& c) { c.result(c.in[0]->shape, c.in[0]->dtype); }

void infer_elementwise(Inference& c) {
  DType dtype = c.in[0]->dtype;
  for (const Tensor& input : c.in) {
    if (input->dtype == dtype || input->dtype == widened(dtype)) continue;
    if (widened(input->dtype) != dtype) c.fail("expected one dtype, got ", c.in[0], " and ", input);
    dtype = input->dtype;
  }
  if ((c.op.is(kFloating) && !is_floating(dtype)) || (c.op.is(kNumeric) && dtype == DType::Bool) ||
      (c.op.is(kIntegral) && is_floating(dtype))) {
    c.fail<ErrorKind::NotImplemented>("not defined for ", dtype, " tensors");
  }
  broadcast_result(c, c.op.is(kPredicate) ? DType::Bool : dtype);
}

void infer_created(Inference& c) {
  check_shape(c.op.name, c.result(Dims(c.attrs[kCreated.shape]), c.attrs.dtype).shape);
}

void infer_created_vector(Inference& c) {
  infer_created(c);
  if (c.out[0]->rank() != 1) c.fail("expected one size, got ", c.out[0]->shape);
}

Dims broadcast_shapes(std::string_view op, const Dims& a, const Dims& b) {
  Dims shape = a.size() < b.size() ? b : a;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Dim x = a[a.size() - back], y = b[b.size() - back];
    if (known_different(x, y) && known_different(x, 1) && known_different(y, 1)) {
      fail(op, ": cannot broadcast ", a, " with ", b, ": sizes ", x, " and ", y, " differ");
    }
    shape[shape.size() - back] = broadcast(x, y);
  }
  return shape;
}

bool cannot_broadcast_to(const Dims& from, const Dims& to) {
  if (from.size() > to.size()) return true;
  for (size_t back = 1; back <= from.size(); ++back) {
    const Dim size = from[from.size() - back];
    if (known_different(size, 1) && known_different(size, to[to.size() - back])) return true;
  }
  return false;
}

Ints memory_order(const Dims& shape, std::span<const Layout* const> layouts) {
  const int rank = static_cast<int>(shape.size());
  // Positive if a should vary more slowly than b. The first layout that has an opinion decides.
  const auto compare = [&](int64_t a, int64_t b) {
    for (const Layout* layout : layouts) {
      const auto stride = [&](int64_t d) {
        const int64_t own = d - (rank - layout->rank());
        return own < 0 || layout->shape[own] != shape[d] ? 0 : layout->strides[own];
      };
      if (stride(a) == 0 || stride(b) == 0) continue;
      if (stride(a) != stride(b)) return stride(a) > stride(b) ? 1 : -1;
      if (shape[a] > shape[b]) return 1;
    }
    return 0;
  };
  Ints order;
  for (int d = rank; d-- > 0;) order.push_back(d);
  // An insertion sort, since the comparison leaves some pairs undecided.
  for (int next = 1; next < rank; ++next) {
    for (int moving = next, other = next - 1; other >= 0; --other) {
      const int comparison = compare(order[other], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  return order;
}

void broadcast_result(Inference& c, DType dtype) {
  TensorImpl& result = c.result(c.in[0]->shape, dtype);
  bool contiguous = true;
  for (const Tensor& input : c.in) {
    if (!known_equal(input->shape, result.shape)) {
      result.shape = broadcast_shapes(c.op.name, result.shape, input->shape);
    }
    contiguous = contiguous && (!c.has_strides || input->rank() < 2 || input->is_contiguous());
  }
  if (contiguous) return;
  SmallVector<const Layout*, 3> layouts;
  for (const Tensor& input : c.in) layouts.push_back(input.get());
  result.strides = dense_strides(result.shape, memory_order(result.shape, layouts));
}

bool looks_channels_last(const Inference& c, const Layout& layout) {
  if (!c.has_strides || layout.rank() != 4 || layout.is_contiguous()) return false;
  const std::span<const int64_t> sizes = layout.sizes();
  if (sizes[1] == 1 || sizes[2] * sizes[3] == 1) return false;
  int64_t least = 1;
  for (int d : {1, 3, 2, 0}) {
    // As in PyTorch, the stride of a single image counts: image.unsqueeze(0) is not such a batch.
    if (sizes[d] == 1 && d != 0) continue;
    if (layout.strides[d] < least) return false;
    least = layout.strides[d] * sizes[d];
  }
  return true;
}

void image_result(Inference& c, const Dims& shape, DType dtype, const Layout& like) {
  TensorImpl& result = c.result(shape, dtype);
  if (looks_channels_last(c, like)) result.strides = channels_last_strides(shape);
}

}  // namespace mg
