#pragma once

#include "python/binding.h"

// Python's part in the tape: Functions, hooks, and a view of the nodes.
namespace mg::python {

void define_tape_access(py::module_& module);

// For the garbage collector: visits the Python code that only this tensor keeps alive.
int visit_hooks(const Tensor& tensor, visitproc visit, void* arg);

}  // namespace mg::python
