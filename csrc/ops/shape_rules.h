#pragma once

#include "core/op.h"

// Parts that the shape rules of several families share.
namespace mg {

// Declares a result of the shape that all inputs broadcast to. As in PyTorch, its dimensions lie in
// memory in the order that the inputs suggest.
void broadcast_result(Inference& c, DType dtype);

// Whether this is a channels-last batch, or part of one. A tensor that is also contiguous is not.
bool looks_channels_last(const Inference& c, const Layout& layout);
// Declares an image batch that is channels-last if `like` looks so, and otherwise contiguous.
void image_result(Inference& c, const Dims& shape, DType dtype, const Layout& like);

// Whether broadcasting `from` to `to` is sure to fail.
bool cannot_broadcast_to(const Dims& from, const Dims& to);

// The dimensions, fastest first, in the order that the strides of these layouts suggest.
Ints memory_order(const Dims& shape, std::span<const Layout* const> layouts);

}  // namespace mg
