#pragma once

#include "core/op.h"

// Parts that the shape rules of several families share.
namespace mg {

// A whole rule: one result with the shape and dtype of input 0.
void infer_like_input(Inference& c);
// A whole rule for kElementwise. The inputs have one dtype, but float32 ones may serve a 16-bit
// call.
void infer_elementwise(Inference& c);
// Whole rules for kCreates: one result of the shape and dtype in the attributes.
void infer_created(Inference& c);
void infer_created_vector(Inference& c);

// Raises for `op` if the shapes are sure not to broadcast.
Dims broadcast_shapes(std::string_view op, const Dims& a, const Dims& b);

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
