#include "autograd/slices.h"

#include "ops/ops.h"

namespace mg {

bool Slices::is_slice(const Node& node) {
  return &node.op == &select_op ||
         (&node.op == &slice_op && node.attrs[kSlice.count] > 0 && node.attrs[kSlice.step] == 1);
}

Tensor Slices::add(const Node& node, const Tensor& grad) {
  const int64_t dim = node.attrs[kAlong.dim];
  const int64_t index = node.attrs[&node.op == &select_op ? kSelect.index : kSlice.start].value();
  const Dims& shape = node.edges[0].shape;
  const int64_t start = index < 0 ? index + shape[dim].value() : index;
  const Tensor part = &node.op == &select_op ? unsqueeze(grad, dim) : grad;

  bool fits = dim == dim_ && known_equal(shape, shape_);
  if (const auto same = by_start_.find(start);
      fits && same != by_start_.end() && known_equal(same->second->shape, part->shape)) {
    same->second = same->second + part;
    return {};
  }
  if (const auto after = by_start_.lower_bound(start + part->sizes()[dim]);
      fits && after != by_start_.begin()) {
    const auto& [first, before] = *std::prev(after);
    fits = first + before->sizes()[dim] <= start;
  }
  const Tensor earlier = fits ? Tensor() : join();
  dim_ = dim;
  shape_ = shape;
  by_start_[start] = part;
  return earlier;
}

Tensor Slices::join() {
  if (by_start_.empty()) return {};
  const Tensor like = by_start_.begin()->second;
  Tensors parts;
  int64_t end = 0;
  const auto pad_to = [&](int64_t start) {
    Dims gap = shape_;
    gap[dim_] = start - end;
    if (start > end) parts.push_back(expand(full({}, 0, like->dtype, like->device()), gap));
  };
  for (const auto& [start, part] : std::exchange(by_start_, {})) {
    pad_to(start);
    parts.push_back(part);
    end = start + part->sizes()[dim_];
  }
  pad_to(shape_[dim_].value());
  return cat(parts, dim_);
}

}  // namespace mg
