#pragma once

#include "program/program.h"
#include "python/binding.h"

// What the host does once kernels have run. Python may call a signal's handler between any two
// bytecode instructions, so updates are counted here, before it gets the chance.
namespace mg::python {

// Each item of the list is (dict, key, value, whether the value is added to what is there).
void count_update(py::handle counts);

// Does the effect of each event, by its id: None, a function of the tensors, or `Counting` in
// minigrad/_recording/__init__.py. A signal that came during the run is raised only after `finish`.
void deliver(const std::vector<Event>& events, py::handle effects,
             const std::function<void()>& finish = {});

}  // namespace mg::python
