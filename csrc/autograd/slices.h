#pragma once

#include <map>

#include "autograd/tape.h"

namespace mg {

// The gradients of disjoint or equal slices of one tensor, along one dimension. Joining them costs
// one copy, where giving each a frame of zeros would make split(), or x[t] in a loop, quadratic.
class Slices {
 public:
  // Whether a node picks a dense range along one dimension.
  static bool is_slice(const Node& node);

  // Takes the gradient of such a node. Returns the slices so far, joined, if it does not fit them.
  Tensor add(const Node& node, const Tensor& grad);
  // The gradient of the whole, or null if there are no slices. Leaves none.
  Tensor join();

  uint32_t output = 0;  // which output of its node the whole is

 private:
  int64_t dim_ = 0;
  Dims shape_;
  std::map<int64_t, Tensor> by_start_;
};

}  // namespace mg
