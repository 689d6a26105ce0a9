#pragma once

#include "autograd/tape.h"

// detect_anomaly(). Forward only takes notes, since a NaN may yet be masked out. Backward raises if
// it starts from a NaN or makes one, and names the line that made the first.
namespace mg {

void note_origin(Node& node, const Tensors& outputs);

// Both raise if the tensor holds a NaN.
void check_root(const Tensor& root);
void check_gradient(const Node& node, const Tensor& grad);

}  // namespace mg
