#pragma once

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

}  // namespace mg::python
