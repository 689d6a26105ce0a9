#pragma once

#include "python/binding.h"

// Finds the calls that belong to a subclass's __torch_function__. minigrad/_tensor/overrides.py
// makes them.
namespace mg::python {

// A set, which is null until there is such a class. So other programs pay for one test.
inline PyObject* overriding_classes;

bool find_override(std::span<PyObject* const> args);
// Whether one is among these arguments, or in a list or tuple among them, and may act now.
inline bool has_override(std::span<PyObject* const> args) {
  return overriding_classes && find_override(args);
}

// The arguments are those of a vectorcall. Null with an exception set.
PyObject* call_override(PyObject* function, PyObject* const* args, size_t count, PyObject* names);
// The same for the method of Tensor that an operator stands for.
PyObject* call_override(const std::string& method, std::span<PyObject* const> args);

}  // namespace mg::python
