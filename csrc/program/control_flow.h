#pragma once

#include "program/program.h"

// cond() and while_loop(). Eagerly they call their bodies; under a recorder each body becomes a
// program of its own. Either way they take one random tick, a body works on copies of the loop
// variables and cannot change anything else, and the results are fresh, contiguous tensors.
namespace mg {

using Body = std::function<Tensors(const Tensors& loop_vars)>;

Tensors cond(const Tensor& predicate, const Body& if_true, const Body& if_false);
Tensors while_loop(const Body& condition, const Body& body, const Tensors& loop_vars);

// For a control-flow instruction, the same attributes with each of its programs transformed.
// Other attributes come back as they are.
Attrs transform_bodies(const Attrs& attrs, const std::function<Program(const Program&)>& transform);

// The two programs of a control-flow instruction, and none for any other.
std::vector<const Program*> bodies_of(const Attrs& attrs);

// Long loops call this now and then. The binding makes it raise after Ctrl-C.
inline void (*check_interrupt)() = [] {};

}  // namespace mg
