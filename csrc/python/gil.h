#pragma once

#include <Python.h>
#include <unistd.h>

namespace mg::python {

// For a call that takes the GIL. At exit Python ends a daemon thread there by unwinding it, which
// would abort in a destructor or a slot; so the thread sleeps instead.
template <class Action>
void outliving_exit(const Action& action) {
  try {
    action();
  } catch (...) {
    while (true) pause();
  }
}

// Lets go of Python objects from any thread, with or without the GIL. After exit they are left.
template <class Release>
void release_with_gil(const Release& release) {
  if (!Py_IsInitialized()) return;
  outliving_exit([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    release();
    PyGILState_Release(state);
  });
}

}  // namespace mg::python
