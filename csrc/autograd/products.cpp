#include "autograd/products.h"

#include "ops/ops.h"

namespace mg {
namespace {

// From about this many rows, a product runs at its full speed and dwarfs the sum.
constexpr int64_t kThinRows = 64, kEnoughRows = 1024;
constexpr int64_t kLargeWeight = 1 << 17;  // elements; tuned on LSTM cells in an eager loop

const Op& product_op() {
  static const Op& op = find_op("matmul");
  return op;
}

}  // namespace

bool Products::is_thin(const Backward& step) {
  const Node& node = *step.node;
  if (&node.op != &product_op() || node.attrs[kMatmul.transpose_a]) return false;
  const Edge& weight = node.edges[1];
  return weight.leaf && !weight.leaf->hooks && step.grad()->rank() == 2 &&
         step.grad()->sizes()[0] <= kThinRows;
}

bool Products::is_worth_joining(const Node& node) {
  if (&node.op != &product_op() || node.attrs[kMatmul.transpose_a] || !node.edges[1].leaf)
    return false;
  const Dims& input = node.edges[0].shape;
  return input.size() == 2 && input[0] <= kThinRows && product(node.edges[1].shape) >= kLargeWeight;
}

Tensor Products::add(const Backward& step) {
  const bool transposed = step.attrs[kMatmul.transpose_b];
  const Tensor earlier = transposed == transposed_ && rows_ < kEnoughRows ? Tensor() : join();
  transposed_ = transposed;
  inputs_.push_back(step.input(0));
  grads_.push_back(step.grad());
  rows_ += step.grad()->sizes()[0];
  return earlier;
}

Tensor Products::join() {
  if (inputs_.empty()) return {};
  const auto joined = [](Tensors parts) { return parts.size() > 1 ? cat(parts, 0) : parts[0]; };
  const Tensor x = joined(std::exchange(inputs_, {})), grad = joined(std::exchange(grads_, {}));
  rows_ = 0;
  return apply_one(product_op(), {transposed_ ? grad : x, transposed_ ? x : grad, Tensor()},
                   named(kMatmul.transpose_a(true), kMatmul.transpose_b(false)));
}

}  // namespace mg
